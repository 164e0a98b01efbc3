//! Local shards and their copies in the cache, kept mapped or open.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::Result;
use loader_base::memory::share;
use loader_store::cache::MappedCopy;
use loader_store::{LocalSources, Mapping, local};

use super::page_cache;
use crate::dataset::Shard;

/// Open files take at most this fraction of the process's descriptors. A mapping takes none.
const DESCRIPTOR_FRACTION: f64 = 0.125;
const MAX_OPEN: usize = 2048;
/// This stays well under Linux's default limit of 65,530 mappings for a process.
const MAX_MAPPED: usize = 4096;
/// A file that this many windows have not used gives its place to another.
const IDLE_WINDOWS: u64 = 2;

/// Returns a fraction of the number of descriptors that this process may have.
pub(super) fn descriptors(fraction: f64) -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    share(fraction, limit.unwrap_or(u64::MAX)) as usize
}

pub enum ShardFile {
    /// A shard that may not be mapped.
    Open(File),
    Mapped(Mapping),
    Cached(MappedCopy),
    InPlace(LocalSources),
}

impl ShardFile {
    pub fn descriptor(&self) -> Option<&File> {
        let Self::Open(file) = self else { return None };
        Some(file)
    }

    /// Returns whether each read from it takes a system call.
    pub(crate) fn is_unmapped(&self) -> bool {
        matches!(self, Self::Open(_)) || matches!(self, Self::InPlace(sources) if !sources.are_mapped())
    }

    fn mapped_size(&self) -> u64 {
        match self {
            Self::InPlace(sources) => sources.mapped_size(),
            _ => self.mapping().map_or(0, Mapping::size),
        }
    }

    /// Starts to bring these bytes into the CPU's cache.
    #[inline]
    pub(crate) fn prefetch(&self, bytes: Range<u64>) {
        match (self, self.mapping()) {
            (Self::InPlace(sources), _) => sources.prefetch(bytes),
            (_, Some(mapping)) => mapping.prefetch(bytes),
            (_, None) => {}
        }
    }

    #[inline]
    pub fn mapping(&self) -> Option<&Mapping> {
        match self {
            Self::Open(_) | Self::InPlace(_) => None,
            Self::Mapped(mapping) | Self::Cached(MappedCopy { mapping, .. }) => Some(mapping),
        }
    }

    /// Returns whether the page cache has the start of these bytes.
    pub(crate) fn is_warm(&self, shard: &Shard, bytes: Range<u64>) -> bool {
        let mut offset = bytes.start;
        let reopened = match (self, shard.data.cached()) {
            (Self::Open(file), _) => return page_cache::has(file, offset),
            (Self::InPlace(sources), _) => sources.longest_stored(&bytes).and_then(|(path, stored)| {
                offset = stored;
                local::open_any(path).ok()
            }),
            (_, Some(cached)) => File::open(cached.path()).ok(),
            (_, None) => shard.location().path().and_then(|path| local::open_any(path).ok()),
        };
        // If the file has been deleted, it can be read only through the mapping, so it counts as warm.
        reopened.is_none_or(|file| {
            local::read_no_further(&file);
            page_cache::has(&file, offset)
        })
    }
}

struct KeptFile {
    file: Arc<ShardFile>,
    last_window: u64,
}

pub struct ShardFiles {
    most_open: usize,
    /// How many of the files are open and not mapped.
    open: usize,
    files: HashMap<u64, KeptFile>,
    window: u64,
    swept_in: u64,
    /// Mapped pages count towards the resident size, and need page tables. So mappings that could hold more than
    /// this are made anew each time that so much has been read from them.
    mapped_limit: u64,
    read_since_mapping: u64,
}

impl ShardFiles {
    pub fn new(mapped_limit: u64) -> Self {
        Self {
            most_open: descriptors(DESCRIPTOR_FRACTION).min(MAX_OPEN),
            open: 0,
            files: HashMap::default(),
            window: 0,
            swept_in: 0,
            mapped_limit,
            read_since_mapping: 0,
        }
    }

    /// Starts a window that will read about `bytes`.
    pub(crate) fn begin_window(&mut self, bytes: u64) {
        self.window += 1;
        if self.read_since_mapping > self.mapped_limit {
            self.read_since_mapping = 0;
            let mapped: u64 = self.files.values().map(|kept| kept.file.mapped_size()).sum();
            if mapped > self.mapped_limit {
                self.files.retain(|_, kept| kept.file.mapped_size() == 0);
            }
        }
        self.read_since_mapping += bytes;
    }

    /// Returns the shard's file on this machine, if it has one. When too many files are open, its readers open it for each
    /// read.
    pub fn get(&mut self, shard: &Shard) -> Result<Option<Arc<ShardFile>>> {
        if let Some(kept) = self.files.get_mut(&shard.id) {
            kept.last_window = self.window;
            return Ok(Some(kept.file.clone()));
        }
        if self.open >= self.most_open || self.files.len() >= MAX_MAPPED {
            self.sweep();
        }
        if self.files.len() >= MAX_MAPPED {
            return Ok(None);
        }
        let Some(file) = self.open(shard)?.map(Arc::new) else { return Ok(None) };
        self.open += usize::from(file.descriptor().is_some());
        self.files.insert(shard.id, KeptFile { file: file.clone(), last_window: self.window });
        Ok(Some(file))
    }

    fn open(&self, shard: &Shard) -> Result<Option<ShardFile>> {
        if let Some(cached) = shard.data.cached() {
            return Ok(cached.map().map(ShardFile::Cached));
        }
        if let Some(tar) = shard.data.object.in_place() {
            return Ok(LocalSources::open(tar)?.map(ShardFile::InPlace));
        }
        let Some(file) = shard.data.object.open()? else { return Ok(None) };
        if let Some(mapping) = Mapping::new(&file, 0..shard.summary.size) {
            return Ok(Some(ShardFile::Mapped(mapping)));
        }
        local::read_no_further(&file);
        Ok((self.open < self.most_open).then_some(ShardFile::Open(file)))
    }

    /// Lets go of a copy in the cache that has been removed, so that the next window finds its successor.
    pub(crate) fn drop_if_removed(&mut self, shard: &Shard) {
        let mapping = self.files.get(&shard.id).and_then(|kept| kept.file.mapping());
        if mapping.zip(shard.data.cached()).is_some_and(|(mapping, cached)| !mapping.is_at(&cached.path())) {
            self.files.remove(&shard.id);
        }
    }

    fn sweep(&mut self) {
        if std::mem::replace(&mut self.swept_in, self.window) != self.window {
            self.files.retain(|_, kept| kept.last_window + IDLE_WINDOWS > self.window);
            self.open = self.files.values().filter(|kept| kept.file.descriptor().is_some()).count();
        }
    }
}
