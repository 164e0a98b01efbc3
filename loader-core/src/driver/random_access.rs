//! Reads single rows outside a loader, by the same path as a loader's.

use std::sync::Arc;

use loader_base::ring::Ring;
use loader_base::stats::Meter;
use loader_base::{Kind, Result, error};

use crate::dataset::members::{MemberChoice, WantedMember};
use crate::fetch::{FetchedBatch, MemberLoader, RowReader, RowView};
use crate::order::{Cursor, Row};
use crate::plan::{BatchPlan, RowPlanner, Wanted};
use crate::rows::{Data, Rows, Segment};

/// A mask is taken to be all zeros if this many rows, spread evenly over the data, have no label.
const MASK_PROBE_ROWS: u64 = 1000;

/// Reads these arrays of rows of tokens, and keeps what it has looked up for the next row.
pub struct RandomAccess {
    planner: RowPlanner,
    reader: RowReader,
}

impl RandomAccess {
    pub fn new(rows: &Arc<dyn Rows>, arrays: &[&str]) -> Self {
        Self::reading(rows, &Wanted::Arrays(arrays.iter().map(|&it| it.into()).collect()))
    }

    fn reading(rows: &Arc<dyn Rows>, wanted: &Wanted) -> Self {
        let meter = Arc::<Meter>::default();
        let planner = RowPlanner::for_one_caller(&Data::Rows(rows.clone()), wanted, meter.clone());
        Self { planner, reader: RowReader::new(Ring::new(0), meter) }
    }

    pub fn with_row<T>(&mut self, number: u64, take: impl FnOnce(&RowView<'_>) -> Result<T>) -> Result<T> {
        self.with_members(number, |view, _| take(view))
    }

    fn with_members<T>(
        &mut self,
        number: u64,
        take: impl FnOnce(&RowView<'_>, &mut MemberLoader<'_>) -> Result<T>,
    ) -> Result<T> {
        let plan = self
            .planner
            .plan_row(BatchPlan::new(Cursor::default(), Cursor::default()), Row::new(0, number, 0))?;
        let outcome = self.reader.with_row(&FetchedBatch::direct(plan), 0, take);
        self.reader.report();
        outcome?
    }

    /// Returns the number of the sample that each of a row's segments is from.
    pub fn samples(&mut self, number: u64) -> Result<Vec<u64>> {
        Ok(self.planner.segments(0, number)?.iter().map(|segment| segment.sample).collect())
    }
}

/// A row that is a part of one sample.
pub struct RowPart {
    pub key: Vec<u8>,
    pub segment: Segment,
    /// The extension and the bytes of each member that was asked for and found.
    pub members: Vec<(&'static str, Vec<u8>)>,
}

/// Reads these members of one clip or step.
pub fn read_part(rows: &Arc<dyn Rows>, number: u64, extensions: &[&'static str]) -> Result<RowPart> {
    let wanted =
        extensions.iter().map(|&it| WantedMember { extensions: vec![it.into()], is_deferred: false });
    let (choice, _) =
        MemberChoice::new(wanted.collect(), rows.dataset()).expect("parts need an index with members");
    let _net = loader_store::net::lease();
    RandomAccess::reading(rows, &Wanted::Members(choice.into())).with_members(number, |view, loader| {
        let found = extensions.iter().filter_map(|&extension| Some((extension, view.member(extension)?)));
        let members = found
            .map(|(extension, member)| Ok((extension, loader.bytes(member)?.into())))
            .collect::<Result<_>>()?;
        Ok(RowPart { key: view.key.into(), segment: view.segment().expect("it is a part"), members })
    })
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
