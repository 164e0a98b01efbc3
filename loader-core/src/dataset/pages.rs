//! The pages of indexes that are in memory, within a fixed size.

use std::sync::Arc;

use foldhash::HashMap;

use super::Shard;
use crate::format::index::Entry;
use crate::stats::Meter;
use crate::{Result, cpu};

/// A strand soon asks for the entries that follow, so this many are brought into the CPU's cache.
const ENTRIES_AHEAD: usize = 4;

pub type Page = Arc<[Entry]>;

/// Keeps two generations of pages, and drops the older when the newer is full. A page that is used
/// moves to the newer, so this is close to LRU with no bookkeeping.
pub struct IndexPages {
    generation: usize,
    held: usize,
    newer: HashMap<(u64, u64), Page>,
    older: HashMap<(u64, u64), Page>,
}

impl Default for IndexPages {
    fn default() -> Self {
        Self::new(1 << 18)
    }
}

impl IndexPages {
    /// Holds up to twice `generation` entries.
    pub fn new(generation: usize) -> Self {
        Self { generation, held: 0, newer: HashMap::default(), older: HashMap::default() }
    }

    #[inline]
    pub fn entry(&mut self, shard: &Shard, row: u64) -> Option<Entry> {
        let (page, at) = shard.page_of(row);
        if let Some(found) = self.newer.get(&(shard.id, page)) {
            cpu::prefetch(found.get(at + 1..=at + ENTRIES_AHEAD).unwrap_or_default());
            return Some(found[at]);
        }
        let found = self.older.remove(&(shard.id, page))?;
        Some(self.insert(shard, page, found)[at])
    }

    pub fn insert(&mut self, shard: &Shard, page: u64, entries: Page) -> Page {
        if self.held > self.generation {
            (self.older, self.held) = (std::mem::take(&mut self.newer), 0);
        }
        // The constant stands for the bookkeeping of a page that has few entries.
        self.held += entries.len() + 4;
        self.newer.insert((shard.id, page), entries.clone());
        entries
    }
}

/// The entry of one sample. The lock is not held while its page loads.
pub fn entry(
    pages: &crate::sync::Mutex<IndexPages>,
    shard: &Shard,
    row: u64,
    meter: &Arc<Meter>,
) -> Result<Entry> {
    let (page, at) = shard.page_of(row);
    if let Some(entry) = pages.lock().entry(shard, row) {
        return Ok(entry);
    }
    let entries = shard.index_page_blocking(page, meter)?;
    Ok(pages.lock().insert(shard, page, entries)[at])
}
