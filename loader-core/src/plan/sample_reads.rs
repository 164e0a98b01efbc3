//! Plans rows that are whole samples, each with what its layers add.

use loader_base::Result;
use loader_format::index::Entry;

use super::row_planner::{ReadPlanner, WindowRow};
use super::{BatchPlan, Read, ShardRange};
use crate::dataset::lookup::{Lookup, ShardList};
use crate::dataset::pages::{EntryPage, IndexPages};
use crate::rows::RowCache;

/// What planning and routing a read costs in memory.
pub(crate) const PLAN_BYTES_PER_READ: u64 = 160;

pub struct SamplePlanner(Lookup<EntryPage, ReadId>);

/// A read of the window that still lacks its index entry.
struct ReadId {
    step: usize,
    read: usize,
}

impl SamplePlanner {
    pub fn new(pages: IndexPages<EntryPage>) -> Self {
        Self(Lookup::new(pages))
    }
}

impl ReadPlanner for SamplePlanner {
    fn begin_step(&mut self, plan: &mut BatchPlan, rows: usize) {
        plan.reads.reserve(rows);
    }

    #[inline]
    fn add(&mut self, plan: &mut BatchPlan, next: WindowRow<'_>, shards: &mut ShardList) {
        let WindowRow { step, row, dataset, segments } = next;
        let place = dataset.locate(segments[0].sample);
        let lookup = &mut self.0;
        let reads = (plan.reads.len()..).zip(place.parts()).map(|(read, (shard, row))| {
            let listed = shards.place_of(shard);
            let entry = lookup.pages.entry(shard, row).unwrap_or_else(|| {
                lookup.defer(shard, listed, row, ReadId { step, read });
                Entry::default()
            });
            Read::Range(ShardRange { shard: listed, ordinal: place.ordinal, entry, before: 0, after: 0 })
        });
        plan.push(row, reads);
    }

    fn end_window(
        &mut self,
        plans: &mut [BatchPlan],
        shards: &mut ShardList,
        cache: &mut RowCache,
    ) -> Result<()> {
        self.0.load(&shards.shards, &cache.meter, |ReadId { step, read }, found| {
            match (&mut plans[step].reads[read], found) {
                (Read::Range(range), Ok((page, at))) => range.entry = page[at],
                (read, Err(error)) => *read = Read::Failed(error),
                _ => {}
            }
        })
    }
}
