//! Memory for bytes that are read before they are needed.
//!
//! A run holds most of its budget in buffers of about 100 KB. From the allocator those cost a page fault
//! for each 4 KiB, again and again as its heaps grow and shrink, which is more than reading them does.
//! A pool maps huge pages once, and reuses them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{MmapOptions, MmapRaw};
use offset_allocator::{Allocation, Allocator};

use crate::sync::Mutex;
use crate::{Result, ring};

/// What direct reads need of their memory, offsets and lengths, on any usual disk. It depends on the disk's sectors, and
/// not on the size of a page.
pub const ALIGNMENT: u64 = 4096;
const UNIT: usize = ALIGNMENT as usize;
/// Smaller buffers come from the allocator, so that small samples share no lock.
const SMALLEST: usize = 32 << 10;

/// A pool of buffers. If it is full, or is the default pool with no memory of its own, it asks the allocator.
#[derive(Clone, Default)]
pub struct Pool(Option<Arc<Arena>>);

struct Arena {
    map: MmapRaw,
    free: Mutex<Allocator>,
}

impl Pool {
    /// Pages take memory only once they have been used.
    pub fn new(bytes: u64) -> Self {
        let units = (bytes / UNIT as u64).min(1 << 30) as u32;
        let Ok(map) = MmapOptions::new().len(units as usize * UNIT).no_reserve_swap().map_anon() else {
            return Self(None);
        };
        #[cfg(target_os = "linux")]
        {
            let _ = map.advise(memmap2::Advice::HugePage);
            // A child never uses its parent's run, and sharing pages would make each write copy one.
            #[allow(unsafe_code)]
            // SAFETY: the range is this mapping, and its bytes change only in a child, to zeros.
            unsafe {
                libc::madvise(map.as_ptr().cast_mut().cast(), map.len(), libc::MADV_WIPEONFORK);
            }
        }
        let free = Allocator::with_max_allocs(units, (units / (SMALLEST / UNIT) as u32).clamp(16, 1 << 20));
        Self(Some(Arc::new(Arena { map: map.into(), free: Mutex::new(free) })))
    }

    fn lease(&self, capacity: u64, length: usize) -> Option<Buffer> {
        let arena =
            self.0.as_ref().filter(|arena| (SMALLEST as u64..=arena.map.len() as u64).contains(&capacity))?;
        let units = (capacity as usize).div_ceil(UNIT);
        let place = arena.free.lock().allocate(units as u32)?;
        assert!((place.offset as usize + units) * UNIT <= arena.map.len(), "a lease is inside its pool");
        Some(Buffer(Inner::Leased(Lease { arena: arena.clone(), place, length, capacity: units * UNIT })))
    }

    /// Returns an empty buffer with room for `bytes`.
    pub fn reserved(&self, bytes: u64) -> Result<Buffer> {
        self.lease(bytes, 0).map_or_else(|| ring::reserved(bytes).map(Buffer::from), Ok)
    }

    /// Returns a buffer of `bytes`, which hold whatever their last user left.
    pub fn take(&self, bytes: u64) -> Result<Buffer> {
        self.lease(bytes, bytes as usize).map_or_else(|| ring::zeroed(bytes).map(Buffer::from), Ok)
    }

    /// Returns a buffer, and the place in it from which it has `bytes` at a multiple of [`ALIGNMENT`].
    pub fn aligned(&self, bytes: u64) -> Result<(Buffer, usize)> {
        let own = || ring::zeroed(bytes + ALIGNMENT).map(Buffer::from);
        let buffer = self.lease(bytes, bytes as usize).map_or_else(own, Ok)?;
        let start = buffer.as_ptr().align_offset(UNIT);
        Ok((buffer, start))
    }
}

struct Lease {
    arena: Arc<Arena>,
    place: Allocation,
    length: usize,
    capacity: usize,
}

impl Lease {
    fn start(&self) -> *mut u8 {
        self.arena.map.as_mut_ptr().wrapping_add(self.place.offset as usize * UNIT)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.arena.free.lock().free(self.place);
    }
}

/// A buffer of bytes, which belongs either to a pool or to the allocator.
pub struct Buffer(Inner);

enum Inner {
    Own(Vec<u8>),
    Leased(Lease),
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Inner::Own(bytes))
    }
}

impl From<Buffer> for Vec<u8> {
    fn from(buffer: Buffer) -> Self {
        match buffer.0 {
            Inner::Own(bytes) => bytes,
            Inner::Leased(_) => buffer.to_vec(),
        }
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        match buffer.0 {
            Inner::Own(bytes) => bytes.into(),
            Inner::Leased(_) => Self::from_owner(buffer),
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl Buffer {
    pub fn room(&self) -> usize {
        match &self.0 {
            Inner::Own(bytes) => bytes.capacity() - bytes.len(),
            Inner::Leased(lease) => lease.capacity - lease.length,
        }
    }

    pub fn extend_from_slice(&mut self, more: &[u8]) {
        let (length, room) = (self.len(), self.room());
        match &mut self.0 {
            Inner::Own(bytes) => bytes.extend_from_slice(more),
            Inner::Leased(lease) if more.len() <= room => {
                lease.length += more.len();
                self[length..].copy_from_slice(more);
            }
            Inner::Leased(_) => *self = [&self[..], more].concat().into(),
        }
    }

    pub fn truncate(&mut self, length: usize) {
        match &mut self.0 {
            Inner::Own(bytes) => bytes.truncate(length),
            Inner::Leased(lease) => lease.length = lease.length.min(length),
        }
    }
}

#[allow(unsafe_code)]
impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Inner::Own(bytes) => bytes,
            // SAFETY: the lease keeps the map alive, whose bytes are all initialised, and no other lease
            // has this range of it.
            Inner::Leased(lease) => unsafe { std::slice::from_raw_parts(lease.start(), lease.length) },
        }
    }
}

#[allow(unsafe_code)]
impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Inner::Own(bytes) => bytes,
            // SAFETY: as in `deref`, and the borrow is exclusive.
            Inner::Leased(lease) => unsafe { std::slice::from_raw_parts_mut(lease.start(), lease.length) },
        }
    }
}
