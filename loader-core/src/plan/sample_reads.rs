//! Plans rows that are whole samples, each with what its layers add.

use std::sync::Arc;

use loader_base::Result;
use loader_base::stats::Meter;
use loader_format::index::Entry;

use super::lookup::{Lookup, ReadPlanner, ShardList};
use super::{BatchPlan, Read, ShardRange};
use crate::dataset::pages::{EntryPage, IndexPages};
use crate::dataset::{Place, Shard};
use crate::order::Row;

/// What planning and routing a read costs in memory.
pub const PLAN_BYTES_PER_READ: u64 = 160;

pub struct SampleReads(Lookup<EntryPage, ReadId>);

/// A read of the window that still lacks its index entry.
struct ReadId {
    step: usize,
    read: usize,
}

impl SampleReads {
    pub fn new(pages: IndexPages<EntryPage>) -> Self {
        Self(Lookup::new(pages))
    }
}

impl ReadPlanner for SampleReads {
    fn begin_step(&mut self, plan: &mut BatchPlan, rows: usize) {
        plan.reads.reserve(rows);
    }

    #[inline]
    fn add(&mut self, plan: &mut BatchPlan, step: usize, row: Row, place: Place<'_>, shards: &mut ShardList) {
        let lookup = &mut self.0;
        let reads = (plan.reads.len()..).zip(place.parts()).map(|(read, (shard, row))| {
            let listed = shards.place_of(shard);
            let entry = lookup.pages.entry(shard, row).unwrap_or_else(|| {
                lookup.defer(shard, listed, row, ReadId { step, read });
                Entry::default()
            });
            Read::Range(ShardRange { shard: listed, ordinal: place.ordinal, entry, before: 0, after: 0 })
        });
        plan.push(row, place.source, reads);
    }

    fn end_window(
        &mut self,
        plans: &mut [BatchPlan],
        shards: &[Arc<Shard>],
        meter: &Arc<Meter>,
    ) -> Result<()> {
        self.0.load(shards, meter, |ReadId { step, read }, found| {
            match (&mut plans[step].reads[read], found) {
                (Read::Range(range), Ok((page, at))) => range.entry = page[at],
                (read, Err(error)) => *read = Read::Failed(error),
                _ => {}
            }
        })
    }
}
