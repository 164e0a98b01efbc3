//! Divides `memory` between the slots of batches and the spans that are fetched ahead.
//!
//! The mean size of a sample decides only that division. Each batch is admitted by its own real size.

use loader_base::memory::{self, share};
use loader_base::{Result, ensure, process, text};

use crate::codec::Limits;
use crate::plan::{AccessPattern, RowCost, VariableSize};

const DEFAULT_MEMORY: u64 = 1 << 30;
/// For the sake of longer requests, the ranks of a node may together take this fraction of its available memory.
const MAX_MACHINE_FRACTION: f64 = 0.125;
/// Of the memory for reading, about this fraction can hold the runs that one step needs.
const USABLE_FRACTION: f64 = 0.65;
/// The default holds at least this many batches, so that two which are larger than the mean can be made at once.
const DEFAULT_BATCHES: u64 = 5;
const MAX_BATCH_BYTES: u64 = 1 << 46;
/// The batches in progress are one for each thread and this many more, but at least `MIN_DEPTH`.
const BATCHES_BEYOND_THREADS: u64 = 2;
const MIN_DEPTH: u64 = 4;
/// Tiny batches are made this many bytes ahead, up to `MAX_TINY_DEPTH` of them, so that threads wake less often.
const TINY_BATCHES_BYTES: u64 = 8 << 20;
const MAX_TINY_DEPTH: u64 = 32;
/// The number of batches that a trainer holds: the current one and the one before.
const HELD_BATCHES: u64 = 2;
/// The ring may keep at least this fraction of the memory for reuse.
const MIN_SPARE_FRACTION: f64 = 0.125;

/// The limits on one row and on a padded column are worked out from at least this much memory. They are needed because the
/// oldest batch is admitted whatever its size.
const LEAST_FOR_LIMITS: u64 = 256 << 20;
/// If the caller has not set `memory`, a padded column may take this many times the default.
const PADDED_OVER_DEFAULT: u64 = 8;

#[derive(Clone, Copy)]
pub struct Budget {
    pub memory: u64,
    pub limits: Limits,
    threads: u64,
    /// The bytes of the slots of a batch of mean size.
    usual_batch: u64,
    /// Whether the size of a batch can be known before one is made.
    is_batch_known: bool,
    /// Whether a batch may be many times its stored size.
    expands: bool,
}

impl Budget {
    /// Chooses the budget. `mean_size` is a sample's stored bytes, or 0 if that is unknown.
    pub fn new(
        memory: Option<u64>,
        rows: u64,
        mean_size: u64,
        cost: RowCost,
        threads: usize,
    ) -> Result<Self> {
        let stored = rows.saturating_mul(mean_size);
        let decoded = cost.output_bytes(rows, stored, 1.0);
        let batch = decoded.max(stored);
        ensure!(
            batch < MAX_BATCH_BYTES,
            Usage,
            "a batch would take {}; use a smaller batch_size",
            text::size(batch)
        );
        let padded_share = if memory.is_some() { 1 } else { PADDED_OVER_DEFAULT };
        let memory = memory.unwrap_or((DEFAULT_BATCHES * batch).max(DEFAULT_MEMORY));
        ensure!(
            memory >= (2 * batch).max(1),
            Usage,
            "memory is {}, but two batches take {}; raise it, or use a smaller batch_size",
            text::size(memory),
            text::size(2 * batch)
        );
        // Batches differ in size, and a slot that grows is made with room to spare.
        let slack = if cost.variable == VariableSize::Planned { 0.125 } else { 0.5 };
        let usual_batch = decoded + share(slack, decoded.min(stored));
        let expands = cost.variable == VariableSize::Expanded;
        let limit = memory.max(LEAST_FOR_LIMITS);
        let limits = Limits { row: limit / 2, padded: limit.saturating_mul(padded_share) };
        Ok(Self {
            memory,
            limits,
            threads: threads as u64,
            usual_batch,
            is_batch_known: mean_size > 0 && !expands,
            expands,
        })
    }

    /// Raises the default until each run is one request, as far as the machine allows. The limits stay as they are.
    ///
    /// That pays with a remote store, where each request costs. A disk is as fast with the shorter requests.
    pub fn grow_for(&mut self, pattern: &AccessPattern) {
        // All strands begin their runs at about the same step, so all those runs must be in memory at once.
        let runs = pattern.open_strands.saturating_mul(pattern.run_bytes).min(pattern.node_bytes);
        let wanted = (runs as f64 / USABLE_FRACTION) as u64 + self.slots(true);
        if pattern.reads_runs && wanted > self.memory {
            let allowed =
                share(MAX_MACHINE_FRACTION, memory::available().unwrap_or(0)) / process::local_ranks() as u64;
            self.memory = self.memory.max(wanted.min(allowed));
        }
    }

    /// Returns how many batches of this size are worth having ready or in the making, whatever memory allows.
    pub(crate) fn wanted_depth(&self, batch: u64) -> usize {
        let tiny = (TINY_BATCHES_BYTES / batch.max(1)).min(MAX_TINY_DEPTH);
        (self.threads + BATCHES_BEYOND_THREADS).max(MIN_DEPTH).max(tiny) as usize
    }

    /// Returns how many batches of mean size are ready or in the making.
    pub(crate) fn usual_depth(&self) -> usize {
        let fitting = self.memory / 2 / self.usual_batch.max(1);
        self.wanted_depth(self.usual_batch).min(fitting.max(1) as usize)
    }

    /// Returns the bytes of the batches that are ready or in the making. They may use what spans leave unused.
    pub fn slots(&self, holds_spans: bool) -> u64 {
        let usual = self.usual_depth() as u64 * self.usual_batch;
        if holds_spans && self.is_batch_known { usual.min(self.memory / 2) } else { self.memory / 2 }
    }

    /// Returns the bytes that plans and spans may take.
    pub fn spans(&self) -> u64 {
        self.memory - self.slots(true)
    }

    /// Returns the bytes of the slots that are kept for reuse.
    pub fn spare(&self) -> u64 {
        let cycling = if self.expands {
            u64::MAX
        } else {
            (self.usual_depth() as u64 + HELD_BATCHES) * self.usual_batch
        };
        cycling.max(share(MIN_SPARE_FRACTION, self.memory)).min(self.memory / 2)
    }
}
