//! Plans rows that are parts of arrays. Each part is widened to the checksummed blocks that it lies in.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use loader_base::{Error, Result, error};
use loader_format::index::columns::BYTES;

use super::image_reads::{self, PlannedChat};
use super::row_planner::{ReadPlanner, WindowRow};
use super::{BatchPlan, Contents, Read, ShardRange};
use crate::dataset::lookup::ShardList;
use crate::dataset::members::{self, ListedSample};
use crate::fetch::ArrayMember;
use crate::order::Row;
use crate::rows::tokens::MASK;
use crate::rows::{Extent, RowCache, Rows};

/// What is known of members is dropped once it takes this share of the memory for reading, or `MAX_KNOWN_BYTES`.
const KNOWN_FRACTION: f64 = 0.05;
const MAX_KNOWN_BYTES: u64 = 32 << 20;
/// An array with fewer elements than this is read whole. In a longer one, the index tells where each element is.
const MIN_ELEMENTS_FOR_PARTS: u64 = 1024;

/// Says what the reads of a plan are, where its rows are segments.
pub struct SegmentLists {
    /// The extensions of the arrays that are read.
    pub arrays: Arc<[String]>,
    rows: Vec<RowEnd>,
    lengths: Vec<u32>,
    runs: Vec<ElementRun>,
    chats: Vec<PlannedChat>,
}

/// A row's key, and where its lengths, its runs and its chats end.
#[derive(Clone, Copy, Default)]
struct RowEnd {
    key: u64,
    lengths: u32,
    runs: u32,
    chats: u32,
}

/// Consecutive elements of one array, which may cover several segments. A row has those of each array in order.
pub struct ElementRun {
    /// The place of its extension in `SegmentLists::arrays`.
    pub array: u16,
    pub member: Arc<ArrayMember>,
    pub elements: Range<u64>,
    /// Whether its first read is the member's header, which nobody had read when it was planned.
    pub has_header: bool,
    /// Its number of reads.
    pub reads: u32,
}

/// A source's number, a sample of that source, and the place of an array's extension.
type MemberKey = (u16, u64, u16);

/// A run before its member has been looked up.
struct PendingRun {
    key: MemberKey,
    elements: Range<u64>,
    sample_length: u64,
}

pub struct SegmentPlanner {
    sources: Vec<Arc<dyn Rows>>,
    arrays: Arc<[String]>,
    /// For each source, the places of the arrays that it is asked for.
    arrays_of: Vec<Vec<u16>>,
    known: HashMap<MemberKey, Result<Arc<ArrayMember>>>,
    /// The memory of the known members, which grows as their blocks are read.
    known_bytes: Arc<AtomicU64>,
    /// The runs of all rows of the window.
    pending: Vec<PendingRun>,
    /// The source and the sample of each segment whose images are read too.
    pending_chats: Vec<(u16, u64)>,
    /// For each row, the number of its runs and of its chats, or why it has none.
    pending_rows: Vec<Result<(usize, usize)>>,
}

impl SegmentLists {
    /// Returns a row's key, the lengths of its segments, its runs, and its chats if their images are read.
    #[inline]
    pub fn row(&self, row: usize) -> (u64, &[u32], &[ElementRun], &[PlannedChat]) {
        let (start, end) =
            (row.checked_sub(1).map(|before| self.rows[before]).unwrap_or_default(), self.rows[row]);
        (
            end.key,
            &self.lengths[start.lengths as usize..end.lengths as usize],
            &self.runs[start.runs as usize..end.runs as usize],
            &self.chats[start.chats as usize..end.chats as usize],
        )
    }
}

fn lists_of(contents: &mut Contents) -> &mut SegmentLists {
    let Contents::Segments(lists) = contents else { unreachable!("the plan was begun") };
    lists
}

fn no_member(listed: &[ListedSample], extension: &str) -> Error {
    let present: Vec<&str> = listed.iter().flat_map(|part| &part.members).map(|it| &*it.extension).collect();
    error!(
        Sample,
        "the sample has no such member, only {}; give each sample a {extension}",
        present.join(", ")
    )
}

impl SegmentPlanner {
    pub fn new(sources: Vec<Arc<dyn Rows>>, arrays: Arc<[String]>) -> Self {
        // A blend may join chats with plain text. The plain text has no mask, and all of it is learnt.
        let arrays_of = |source: &Arc<dyn Rows>| {
            let has_mask = source.dataset().members_with(BYTES).contains(MASK);
            (0..).zip(&*arrays).filter(|(_, it)| has_mask || *it != MASK).map(|(place, _)| place).collect()
        };
        Self {
            arrays_of: sources.iter().map(arrays_of).collect(),
            sources,
            arrays,
            known: HashMap::default(),
            known_bytes: Arc::default(),
            pending: Vec::new(),
            pending_chats: Vec::new(),
            pending_rows: Vec::new(),
        }
    }

    fn end_row(&mut self, plan: &mut BatchPlan, row: Row, counts: Result<(usize, usize)>) {
        let lists = lists_of(&mut plan.contents);
        let key = self.sources[usize::from(row.id.source)].key(row.id.index);
        lists.rows.push(RowEnd { key, lengths: lists.lengths.len() as u32, runs: 0, chats: 0 });
        plan.push(row, []);
        self.pending_rows.push(counts);
    }

    /// Looks up the members that the window's runs are the first to need.
    fn load_members(&mut self, cache: &mut RowCache) -> Result<()> {
        let mut lacking: Vec<&PendingRun> =
            self.pending.iter().filter(|run| !self.known.contains_key(&run.key)).collect();
        lacking.sort_unstable_by_key(|run| run.key);
        lacking.dedup_by_key(|run| run.key);
        let samples: Vec<_> = lacking
            .iter()
            .map(|run| (&**self.sources[usize::from(run.key.0)].dataset(), run.key.1))
            .collect();
        let mut members = Vec::with_capacity(lacking.len());
        for ((run, &(dataset, sample)), listed) in lacking.iter().zip(&samples).zip(cache.listed(&samples)?) {
            let extension = &self.arrays[usize::from(run.key.2)];
            members.push(listed.and_then(|listed| {
                let (part, member) =
                    members::find(&listed, std::slice::from_ref(extension)).ok_or_else(|| {
                        no_member(&listed, extension)
                            .at(format_args!("{}, {extension}", dataset.describe(sample, &cache.meter)))
                    })?;
                let place = dataset.locate(sample);
                Ok(ArrayMember::new(
                    place,
                    part,
                    &listed[0].key,
                    member,
                    run.sample_length,
                    &self.known_bytes,
                ))
            }));
        }
        ArrayMember::load_checksums(&mut members, &cache.meter)?;
        self.known.extend(lacking.iter().zip(members).map(|(run, member)| (run.key, member.map(Arc::new))));
        Ok(())
    }

    /// Adds the reads of a run to a plan.
    #[inline]
    fn add_run(&self, pending: &PendingRun, plan: &mut BatchPlan, shards: &mut ShardList) -> Result<()> {
        let member = self.known[&pending.key].clone()?;
        let (shard, first_read) = (shards.place_of(&member.shard), plan.reads.len());
        let range = |entry| ShardRange { shard, ordinal: member.ordinal, entry, before: 0, after: 0 };
        let mut add_parts = |bytes: Range<u64>| {
            plan.reads.extend(member.blocks_under(bytes).map(|(block, part)| Read::Part(range(block), part)));
        };
        let is_whole =
            pending.elements == (0..pending.sample_length) || pending.sample_length < MIN_ELEMENTS_FOR_PARTS;
        let layout = member.likely_layout().filter(|_| !is_whole);
        let has_header = layout.is_some() && !member.is_header_known();
        match layout {
            Some((header, size)) => {
                if has_header {
                    add_parts(0..header);
                }
                add_parts(header + pending.elements.start * size..header + pending.elements.end * size);
            }
            None => plan.reads.push(Read::Range(range(member.entry()))),
        }
        let reads = (plan.reads.len() - first_read) as u32;
        let run = ElementRun {
            array: pending.key.2,
            member,
            elements: pending.elements.clone(),
            has_header,
            reads,
        };
        lists_of(&mut plan.contents).runs.push(run);
        Ok(())
    }
}

impl ReadPlanner for SegmentPlanner {
    fn begin_step(&mut self, plan: &mut BatchPlan, rows: usize) {
        let runs = rows * self.arrays.len();
        plan.reads.reserve(2 * runs);
        plan.contents = Contents::Segments(SegmentLists {
            arrays: self.arrays.clone(),
            rows: Vec::with_capacity(rows),
            lengths: Vec::with_capacity(4 * rows),
            runs: Vec::with_capacity(2 * runs),
            chats: Vec::new(),
        });
    }

    fn add(
        &mut self,
        plan: &mut BatchPlan,
        WindowRow { row, segments, .. }: WindowRow<'_>,
        _: &mut ShardList,
    ) {
        lists_of(&mut plan.contents).lengths.extend(segments.iter().map(|segment| segment.length() as u32));
        let first = self.pending.len();
        for &array in &self.arrays_of[usize::from(row.id.source)] {
            for segment in segments {
                let Extent::Elements { range, of } = &segment.extent else {
                    unreachable!("the segments were checked")
                };
                let key = (row.id.source, segment.sample, array);
                match self.pending[first..]
                    .last_mut()
                    .filter(|last| last.key == key && last.elements.end == range.start)
                {
                    Some(last) => last.elements.end = range.end,
                    None => {
                        self.pending.push(PendingRun { key, elements: range.clone(), sample_length: *of })
                    }
                }
            }
        }
        let chats = if self.sources[usize::from(row.id.source)].vision().is_some() { segments } else { &[] };
        self.pending_chats.extend(chats.iter().map(|segment| (row.id.source, segment.sample)));
        self.end_row(plan, row, Ok((self.pending.len() - first, chats.len())));
    }

    fn add_failed(&mut self, plan: &mut BatchPlan, row: Row, error: Error) {
        self.end_row(plan, row, Err(error));
    }

    fn end_window(
        &mut self,
        plans: &mut [BatchPlan],
        shards: &mut ShardList,
        cache: &mut RowCache,
    ) -> Result<()> {
        if self.known_bytes.load(Relaxed) > MAX_KNOWN_BYTES.min((cache.memory as f64 * KNOWN_FRACTION) as u64)
        {
            (self.known, self.known_bytes) = Default::default();
        }
        let loaded = self.load_members(cache);
        let (pending, pending_rows) =
            (std::mem::take(&mut self.pending), std::mem::take(&mut self.pending_rows));
        let chats = std::mem::take(&mut self.pending_chats);
        loaded?;
        let chats: Vec<_> = chats
            .into_iter()
            .map(|(source, sample)| (&**self.sources[usize::from(source)].dataset(), sample))
            .collect();
        let mut chats = chats.iter().zip(cache.listed(&chats)?);
        let (mut runs, mut pending_rows) = (&pending[..], pending_rows.into_iter());
        let mut has_failed = false;
        for plan in plans {
            for (row, count) in (0..plan.rows.len()).zip(pending_rows.by_ref()) {
                let first_read = plan.reads.len();
                let added = count.and_then(|(run_count, chat_count)| {
                    let own_runs = runs.split_off(..run_count).expect("each run was noted");
                    let own_chats: Vec<_> = chats.by_ref().take(chat_count).collect();
                    own_runs.iter().try_for_each(|run| self.add_run(run, plan, shards))?;
                    own_chats.into_iter().try_for_each(|(&(dataset, sample), listed)| {
                        let chat = image_reads::add_chat(dataset, sample, listed, plan, shards)?;
                        lists_of(&mut plan.contents).chats.push(chat);
                        Ok(())
                    })
                });
                if let Err(error) = added {
                    plan.reads.truncate(first_read);
                    plan.reads.push(Read::Failed(error));
                    has_failed = true;
                } else if plan.reads.len() == first_read {
                    // A row that wants no array still has a read, which may come to hold its error.
                    plan.reads.push(Read::Ready(Default::default()));
                }
                plan.rows[row].reads = first_read as u32..plan.reads.len() as u32;
                let lists = lists_of(&mut plan.contents);
                lists.rows[row].runs = lists.runs.len() as u32;
                lists.rows[row].chats = lists.chats.len() as u32;
            }
        }
        if has_failed {
            self.known.retain(|_, member| member.is_ok());
        }
        Ok(())
    }
}
