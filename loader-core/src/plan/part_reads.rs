//! Plans rows that need only parts of their recordings. Seek tables turn those parts into checked ranges.
//!
//! The members of such a row are planned as those of any sample. The reads of its parts follow those of its members.

use std::sync::Arc;

use loader_base::{Error, Result, text};
use loader_format::index::Entry;
use loader_format::seek::Head;
use loader_format::seek::segments::Span;
use serde::Serialize;

use super::frame_reads::{self, ClipPackets};
use super::member_reads::MemberPlanner;
use super::row_planner::{ReadPlanner, WindowRow};
use super::{BatchPlan, Contents, Read, ShardRange};
use crate::codec::parts::{FrameChoice, PartChoice, PlannedSound, span_within};
use crate::dataset::lookup::ShardList;
use crate::dataset::members::{self, ListedSample, MemberChoice, WantedParts};
use crate::dataset::{Dataset, Shard};
use crate::fetch::tables::{Piece, Stop, Tables};
use crate::order::Row;
use crate::rows::{Extent, RowCache, Rows, Segment};

/// In the view of a row, the member with this extension describes the row's segment. The parts of a field are members
/// whose extension is this mark followed by the field's name.
pub const PART_MARK: &str = "/";
/// What the description of a row's parts takes in memory, about.
pub(crate) const PLAN_BYTES_PER_PARTS: u64 = 4 << 10;
/// The tables of about this many rows are loaded together.
const ROWS_AT_ONCE: usize = 1024;
/// Without a table, a sound is read whole if it has at most this many bytes, or so many for each second that is wanted.
const SMALL_SOUND: f64 = 1e6;
const SMALL_SOUND_PER_SECOND: f64 = 2e5;

/// What a row has beside its sample's members.
#[derive(Default)]
pub struct RowParts {
    /// Each of these is a member of the row's view.
    pub members: Vec<(Arc<str>, PartContent)>,
    /// The read that has the row's own line, if the row is a segment that its sample lists.
    pub line: Option<usize>,
    /// Whether it shares so much decoding with the row before it that one thread should take both.
    pub follows: bool,
}

pub enum PartContent {
    Bytes(Vec<u8>),
    /// The place of a read in the plan.
    Read(usize),
}

/// What has been found for one field of one row.
enum Found {
    /// The codec opens the member itself, if the sample has it.
    Nothing,
    Frames(Box<ClipPackets>),
    /// The bytes that begin the file come before its ranges.
    Sound {
        planned: PlannedSound,
        start: Vec<u8>,
        shard: Arc<Shard>,
        ranges: Vec<Entry>,
    },
}

/// A member of a row's sample, and the head of its table.
struct Recording<'a> {
    shard: &'a Arc<Shard>,
    member: Entry,
    head: Option<(u64, Piece)>,
}

pub struct PartPlanner {
    members: MemberPlanner,
    choice: Arc<MemberChoice>,
    sources: Vec<Arc<dyn Rows>>,
    /// The segment of each row of the window, unless it could not be found.
    segments: Vec<Option<Segment>>,
}

fn described(value: &impl Serialize) -> PartContent {
    PartContent::Bytes(serde_json::to_vec(value).expect("it holds only text and numbers"))
}

fn decode_head<'a>(shard: &Shard, piece: &'a Piece) -> Result<Head<'a>> {
    Head::decode(piece).map_err(|error| shard.index_error(error))
}

/// Finds the bytes of a span of a sound.
fn find_sound(
    tables: &mut Tables,
    recording: &Recording<'_>,
    span: Span,
    is_listed: bool,
) -> Result<Found, Stop> {
    let (shard, member) = (recording.shard.clone(), recording.member);
    let Some((head_end, piece)) = &recording.head else {
        let most =
            span.seconds.map_or(f64::INFINITY, |seconds| SMALL_SOUND.max(seconds * SMALL_SOUND_PER_SECOND));
        let whole =
            Found::Sound { planned: PlannedSound::Whole, start: Vec::new(), shard, ranges: vec![member] };
        return Ok(if (1.0..=most).contains(&(member.length as f64)) { whole } else { Found::Nothing });
    };
    let head = decode_head(&shard, piece)?;
    let (start, seconds) = span_within(span, is_listed, head.stream.seconds)?;
    // One tick at each end allows for rounding.
    let ticks = |seconds: f64| (seconds * head.stream.ticks_per_second).round() as i64;
    let (first, end) = (ticks(start - head.stream.lead_in), ticks(start + seconds) + 1);
    let chunks =
        tables.chunks((&shard, member), (*head_end, &head), head.chunk_at(first)..=head.chunk_at(end - 1))?;
    let (mut ranges, mut first_time) = (Vec::new(), None);
    for chunk in chunks {
        let from = chunk.points.partition_point(|point| point.time <= first).saturating_sub(1);
        let entry = chunk.range(from..chunk.points.partition_point(|point| point.time < end).max(from + 1));
        first_time.get_or_insert(chunk.points[from].time);
        ranges.push(Entry { offset: member.offset + entry.offset, ..entry });
    }
    let planned = PlannedSound::Part { first_time: first_time.unwrap_or(0), seconds: head.stream.seconds };
    Ok(Found::Sound { planned, start: head.stream.setup, shard, ranges })
}

impl PartPlanner {
    pub fn new(members: MemberPlanner, choice: Arc<MemberChoice>, sources: Vec<Arc<dyn Rows>>) -> Self {
        Self { members, choice, sources, segments: Vec::new() }
    }

    fn dataset(&self, row: Row) -> &Dataset {
        self.sources[usize::from(row.id.source)].dataset()
    }

    /// Finds the packets of a field's clip. The clips of a group are planned only if all its videos have tables.
    fn find_frames(
        &self,
        tables: &mut Tables,
        (row, extent): (Row, &Extent),
        (choice, own): (&FrameChoice, &Recording<'_>),
        recordings: &[Option<Recording<'_>>],
    ) -> Result<Found, Stop> {
        let Some((head_end, piece)) = &own.head else { return Ok(Found::Nothing) };
        let head = decode_head(own.shard, piece)?;
        let mut shortest = f64::INFINITY;
        let group =
            self.choice.parts.iter().zip(recordings).filter(|(it, _)| choice.group.contains(&it.field));
        for other in group.filter_map(|(_, recording)| recording.as_ref()) {
            let Some((_, piece)) = &other.head else { return Ok(Found::Nothing) };
            shortest = shortest.min(decode_head(other.shard, piece)?.stream.seconds);
        }
        let chosen =
            choice.choose(extent, [head.stream.seconds, shortest], row.id.random_key(self.choice.seed))?;
        Ok(Found::Frames(
            ClipPackets::find(tables, (own.shard, own.member), (*head_end, &head), chosen)?.into(),
        ))
    }

    /// Finds the parts that each field wants of a row.
    fn find(
        &self,
        tables: &mut Tables,
        row: Row,
        segment: &Segment,
        listed: &[ListedSample],
    ) -> Result<Vec<Found>, Stop> {
        let place = self.dataset(row).locate(segment.sample);
        let mut recording = |wanted: &WantedParts| {
            let Some((part, member)) = members::find(listed, &wanted.extensions) else { return Ok(None) };
            // A video's table says nothing of its sound, and the other way round.
            let is_video = matches!(wanted.choice, PartChoice::Frames(_));
            let has_its_kind = is_video == members::is_video(&member.extension);
            let shard = place.shard_of_part(part);
            let head = if has_its_kind { tables.head(shard, member.entry)? } else { None };
            Ok(Some(Recording { shard, member: member.entry, head }))
        };
        let recordings: Vec<Result<_, Stop>> = self.choice.parts.iter().map(&mut recording).collect();
        let recordings = recordings.into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut find = |(wanted, recording): (&WantedParts, &Option<Recording<'_>>)| {
            let found = match (&wanted.choice, recording, &segment.extent) {
                (PartChoice::Frames(choice), Some(own), extent) => {
                    self.find_frames(tables, (row, extent), (choice, own), &recordings)
                }
                (PartChoice::Sound, Some(own), Extent::Span { span, line }) => {
                    find_sound(tables, own, *span, line.is_some())
                }
                _ => Ok(Found::Nothing),
            };
            found.map_err(|stop| match stop {
                Stop::Failed(error) => {
                    let (shard, key) = (place.shard.location(), text::name(&listed[0].key));
                    error.at(format_args!("{shard}: sample {key:?}: field {:?}", wanted.field)).into()
                }
                lacking => lacking,
            })
        };
        self.choice.parts.iter().zip(&recordings).map(&mut find).collect::<Vec<_>>().into_iter().collect()
    }

    /// Adds the parts of a row to the end of `reads`.
    fn add_parts(
        &self,
        row: Row,
        segment: &Segment,
        found: Vec<Found>,
        reads: &mut Vec<Read>,
        shards: &mut ShardList,
    ) -> RowParts {
        let mut read = |shard: &Arc<Shard>, entry: Entry| {
            // With its offset as its ordinal, a range is no other's neighbour, so no span reads through what lies between.
            let range = ShardRange {
                shard: shards.place_of(shard),
                ordinal: entry.offset,
                entry,
                before: 0,
                after: 0,
            };
            reads.push(Read::Range(range));
            reads.len() - 1
        };
        let mut parts =
            RowParts { members: vec![(PART_MARK.into(), described(segment))], ..RowParts::default() };
        if let Extent::Span { line: Some((part, line)), .. } = segment.extent {
            parts.line = Some(read(self.dataset(row).locate(segment.sample).shard_of_part(part), line));
        }
        for (wanted, found) in self.choice.parts.iter().zip(found) {
            let (mut contents, shard, ranges) = match found {
                Found::Nothing => continue,
                Found::Frames(clip) => {
                    let (shard, (frames, ranges)) = (clip.shard.clone(), clip.finish());
                    (vec![described(&frames)], shard, ranges)
                }
                Found::Sound { planned, start, shard, ranges } => {
                    (vec![described(&planned), PartContent::Bytes(start)], shard, ranges)
                }
            };
            contents.extend(ranges.into_iter().map(|entry| PartContent::Read(read(&shard, entry))));
            let extension: Arc<str> = format!("{PART_MARK}{}", wanted.field).into();
            parts.members.extend(contents.into_iter().map(|content| (extension.clone(), content)));
        }
        parts
    }

    /// Gives each row of a plan the parts that were found for it.
    fn complete(
        &self,
        plan: &mut BatchPlan,
        segments: &[Option<Segment>],
        mut found: Vec<Result<Vec<Found>>>,
        shards: &mut ShardList,
    ) {
        let mut followers = Vec::new();
        for field in 0..self.choice.parts.len() {
            let of_rows = found
                .iter_mut()
                .enumerate()
                .filter_map(|(row, it)| Some((row, it.as_mut().ok()?.get_mut(field)?)));
            let mut clips: Vec<_> = of_rows
                .filter_map(
                    |(row, it)| if let Found::Frames(clip) = it { Some((row, &mut **clip)) } else { None },
                )
                .collect();
            followers.extend(frame_reads::share_runs(&mut clips, plan.at.step));
        }
        let mut of_members = std::mem::take(&mut plan.reads).into_iter();
        let mut all_parts = Vec::with_capacity(plan.rows.len());
        for ((planned, segment), found) in plan.rows.iter_mut().zip(segments).zip(found) {
            let first = plan.reads.len();
            plan.reads.extend(of_members.by_ref().take(planned.reads.len()));
            all_parts.push(match (segment, found) {
                (Some(segment), Ok(found)) => {
                    self.add_parts(planned.row, segment, found, &mut plan.reads, shards)
                }
                (_, outcome) => {
                    outcome.err().into_iter().for_each(|error| plan.reads[first] = Read::Failed(error));
                    RowParts::default()
                }
            });
            planned.reads = first as u32..plan.reads.len() as u32;
        }
        followers.into_iter().for_each(|row| all_parts[row].follows = true);
        let Contents::Members(names) = &mut plan.contents else { unreachable!("the plan was begun") };
        names.parts = all_parts;
    }
}

impl ReadPlanner for PartPlanner {
    fn begin_step(&mut self, plan: &mut BatchPlan, rows: usize) {
        self.members.begin_step(plan, rows);
    }

    fn add(&mut self, plan: &mut BatchPlan, next: WindowRow<'_>, shards: &mut ShardList) {
        self.segments.push(Some(next.segments[0].clone()));
        self.members.add(plan, next, shards);
    }

    fn add_failed(&mut self, plan: &mut BatchPlan, row: Row, error: Error) {
        self.segments.push(None);
        self.members.add_failed(plan, row, error);
    }

    fn end_step(&mut self, plan: &mut BatchPlan, shards: &ShardList) {
        self.members.end_step(plan, shards);
    }

    fn end_window(
        &mut self,
        plans: &mut [BatchPlan],
        shards: &mut ShardList,
        cache: &mut RowCache,
    ) -> Result<()> {
        let all_segments = std::mem::take(&mut self.segments);
        self.members.end_window(plans, shards, cache)?;
        let (mut later, plans_at_once) = (&all_segments[..], ROWS_AT_ONCE.div_ceil(plans[0].rows.len()));
        for plans in plans.chunks_mut(plans_at_once) {
            let rows: Vec<Row> =
                plans.iter().flat_map(|plan| &plan.rows).map(|planned| planned.row).collect();
            let mut segments = later.split_off(..rows.len()).expect("each row has been added");
            // A row that has failed already stands for the first sample, of which nothing is then used.
            let sample_of = |(&row, segment): (&Row, &Option<Segment>)| {
                (self.dataset(row), segment.as_ref().map_or(0, |it| it.sample))
            };
            let listed = cache.listed(&rows.iter().zip(segments).map(sample_of).collect::<Vec<_>>())?;
            let found = Tables::settle(cache, rows.len(), |tables, at| match &segments[at] {
                Some(segment) => {
                    self.find(tables, rows[at], segment, listed[at].as_ref().map_err(Error::clone)?)
                }
                None => Ok(Vec::new()),
            });
            let mut found = found?.into_iter();
            for plan in plans {
                let own = segments.split_off(..plan.rows.len()).expect("each row has been added");
                self.complete(plan, own, found.by_ref().take(own.len()).collect(), shards);
            }
        }
        Ok(())
    }
}
