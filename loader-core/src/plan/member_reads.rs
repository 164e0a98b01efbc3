//! Plans rows that have only the members which fields name. Keys come from the index.

use std::sync::Arc;

use super::lookup::{Lookup, ReadPlanner, ShardList};
use super::{BatchPlan, Read, ShardRange};
use crate::dataset::members::{ListedSample, MemberChoice};
use crate::dataset::pages::IndexPages;
use crate::dataset::{Place, Shard};
use crate::format::index::members::MemberPage;
use crate::order::Row;
use crate::pool::Buffer;
use crate::stats::Meter;
use crate::{Error, Result};

/// What a row's names, and the list of its sample's members, cost in memory.
pub const PLAN_BYTES_PER_ROW: u64 = 400;

pub struct MemberReads {
    choice: Arc<MemberChoice>,
    /// Its waiters are places in `parts`.
    lookup: Lookup<Arc<MemberPage>, usize>,
    /// This and the next are for the whole window, in the order of its rows.
    rows: Vec<PendingRow>,
    parts: Vec<SamplePart>,
}

struct PendingRow {
    ordinal: u64,
    parts: usize,
}

/// A sample in its own shard, or in that of a layer.
struct SamplePart {
    shard: u32,
    /// `None` until its page has come.
    listed: Option<Result<ListedSample, Arc<Error>>>,
}

impl MemberReads {
    pub fn new(choice: Arc<MemberChoice>, pages: IndexPages<Arc<MemberPage>>) -> Self {
        Self { choice, lookup: Lookup::new(pages), rows: Vec::new(), parts: Vec::new() }
    }

    /// Adds the reads of the plan's row at `position`.
    fn add_reads(
        &self,
        plan: &mut BatchPlan,
        position: usize,
        ordinal: u64,
        parts: Vec<SamplePart>,
    ) -> Result<(), Arc<Error>> {
        let shards: Vec<u32> = parts.iter().map(|part| part.shard).collect();
        let listed = parts.into_iter().map(|part| part.listed.expect("every page was loaded"));
        let chosen = self.choice.choose(&listed.collect::<Result<Vec<_>, _>>()?);
        let (names, members) =
            chosen.map_err(|error| error.at(plan.shards[shards[0] as usize].location()))?;
        plan.rows[position].names = Some(Box::new(names));
        plan.reads.extend(members.into_iter().map(|member| match member.entry {
            Some(entry) => Read::Range(ShardRange { shard: shards[member.part], ordinal, entry }),
            None => Read::Ready(Buffer::default()),
        }));
        Ok(())
    }
}

impl ReadPlanner for MemberReads {
    fn add(&mut self, plan: &mut BatchPlan, _: usize, row: Row, place: Place<'_>, shards: &mut ShardList) {
        let first = self.parts.len();
        for (shard, row) in place.parts() {
            let place = shards.place_of(shard);
            let (page, at) = shard.page_of(row);
            let listed = self.lookup.pages.with_page(shard, page, |page| Ok(ListedSample::new(page, at)));
            if listed.is_none() {
                self.lookup.defer(shard, place, row, self.parts.len());
            }
            self.parts.push(SamplePart { shard: place, listed });
        }
        self.rows.push(PendingRow { ordinal: place.ordinal, parts: self.parts.len() - first });
        plan.push(row, place.source, []);
    }

    fn end_window(
        &mut self,
        plans: &mut [BatchPlan],
        shards: &[Arc<Shard>],
        meter: &Arc<Meter>,
    ) -> Result<()> {
        let mut rows = std::mem::take(&mut self.rows).into_iter();
        let mut parts = std::mem::take(&mut self.parts);
        self.lookup.load(shards, meter, |part, found| {
            parts[part].listed = Some(found.map(|(page, at)| ListedSample::new(page, at)));
        })?;

        let mut parts = parts.into_iter();
        for plan in plans {
            for (position, row) in plan.all_rows().zip(&mut rows) {
                let start = plan.reads.len() as u32;
                if let Err(error) =
                    self.add_reads(plan, position, row.ordinal, parts.by_ref().take(row.parts).collect())
                {
                    plan.reads.push(Read::Failed(error));
                }
                plan.rows[position].reads = start..plan.reads.len() as u32;
            }
        }
        Ok(())
    }
}
