//! The pages of indexes that are in memory, within a fixed size.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use loader_base::{Result, cpu};
use loader_format::index::members::MemberPage;
use loader_format::index::{Entry, Summary};

use super::Shard;

/// A strand soon asks for the entries that follow, so this many are brought into the CPU's cache.
const ENTRIES_AHEAD: usize = 4;
pub(crate) const DEFAULT_GENERATION: usize = 6 << 20;
/// The bytes of bookkeeping for a page, which matter if it has few entries.
const PAGE_OVERHEAD: usize = 96;
const MAX_SPILL: u64 = 4 << 30;

pub type EntryPage = Arc<[Entry]>;
/// A shard's id, and the number of a page of its index.
type PageKey = (u64, u64);

/// Consecutive blocks of one of the two tables of an index.
pub trait Page: Clone + Send + Sync {
    /// Whether the blocks are found through the directory.
    const HAS_DIRECTORY: bool;

    fn decode(shard: &Summary, blocks: Range<u64>, bytes: &[u8]) -> Result<Self>;

    fn memory(&self) -> usize;
}

impl Page for EntryPage {
    const HAS_DIRECTORY: bool = false;

    fn decode(shard: &Summary, blocks: Range<u64>, bytes: &[u8]) -> Result<Self> {
        shard.decode_blocks(blocks, bytes).map(Into::into)
    }

    fn memory(&self) -> usize {
        size_of_val(&self[..])
    }
}

impl Page for Arc<MemberPage> {
    const HAS_DIRECTORY: bool = true;

    fn decode(shard: &Summary, blocks: Range<u64>, bytes: &[u8]) -> Result<Self> {
        MemberPage::decode(shard, blocks, bytes).map(Arc::new)
    }

    fn memory(&self) -> usize {
        MemberPage::memory(self)
    }
}

/// Keeps two generations of pages, and drops the older when the newer is full. A page that is used
/// moves to the newer, so this is close to LRU with no bookkeeping.
pub struct IndexPages<P> {
    generation: usize,
    /// The most pages in a generation.
    most_pages: usize,
    held: usize,
    newer: HashMap<PageKey, P>,
    older: HashMap<PageKey, P>,
    spill: Option<Spill>,
}

/// A temporary file with no name, in which fetched pages outlive their time in memory.
struct Spill {
    file: File,
    size: u64,
    places: HashMap<PageKey, Range<u64>>,
}

impl<P: Page> Default for IndexPages<P> {
    fn default() -> Self {
        Self::new(DEFAULT_GENERATION, false)
    }
}

impl<P: Page> IndexPages<P> {
    /// Holds up to twice `generation` bytes. With `spills`, a remote page need not be fetched twice.
    pub fn new(generation: usize, spills: bool) -> Self {
        // Without room on a disk, pages are simply fetched again.
        let file = spills.then(tempfile::tempfile).and_then(Result::ok);
        let spill = file.map(|file| Spill { file, size: 0, places: HashMap::default() });
        Self {
            generation,
            most_pages: usize::MAX,
            held: 0,
            newer: HashMap::default(),
            older: HashMap::default(),
            spill,
        }
    }

    /// Adds a limit by count: no more than twice `most_pages` are held.
    pub(crate) fn with_most_pages(self, most_pages: usize) -> Self {
        Self { most_pages, ..self }
    }

    /// Returns a page if it is in the newer generation.
    #[inline]
    pub(crate) fn peek(&self, shard: &Shard, page: u64) -> Option<&P> {
        self.newer.get(&(shard.id, page))
    }

    /// Gives `read` a page, if it is here.
    #[inline]
    pub(crate) fn with_page<T>(&mut self, shard: &Shard, page: u64, read: impl FnOnce(&P) -> T) -> Option<T> {
        match self.newer.get(&(shard.id, page)) {
            Some(found) => Some(read(found)),
            None => self.recall(shard, page).as_ref().map(read),
        }
    }

    fn recall(&mut self, shard: &Shard, page: u64) -> Option<P> {
        let key = (shard.id, page);
        let from_spill =
            || P::decode(&shard.summary, shard.blocks(page), &self.spill.as_ref()?.read(key)?).ok();
        let found = self.older.remove(&key).or_else(from_spill)?;
        self.hold(key, found.clone());
        Some(found)
    }

    /// Adds a page, and the bytes that it was decoded from.
    pub fn insert(&mut self, shard: &Shard, page: u64, (decoded, bytes): (P, Vec<u8>)) -> P {
        if let Some(spill) = self.spill.as_mut().filter(|_| shard.index.is_plain_remote()) {
            spill.write((shard.id, page), &bytes);
        }
        self.hold((shard.id, page), decoded.clone());
        decoded
    }

    fn hold(&mut self, key: PageKey, page: P) {
        if self.held > self.generation || self.newer.len() >= self.most_pages {
            self.older = std::mem::take(&mut self.newer);
            self.held = 0;
        }
        self.held += page.memory() + PAGE_OVERHEAD;
        self.newer.insert(key, page);
    }
}

impl IndexPages<EntryPage> {
    #[inline]
    pub fn entry(&mut self, shard: &Shard, row: u64) -> Option<Entry> {
        let (page, at) = shard.page_of(row);
        self.with_page(shard, page, |entries| {
            cpu::prefetch(entries.get(at + 1..=at + ENTRIES_AHEAD).unwrap_or_default());
            entries[at]
        })
    }
}

impl Spill {
    fn write(&mut self, key: PageKey, bytes: &[u8]) {
        let place = self.size..self.size + bytes.len() as u64;
        if place.end <= MAX_SPILL && self.file.write_all_at(bytes, place.start).is_ok() {
            self.size = place.end;
            self.places.insert(key, place);
        }
    }

    fn read(&self, key: PageKey) -> Option<Vec<u8>> {
        let place = self.places.get(&key)?;
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.file.read_exact_at(&mut bytes, place.start).ok().map(|()| bytes)
    }
}

/// Returns one page, and loads it if necessary. The lock is not held while it loads.
pub fn load<P: Page>(
    pages: &Mutex<IndexPages<P>>,
    shard: &Shard,
    page: u64,
    meter: &Arc<Meter>,
) -> Result<P> {
    if let Some(found) = pages.lock().with_page(shard, page, P::clone) {
        return Ok(found);
    }
    let loaded = shard.blocks_blocking(shard.blocks(page), meter)?;
    Ok(pages.lock().insert(shard, page, loaded))
}
