//! The byte budget: what has been fetched and not yet used, and who waits for it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::pool::Buffer;
use crate::stats::Meter;
use crate::sync::{Condvar, Mutex};
use crate::{Result, interrupt};

pub struct Held {
    budget: u64,
    pub meter: Arc<Meter>,
    /// The bytes of pieces that are in memory or on their way.
    bytes: Mutex<u64>,
    freed: Notify,
    arrived: Condvar,
}

impl Held {
    pub fn new(budget: u64, meter: Arc<Meter>) -> Arc<Self> {
        let (bytes, freed, arrived) = Default::default();
        Arc::new(Self { budget, meter, bytes, freed, arrived })
    }

    /// A piece that will be admitted, and then filled.
    pub fn piece(self: &Arc<Self>, range: Range<u64>) -> Arc<Piece> {
        Arc::new(Piece { range, bytes: OnceLock::new(), counted: OnceLock::new(), held: self.clone() })
    }

    /// Waits until the pieces fit in the budget, or in `allowance` if that is more. It has one caller.
    pub async fn admit(&self, pieces: &[Arc<Piece>], allowance: u64) {
        let size: u64 = pieces.iter().map(|piece| piece.size()).sum();
        while *self.bytes.lock() + size > self.budget.max(allowance) {
            self.freed.notified().await;
        }
        *self.bytes.lock() += size;
        self.meter.span_bytes.fetch_add(size, Relaxed);
        pieces.iter().for_each(|piece| *piece.counted.get_or_init(|| ()));
    }

    /// Gives each piece its bytes, or all of them the error.
    pub fn fill(&self, pieces: &[Arc<Piece>], read: Result<Vec<Buffer>>) {
        match read {
            Ok(parts) => pieces.iter().zip(parts).for_each(|(piece, bytes)| drop(piece.bytes.set(Ok(bytes)))),
            Err(error) => pieces.iter().for_each(|piece| drop(piece.bytes.set(Err(error.clone())))),
        }
        // Taking the lock first means that no waiter is between its look and its sleep.
        drop(self.bytes.lock());
        self.arrived.notify_all();
    }
}

/// Part of a span. Its bytes are freed when the last batch that needs it is done.
pub struct Piece {
    pub range: Range<u64>,
    bytes: OnceLock<Result<Buffer>>,
    counted: OnceLock<()>,
    held: Arc<Held>,
}

impl Piece {
    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn has_come(&self) -> bool {
        self.bytes.get().is_some()
    }

    /// These bytes of the shard. Any wait for them is added to `waited`.
    pub fn wait(&self, range: Range<u64>, waited: &mut Duration) -> Result<&[u8]> {
        loop {
            if let Some(bytes) = self.bytes.get() {
                let inside =
                    (range.start - self.range.start) as usize..(range.end - self.range.start) as usize;
                return bytes.as_ref().map(|bytes| &bytes[inside]).map_err(Clone::clone);
            }
            let (start, mut guard) = (Instant::now(), self.held.bytes.lock());
            if !self.has_come() {
                self.held.arrived.wait_for(&mut guard, interrupt::SLICE);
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
            self.held.meter.span_bytes.fetch_sub(self.size(), Relaxed);
            *self.held.bytes.lock() -= self.size();
            self.held.freed.notify_one();
        }
    }
}
