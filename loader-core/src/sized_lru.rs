//! A map that keeps the values which were used last, within a number of bytes.

use lru::LruCache;

/// The bytes that keeping a value takes beside its own, which matter if it is small.
const OVERHEAD: u64 = 200;

/// The id of some rows or of a shard, and the number of a part of those.
pub type Key = (u64, u64);

pub struct SizedLru<V> {
    values: LruCache<Key, (V, u64), foldhash::fast::RandomState>,
    bytes: u64,
}

impl<V> Default for SizedLru<V> {
    fn default() -> Self {
        Self { values: LruCache::unbounded_with_hasher(Default::default()), bytes: 0 }
    }
}

impl<V> SizedLru<V> {
    #[inline]
    pub fn get(&mut self, key: Key) -> Option<&mut V> {
        self.values.get_mut(&key).map(|(value, _)| value)
    }

    /// Adds a value that takes so many bytes, and drops the oldest others until all fit in `limit`.
    pub fn insert(&mut self, key: Key, value: V, bytes: usize, limit: u64) {
        self.remove(key);
        self.bytes += bytes as u64 + OVERHEAD;
        while self.bytes > limit
            && let Some((_, (_, freed))) = self.values.pop_lru()
        {
            self.bytes -= freed;
        }
        self.values.put(key, (value, bytes as u64 + OVERHEAD));
    }

    pub fn remove(&mut self, key: Key) {
        self.bytes -= self.values.pop(&key).map_or(0, |(_, freed)| freed);
    }
}
