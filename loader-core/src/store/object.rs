//! Ranges of one version of a file.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::client::{Client, Reply};
use super::failure::{Failure, replaced};
use super::remote::Remote;
use super::{Location, disk, local, net};
use crate::pool::{Buffer, Pool};
use crate::stats::{Meter, Traffic};
use crate::{Result, ensure, error};

/// The most that one request asks for, so that a failure repeats little and a large sample comes
/// over several connections.
const LARGEST_REQUEST: u64 = 16 << 20;

/// Ranges whose starts and ends both rise. They are read as one, and returned apart, so that each can be freed
/// once it has been used.
pub type Parts = Vec<Range<u64>>;

#[derive(Clone, Default)]
pub struct ReadOptions {
    pub pool: Pool,
    pub meter: Arc<Meter>,
    /// Whether local disks are read past the page cache.
    pub is_direct: bool,
}

impl ReadOptions {
    /// For a single read, into memory of its own.
    pub fn plain(meter: &Arc<Meter>) -> Self {
        Self { pool: Pool::default(), meter: meter.clone(), is_direct: false }
    }
}

pub struct Object {
    pub location: Location,
    /// The size that it must have.
    size: Option<u64>,
    /// The tag of the first reply, which all later ones must share, unless it may be replaced.
    version: Option<OnceLock<String>>,
}

impl Object {
    pub fn new(location: Location, size: Option<u64>) -> Self {
        Self { location, size, version: Some(OnceLock::new()) }
    }

    /// For a file whose every piece the caller checks, and which may be upgraded while it is read.
    pub fn replaceable(location: Location) -> Self {
        Self { location, size: None, version: None }
    }

    fn check_size(&self, found: u64) -> Result<()> {
        let expected = self.size.unwrap_or(found);
        let fate = if found < expected { "cut short or replaced" } else { "added to or replaced" };
        ensure!(
            found == expected,
            Data,
            "it has {found} bytes and should have {expected}, so it was {fate}; restore it, or run \
             `shardtool index --overwrite` if the change was meant"
        );
        Ok(())
    }

    /// Opens the file, if it is local.
    pub fn open(&self) -> Result<Option<File>> {
        let Some(path) = self.location.path() else { return Ok(None) };
        let (file, metadata) = local::open(path)?;
        self.check_size(metadata.len()).map_err(|error| error.at(&self.location))?;
        Ok(Some(file))
    }

    fn read_local(&self, parts: &[Range<u64>], options: &ReadOptions) -> Result<Vec<Bytes>> {
        let start = Instant::now();
        let (Some(file), Some(path)) = (self.open()?, self.location.path()) else {
            unreachable!("it is local")
        };
        let read = disk::read(&file, parts, options, |cause| local::read_error(path, cause))?;
        options.meter.file.request(read.iter().map(|bytes| bytes.len() as u64).sum(), start.elapsed());
        Ok(read)
    }

    pub fn read_blocking(self: &Arc<Self>, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        match self.location {
            Location::Local(_) => {
                Ok(self.read_local(&[range], &ReadOptions::plain(meter))?.swap_remove(0).into())
            }
            Location::Remote(_) => net::block_on(self.read_range(range, meter)),
        }
    }

    pub async fn read_range(self: &Arc<Self>, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        Ok(self.read(vec![range], &ReadOptions::plain(meter)).await?.swap_remove(0).into())
    }

    pub async fn read(self: &Arc<Self>, parts: Parts, options: &ReadOptions) -> Result<Vec<Bytes>> {
        match &self.location {
            Location::Local(_) => {
                let (object, options) = (self.clone(), options.clone());
                net::blocking(move || object.read_local(&parts, &options)).await
            }
            Location::Remote(remote) => {
                let read = self.read_remote(remote, &parts, &options.pool, &options.meter.remote).await;
                let buffers = read.map_err(|error| error.at(format_args!("cannot read {remote}")))?;
                Ok(buffers.into_iter().map(Bytes::from).collect())
            }
        }
    }

    async fn read_remote(
        &self,
        remote: &Remote,
        parts: &[Range<u64>],
        pool: &Pool,
        traffic: &Traffic,
    ) -> Result<Vec<Buffer>> {
        let whole = parts[0].start..parts[parts.len() - 1].end;
        let requests = (whole.end - whole.start).div_ceil(LARGEST_REQUEST);
        if requests == 1 {
            return self.request(remote, parts, pool, traffic).await;
        }
        let step = (whole.end - whole.start).div_ceil(requests);
        let ranges = whole.clone().step_by(step as usize).map(|start| start..whole.end.min(start + step));
        let request = |range| async move { self.request(remote, &[range], pool, traffic).await };
        let (mut replies, mut gather) =
            (stream::iter(ranges).map(request).buffered(4), Gather::new(parts, pool)?);
        while let Some(reply) = replies.next().await {
            gather.add(&reply?[0]);
        }
        Ok(gather.buffers)
    }

    async fn request(
        &self,
        remote: &Remote,
        parts: &[Range<u64>],
        pool: &Pool,
        traffic: &Traffic,
    ) -> Result<Vec<Buffer>> {
        let range = &(parts[0].start..parts[parts.len() - 1].end);
        let attempt = |client: Arc<Client>| async move {
            let start = Instant::now();
            let mut reply = self.get(remote, &client, Some(range.clone())).await?;
            if reply.start != Some(range.start) {
                return Err(error!(
                    Storage,
                    "the server does not serve byte ranges; open the dataset with stream=True"
                )
                .into());
            }
            let mut gather = Gather::new(parts, pool)?;
            while let Some(chunk) = reply.body.next().await {
                gather.add(&chunk?);
                if gather.at > range.end {
                    break;
                }
            }
            if gather.at < range.end {
                return Err(match reply.size {
                    Some(size) if size < range.end => Failure::Unsatisfiable,
                    _ => Failure::Transient("the reply ended early".into()),
                });
            }
            traffic.request(range.end - range.start, start.elapsed());
            Ok(gather.buffers)
        };
        remote.hedged(range.end - range.start, Some(traffic), attempt).await
    }

    /// One request, whose reply is checked to be about the same version as all earlier ones.
    pub(super) async fn get(
        &self,
        remote: &Remote,
        client: &Client,
        range: Option<Range<u64>>,
    ) -> Result<Reply, Failure> {
        let pinned = self.version.as_ref();
        let reply = remote.get(client, range, pinned.and_then(OnceLock::get).map(String::as_str)).await?;
        if let Some((pinned, found)) = pinned.zip(reply.version.as_ref())
            && pinned.get_or_init(|| found.clone()) != found
        {
            return Err(replaced().into());
        }
        reply.size.map(|size| self.check_size(size)).transpose()?;
        Ok(reply)
    }
}

/// Sorts consecutive bytes into the parts that they belong to.
struct Gather<'a> {
    parts: &'a [Range<u64>],
    buffers: Vec<Buffer>,
    at: u64,
    next: usize,
}

impl<'a> Gather<'a> {
    fn new(parts: &'a [Range<u64>], pool: &Pool) -> Result<Self> {
        let buffers = parts.iter().map(|part| pool.reserved(part.end - part.start)).collect::<Result<_>>()?;
        Ok(Self { parts, buffers, at: parts[0].start, next: 0 })
    }

    fn add(&mut self, bytes: &[u8]) {
        let end = self.at + bytes.len() as u64;
        let unfinished = self.parts.iter().zip(&mut self.buffers).skip(self.next);
        for (part, buffer) in unfinished.take_while(|(part, _)| part.start < end) {
            let inside = (part.start.max(self.at) - self.at) as usize..(part.end.min(end) - self.at) as usize;
            buffer.extend_from_slice(&bytes[inside]);
            self.next += usize::from(part.end <= end);
        }
        self.at = end;
    }
}
