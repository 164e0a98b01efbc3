//! Plans batches of a dataset that has indexes: the order gives sample numbers, the dataset their shards,
//! and the indexes their byte ranges.

use std::sync::Arc;

use super::lookup::{ReadPlanner, ShardList};
use super::member_reads::{self, MemberReads};
use super::sample_reads::{PLAN_BYTES_PER_READ, SampleReads};
use super::{AccessPattern, BatchPlan, Planner, Source, StepOutline, Substitute, WindowSize};
use crate::cache::{Records, Share};
use crate::dataset::members::MemberChoice;
use crate::dataset::pages::{IndexPages, Page};
use crate::dataset::{Dataset, Shard};
use crate::format::index::members::MemberPage;
use crate::format::{Digest, Digester};
use crate::order::{Batching, Cursor, Order, Row, Schedule, Shuffle, Steps};
use crate::stats::Meter;
use crate::{Result, process};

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
    dataset: Arc<Dataset>,
    choice: Option<Arc<MemberChoice>>,
    schedule: Schedule,
}

impl IndexedSource {
    pub fn new(dataset: Arc<Dataset>, choice: Option<MemberChoice>, batching: Batching) -> Result<Self> {
        let schedule = Schedule::new(batching, dataset.samples(), dataset.mean_size())?;
        Ok(Self { dataset, choice: choice.map(Arc::new), schedule })
    }

    /// `factor` is how much more room it needs than the entries of a dataset with no layers.
    fn pages<P: Page>(&self, memory: u64, factor: u64) -> IndexPages<P> {
        let is_full = self.schedule.batching.shuffle == Shuffle::Full;
        let bytes = match is_full {
            true => (memory / FULL_SHUFFLE_MEMORY_PARTS).max(MIN_FULL_SHUFFLE_PAGES),
            false => factor * (self.schedule.open_strands() * PAGES_PER_STRAND).clamp(MIN_PAGES, MAX_PAGES),
        };
        IndexPages::new(bytes as usize, is_full)
    }

    fn member_pages(&self, memory: u64) -> IndexPages<Arc<MemberPage>> {
        let parts = self.dataset.most_parts();
        let pages = self.pages(memory, parts * MEMBER_PAGE_FACTOR);
        match self.schedule.batching.shuffle.keeps_lanes() {
            true => {
                pages.with_most_pages((parts * (self.schedule.open_strands() + SPARE_MEMBER_PAGES)) as usize)
            }
            false => pages,
        }
    }

    /// This rank's number among those that divide the samples in the same way in every epoch, and their count.
    fn lasting_share(&self) -> (u64, u64) {
        let Batching { rank, world_size, shuffle, .. } = self.schedule.batching;
        if shuffle.keeps_lanes() { (rank, world_size) } else { (0, 1) }
    }

    fn share(&self) -> Share {
        let (rank, ranks) = self.lasting_share();
        let mut name = Digester::default();
        name.digest(self.dataset.digest()).number(rank).number(ranks);
        if ranks > 1 {
            let Batching { batch_size, global_batch_size, portion, .. } = self.schedule.batching;
            name.number(global_batch_size.unwrap_or(batch_size * ranks)).number(self.schedule.open_strands());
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
        let (dataset, schedule) = (self.dataset.clone(), self.schedule);
        Box::new(IndexedPlanner { dataset, schedule, steps: Steps::new(schedule), at, reads, meter })
    }
}

impl Source for IndexedSource {
    fn order(&self) -> &dyn Order {
        &self.schedule
    }

    fn digest(&self) -> Digest {
        self.dataset.digest()
    }

    fn access_pattern(&self) -> AccessPattern {
        let mean_size = self.choice.as_ref().map_or(self.dataset.stored_size(), |choice| choice.mean_size);
        let (_, ranks) = self.lasting_share();
        let node_samples =
            (self.dataset.samples() / ranks).saturating_mul(ranks.min(process::local_ranks() as u64));
        AccessPattern {
            mean_size,
            node_bytes: node_samples.saturating_mul(mean_size),
            share: self.share(),
            plan_bytes_per_row: match &self.choice {
                Some(choice) => member_reads::plan_bytes_per_row(choice),
                None => self.dataset.most_parts() * PLAN_BYTES_PER_READ,
            },
            open_strands: self.schedule.open_strands(),
            reads_runs: self.schedule.batching.shuffle.keeps_lanes(),
            may_read_ahead: true,
        }
    }

    fn planner(&self, at: Cursor, memory: u64, meter: Arc<Meter>) -> Box<dyn Planner> {
        match self.choice.clone() {
            Some(choice) => self.planner_with(MemberReads::new(choice, self.member_pages(memory)), at, meter),
            None => {
                self.planner_with(SampleReads::new(self.pages(memory, self.dataset.most_parts())), at, meter)
            }
        }
    }

    fn planning_waits_for(&self) -> &'static str {
        "the shards and their indexes to open"
    }

    fn outline(&self, at: Cursor, portions: u64) -> Result<StepOutline> {
        Ok(StepOutline {
            rows: Steps::new(self.schedule).rows(at),
            owners: self.schedule.owners(at, portions),
            after: self.schedule.advance(at),
        })
    }

    fn shard_of(&self, row: Row) -> String {
        self.dataset.locate(row.epoch, row.sample).shard.location().to_string()
    }

    fn reread(&self, row: Row, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        self.dataset.read(self.dataset.locate(row.epoch, row.sample), self.choice.as_deref(), meter)
    }

    fn substitute<'a>(
        &self,
        plan: &'a BatchPlan,
        row: usize,
        attempt: u64,
        meter: &Arc<Meter>,
    ) -> Result<Option<Substitute<'a>>> {
        let bad = plan.rows[row].row;
        let Some(sample) = self.schedule.shape(plan.at, bad.epoch).substitute(bad.sample, attempt) else {
            return Ok(None);
        };
        let place = self.dataset.locate(bad.epoch, sample);
        let bytes = self.dataset.read(place, self.choice.as_deref(), meter)?.into();
        Ok(Some(Substitute { row: Row { sample, pad: true, ..bad }, source: place.source, bytes }))
    }

    fn records(&self, per_sample: u64) -> Option<Records> {
        let count = self.dataset.samples().saturating_mul(per_sample);
        Some(Records::open(self.dataset.cache()?, self.dataset.digest(), count))
    }
}

struct IndexedPlanner<R> {
    dataset: Arc<Dataset>,
    schedule: Schedule,
    steps: Steps,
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
        let mut rows = 0;
        let mut at = self.at;
        loop {
            let plan = self.plan_step(at, plans.len(), &mut shards);
            rows += plan.rows.len() as u64;
            at = plan.after;
            plans.push(plan);
            // The next epoch may never be asked for, so a window does not run into it.
            let ends_epoch = at.iteration != self.at.iteration && self.schedule.batching.steps.is_none();
            if ends_epoch || rows >= size.rows || plans.len() as u64 >= size.steps {
                break;
            }
        }

        let shards: Arc<[Arc<Shard>]> = shards.shards.into();
        plans.iter_mut().for_each(|plan| plan.shards = shards.clone());
        self.reads.end_window(&mut plans, &shards, &self.meter)?;
        self.at = at;
        Ok(plans)
    }
}

impl<R: ReadPlanner> IndexedPlanner<R> {
    /// Plans the window's `step`th step.
    fn plan_step(&mut self, at: Cursor, step: usize, shards: &mut ShardList) -> BatchPlan {
        let rows = self.steps.rows(at);
        let mut plan = BatchPlan::new(at, self.schedule.advance(at));
        plan.rows.reserve(rows.len());
        self.reads.begin_step(&mut plan, rows.len());
        for row in rows {
            self.reads.add(&mut plan, step, row, self.dataset.locate(row.epoch, row.sample), shards);
        }
        plan
    }
}
