//! One indexed shard, read through the cache if there is one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use loader_base::stats::Meter;
use loader_base::{Error, Kind, Result, error};
use loader_format::index::{BLOCK_ENTRIES, Summary};
use loader_format::{Digest, Digester};
use loader_store::cache::{Cache, Cached, Fetched, Wanted, Writes};
use loader_store::{InPlaceTar, Location, Object, ReadOptions, Relocation, Role, net};

use super::Catalog;
use super::pages::Page;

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
    pub fn cache(&self) -> Option<&Cache> {
        self.cache.as_deref()
    }

    pub fn cached(&self) -> Option<Cached> {
        self.cache.as_ref().map(|cache| Cached::new(cache, &self.object, self.version, self.size))
    }

    /// Returns whether this is a local file with no cache in front of it, which any thread can read at once.
    pub(crate) fn is_plain_file(&self) -> bool {
        self.cache.is_none() && self.object.is_local()
    }

    pub(crate) fn is_plain_remote(&self) -> bool {
        self.cache.is_none() && !self.object.is_local()
    }

    /// Reads ranges of the file, through the cache if there is one. The caller must check the bytes, because a cache does
    /// not.
    pub async fn read(&self, wanted: Wanted, options: &ReadOptions) -> Result<Fetched> {
        match self.cached() {
            Some(cached) => cached.read(&self.object, wanted, options).await,
            None => Ok(Fetched {
                parts: self.object.read(wanted.parts, options).await?,
                writes: Writes::default(),
            }),
        }
    }

    /// Reads one part, and waits until a cache has it.
    pub(crate) async fn read_one(&self, wanted: Wanted, options: &ReadOptions) -> Result<bytes::Bytes> {
        let Fetched { mut parts, writes } = self.read(wanted, options).await?;
        writes.finish().await;
        Ok(parts.swap_remove(0))
    }

    pub async fn read_range(&self, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        Ok(self.read_one(Wanted::range(range), &ReadOptions::plain(meter)).await?.into())
    }

    pub fn read_blocking(&self, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        match self.cache {
            Some(_) => net::block_on(self.read_range(range, meter)),
            None => self.object.read_blocking(range, meter),
        }
    }

    /// Reads past the cache, and replaces what that holds: it may be damaged, or the source restored since.
    pub(crate) fn read_from_source(&self, range: Range<u64>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        match self.cache {
            Some(_) => {
                let wanted = Wanted { is_repair: true, ..Wanted::range(range) };
                Ok(net::block_on(self.read_one(wanted, &ReadOptions::plain(meter)))?.into())
            }
            None => self.object.read_blocking(range, meter),
        }
    }

    /// Returns how much of `range` the cache lacks.
    pub(crate) fn uncached(&self, range: &Range<u64>) -> u64 {
        self.cached().map_or(range.end - range.start, |cached| cached.lacks(range))
    }
}

pub struct Shard {
    /// A number that no other shard in this process has.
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
        in_place: Option<InPlaceTar>,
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
        let object =
            |location, size, role| Object::checked(location, size, Relocation::new(summary.digest, role));
        let index = blob(object(index, None, Role::Index), index_version, summary.index_length());
        let page_blocks = if index.is_plain_file() { 1 } else { REMOTE_PAGE_BLOCKS };
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            summary,
            data: blob(
                object(data, Some(summary.size), Role::Shard).standing_for(in_place),
                summary.digest,
                summary.size,
            ),
            index,
            catalog,
            page_bits: (BLOCK_ENTRIES * page_blocks).ilog2(),
        })
    }

    pub fn location(&self) -> &Location {
        &self.data.object.location
    }

    /// Returns the page of the index that has a sample's entry, and its place there.
    #[inline]
    pub(crate) fn page_of(&self, row: u64) -> (u64, usize) {
        (row >> self.page_bits, (row & ((1 << self.page_bits) - 1)) as usize)
    }

    pub fn blocks(&self, page: u64) -> Range<u64> {
        let count = (1 << self.page_bits) / BLOCK_ENTRIES;
        page * count..self.summary.blocks().min((page + 1) * count)
    }

    pub(crate) fn forget_index(&self) {
        self.index.cached().inspect(Cached::forget);
    }

    /// Says which index an error is about, and drops a damaged one from the cache.
    pub(crate) fn index_error(&self, error: Error) -> Error {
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

    /// Loads these blocks of the index, and returns them both decoded and as they were read.
    pub(crate) async fn load_blocks<P: Page>(
        &self,
        blocks: Range<u64>,
        meter: &Arc<Meter>,
    ) -> Result<(P, Vec<u8>)> {
        let load = || async {
            let loaded = self.read_blocks(blocks.clone(), |range| self.index.read_range(range, meter)).await;
            loaded.map_err(|error| self.index_error(error))
        };
        match load().await {
            // The network, the cache or an overwrite may have caused the damage, so the source is read once more.
            Err(error) if error.kind() == Kind::Data => {
                self.index.object.relocate().await;
                load().await
            }
            other => other,
        }
    }

    pub(crate) fn blocks_blocking<P: Page>(
        &self,
        blocks: Range<u64>,
        meter: &Arc<Meter>,
    ) -> Result<(P, Vec<u8>)> {
        if !self.index.is_plain_file() {
            return net::block_on(self.load_blocks(blocks, meter));
        }
        self.once_more_if_damaged(|| {
            let read = async |range| self.index.read_blocking(range, meter);
            let loaded = self.read_blocks(blocks.clone(), read).now_or_never();
            loaded.expect("local reads never yield").map_err(|error| self.index_error(error))
        })
    }

    /// Loads something from the index or from a file beside it, and tries once more if it is damaged. The network, the
    /// cache or an overwrite may have caused the damage.
    pub(crate) fn once_more_if_damaged<T>(&self, load: impl Fn() -> Result<T>) -> Result<T> {
        match load() {
            Err(error) if matches!(error.kind(), Kind::Data | Kind::NotFound) => {
                let has_moved = self.index.object.relocate_blocking()?;
                if has_moved || error.kind() == Kind::Data { load() } else { Err(error) }
            }
            other => other,
        }
    }
}
