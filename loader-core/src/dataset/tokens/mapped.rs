//! Copies elements straight from local shards that are mapped, so that no tokens need be kept in memory.
//!
//! A block is checked when it is first needed, and a checksum is then noted for each of its slices. A later copy
//! takes only the slices that it needs, and checks those. Whatever fails here is left to `chunks`, which reads
//! it again and names the fault.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use foldhash::HashMap;
use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use loader_format::crc32c;
use loader_format::index::{CHECKED_BLOCK, Entry};
use loader_store::{Guard, Mapping};

use crate::dataset::Shard;

const SLICE: u64 = 1024;
/// Mapped pages count towards the resident size, and need page tables. So shards are mapped anew after this many
/// groups, and an old mapping ends with the last group that has it.
const GROUPS_PER_MAPPING: u64 = 2048;

/// The mappings that groups hold, by their shards' ids.
#[derive(Default)]
pub struct Mappings(Mutex<Generation>);

#[derive(Default)]
struct Generation {
    by_shard: HashMap<u64, Weak<Mapping>>,
    groups: u64,
}

/// What is noted of a member that has a checksum for each block.
pub struct Slices {
    entry: Entry,
    is_block_checked: Box<[AtomicBool]>,
    checksums: Box<[AtomicU32]>,
}

/// One thread's way to copy from mappings, for one piece of work.
pub struct Copier<'a> {
    guard: Guard,
    meter: &'a Meter,
    buffer: Vec<u8>,
}

impl Mappings {
    pub fn begin_group(&self) {
        let mut generation = self.0.lock();
        generation.groups += 1;
        if generation.groups > GROUPS_PER_MAPPING {
            *generation = Generation::default();
        }
    }

    pub fn get(&self, shard: &Shard) -> Option<Arc<Mapping>> {
        shard.data.is_plain_file().then_some(())?;
        if let Some(mapping) = self.0.lock().by_shard.get(&shard.id).and_then(Weak::upgrade) {
            return Some(mapping);
        }
        let mapping = Arc::new(Mapping::new(&shard.data.object.open().ok()??, shard.summary.size)?);
        self.0.lock().by_shard.insert(shard.id, Arc::downgrade(&mapping));
        Some(mapping)
    }
}

impl Slices {
    pub fn new(entry: Entry) -> Self {
        Self {
            entry,
            is_block_checked: (0..entry.length.div_ceil(CHECKED_BLOCK)).map(|_| false.into()).collect(),
            checksums: (0..entry.length.div_ceil(SLICE)).map(|_| 0.into()).collect(),
        }
    }

    pub fn memory(&self) -> usize {
        size_of_val(&*self.checksums)
    }

    /// These bytes of the member, widened to whole units.
    fn widened(&self, bytes: &Range<u64>, unit: u64) -> Range<u64> {
        bytes.start / unit * unit..bytes.end.next_multiple_of(unit).min(self.entry.length)
    }

    /// Starts to bring what a copy of these bytes of the member needs into the CPU's cache.
    pub fn prefetch(&self, mapping: &Mapping, bytes: &Range<u64>) {
        let Range { start, end } = self.widened(bytes, SLICE);
        mapping.prefetch(self.entry.offset + start..self.entry.offset + end);
        loader_base::cpu::prefetch(&self.checksums[(start / SLICE) as usize..][..1]);
    }
}

impl<'a> Copier<'a> {
    pub fn new(meter: &'a Meter) -> Self {
        Self { guard: Guard::install(), meter, buffer: Vec::new() }
    }

    fn unchecked(&mut self, mapping: &Mapping, start: u64, length: u64) -> Option<&[u8]> {
        (start.checked_add(length)? <= mapping.size()).then_some(())?;
        let out = loader_base::ring::scratch(&mut self.buffer, length as usize).ok()?;
        mapping.copy(self.guard, start, out);
        Some(out)
    }

    /// A small member, or a block of a large one.
    pub fn whole(&mut self, mapping: &Mapping, entry: Entry) -> Option<&[u8]> {
        let (meter, start) = (self.meter, Instant::now());
        let bytes = self.unchecked(mapping, entry.offset, entry.length)?;
        meter.file.request(entry.length, start.elapsed());
        (crc32c(bytes) == entry.crc).then_some(bytes)
    }

    /// These bytes of a large member. `block` says where each of its blocks is.
    pub fn part(
        &mut self,
        mapping: &Mapping,
        slices: &Slices,
        bytes: Range<u64>,
        block: impl Fn(u64) -> Entry,
    ) -> Option<&[u8]> {
        let checksums_from = |offset: u64| &slices.checksums[(offset / SLICE) as usize..];
        for number in bytes.start / CHECKED_BLOCK..bytes.end.div_ceil(CHECKED_BLOCK) {
            let is_checked = &slices.is_block_checked[number as usize];
            if !is_checked.load(Ordering::Acquire) {
                let parts = self.whole(mapping, block(number))?.chunks(SLICE as usize);
                for (checksum, slice) in checksums_from(number * CHECKED_BLOCK).iter().zip(parts) {
                    checksum.store(crc32c(slice), Ordering::Relaxed);
                }
                is_checked.store(true, Ordering::Release);
            }
        }

        let Range { start, end } = slices.widened(&bytes, SLICE);
        let copy = self.unchecked(mapping, slices.entry.offset + start, end - start)?;
        let mut pairs = checksums_from(start).iter().zip(copy.chunks(SLICE as usize));
        let is_intact = pairs.all(|(checksum, slice)| checksum.load(Ordering::Relaxed) == crc32c(slice));
        is_intact.then(|| &copy[(bytes.start - start) as usize..(bytes.end - start) as usize])
    }
}
