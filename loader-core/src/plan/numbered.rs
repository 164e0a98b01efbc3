//! Numbered rows in their order: the order gives each step's rows, and a [`RowPlanner`] gives their reads.

use std::sync::Arc;

use loader_base::memory::share;
use loader_base::process::{self, PerProcess};
use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use loader_base::{Result, error};
use loader_format::Digester;
use loader_store::cache::{Records, Share};
use loader_store::net::{self, Net};

use super::row_planner::PageSizes;
use super::{
    AccessPattern, BatchPlan, PLAN_BYTES_PER_READ, Planner, Read, RowPlanner, Source, StepOutline, Wanted,
    WindowSize, member_reads,
};
use crate::dataset::Dataset;
use crate::dataset::strands::RUN_BYTES;
use crate::order::{Batching, Cursor, Order, Row, Sequence, Shuffle, StepRows};
use crate::rows::growth::Epochs;
use crate::rows::{Data, RowShape};

/// The pages of indexes that are kept for each strand, in bytes, and the bounds on those of all strands.
const PAGES_PER_STRAND: u64 = 24 << 10;
const MIN_PAGES: u64 = 3 << 19;
const MAX_PAGES: u64 = 24 << 20;
/// A page of members takes about this many times the memory of one of entries.
const MEMBER_PAGE_FACTOR: u64 = 4;
/// A generation of member pages holds one page for each strand, and this many more.
const SPARE_MEMBER_PAGES: u64 = 256;
/// A full shuffle needs every page all the time. Each of the two generations of pages gets this fraction of memory.
const FULL_SHUFFLE_FRACTION: f64 = 0.05;
const MIN_FULL_SHUFFLE_PAGES: u64 = 6 << 20;

pub struct NumberedSource {
    data: Data,
    sizes: Arc<[Epochs]>,
    wanted: Wanted,
    sequence: Sequence,
    /// Plans substitutes. It is made for the first one.
    substitutes: PerProcess<Mutex<Option<RowPlanner>>>,
}

impl NumberedSource {
    pub fn new(data: Data, sizes: Arc<[Epochs]>, wanted: Wanted, sequence: Sequence) -> Self {
        Self { data, sizes, wanted, sequence, substitutes: PerProcess::default() }
    }

    fn dataset(&self) -> &Dataset {
        self.data.dataset().expect("numbered rows have a dataset")
    }

    fn page_sizes(&self, memory: u64) -> PageSizes {
        let (parts, strands) = (self.dataset().most_parts(), self.sequence.open_strands());
        let is_full = !self.sequence.batching().shuffle.keeps_lanes();
        let bytes = |factor: u64| match is_full {
            true => share(FULL_SHUFFLE_FRACTION, memory).max(MIN_FULL_SHUFFLE_PAGES) as usize,
            false => (parts * factor * (strands * PAGES_PER_STRAND).clamp(MIN_PAGES, MAX_PAGES)) as usize,
        };
        PageSizes {
            entry_bytes: bytes(1),
            member_bytes: bytes(MEMBER_PAGE_FACTOR),
            member_pages: if is_full {
                usize::MAX
            } else {
                (parts * (strands + SPARE_MEMBER_PAGES)) as usize
            },
            is_random: is_full,
        }
    }

    /// Returns this rank's number among those that divide the samples in the same way in every epoch, and their count.
    fn lasting_share(&self) -> (u64, u64) {
        let Batching { rank, world_size, shuffle, .. } = *self.sequence.batching();
        if shuffle.keeps_lanes() { (rank, world_size) } else { (0, 1) }
    }

    fn share(&self) -> Share {
        let (rank, ranks) = self.lasting_share();
        let mut name = Digester::default();
        name.digest(self.data.digest()).number(rank).number(ranks);
        if ranks > 1 {
            let Batching { batch_size, global_batch_size, portion, .. } = *self.sequence.batching();
            name.number(global_batch_size.unwrap_or(batch_size * ranks)).number(self.sequence.open_strands());
            name.number(portion.map_or(0, |(number, _)| number));
        }
        Share::new(name.finish())
    }
}

impl Source for NumberedSource {
    fn order(&self) -> &dyn Order {
        self.sequence.order()
    }

    fn access_pattern(&self) -> AccessPattern {
        let row_size = self.data.row_size().unwrap_or(0);
        let (mean_size, plan_bytes_per_row) = match &self.wanted {
            Wanted::Samples => (row_size, self.dataset().most_parts() * PLAN_BYTES_PER_READ),
            Wanted::Members(choice) => (choice.mean_size, member_reads::plan_bytes_per_row(choice)),
            Wanted::Arrays(arrays) => {
                (row_size * arrays.len() as u64 + self.data.image_bytes(), PLAN_BYTES_PER_READ)
            }
        };
        let sample_size =
            if *self.data.shape() == RowShape::Sample { mean_size } else { self.dataset().stored_size() };
        let (_, ranks) = self.lasting_share();
        let node_samples =
            (self.dataset().samples() / ranks).saturating_mul(ranks.min(process::local_ranks() as u64));
        AccessPattern {
            mean_size,
            node_bytes: node_samples.saturating_mul(sample_size),
            share: self.share(),
            plan_bytes_per_row,
            open_strands: self.sequence.open_strands(),
            run_bytes: self.order().start(0).run.saturating_mul(mean_size).min(RUN_BYTES),
            reads_runs: self.sequence.batching().shuffle.keeps_lanes(),
            may_read_ahead: self.sequence.batching().shuffle != Shuffle::Listed,
            may_fill_page_cache: true,
            has_in_place: self.dataset().catalogs().iter().any(|catalog| catalog.has_in_place),
        }
    }

    fn planner(&self, at: Cursor, memory: u64, meter: Arc<Meter>) -> Box<dyn Planner> {
        Box::new(NumberedPlanner {
            data: self.data.clone(),
            sequence: self.sequence.clone(),
            steps: self.sequence.step_rows(),
            at,
            rows: RowPlanner::new(&self.data, &self.wanted, self.page_sizes(memory), memory, meter.clone())
                .in_epochs(self.sizes.clone()),
            meter,
            _net: net::lease(),
        })
    }

    fn planning_waits_for(&self) -> &'static str {
        "the shards and their indexes to open"
    }

    fn outline(&self, at: Cursor, portions: u64) -> Result<StepOutline> {
        let rows = self.sequence.step_rows().rows(at)?;
        Ok(StepOutline {
            owners: self.sequence.owners(at, &rows, portions)?,
            rows,
            after: self.sequence.advance(at)?,
        })
    }

    fn shard_of(&self, row: Row) -> String {
        match self.data.first_sample(row.id.source, row.id.index) {
            Ok(Some((dataset, sample))) => dataset.locate(sample).shard.location().to_string(),
            _ => format!("row {}", row.id.index),
        }
    }

    fn substitute(
        &self,
        plan: &BatchPlan,
        row: usize,
        attempt: u64,
        meter: &Arc<Meter>,
    ) -> Result<Option<BatchPlan>> {
        let Some(row) = self.sequence.substitute(plan.at, plan.rows[row].row, attempt)? else {
            return Ok(None);
        };
        let planner = self.substitutes.get();
        let mut planner = planner.lock();
        let planner = planner.get_or_insert_with(|| {
            RowPlanner::for_one_caller(&self.data, &self.wanted, meter.clone()).in_epochs(self.sizes.clone())
        });
        planner.plan_row(BatchPlan::new(plan.at, plan.after), row).map(Some)
    }

    fn records(&self, per_sample: u64) -> Option<Records> {
        let dataset = self.dataset();
        Some(Records::open(dataset.cache()?, dataset.digest(), dataset.samples().saturating_mul(per_sample)))
    }
}

struct NumberedPlanner {
    data: Data,
    sequence: Sequence,
    steps: StepRows,
    at: Cursor,
    rows: RowPlanner,
    meter: Arc<Meter>,
    /// Keeps connections open between windows.
    _net: Arc<Net>,
}

impl Planner for NumberedPlanner {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, size: WindowSize) -> Result<Vec<BatchPlan>> {
        let window = size.list(&self.sequence, &mut self.steps, self.at)?;
        let unfit = window
            .iter()
            .map(|(plan, rows)| self.sequence.unfit_rows(plan.at, rows))
            .collect::<Result<Vec<_>>>()?;
        let mut plans = self.rows.plan(window)?;
        for (plan, unfit) in plans.iter_mut().zip(unfit) {
            for (row, reason) in unfit {
                let id = plan.rows[row].row.id;
                let place = match self.data.first_sample(id.source, id.index)? {
                    Some((dataset, sample)) if self.data.shape().is_of_one_sample() => {
                        dataset.describe(sample, &self.meter)
                    }
                    _ => format!("row {}", id.index),
                };
                plan.reads[plan.rows[row].reads.start as usize] =
                    Read::Failed(error!(Sample, "{place}: {reason}"));
            }
        }
        self.at = plans[plans.len() - 1].after;
        Ok(plans)
    }
}
