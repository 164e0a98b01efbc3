//! Fetches spans in the order of their first need, within a budget of bytes.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;

use crate::dataset::Shard;
use crate::stats::Meter;
use crate::store::net::{self, Net, Task};
use crate::telemetry::span;
use crate::{Result, error, interrupt};

struct Shared {
    meter: Arc<Meter>,
    /// The bytes of pieces that are in memory or on their way.
    held: Mutex<u64>,
    freed: Notify,
    arrived: Condvar,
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
        let shared =
            Arc::new(Shared { meter, held: Mutex::new(0), freed: Notify::new(), arrived: Condvar::new() });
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
        Arc::new(Piece { range, bytes: OnceLock::new(), counted: OnceLock::new(), shared: self.shared.clone() })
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
            if reads.len() >= connections {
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
    let _span = span!("read", shard = %shard.location(), bytes = pieces.iter().map(|piece| piece.size()).sum::<u64>());
    let read = shard.data.read(pieces.iter().map(|piece| piece.range.clone()).collect(), &shared.meter);
    let read = std::panic::AssertUnwindSafe(read).catch_unwind().await;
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
