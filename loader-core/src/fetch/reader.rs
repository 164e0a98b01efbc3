//! Gets the bytes of one read by its route, and checks them.

use std::borrow::Cow;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_base::span;
use loader_base::stats::{Meter, Traffic};
use loader_base::{Error, Result, cpu};
use loader_format::index::Entry;
use loader_format::{Crc, crc32c};
use loader_store::{Guard, local};

use super::bundles::BundleState;
use super::files::ShardFile;
use super::{FetchedBatch, Route};
use crate::dataset::Shard;
use crate::plan::{Read, ShardRange};

/// Bytes are checked in pieces, while each is still in the CPU's cache: of a copy, and of a system call.
const COPIED_PIECE: usize = 16 << 10;
const READ_PIECE: usize = 256 << 10;
/// Opening a shard for a read of this size costs less than mapping its pages would.
const MIN_UNMAPPED: u64 = 4 << 20;
/// Reading the clock would cost a sample of up to this size a few percent, so only one in so many is timed. The
/// count is prime, so that each of a row's members has its turn.
const SMALL_READ: u64 = 32 << 10;
const SMALL_READS_PER_TIMING: u64 = 31;
/// This much of a read is brought into the CPU's cache beforehand. The processor foresees the rest.
const PREFETCHED_BYTES: u64 = 4096;

pub struct Reader {
    meter: Arc<Meter>,
    /// This and the next two are for one task. Reporting each read would take a lock.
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
    /// Its sample's key, unless it has that in its own bytes.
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
    fn shard(self, range: &ShardRange) -> &'a Shard {
        &self.batch.plan.shards[range.shard as usize]
    }

    #[inline]
    fn file(self, range: &ShardRange) -> Option<&'a ShardFile> {
        self.batch.window.files.get(range.shard as usize)?.as_deref()
    }

    #[inline]
    fn bundled_bytes(self) -> Option<&'a [u8]> {
        let Route::Bundled { bundle, offset, length } = *self.route() else { return None };
        let BundleState::Checked(bytes) = self.batch.window.bundles.state(bundle) else { return None };
        Some(&bytes[offset as usize..][..length as usize])
    }

    /// Starts to bring its first bytes into the CPU's cache, if they are in memory.
    #[inline]
    pub fn prefetch(self) {
        let range = match &self.batch.plan.reads[self.number] {
            Read::Range(range) => range,
            Read::Shared(bytes) => {
                return cpu::prefetch(&bytes[..bytes.len().min(PREFETCHED_BYTES as usize)]);
            }
            Read::Ready(_) | Read::Failed(_) => return,
        };
        let Entry { offset, length, .. } = range.entry;
        let start = offset..offset + length.min(PREFETCHED_BYTES);
        match self.route() {
            Route::Direct => {
                if let Some(mapping) = self.file(range).and_then(ShardFile::mapping) {
                    mapping.prefetch(start);
                }
            }
            Route::Prefetched(piece) => cpu::prefetch(piece.peek(start).unwrap_or_default()),
            Route::Bundled { .. } => cpu::prefetch(self.bundled_bytes().unwrap_or_default()),
            Route::Failed(_) => {}
        }
    }
}

/// Where a read's bytes are.
enum Origin<'a> {
    Checked(&'a [u8]),
    Unchecked(&'a [u8], &'a ShardRange),
    File(&'a ShardRange),
}

/// Has `fill` write each piece of `out`, given its offset there, and gives the checksum of all.
#[inline]
fn fill_and_sum(
    out: &mut [u8],
    piece: usize,
    mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<u32> {
    if out.len() <= piece {
        return fill(0, out).map(|()| crc32c(out));
    }
    let mut crc = Crc::default();
    for (number, bytes) in out.chunks_mut(piece).enumerate() {
        fill(number * piece, bytes)?;
        crc.update(bytes);
    }
    Ok(crc.value())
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
            (Read::Shared(bytes), _) => Ok(Origin::Checked(bytes)),
            (Read::Failed(error), _) | (_, Route::Failed(error)) => Err(Error::clone(error)),
            (Read::Range(range), Route::Direct) => Ok(Origin::File(range)),
            (Read::Range(range), Route::Prefetched(piece)) => {
                Ok(Origin::Unchecked(piece.wait(range.entry.range(), &mut self.storage_time)?, range))
            }
            (Read::Range(range), &Route::Bundled { bundle, .. }) => {
                if matches!(read.batch.window.bundles.state(bundle), BundleState::Unread) {
                    self.read_bundle(read.batch, bundle);
                }
                Ok(read.bundled_bytes().map_or(Origin::File(range), Origin::Checked))
            }
        }
    }

    /// The buffer that [`checked`](Self::checked) needs for a read.
    #[inline]
    pub fn room_for(&mut self, read: BatchRead<'_>) -> Result<u64> {
        Ok(if matches!(self.origin(read)?, Origin::File(_)) { read.length() } else { 0 })
    }

    /// A read's bytes. Unless they are in memory already, it takes the start of `room`.
    #[inline]
    pub fn checked<'a>(&mut self, read: BatchRead<'a>, room: &mut &'a mut [u8]) -> Result<Cow<'a, [u8]>> {
        match self.origin(read)? {
            Origin::Checked(bytes) => Ok(bytes.into()),
            Origin::Unchecked(bytes, range) if crc32c(bytes) == range.entry.crc => Ok(bytes.into()),
            Origin::Unchecked(_, range) => self.read_again(read, range).map(Into::into),
            Origin::File(range) => {
                let out =
                    room.split_off_mut(..range.entry.length as usize).expect("there is room for each read");
                self.copy(read, out)?;
                Ok(Cow::Borrowed(out))
            }
        }
    }

    /// Moves a read's bytes to `out`, which has their length, and checks them there.
    #[inline]
    pub fn copy(&mut self, read: BatchRead<'_>, out: &mut [u8]) -> Result<()> {
        let (crc, range) = match self.origin(read)? {
            Origin::Checked(bytes) => {
                out.copy_from_slice(bytes);
                return Ok(());
            }
            Origin::Unchecked(bytes, range) => {
                let copy = |at: usize, piece: &mut [u8]| {
                    piece.copy_from_slice(&bytes[at..][..piece.len()]);
                    Ok(())
                };
                (fill_and_sum(out, COPIED_PIECE, copy)?, range)
            }
            Origin::File(range) => (self.timed_read(read, range, out)?, range),
        };
        if crc != range.entry.crc {
            out.copy_from_slice(&self.read_again(read, range)?);
        }
        Ok(())
    }

    #[cold]
    fn read_again(&self, read: BatchRead<'_>, range: &ShardRange) -> Result<Vec<u8>> {
        read.shard(range).sample_again(&range.entry, read.key, &self.meter)
    }

    fn read_bundle(&mut self, batch: &FetchedBatch, bundle: u32) {
        let _span = span!("read", bundle);
        let start = Instant::now();
        let (calls, bytes) = batch.window.bundles.read(bundle, &batch.window.files);
        let time = start.elapsed();
        self.storage_time += time;
        self.file.reads += calls;
        self.file.bytes += bytes;
        self.file.latest_latency = time.checked_div(calls as u32).or(self.file.latest_latency);
    }

    /// Fills `out` from a file of this machine, and gives its checksum.
    #[inline]
    fn timed_read(&mut self, read: BatchRead<'_>, range: &ShardRange, out: &mut [u8]) -> Result<u32> {
        let (shard, file) = (read.shard(range), read.file(range));
        let tally = if matches!(file, Some(ShardFile::Cached(_))) { &mut self.cache } else { &mut self.file };
        let is_large = range.entry.length > SMALL_READ;
        let start = (is_large || tally.reads.is_multiple_of(SMALL_READS_PER_TIMING)).then(Instant::now);
        let _span = start.and_then(|_| span!("read", shard = %shard.location(), bytes = range.entry.length));
        let crc = read_file(shard, file, range.entry.offset, out, &mut self.guard)?;

        if let Some(latency) = start.map(|start| start.elapsed()) {
            // A task's first read is always timed, and stands only for itself.
            self.storage_time +=
                latency * if is_large || tally.reads == 0 { 1 } else { SMALL_READS_PER_TIMING as u32 };
            tally.latest_latency = Some(latency);
        }
        tally.reads += 1;
        tally.bytes += range.entry.length;
        Ok(crc)
    }
}

#[inline]
fn read_file(
    shard: &Shard,
    file: Option<&ShardFile>,
    offset: u64,
    out: &mut [u8],
    guard: &mut Option<Guard>,
) -> Result<u32> {
    let is_worth_mapping =
        |file: &&ShardFile| matches!(file, ShardFile::Cached(_)) || (out.len() as u64) < MIN_UNMAPPED;
    if let Some(mapping) = file.filter(is_worth_mapping).and_then(ShardFile::mapping) {
        let guard = *guard.get_or_insert_with(Guard::install);
        return fill_and_sum(out, COPIED_PIECE, |at, piece| {
            mapping.copy(guard, offset + at as u64, piece);
            Ok(())
        });
    }
    let kept = file.and_then(ShardFile::descriptor);
    let opened = if kept.is_none() { shard.data.object.open()? } else { None };
    let (Some(file), Some(path)) = (kept.or(opened.as_ref()), shard.location().path()) else {
        unreachable!("only local files are read directly")
    };
    fill_and_sum(out, READ_PIECE, |at, piece| {
        let start = offset + at as u64;
        match file.read_exact_at(piece, start) {
            Err(cause) if local::is_stale(&cause) => {
                let range = start..start + piece.len() as u64;
                piece.copy_from_slice(&shard.data.read_blocking(range, &Arc::default())?);
                Ok(())
            }
            other => other.map_err(|cause| local::read_error(path, cause)),
        }
    })
}
