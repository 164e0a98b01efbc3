//! Plans batches of a dataset that has indexes: the order gives sample numbers, the dataset their shards,
//! and the indexes their byte ranges.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::{StreamExt, stream};

use super::{
    AccessPattern, BatchPlan, Planner, Read, ShardRange, Source, StepOutline, Substitute, WindowSize,
};
use crate::Result;
use crate::cache::Records;
use crate::dataset::pages::{IndexPages, Page};
use crate::dataset::{Dataset, Shard};
use crate::format::Digest;
use crate::format::index::Entry;
use crate::order::{Batching, Cursor, Order, Row, Schedule, Shuffle, Steps};
use crate::stats::Meter;
use crate::store::net;

/// The pages of indexes that are asked for at once.
const INDEX_REQUESTS: usize = 64;
/// Local pages are read one by one on the planning thread for this long, and this much more for each.
const LOCAL_PAGES_TIME: Duration = Duration::from_millis(20);
const LOCAL_PAGE_TIME: Duration = Duration::from_micros(50);
/// The index entries that are kept for each strand, and the bounds on those of all strands.
const ENTRIES_PER_STRAND: u64 = 1024;
const MIN_ENTRIES: u64 = 1 << 16;
const MAX_ENTRIES: u64 = 1 << 20;
/// A full shuffle needs every page all the time. Each of the two generations of pages gets this part of memory.
const FULL_SHUFFLE_MEMORY_PARTS: u64 = 20;
const MIN_FULL_SHUFFLE_ENTRIES: u64 = 1 << 18;

pub struct IndexedSource {
    dataset: Arc<Dataset>,
    schedule: Schedule,
}

impl IndexedSource {
    pub fn new(dataset: Arc<Dataset>, batching: Batching) -> Result<Self> {
        let schedule = Schedule::new(batching, dataset.samples(), dataset.mean_size())?;
        Ok(Self { dataset, schedule })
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
        AccessPattern {
            mean_size: self.dataset.mean_size(),
            open_strands: self.schedule.open_strands(),
            reads_runs: self.schedule.batching.shuffle.keeps_lanes(),
            has_gaps: self.dataset.has_gaps(),
            may_read_ahead: true,
        }
    }

    fn planner(&self, at: Cursor, memory: u64, meter: Arc<Meter>) -> Box<dyn Planner> {
        let entries = match self.schedule.batching.shuffle {
            Shuffle::Full => {
                (memory / FULL_SHUFFLE_MEMORY_PARTS / size_of::<Entry>() as u64).max(MIN_FULL_SHUFFLE_ENTRIES)
            }
            Shuffle::Off | Shuffle::Strands => {
                (self.schedule.open_strands() * ENTRIES_PER_STRAND).clamp(MIN_ENTRIES, MAX_ENTRIES)
            }
        };
        Box::new(IndexedPlanner {
            dataset: self.dataset.clone(),
            schedule: self.schedule,
            steps: Steps::new(self.schedule),
            at,
            pages: IndexPages::new(entries as usize),
            meter,
        })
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
        let bytes = self.dataset.read(place, meter)?.into();
        Ok(Some(Substitute { row: Row { sample, pad: true, ..bad }, source: place.source, bytes }))
    }

    fn records(&self, per_sample: u64) -> Option<Records> {
        let count = self.dataset.samples().saturating_mul(per_sample);
        Some(Records::open(self.dataset.cache()?, self.dataset.digest(), count))
    }
}

struct IndexedPlanner {
    dataset: Arc<Dataset>,
    schedule: Schedule,
    steps: Steps,
    at: Cursor,
    pages: IndexPages,
    meter: Arc<Meter>,
}

/// The shards of a window, each listed once.
#[derive(Default)]
struct ShardList {
    shards: Vec<Arc<Shard>>,
    places: HashMap<u64, u32>,
}

impl ShardList {
    fn place_of(&mut self, shard: &Arc<Shard>) -> u32 {
        *self.places.entry(shard.id).or_insert_with(|| {
            self.shards.push(shard.clone());
            self.shards.len() as u32 - 1
        })
    }
}

/// A page of the index of one of the window's shards.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageId {
    shard: u32,
    page: u64,
}

/// A read of the window that still lacks its index entry.
struct ReadId {
    plan: usize,
    read: usize,
}

type LackingPages = HashMap<PageId, Vec<ReadId>>;

impl Planner for IndexedPlanner {
    fn at(&self) -> Cursor {
        self.at
    }

    fn plan(&mut self, size: WindowSize) -> Result<Vec<BatchPlan>> {
        let mut plans: Vec<BatchPlan> = Vec::new();
        let mut shards = ShardList::default();
        let mut lacking = LackingPages::default();
        let mut rows = 0;
        let mut at = self.at;
        loop {
            let plan = self.plan_step(at, plans.len(), &mut shards, &mut lacking);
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
        self.load_pages(lacking, &shards, &mut plans)?;
        self.at = at;
        Ok(plans)
    }
}

impl IndexedPlanner {
    /// Plans the window's `number`th step, and notes the pages that it lacks.
    fn plan_step(
        &mut self,
        at: Cursor,
        number: usize,
        shards: &mut ShardList,
        lacking: &mut LackingPages,
    ) -> BatchPlan {
        let rows = self.steps.rows(at);
        let mut plan = BatchPlan::new(at, self.schedule.advance(at));
        plan.rows.reserve(rows.len());
        plan.reads.reserve(rows.len());
        for row in rows {
            let place = self.dataset.locate(row.epoch, row.sample);
            let shard = shards.place_of(place.shard);
            let entry = self.pages.entry(place.shard, place.row).unwrap_or_else(|| {
                let page = PageId { shard, page: place.shard.page_of(place.row).0 };
                lacking.entry(page).or_default().push(ReadId { plan: number, read: plan.reads.len() });
                Entry::default()
            });
            plan.push(row, place.source, [Read::Range(ShardRange { shard, number: place.row, entry })]);
        }
        plan
    }

    /// Loads the pages together, and gives each read its entry or its error.
    fn load_pages(
        &mut self,
        lacking: LackingPages,
        shards: &[Arc<Shard>],
        plans: &mut [BatchPlan],
    ) -> Result<()> {
        let Self { pages, meter, .. } = self;
        let mut take = |id: PageId, reads: Vec<ReadId>, loaded: Result<Page>| {
            let shard = &shards[id.shard as usize];
            let loaded = loaded.map(|entries| pages.insert(shard, id.page, entries)).map_err(Arc::new);
            for ReadId { plan, read } in reads {
                match (&mut plans[plan].reads[read], &loaded) {
                    (Read::Range(range), Ok(page)) => range.entry = page[shard.page_of(range.number).1],
                    (read, Err(error)) => *read = Read::Failed(error.clone()),
                    _ => {}
                }
            }
        };

        let mut deadline = Instant::now() + LOCAL_PAGES_TIME;
        let mut slow = Vec::new();
        for (id, reads) in lacking {
            let shard = &shards[id.shard as usize];
            if shard.index.is_plain_file() && Instant::now() < deadline {
                take(id, reads, shard.index_page_blocking(id.page, meter));
                deadline += LOCAL_PAGE_TIME;
            } else {
                slow.push((id, reads));
            }
        }
        if slow.is_empty() {
            return Ok(());
        }

        let meter = &*meter;
        let load = |(id, reads): (PageId, _)| async move {
            (id, reads, shards[id.shard as usize].index_page(id.page, meter).await)
        };
        net::block_on(async {
            let mut loaded = stream::iter(slow).map(load).buffer_unordered(INDEX_REQUESTS);
            while let Some((id, reads, page)) = loaded.next().await {
                take(id, reads, page);
            }
            Ok(())
        })
    }
}
