//! Turns any numbered rows into reads: the rows give their segments, and the indexes give the byte ranges of those.

use std::sync::Arc;

use foldhash::HashMap;
use loader_base::stats::Meter;
use loader_base::{Error, Result};
use loader_format::Digest;

use super::member_reads::MemberPlanner;
use super::part_reads::PartPlanner;
use super::sample_reads::SamplePlanner;
use super::segment_reads::SegmentPlanner;
use super::{BatchPlan, Read, Wanted};
use crate::dataset::Dataset;
use crate::dataset::lookup::ShardList;
use crate::dataset::pages::{DEFAULT_GENERATION, IndexPages};
use crate::order::Row;
use crate::rows::growth::{self, Epochs};
use crate::rows::{Data, MEMORY_FOR_ONE_CALLER, RowCache, RowShape, Rows, Segment, checked_segments};

/// Rows are prepared about this many at a time. What those need must fit in the cache together, and rows that are
/// drawn at random share nothing.
const PREPARED_ROWS: usize = 1 << 14;
const PREPARED_RANDOM_ROWS: usize = 256;

/// Gives each row its reads, in one of the ways that [`Contents`](super::Contents) lists.
pub trait ReadPlanner: Send {
    /// Prepares a plan that will get so many rows.
    fn begin_step(&mut self, plan: &mut BatchPlan, rows: usize);

    /// Adds a row to a plan. Its reads may be incomplete until the window ends.
    fn add(&mut self, plan: &mut BatchPlan, next: WindowRow<'_>, shards: &mut ShardList);

    /// Adds a row whose segments could not be found.
    fn add_failed(&mut self, plan: &mut BatchPlan, row: Row, error: Error) {
        plan.push(row, [Read::Failed(error)]);
    }

    /// Finishes a plan that has all its rows.
    fn end_step(&mut self, _plan: &mut BatchPlan, _shards: &ShardList) {}

    /// Loads all that the window's rows lack of the indexes, and completes their reads.
    fn end_window(
        &mut self,
        plans: &mut [BatchPlan],
        shards: &mut ShardList,
        cache: &mut RowCache,
    ) -> Result<()>;
}

pub struct WindowRow<'a> {
    /// The place of its plan in the window.
    pub step: usize,
    pub row: Row,
    pub dataset: &'a Dataset,
    pub segments: &'a [Segment],
}

/// How much of the indexes is kept in each of two generations of pages.
#[derive(Clone, Copy)]
pub struct PageSizes {
    pub entry_bytes: usize,
    pub member_bytes: usize,
    pub member_pages: usize,
    /// Whether rows are drawn at random, so that every page is needed again and again.
    pub is_random: bool,
}

/// The rows of each source, in each version that has been needed.
struct Versions {
    /// The present rows of each source come first.
    rows: Vec<Arc<dyn Rows>>,
    /// It is empty if no source has an earlier version.
    sizes: Arc<[Epochs]>,
    places: HashMap<Digest, usize>,
}

impl Versions {
    /// Returns the place in `rows` of the version that a row belongs to.
    #[inline]
    fn place_of(&mut self, row: Row) -> Result<usize> {
        let source = usize::from(row.id.source);
        let Some(version) = self.sizes.get(source).and_then(|it| it.earlier_version(row.id.epoch)) else {
            return Ok(source);
        };
        if !self.places.contains_key(&version.digest) {
            self.rows.push(growth::rebuild(&*self.rows[source], version)?);
            self.places.insert(version.digest, self.rows.len() - 1);
        }
        Ok(self.places[&version.digest])
    }
}

pub struct RowPlanner {
    versions: Versions,
    reads: Box<dyn ReadPlanner>,
    cache: RowCache,
    prepared_rows: usize,
}

impl RowPlanner {
    pub(super) fn new(
        data: &Data,
        wanted: &Wanted,
        sizes: PageSizes,
        memory: u64,
        meter: Arc<Meter>,
    ) -> Self {
        let member_pages =
            || IndexPages::new(sizes.member_bytes, sizes.is_random).with_most_pages(sizes.member_pages);
        let reads: Box<dyn ReadPlanner> = match wanted {
            Wanted::Samples => {
                Box::new(SamplePlanner::new(IndexPages::new(sizes.entry_bytes, sizes.is_random)))
            }
            Wanted::Members(choice) => {
                let members = MemberPlanner::new(choice.clone(), member_pages());
                match choice.parts.is_empty() && *data.shape() == RowShape::Sample {
                    true => Box::new(members),
                    false => Box::new(PartPlanner::new(members, choice.clone(), data.sources())),
                }
            }
            Wanted::Arrays(arrays) => Box::new(SegmentPlanner::new(data.sources(), arrays.clone())),
        };
        let prepared_rows = if sizes.is_random { PREPARED_RANDOM_ROWS } else { PREPARED_ROWS };
        Self {
            versions: Versions { rows: data.sources(), sizes: [].into(), places: HashMap::default() },
            reads,
            cache: RowCache::new(memory, member_pages(), meter),
            prepared_rows,
        }
    }

    /// Returns a planner for rows that are asked for one at a time.
    pub(crate) fn for_one_caller(data: &Data, wanted: &Wanted, meter: Arc<Meter>) -> Self {
        let (entry_bytes, member_bytes) = (DEFAULT_GENERATION, DEFAULT_GENERATION);
        let sizes = PageSizes { entry_bytes, member_bytes, member_pages: usize::MAX, is_random: false };
        Self::new(data, wanted, sizes, MEMORY_FOR_ONE_CALLER, meter)
    }

    /// Makes it take each row from the version of its source that the row's epoch has.
    pub(super) fn in_epochs(mut self, sizes: Arc<[Epochs]>) -> Self {
        if sizes.iter().any(|it| !it.earlier().is_empty()) {
            self.versions.sizes = sizes;
        }
        self
    }

    pub fn segments(&mut self, source: u16, row: u64) -> Result<Vec<Segment>> {
        let mut segments = Vec::new();
        checked_segments(&*self.versions.rows[usize::from(source)], row, &mut self.cache, &mut segments)
            .map(|()| segments)
    }

    /// Gives an empty plan one row.
    pub(crate) fn plan_row(&mut self, plan: BatchPlan, row: Row) -> Result<BatchPlan> {
        Ok(self.plan(vec![(plan, vec![row])])?.swap_remove(0))
    }

    /// Gives each of a window's empty plans the rows that come with it.
    pub fn plan(&mut self, window: Vec<(BatchPlan, Vec<Row>)>) -> Result<Vec<BatchPlan>> {
        let (mut plans, steps): (Vec<BatchPlan>, Vec<Vec<Row>>) = window.into_iter().unzip();
        let (mut shards, mut segments) = (ShardList::default(), Vec::new());
        let steps_at_once = self.prepared_rows.div_ceil(steps[0].len());
        for (step, (plan, rows)) in plans.iter_mut().zip(&steps).enumerate() {
            if step % steps_at_once == 0 {
                self.prepare(steps[step..].iter().take(steps_at_once).flatten())?;
            }
            plan.rows.reserve(rows.len());
            self.reads.begin_step(plan, rows.len());
            for &row in rows {
                let place = self.versions.place_of(row)?;
                let source = &*self.versions.rows[place];
                match checked_segments(source, row.id.index, &mut self.cache, &mut segments) {
                    Ok(()) => {
                        let next = WindowRow { step, row, dataset: source.dataset(), segments: &segments };
                        self.reads.add(plan, next, &mut shards);
                    }
                    Err(error) => self.reads.add_failed(plan, row, error),
                }
            }
            self.reads.end_step(plan, &shards);
        }
        self.reads.end_window(&mut plans, &mut shards, &mut self.cache)?;
        let shards: Arc<[_]> = shards.shards.into();
        plans.iter_mut().for_each(|plan| plan.shards = shards.clone());
        Ok(plans)
    }

    fn prepare<'a>(&mut self, rows: impl Iterator<Item = &'a Row>) -> Result<()> {
        let mut by_version = vec![Vec::new(); self.versions.rows.len()];
        for &row in rows {
            let place = self.versions.place_of(row)?;
            by_version.resize(self.versions.rows.len(), Vec::new());
            by_version[place].push(row.id.index);
        }
        self.versions
            .rows
            .iter()
            .zip(by_version)
            .try_for_each(|(it, rows)| it.prepare(&rows, &mut self.cache))
    }
}
