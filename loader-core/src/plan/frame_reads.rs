//! Finds the packets that the frames of a clip need, and shares them among the rows of a batch.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::Result;
use loader_format::Digester;
use loader_format::index::{Entry, damaged};
use loader_format::seek::{Chunk, Head};
use serde::Deserialize;

use crate::codec::parts::{Clip, PacketRun, PlannedFrames, WantedFrames, check_frame_count};
use crate::dataset::Shard;
use crate::fetch::tables::{Stop, Tables};

/// A shared run holds its frames until all its rows have had them. This limits their pixels, each of which takes from
/// 1.5 to 3 bytes.
const MAX_SHARED_PIXELS: u64 = 64 << 20;

/// The packets that one row needs of one video.
pub struct ClipPackets {
    pub shard: Arc<Shard>,
    member: Entry,
    frame_pixels: u64,
    frames: PlannedFrames,
    runs: Vec<Run>,
}

/// The part of a decoder's setup that planning needs.
#[derive(Default, Deserialize)]
struct Setup {
    size: [u32; 2],
}

/// Consecutive packets of a chunk, from a key frame on.
#[derive(Clone)]
struct Run {
    chunk: Arc<Chunk>,
    packets: Range<usize>,
    wanted: BTreeSet<usize>,
    shared: Option<(u64, u32)>,
    /// Whether the row before has just decoded it, so that this row needs none of its bytes.
    is_inherited: bool,
}

impl Run {
    fn offset(&self) -> u64 {
        self.chunk.points[self.packets.start].offset
    }

    /// Takes in another run of the same chunk, which must not begin earlier.
    fn absorb(&mut self, other: &Self) {
        self.packets.end = self.packets.end.max(other.packets.end);
        self.wanted.extend(&other.wanted);
    }

    fn describe(&self) -> PacketRun {
        let first = self.chunk.points[self.packets.start];
        // A frame that is played before the first key frame refers to frames that the decoder has not had. That is not
        // so after another key frame, where the times of a joined video may go back.
        let next_key = self.packets.clone().skip(1).find(|&at| self.chunk.points[at].is_key);
        let is_decodable =
            |&at: &usize| self.chunk.points[at].time >= first.time || next_key.is_some_and(|key| at >= key);
        let decodable = self.packets.clone().filter(|_| !self.is_inherited).filter(is_decodable);
        let packet = |at: usize| {
            let point = self.chunk.points[at];
            (point.offset - first.offset, point.size, point.time, self.wanted.contains(&at))
        };
        PacketRun { packets: decodable.map(packet).collect(), shared: self.shared }
    }
}

/// Returns the fewest runs of a chunk that give these packets.
fn runs_of(chunk: &Arc<Chunk>, wanted: &[usize]) -> Vec<Run> {
    let alone = |&at: &usize| Run {
        chunk: chunk.clone(),
        packets: chunk.key_of(at)..at + 1,
        wanted: [at].into(),
        shared: None,
        is_inherited: false,
    };
    let mut runs: Vec<Run> = wanted.iter().map(alone).collect();
    runs.sort_by_key(|run| run.packets.start);
    runs.dedup_by(|next, run| (next.packets.start <= run.packets.end).then(|| run.absorb(next)).is_some());
    runs
}

impl ClipPackets {
    /// Looks the wanted frames up in a video's table, whose head ends at `head_end` in the index.
    pub fn find(
        tables: &mut Tables,
        (shard, member): (&Arc<Shard>, Entry),
        (head_end, head): (u64, &Head<'_>),
        (clip, wanted): (Clip, WantedFrames),
    ) -> Result<Self, Stop> {
        let ticks = |seconds: f64| (seconds * head.stream.ticks_per_second) as i64;
        let owners: Vec<usize> = match &wanted {
            WantedFrames::At(times) => times.iter().map(|&time| head.chunk_at(ticks(time))).collect(),
            WantedFrames::Numbered { numbers, of } => {
                check_frame_count(head.shown, *of)?;
                numbers.iter().map(|&number| head.chunk_of(number)).collect()
            }
        };
        let distinct = BTreeSet::from_iter(owners.iter().copied());
        let chunks = tables.chunks((shard, member), (head_end, head), distinct.iter().copied())?;

        let (mut times, mut runs) = (vec![0; owners.len()], Vec::new());
        for (number, chunk) in distinct.into_iter().zip(chunks) {
            let (played, mut packets) = (chunk.played(), Vec::new());
            for frame in (0..owners.len()).filter(|&frame| owners[frame] == number) {
                let position = match &wanted {
                    WantedFrames::At(at) => played
                        .partition_point(|&it| chunk.points[it].time <= ticks(at[frame]))
                        .saturating_sub(1),
                    WantedFrames::Numbered { numbers, .. } => {
                        (numbers[frame] - head.chunks[number].first_number) as usize
                    }
                };
                let &packet = played.get(position).ok_or_else(|| shard.index_error(damaged()))?;
                times[frame] = chunk.points[packet].time;
                packets.push(packet);
            }
            runs.extend(runs_of(&chunk.into(), &packets));
        }
        let frames = PlannedFrames {
            clip: Clip { origin: head.stream.origin, ..clip },
            setup: String::from_utf8_lossy(&head.stream.setup).into(),
            ticks_per_second: head.stream.ticks_per_second,
            times,
            runs: Vec::new(),
        };
        let Setup { size: [width, height] } = serde_json::from_str(&frames.setup).unwrap_or_default();
        let frame_pixels = u64::from(width) * u64::from(height);
        Ok(Self { shard: shard.clone(), member, frame_pixels, frames, runs })
    }

    /// Returns the description that the codec gets, and the bytes in the shard of each run that is not inherited.
    pub fn finish(mut self) -> (PlannedFrames, Vec<Entry>) {
        self.frames.runs = self.runs.iter().map(Run::describe).collect();
        let in_shard = |entry: Entry| Entry { offset: self.member.offset + entry.offset, ..entry };
        let own = self.runs.iter().filter(|run| !run.is_inherited);
        (self.frames, own.map(|run| in_shard(run.chunk.range(run.packets.clone()))).collect())
    }
}

/// Gives the clips of one field and one batch the same run wherever their runs overlap, so that it is decoded once.
///
/// Each clip comes after the number of its row. Returns the rows that share many packets with the row before them.
pub fn share_runs(clips: &mut [(usize, &mut ClipPackets)], batch: u64) -> Vec<usize> {
    /// Waiting for another thread to decode fewer packets than this costs little.
    const MANY_PACKETS: usize = 8;
    let mut by_chunk = HashMap::<_, Vec<(usize, usize)>>::default();
    for (at, (_, clip)) in clips.iter().enumerate() {
        for (number, run) in clip.runs.iter().enumerate() {
            let chunk = (clip.shard.id, clip.member.offset + run.chunk.points[0].offset);
            by_chunk.entry(chunk).or_default().push((at, number));
        }
    }
    let mut followers = Vec::new();
    for (chunk, mut users) in by_chunk.into_iter().filter(|(_, users)| users.len() > 1) {
        users.sort_by_key(|&(at, number)| clips[at].1.runs[number].packets.start);
        let mut groups: Vec<(Run, Vec<(usize, usize)>)> = Vec::new();
        for (at, number) in users {
            let run = &clips[at].1.runs[number];
            let takes_it = |(union, _): &&mut (Run, _)| {
                run.packets.start < union.packets.end
                    && (union.wanted.is_superset(&run.wanted)
                        || union.wanted.union(&run.wanted).count() as u64
                            <= MAX_SHARED_PIXELS / clips[at].1.frame_pixels.max(1))
            };
            match groups.last_mut().filter(takes_it) {
                Some((union, users)) => {
                    union.absorb(run);
                    users.push((at, number));
                }
                None => groups.push((run.clone(), vec![(at, number)])),
            }
        }
        for (group, (mut union, users)) in (0..).zip(groups).filter(|(_, (_, users))| users.len() > 1) {
            let mut name = Digester::default();
            name.number(batch).number(chunk.0).number(chunk.1).number(union.offset()).number(group);
            let name = union.wanted.iter().fold(&mut name, |name, &at| name.number(at as u64)).finish();
            let rows = BTreeSet::from_iter(users.iter().map(|&(at, _)| clips[at].0));
            union.shared = Some((name.0 as u64, rows.len() as u32));
            for (at, number) in users {
                let row = clips[at].0;
                let is_inherited =
                    union.packets.len() >= MANY_PACKETS && row > 0 && rows.contains(&(row - 1));
                followers.extend(is_inherited.then_some(row));
                clips[at].1.runs[number] = Run { is_inherited, ..union.clone() };
            }
        }
    }
    // Two runs of one clip may have become the same run.
    for (_, clip) in clips {
        clip.runs.dedup_by(|next, run| next.shared.is_some() && next.shared == run.shared);
    }
    followers
}
