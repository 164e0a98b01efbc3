//! Plans rows that have one read for each member that the fields want. Keys come from the index.

use std::ops::Range;
use std::sync::Arc;

use loader_base::pool::Buffer;
use loader_base::{Error, Result};
use loader_format::index::Entry;
use loader_format::index::members::MemberPage;
use loader_format::sample::misaligned_layer;

use smallvec::SmallVec;

use super::part_reads::{PLAN_BYTES_PER_PARTS, RowParts};
use super::row_planner::{ReadPlanner, WindowRow};
use super::{BatchPlan, Contents, Read, ShardRange};
use crate::dataset::Shard;
use crate::dataset::lookup::{Lookup, ShardList};
use crate::dataset::members::MemberChoice;
use crate::dataset::pages::IndexPages;
use crate::fetch::config::CONFIG;
use crate::order::Row;
use crate::rows::RowCache;

/// The memory that the plan takes for a row, and for each of its members.
const PLAN_BYTES_PER_ROW: u64 = 120;
const PLAN_BYTES_PER_MEMBER: u64 = 80;
/// A batch reserves this many bytes for each of its keys.
pub(crate) const USUAL_KEY_LENGTH: usize = 24;
/// The index records of this many samples are brought into the CPU's cache together.
const PREFETCHED_PARTS: usize = 64;

/// Names the reads of a plan whose rows are lists of members.
pub struct MemberNames {
    pub choice: Arc<MemberChoice>,
    keys: Vec<u8>,
    /// The place of each row's key in `keys`.
    key_places: Vec<Option<Range<u32>>>,
    /// For each row and each wanted member, what was found, unless the sample lacks it.
    found: Vec<Option<FoundMember>>,
    /// The parts of each row, if the rows are planned with parts.
    pub parts: Vec<RowParts>,
}

#[derive(Clone, Copy)]
struct FoundMember {
    /// Which of the wanted extensions it has.
    extension: u16,
    /// The shard that it is in. The base is 0, and its layers follow.
    part: u16,
    /// Its position among the sample's members in that shard.
    position: u16,
}

pub struct MemberPlanner {
    choice: Arc<MemberChoice>,
    lookup: Lookup<Arc<MemberPage>, SamplePart>,
    /// The parts of the present step's rows, each with its row in its shard.
    parts: Vec<(SamplePart, u64)>,
}

/// A row's sample in its own shard, or in that of a layer.
#[derive(Clone, Copy)]
struct SamplePart {
    step: u32,
    row: u32,
    part: u16,
    shard: u32,
    ordinal: u64,
}

/// Returns the number of reads in a row. A row that wants nothing still has one, which may hold its error.
fn reads_per_row(choice: &MemberChoice) -> usize {
    choice.wanted.len().max(1)
}

pub(crate) fn plan_bytes_per_row(choice: &MemberChoice) -> u64 {
    let of_parts = choice.parts.len() as u64 * PLAN_BYTES_PER_PARTS;
    PLAN_BYTES_PER_ROW + reads_per_row(choice) as u64 * PLAN_BYTES_PER_MEMBER + of_parts
}

impl MemberNames {
    #[inline]
    pub fn key(&self, row: usize) -> &[u8] {
        let place = self.key_places[row].clone().unwrap_or_default();
        &self.keys[place.start as usize..place.end as usize]
    }

    /// Returns which of its extensions each wanted member of a row has, unless the sample lacks that member.
    #[inline]
    pub fn extensions(&self, row: usize) -> impl Iterator<Item = Option<usize>> {
        let count = reads_per_row(&self.choice);
        self.found[row * count..][..count].iter().map(|found| found.map(|found| found.extension.into()))
    }

    /// Returns a key that sorts the wanted members in the order in which the plan's samples first store them.
    pub fn first_occurrence(&self, wanted: usize) -> impl Ord + use<> {
        let mut rows = self.found.iter().skip(wanted).step_by(reads_per_row(&self.choice)).enumerate();
        rows.find_map(|(row, found)| found.map(|found| (row, found.part, found.position)))
    }

    /// Sets a row's key, and returns false if the row already has another one.
    #[inline]
    fn set_key(&mut self, row: usize, key: &[u8]) -> bool {
        if self.key_places[row].is_some() {
            return self.key(row) == key;
        }
        let start = self.keys.len() as u32;
        self.keys.extend_from_slice(key);
        self.key_places[row] = Some(start..self.keys.len() as u32);
        true
    }
}

impl FoundMember {
    /// Returns whether this member is preferred to `other`. An earlier extension wins, and then a later layer.
    fn replaces(self, other: Self) -> bool {
        self.extension < other.extension || (self.extension == other.extension && self.part > other.part)
    }
}

impl SamplePart {
    /// Gives the row those of its members that this part has. The parts of a row may come in any order.
    #[inline]
    fn fill(self, plan: &mut BatchPlan, shard: &Shard, page: &MemberPage, at: usize) {
        let first_read = plan.rows[self.row as usize].reads.start as usize;
        let Contents::Members(names) = &mut plan.contents else { unreachable!("the plan was begun") };
        if matches!(plan.reads[first_read], Read::Failed(_)) {
            return;
        }
        if !names.set_key(self.row as usize, page.key(at)) {
            return self.fail(plan, misaligned_layer().at(shard.location()));
        }

        // A large member is read in chunks by itself, so the other members must not bring it along.
        let is_small = |extent: &Range<u64>| extent.end - extent.start < CONFIG.chunked_bytes();
        let extent = names.choice.fetches_samples.then(|| page.extent(at)).filter(is_small);
        for (read, wanted) in (first_read..).zip(&names.choice.wanted) {
            let find = |(number, extension): (u16, &String)| Some((number, page.find(at, extension)?));
            let Some((extension, (position, entry))) = (0..).zip(&wanted.extensions).find_map(find) else {
                continue;
            };
            let found = FoundMember { extension, part: self.part, position: position as u16 };
            if names.found[read].is_none_or(|other| found.replaces(other)) {
                names.found[read] = Some(found);
                plan.reads[read] = match wanted.is_deferred || entry.length == 0 {
                    true => Read::Ready(Buffer::default()),
                    false => Read::Range(self.range(entry, extent.clone(), shard.summary.size)),
                };
            }
        }
    }

    #[inline]
    fn range(self, entry: Entry, extent: Option<Range<u64>>, shard_size: u64) -> ShardRange {
        let margin = |bytes: u64| u32::try_from(bytes).unwrap_or(0);
        let extent = extent.unwrap_or(entry.range());
        ShardRange {
            shard: self.shard,
            ordinal: self.ordinal,
            entry,
            before: margin(entry.offset - extent.start),
            after: margin(extent.end.min(shard_size) - entry.range().end),
        }
    }

    fn fail(self, plan: &mut BatchPlan, error: Error) {
        plan.reads[plan.rows[self.row as usize].reads.start as usize] = Read::Failed(error);
    }
}

impl MemberPlanner {
    pub fn new(choice: Arc<MemberChoice>, pages: IndexPages<Arc<MemberPage>>) -> Self {
        Self { choice, lookup: Lookup::new(pages), parts: Vec::new() }
    }
}

impl ReadPlanner for MemberPlanner {
    fn begin_step(&mut self, plan: &mut BatchPlan, rows: usize) {
        let reads = rows * reads_per_row(&self.choice);
        plan.reads.reserve(reads);
        plan.contents = Contents::Members(MemberNames {
            choice: self.choice.clone(),
            keys: Vec::with_capacity(rows * USUAL_KEY_LENGTH),
            key_places: vec![None; rows],
            found: vec![None; reads],
            parts: Vec::new(),
        });
    }

    #[inline]
    fn add(&mut self, plan: &mut BatchPlan, next: WindowRow<'_>, shards: &mut ShardList) {
        let WindowRow { step, row, dataset, segments } = next;
        let place = dataset.locate(segments[0].sample);
        let position = plan.rows.len() as u32;
        plan.push(row, (0..reads_per_row(&self.choice)).map(|_| Read::Ready(Buffer::default())));
        for (part, (shard, row)) in (0..).zip(place.parts()) {
            let listed = shards.place_of(shard);
            let part =
                SamplePart { step: step as u32, row: position, part, shard: listed, ordinal: place.ordinal };
            self.parts.push((part, row));
        }
    }

    fn end_step(&mut self, plan: &mut BatchPlan, shards: &ShardList) {
        for parts in self.parts.chunks(PREFETCHED_PARTS) {
            let shard_of = |part: &SamplePart| &*shards.shards[part.shard as usize];
            let at_hand = |(part, row): &(SamplePart, u64)| {
                let (page, at) = shard_of(part).page_of(*row);
                Some((&**self.lookup.pages.peek(shard_of(part), page)?, at))
            };
            MemberPage::prefetch(
                &parts.iter().filter_map(at_hand).collect::<SmallVec<[_; PREFETCHED_PARTS]>>(),
            );
            for &(part, row) in parts {
                let (shard, (page, at)) = (shard_of(&part), shard_of(&part).page_of(row));
                if self.lookup.pages.with_page(shard, page, |page| part.fill(plan, shard, page, at)).is_none()
                {
                    self.lookup.defer(shard, part.shard, row, part);
                }
            }
        }
        self.parts.clear();
    }

    fn add_failed(&mut self, plan: &mut BatchPlan, row: Row, error: Error) {
        let others = (1..reads_per_row(&self.choice)).map(|_| Read::Ready(Buffer::default()));
        plan.push(row, std::iter::once(Read::Failed(error)).chain(others));
    }

    fn end_window(
        &mut self,
        plans: &mut [BatchPlan],
        shards: &mut ShardList,
        cache: &mut RowCache,
    ) -> Result<()> {
        let shards = &shards.shards;
        self.lookup.load(shards, &cache.meter, |part, found| {
            let plan = &mut plans[part.step as usize];
            match found {
                Ok((page, at)) => part.fill(plan, &shards[part.shard as usize], page, at),
                Err(error) => part.fail(plan, error),
            }
        })
    }
}
