//! Hands a decoding thread the checked bytes of one row after another.

use std::borrow::Cow;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bundles::BundleState;
use super::{FetchedBatch, Route};
use crate::dataset::Shard;
use crate::format::crc32c;
use crate::format::index::Entry;
use crate::format::sample::SampleBytes;
use crate::plan::{Read, ShardRange};
use crate::ring::{self, Ring};
use crate::stats::Meter;
use crate::store::local;
use crate::trace::span;
use crate::{Error, Result, cpu, text};

/// A read of this size goes into a slot of the ring, which takes it back at once. Buffers of the threads'
/// own would each stay that large.
pub const LARGE_ROW: u64 = 8 << 20;
/// Reading the clock would cost a sample of up to this size a few percent, so only one in so many is timed.
const SMALL_READ: u64 = 32 << 10;
const SMALL_READS_PER_TIMING: u32 = 16;
/// The bytes of the read that is this far ahead are brought into the CPU's cache.
const PREFETCH_DISTANCE: usize = 2;

/// One thread's buffers and counts.
pub struct RowReader {
    ring: Arc<Ring>,
    meter: Arc<Meter>,
    buffer: Vec<u8>,
    tally: Tally,
}

/// Reads that have not been reported yet, since that takes a lock.
#[derive(Default)]
struct Tally {
    reads: u64,
    bytes: u64,
    /// The time spent on storage, or waiting for it.
    storage_time: Duration,
    latest_latency: Option<Duration>,
}

impl RowReader {
    pub fn new(ring: Arc<Ring>, meter: Arc<Meter>) -> Self {
        Self { ring, meter, buffer: Vec::new(), tally: Tally::default() }
    }

    /// Reports the reads since the last call, and gives the time that went to storage.
    pub fn report(&mut self) -> Duration {
        let tally = std::mem::take(&mut self.tally);
        if let Some(latency) = tally.latest_latency {
            self.meter.file.add(tally.reads, tally.bytes);
            self.meter.file.timed(latency);
        }
        tally.storage_time
    }

    /// Hands `take` a row's bytes, once they have come and their checksums are right.
    pub fn with_row<T>(
        &mut self,
        batch: &FetchedBatch,
        row: usize,
        take: impl FnOnce(SampleBytes<'_>) -> T,
    ) -> Result<T> {
        let reads = batch.plan.reads_of(row..row + 1);
        let names = batch.plan.rows[row].names.as_deref();
        let is_one_tar = reads.len() == 1 && names.is_none();
        if is_one_tar && let Some(checked) = self.tally.bundled(batch, reads.start) {
            return Ok(take(SampleBytes::Tar(checked)));
        }

        let room: u64 = reads.clone().map(|read| self.tally.room_for(batch, read)).sum();
        let mut large;
        let mut room = if room >= LARGE_ROW {
            large = self.ring.take(room as usize)?;
            large.bytes_mut()
        } else {
            ring::scratch(&mut self.buffer, room as usize)?
        };
        let mut checked = |read| self.tally.checked(batch, read, &mut room, &self.meter);
        if is_one_tar {
            return Ok(take(SampleBytes::Tar(&checked(reads.start)?)));
        }
        let parts = reads.map(checked).collect::<Result<Vec<_>>>().map_err(|error| match names {
            Some(names) => error.at(format_args!("sample {:?}", text::name(&names.key))),
            None => error,
        })?;
        let parts: Vec<&[u8]> = parts.iter().map(AsRef::as_ref).collect();
        Ok(take(names.map_or(SampleBytes::Layered(&parts), |names| SampleBytes::Members(names, &parts))))
    }
}

#[inline]
fn bundled_bytes(batch: &FetchedBatch, read: usize) -> Option<&[u8]> {
    let Route::Bundled { bundle, offset, length } = *batch.routes.get(read)? else { return None };
    let BundleState::Checked(bytes) = batch.window.bundles.state(bundle) else { return None };
    Some(&bytes[offset as usize..][..length as usize])
}

impl Tally {
    /// The read's checked bytes, if it is in a bundle and that could be read.
    #[inline]
    fn bundled<'a>(&mut self, batch: &'a FetchedBatch, read: usize) -> Option<&'a [u8]> {
        let Route::Bundled { bundle, .. } = batch.routes[read] else { return None };
        if matches!(batch.window.bundles.state(bundle), BundleState::Unread) {
            self.read_bundle(batch, bundle);
        }
        if let Some(later) = bundled_bytes(batch, read + PREFETCH_DISTANCE) {
            cpu::prefetch(later);
        }
        bundled_bytes(batch, read)
    }

    /// The buffer that this thread needs for a read.
    fn room_for(&mut self, batch: &FetchedBatch, read: usize) -> u64 {
        match (&batch.plan.reads[read], &batch.routes[read]) {
            (Read::Range(range), Route::Direct) => range.entry.length,
            (Read::Range(range), Route::Bundled { .. }) if self.bundled(batch, read).is_none() => {
                range.entry.length
            }
            _ => 0,
        }
    }

    /// A read's bytes. If it must be read here, it takes the start of `room`.
    fn checked<'a>(
        &mut self,
        batch: &'a FetchedBatch,
        read: usize,
        room: &mut &'a mut [u8],
        meter: &Arc<Meter>,
    ) -> Result<Cow<'a, [u8]>> {
        if let Some(checked) = bundled_bytes(batch, read) {
            return Ok(checked.into());
        }
        let ShardRange { shard, entry, .. } = match (&batch.plan.reads[read], &batch.routes[read]) {
            (Read::Ready(bytes), _) => return Ok(bytes[..].into()),
            (Read::Failed(error), _) | (_, Route::Failed(error)) => return Err(Error::clone(error)),
            (Read::Range(range), _) => *range,
        };
        let file = batch.window.files.get(shard as usize).and_then(Option::as_deref);
        let shard = &batch.plan.shards[shard as usize];
        let bytes = match &batch.routes[read] {
            Route::Prefetched(piece) => piece.wait(entry.range(), &mut self.storage_time)?,
            _ => {
                let out = room.split_off_mut(..entry.length as usize).expect("there is room for each read");
                self.read(shard, file, &entry, out)?
            }
        };
        if crc32c(bytes) == entry.crc {
            Ok(bytes.into())
        } else {
            shard.sample_again(&entry, meter).map(Into::into)
        }
    }

    fn read_bundle(&mut self, batch: &FetchedBatch, bundle: u32) {
        let _span = span!("read", bundle);
        let start = Instant::now();
        let (calls, bytes) = batch.window.bundles.read(bundle, &batch.window.files);
        let time = start.elapsed();
        self.reads += calls;
        self.bytes += bytes;
        self.storage_time += time;
        self.latest_latency = time.checked_div(calls as u32).or(self.latest_latency);
    }

    /// Fills `out` from a local shard, which is opened for this read unless `file` is given.
    fn read<'a>(
        &mut self,
        shard: &Shard,
        file: Option<&File>,
        entry: &Entry,
        out: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let weight = if entry.length > SMALL_READ { 1 } else { SMALL_READS_PER_TIMING };
        let start = self.reads.is_multiple_of(weight.into()).then(Instant::now);
        let _span = start.and_then(|_| span!("read", shard = %shard.location(), bytes = entry.length));
        let opened = if file.is_none() { shard.data.object.open()? } else { None };
        let (Some(file), Some(path)) = (file.or(opened.as_ref()), shard.location().path()) else {
            unreachable!("only local files are read directly")
        };
        local::read_at(file, path, out, entry.offset)?;

        if let Some(latency) = start.map(|start| start.elapsed()) {
            // A task's first read is always timed, and stands only for itself.
            self.storage_time += latency * if self.reads == 0 { 1 } else { weight };
            self.latest_latency = Some(latency);
        }
        self.reads += 1;
        self.bytes += entry.length;
        Ok(out)
    }
}
