//! Cuts storage into strands for shuffled reading, and those into runs. Saved states depend on every constant here.

/// The fewest strands. With fewer, training on data sorted by class loses accuracy: see
/// `docs/guarantees.md`.
pub(crate) const STRANDS: u64 = 1024;
/// A run covers about this much, which an object store serves efficiently.
pub(crate) const RUN_BYTES: u64 = 8 << 20;
/// A strand has at least this many runs, so that its order differs between epochs.
pub(crate) const RUNS_IN_A_STRAND: u64 = 8;

pub(crate) fn strand_count(lanes: u64) -> u64 {
    STRANDS.next_multiple_of(lanes)
}

/// Returns the number of samples in a run of the longest strand.
pub(crate) fn run_length(samples: u64, mean_size: u64, lanes: u64) -> u64 {
    let longest_strand = samples.div_ceil(strand_count(lanes));
    (RUN_BYTES / mean_size.max(1)).min(longest_strand / RUNS_IN_A_STRAND).max(1)
}
