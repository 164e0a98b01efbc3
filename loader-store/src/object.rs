//! Ranges of one version of a file.

use std::borrow::Cow;
use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use loader_base::pool::{Buffer, Pool};
use loader_base::stats::{Meter, Traffic};
use loader_base::{Error, Kind, Result, ensure, error};

use super::client::{Client, Reply};
use super::failure::Failure;
use super::in_place::{self, InPlace, InPlaceTar};
use super::remote::Remote;
use super::{Location, Relocation, disk, local, net};

/// The most that one request asks for, so that a failure repeats little and a large sample comes
/// over several connections.
const LARGEST_REQUEST: u64 = 16 << 20;
/// How often a file is opened for one read, if NFS keeps forgetting it.
const MAX_OPENINGS: u32 = 4;

/// Ranges whose starts and ends both rise. They are read as one, and returned apart, so that each can be freed
/// once it has been used.
pub type Parts = Vec<Range<u64>>;

#[derive(Clone, Default)]
pub struct ReadOptions {
    pub pool: Pool,
    /// Holds what is read from source files until it has been put together. Those short-lived buffers would leave gaps
    /// in `pool` that are just too small to be used again.
    pub staging: Pool,
    pub meter: Arc<Meter>,
    /// Whether local disks are read past the page cache.
    pub is_direct: bool,
}

impl ReadOptions {
    /// Returns the options for a single read into memory of its own.
    pub fn plain(meter: &Arc<Meter>) -> Self {
        Self { meter: meter.clone(), ..Self::default() }
    }
}

pub struct Object {
    pub location: Location,
    /// The size that it must have.
    size: Option<u64>,
    /// The tag of the first reply.
    version: OnceLock<String>,
    has_other_version: AtomicBool,
    /// This is set if the caller checks every piece of the file. Otherwise the file must keep its first ETag.
    relocation: Option<Relocation>,
    /// Whether a shard refers to this file. Its pieces are then checked too, but it is never put aside.
    is_source: bool,
    in_place: Option<Arc<InPlace>>,
}

/// Returns whether an error is one that an overwritten dataset gives.
fn may_have_moved(error: &Error) -> bool {
    matches!(error.kind(), Kind::NotFound | Kind::Data | Kind::Denied)
}

impl Object {
    pub fn new(location: Location, size: Option<u64>) -> Self {
        Self {
            location,
            size,
            version: OnceLock::new(),
            has_other_version: false.into(),
            relocation: None,
            is_source: false,
            in_place: None,
        }
    }

    pub(crate) fn source(location: Location, size: u64) -> Self {
        Self { is_source: true, ..Self::new(location, Some(size)) }
    }

    /// Returns the tar that this file stands for, or the file itself if `tar` is `None`.
    #[must_use]
    pub fn standing_for(self, tar: Option<InPlaceTar>) -> Self {
        let Some(tar) = tar else { return self };
        let whole = Self::new(self.location.clone(), Some(tar.size));
        Self { in_place: Some(InPlace::new(Self { size: None, ..self }, tar)), ..whole }
    }

    pub fn in_place(&self) -> Option<&Arc<InPlace>> {
        self.in_place.as_ref()
    }

    /// Returns whether all its bytes are in files on this machine.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.in_place.as_ref().map_or(self.location.path().is_some(), |it| it.is_local())
    }

    /// Explains a wrong checksum of these bytes, as the end of a message.
    pub fn explain_wrong_checksum(&self, bytes: &Range<u64>) -> String {
        const OF_A_TAR: &str = "the shard was damaged or altered after it was indexed; restore it, or run \
                                `shardtool index --overwrite` if the change was meant";
        self.in_place.as_ref().map_or(OF_A_TAR.into(), |it| it.explain_wrong_checksum(bytes))
    }

    /// Describes a file of which the caller checks every piece. Only checksums decide whether it has changed, since
    /// replicas may differ in their tags, and an index may be upgraded while it is read.
    pub fn checked(location: Location, size: Option<u64>, relocation: Relocation) -> Self {
        Self { relocation: Some(relocation), ..Self::new(location, size) }
    }

    /// Returns whether replies have differed in their tags, which explains a wrong checksum.
    pub fn has_other_version(&self) -> bool {
        self.has_other_version.load(Ordering::Relaxed)
    }

    /// Returns the location that the object is read from now.
    pub fn current(&self) -> Cow<'_, Location> {
        self.relocation.as_ref().and_then(Relocation::found).map_or(Cow::Borrowed(&self.location), Cow::Owned)
    }

    /// Returns whether the object's dataset was overwritten. The object is then read from the folder that keeps the old
    /// dataset.
    pub async fn relocate(&self) -> bool {
        match &self.in_place.as_ref().map_or(self, |it| &it.file).relocation {
            Some(relocation) => relocation.search(&self.location).await,
            None => false,
        }
    }

    pub fn relocate_blocking(&self) -> Result<bool> {
        match self.location {
            Location::Local(_) => Ok(self.relocate().now_or_never().expect("a local search never yields")),
            Location::Remote(_) => net::block_on(self.relocate().map(Ok)),
        }
    }

    fn check_size(&self, found: u64) -> Result<()> {
        let expected = self.size.unwrap_or(found);
        let fate = if found < expected { "cut short or replaced" } else { "added to or replaced" };
        let remedy = match self.is_source {
            true => in_place::REMEDY,
            false => {
                "open the dataset again if it was overwritten, or restore the file, or run `shardtool index \
                 --overwrite` if the change was meant"
            }
        };
        ensure!(
            found == expected,
            Data,
            "it has {found} bytes and should have {expected}, so it was {fate}; {remedy}"
        );
        Ok(())
    }

    /// Opens the file, if it is local and holds the object's bytes itself.
    pub fn open(&self) -> Result<Option<File>> {
        let open = || {
            let location = self.current();
            let Some(path) = location.path().filter(|_| self.in_place.is_none()) else { return Ok(None) };
            let (file, metadata) = local::open(path)?;
            self.check_size(metadata.len()).map_err(|error| error.at(&self.location))?;
            Ok(Some(file))
        };
        match open() {
            Err(error) if may_have_moved(&error) && self.relocate_blocking()? => open(),
            other => other,
        }
    }

    pub(crate) fn read_local(&self, parts: &[Range<u64>], options: &ReadOptions) -> Result<Vec<Bytes>> {
        let start = Instant::now();
        let path = self.location.path().expect("it is local");
        let is_stale = Cell::new(false);
        let failed = |cause| {
            is_stale.set(local::is_stale(&cause));
            local::read_error(path, cause)
        };
        let attempt = || disk::read(&self.open()?.expect("it is local"), parts, options, failed);
        let mut read = attempt();
        for _ in 1..MAX_OPENINGS {
            if is_stale.take() {
                read = attempt();
            }
        }
        let read = match read {
            Err(error) if may_have_moved(&error) && self.relocate_blocking()? => attempt()?,
            other => other?,
        };
        options.meter.file.request(read.iter().map(|bytes| bytes.len() as u64).sum(), start.elapsed());
        Ok(read)
    }

    pub fn read_blocking(self: &Arc<Self>, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        if let Some(tar) = &self.in_place {
            return Ok(tar.read_blocking(vec![range], &ReadOptions::plain(meter))?.swap_remove(0).into());
        }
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
        match &self.in_place {
            Some(tar) => Box::pin(tar.read(parts, options)).await,
            None => self.read_stored(parts, options).await,
        }
    }

    pub(crate) async fn read_stored(
        self: &Arc<Self>,
        parts: Parts,
        options: &ReadOptions,
    ) -> Result<Vec<Bytes>> {
        match &self.location {
            Location::Local(_) => {
                let (object, options) = (self.clone(), options.clone());
                net::blocking(move || object.read_local(&parts, &options)).await
            }
            Location::Remote(home) => {
                let attempt = || async {
                    let Location::Remote(remote) = &*self.current() else {
                        unreachable!("it stays on its store")
                    };
                    self.read_remote(remote, &parts, &options.pool, &options.meter.remote).await
                };
                let read = match attempt().await {
                    Err(error) if may_have_moved(&error) && self.relocate().await => attempt().await,
                    other => other,
                };
                let read = read.map_err(|error| match error.kind() {
                    Kind::NotFound => {
                        error!(NotFound, "{error}, or open the dataset again if it was overwritten")
                    }
                    _ => error,
                });
                let buffers = read.map_err(|error| error.at(format_args!("cannot read {home}")))?;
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

    /// Sends one request, and compares its reply with the earlier ones.
    pub(super) async fn get(
        &self,
        remote: &Remote,
        client: &Client,
        range: Option<Range<u64>>,
    ) -> Result<Reply, Failure> {
        let reply = remote.get(client, range).await?;
        reply.size.map(|size| self.check_size(size)).transpose()?;
        if reply.version.as_ref().is_some_and(|found| self.version.get_or_init(|| found.clone()) != found) {
            self.has_other_version.store(true, Ordering::Relaxed);
            if self.relocation.is_none() && !self.is_source {
                return Err(Failure::OtherVersion);
            }
        }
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
