//! Reading an object through the cache. Only the pages under the wanted parts are looked for, and stored.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use super::Cache;
use super::chunk::{Chunk, PAGE, PAGES, Pages};
use crate::Result;
use crate::format::{Digest, Digester};
use crate::pool::{Buffer, Pool};
use crate::stats::Meter;
use crate::store::{Object, Parts, net};

/// How long to wait for pages that another reader is fetching. It may be suspended.
const PATIENCE: Duration = Duration::from_secs(5);

/// One version of one object, in the cache.
#[derive(Clone)]
pub struct Cached {
    cache: Arc<Cache>,
    key: Digest,
    size: u64,
}

/// A read in progress. It moves between the runtime and the threads that do file I/O.
struct CachedRead {
    cached: Cached,
    segments: Vec<Segment>,
    /// The whole pages of each segment, one after another.
    buffer: Buffer,
    pool: Pool,
    /// Pages not yet in the buffer. No range crosses from one chunk to the next.
    missing: Vec<Range<u64>>,
    /// Pages that this read has locked, and must fetch and store.
    locked: Vec<(Arc<Chunk>, Range<u64>)>,
    /// Pages to fetch without storing them.
    passing: Vec<Range<u64>>,
}

/// Wanted bytes whose pages follow each other.
struct Segment {
    wanted: Range<u64>,
    /// Where its first page is in the buffer.
    place: u64,
}

impl Segment {
    fn start(&self) -> u64 {
        self.wanted.start / PAGE * PAGE
    }

    fn end(&self) -> u64 {
        self.wanted.end.next_multiple_of(PAGE)
    }
}

fn segments(parts: &[Range<u64>]) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for part in parts {
        match segments.last_mut() {
            Some(last) if part.start / PAGE * PAGE <= last.end() => last.wanted.end = part.end,
            last => {
                let place = last.map_or(0, |last| last.place + last.end() - last.start());
                segments.push(Segment { wanted: part.clone(), place });
            }
        }
    }
    segments
}

fn pages_by_chunk(bytes: &Range<u64>) -> Vec<Range<u64>> {
    let (first, end) = (bytes.start / PAGE, bytes.end.div_ceil(PAGE));
    (first / PAGES..end.div_ceil(PAGES))
        .map(|chunk| first.max(chunk * PAGES)..end.min((chunk + 1) * PAGES))
        .collect()
}

impl Cached {
    /// The version is the shard's digest, so a warm read asks the source nothing.
    pub fn new(cache: &Arc<Cache>, object: &Object, version: Digest, size: u64) -> Self {
        let key = Digester::default().bytes(object.location.identity()).digest(version).finish();
        Self { cache: cache.clone(), key, size }
    }

    fn chunk(&self, page: u64, create: bool) -> std::io::Result<Chunk> {
        let folder = &self.cache.folder;
        let path = folder.chunk_path(self.cache.dataset, self.key, page / PAGES);
        Ok(Chunk::new(if create { folder.create(&path)? } else { File::open(path)? }, self.key.0 as u32))
    }

    /// Drops the pages under `bytes`, which were stored faithfully but were wrong at the source.
    pub fn forget(&self, bytes: &Range<u64>) {
        for pages in pages_by_chunk(bytes).iter().filter(|pages| self.chunk(pages.start, false).is_ok()) {
            let _ = self.chunk(pages.start, true).and_then(|chunk| chunk.forget(pages));
        }
    }

    /// How much of `bytes` is in pages that were never stored.
    pub fn lacks(&self, bytes: &Range<u64>) -> u64 {
        let stored =
            |pages: Range<u64>| self.chunk(pages.start, false).map_or(0, |chunk| chunk.count(&pages));
        let (all, found) =
            (bytes.end.div_ceil(PAGE) - bytes.start / PAGE, pages_by_chunk(bytes).into_iter().map(stored));
        ((all - found.sum::<u64>()) * PAGE).min(bytes.end - bytes.start)
    }

    pub async fn read(
        &self,
        object: &Arc<Object>,
        parts: Parts,
        pool: &Pool,
        meter: &Arc<Meter>,
    ) -> Result<Vec<Buffer>> {
        let segments = segments(&parts);
        let mut read = CachedRead {
            cached: self.clone(),
            missing: segments.iter().flat_map(|segment| pages_by_chunk(&segment.wanted)).collect(),
            segments,
            buffer: Buffer::default(),
            pool: pool.clone(),
            locked: Vec::new(),
            passing: Vec::new(),
        };
        let (mut start, parts) = (Instant::now(), Arc::new(parts));
        let mut fetched = Vec::new();
        loop {
            let (parts, own_meter) = (parts.clone(), meter.clone());
            let step = net::blocking(move || {
                read.store(fetched);
                read.look(start.elapsed() < PATIENCE, &own_meter)?;
                let done = read.missing.is_empty() && read.locked.is_empty() && read.passing.is_empty();
                Ok((done.then(|| read.cut(&parts)).transpose()?, read))
            });
            let buffers;
            (buffers, read) = step.await?;
            if let Some(buffers) = buffers {
                return Ok(buffers);
            }
            let fetch = |parts: Parts| async move {
                let buffers = object.read(parts.clone(), pool, meter).await?;
                Ok(parts.into_iter().map(|part| part.start).zip(buffers))
            };
            fetched =
                try_join_all(read.to_fetch().into_iter().map(fetch)).await?.into_iter().flatten().collect();
            if fetched.is_empty() {
                // No lock is held during this wait, so readers cannot deadlock.
                tokio::time::sleep(
                    (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
                )
                .await;
            } else {
                start = Instant::now();
            }
        }
    }
}

impl CachedRead {
    fn segment_at(&self, offset: u64) -> &Segment {
        &self.segments[self.segments.partition_point(|segment| segment.start() <= offset) - 1]
    }

    /// Where these bytes of the object are in the buffer.
    fn in_buffer(&self, bytes: &Range<u64>) -> Range<usize> {
        let segment = self.segment_at(bytes.start);
        let start = segment.place + bytes.start - segment.start();
        start as usize..(start + bytes.end - bytes.start) as usize
    }

    fn bytes_of(&self, pages: &Range<u64>) -> Range<u64> {
        pages.start * PAGE..(pages.end * PAGE).min(self.cached.size)
    }

    fn wanted_of(&self, pages: &Range<u64>) -> Range<u64> {
        let wanted = &self.segment_at(pages.start * PAGE).wanted;
        (pages.start * PAGE).max(wanted.start)..(pages.end * PAGE).min(wanted.end)
    }

    fn pages(&mut self, numbers: Range<u64>) -> Pages<'_> {
        let place = self.in_buffer(&self.bytes_of(&numbers));
        Pages { numbers, bytes: &mut self.buffer[place] }
    }

    /// Takes what the cache has of `pages`, and returns the rest.
    fn take(&mut self, chunk: &Chunk, pages: Range<u64>, meter: &Meter) -> Vec<Range<u64>> {
        let (start, absent) = (Instant::now(), chunk.read(self.pages(pages.clone())));
        let size = |pages| self.wanted_of(pages).end - self.wanted_of(pages).start;
        let found = size(&pages) - absent.iter().map(size).sum::<u64>();
        if found > 0 {
            chunk.touch();
            meter.cache.request(found, start.elapsed());
        }
        absent
    }

    /// Looks for the missing pages, and decides who will fetch those that are absent.
    fn look(&mut self, patient: bool, meter: &Meter) -> Result<()> {
        if self.buffer.is_empty() {
            let last = &self.segments[self.segments.len() - 1];
            self.buffer = self.pool.take(last.place + last.end().min(self.cached.size) - last.start())?;
        }
        let mut missing = std::mem::take(&mut self.missing);
        missing.sort_unstable_by_key(|pages| pages.start);
        for of_one_chunk in missing.chunk_by(|one, next| one.start / PAGES == next.start / PAGES) {
            let page = of_one_chunk[0].start;
            let absent: Vec<_> = match self.cached.chunk(page, false) {
                Ok(chunk) => {
                    of_one_chunk.iter().flat_map(|pages| self.take(&chunk, pages.clone(), meter)).collect()
                }
                Err(_) => of_one_chunk.to_vec(),
            };
            let count = absent.iter().map(|pages| pages.end - pages.start).sum();
            if count == 0 {
                continue;
            }
            let admitted = patient && self.cached.cache.admits(count);
            let locked = admitted
                .then(|| self.lock(page, &absent, meter).inspect_err(|cause| self.cached.cache.fail(cause)));
            if !matches!(locked, Some(Ok(()))) {
                self.passing.extend(absent);
            }
        }
        Ok(())
    }

    fn lock(&mut self, page: u64, absent: &[Range<u64>], meter: &Meter) -> std::io::Result<()> {
        let chunk = Arc::new(self.cached.chunk(page, true)?);
        let locks =
            absent.iter().map(|pages| chunk.lock(pages.clone())).collect::<std::io::Result<Vec<_>>>()?;
        for (pages, ours) in absent.iter().zip(locks) {
            let ours = ours.unwrap_or(pages.end..pages.end);
            self.missing.extend(
                [pages.start..ours.start, ours.end..pages.end].into_iter().filter(|rest| !rest.is_empty()),
            );
            if !ours.is_empty() {
                // Another reader may have stored them between the look and the lock.
                let still_absent = self.take(&chunk, ours, meter);
                self.locked.extend(still_absent.into_iter().map(|pages| (chunk.clone(), pages)));
            }
        }
        Ok(())
    }

    /// Whole pages where they will be stored, and only the wanted bytes elsewhere. One request reads through
    /// the gap between two segments, as it would without a cache, but never through pages that are stored.
    fn to_fetch(&self) -> Vec<Parts> {
        let stored = self.locked.iter().map(|(_, pages)| self.bytes_of(pages));
        let mut ranges: Vec<_> =
            stored.chain(self.passing.iter().map(|pages| self.wanted_of(pages))).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| (last.end == next.start).then(|| last.end = next.end).is_some());
        let has_only_a_gap = |one: &Range<u64>, next: &Range<u64>| {
            let (before, after) = (self.segment_at(one.start), self.segment_at(next.start));
            let are_adjacent = before.place + before.end() - before.start() == after.place;
            are_adjacent && one.end >= before.wanted.end && next.start <= after.wanted.start
        };
        ranges.chunk_by(has_only_a_gap).map(<[_]>::to_vec).collect()
    }

    fn store(&mut self, fetched: Vec<(u64, Buffer)>) {
        let cache = self.cached.cache.clone();
        for (start, bytes) in fetched {
            let place = self.in_buffer(&(start..start + bytes.len() as u64));
            self.buffer[place].copy_from_slice(&bytes);
        }
        self.passing.clear();
        for (chunk, pages) in std::mem::take(&mut self.locked) {
            let room = cache.grow(chunk.file(), pages.end - pages.start);
            if let Some(Err(cause)) = room.map(|at| chunk.write(self.pages(pages), at)) {
                cache.fail(&cause);
            }
        }
    }

    fn cut(&self, parts: &[Range<u64>]) -> Result<Vec<Buffer>> {
        let copy = |part: &Range<u64>| {
            let mut bytes = self.pool.reserved(part.end - part.start)?;
            bytes.extend_from_slice(&self.buffer[self.in_buffer(part)]);
            Ok(bytes)
        };
        parts.iter().map(copy).collect()
    }
}
