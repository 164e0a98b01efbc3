//! Divides `memory` between slots and spans.

use crate::{Result, ensure, text};

/// Tiny batches are made this far ahead, so that threads wake less often.
const SMALL_BATCHES: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub struct Budget {
    pub memory: u64,
    /// The slots of one batch, as far as they can be known beforehand.
    batch: u64,
    threads: usize,
}

impl Budget {
    pub fn new(
        memory: Option<u64>,
        rows: u64,
        stored_row: u64,
        decoded_row: u64,
        threads: usize,
    ) -> Result<Self> {
        let (batch, larger) =
            (rows.saturating_mul(decoded_row), rows.saturating_mul(decoded_row.max(stored_row)));
        ensure!(
            larger < 1 << 46,
            Usage,
            "a batch would take {}; use a smaller batch_size",
            text::size(larger)
        );
        let memory = memory.unwrap_or((4 * larger).max(1 << 30));
        ensure!(
            memory >= (2 * larger).max(1),
            Usage,
            "memory is {}, but two batches take {}; raise it, or use a smaller batch_size",
            text::size(memory),
            text::size(2 * larger)
        );
        // A slot that grows is made with room to spare.
        Ok(Self { memory, batch: batch + rows.saturating_mul(decoded_row.min(stored_row)) / 2, threads })
    }

    /// How many batches may be ready or in the making, given the size of the latest.
    pub fn depth(&self, latest: u64) -> usize {
        let batch = self.batch.max(latest).max(1);
        let wanted = (self.threads as u64 + 2).max(4).max((SMALL_BATCHES / batch).min(32));
        wanted.min(self.memory / 2 / batch).max(1) as usize
    }

    /// The slots that are kept for reuse.
    pub fn spare(&self) -> u64 {
        ((self.depth(0) as u64 + 2) * self.batch).max(self.memory / 8).min(self.memory / 2)
    }

    pub fn spans(&self) -> u64 {
        self.memory - (self.depth(0) as u64 * self.batch).min(self.memory / 2)
    }
}
