//! Reading an object through the cache. Each part is a hit as a whole, or is fetched as a whole.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use loader_base::{Error, Result};
use loader_format::{Digest, Digester};
use tokio::task::JoinHandle;

use super::ledger::HEARTBEAT;
use super::space::{DeferredWrite, FetchInProgress};
use super::sparse::{self, ABSENT, MappedCopy, SparseCopy};
use super::{Cache, Share, folder};
use crate::{Object, Parts, ReadOptions, disk, net};

/// How long to wait for bytes that another reader is fetching, and the bounds on the time between looks.
const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));

/// A direct write takes little CPU time, but waits for the disk. With this many under way, the disk is falling behind.
/// Further writes then go through the page cache, where the kernel merges them and the reader does not wait.
const MAX_DIRECT_WRITES: usize = 4;
static WRITES_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// One version of one object, in the cache.
#[derive(Clone)]
pub struct Cached {
    cache: Arc<Cache>,
    key: Digest,
    size: u64,
}

/// What is asked of an object.
pub struct Wanted {
    pub parts: Parts,
    /// The ranges in the parts that will be used, in their order. The cache need not have the rest.
    pub used: Vec<Range<u64>>,
    pub share: Share,
    /// Whether the cached copy of these parts was found to be damaged.
    pub is_repair: bool,
}

/// The bytes of each part, which may still be on their way into the cache.
pub struct Fetched {
    pub parts: Vec<Bytes>,
    pub writes: Writes,
}

/// The writes that put fetched bytes into the cache. They continue if this is dropped.
#[derive(Default)]
pub struct Writes(Option<(Arc<Cache>, Vec<JoinHandle<()>>)>);

/// What one look at the cache found. Parts are named by their numbers.
#[derive(Default)]
struct Look {
    hits: Vec<(usize, Bytes)>,
    to_fetch: Vec<usize>,
    /// Holds the locks on the parts to fetch, if those are to be stored.
    store: Option<(SparseCopy, FetchInProgress)>,
}

/// Whole sectors that have been fetched.
struct Sectors {
    offset: u64,
    bytes: Bytes,
}

impl Wanted {
    pub fn range(range: Range<u64>) -> Self {
        Self { parts: vec![range.clone()], used: vec![range], share: Share::NONE, is_repair: false }
    }

    fn used_of(&self, part: usize) -> &[Range<u64>] {
        let Range { start, end } = self.parts[part];
        let first = self.used.partition_point(|used| used.start < start);
        &self.used[first..self.used.partition_point(|used| used.start < end)]
    }

    /// Returns the range from the start of the first of these parts to the end of the last.
    fn span_of(&self, parts: &[usize]) -> Range<u64> {
        self.parts[parts[0]].start..self.parts[parts[parts.len() - 1]].end
    }
}

impl Writes {
    pub async fn finish(self) {
        if let Some((cache, writes)) = self.0 {
            with_heartbeat(&cache, join_all(writes)).await;
        }
    }
}

async fn with_heartbeat<T>(cache: &Cache, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        match tokio::time::timeout(HEARTBEAT, &mut work).await {
            Ok(result) => return result,
            Err(_) => cache.space().beat(),
        }
    }
}

impl Sectors {
    fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes.len() as u64
    }
}

/// Groups the fetched sectors that touch or overlap, and returns each group with the range that it covers.
fn runs(fetched: &[Sectors]) -> impl Iterator<Item = (Range<u64>, &[Sectors])> {
    let runs = fetched.chunk_by(|one, next| next.offset <= one.range().end);
    runs.map(|run| (run[0].offset..run[run.len() - 1].range().end, run))
}

impl Cached {
    /// Names an object's copy in the cache. The version is the shard's digest, so a warm read asks the source nothing.
    pub fn new(cache: &Arc<Cache>, object: &Object, version: Digest, size: u64) -> Self {
        let key = Digester::default().bytes(object.location.identity()).digest(version).finish();
        Self { cache: cache.clone(), key, size }
    }

    pub fn path(&self) -> PathBuf {
        self.cache.folder.copy_path(self.cache.dataset, self.key, self.size)
    }

    fn open(&self) -> Option<SparseCopy> {
        File::open(self.path()).ok().map(|file| SparseCopy::new(file, self.size))
    }

    fn create(&self) -> io::Result<SparseCopy> {
        let copy = SparseCopy::new(self.cache.folder.create(&self.path())?, self.size);
        copy.prepare().map(|()| copy)
    }

    pub fn map(&self) -> Option<MappedCopy> {
        self.open().inspect(|copy| folder::touch(copy.file()))?.map()
    }

    /// Drops all that is stored, since some of it is wrong.
    pub fn forget(&self) {
        let _ = folder::remove(&self.path());
    }

    /// Returns how much of `bytes` has not been stored.
    pub fn lacks(&self, bytes: &Range<u64>) -> u64 {
        self.open().map_or(bytes.end - bytes.start, |copy| copy.lacks(bytes))
    }

    pub async fn read(&self, object: &Arc<Object>, wanted: Wanted, options: &ReadOptions) -> Result<Fetched> {
        let wanted = Arc::new(wanted);
        let mut found: Vec<Option<Bytes>> = vec![None; wanted.parts.len()];
        let mut writes = Vec::new();
        let mut waiting_since = Instant::now();
        loop {
            let missing: Vec<usize> = (0..found.len()).filter(|&part| found[part].is_none()).collect();
            if missing.is_empty() {
                let writes = Writes(Some((self.cache.clone(), writes)));
                return Ok(Fetched { parts: found.into_iter().flatten().collect(), writes });
            }
            let is_patient = waiting_since.elapsed() < PATIENCE;
            let (cached, asked, own_options) = (self.clone(), wanted.clone(), options.clone());
            let look =
                net::blocking(move || Ok(cached.look(&asked, missing, is_patient, &own_options))).await?;
            if look.hits.is_empty() && look.to_fetch.is_empty() {
                // No lock is held for this wait, so readers cannot deadlock.
                tokio::time::sleep((waiting_since.elapsed() / 8).clamp(LOOK_EVERY.0, LOOK_EVERY.1)).await;
                continue;
            }

            look.hits.into_iter().for_each(|(part, bytes)| found[part] = Some(bytes));
            let fetched =
                with_heartbeat(&self.cache, self.fetch(object, &wanted, &look.to_fetch, options)).await?;
            for (&part, sectors) in look.to_fetch.iter().zip(&fetched) {
                let Range { start, end } = wanted.parts[part];
                let inside = (start - sectors.offset) as usize..(end - sectors.offset) as usize;
                found[part] = Some(sectors.bytes.slice(inside));
            }
            if let Some((copy, in_progress)) = look.store {
                let (cached, share, is_direct) = (self.clone(), wanted.share, options.is_direct);
                // A runtime that stops, as when the loader is closed, drops the work that has not begun.
                let net = net::lease();
                writes.push(tokio::task::spawn_blocking(move || {
                    cached.store(copy, fetched, share, is_direct);
                    drop((in_progress, net));
                }));
            }
            waiting_since = Instant::now();
        }
    }

    /// Fetches parts from the source. One request reads through the gaps between parts, as it would without a cache, but
    /// never through a hit.
    async fn fetch(
        &self,
        object: &Arc<Object>,
        wanted: &Wanted,
        parts: &[usize],
        options: &ReadOptions,
    ) -> Result<Vec<Sectors>> {
        let request = |neighbours: &[usize]| {
            let ranges: Parts = neighbours
                .iter()
                .map(|&part| sparse::whole_sectors(&wanted.parts[part], self.size))
                .collect();
            async move {
                let read = object.read(ranges.clone(), options).await?;
                Ok(ranges.into_iter().zip(read).map(|(range, bytes)| Sectors { offset: range.start, bytes }))
            }
        };
        let requests: Vec<_> = parts.chunk_by(|&one, &next| one + 1 == next).map(request).collect();
        try_join_all(requests).await.map(|replies| replies.into_iter().flatten().collect())
    }

    /// Reads the parts that are cached, and claims those of the others that nobody else is fetching.
    fn look(&self, wanted: &Wanted, parts: Vec<usize>, is_patient: bool, options: &ReadOptions) -> Look {
        let copy = self.open().filter(|_| !wanted.is_repair);
        let hits = copy.and_then(|copy| self.read_hits(&copy, wanted, &parts, options)).unwrap_or_default();
        let is_absent = |part: &usize| hits.binary_search_by_key(part, |&(hit, _)| hit).is_err();
        let absent: Vec<usize> = parts.into_iter().filter(is_absent).collect();
        let size: u64 = absent.iter().map(|&part| wanted.parts[part].end - wanted.parts[part].start).sum();
        if absent.is_empty() || !self.cache.admits(sparse::cost(size)) {
            return Look { hits, to_fetch: absent, store: None };
        }
        match self.take_on(wanted, &absent, is_patient && !wanted.is_repair) {
            Ok(look) => Look { hits, ..look },
            Err(cause) => {
                self.cache.fail(&cause);
                Look { hits, to_fetch: absent, store: None }
            }
        }
    }

    fn take_on(&self, wanted: &Wanted, absent: &[usize], is_patient: bool) -> io::Result<Look> {
        let space = self.cache.space();
        let in_progress = space.begin_fetch();
        let copy = self.create()?;
        let mut to_fetch = absent.to_vec();
        if !copy.try_lock(wanted.span_of(absent))? && is_patient && !space.has_a_suspended_fetcher() {
            to_fetch.retain(|&part| copy.try_lock(wanted.parts[part].clone()).unwrap_or(true));
        }
        // Another reader may have stored some parts meanwhile. The next look will find them.
        if is_patient && !to_fetch.is_empty() {
            let stored = Table::read(&copy, wanted.span_of(&to_fetch));
            to_fetch.retain(|&part| !stored.has(wanted.used_of(part)));
        }
        let store = (!to_fetch.is_empty()).then_some((copy, in_progress));
        Ok(Look { hits: Vec::new(), to_fetch, store })
    }

    fn read_hits(
        &self,
        copy: &SparseCopy,
        wanted: &Wanted,
        parts: &[usize],
        options: &ReadOptions,
    ) -> Option<Vec<(usize, Bytes)>> {
        let start = Instant::now();
        let table = Table::read(copy, wanted.span_of(parts));
        let hits: Vec<usize> =
            parts.iter().copied().filter(|&part| table.has(wanted.used_of(part))).collect();
        let ranges: Parts = hits.iter().map(|&part| wanted.parts[part].clone()).collect();
        (!hits.is_empty()).then_some(())?;
        let Ok(read) =
            disk::read(copy.file(), &ranges, options, |cause| Error::io("read", "the cache", cause))
        else {
            self.forget();
            return None;
        };
        folder::touch(copy.file());
        options.meter.cache.request(read.iter().map(|bytes| bytes.len() as u64).sum(), start.elapsed());
        // A cache that cannot be written still serves what it has.
        let _ = self.adopt(table, &ranges, wanted.share);
        Some(hits.into_iter().zip(read).collect())
    }

    /// Marks these bytes as belonging to our share, unless they belong to another share that is being read.
    fn adopt(&self, mut table: Table, ranges: &[Range<u64>], share: Share) -> io::Result<()> {
        if share == Share::NONE {
            return Ok(());
        }
        let mut is_changed = false;
        for range in ranges {
            let place = table.place(range);
            for run in table.tags[place].chunk_by_mut(|one, next| one == next) {
                if ![ABSENT, share.0].contains(&run[0]) && !self.cache.is_being_read(Share(run[0])) {
                    run.fill(share.0);
                    is_changed = true;
                }
            }
        }
        if is_changed {
            let copy = self.create()?;
            self.cache.note_share(share)?;
            for range in ranges {
                copy.set_tags(sparse::sectors(range).start, &table.tags[table.place(range)])?;
            }
        }
        Ok(())
    }

    fn store(self, copy: SparseCopy, fetched: Vec<Sectors>, share: Share, is_direct: bool) {
        let cache = self.cache.clone();
        let cost = runs(&fetched).map(|(run, _)| sparse::cost(run.end - run.start)).sum();
        let space = cache.space();
        match space.reserve(cost) {
            Ok(Some(_room)) => cache.report(self.write(&copy, &fetched, share, is_direct)),
            Ok(None) => {
                let write =
                    move || self.create().and_then(|copy| self.write(&copy, &fetched, share, is_direct));
                space.defer(DeferredWrite { cost, write: Box::new(move || cache.report(write())) });
            }
            Err(cause) => cache.fail(&cause),
        }
    }

    fn write(&self, copy: &SparseCopy, fetched: &[Sectors], share: Share, is_direct: bool) -> io::Result<()> {
        self.cache.note_share(share)?;
        for (range, run) in runs(fetched) {
            let mut end = range.start;
            let without_overlap = |it: &Sectors| {
                it.bytes.slice((std::mem::replace(&mut end, it.range().end) - it.offset) as usize..)
            };
            let is_direct = WRITES_UNDER_WAY.fetch_add(1, Relaxed) < MAX_DIRECT_WRITES && is_direct;
            let written =
                disk::write(copy.file(), range.start, run.iter().map(without_overlap).collect(), is_direct);
            WRITES_UNDER_WAY.fetch_sub(1, Relaxed);
            written?;
            copy.mark(sparse::sectors(&range), share.0)?;
        }
        Ok(())
    }
}

/// The tags of a range.
struct Table {
    first_sector: u64,
    tags: Vec<u16>,
}

impl Table {
    fn read(copy: &SparseCopy, bytes: Range<u64>) -> Self {
        let sectors = sparse::sectors(&bytes);
        Self { first_sector: sectors.start, tags: copy.tags(sectors) }
    }

    fn place(&self, bytes: &Range<u64>) -> Range<usize> {
        let sectors = sparse::sectors(bytes);
        (sectors.start - self.first_sector) as usize..(sectors.end - self.first_sector) as usize
    }

    fn has(&self, ranges: &[Range<u64>]) -> bool {
        ranges
            .iter()
            .all(|range| self.tags.get(self.place(range)).is_some_and(|tags| !tags.contains(&ABSENT)))
    }
}
