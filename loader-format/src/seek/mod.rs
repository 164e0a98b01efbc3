//! Seek tables, which say where each part of a recording is in its member, so that a clip can be read and checked alone.
//!
//! A table lists *points* in the order of their bytes. A point is a packet of a video, or about a tenth of a second of
//! sound. Each has the checksum of the member up to its end, from which that of any run of points follows. A long
//! table is cut into chunks, so a reader loads only its head and the chunks that it needs.

pub mod segments;
pub(crate) mod sound;

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use loader_base::Result;

use crate::Crc;
use crate::checksum::shifted;
use crate::index::wire::{Input, put_number, put_signed, put_string};
use crate::index::{Entry, PIECE_CHECKSUM, damaged};

/// A chunk ends at the first place after this many points where decoding can begin afresh.
const CHUNK_POINTS: usize = 512;
const IS_KEY: u64 = 1;
const IS_SHOWN: u64 = 2;
const FLAG_BITS: u32 = 2;

/// The pieces that an index stores for one member. The first is the head.
pub type Table = Vec<Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    /// Its place in the member.
    pub offset: u64,
    pub size: u64,
    /// When it is played, in ticks from the start of the recording.
    pub time: i64,
    /// Whether decoding can begin with it.
    pub is_key: bool,
    /// A packet that is not shown is only there for others to refer to.
    pub is_shown: bool,
}

/// What a table says of the whole recording.
#[derive(Clone, Debug, PartialEq)]
pub struct Stream {
    /// What a decoder needs beside the points' bytes. For a sound, that is the start of a file of its format.
    pub setup: Vec<u8>,
    pub ticks_per_second: f64,
    pub seconds: f64,
    /// The time of its start on the clock of its container, in seconds.
    pub origin: f64,
    /// A decoder needs this many seconds before a stretch in order to settle.
    pub lead_in: f64,
}

pub struct Head<'a> {
    pub stream: Stream,
    /// The number of points that are shown.
    pub shown: u64,
    pub chunks: Vec<ChunkPlace>,
    /// The bytes of the only chunk, if there is only one.
    pub inline: Option<&'a [u8]>,
}

pub struct ChunkPlace {
    pub first_time: i64,
    /// The number of shown points in the chunks before it.
    pub first_number: u64,
    /// Its piece of the index, counted from the end of the head's.
    pub bytes: Range<u64>,
}

pub struct Chunk {
    pub points: Vec<Point>,
    /// Where each point begins and where the last one ends, each with the checksum of the member up to there.
    edges: Vec<(u64, u32)>,
}

/// Returns the checksum of a member up to each of these offsets, which must be in order.
fn checksums_up_to(offsets: &[u64], member: impl Read) -> Option<Vec<u32>> {
    let (mut member, mut crc, mut position) =
        (BufReader::with_capacity(256 << 10, member), Crc::default(), 0);
    let mut advance = |&offset: &u64| {
        while position < offset {
            let held = member.fill_buf().ok().filter(|held| !held.is_empty())?;
            let count = held.len().min((offset - position) as usize);
            crc.update(&held[..count]);
            member.consume(count);
            position += count as u64;
        }
        Some(crc.value())
    };
    offsets.iter().map(&mut advance).collect()
}

/// Cuts points into chunks. Each later chunk begins with a key, and is all played after the chunk before it.
fn chunk_ranges(points: &[Point]) -> Vec<Range<usize>> {
    let mut earliest_from = vec![i64::MAX; points.len() + 1];
    for (at, point) in points.iter().enumerate().rev() {
        earliest_from[at] = point.time.min(earliest_from[at + 1]);
    }
    let (mut chunks, mut start, mut latest) = (Vec::new(), 0, 0);
    for (at, point) in points.iter().enumerate() {
        let is_clean =
            point.is_key && point.is_shown && point.time == earliest_from[at] && point.time > latest;
        if is_clean && at - start >= CHUNK_POINTS {
            chunks.push(std::mem::replace(&mut start, at)..at);
        }
        latest = latest.max(point.time);
    }
    chunks.push(start..points.len());
    chunks
}

/// Makes the table of a member. Returns `None` unless the points lie in the member one after another.
pub fn encode(stream: &Stream, points: &[Point], member: impl Read) -> Option<Table> {
    let last = points.last()?;
    let edges: Vec<u64> = points.iter().map(|it| it.offset).chain([last.offset + last.size]).collect();
    let is_before = |(point, &next): (&Point, &u64)| point.size > 0 && point.offset + point.size <= next;
    (points[0].is_key && points.iter().zip(&edges[1..]).all(is_before)).then_some(())?;
    let checksums = checksums_up_to(&edges, member)?;

    let (ranges, mut head) = (chunk_ranges(points), Vec::new());
    put_string(&mut head, &stream.setup);
    head.extend(
        [stream.ticks_per_second, stream.seconds, stream.origin, stream.lead_in]
            .map(f64::to_le_bytes)
            .concat(),
    );
    put_number(&mut head, ranges.len() as u64);
    let mut chunks = Vec::new();
    for range in ranges {
        let (mut chunk, mut time) = (Vec::new(), 0);
        put_number(&mut chunk, edges[range.start]);
        chunk.extend(checksums[range.start].to_le_bytes());
        for (at, point) in range.clone().zip(&points[range.clone()]) {
            let gap = edges[at + 1] - point.offset - point.size;
            let flags = u64::from(point.is_key) * IS_KEY + u64::from(point.is_shown) * IS_SHOWN;
            put_number(&mut chunk, point.size);
            put_number(&mut chunk, gap << FLAG_BITS | flags);
            put_signed(&mut chunk, point.time.wrapping_sub(std::mem::replace(&mut time, point.time)));
            chunk.extend(checksums[at + 1].to_le_bytes());
        }
        put_signed(&mut head, points[range.start].time);
        put_number(&mut head, points[range].iter().filter(|it| it.is_shown).count() as u64);
        put_number(&mut head, chunk.len() as u64);
        chunks.push(chunk);
    }
    if let [only] = &chunks[..] {
        return Some(vec![[&head[..], only].concat()]);
    }
    Some(std::iter::once(head).chain(chunks).collect())
}

impl<'a> Head<'a> {
    pub fn decode(piece: &'a [u8]) -> Result<Self> {
        let mut input = Input(piece);
        let setup = input.string()?.to_vec();
        let mut real =
            || input.array().map(f64::from_le_bytes).ok().filter(|it| it.is_finite()).ok_or_else(damaged);
        let stream =
            Stream { setup, ticks_per_second: real()?, seconds: real()?, origin: real()?, lead_in: real()? };
        let (mut chunks, mut shown, mut end) = (Vec::new(), 0u64, 0u64);
        for _ in 0..input.number()? {
            let (first_time, count, length) = (input.signed()?, input.number()?, input.number()?);
            let start = end;
            end = end.saturating_add(length).saturating_add(PIECE_CHECKSUM);
            chunks.push(ChunkPlace { first_time, first_number: shown, bytes: start..end });
            shown = shown.saturating_add(count);
        }
        let is_usable = shown > 0 && stream.ticks_per_second > 0.0;
        let inline = (chunks.len() == 1).then_some(input.0);
        is_usable.then_some(Self { stream, shown, chunks, inline }).ok_or_else(damaged)
    }

    /// Returns the number of the chunk that is playing at this time.
    pub fn chunk_at(&self, time: i64) -> usize {
        self.chunks.partition_point(|chunk| chunk.first_time <= time).saturating_sub(1)
    }

    /// Returns the number of the chunk that has the shown point with this number.
    pub fn chunk_of(&self, number: u64) -> usize {
        self.chunks.partition_point(|chunk| chunk.first_number <= number) - 1
    }
}

impl Chunk {
    /// Parses a chunk of the table of a member that has `member_size` bytes.
    pub fn decode(piece: &[u8], member_size: u64) -> Result<Self> {
        let mut input = Input(piece);
        let (mut offset, mut time) = (input.number()?, 0i64);
        let mut chunk =
            Self { points: Vec::new(), edges: vec![(offset, u32::from_le_bytes(input.array()?))] };
        while !input.0.is_empty() {
            let (size, flagged) = (input.number()?, input.number()?);
            time = time.wrapping_add(input.signed()?);
            let (is_key, is_shown) = (flagged & IS_KEY != 0, flagged & IS_SHOWN != 0);
            chunk.points.push(Point { offset, size, time, is_key, is_shown });
            offset = offset.saturating_add(size).saturating_add(flagged >> FLAG_BITS);
            if size == 0 || offset > member_size {
                return Err(damaged());
            }
            chunk.edges.push((offset, u32::from_le_bytes(input.array()?)));
        }
        chunk.points.first().is_some_and(|first| first.is_key).then_some(chunk).ok_or_else(damaged)
    }

    /// Returns the bytes of these points in the member, with their checksum.
    pub fn range(&self, points: Range<usize>) -> Entry {
        let ((start, before), (end, after)) = (self.edges[points.start], self.edges[points.end]);
        Entry { offset: start, length: end - start, crc: after ^ shifted(before, end - start) }
    }

    /// Returns the places of the shown points, in the order in which they are played.
    pub fn played(&self) -> Vec<usize> {
        let mut shown: Vec<usize> = (0..self.points.len()).filter(|&at| self.points[at].is_shown).collect();
        shown.sort_by_key(|&at| self.points[at].time);
        shown
    }

    /// Returns the place of the key from which a point is decoded. A frame that is played before the key in front of it
    /// may refer to earlier frames, and so needs the key before that one.
    pub fn key_of(&self, at: usize) -> usize {
        let time = self.points[at].time;
        self.points[..=at].iter().rposition(|point| point.is_key && point.time <= time).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crc32c;

    #[test]
    fn any_run_of_points_has_the_checksum_of_its_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut points, mut offset) = (Vec::new(), 40);
        for number in 0..2000 {
            let size = random.u64(1..300);
            // The second and third frames of each group change places, as B-frames do.
            let time = number + [0, 1, -1, 0][number as usize % 4];
            points.push(Point { offset, size, time, is_key: number % 4 == 0, is_shown: true });
            offset += size + random.u64(..3);
        }
        let member: Vec<u8> = (0..offset).map(|_| random.u8(..)).collect();
        let stream =
            Stream { setup: b"x".into(), ticks_per_second: 25.0, seconds: 80.0, origin: 0.5, lead_in: 0.0 };
        let table = encode(&stream, &points, &member[..]).unwrap();
        let head = Head::decode(&table[0]).unwrap();
        assert_eq!((&head.stream, head.shown, head.chunks.len()), (&stream, 2000, 4));
        assert_eq!((head.chunk_at(1023), head.chunk_at(1024), head.chunk_of(511)), (1, 2, 0));

        let chunks: Vec<Chunk> = table[1..].iter().map(|it| Chunk::decode(it, offset).unwrap()).collect();
        assert_eq!(chunks.iter().flat_map(|chunk| chunk.points.clone()).collect::<Vec<_>>(), points);
        for chunk in chunks.iter().cycle().take(200) {
            let start = random.usize(..chunk.points.len());
            let entry = chunk.range(start..random.usize(start..chunk.points.len()) + 1);
            assert_eq!(entry.crc, crc32c(&member[entry.offset as usize..][..entry.length as usize]));
        }
    }
}
