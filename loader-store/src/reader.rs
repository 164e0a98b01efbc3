//! A whole file in sequence, from any store.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use loader_base::stats::Meter;
use loader_base::{Error, Result};
use tokio::sync::mpsc;

use super::failure::Failure;
use super::net::{self, AbortOnDrop, Net};
use super::remote::Remote;
use super::{InPlaceTar, Location, Object, local};

/// The most that a reader holds unless it is told otherwise.
const AHEAD: u64 = 32 << 20;
const REQUESTS_AHEAD: u64 = 4;

pub struct Reader(Inner);

enum Inner {
    File(BufReader<File>),
    Remote { chunk: Bytes, feed: Feed, _net: Arc<Net> },
}

enum Feed {
    /// Bounded requests, each drained at once: a response that waited for a slow reader would time out.
    Ranges {
        object: Arc<Object>,
        meter: Arc<Meter>,
        next: u64,
        size: u64,
        step: u64,
        pending: VecDeque<AbortOnDrop<Result<Bytes>>>,
    },
    /// One response, from a server that has no ranges.
    Whole { chunks: mpsc::Receiver<Result<Option<Bytes>>>, _task: AbortOnDrop<()> },
}

impl Reader {
    pub fn open(location: &Location) -> Result<Self> {
        Self::with(location, AHEAD, &Arc::default())
    }

    /// Opens a tar, which may be one that the file at `location` only stands for.
    pub fn of_tar(location: &Location, tar: Option<&InPlaceTar>) -> Result<Self> {
        Self::of_tar_with(location, tar, AHEAD, &Arc::default())
    }

    pub fn of_tar_with(
        location: &Location,
        tar: Option<&InPlaceTar>,
        ahead: u64,
        meter: &Arc<Meter>,
    ) -> Result<Self> {
        let Some(tar) = tar else { return Self::with(location, ahead, meter) };
        let object = Arc::new(Object::new(location.clone(), None).standing_for(Some(tar.clone())));
        let feed = Feed::ranges(object, tar.size, ahead, meter.clone());
        Ok(Self(Inner::Remote { chunk: Bytes::new(), feed, _net: net::lease() }))
    }

    /// Opens a reader that holds about `ahead` bytes.
    pub fn with(location: &Location, ahead: u64, meter: &Arc<Meter>) -> Result<Self> {
        let remote = match location {
            Location::Local(path) => {
                return Ok(Self(Inner::File(BufReader::with_capacity(96 << 10, local::open(path)?.0))));
            }
            Location::Remote(remote) => remote,
        };
        let (net, meter) = (net::lease(), meter.clone());
        let (size, has_ranges) = location.ask("read", remote.probe())?;
        let object = Arc::new(Object::new(location.clone(), size));
        let feed = match size.filter(|_| has_ranges) {
            Some(size) => Feed::ranges(object, size, ahead, meter),
            None => {
                let ((sender, chunks), remote) = (mpsc::channel(8), remote.clone());
                let pump = async move {
                    let end = pump(&object, &remote, &meter, &sender).await;
                    let end = end.map_err(|error| error.at(format_args!("cannot read {remote}")));
                    let _ = sender.send(end.map(|()| None)).await;
                };
                Feed::Whole { chunks, _task: net.spawn(pump)? }
            }
        };
        Ok(Self(Inner::Remote { chunk: Bytes::new(), feed, _net: net }))
    }
}

/// Passes a response on. After a break it asks again, and drops what it has already passed on.
async fn pump(
    object: &Object,
    remote: &Remote,
    meter: &Meter,
    out: &mpsc::Sender<Result<Option<Bytes>>>,
) -> Result<()> {
    let sent = &std::sync::atomic::AtomicU64::new(0);
    let relaxed = std::sync::atomic::Ordering::Relaxed;
    let attempt = |client: Arc<_>| async move {
        let start = std::time::Instant::now();
        let mut reply = object.get(remote, &client, None).await?;
        let (before, mut seen) = (sent.load(relaxed), 0);
        meter.remote.request(0, start.elapsed());
        loop {
            let mut chunk = match reply.body.next().await {
                None if seen >= before => return Ok(true),
                None => return Err(Failure::Transient("the reply ended early".into())),
                // This attempt got further than the last, so the failure counts as a new outage with a new time limit.
                Some(Err(Failure::Transient(_))) if seen > before => return Ok(false),
                Some(chunk) => chunk?,
            };
            let old = before.saturating_sub(seen).min(chunk.len() as u64);
            seen += chunk.len() as u64;
            meter.remote.add(0, chunk.len() as u64);
            chunk.advance(old as usize);
            sent.fetch_add(chunk.len() as u64, relaxed);
            out.send(Ok(Some(chunk))).await.map_err(|_| Error::interrupted())?;
        }
    };
    while !remote.retried(Some(&meter.remote), attempt).await? {
        meter.remote.retried();
    }
    Ok(())
}

impl Feed {
    fn ranges(object: Arc<Object>, size: u64, ahead: u64, meter: Arc<Meter>) -> Self {
        let step = (ahead / (REQUESTS_AHEAD + 1)).clamp(64 << 10, 8 << 20);
        Self::Ranges { object, meter, next: 0, size, step, pending: VecDeque::new() }
    }

    fn next(&mut self) -> Result<Option<Bytes>> {
        match self {
            Self::Ranges { object, meter, next, size, step, pending } => {
                while (pending.len() as u64) < REQUESTS_AHEAD && next < size {
                    // Requests start small, so that the first bytes come soon.
                    let range = *next..(*size).min(*next + (*next).clamp(64 << 10, *step));
                    let (object, meter) = (object.clone(), meter.clone());
                    *next = range.end;
                    let read = async move { Ok(object.read_range(range, &meter).await?.into()) };
                    pending.push_back(net::lease().spawn(read)?);
                }
                pending.pop_front().map(AbortOnDrop::wait).transpose()
            }
            Self::Whole { chunks, .. } => net::block_on(async { chunks.recv().await.unwrap_or(Ok(None)) }),
        }
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match &mut self.0 {
            Inner::File(file) => file.fill_buf(),
            Inner::Remote { chunk, feed, .. } => {
                while chunk.is_empty() {
                    let Some(next) = feed.next()? else { break };
                    *chunk = next;
                }
                Ok(chunk)
            }
        }
    }

    fn consume(&mut self, count: usize) {
        match &mut self.0 {
            Inner::File(file) => file.consume(count),
            Inner::Remote { chunk, .. } => chunk.advance(count),
        }
    }
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}
