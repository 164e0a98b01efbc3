//! Fetches spans in the order of their first need, within a budget of bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use loader_base::memory::share;
use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use loader_base::{Result, error, span};
use loader_store::cache::{Fetched, Wanted};
use loader_store::net::{self, AbortOnDrop, Net};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::budget::{ByteBudget, Piece};
use super::page_cache::DiskPolicy;
use crate::dataset::Shard;

const FEWEST_CONNECTIONS: usize = 12;
/// Each connection has buffers of its own, so a small budget gets fewer, within these bounds.
const BUDGET_PER_CONNECTION: u64 = 3_000_000;
const CONNECTION_LIMITS: (usize, usize) = (32, 256);
/// Connections take at most this fraction of the process's descriptors.
const DESCRIPTOR_FRACTION: f64 = 0.2;
/// Requests of this size and more are timed as one class.
const LARGEST_SIZE_CLASS: u64 = 256 << 10;
/// The number of connections for each second that the quickest request took. A latency of 15 ms, as S3 has, gives 120.
const CONNECTIONS_A_SECOND: f64 = 8000.0;
/// Spans arrive long before their last samples are needed, so read-ahead is gone well before the budget is empty.
const LOW_SHARE_OF_BUDGET: f64 = 0.9;

/// This many bytes in flight keep a disk busy. More would only spread the reads of shards in place over more fresh memory.
const MAX_STAGED_LOCALLY: u64 = 32 << 20;
/// The bytes that shards in place have in flight are counted in units of this size.
const STAGING_UNIT: u64 = 4 << 10;

/// Counts a fetcher as lagging for as long as it lives.
struct Lagging<'a>(&'a Meter);

impl<'a> Lagging<'a> {
    fn begin(meter: &'a Meter) -> Self {
        meter.lagging_fetchers.fetch_add(1, Relaxed);
        Self(meter)
    }
}

impl Drop for Lagging<'_> {
    fn drop(&mut self) {
        self.0.lagging_fetchers.fetch_sub(1, Relaxed);
    }
}

struct Shared {
    budget: Arc<ByteBudget>,
    low_water: u64,
    disk: Arc<DiskPolicy>,
    /// Limits the bytes that shards in place have in flight to `staging_units`.
    staging: Arc<Semaphore>,
    staging_units: u64,
    /// The largest size class that has been read, and the shortest time that a request of that class took.
    quickest: Mutex<Option<(u32, Duration)>>,
}

impl Shared {
    /// Returns how many requests to have in flight. Many at once hide a store's latency, but they only slow down a store
    /// whose latency is low.
    fn connections(&self, shard: &Shard, most: usize) -> usize {
        let by_latency =
            self.quickest.lock().map_or(0, |(_, time)| (time.as_secs_f64() * CONNECTIONS_A_SECOND) as usize);
        if shard.data.is_plain_remote() { by_latency.max(FEWEST_CONNECTIONS).min(most) } else { most }
    }

    /// Waits until there is room for what a span asks of source files, if its shard is in place.
    async fn stage(&self, span: &Span) -> Option<OwnedSemaphorePermit> {
        span.shard.data.object.in_place()?;
        let size: u64 = span.pieces.iter().map(|piece| piece.size()).sum();
        let is_local = span.shard.data.object.is_local();
        let weight =
            if is_local { (self.staging_units * STAGING_UNIT / MAX_STAGED_LOCALLY).max(1) } else { 1 };
        let units = (size.div_ceil(STAGING_UNIT) * weight).min(self.staging_units);
        self.staging.clone().acquire_many_owned(units as u32).await.ok()
    }

    fn note(&self, size: u64, took: Duration) {
        let class = size.clamp(1, LARGEST_SIZE_CLASS).ilog2() / 2;
        let mut quickest = self.quickest.lock();
        *quickest = quickest
            .filter(|&(largest, time)| largest > class || (largest == class && time < took))
            .or(Some((class, took)));
    }
}

/// What one request reads.
pub struct Span {
    pub shard: Arc<Shard>,
    pub pieces: Vec<Arc<Piece>>,
    /// The parts of the pieces that reads will use. They are listed only if there is a cache.
    pub used: Vec<Range<u64>>,
    /// Whether the page cache has it, so that the disk must not be asked directly.
    pub is_warm: bool,
    /// The memory that its first step needs. That much is always allowed, because the trainer waits for it.
    pub allowance: u64,
}

/// Fetches spans in the background. Dropping it abandons the requests that are in flight.
pub struct SpanFetcher {
    shared: Arc<Shared>,
    windows: mpsc::UnboundedSender<Vec<Span>>,
    _driver: AbortOnDrop<()>,
    _net: Arc<Net>,
}

impl SpanFetcher {
    pub fn start(budget: u64, staging_budget: u64, disk: Arc<DiskPolicy>) -> Result<Self> {
        let byte_budget = ByteBudget::new(budget, disk.options.meter.clone());
        let low_water = share(LOW_SHARE_OF_BUDGET, budget);
        let staging_units = (staging_budget / STAGING_UNIT).clamp(1, u32::MAX.into());
        let staging = Arc::new(Semaphore::new(staging_units as usize));
        let shared = Arc::new(Shared {
            budget: byte_budget,
            low_water,
            disk,
            staging,
            staging_units,
            quickest: Mutex::new(None),
        });
        let by_memory =
            ((budget / BUDGET_PER_CONNECTION) as usize).clamp(CONNECTION_LIMITS.0, CONNECTION_LIMITS.1);
        let connections = by_memory.min(super::files::descriptors(DESCRIPTOR_FRACTION)).max(1);
        let (windows, queue) = mpsc::unbounded_channel();
        let net = net::lease();
        Ok(Self {
            _driver: net.spawn(drive(queue, shared.clone(), connections))?,
            shared,
            windows,
            _net: net,
        })
    }

    pub fn budget(&self) -> &Arc<ByteBudget> {
        &self.shared.budget
    }

    /// Queues the spans of one window.
    pub fn fetch(&self, spans: Vec<Span>) {
        let _ = self.windows.send(spans);
    }
}

async fn drive(mut queue: mpsc::UnboundedReceiver<Vec<Span>>, shared: Arc<Shared>, connections: usize) {
    let mut reads = JoinSet::new();
    while let Some(spans) = queue.recv().await {
        for span in spans {
            while reads.try_join_next().is_some() {}
            while reads.len() >= shared.connections(&span.shard, connections) {
                let meter = &*shared.budget.meter;
                let _lagging =
                    (meter.span_bytes.load(Relaxed) < shared.low_water).then(|| Lagging::begin(meter));
                reads.join_next().await;
            }
            shared.budget.admit(&span.pieces, span.allowance).await;
            let staged = shared.stage(&span).await;
            reads.spawn(read(span, staged, shared.clone()));
        }
    }
}

async fn read(
    Span { shard, pieces, used, is_warm, .. }: Span,
    staged: Option<OwnedSemaphorePermit>,
    shared: Arc<Shared>,
) {
    let start = Instant::now();
    let size: u64 = pieces.iter().map(|piece| piece.size()).sum();
    let _span = span!("read", shard = %shard.location(), bytes = size);
    let parts = pieces.iter().map(|piece| piece.range.clone()).collect();
    let wanted = Wanted { parts, used, share: shared.disk.share, is_repair: false };
    let options = if is_warm { shared.disk.options.clone() } else { shared.disk.options_for(&shard, size) };
    let read = std::panic::AssertUnwindSafe(shard.data.read(wanted, &options)).catch_unwind().await;
    drop(staged);
    if shard.data.is_plain_remote() {
        shared.note(size, start.elapsed());
    }
    let failed =
        |_| Err(error!(Internal, "internal error while reading {}; please report it", shard.location()));
    match read.unwrap_or_else(failed) {
        Ok(Fetched { parts, writes }) => {
            shared.budget.fill(&pieces, Ok(parts));
            // The readers need not wait for this. Holding the pieces keeps their bytes in the budget until the cache has
            // them.
            writes.finish().await;
        }
        Err(error) => shared.budget.fill(&pieces, Err(error)),
    }
}
