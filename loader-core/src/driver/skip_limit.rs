//! Counts an iteration's bad samples, tells of them, and ends the job when there are too many.

use loader_base::{Result, ensure};

/// This many bad samples are each logged. After that, a line is logged whenever their number doubles.
const LOGGED_IN_FULL: u64 = 20;
/// If an epoch's length is unknown, the limit is based on the samples so far, but on at least this many.
const LEAST_EPOCH: u64 = 1000;
/// Keeps a product such as 0.07 × 100 from rounding up to 8.
const ROUNDING_ERROR: f64 = 5e-7;

pub struct SkipLimit {
    share: f64,
    epoch_rows: Option<u64>,
    rows: u64,
    bad: u64,
}

impl SkipLimit {
    pub fn new(share: f64, epoch_rows: Option<u64>) -> Self {
        Self { share, epoch_rows, rows: 0, bad: 0 }
    }

    /// Counts a batch, given what was wrong with each sample that was replaced in it.
    pub fn count(&mut self, rows: u64, faults: &[String]) -> Result<()> {
        self.rows += rows;
        faults.iter().try_for_each(|fault| self.count_bad(fault))
    }

    fn count_bad(&mut self, fault: &str) -> Result<()> {
        self.bad += 1;
        let Self { share, bad, .. } = *self;
        let whole = self.epoch_rows.unwrap_or(self.rows.max(LEAST_EPOCH));
        ensure!(
            bad as f64 <= (share * whole as f64 - ROUNDING_ERROR).ceil(),
            Data,
            "{bad} of this rank's {whole} samples in the epoch were bad or skipped, which is over \
             max_skipped={share:?}; repair the data, or raise max_skipped. The latest: {fault}"
        );
        if bad <= LOGGED_IN_FULL {
            log::warn!("replaced a bad sample: {fault}");
        } else if bad.is_power_of_two() {
            log::warn!("replaced {bad} bad samples in this epoch so far. The latest: {fault}");
        }
        Ok(())
    }
}
