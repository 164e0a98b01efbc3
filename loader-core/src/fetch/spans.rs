//! Fetches spans in the order of their first need, within a budget of bytes.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;

use crate::dataset::Shard;
use crate::stats::Meter;
use crate::store::net::{self, Net, Task};
use crate::sync::{Condvar, Mutex};
use crate::telemetry::span;
use crate::{Result, error, interrupt};

const FEWEST_CONNECTIONS: usize = 12;
/// For each second of the quickest request: 15 ms, as from S3, gives 120.
const CONNECTIONS_A_SECOND: f64 = 8000.0;

struct Shared {
    meter: Arc<Meter>,
    /// The bytes of pieces that are in memory or on their way.
    held: Mutex<u64>,
    freed: Notify,
    arrived: Condvar,
    /// The largest class of size that has been read, and the least time that one took.
    quickest: Mutex<Option<(u32, Duration)>>,
}

impl Shared {
    /// Many requests at once hide a store's latency. A store that has little only slows down under them.
    fn connections(&self, shard: &Shard, most: usize) -> usize {
        let by_latency =
            self.quickest.lock().map_or(0, |(_, time)| (time.as_secs_f64() * CONNECTIONS_A_SECOND) as usize);
        if shard.data.is_plain_remote() { by_latency.max(FEWEST_CONNECTIONS).min(most) } else { most }
    }

    fn note(&self, size: u64, took: Duration) {
        let (class, mut quickest) = (size.clamp(1, 256 << 10).ilog2() / 2, self.quickest.lock());
        *quickest = quickest
            .filter(|&(largest, time)| largest > class || (largest == class && time < took))
            .or(Some((class, took)));
    }
}

/// Part of a span. Its bytes are freed when the last batch that needs it is done.
pub struct Piece {
    range: Range<u64>,
    bytes: OnceLock<Result<Vec<u8>>>,
    counted: OnceLock<()>,
    shared: Arc<Shared>,
}

impl Piece {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn has_come(&self) -> bool {
        self.bytes.get().is_some()
    }

    /// These bytes of the shard. Any wait for them is added to `waited`.
    pub fn wait(&self, range: Range<u64>, waited: &mut Duration) -> Result<&[u8]> {
        let shared = &self.shared;
        loop {
            if let Some(bytes) = self.bytes.get() {
                let inside =
                    (range.start - self.range.start) as usize..(range.end - self.range.start) as usize;
                return bytes.as_ref().map(|bytes| &bytes[inside]).map_err(Clone::clone);
            }
            let (start, mut guard) = (Instant::now(), shared.held.lock());
            if !self.has_come() {
                shared.arrived.wait_for(&mut guard, interrupt::SLICE);
            }
            drop(guard);
            *waited += start.elapsed();
            interrupt::check()?;
        }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if self.counted.get().is_some() {
            self.bytes.take();
            *self.shared.held.lock() -= self.size();
            self.shared.meter.span_bytes.fetch_sub(self.size(), Relaxed);
            self.shared.freed.notify_one();
        }
    }
}

/// What one request reads.
pub struct Span {
    pub shard: Arc<Shard>,
    pub pieces: Vec<Arc<Piece>>,
    /// What its first step needs in memory. That is always allowed, since the trainer waits for it.
    pub allowance: u64,
}

/// Dropping it abandons whatever is on its way.
pub struct Fetcher {
    shared: Arc<Shared>,
    windows: mpsc::UnboundedSender<Vec<Span>>,
    _driver: Task<()>,
    _net: Arc<Net>,
}

impl Fetcher {
    pub fn start(budget: u64, meter: Arc<Meter>) -> Result<Self> {
        let shared = Arc::new(Shared {
            meter,
            held: Mutex::new(0),
            freed: Notify::new(),
            arrived: Condvar::default(),
            quickest: Mutex::new(None),
        });
        // Each connection has buffers of its own, so a small budget gets fewer.
        let connections =
            ((budget / 3_000_000) as usize).clamp(32, 256).min(super::files::descriptor_limit() / 5).max(1);
        let ((windows, queue), net) = (mpsc::unbounded_channel(), net::lease());
        Ok(Self {
            _driver: net.spawn(drive(queue, shared.clone(), budget, connections))?,
            shared,
            windows,
            _net: net,
        })
    }

    /// A piece for a span that will be fetched.
    pub fn piece(&self, range: Range<u64>) -> Arc<Piece> {
        Arc::new(Piece {
            range,
            bytes: OnceLock::new(),
            counted: OnceLock::new(),
            shared: self.shared.clone(),
        })
    }

    /// Queues the spans of one window.
    pub fn fetch(&self, spans: Vec<Span>) {
        let _ = self.windows.send(spans);
    }
}

async fn drive(
    mut queue: mpsc::UnboundedReceiver<Vec<Span>>,
    shared: Arc<Shared>,
    budget: u64,
    connections: usize,
) {
    let mut reads = JoinSet::new();
    while let Some(spans) = queue.recv().await {
        for span in spans {
            while reads.try_join_next().is_some() {}
            while reads.len() >= shared.connections(&span.shard, connections) {
                reads.join_next().await;
            }
            let size: u64 = span.pieces.iter().map(|piece| piece.size()).sum();
            while *shared.held.lock() + size > budget.max(span.allowance) {
                shared.freed.notified().await;
            }
            *shared.held.lock() += size;
            shared.meter.span_bytes.fetch_add(size, Relaxed);
            span.pieces.iter().for_each(|piece| *piece.counted.get_or_init(|| ()));
            reads.spawn(read(span, shared.clone()));
        }
    }
}

async fn read(Span { shard, pieces, .. }: Span, shared: Arc<Shared>) {
    let (start, size) = (Instant::now(), pieces.iter().map(|piece| piece.size()).sum::<u64>());
    let _span = span!("read", shard = %shard.location(), bytes = size);
    let read = shard.data.read(pieces.iter().map(|piece| piece.range.clone()).collect(), &shared.meter);
    let read = std::panic::AssertUnwindSafe(read).catch_unwind().await;
    if shard.data.is_plain_remote() {
        shared.note(size, start.elapsed());
    }
    match read.unwrap_or_else(|_| {
        Err(error!(Internal, "internal error while reading {}; please report it", shard.location()))
    }) {
        Ok(parts) => pieces.iter().zip(parts).for_each(|(piece, bytes)| drop(piece.bytes.set(Ok(bytes)))),
        Err(error) => pieces.iter().for_each(|piece| drop(piece.bytes.set(Err(error.clone())))),
    }
    // Taking the lock first means that no waiter is between its look and its sleep.
    drop(shared.held.lock());
    shared.arrived.notify_all();
}
