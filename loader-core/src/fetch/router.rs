//! Decides how each read of a window is made, and how long the next window should be.
//!
//! Windows start at one step and grow, so the first batch comes soon and later requests are long.

use std::sync::Arc;

use foldhash::HashMap;
use loader_base::memory::share;
use loader_base::pool::Pool;
use loader_base::stats::Meter;
use loader_base::{Error, Result};
use loader_store::cache::Share;
use loader_store::{Guard, ReadOptions};

use super::coalesce::{self, Request};
use super::config::CONFIG;
use super::files::{ShardFile, ShardFiles};
use super::kept_blocks::KeptBlocks;
use super::page_cache::DiskPolicy;
use super::spans::{Span, SpanFetcher};
use super::{FetchedBatch, Route, WindowFiles, page_cache};
use crate::dataset::Shard;
use crate::plan::{AccessPattern, BatchPlan, Contents, PLAN_BYTES_PER_READ, Read, ShardRange};

/// At first, each window is this many times as long as the last, if its reads are spans or if they are warm.
const SPAN_WINDOW_GROWTH: u64 = 6;
const WARM_WINDOW_GROWTH: u64 = 2;
/// Once a window's spans take this fraction of the budget, the next window is as long as memory allows.
const GROWN_WINDOW_FRACTION: f64 = 0.2;
const MAX_WINDOW_ROWS: u64 = 1 << 20;
/// The two windows that are planned at any time take at most this fraction of the budget. The pool gets what they leave.
const PLAN_FRACTION: f64 = 0.125;
/// A system call costs more than copying a sample of this size. If such samples are not mapped, they are read in spans
/// even when they are warm.
const SMALL_SAMPLE: u64 = 12 << 10;
/// This fraction of the budget is left for the pages of indexes, the buffers of connections and the allocator's gaps.
const OVERHEAD_FRACTION: f64 = 0.08;
/// If shards are in place, this fraction of the budget holds what has been asked of their source files.
const STAGING_FRACTION: f64 = 0.15;
/// Pieces take whole blocks of the pool and leave gaps in it, so they can fill only this fraction of it.
const POOL_FILL_FRACTION: f64 = 0.92;
/// Shards stay mapped for this many budgets of reading, and for `MIN_MAPPED` bytes at least.
const MAPPED_BUDGETS: u64 = 2;
const MIN_MAPPED: u64 = 64 << 20;
/// This many reads of each window are looked for in the page cache.
const PROBES: usize = 16;

pub struct Fetcher {
    pattern: AccessPattern,
    budget: u64,
    /// The part of the budget that holds the bytes of spans.
    span_budget: u64,
    staging_budget: u64,
    meter: Arc<Meter>,
    files: ShardFiles,
    /// It holds the pool, which warm mapped files never need, so it is made on first use.
    disk: Option<Arc<DiskPolicy>>,
    spans: Option<SpanFetcher>,
    blocks: KeptBlocks,
    /// The number of rows in the next window, if memory allows.
    next_rows: u64,
}

/// A window's plans, while their reads get their routes.
struct Routing {
    plans: Vec<BatchPlan>,
    shards: Arc<[Arc<Shard>]>,
    /// One for each read of each plan, in their order.
    routes: Vec<Route>,
}

/// A read that is to be made, and its places in the window.
struct PendingRead<'a> {
    step: u32,
    index: u32,
    range: &'a ShardRange,
    /// The bytes that it needs of its range, if other rows may need the rest.
    part: Option<u64>,
}

impl Routing {
    fn new(plans: Vec<BatchPlan>) -> Self {
        let shards = plans.first().map(|plan| plan.shards.clone()).unwrap_or_default();
        let reads = plans.iter().map(|plan| plan.reads.len()).sum();
        Self { plans, shards, routes: std::iter::repeat_with(|| Route::Direct).take(reads).collect() }
    }

    fn has_segments(&self) -> bool {
        self.plans.first().is_some_and(|plan| matches!(plan.contents, Contents::Segments(_)))
    }

    fn into_batches(self, files: WindowFiles) -> Vec<FetchedBatch> {
        let mut routes = self.routes.into_iter();
        let batch = |plan: BatchPlan| FetchedBatch {
            routes: routes.by_ref().take(plan.reads.len()).collect(),
            plan: Arc::new(plan),
            files: files.clone(),
        };
        self.plans.into_iter().map(batch).collect()
    }
}

fn pending_reads(plans: &[BatchPlan]) -> impl Iterator<Item = PendingRead<'_>> {
    let reads = (0..).zip(plans).flat_map(|(step, plan)| plan.reads.iter().map(move |read| (step, read)));
    (0..).zip(reads).filter_map(|(index, (step, read))| {
        let part = matches!(read, Read::Part(..)).then(|| read.length());
        Some(PendingRead { step, index, range: read.range()?, part })
    })
}

/// Returns the most rows that a window may have.
fn longest_window(pattern: &AccessPattern, budget: u64) -> u64 {
    let by_span_length = CONFIG.budgets_per_window.get().saturating_mul(budget) / pattern.mean_size.max(1);
    let by_plan_size = share(PLAN_FRACTION, budget) / 2 / pattern.plan_bytes_per_row;
    by_span_length.min(by_plan_size).min(MAX_WINDOW_ROWS)
}

impl Fetcher {
    pub fn new(pattern: AccessPattern, budget: u64, meter: Arc<Meter>) -> Self {
        let files = ShardFiles::new(budget.saturating_mul(MAPPED_BUDGETS).max(MIN_MAPPED));
        let plan_bytes = 2 * longest_window(&pattern, budget) * pattern.plan_bytes_per_row;
        let staging_budget = if pattern.has_in_place { share(STAGING_FRACTION, budget) } else { 0 };
        let usable = share(1.0 - OVERHEAD_FRACTION, budget).saturating_sub(plan_bytes + staging_budget);
        let span_budget = share(POOL_FILL_FRACTION, usable);
        let blocks = KeptBlocks::new(share(CONFIG.kept_blocks_fraction, span_budget));
        Self {
            pattern,
            budget,
            span_budget,
            staging_budget,
            meter,
            files,
            blocks,
            disk: None,
            spans: None,
            next_rows: 1,
        }
    }

    /// Goes on with the files that an earlier fetcher has opened and mapped.
    pub(crate) fn inherit_files(&mut self, files: ShardFiles) {
        self.files = files;
    }

    /// Gives up the files that it has opened and mapped.
    pub(crate) fn into_files(self) -> ShardFiles {
        self.files
    }

    /// Returns the number of rows that the next window should have.
    pub(crate) fn window_rows(&self) -> u64 {
        self.next_rows.min(longest_window(&self.pattern, self.budget))
    }

    /// Starts to fetch what a window of plans needs.
    pub fn fetch(&mut self, plans: Vec<BatchPlan>) -> Result<Vec<FetchedBatch>> {
        let rows = plans.iter().map(|plan| plan.rows.len() as u64).sum();
        let mut routing = Routing::new(plans);
        // How many reads a row of segments has is known only once some have been planned.
        if routing.has_segments() {
            self.pattern.plan_bytes_per_row =
                PLAN_BYTES_PER_READ * (routing.routes.len() as u64).div_ceil(rows);
        }
        self.files.begin_window(self.pattern.mean_size.saturating_mul(rows));
        let files = self.open_files(&mut routing);
        let (requests, are_warm) = self.slow_reads(&mut routing, &files);
        // Rows that share a block ask for it again and again, so their requests say little of what is fetched.
        let span_bytes = match routing.has_segments() {
            true if requests.is_empty() && self.spans.is_none() => 0,
            true => rows.saturating_mul(self.pattern.mean_size).max(1),
            false => requests.iter().map(|request| request.length).sum(),
        };
        self.next_rows = self.rows_after(rows, span_bytes);
        if !requests.is_empty() {
            self.prefetch(requests, are_warm, &mut routing)?;
        }
        Ok(routing.into_batches(files))
    }

    /// Maps or opens the window's local shards, as far as the limits on open and mapped files allow.
    fn open_files(&mut self, routing: &mut Routing) -> WindowFiles {
        let open = |shard: &Arc<Shard>| {
            shard.data.cache().inspect(|cache| cache.claim(self.pattern.share));
            self.files.get(shard)
        };
        let opened: Vec<Result<Option<Arc<ShardFile>>, Error>> = routing.shards.iter().map(open).collect();
        if opened.iter().any(Result::is_err) {
            for read in pending_reads(&routing.plans) {
                if let Err(error) = &opened[read.range.shard as usize] {
                    routing.routes[read.index as usize] = Route::Failed(error.clone());
                }
            }
        }
        opened.into_iter().map(Result::unwrap_or_default).collect()
    }

    /// Returns the reads that a decoding thread would have to wait for, and that have no other route. It also says
    /// whether they are in the page cache.
    fn slow_reads(&mut self, routing: &mut Routing, files: &WindowFiles) -> (Vec<Request>, bool) {
        let mut residency = Residency::new(&routing.shards, files, self.pattern.share);
        let are_warm = !page_cache::is_always_bypassed() && residency.are_warm(routing);
        let are_small =
            self.pattern.reads_runs && self.pattern.mean_size <= SMALL_SAMPLE && !routing.has_segments();
        let needs_merging = are_small && files.iter().flatten().any(|file| file.is_unmapped());
        let are_quick = are_warm && !needs_merging;
        if are_quick && routing.shards.iter().all(|shard| shard.data.is_plain_file()) {
            return (Vec::new(), true);
        }
        let mut requests: Vec<Request> = Vec::new();
        for read in pending_reads(&routing.plans) {
            let route = &mut routing.routes[read.index as usize];
            if !matches!(route, Route::Direct) || (are_quick && residency.is_here(read.range)) {
                continue;
            }
            let (shard, entry) = (&routing.shards[read.range.shard as usize], &read.range.entry);
            if let Some(piece) = read.part.and_then(|bytes| self.blocks.find(shard, entry, bytes)) {
                *route = Route::Prefetched(piece);
            } else if entry.length >= CONFIG.chunked_bytes()
                && read.part.is_none()
                && residency.is_here(read.range)
            {
                *route = Route::Chunked(self.disk());
            } else {
                let request = Request::new(read.range, read.step, read.index, read.part.is_some());
                if !requests.last_mut().is_some_and(|last| last.absorb(&request)) {
                    requests.push(request);
                }
            }
        }
        residency.lacking_copies().for_each(|shard| self.files.drop_if_removed(shard));
        (requests, are_warm && needs_merging)
    }

    /// Returns the number of rows for the next window. The last one had `rows`, and fetched `span_bytes` as spans.
    fn rows_after(&self, rows: u64, span_bytes: u64) -> u64 {
        match span_bytes {
            0 => (WARM_WINDOW_GROWTH * rows).min(CONFIG.warm_window_rows.get()),
            bytes if bytes < share(GROWN_WINDOW_FRACTION, self.budget) => SPAN_WINDOW_GROWTH * rows,
            _ => u64::MAX,
        }
    }

    fn disk(&mut self) -> Arc<DiskPolicy> {
        let new = || {
            let pool = Pool::new((self.span_budget as f64 / POOL_FILL_FRACTION) as u64);
            let staging = Pool::new(self.staging_budget);
            Arc::new(DiskPolicy::new(
                ReadOptions { pool, staging, ..ReadOptions::plain(&self.meter) },
                &self.pattern,
            ))
        };
        self.disk.get_or_insert_with(new).clone()
    }

    /// Merges the requests into spans, queues those, and routes each read to its piece.
    fn prefetch(&mut self, mut requests: Vec<Request>, is_warm: bool, routing: &mut Routing) -> Result<()> {
        let fraction = if routing.has_segments() { CONFIG.block_span_fraction } else { CONFIG.span_fraction };
        let merged = coalesce::coalesce(&mut requests, share(fraction, self.span_budget));
        let fetcher = self
            .spans
            .take()
            .map_or_else(|| SpanFetcher::start(self.span_budget, self.staging_budget, self.disk()), Ok)?;

        let mut spans = Vec::with_capacity(merged.len());
        for planned in merged {
            let shard = routing.shards[planned.shard as usize].clone();
            let mut pieces = Vec::with_capacity(planned.pieces.len());
            let mut used = Vec::new();
            for part in planned.pieces {
                let piece = fetcher.budget().piece(part.bytes);
                let served = &requests[part.requests];
                for request in served {
                    let routes = &mut routing.routes[request.index as usize..][..request.reads as usize];
                    routes.fill(Route::Prefetched(piece.clone()));
                }
                for same in
                    served.chunk_by(|one, next| one.bytes() == next.bytes()).filter(|same| same[0].is_block)
                {
                    self.blocks.offer(&shard, same[0].bytes(), same[same.len() - 1].step, &piece);
                }
                if shard.data.cache().is_some() {
                    let runs = served.chunk_by(|one, next| one.bytes().end >= next.bytes().start);
                    used.extend(runs.map(|run| run[0].bytes().start..run[run.len() - 1].bytes().end));
                }
                pieces.push(piece);
            }
            spans.push(Span { shard, pieces, used, is_warm, allowance: planned.allowance });
        }
        self.blocks.end_window(self.budget);
        fetcher.fetch(spans);
        self.spans = Some(fetcher);
        Ok(())
    }
}

/// Which of a window's reads are on this machine, and whether those are in memory.
struct Residency<'a> {
    shards: &'a [Arc<Shard>],
    files: &'a [Option<Arc<ShardFile>>],
    share: Share,
    /// This is installed when the first cached copy is looked at.
    guard: Option<Guard>,
    /// Whether the other shares that have been met in each shard are being read.
    other_shares: HashMap<(u32, Share), bool>,
    /// For each shard, whether its copy lacked a read.
    is_lacking: Vec<bool>,
}

impl<'a> Residency<'a> {
    fn new(shards: &'a [Arc<Shard>], files: &'a [Option<Arc<ShardFile>>], share: Share) -> Self {
        Self {
            shards,
            files,
            share,
            guard: None,
            other_shares: HashMap::default(),
            is_lacking: vec![false; shards.len()],
        }
    }

    /// Returns whether a range can be read from a file on this machine. Data that the cache holds for a share that nobody
    /// reads does not count: it is fetched as a span once, which tags it for our share.
    #[inline]
    fn is_here(&mut self, range: &ShardRange) -> bool {
        let Some(ShardFile::Cached(copy)) = self.files[range.shard as usize].as_deref() else {
            return self.shards[range.shard as usize].data.is_plain_file();
        };
        let guard = *self.guard.get_or_insert_with(Guard::install);
        let stored_for = copy.share_of(guard, &range.entry.range());
        self.is_lacking[range.shard as usize] |= stored_for.is_none();
        stored_for.is_some_and(|share| share == self.share || self.is_being_read(range.shard, share))
    }

    fn is_being_read(&mut self, shard: u32, share: Share) -> bool {
        let ask = || self.shards[shard as usize].data.cache().is_some_and(|cache| cache.is_being_read(share));
        *self.other_shares.entry((shard, share)).or_insert_with(ask)
    }

    /// Returns whether the window's data is in the page cache, judging by a few reads spread over it. One slow read is
    /// allowed, because its thread may only have lost the processor.
    fn are_warm(&mut self, routing: &Routing) -> bool {
        let (shards, files) = (self.shards, self.files);
        let is_cold = |range: &ShardRange| {
            let second_half = range.entry.offset + range.entry.length / 2..range.entry.range().end;
            let file = files[range.shard as usize].as_deref();
            file.is_some_and(|file| !file.is_warm(&shards[range.shard as usize], second_half))
        };
        let spacing = routing.routes.len().div_ceil(PROBES).max(1);
        let mut reads = routing.plans.iter().flat_map(|plan| &plan.reads);
        // A probe that lands on a missing member moves on, because every probe may land on the same field.
        let next_probe = || reads.nth(spacing - 1)?.range().or_else(|| reads.find_map(Read::range));
        std::iter::from_fn(next_probe).filter(|range| self.is_here(range) && is_cold(range)).nth(1).is_none()
    }

    fn lacking_copies(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.shards
            .iter()
            .zip(&self.is_lacking)
            .filter_map(|(shard, &is_lacking)| is_lacking.then_some(shard))
    }
}
