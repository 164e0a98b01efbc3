//! One indexed shard, read through the cache if there is one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;

use super::Catalog;
use super::pages::Page;
use crate::cache::{Cache, Cached};
use crate::format::index::{BLOCK_ENTRIES, Entry, Summary};
use crate::format::sample::Layout;
use crate::format::{Digest, Digester, crc32c};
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

    /// Reads past the cache, and drops what that holds: the source may have been restored since.
    pub fn read_from_source(&self, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        self.forget(&range);
        self.object.read_blocking(range, meter)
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
    pub catalog: Arc<Catalog>,
    /// The base-2 logarithm of the index entries that are loaded together.
    page_bits: u32,
}

impl Shard {
    pub fn new(
        data: Location,
        index: Location,
        summary: Summary,
        catalog: Arc<Catalog>,
        cache: Option<&Arc<Cache>>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let blob =
            |object, version, size| Blob { object: Arc::new(object), cache: cache.cloned(), version, size };
        // An upgraded index has the same digest, and must not be taken for the old one in the cache.
        let upgraded = |size| Digester::default().digest(summary.digest).number(size).finish();
        let index_version = summary.index_size.map_or(summary.digest, upgraded);
        let index = blob(Object::replaceable(index), index_version, summary.index_length());
        let page_blocks = if index.is_plain_file() { 1 } else { REMOTE_PAGE_BLOCKS };
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            summary,
            data: blob(Object::new(data, Some(summary.size)), summary.digest, summary.size),
            index,
            catalog,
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

    pub fn blocks(&self, page: u64) -> Range<u64> {
        let count = (1 << self.page_bits) / BLOCK_ENTRIES;
        page * count..self.summary.blocks().min((page + 1) * count)
    }

    pub fn forget_index(&self) {
        self.index.forget(&(0..self.summary.index_length()));
    }

    /// Says which index an error is about, and drops a damaged one from the cache.
    pub fn index_error(&self, error: Error) -> Error {
        match error.kind() {
            Kind::NotFound => {
                error!(NotFound, "{error}, or make the index again with `shardtool index --overwrite`")
            }
            Kind::Data => {
                self.forget_index();
                error.at(format_args!("{}, the index of {}", self.index.object.location, self.location()))
            }
            _ => error,
        }
    }

    async fn read_blocks<P: Page>(
        &self,
        blocks: Range<u64>,
        read: impl AsyncFn(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<(P, Vec<u8>)> {
        let bytes = if P::HAS_DIRECTORY {
            let directory = read(self.summary.directory_bytes(blocks.clone())).await?;
            let members = read(self.summary.member_bytes(&directory)?).await?;
            [directory, members].concat()
        } else {
            read(self.summary.block_bytes(blocks.clone())).await?
        };
        Ok((P::decode(&self.summary, blocks, &bytes)?, bytes))
    }

    /// These blocks of the index, decoded and as they were read.
    pub async fn load_blocks<P: Page>(&self, blocks: Range<u64>, meter: &Arc<Meter>) -> Result<(P, Vec<u8>)> {
        let load = || async {
            let loaded = self.read_blocks(blocks.clone(), |range| self.index.read_range(range, meter)).await;
            loaded.map_err(|error| self.index_error(error))
        };
        match load().await {
            // As for samples, the network or the cache may be at fault.
            Err(error) if error.kind() == Kind::Data => load().await,
            other => other,
        }
    }

    pub fn blocks_blocking<P: Page>(&self, blocks: Range<u64>, meter: &Arc<Meter>) -> Result<(P, Vec<u8>)> {
        if !self.index.is_plain_file() {
            return net::block_on(self.load_blocks(blocks, meter));
        }
        let loaded =
            self.read_blocks(blocks, async |range| self.index.read_blocking(range, meter)).now_or_never();
        loaded.expect("local reads never yield").map_err(|error| self.index_error(error))
    }

    /// The bytes of a sample or a member, checked.
    pub fn sample(&self, entry: &Entry, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let bytes = self.data.read_blocking(entry.range(), meter)?;
        if crc32c(&bytes) == entry.crc { Ok(bytes) } else { self.sample_again(entry, meter) }
    }

    /// Reads a sample that failed its checksum once more, from the source itself. The network may
    /// have changed it, or the cache may hold bytes from before the shard was restored.
    pub fn sample_again(&self, entry: &Entry, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let bytes = self.data.read_from_source(entry.range(), meter)?;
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
