//! Slots: the memory that decoders write and callers see.
//!
//! A slot goes back to its ring only when it is dropped, which Python does when nothing refers to
//! it. A caller that keeps batches therefore makes the ring map new memory; it never waits, and never
//! sees its data change.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use memmap2::MmapMut;

use crate::memory::page_size;
use crate::sync::Mutex;
use crate::{Error, Result, error, text};

const HUGE_PAGE: usize = 2 << 20;
/// A slot of fewer pages than this takes ordinary memory, because rounding it up to whole pages would waste too much.
const MIN_SLOT_PAGES: usize = 4;
/// Locking a mapping faults all of it in at once, on one thread, and a larger one may be only partly used.
const MAX_LOCKED: usize = 64 << 20;
const MAX_SPARE_SLOTS: usize = 256;
/// torch's pinned allocator rounds up to a power of two, and to this at least.
const MIN_PINNED_SIZE: usize = 512;

/// Returns the size of a buffer that serves a slot of `length` bytes, and others of about that length.
pub fn pinned_size(length: usize) -> usize {
    length.max(MIN_PINNED_SIZE).next_power_of_two()
}

fn no_memory(bytes: u64) -> Error {
    error!(Storage, "cannot allocate {}; use a smaller batch_size or memory", text::size(bytes))
}

/// Returns an empty vector with room for `bytes`. Running out of memory is an error, not an abort.
pub fn reserved(bytes: u64) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(bytes as usize).map_err(|_| no_memory(bytes))?;
    Ok(buffer)
}

pub fn zeroed(bytes: u64) -> Result<Vec<u8>> {
    let mut buffer = reserved(bytes)?;
    buffer.resize(bytes as usize, 0);
    Ok(buffer)
}

/// Returns the first `length` bytes of a buffer that is reused, whatever they hold.
pub fn scratch(buffer: &mut Vec<u8>, length: usize) -> Result<&mut [u8]> {
    // One huge sample must not keep its memory for the rest of the run.
    if buffer.len() < length || buffer.len() > (4 * length).max(64 << 20) {
        *buffer = Vec::new();
        *buffer = zeroed(length as u64 + length.min(1 << 20) as u64 / 4)?;
    }
    Ok(&mut buffer[..length])
}

/// Memory from another allocator, such as torch's pinned one. It serves as one slot, and is then given back.
pub struct PinnedBuffer {
    start: NonNull<u8>,
    length: usize,
    owner: Box<dyn Any + Send + Sync>,
}

#[allow(unsafe_code)]
impl PinnedBuffer {
    /// # Safety
    /// `length` initialised bytes at `start` must stay valid while `owner` lives, and nothing else
    /// may use them until the slot is handed back to the caller.
    pub unsafe fn new(start: NonNull<u8>, length: usize, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self { start, length, owner }
    }
}

// SAFETY: a buffer is the only way to its bytes, as `PinnedBuffer::new` demands, and its owner is Send.
#[allow(unsafe_code)]
unsafe impl Send for PinnedBuffer {}
// SAFETY: a shared buffer gives no access to its bytes.
#[allow(unsafe_code)]
unsafe impl Sync for PinnedBuffer {}

pub struct Ring {
    pid: u32,
    /// The most bytes of unused slots that are kept for reuse.
    spare_limit: u64,
    spare: Mutex<Vec<MmapMut>>,
    pinned: Mutex<Vec<PinnedBuffer>>,
    mapped: AtomicU64,
}

impl Ring {
    pub fn new(spare_limit: u64) -> Arc<Self> {
        Arc::new(Self {
            pid: std::process::id(),
            spare_limit,
            spare: Mutex::default(),
            pinned: Mutex::default(),
            mapped: AtomicU64::new(0),
        })
    }

    /// Returns the bytes of slots in use, kept by the caller, or spare.
    pub fn mapped(&self) -> u64 {
        self.mapped.load(Ordering::Relaxed)
    }

    /// Offers memory for one slot. Past `most` unused buffers, it gives the oldest back, since their sizes are
    /// no longer asked for.
    pub fn add_pinned(&self, buffer: PinnedBuffer, most: usize) -> Vec<PinnedBuffer> {
        let mut buffers = self.pinned.lock();
        buffers.push(buffer);
        let surplus = buffers.len().saturating_sub(most);
        buffers.drain(..surplus).collect()
    }

    /// Gives up the buffers that have not been used.
    pub fn release_pinned(&self) -> Vec<PinnedBuffer> {
        std::mem::take(&mut self.pinned.lock())
    }

    pub fn has_pinned(&self) -> bool {
        !self.pinned.lock().is_empty()
    }

    /// Returns a slot for an array. It is the smallest pinned buffer that fits closely, or else as from
    /// [`allocate`](Self::allocate).
    pub fn allocate_pinnable(self: &Arc<Self>, length: usize) -> Result<Slot> {
        let mut slot = match self.take_pinned(length) {
            Some(buffer) => Slot::new(buffer.start, length, buffer.length, Memory::Pinned(buffer)),
            None => self.allocate(length)?,
        };
        slot.pinned_size = (length > 0).then(|| pinned_size(length));
        Ok(slot)
    }

    fn take_pinned(&self, length: usize) -> Option<PinnedBuffer> {
        let mut buffers = self.pinned.lock();
        let fits =
            |&at: &usize| length > 0 && (length..=2 * pinned_size(length)).contains(&buffers[at].length);
        let smallest = (0..buffers.len()).filter(fits).min_by_key(|&at| buffers[at].length)?;
        Some(buffers.remove(smallest))
    }

    /// Returns a slot of the ring or, if it is small, of ordinary memory.
    pub fn allocate(self: &Arc<Self>, length: usize) -> Result<Slot> {
        if length < MIN_SLOT_PAGES * page_size() { Ok(Slot::ordinary(length)) } else { self.take(length) }
    }

    /// Takes a slot of `length` bytes, which hold whatever its last user left.
    pub fn take(self: &Arc<Self>, length: usize) -> Result<Slot> {
        let needed = length.max(1).next_multiple_of(page_size());
        let mut spare = self.spare.lock();
        // The slot that was freed last is the likeliest to be in the CPU's cache.
        let found = spare.iter().rposition(|map| (needed..=2 * needed).contains(&map.len()));
        let reused = found.map(|at| spare.remove(at));
        // Where batches differ in size, spare slots that fit none would add up. They make room for the new slot.
        let kept = self.mapped().max(self.spare_limit).saturating_sub(needed as u64);
        let mut unmapped = Vec::new();
        while reused.is_none() && !spare.is_empty() && self.mapped() > kept {
            self.mapped.fetch_sub(spare[0].len() as u64, Ordering::Relaxed);
            unmapped.push(spare.remove(0));
        }
        drop((spare, unmapped));
        let mut map = reused.map_or_else(|| self.map(needed), Ok)?;
        let (start, capacity) = (NonNull::from(&mut map[..]).cast(), map.len());
        Ok(Slot::new(start, length, capacity, Memory::Own(Some(map), Arc::downgrade(self))))
    }

    fn map(&self, length: usize) -> Result<MmapMut> {
        let length = if length >= HUGE_PAGE { length.next_multiple_of(HUGE_PAGE) } else { length };
        let map = MmapMut::map_anon(length).map_err(|_| no_memory(length as u64))?;
        // Huge pages and locking are only for speed, so their failure is ignored. The limit on locked memory is often 8
        // MiB.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        if length <= MAX_LOCKED {
            let _ = map.lock();
        }
        self.mapped.fetch_add(length as u64, Ordering::Relaxed);
        Ok(map)
    }

    fn give_back(&self, map: MmapMut) {
        // After a fork the lock may be held by a thread that is gone.
        if self.pid != std::process::id() {
            return;
        }
        let mut spare = self.spare.lock();
        spare.push(map);
        let mut bytes: u64 = spare.iter().map(|map| map.len() as u64).sum();
        while bytes > self.spare_limit || spare.len() > MAX_SPARE_SLOTS {
            let oldest = spare.remove(0).len() as u64;
            self.mapped.fetch_sub(oldest, Ordering::Relaxed);
            bytes -= oldest;
        }
    }
}

enum Memory {
    Own(Option<MmapMut>, Weak<Ring>),
    Pinned(PinnedBuffer),
    /// The slot is a part of another, which nobody uses until all its parts are joined.
    Part(Arc<Slot>),
    /// The memory consists of words, so that it is aligned for any element.
    Ordinary(#[expect(dead_code, reason = "it is reached through the slot's pointer")] Vec<u64>),
}

pub struct Slot {
    start: NonNull<u8>,
    length: usize,
    capacity: usize,
    memory: Memory,
    pinned_size: Option<usize>,
}

// SAFETY: a slot owns its bytes as a vector does, and they do not move when it does.
#[allow(unsafe_code)]
unsafe impl Send for Slot {}
// SAFETY: writing needs `&mut Slot`. The parts of a slot are disjoint, and the whole is out of reach while they exist.
#[allow(unsafe_code)]
unsafe impl Sync for Slot {}

#[allow(unsafe_code)]
impl Slot {
    fn new(start: NonNull<u8>, length: usize, capacity: usize, memory: Memory) -> Self {
        Self { start, length, capacity, memory, pinned_size: None }
    }

    /// Returns the size of the buffer that would serve another such slot, if this one was asked for as a buffer.
    pub fn pinned_size(&self) -> Option<usize> {
        self.pinned_size
    }

    /// Returns a zeroed slot from the allocator, for a column that is too small to be worth whole pages.
    pub fn ordinary(length: usize) -> Self {
        let mut words = vec![0u64; length.div_ceil(8)];
        let start = NonNull::new(words.as_mut_ptr().cast()).expect("a vector's pointer is never null");
        Self::new(start, length, words.len() * 8, Memory::Ordinary(words))
    }

    /// Returns an ordinary slot that holds these elements.
    pub fn of<const N: usize>(elements: impl ExactSizeIterator<Item = [u8; N]>) -> Self {
        let mut slot = Self::ordinary(elements.len() * N);
        slot.bytes_mut()
            .as_chunks_mut::<N>()
            .0
            .iter_mut()
            .zip(elements)
            .for_each(|(out, element)| *out = element);
        slot
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `memory` keeps `capacity` initialised bytes at `start` alive.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }

    /// Returns the address and length, for handing to another language.
    pub fn raw(&self) -> (NonNull<u8>, usize) {
        (self.start, self.length)
    }

    /// Changes the length, if there is room.
    pub fn resize(&mut self, length: usize) -> bool {
        let fits = length <= self.capacity;
        if fits {
            self.length = length;
        }
        fits
    }

    /// Returns the owner that [`PinnedBuffer::new`] was given, if the slot is a pinned buffer.
    pub fn owner(&self) -> Option<&(dyn Any + Send + Sync)> {
        match &self.memory {
            Memory::Pinned(buffer) => Some(&*buffer.owner),
            _ => None,
        }
    }

    /// Cuts the slot into consecutive parts of these lengths, for several threads to write.
    pub fn split(mut self, lengths: &[usize]) -> Vec<Self> {
        assert!(self.resize(lengths.iter().sum()), "the parts fit in their slot");
        if lengths.len() == 1 {
            return vec![self];
        }
        let (mut start, whole) = (self.start, Arc::new(self));
        let part = |&length: &usize| {
            let part = Self::new(start, length, length, Memory::Part(whole.clone()));
            // SAFETY: the lengths add up to that of the slot, so this is inside it or just past its end.
            start = unsafe { start.add(length) };
            part
        };
        lengths.iter().map(part).collect()
    }

    /// Returns the slot that these were split from, if they are all its parts in order and each is full. A single slot
    /// is returned as it is. Otherwise this gives the slots back.
    pub fn join(mut parts: Vec<Self>) -> Result<Self, Vec<Self>> {
        if parts.len() == 1 {
            return Ok(parts.swap_remove(0));
        }
        let Some(Memory::Part(whole)) = parts.first().map(|first| &first.memory) else { return Err(parts) };
        let is_full = |it: &Self| {
            it.length == it.capacity && matches!(&it.memory, Memory::Part(own) if Arc::ptr_eq(own, whole))
        };
        if Arc::strong_count(whole) != parts.len()
            || !parts.iter().all(is_full)
            || !parts.is_sorted_by_key(|it| it.start)
        {
            return Err(parts);
        }
        let whole = whole.clone();
        drop(parts);
        Ok(Arc::into_inner(whole).expect("all parts were dropped"))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Memory::Own(map, ring) = &mut self.memory
            && let (Some(map), Some(ring)) = (map.take(), ring.upgrade())
        {
            ring.give_back(map);
        }
    }
}
