//! One indexed shard, read through the cache if there is one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::cache::{Cache, Cached};
use crate::format::index::{BLOCK_ENTRIES, Entry, Summary};
use crate::format::sample::Layout;
use crate::format::{Digest, crc32c};
use crate::pool::{Buffer, Pool};
use crate::stats::Meter;
use crate::store::{Location, Object, Parts, net};
use crate::{Error, Kind, Result, error, text};

/// A page of an index is this many blocks where each read is a round trip, and otherwise one.
const REMOTE_PAGE_BLOCKS: u64 = 4;

/// An object, and its place in the cache.
pub struct Blob {
    pub object: Arc<Object>,
    cache: Option<Arc<Cache>>,
    version: Digest,
    size: u64,
}

impl Blob {
    fn cached(&self) -> Option<Cached> {
        self.cache.as_ref().map(|cache| Cached::new(cache, &self.object, self.version, self.size))
    }

    /// Whether it is a local file with no cache in front, which any thread can read at once.
    pub fn is_plain_file(&self) -> bool {
        self.cache.is_none() && self.object.location.path().is_some()
    }

    pub fn is_plain_remote(&self) -> bool {
        self.cache.is_none() && self.object.location.path().is_none()
    }

    pub async fn read(&self, parts: Parts, pool: &Pool, meter: &Arc<Meter>) -> Result<Vec<Buffer>> {
        match self.cached() {
            Some(cached) => cached.read(&self.object, parts, pool, meter).await,
            None => self.object.read(parts, pool, meter).await,
        }
    }

    async fn read_range(&self, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        Ok(self.read(vec![range], &Pool::default(), meter).await?.swap_remove(0).into())
    }

    pub fn read_blocking(&self, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        match self.cache {
            Some(_) => net::block_on(self.read_range(range, meter)),
            None => self.object.read_blocking(range, meter),
        }
    }

    pub fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// How much of `range` the cache lacks.
    pub fn uncached(&self, range: &Range<u64>) -> u64 {
        self.cached().map_or(range.end - range.start, |cached| cached.lacks(range))
    }

    fn forget(&self, range: &Range<u64>) {
        self.cached().inspect(|cached| cached.forget(range));
    }
}

pub struct Shard {
    /// Unique in the process.
    pub id: u64,
    pub summary: Summary,
    pub data: Blob,
    pub index: Blob,
    /// The base-2 logarithm of the index entries that are loaded together.
    page_bits: u32,
}

impl Shard {
    pub fn new(data: Location, index: Location, summary: Summary, cache: Option<&Arc<Cache>>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let blob = |object, size| Blob {
            object: Arc::new(object),
            cache: cache.cloned(),
            version: summary.digest,
            size,
        };
        // An index may have columns after those that this release reads, so any size will do.
        let index = blob(Object::new(index, None), summary.index_length());
        let page_blocks = if index.is_plain_file() { 1 } else { REMOTE_PAGE_BLOCKS };
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            summary,
            data: blob(Object::new(data, Some(summary.size)), summary.size),
            index,
            page_bits: (BLOCK_ENTRIES * page_blocks).ilog2(),
        })
    }

    pub fn location(&self) -> &Location {
        &self.data.object.location
    }

    /// The page of the index that has a sample's entry, and its place there.
    #[inline]
    pub fn page_of(&self, row: u64) -> (u64, usize) {
        (row >> self.page_bits, (row & ((1 << self.page_bits) - 1)) as usize)
    }

    fn blocks(&self, page: u64) -> Range<u64> {
        let count = (1 << self.page_bits) / BLOCK_ENTRIES;
        page * count..self.summary.blocks().min((page + 1) * count)
    }

    fn decode_page(&self, page: u64, bytes: Result<Vec<u8>>) -> Result<Arc<[Entry]>> {
        let (blocks, index) = (self.blocks(page), &self.index.object.location);
        let bytes = bytes.map_err(|error| match error.kind() {
            Kind::NotFound => {
                error!(NotFound, "{error}, or make the index again with `shardtool index --overwrite`")
            }
            _ => error,
        })?;
        let entries = self.summary.decode_blocks(blocks.clone(), &bytes).map_err(|error| {
            self.index.forget(&self.summary.block_bytes(blocks));
            error.at(format_args!("{index}, the index of {}", self.location()))
        });
        Ok(entries?.into())
    }

    pub async fn index_page(&self, page: u64, meter: &Arc<Meter>) -> Result<Arc<[Entry]>> {
        let load = || async {
            let read = self.index.read_range(self.summary.block_bytes(self.blocks(page)), meter).await;
            self.decode_page(page, read)
        };
        match load().await {
            // As for samples, the network or the cache may be at fault.
            Err(error) if error.kind() == Kind::Data => load().await,
            other => other,
        }
    }

    pub fn index_page_blocking(&self, page: u64, meter: &Arc<Meter>) -> Result<Arc<[Entry]>> {
        if !self.index.is_plain_file() {
            return net::block_on(self.index_page(page, meter));
        }
        self.decode_page(page, self.index.read_blocking(self.summary.block_bytes(self.blocks(page)), meter))
    }

    /// A sample's bytes, checked.
    pub fn sample(&self, entry: &Entry, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let bytes = self.data.read_blocking(entry.range(), meter)?;
        if crc32c(&bytes) == entry.crc { Ok(bytes) } else { self.sample_again(entry, meter) }
    }

    /// Reads a sample that failed its checksum once more, from the source itself. The network may
    /// have changed it, or the cache may hold bytes from before the shard was restored.
    pub fn sample_again(&self, entry: &Entry, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        self.data.forget(&entry.range());
        let bytes = self.data.object.read_blocking(entry.range(), meter)?;
        if crc32c(&bytes) == entry.crc { Ok(bytes) } else { Err(damaged(self.location(), entry, &bytes)) }
    }
}

/// The error for a sample whose bytes do not have its checksum.
pub fn damaged(shard: &Location, entry: &Entry, bytes: &[u8]) -> Error {
    let key = Layout::default().parse(bytes).map(|sample| format!(" {:?}", text::name(sample.key())));
    error!(
        Sample,
        "{}, sample{} at byte {}: its checksum is wrong, so the shard was damaged or altered after it \
             was indexed; restore it, or run `shardtool index --overwrite` if the change was meant",
        shard,
        key.unwrap_or_default(),
        entry.offset
    )
}
