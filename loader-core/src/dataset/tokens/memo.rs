//! Values that are costly to load, kept within a fixed size. Threads that want the same one load it once.

use std::hash::Hash;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use loader_base::Result;
use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use lru::LruCache;

/// The bookkeeping of a value, which matters if it is small.
const OVERHEAD: u64 = 200;

pub trait Weighed {
    fn memory(&self) -> usize;
}

pub struct Memo<K: Hash + Eq, V> {
    slots: Mutex<Slots<K, V>>,
    limit: u64,
    /// Is told of the memory that is held.
    meter: Arc<Meter>,
    has_overflowed: AtomicBool,
}

struct Slots<K, V> {
    by_key: LruCache<K, Slot<V>, foldhash::fast::RandomState>,
    memory: u64,
}

struct Slot<V> {
    value: Arc<OnceLock<Result<Arc<V>>>>,
    /// 0 until it is loaded.
    memory: u64,
}

/// How much of a value has yet to be used. An epoch uses each part once, and then it need not be kept.
pub struct Unused(AtomicI64);

impl Unused {
    pub fn new(parts: u64) -> Self {
        Self(AtomicI64::new(parts as i64))
    }

    /// Says whether these parts were the last.
    pub fn take(&self, parts: u64) -> bool {
        parts > 0 && self.0.fetch_sub(parts as i64, Relaxed) <= parts as i64
    }
}

impl<K: Hash + Eq + Clone, V: Weighed> Memo<K, V> {
    pub fn new(limit: u64, meter: Arc<Meter>) -> Self {
        let by_key = LruCache::unbounded_with_hasher(Default::default());
        Self { slots: Mutex::new(Slots { by_key, memory: 0 }), limit, meter, has_overflowed: false.into() }
    }

    pub fn get(&self, key: &K, load: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let cell = {
            let mut slots = self.slots.lock();
            let slot = slots.by_key.get_or_insert(key.clone(), || Slot { value: Arc::default(), memory: 0 });
            if let Some(Ok(value)) = slot.value.get() {
                return Ok(value.clone());
            }
            slot.value.clone()
        };
        let loaded = cell.get_or_init(|| load().map(Arc::new)).clone();
        match &loaded {
            Ok(value) => self.weigh(key, value.memory() as u64 + OVERHEAD),
            Err(_) => self.forget(key),
        }
        loaded
    }

    /// Counts a value that was loaded, and drops the oldest others until all fit.
    fn weigh(&self, key: &K, memory: u64) {
        let mut slots = self.slots.lock();
        let Some(slot) = slots.by_key.get_mut(key).filter(|slot| slot.memory == 0) else { return };
        slot.memory = memory;
        slots.memory += memory;
        self.meter.span_bytes.fetch_add(memory, Relaxed);
        while slots.memory > self.limit && slots.by_key.len() > 1 {
            let (_, oldest) = slots.by_key.pop_lru().expect("there are several");
            self.release(&mut slots, &oldest);
            self.has_overflowed.store(true, Relaxed);
        }
    }

    pub fn forget(&self, key: &K) {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.by_key.pop(key) {
            self.release(&mut slots, &slot);
        }
    }

    fn release(&self, slots: &mut Slots<K, V>, slot: &Slot<V>) {
        slots.memory -= slot.memory;
        self.meter.span_bytes.fetch_sub(slot.memory, Relaxed);
    }

    /// Whether a value was ever dropped for lack of room.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed.load(Relaxed)
    }
}

impl<K: Hash + Eq, V> Drop for Memo<K, V> {
    fn drop(&mut self) {
        self.meter.span_bytes.fetch_sub(self.slots.get_mut().memory, Relaxed);
    }
}

impl Weighed for Vec<u64> {
    fn memory(&self) -> usize {
        size_of_val(&self[..])
    }
}
