//! Reads single rows outside a loader, by the same path as a loader's.

use std::sync::Arc;

use loader_base::ring::Ring;
use loader_base::stats::Meter;
use loader_base::{Kind, Result, error};

use crate::fetch::{FetchedBatch, RowReader, RowView};
use crate::order::{Cursor, Row};
use crate::plan::{BatchPlan, RowPlanner, Wanted};
use crate::rows::{Data, Rows};

/// A mask is taken to be all zeros if this many rows, spread evenly over the data, have no label.
const MASK_PROBE_ROWS: u64 = 1000;

/// Reads these arrays of rows of tokens, and keeps what it has looked up for the next row.
pub struct RandomAccess {
    planner: RowPlanner,
    reader: RowReader,
}

impl RandomAccess {
    pub fn new(rows: &Arc<dyn Rows>, arrays: &[&str]) -> Self {
        let (wanted, meter) =
            (Wanted::Arrays(arrays.iter().map(|&it| it.into()).collect()), Arc::<Meter>::default());
        let planner = RowPlanner::for_one_caller(&Data::Rows(rows.clone()), &wanted, meter.clone());
        Self { planner, reader: RowReader::new(Ring::new(0), meter) }
    }

    pub fn with_row<T>(&mut self, number: u64, take: impl FnOnce(&RowView<'_>) -> Result<T>) -> Result<T> {
        let plan = self
            .planner
            .plan_row(BatchPlan::new(Cursor::default(), Cursor::default()), Row::new(0, number, 0))?;
        let outcome = self.reader.with_row(&FetchedBatch::direct(plan), 0, |view, _| take(view));
        self.reader.report();
        outcome?
    }

    /// Returns the number of the sample that each of a row's segments is from.
    pub fn samples(&mut self, number: u64) -> Result<Vec<u64>> {
        Ok(self.planner.segments(0, number)?.iter().map(|segment| segment.sample).collect())
    }
}

/// Refuses a mask under which these rows would teach the wrong thing, or nothing at all.
///
/// `is_named` says that the caller named the mask, and did not just get it by default.
pub fn check_mask(rows: &Arc<dyn Rows>, mask: &str, is_named: bool) -> Result<()> {
    rows.check_keeps_chats(mask, is_named)?;
    let (_net, mut access) = (loader_store::net::lease(), RandomAccess::new(rows, &[mask]));
    for number in (0..rows.count()).step_by(rows.count().div_ceil(MASK_PROBE_ROWS) as usize) {
        match access.with_row(number, |view| Ok(view.labelled_tokens(Some(mask)))) {
            Ok(0) => {}
            // The loader reports or skips a bad row when it comes to it.
            Err(error) if error.kind() != Kind::Sample => return Err(error),
            _ => return Ok(()),
        }
    }
    Err(error!(
        Data,
        "{mask} is all zeros in the rows of {}, so there is nothing to learn; store 1 for each token of an answer. \
         transformers gives such a mask if the chat template has no {{% generation %}} block",
        rows.dataset().locate(0).shard.location()
    ))
}
