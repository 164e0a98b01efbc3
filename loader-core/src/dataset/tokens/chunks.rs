//! Reads any elements of array members, a checked chunk at a time.
//!
//! A row needs a few kilobytes, and a checksum covers a whole small member or a block of a large one. So a
//! chunk is such a block, or a span of neighbouring small members, and it is kept for the rows that follow.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use loader_base::Result;
use loader_base::stats::Meter;
use loader_format::crc32c;
use loader_format::index::members::ListedMember;
use loader_format::index::{CHECKED_BLOCK, Entry};
use loader_store::Mapping;

use super::corpus::Corpus;
use super::mapped::{Copier, Slices};
use super::memo::{Memo, Unused, Weighed};
use super::vector::Vector;
use crate::dataset::Shard;

/// A span reads through this much that nobody wants: the headers and small members between two arrays.
const MAX_GAP: u64 = 8 << 10;
/// Keeping a chunk costs about as much as copying it so many times.
const MOST_COPIES: u64 = 4;
/// A `.npy` header is nearly always within this many bytes.
const USUAL_HEADER: u64 = 1024;

/// Where an array is.
#[derive(Clone)]
pub struct Member {
    pub sample: u64,
    pub shard: Arc<Shard>,
    pub listed: ListedMember,
    pub mapping: Option<Arc<Mapping>>,
}

/// A member that has a checksum for each block.
pub struct LargeArray {
    checksums: Vec<u32>,
    /// If its shard is mapped.
    pub slices: Option<Slices>,
    pub vector: Vector,
}

/// Small members that are read together, in their order in one shard.
pub struct Span {
    pub members: Vec<Member>,
    /// How many pieces of rows come from them.
    pub pieces: u64,
}

struct Chunk {
    bytes: Vec<u8>,
    /// The offsets of the parts whose checksums were wrong.
    damaged: Vec<u64>,
    /// A block counts its bytes, and a span its pieces.
    unused: Unused,
}

/// A shard's id, and the start and end of a range of it.
type ChunkKey = (u64, u64, u64);

pub struct Chunks {
    memo: Memo<ChunkKey, Chunk>,
    meter: Arc<Meter>,
    /// The bytes that came from a remote store with no cache in front.
    fetched: AtomicU64,
}

impl Weighed for Chunk {
    fn memory(&self) -> usize {
        self.bytes.len()
    }
}

impl Weighed for LargeArray {
    fn memory(&self) -> usize {
        size_of_val(&self.checksums[..]) + self.slices.as_ref().map_or(0, Slices::memory)
    }
}

impl Member {
    /// Reads a part once more, from the source itself, and names the damage if it is still there.
    fn read_again(&self, corpus: &Corpus, bytes: Range<u64>) -> Result<Vec<u8>> {
        let mut file = corpus.dataset.open_member(0, self.sample, &[self.listed.extension.to_string()])?;
        Ok(file.read_at(bytes.start, bytes.end - bytes.start)?.to_vec())
    }

    fn mapped_part<'a>(
        &self,
        checksums: &[u32],
        slices: Option<&Slices>,
        bytes: Range<u64>,
        copier: &'a mut Copier<'_>,
    ) -> Option<&'a [u8]> {
        copier.part(self.mapping.as_ref()?, slices?, bytes, |number| self.block(checksums, number))
    }

    fn block(&self, checksums: &[u32], number: u64) -> Entry {
        let Entry { offset, length, .. } = self.listed.entry;
        let start = number * CHECKED_BLOCK;
        Entry {
            offset: offset + start,
            length: CHECKED_BLOCK.min(length - start),
            crc: checksums[number as usize],
        }
    }
}

impl Span {
    fn range(&self) -> Range<u64> {
        self.members[0].listed.entry.offset..self.members[self.members.len() - 1].listed.entry.range().end
    }

    /// From a mapping, a small member is copied and checked whole for each of its pieces.
    fn is_worth_keeping(&self) -> bool {
        self.pieces > MOST_COPIES * self.members.len() as u64
    }

    /// Whether a member that lies after the span may join it.
    pub fn can_take(&self, member: &Member) -> bool {
        let (own, other) = (self.range(), member.listed.entry.range());
        self.members[0].shard.id == member.shard.id
            && other.start.checked_sub(own.end).is_some_and(|gap| gap <= MAX_GAP)
            && other.end - own.start <= CHECKED_BLOCK
    }
}

impl Chunks {
    pub fn new(memory: u64, meter: Arc<Meter>) -> Self {
        Self { memo: Memo::new(memory, meter.clone()), meter, fetched: 0.into() }
    }

    /// The bytes that came from a store, if there was ever too little room to keep them.
    pub fn fetched_under_pressure(&self) -> Option<u64> {
        self.memo.has_overflowed().then(|| self.fetched.load(Relaxed))
    }

    /// The chunk that has these parts, and which is then used so many times.
    fn get(
        &self,
        shard: &Shard,
        range: Range<u64>,
        parts: impl Iterator<Item = Entry>,
        uses: u64,
    ) -> Result<(ChunkKey, Arc<Chunk>)> {
        let key = (shard.id, range.start, range.end);
        let load = || {
            let bytes = shard.data.read_blocking(range.clone(), &self.meter)?;
            if shard.data.is_plain_remote() {
                self.fetched.fetch_add(bytes.len() as u64, Relaxed);
            }
            let data = |part: &Entry| &bytes[(part.offset - range.start) as usize..][..part.length as usize];
            let damaged = parts.filter(|part| crc32c(data(part)) != part.crc).map(|it| it.offset).collect();
            Ok(Chunk { bytes, damaged, unused: Unused::new(uses) })
        };
        Ok((key, self.memo.get(&key, load)?))
    }

    fn note_use(&self, key: &ChunkKey, chunk: &Chunk, parts: u64) {
        if chunk.unused.take(parts) {
            self.memo.forget(key);
        }
    }

    /// Reads a large member's checksums and header.
    pub fn open(&self, corpus: &Corpus, member: &Member, copier: &mut Copier<'_>) -> Result<LargeArray> {
        let Member { shard, listed, .. } = member;
        let range = listed.checksum_bytes(&shard.summary, 0..listed.entry.length.div_ceil(CHECKED_BLOCK));
        let checksums = listed.decode_checksums(&shard.index.read_blocking(range, &self.meter)?);

        let slices = member.mapping.as_ref().map(|_| Slices::new(listed.entry));
        let head = member.mapped_part(&checksums, slices.as_ref(), 0..USUAL_HEADER, copier);
        if let Some(vector) = head.and_then(|head| Vector::parse(head, listed.entry.length).ok()) {
            return Ok(LargeArray { checksums, slices, vector });
        }

        let first = member.block(&checksums, 0);
        let (key, chunk) = self.get(shard, first.range(), std::iter::once(first), first.length)?;
        let vector = match chunk.damaged.is_empty() {
            true => Vector::parse(&chunk.bytes, listed.entry.length)?,
            false => Vector::parse(&member.read_again(corpus, 0..first.length)?, listed.entry.length)?,
        };
        self.note_use(&key, &chunk, vector.start);
        Ok(LargeArray { checksums, slices, vector })
    }

    /// Adds these bytes of a large member to `out`. Those before `spent_end` will not be wanted again.
    pub fn copy_large(
        &self,
        corpus: &Corpus,
        (member, array): (&Member, &LargeArray),
        bytes: Range<u64>,
        spent_end: u64,
        copier: &mut Copier<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let LargeArray { checksums, slices, .. } = array;
        if let Some(copy) = member.mapped_part(checksums, slices.as_ref(), bytes.clone(), copier) {
            out.extend_from_slice(copy);
            return Ok(());
        }
        for number in bytes.start / CHECKED_BLOCK..bytes.end.div_ceil(CHECKED_BLOCK) {
            let block = member.block(checksums, number);
            let (key, chunk) =
                self.get(&member.shard, block.range(), std::iter::once(block), block.length)?;
            let origin = number * CHECKED_BLOCK;
            let (start, end) = (bytes.start.max(origin), bytes.end.min(origin + CHECKED_BLOCK));
            if chunk.damaged.is_empty() {
                out.extend_from_slice(&chunk.bytes[(start - origin) as usize..(end - origin) as usize]);
            } else {
                out.extend(member.read_again(corpus, start..end)?);
            }
            self.note_use(&key, &chunk, end.min(spent_end).saturating_sub(start));
        }
        Ok(())
    }

    /// Hands `take` one of a span's members, for one of its pieces.
    pub fn with_small<T>(
        &self,
        corpus: &Corpus,
        span: &Span,
        member: &Member,
        copier: &mut Copier<'_>,
        take: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let mapping = member.mapping.as_ref().filter(|_| !span.is_worth_keeping());
        if let Some(bytes) = mapping.and_then(|it| copier.whole(it, member.listed.entry)) {
            return take(bytes);
        }
        let range = span.range();
        let parts = span.members.iter().map(|member| member.listed.entry);
        let (key, chunk) = self.get(&member.shard, range.clone(), parts, span.pieces)?;
        self.note_use(&key, &chunk, 1);
        let Entry { offset, length, .. } = member.listed.entry;
        match chunk.damaged.contains(&offset) {
            false => take(&chunk.bytes[(offset - range.start) as usize..][..length as usize]),
            true => take(&member.read_again(corpus, 0..length)?),
        }
    }
}
