//! Gets the bytes of one read by its route, and checks them.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_base::stats::{Meter, Traffic};
use loader_base::{Result, cpu, span};
use loader_format::checksum::{Reuse, copy_and_sum};
use loader_format::slices::SLICE;
use loader_format::{Crc, crc32c};
use loader_store::{Guard, LocalSources, Mapping, local};

use smallvec::SmallVec;

use super::array_member::ArrayMember;
use super::files::ShardFile;
use super::{FetchedBatch, Route, direct};
use crate::dataset::Shard;
use crate::plan::{Read, ShardRange};

/// A file is read in pieces of this size, so that each is checked while it is still in the CPU's cache.
const READ_PIECE: usize = 256 << 10;
/// Opening a shard for a read of this size costs less than mapping its pages would.
const MIN_UNMAPPED: u64 = 4 << 20;
/// Reading the clock would cost a sample of up to this size a few percent, so only one in so many is timed. The
/// count is prime, so that each of a row's members has its turn.
const SMALL_READ: u64 = 32 << 10;
const SMALL_READS_PER_TIMING: u64 = 31;
/// This much of a read is prefetched into the CPU's cache. The processor's own prefetcher fetches the rest.
const PREFETCHED_BYTES: u64 = 4096;

pub struct Reader {
    meter: Arc<Meter>,
    /// The reads from files in the present task. They are reported together, because each report takes a lock.
    file: Tally,
    cache: Tally,
    /// The time spent on storage, or waiting for it.
    storage_time: Duration,
    guard: Option<Guard>,
}

#[derive(Default)]
struct Tally {
    reads: u64,
    bytes: u64,
    latest_latency: Option<Duration>,
}

/// One read of a batch.
#[derive(Clone, Copy)]
pub struct BatchRead<'a> {
    pub batch: &'a FetchedBatch,
    pub number: usize,
    /// The key of its sample, unless the read is a whole sample and so holds its own key.
    pub key: Option<&'a [u8]>,
}

impl Tally {
    fn report(&mut self, traffic: &Traffic) {
        let Self { reads, bytes, latest_latency } = std::mem::take(self);
        if let Some(latency) = latest_latency {
            traffic.add(reads, bytes);
            traffic.timed(latency);
        }
    }
}

impl<'a> BatchRead<'a> {
    #[inline]
    pub fn length(self) -> u64 {
        self.batch.plan.reads[self.number].length()
    }

    #[inline]
    fn route(self) -> &'a Route {
        &self.batch.routes[self.number]
    }

    #[inline]
    fn shard(self, range: &ShardRange) -> &'a Arc<Shard> {
        &self.batch.plan.shards[range.shard as usize]
    }

    #[inline]
    fn file(self, range: &ShardRange) -> Option<&'a ShardFile> {
        self.batch.files.get(range.shard as usize)?.as_deref()
    }

    /// Starts to bring its first bytes into the CPU's cache, if they are in memory.
    #[inline]
    pub fn prefetch(self) {
        let read = &self.batch.plan.reads[self.number];
        let Some(range) = read.range() else { return };
        let skipped =
            if let Read::Part(_, part) = read { part.start / SLICE as u32 * SLICE as u32 } else { 0 };
        let offset = range.entry.offset + u64::from(skipped);
        let length = match read {
            Read::Part(_, part) => {
                u64::from(part.end.next_multiple_of(SLICE as u32) - skipped).min(2 * PREFETCHED_BYTES)
            }
            _ => PREFETCHED_BYTES,
        };
        let start = offset..range.entry.range().end.min(offset + length);
        match self.route() {
            Route::Direct => {
                if let Some(file) = self.file(range) {
                    file.prefetch(start);
                }
            }
            Route::Prefetched(piece) => cpu::prefetch(piece.peek(start).unwrap_or_default()),
            Route::Chunked(_) | Route::Failed(_) => {}
        }
    }
}

/// Where a read's bytes are.
enum Origin<'a> {
    Checked(&'a [u8]),
    Unchecked(&'a [u8], &'a ShardRange),
    File(&'a ShardRange),
}

impl Reader {
    pub fn new(meter: Arc<Meter>) -> Self {
        Self {
            meter,
            file: Tally::default(),
            cache: Tally::default(),
            storage_time: Duration::ZERO,
            guard: None,
        }
    }

    /// Ends a task: reports its reads, and gives the time that went to storage.
    pub fn report(&mut self) -> Duration {
        self.file.report(&self.meter.file);
        self.cache.report(&self.meter.cache);
        self.guard = None;
        std::mem::take(&mut self.storage_time)
    }

    /// Waits for the read's bytes if they are on their way.
    #[inline]
    fn origin<'a>(&mut self, read: BatchRead<'a>) -> Result<Origin<'a>> {
        match (&read.batch.plan.reads[read.number], read.route()) {
            (Read::Ready(bytes), _) => Ok(Origin::Checked(bytes)),
            (Read::Failed(error), _) | (_, Route::Failed(error)) => Err(error.clone()),
            (Read::Range(range) | Read::Part(range, _), Route::Direct | Route::Chunked(_)) => {
                Ok(Origin::File(range))
            }
            (Read::Range(range) | Read::Part(range, _), Route::Prefetched(piece)) => {
                Ok(Origin::Unchecked(piece.wait(range.entry.range(), &mut self.storage_time)?, range))
            }
        }
    }

    /// Returns the size of the buffer that [`checked`](Self::checked) needs for a read.
    #[inline]
    pub(crate) fn room_for(&mut self, read: BatchRead<'_>) -> Result<u64> {
        Ok(if matches!(self.origin(read)?, Origin::File(_)) { read.length() } else { 0 })
    }

    /// Returns a read's bytes. Unless they are in memory already, they are put at the start of `room`.
    #[inline]
    pub fn checked<'a>(&mut self, read: BatchRead<'a>, room: &mut &'a mut [u8]) -> Result<Cow<'a, [u8]>> {
        match self.origin(read)? {
            Origin::Checked(bytes) => Ok(bytes.into()),
            Origin::Unchecked(bytes, range) if crc32c(bytes) == range.entry.crc => Ok(bytes.into()),
            Origin::Unchecked(_, range) => self.read_again(read, range).map(Into::into),
            Origin::File(range) => {
                let out =
                    room.split_off_mut(..range.entry.length as usize).expect("there is room for each read");
                self.copy(read, out, Reuse::Soon)?;
                Ok(Cow::Borrowed(out))
            }
        }
    }

    /// Moves a read's bytes to `out`, which has their length, and checks them there.
    #[inline]
    pub fn copy(&mut self, read: BatchRead<'_>, out: &mut [u8], reuse: Reuse) -> Result<()> {
        let (crc, range) = match self.origin(read)? {
            Origin::Checked(bytes) => {
                out.copy_from_slice(bytes);
                return Ok(());
            }
            Origin::Unchecked(bytes, range) => (copy_and_sum(0, bytes, out, reuse), range),
            Origin::File(range) => (self.read_file(read, range, out, reuse)?, range),
        };
        if crc != range.entry.crc {
            out.copy_from_slice(&self.read_again(read, range)?);
        }
        Ok(())
    }

    /// Copies the slices under a part of a block to the start of `room` and checks them. Returns the part's place there.
    ///
    /// `room` must have space for the whole block, since the first read from a block checks all of it.
    #[inline]
    pub(crate) fn copy_part(
        &mut self,
        read: BatchRead<'_>,
        member: &ArrayMember,
        room: &mut [u8],
    ) -> Result<Range<usize>> {
        let Read::Part(range, part) = &read.batch.plan.reads[read.number] else {
            unreachable!("it is a part")
        };
        let (block, wanted) = (&range.entry, part.start as usize..part.end as usize);
        let slices = member.slices_of(block);
        let copied = match slices {
            Some(_) => {
                wanted.start / SLICE * SLICE..wanted.end.next_multiple_of(SLICE).min(block.length as usize)
            }
            None => 0..block.length as usize,
        };
        let out = &mut room[..copied.len()];
        let mut sums = SmallVec::<[u32; 32]>::new();
        match self.origin(read)? {
            Origin::Checked(bytes) | Origin::Unchecked(bytes, _) => {
                let pairs = bytes[copied.clone()].chunks(SLICE).zip(out.chunks_mut(SLICE));
                sums.extend(pairs.map(|(slice, out)| copy_and_sum(0, slice, out, Reuse::Soon)));
            }
            Origin::File(_) => {
                let (source, offset) =
                    (FileSource::of(read, range, copied.len())?, block.offset + copied.start as u64);
                self.timed(read, range, copied.len(), |reader| {
                    source.fill_slices(reader, offset, out, &mut sums)
                })?;
            }
        }
        let is_intact = match slices {
            Some(slices) => slices[copied.start / SLICE..].starts_with(&sums),
            None => member.check_block(block, out, &sums),
        };
        if is_intact {
            return Ok(wanted.start - copied.start..wanted.end - copied.start);
        }
        room[..wanted.len()].copy_from_slice(&member.read_again(block, part, &self.meter)?);
        Ok(0..wanted.len())
    }

    #[cold]
    fn read_again(&self, read: BatchRead<'_>, range: &ShardRange) -> Result<Vec<u8>> {
        direct::read_again(read.shard(range), &range.entry, read.key, &self.meter)
    }

    /// Fills `out` with a whole range that has not been fetched ahead, and returns its checksum.
    #[inline]
    fn read_file(
        &mut self,
        read: BatchRead<'_>,
        range: &ShardRange,
        out: &mut [u8],
        reuse: Reuse,
    ) -> Result<u32> {
        if let Route::Chunked(disk) = read.route() {
            let start = Instant::now();
            let checksum = super::chunks::read(read.shard(range), range.entry.range(), disk, out);
            self.storage_time += start.elapsed();
            return checksum;
        }
        let (source, offset) = (FileSource::of(read, range, out.len())?, range.entry.offset);
        self.timed(read, range, out.len(), |reader| match source {
            FileSource::Mapped(mapping) => Ok(mapping.copy_and_sum(reader.guard(), 0, offset, out, reuse)),
            FileSource::InPlace(sources) => sources.copy_and_sum(reader.guard(), offset, out, reuse),
            _ => source.fill_and_sum(reader, offset, out),
        })
    }

    #[inline]
    fn guard(&mut self) -> Guard {
        *self.guard.get_or_insert_with(Guard::install)
    }

    /// Counts a read of so many bytes, and the time that it takes.
    #[inline]
    fn timed<T>(
        &mut self,
        read: BatchRead<'_>,
        range: &ShardRange,
        bytes: usize,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (shard, file, bytes) = (read.shard(range), read.file(range), bytes as u64);
        let is_cached = matches!(file, Some(ShardFile::Cached(_)));
        let earlier_reads = if is_cached { self.cache.reads } else { self.file.reads };
        let is_large = bytes > SMALL_READ;
        let start = (is_large || earlier_reads.is_multiple_of(SMALL_READS_PER_TIMING)).then(Instant::now);
        let _span = start.and_then(|_| span!("read", shard = %shard.location(), bytes));
        let outcome = work(self)?;
        let latency = start.map(|start| start.elapsed());
        // A task's first read is always timed, and is not used to estimate the others.
        let stands_for = if is_large || earlier_reads == 0 { 1 } else { SMALL_READS_PER_TIMING as u32 };
        latency.inspect(|&latency| self.storage_time += latency * stands_for);
        // A store counts its own reads.
        if file.is_some() || shard.data.is_plain_file() {
            let tally = if is_cached { &mut self.cache } else { &mut self.file };
            tally.latest_latency = latency.or(tally.latest_latency);
            tally.reads += 1;
            tally.bytes += bytes;
        }
        Ok(outcome)
    }
}

/// Where a read that has not been fetched ahead is made.
enum FileSource<'a> {
    Mapped(&'a Mapping),
    InPlace(&'a LocalSources),
    Kept(&'a File, &'a Shard),
    Opened(File, &'a Shard),
    /// Only substitutes and single rows are read from a store while a thread waits.
    Store(&'a Shard),
}

impl<'a> FileSource<'a> {
    #[inline]
    fn of(read: BatchRead<'a>, range: &ShardRange, bytes: usize) -> Result<Self> {
        let shard = read.shard(range);
        Ok(match read.file(range) {
            Some(ShardFile::Cached(copy)) => Self::Mapped(&copy.mapping),
            Some(ShardFile::Mapped(mapping)) if (bytes as u64) < MIN_UNMAPPED => Self::Mapped(mapping),
            Some(ShardFile::InPlace(sources)) => Self::InPlace(sources),
            Some(ShardFile::Open(file)) => Self::Kept(file, shard),
            _ if shard.data.cache().is_some() => Self::Store(shard),
            _ => shard.data.object.open()?.map_or(Self::Store(shard), |file| Self::Opened(file, shard)),
        })
    }

    /// Fills `out`, and adds the checksum of each of its slices to `sums`.
    #[inline]
    fn fill_slices(
        &self,
        reader: &mut Reader,
        offset: u64,
        out: &mut [u8],
        sums: &mut impl Extend<u32>,
    ) -> Result<()> {
        let mapped = match self {
            Self::Mapped(mapping) => Some((*mapping, offset)),
            Self::InPlace(sources) => sources.in_one_piece(&(offset..offset + out.len() as u64)),
            _ => None,
        };
        let Some((mapping, offset)) = mapped else {
            return self.fill(reader, offset, out).map(|()| sums.extend(out.chunks(SLICE).map(crc32c)));
        };
        let (guard, end) = (reader.guard(), offset + out.len() as u64);
        sums.extend((offset..).step_by(SLICE).zip(out.chunks_mut(SLICE)).map(|(at, slice)| {
            // The start was prefetched with the row. The processor does not read on into the next page by itself.
            let ahead = end.min(at + 2 * PREFETCHED_BYTES);
            mapping.prefetch(ahead..end.min(ahead + SLICE as u64));
            mapping.copy_and_sum(guard, 0, at, slice, Reuse::Soon)
        }));
        Ok(())
    }

    /// Fills `out`, and returns its checksum.
    fn fill_and_sum(&self, reader: &mut Reader, offset: u64, out: &mut [u8]) -> Result<u32> {
        if out.len() <= READ_PIECE || matches!(self, Self::Store(_)) {
            return self.fill(reader, offset, out).map(|()| crc32c(out));
        }
        let mut crc = Crc::default();
        for (at, piece) in (offset..).step_by(READ_PIECE).zip(out.chunks_mut(READ_PIECE)) {
            self.fill(reader, at, piece)?;
            crc.update(piece);
        }
        Ok(crc.value())
    }

    /// Fills `out` from this place in the shard. The bytes are not checked.
    #[inline]
    fn fill(&self, reader: &mut Reader, offset: u64, out: &mut [u8]) -> Result<()> {
        let (file, shard) = match self {
            Self::Mapped(mapping) => {
                mapping.copy(reader.guard(), offset, out);
                return Ok(());
            }
            Self::InPlace(sources) => {
                return sources.copy_and_sum(reader.guard(), offset, out, Reuse::Soon).map(drop);
            }
            Self::Kept(file, shard) => (Some(*file), *shard),
            Self::Opened(file, shard) => (Some(file), *shard),
            Self::Store(shard) => (None, *shard),
        };
        match file.map(|file| file.read_exact_at(out, offset)) {
            Some(Ok(())) => Ok(()),
            Some(Err(cause)) if !local::is_stale(&cause) => {
                Err(local::read_error(shard.location().path().expect("it is a file"), cause))
            }
            _ => shard
                .data
                .read_blocking(offset..offset + out.len() as u64, &reader.meter)
                .map(|bytes| out.copy_from_slice(&bytes)),
        }
    }
}
