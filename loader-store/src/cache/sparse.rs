//! A sparse copy of one object: each stored byte is where the object has it, so a hit is read as a shard is.
//!
//! A table follows the data, with a tag for each sector: 0 if it is absent, and otherwise the [`Share`] that it was
//! stored for. Data is written before its tags. There are no checksums here, since readers check all that they
//! get against the index, and fetch it again if it is wrong.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::Share;
use super::lock::{self, Unlocking};
use crate::{Guard, Mapping};

/// A sector is one block of a tar, so no two samples or members share one.
const SECTOR: u64 = 512;
const TAG: u64 = size_of::<u16>() as u64;
pub const ABSENT: u16 = 0;
const DISK_BLOCK: u64 = 4096;
/// Tags are looked at this many at a time: through a mapping, and when a whole table is read.
const MAPPED_TAGS: usize = 64;
const SCANNED_TAGS: u64 = 1 << 19;

pub struct SparseCopy {
    file: Unlocking,
    size: u64,
}

pub fn sectors(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / SECTOR..bytes.end.div_ceil(SECTOR)
}

/// Returns the bytes of the sectors under `bytes`, in an object of this size.
pub fn whole_sectors(bytes: &Range<u64>, size: u64) -> Range<u64> {
    let sectors = sectors(bytes);
    sectors.start * SECTOR..(sectors.end * SECTOR).min(size).max(bytes.end)
}

/// Returns the most disk space that storing `length` consecutive bytes takes. The bytes and their tags may each begin and
/// end inside a block.
pub fn cost(length: u64) -> u64 {
    length + length.div_ceil(SECTOR) * TAG + 4 * DISK_BLOCK
}

/// Returns where a sector's tag is, in the copy of an object of this size.
fn tag_place(size: u64, sector: u64) -> u64 {
    size.next_multiple_of(DISK_BLOCK) + sector * TAG
}

fn file_size(size: u64) -> u64 {
    tag_place(size, size.div_ceil(SECTOR))
}

impl SparseCopy {
    pub fn new(file: File, size: u64) -> Self {
        Self { file: Unlocking(file), size }
    }

    pub fn file(&self) -> &File {
        &self.file.0
    }

    /// Gives a new file, or one that was cut, its length.
    pub fn prepare(&self) -> io::Result<()> {
        match self.file().metadata()?.len() == file_size(self.size) {
            true => Ok(()),
            false => self.file().set_len(file_size(self.size)),
        }
    }

    pub fn tags(&self, sectors: Range<u64>) -> Vec<u16> {
        let mut tags = vec![ABSENT; (sectors.end - sectors.start) as usize];
        let place = tag_place(self.size, sectors.start);
        if self.file().read_exact_at(bytemuck::cast_slice_mut(&mut tags), place).is_err() {
            tags.fill(ABSENT);
        }
        tags
    }

    pub fn set_tags(&self, first_sector: u64, tags: &[u16]) -> io::Result<()> {
        self.file().write_all_at(bytemuck::cast_slice(tags), tag_place(self.size, first_sector))
    }

    pub fn mark(&self, sectors: Range<u64>, tag: u16) -> io::Result<()> {
        self.set_tags(sectors.start, &vec![tag; (sectors.end - sectors.start) as usize])
    }

    /// Returns how much of `bytes` is in sectors that are absent.
    pub fn lacks(&self, bytes: &Range<u64>) -> u64 {
        let absent = self.tags(sectors(bytes)).into_iter().filter(|&tag| tag == ABSENT).count();
        (absent as u64 * SECTOR).min(bytes.end - bytes.start)
    }

    /// Claims these bytes for fetching, unless somebody else has claimed them.
    pub fn try_lock(&self, bytes: Range<u64>) -> io::Result<bool> {
        lock::try_exclusive(self.file(), bytes)
    }

    /// Gives back the space of the sectors that have these tags.
    pub fn drop_shares(&self, shares: &[Share]) -> io::Result<()> {
        let is_dropped = |tag: &u16| shares.contains(&Share(*tag));
        let all = sectors(&(0..self.size));
        for mut start in all.clone().step_by(SCANNED_TAGS as usize) {
            let tags = self.tags(start..all.end.min(start + SCANNED_TAGS));
            for run in tags.chunk_by(|one, next| is_dropped(one) == is_dropped(next)) {
                let end = start + run.len() as u64;
                if is_dropped(&run[0]) {
                    self.mark(start..end, ABSENT)?;
                    punch_hole(self.file(), start * SECTOR..end * SECTOR)?;
                }
                start = end;
            }
        }
        Ok(())
    }

    pub fn map(&self) -> Option<MappedCopy> {
        Some(MappedCopy { mapping: Mapping::new(self.file(), 0..file_size(self.size))?, size: self.size })
    }
}

#[cfg(target_os = "linux")]
fn punch_hole(file: &File, bytes: Range<u64>) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, flags, bytes.start, bytes.end - bytes.start)?)
}

#[cfg(not(target_os = "linux"))]
fn punch_hole(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub struct MappedCopy {
    pub mapping: Mapping,
    size: u64,
}

impl MappedCopy {
    /// Returns the share that these bytes were stored for, if all of them were stored for the same one.
    #[inline]
    pub fn share_of(&self, guard: Guard, bytes: &Range<u64>) -> Option<Share> {
        let sectors = sectors(bytes);
        let mut buffer = [ABSENT; MAPPED_TAGS];
        let mut first = None;
        for start in sectors.clone().step_by(MAPPED_TAGS) {
            let tags = &mut buffer[..MAPPED_TAGS.min((sectors.end - start) as usize)];
            self.mapping.copy(guard, tag_place(self.size, start), bytemuck::cast_slice_mut(tags));
            let first = *first.get_or_insert(tags[0]);
            if first == ABSENT || tags.iter().fold(0, |differences, tag| differences | (tag ^ first)) != 0 {
                return None;
            }
        }
        first.map(Share)
    }
}
