//! A file that is mapped, and read only by copying from it.
//!
//! Its bytes may change or vanish at any time, so there is never a reference to them: callers check the copy.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use loader_base::cpu;
use loader_base::process::env_switch;
use loader_format::checksum::{Reuse, copy_and_sum_raw};
use memmap2::{MmapOptions, MmapRaw};
use rustix::process::{Resource, getrlimit};

use super::{Guard, local};

pub struct Mapping {
    map: MmapRaw,
    /// Its device and inode.
    identity: (u64, u64),
}

/// Returns whether shards may be mapped. Under a limit on address space they are not, because large shards would leave none
/// for anything else.
pub fn is_allowed() -> bool {
    env_switch("SHARDLINE_MMAP").unwrap_or(true) && getrlimit(Resource::As).current.is_none()
}

impl Mapping {
    /// Maps a range of the file if it is on a local disk. A fault on a network mount could hang for good.
    pub fn new(file: &File, range: Range<u64>) -> Option<Self> {
        (is_allowed() && local::is_on_a_disk(file)).then_some(())?;
        let metadata = file.metadata().ok()?;
        let map = MmapOptions::new()
            .offset(range.start)
            .len((range.end - range.start) as usize)
            .map_raw_read_only(file)
            .ok()?;
        Some(Self { map, identity: (metadata.dev(), metadata.ino()) })
    }

    pub fn size(&self) -> u64 {
        self.map.len() as u64
    }

    /// Returns whether the mapped file still has this name.
    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| (found.dev(), found.ino()) == self.identity)
    }

    /// Runs `read` on the address of these bytes. What the file has lost reads as zeros, now and later.
    #[inline]
    #[allow(unsafe_code)]
    fn reading<T>(&self, guard: Guard, offset: u64, length: usize, read: impl FnOnce(*const u8) -> T) -> T {
        let is_inside = self.size().checked_sub(offset).is_some_and(|left| length as u64 <= left);
        assert!(is_inside, "a copy is inside its mapping");
        let source = self.map.as_ptr().wrapping_add(offset as usize);
        // SAFETY: the range is inside the mapping, and nothing refers to its bytes.
        unsafe { guard.reading(source, length, || read(source)) }
    }

    #[inline]
    #[allow(unsafe_code)]
    pub fn copy(&self, guard: Guard, offset: u64, out: &mut [u8]) {
        // SAFETY: the source is readable for that length, and a read-only mapping cannot overlap `out`.
        self.reading(guard, offset, out.len(), |it| unsafe {
            it.copy_to_nonoverlapping(out.as_mut_ptr(), out.len())
        });
    }

    /// Fills `out`, and returns the checksum `earlier` with those bytes added.
    #[inline]
    #[allow(unsafe_code)]
    pub fn copy_and_sum(&self, guard: Guard, earlier: u32, offset: u64, out: &mut [u8], reuse: Reuse) -> u32 {
        // SAFETY: the source is readable for that length, and a read-only mapping cannot overlap `out`.
        self.reading(guard, offset, out.len(), |source| unsafe {
            copy_and_sum_raw(earlier, source, out, reuse)
        })
    }

    /// Starts to bring these bytes into the CPU's cache.
    #[inline]
    pub fn prefetch(&self, bytes: Range<u64>) {
        let start = self.map.as_ptr().wrapping_add(bytes.start as usize);
        cpu::prefetch_at(start, (bytes.end - bytes.start) as usize);
    }
}
