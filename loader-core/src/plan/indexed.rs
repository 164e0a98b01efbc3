//! Plans batches of a dataset that has indexes: the order gives sample numbers, the dataset their shards,
//! and the indexes their byte ranges.

use std::sync::Arc;

use loader_base::stats::Meter;
use loader_base::{Result, error, process, text};
use loader_format::Digester;
use loader_format::index::members::MemberPage;
use loader_store::cache::{Records, Share};

use super::lookup::{ReadPlanner, ShardList};
use super::member_reads::{self, MemberReads};
use super::sample_reads::{PLAN_BYTES_PER_READ, SampleReads};
use super::{
    AccessPattern, BatchPlan, PlannedRow, Planner, Read, Source, StepOutline, Substitute, WindowSize,
};
use crate::dataset::blend::split_number;
use crate::dataset::members::MemberChoice;
use crate::dataset::pages::{IndexPages, Page};
use crate::dataset::{Dataset, Place, Shard};
use crate::order::{Batching, Cursor, Order, Row, Sequence, Shuffle, StepRows};

/// The pages of indexes that are kept for each strand, in bytes, and the bounds on those of all strands.
const PAGES_PER_STRAND: u64 = 24 << 10;
const MIN_PAGES: u64 = 3 << 19;
const MAX_PAGES: u64 = 24 << 20;
/// A page of members takes about this many times the memory of one of entries.
const MEMBER_PAGE_FACTOR: u64 = 4;
/// A generation of those holds one for each strand, and so many more.
const SPARE_MEMBER_PAGES: u64 = 256;
/// A full shuffle needs every page all the time. Each of the two generations of pages gets this part of memory.
const FULL_SHUFFLE_MEMORY_PARTS: u64 = 20;
const MIN_FULL_SHUFFLE_PAGES: u64 = 6 << 20;

pub struct IndexedSource {
    samples: Samples,
    choice: Option<Arc<MemberChoice>>,
    sequence: Sequence,
}

#[derive(Clone)]
struct Samples {
    all: Arc<Dataset>,
    /// The sources of a blend, in which its rows count.
    blended: Option<Arc<[Arc<Dataset>]>>,
}

impl Samples {
    /// A row's dataset, and its place there.
    #[inline]
    fn locate(&self, row: Row) -> (&Dataset, Place<'_>) {
        let Some(sources) = &self.blended else { return (&self.all, self.all.locate(row.epoch, row.sample)) };
        let (source, index) = split_number(row.sample);
        let mut place = sources[source].locate(row.epoch, index);
        place.source = source as u32;
        (&sources[source], place)
    }
}

impl IndexedSource {
    pub fn new(
        all: Arc<Dataset>,
        blended: Option<Arc<[Arc<Dataset>]>>,
        choice: Option<MemberChoice>,
        sequence: Sequence,
    ) -> Self {
        Self { samples: Samples { all, blended }, choice: choice.map(Arc::new), sequence }
    }

    /// `factor` is how much more room it needs than the entries of a dataset with no layers.
    fn pages<P: Page>(&self, memory: u64, factor: u64) -> IndexPages<P> {
        let is_full = self.sequence.batching().shuffle == Shuffle::Full;
        let bytes = match is_full {
            true => (memory / FULL_SHUFFLE_MEMORY_PARTS).max(MIN_FULL_SHUFFLE_PAGES),
            false => factor * (self.sequence.open_strands() * PAGES_PER_STRAND).clamp(MIN_PAGES, MAX_PAGES),
        };
        IndexPages::new(bytes as usize, is_full)
    }

    fn member_pages(&self, memory: u64) -> IndexPages<Arc<MemberPage>> {
        let parts = self.samples.all.most_parts();
        let pages = self.pages(memory, parts * MEMBER_PAGE_FACTOR);
        match self.sequence.batching().shuffle.keeps_lanes() {
            true => {
                pages.with_most_pages((parts * (self.sequence.open_strands() + SPARE_MEMBER_PAGES)) as usize)
            }
            false => pages,
        }
    }

    /// This rank's number among those that divide the samples in the same way in every epoch, and their count.
    fn lasting_share(&self) -> (u64, u64) {
        let Batching { rank, world_size, shuffle, .. } = *self.sequence.batching();
        if shuffle.keeps_lanes() { (rank, world_size) } else { (0, 1) }
    }

    fn share(&self) -> Share {
        let (rank, ranks) = self.lasting_share();
        let mut name = Digester::default();
        name.digest(self.samples.all.digest()).number(rank).number(ranks);
        if ranks > 1 {
            let Batching { batch_size, global_batch_size, portion, .. } = *self.sequence.batching();
            name.number(global_batch_size.unwrap_or(batch_size * ranks)).number(self.sequence.open_strands());
            name.number(portion.map_or(0, |(number, _)| number));
        }
        Share::new(name.finish())
    }

    fn planner_with(
        &self,
        reads: impl ReadPlanner + 'static,
        at: Cursor,
        meter: Arc<Meter>,
    ) -> Box<dyn Planner> {
        let (samples, sequence) = (self.samples.clone(), self.sequence.clone());
        Box::new(IndexedPlanner { samples, steps: sequence.step_rows(), sequence, at, reads, meter })
    }
}

impl Source for IndexedSource {
    fn order(&self) -> &dyn Order {
        self.sequence.order()
    }

    fn access_pattern(&self) -> AccessPattern {
        let mean_size =
            self.choice.as_ref().map_or(self.samples.all.stored_size(), |choice| choice.mean_size);
        let (_, ranks) = self.lasting_share();
        let node_samples =
            (self.samples.all.samples() / ranks).saturating_mul(ranks.min(process::local_ranks() as u64));
        AccessPattern {
            mean_size,
            node_bytes: node_samples.saturating_mul(mean_size),
            share: self.share(),
            plan_bytes_per_row: match &self.choice {
                Some(choice) => member_reads::plan_bytes_per_row(choice),
                None => self.samples.all.most_parts() * PLAN_BYTES_PER_READ,
            },
            open_strands: self.sequence.open_strands(),
            reads_runs: self.sequence.batching().shuffle.keeps_lanes(),
            may_read_ahead: true,
        }
    }

    fn planner(&self, at: Cursor, memory: u64, meter: Arc<Meter>) -> Box<dyn Planner> {
        match self.choice.clone() {
            Some(choice) => self.planner_with(MemberReads::new(choice, self.member_pages(memory)), at, meter),
            None => self.planner_with(
                SampleReads::new(self.pages(memory, self.samples.all.most_parts())),
                at,
                meter,
            ),
        }
    }

    fn planning_waits_for(&self) -> &'static str {
        "the shards and their indexes to open"
    }

    fn outline(&self, at: Cursor, portions: u64) -> Result<StepOutline> {
        StepOutline::new(&self.sequence, at, portions)
    }

    fn shard_of(&self, row: Row) -> String {
        self.samples.locate(row).1.shard.location().to_string()
    }

    fn reread(&self, row: Row, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let (dataset, place) = self.samples.locate(row);
        dataset.read(place, self.choice.as_deref(), meter)
    }

    fn substitute<'a>(
        &self,
        plan: &'a BatchPlan,
        row: usize,
        attempt: u64,
        meter: &Arc<Meter>,
    ) -> Result<Option<Substitute<'a>>> {
        let Some(row) = self.sequence.substitute(plan.at, plan.rows[row].row, attempt)? else {
            return Ok(None);
        };
        let source = self.samples.locate(row).1.source;
        Ok(Some(Substitute { row, source, bytes: self.reread(row, meter)?.into() }))
    }

    fn records(&self, per_sample: u64) -> Option<Records> {
        let count = self.samples.all.samples().saturating_mul(per_sample);
        Some(Records::open(self.samples.all.cache()?, self.samples.all.digest(), count))
    }
}

struct IndexedPlanner<R> {
    samples: Samples,
    sequence: Sequence,
    steps: StepRows,
    at: Cursor,
    reads: R,
    meter: Arc<Meter>,
}

impl<R: ReadPlanner> Planner for IndexedPlanner<R> {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, size: WindowSize) -> Result<Vec<BatchPlan>> {
        let mut plans: Vec<BatchPlan> = Vec::new();
        let mut shards = ShardList::default();
        let mut misfits = Vec::new();
        for (mut plan, rows) in size.list(&self.sequence, &mut self.steps, self.at)? {
            misfits.extend(self.sequence.misfits(plan.at, &rows)?.into_iter().map(|it| (plans.len(), it)));
            plan.rows.reserve(rows.len());
            self.reads.begin_step(&mut plan, rows.len());
            for row in rows {
                self.reads.add(&mut plan, plans.len(), row, self.samples.locate(row).1, &mut shards);
            }
            plans.push(plan);
        }

        let shards: Arc<[Arc<Shard>]> = shards.shards.into();
        plans.iter_mut().for_each(|plan| plan.shards = shards.clone());
        self.reads.end_window(&mut plans, &shards, &self.meter)?;
        for (step, (row, reason)) in misfits {
            let PlannedRow { row, reads, .. } = plans[step].rows[row].clone();
            let (dataset, place) = self.samples.locate(row);
            let key = text::name(&dataset.listed(place, &self.meter)?[0].key).into_owned();
            let error = error!(Sample, "{}, sample {key:?}: {reason}", place.shard.location());
            plans[step].reads[reads.start as usize] = Read::Failed(error.into());
        }
        self.at = plans[plans.len() - 1].after;
        Ok(plans)
    }
}
