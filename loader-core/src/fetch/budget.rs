//! The byte budget: what has been fetched and not yet used, and who waits for it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use loader_base::stats::Meter;
use loader_base::sync::{Condvar, Mutex};
use loader_base::{Result, interrupt};
use tokio::sync::Notify;

pub struct ByteBudget {
    limit: u64,
    pub meter: Arc<Meter>,
    /// The bytes of pieces that are in memory or on their way.
    bytes: Mutex<Held>,
    freed: Notify,
    arrived: Condvar,
}

#[derive(Default)]
struct Held {
    all: u64,
    /// The bytes of the pieces that are kept beyond their window.
    kept: u64,
}

impl ByteBudget {
    pub fn new(limit: u64, meter: Arc<Meter>) -> Arc<Self> {
        Arc::new(Self {
            limit,
            meter,
            bytes: Mutex::default(),
            freed: Notify::new(),
            arrived: Condvar::default(),
        })
    }

    /// Returns an empty piece, which will be admitted and then filled.
    pub fn piece(self: &Arc<Self>, range: Range<u64>) -> Arc<Piece> {
        Arc::new(Piece {
            range,
            bytes: OnceLock::new(),
            is_admitted: AtomicBool::new(false),
            is_kept: AtomicBool::new(false),
            budget: self.clone(),
        })
    }

    /// Waits until the pieces fit in the budget, or in `allowance` if that is more. It has one caller.
    ///
    /// Kept pieces may never be freed, so they come on top of the allowance.
    pub async fn admit(&self, pieces: &[Arc<Piece>], allowance: u64) {
        let size: u64 = pieces.iter().map(|piece| piece.size()).sum();
        let fits = |held: &Held| held.all + size <= self.limit.max(allowance + held.kept);
        while !fits(&self.bytes.lock()) {
            self.freed.notified().await;
        }
        let mut held = self.bytes.lock();
        held.all += size;
        held.kept +=
            pieces.iter().filter(|piece| piece.is_kept.load(Relaxed)).map(|piece| piece.size()).sum::<u64>();
        self.meter.span_bytes.fetch_add(size, Relaxed);
        pieces.iter().for_each(|piece| piece.is_admitted.store(true, Relaxed));
    }

    /// Gives each piece its bytes, or all of them the error.
    pub fn fill(&self, pieces: &[Arc<Piece>], read: Result<Vec<Bytes>>) {
        match read {
            Ok(parts) => pieces.iter().zip(parts).for_each(|(piece, bytes)| drop(piece.bytes.set(Ok(bytes)))),
            Err(error) => pieces.iter().for_each(|piece| drop(piece.bytes.set(Err(error.clone())))),
        }
        // Taking the lock first ensures that no waiter has checked its piece and is about to sleep.
        drop(self.bytes.lock());
        self.arrived.notify_all();
    }
}

/// Part of a span. Its bytes are freed when the last batch that needs it is done.
pub struct Piece {
    pub range: Range<u64>,
    bytes: OnceLock<Result<Bytes>>,
    is_admitted: AtomicBool,
    is_kept: AtomicBool,
    budget: Arc<ByteBudget>,
}

impl Piece {
    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Says that the piece may outlive the window that fetches it. It must not have been admitted yet.
    pub fn keep(&self) {
        self.is_kept.store(true, Relaxed);
    }

    pub(crate) fn has_come(&self) -> bool {
        self.bytes.get().is_some()
    }

    fn place(&self, range: Range<u64>) -> Range<usize> {
        (range.start - self.range.start) as usize..(range.end - self.range.start) as usize
    }

    /// Returns these bytes of the shard, if they have come.
    #[inline]
    pub fn peek(&self, range: Range<u64>) -> Option<&[u8]> {
        Some(&self.bytes.get()?.as_ref().ok()?[self.place(range)])
    }

    /// Waits for these bytes of the shard, and adds that time to `waited`.
    pub fn wait(&self, range: Range<u64>, waited: &mut Duration) -> Result<&[u8]> {
        loop {
            if let Some(bytes) = self.bytes.get() {
                return bytes.as_ref().map(|bytes| &bytes[self.place(range)]).map_err(Clone::clone);
            }
            let start = Instant::now();
            let mut guard = self.budget.bytes.lock();
            if !self.has_come() {
                self.budget.arrived.wait_for(&mut guard, interrupt::SLICE);
            }
            drop(guard);
            *waited += start.elapsed();
            interrupt::check()?;
        }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if *self.is_admitted.get_mut() {
            self.bytes.take();
            self.budget.meter.span_bytes.fetch_sub(self.size(), Relaxed);
            let mut held = self.budget.bytes.lock();
            held.all -= self.size();
            held.kept -= if self.is_kept.load(Relaxed) { self.size() } else { 0 };
            drop(held);
            self.budget.freed.notify_one();
        }
    }
}
