//! Reads any part of one member when it is asked for, and checks what it reads.
//!
//! A decoder that seeks, as those of video and of long recordings do, cannot say beforehand what it will need.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_base::memory::share;
use loader_base::stats::Meter;
use loader_base::{Result, error, text};
use loader_format::index::members::ListedMember;
use loader_format::index::{CHECKED_BLOCK, has_block_checksums};
use loader_format::{crc32c, recording};

use super::direct;
use crate::dataset::Shard;
use crate::dataset::members;
use crate::order::RowId;
use crate::rows::Data;

/// Block checksums are read this many at a time.
const CHECKSUMS_AT_ONCE: u64 = 1024;
/// If the caller reads in sequence, this fraction of what it has read so far is read ahead.
const READ_AHEAD_FRACTION: f64 = 0.125;
const MAX_READ_AHEAD: u64 = 8 << 20;

pub struct MemberFile {
    shard: Arc<Shard>,
    key: Box<[u8]>,
    member: ListedMember,
    /// The member's name, for messages.
    name: String,
    meter: Arc<Meter>,
    /// The last blocks that were read, and where they begin.
    held: Vec<u8>,
    held_start: u64,
    /// The checksums of the blocks from `first_checksum` on.
    checksums: Vec<u32>,
    first_checksum: u64,
    /// The range that the caller has read since its last seek.
    sequence: Range<u64>,
    /// The position of its `Read` and `Seek` implementations.
    position: u64,
}

/// The time that a thread has waited for parts of members, and their bytes.
#[derive(Clone, Copy, Default)]
pub struct MemberReads {
    pub time: Duration,
    pub bytes: u64,
}

thread_local!(static READS: Cell<MemberReads> = Cell::default());

impl MemberReads {
    /// Returns what this thread has read since it last asked.
    pub fn take() -> Self {
        READS.take()
    }

    /// Counts the time of `read`, and so many bytes.
    fn count<T>(bytes: u64, read: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = read();
        READS.set(Self { time: READS.get().time + start.elapsed(), bytes: READS.get().bytes + bytes });
        outcome
    }
}

impl MemberFile {
    pub(super) fn new(shard: Arc<Shard>, key: &[u8], member: ListedMember, meter: Arc<Meter>) -> Self {
        Self {
            shard,
            name: format!("{}.{}", text::name(key), member.extension),
            key: key.into(),
            member,
            meter,
            held: Vec::new(),
            held_start: 0,
            checksums: Vec::new(),
            first_checksum: 0,
            sequence: 0..0,
            position: 0,
        }
    }

    /// Opens the member of a row's sample that has the first of these extensions.
    pub fn open(data: &Data, row: RowId, extensions: &[String], meter: &Arc<Meter>) -> Result<Self> {
        let (dataset, number) =
            data.first_sample(row.source, row.index)?.expect("a stream's members are read whole");
        let place = dataset.visit(number)?;
        let listed = MemberReads::count(0, || dataset.listed(place, meter))?;
        let key = &listed[0].key;
        let (part, member) = members::find(&listed, extensions).ok_or_else(|| {
            error!(Sample, "sample {:?} has no {} member", text::name(key), extensions.join(" or "))
        })?;
        Ok(Self::new(place.shard_of_part(part).clone(), key, member.clone(), meter.clone()))
    }

    pub fn size(&self) -> u64 {
        self.member.entry.length
    }

    /// Returns the bytes from `start` on. There are fewer than `count` only at the member's end.
    pub fn read_at(&mut self, start: u64, count: u64) -> Result<&[u8]> {
        let end = start.saturating_add(count).min(self.size());
        if start >= end {
            return Ok(&[]);
        }
        if start != self.sequence.end {
            self.sequence.start = start;
        }
        self.sequence.end = end;
        if start < self.held_start || end > self.held_end() {
            let ahead = share(READ_AHEAD_FRACTION, start - self.sequence.start).min(MAX_READ_AHEAD);
            self.hold(start..(end + ahead).min(self.size()))?;
        }
        Ok(&self.held[(start - self.held_start) as usize..(end - self.held_start) as usize])
    }

    fn held_end(&self) -> u64 {
        self.held_start + self.held.len() as u64
    }

    /// Reads the blocks that cover `bytes`, except any at the start that it already holds.
    fn hold(&mut self, bytes: Range<u64>) -> Result<()> {
        if !has_block_checksums(self.size()) {
            let read = || direct::read(&self.shard, &self.member.entry, Some(&self.key), &self.meter);
            let whole = MemberReads::count(self.size(), read);
            self.held = whole.map_err(|error| error.at(&self.name))?;
            return Ok(());
        }
        let start = bytes.start / CHECKED_BLOCK * CHECKED_BLOCK;
        let is_continued = (self.held_start..self.held_end()).contains(&start);
        let first = if is_continued { self.held_end() } else { start } / CHECKED_BLOCK;
        let end = bytes.end.div_ceil(CHECKED_BLOCK);
        let size = (end * CHECKED_BLOCK).min(self.size()) - first * CHECKED_BLOCK;
        let fresh = MemberReads::count(size, || self.read_blocks(first..end))?;
        self.held = match is_continued {
            true => [&self.held[(start - self.held_start) as usize..], &fresh].concat(),
            false => fresh,
        };
        self.held_start = start;
        Ok(())
    }

    fn read_blocks(&mut self, blocks: Range<u64>) -> Result<Vec<u8>> {
        let offset = self.member.entry.offset;
        let range =
            offset + blocks.start * CHECKED_BLOCK..offset + (blocks.end * CHECKED_BLOCK).min(self.size());
        self.load_checksums(&blocks)?;
        let bytes = self.shard.data.read_blocking(range.clone(), &self.meter)?;
        if self.first_wrong(&blocks, &bytes).is_none() {
            return Ok(bytes);
        }

        // The network, the cache or an overwrite may have caused the damage, so the checksums and the blocks are read again
        // from the source.
        self.shard.data.object.relocate_blocking()?;
        self.shard.index.object.relocate_blocking()?;
        self.shard.forget_index();
        self.checksums.clear();
        self.load_checksums(&blocks)?;
        let bytes = self.shard.data.read_from_source(range.clone(), &self.meter)?;
        match self.first_wrong(&blocks, &bytes) {
            None => Ok(bytes),
            Some(block) => Err(error!(
                Sample,
                "{}, member {:?} at its byte {}: the checksum is wrong, so its index is damaged, or {}",
                self.shard.location(),
                self.name,
                block * CHECKED_BLOCK,
                self.shard.data.object.explain_wrong_checksum(&range)
            )),
        }
    }

    fn first_wrong(&self, blocks: &Range<u64>, bytes: &[u8]) -> Option<u64> {
        let is_wrong = |&(block, data): &(u64, &[u8])| {
            crc32c(data) != self.checksums[(block - self.first_checksum) as usize]
        };
        blocks.clone().zip(bytes.chunks(CHECKED_BLOCK as usize)).find(is_wrong).map(|(block, _)| block)
    }

    fn load_checksums(&mut self, blocks: &Range<u64>) -> Result<()> {
        if self.first_checksum <= blocks.start
            && blocks.end <= self.first_checksum + self.checksums.len() as u64
        {
            return Ok(());
        }
        let first = blocks.start / CHECKSUMS_AT_ONCE * CHECKSUMS_AT_ONCE;
        let end = blocks.end.next_multiple_of(CHECKSUMS_AT_ONCE).min(self.size().div_ceil(CHECKED_BLOCK));
        let range = self.member.checksum_bytes(&self.shard.summary, first..end);
        self.checksums = self.member.decode_checksums(&self.shard.index.read_blocking(range, &self.meter)?);
        self.first_checksum = first;
        Ok(())
    }
}

impl Read for MemberFile {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.read_at(self.position, out.len() as u64)?.read(out)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for MemberFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = recording::sought(to, self.position, self.size())?;
        Ok(self.position)
    }
}
