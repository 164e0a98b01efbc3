//! Says what each batch is made of, before any of its samples is decoded.
//!
//! A [`BatchPlan`] is any number of rows, each a list of [`Read`]s from any shards. Since it has their real
//! sizes, the driver can admit it to memory and split it over threads by its `RowCost`, whatever the
//! fields are.
//!
//! A [`Source`] is data together with its order. Numbered rows are planned from indexes alone. A stream must be read
//! in order to be planned, so its reads come with their bytes.

mod cost;
mod frame_reads;
mod image_reads;
mod member_reads;
mod numbered;
mod part_reads;
mod row_planner;
mod sample_reads;
mod segment_reads;
mod streamed;

use std::ops::Range;
use std::sync::Arc;

use loader_base::pool::Buffer;
use loader_base::stats::Meter;
use loader_base::{Error, Result};
use loader_format::index::Entry;
use loader_store::cache::{Records, Share};

pub(crate) use self::cost::{RowCost, VariableSize};
pub(crate) use self::image_reads::CHAT_MARK;
pub(crate) use self::member_reads::MemberNames;
pub(crate) use self::member_reads::USUAL_KEY_LENGTH;
pub(crate) use self::part_reads::{PART_MARK, PartContent};
pub(crate) use self::row_planner::RowPlanner;
pub(crate) use self::sample_reads::PLAN_BYTES_PER_READ;
pub use self::segment_reads::ElementRun;
pub(crate) use self::segment_reads::SegmentLists;
use crate::dataset::Shard;
use crate::dataset::members::MemberChoice;
use crate::order::{Cursor, Order, Ordering, Row, Sequence, Shuffle, StepRows};
use crate::rows::Data;
use crate::rows::growth::Epochs;

/// A window of plans may be this many rows longer than was asked, in order to end where a window of buckets does.
const MAX_EXTRA_ROWS: u64 = 1 << 14;

/// One step of one rank.
pub struct BatchPlan {
    pub at: Cursor,
    pub after: Cursor,
    pub rows: Vec<PlannedRow>,
    /// The reads of all rows, in their order.
    pub reads: Vec<Read>,
    pub contents: Contents,
    /// The shards, which each read names by their place in this list. The plans of one window share the list.
    pub shards: Arc<[Arc<Shard>]>,
}

/// What the reads of a plan hold.
pub enum Contents {
    /// A row has a read for its sample as the tar stores it, and one for what each layer adds.
    Samples,
    /// A row has a read for each member that the fields want, and then those for the parts of its recordings.
    Members(MemberNames),
    /// A row has reads for the parts of arrays that its segments take.
    Segments(SegmentLists),
    /// A row has one read, which is the row as another process has fetched and encoded it.
    Encoded,
}

#[derive(Clone)]
pub struct PlannedRow {
    pub row: Row,
    /// Its part of the plan's reads.
    pub reads: Range<u32>,
}

pub enum Read {
    Range(ShardRange),
    /// A checksummed block, and the bytes of it that are needed. Other rows may need the rest.
    Part(ShardRange, Range<u32>),
    /// The bytes have already been read and checked.
    Ready(Buffer),
    /// Its index could not be read. The error waits for its row, so that earlier batches still come.
    Failed(Error),
}

#[derive(Clone, Copy)]
pub struct ShardRange {
    pub shard: u32,
    /// Two reads are neighbours if no other sample that is used lies between them. Their ordinals then differ by at most
    /// one.
    pub ordinal: u64,
    pub entry: Entry,
    /// The bytes of the member's sample that are fetched before and after it.
    pub before: u32,
    pub after: u32,
}

impl ShardRange {
    /// Returns the range that a disk or a store is asked for.
    pub fn fetched(&self) -> Range<u64> {
        self.entry.offset - u64::from(self.before)..self.entry.range().end + u64::from(self.after)
    }
}

/// What is known beforehand of how a source is read.
#[derive(Clone, Copy)]
pub struct AccessPattern {
    /// The bytes that are read for each row, or 0 if that is unknown.
    pub mean_size: u64,
    /// The bytes that all ranks of this node read, taking all epochs together.
    pub node_bytes: u64,
    /// Identifies this rank's share of the samples to the cache.
    pub share: Share,
    /// The memory that planning a row takes.
    pub plan_bytes_per_row: u64,
    /// The number of places in the dataset that are read from at once.
    pub open_strands: u64,
    /// The bytes that are read from one of those places before the order moves on to another.
    pub run_bytes: u64,
    /// Whether neighbouring samples are needed at about the same time.
    pub reads_runs: bool,
    /// Whether the next epoch may be started before the caller asks for it. That would run a stream's commands too early.
    pub may_read_ahead: bool,
    /// Whether data that fits in memory may be kept there for later epochs.
    pub may_fill_page_cache: bool,
    /// Whether any shard refers to other files.
    pub has_in_place: bool,
}

/// How much a planner may plan at once. It always plans one step.
#[derive(Clone, Copy)]
pub struct WindowSize {
    pub rows: u64,
    pub steps: u64,
}

/// Plans one step after another.
pub trait Planner: Send {
    /// Returns the step that will be planned next.
    fn at(&self) -> Cursor;

    /// Plans the next window of steps. An error ends the iteration.
    fn plan(&mut self, size: WindowSize) -> Result<Vec<BatchPlan>>;
}

/// A dataset in its order.
pub trait Source: Send + Sync {
    fn order(&self) -> &dyn Order;

    fn access_pattern(&self) -> AccessPattern;

    /// Plans from `at` on, with at most `memory` bytes of its own.
    fn planner(&self, at: Cursor, memory: u64, meter: Arc<Meter>) -> Box<dyn Planner>;

    /// Names what a slow planner must be waiting for.
    fn planning_waits_for(&self) -> &'static str;

    /// Returns the rows of the step at `at` without reading anything. Only numbered samples allow this.
    fn outline(&self, at: Cursor, portions: u64) -> Result<StepOutline>;

    /// Returns the name of the shard that a row's sample is in.
    fn shard_of(&self, row: Row) -> String;

    /// Plans a batch whose one row is tried in place of a plan's bad row, or returns `None` when nothing is left to try.
    ///
    /// That row depends only on the data, the position and the attempt, which counts from 0.
    fn substitute(
        &self,
        plan: &BatchPlan,
        row: usize,
        attempt: u64,
        meter: &Arc<Meter>,
    ) -> Result<Option<BatchPlan>>;

    /// Returns room in the dataset's cache for `per_sample` records of each sample, if it has a cache.
    fn records(&self, per_sample: u64) -> Option<Records>;
}

/// A step's rows as numbers.
pub struct StepOutline {
    pub rows: Vec<Row>,
    /// For each row, the portion of the batch that it is in.
    pub owners: Vec<u64>,
    pub after: Cursor,
}

/// What the fields need of each row.
#[derive(Clone)]
pub enum Wanted {
    Samples,
    Members(Arc<MemberChoice>),
    /// The parts of the arrays with these extensions that the row's segments take.
    Arrays(Arc<[String]>),
}

/// Puts data in its order. `memory` is the loader's whole budget, on which the order of a stream depends.
pub fn open_source(
    data: &Data,
    wanted: Wanted,
    ordering: Ordering<'_>,
    memory: u64,
) -> Result<Box<dyn Source>> {
    if let Data::Streamed(stream) = data
        && ordering.buckets.is_none()
        && ordering.batching.shuffle != Shuffle::Listed
    {
        return Ok(Box::new(streamed::StreamedSource::new(stream.clone(), ordering.batching, memory)?));
    }
    let (sequence, sizes) = (Sequence::new(data, ordering)?, Epochs::of_sources(data, ordering.history));
    Ok(Box::new(numbered::NumberedSource::new(data.clone(), sizes, wanted, sequence)))
}

impl WindowSize {
    /// Returns an empty plan and the rows for each step of the window that begins at `first`.
    fn list(
        self,
        sequence: &Sequence,
        steps: &mut StepRows,
        first: Cursor,
    ) -> Result<Vec<(BatchPlan, Vec<Row>)>> {
        let mut window = Vec::new();
        let mut rows = 0;
        let mut at = first;
        loop {
            let step_rows = steps.rows(at)?;
            let after = sequence.advance(at)?;
            rows += step_rows.len() as u64;
            window.push((BatchPlan::new(at, after), step_rows));
            // The steps that buckets cut from one sorted window have one position. Their samples lie side by side only
            // when they are taken together, so a window of plans that ended among them would need many more requests.
            let is_among_buckets = (after.epoch, after.position) == (at.epoch, at.position);
            let most_rows = self.rows.saturating_add(if is_among_buckets { MAX_EXTRA_ROWS } else { 0 });
            at = after;
            // The next epoch may never be asked for, so a window does not run into it.
            let ends_epoch = at.iteration != first.iteration && sequence.batching().steps.is_none();
            if ends_epoch || rows >= most_rows || window.len() as u64 >= self.steps {
                return Ok(window);
            }
        }
    }
}

impl Read {
    pub fn length(&self) -> u64 {
        match self {
            Self::Range(range) => range.entry.length,
            Self::Ready(bytes) => bytes.len() as u64,
            Self::Part(_, bytes) => bytes.len() as u64,
            Self::Failed(_) => 0,
        }
    }

    /// Returns the checksummed range that it lies in, unless there is nothing to read.
    #[inline]
    pub fn range(&self) -> Option<&ShardRange> {
        match self {
            Self::Range(range) | Self::Part(range, _) => Some(range),
            Self::Ready(_) | Self::Failed(_) => None,
        }
    }
}

impl BatchPlan {
    pub fn new(at: Cursor, after: Cursor) -> Self {
        Self {
            at,
            after,
            rows: Vec::new(),
            reads: Vec::new(),
            contents: Contents::Samples,
            shards: Arc::default(),
        }
    }

    pub fn push(&mut self, row: Row, reads: impl IntoIterator<Item = Read>) {
        let start = self.reads.len() as u32;
        self.reads.extend(reads);
        self.rows.push(PlannedRow { row, reads: start..self.reads.len() as u32 });
    }

    /// Returns the places in `reads` of these rows' reads.
    pub(crate) fn reads_of(&self, rows: Range<usize>) -> Range<usize> {
        self.rows[rows.start].reads.start as usize..self.rows[rows.end - 1].reads.end as usize
    }

    /// Returns the bytes that these rows take in their shards.
    pub(crate) fn stored_bytes(&self, rows: Range<usize>) -> u64 {
        self.reads[self.reads_of(rows)].iter().map(Read::length).sum()
    }

    /// Returns whether a row should be decoded by the thread that decodes the row before it.
    fn follows(&self, row: usize) -> bool {
        matches!(&self.contents, Contents::Members(names) if names.parts.get(row).is_some_and(|it| it.follows))
    }

    pub(crate) fn all_rows(&self) -> Range<usize> {
        0..self.rows.len()
    }
}
