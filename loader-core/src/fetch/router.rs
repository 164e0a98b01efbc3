//! Decides how each read of a window is made, and how long the next window should be.
//!
//! Windows start at one step and grow, so the first batch comes soon and later requests are long.

use std::sync::Arc;

use foldhash::HashMap;
use loader_base::pool::Pool;
use loader_base::stats::Meter;
use loader_base::{Error, Result};
use loader_store::cache::Share;
use loader_store::{Guard, ReadOptions};

use super::coalesce::{self, Request};
use super::files::{ShardFile, ShardFiles};
use super::kept_blocks::KeptBlocks;
use super::spans::{Span, SpanFetcher};
use super::{FetchedBatch, Route, WindowFiles, page_cache};
use crate::dataset::Shard;
use crate::plan::{AccessPattern, BatchPlan, Contents, PLAN_BYTES_PER_READ, Read, ShardRange};

/// How much longer each window is than the last, at first: of spans, and of direct reads.
const SPAN_WINDOW_GROWTH: u64 = 6;
const DIRECT_WINDOW_GROWTH: u64 = 2;
/// Once a window's spans take one part in this many of the budget, the next is as long as may be.
const GROWN_WINDOW_PARTS: u64 = 5;
/// A window's end cuts every span, so it is this many budgets long if there is room to plan that.
const BUDGETS_PER_WINDOW: u64 = 8;
const MAX_WINDOW_ROWS: u64 = 1 << 20;
/// The two windows that are planned at any time take at most one part in this many of the budget.
const PLAN_PARTS: u64 = 8;
/// Direct reads gain nothing from a longer window than it takes to spread the cost of planning.
const DIRECT_WINDOW_ROWS: u64 = 4096;
/// A system call costs more than copying a sample of this size. If such samples are not mapped, they are read in spans
/// even when they are warm.
const SMALL_SAMPLE: u64 = 12 << 10;
/// The spans that one step needs take this share of the budget. The rest holds the plans, and spans that
/// are on their way before they are needed.
const NEEDED_SPANS_PERCENT: u64 = 70;
/// Where rows are parts of blocks, the spans get this share instead, and the blocks that are kept get the next.
const NEEDED_BLOCKS_PERCENT: u64 = 45;
const KEPT_BLOCKS_PERCENT: u64 = 40;
/// Pieces are read in whole blocks, so the pool has one part in this many more than the budget.
const POOL_SLACK_PARTS: u64 = 8;
/// Shards stay mapped for this many budgets of reading, and for `MIN_MAPPED` bytes at least.
const MAPPED_BUDGETS: u64 = 2;
const MIN_MAPPED: u64 = 64 << 20;
/// So many reads of each window are looked for in the page cache.
const PROBES: usize = 16;

pub struct Fetcher {
    pattern: AccessPattern,
    budget: u64,
    meter: Arc<Meter>,
    files: ShardFiles,
    /// This and the next are made when they are first needed.
    pool: Option<Pool>,
    spans: Option<SpanFetcher>,
    blocks: KeptBlocks,
    /// The rows in the next window, if memory allows.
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

impl Fetcher {
    pub fn new(pattern: AccessPattern, budget: u64, meter: Arc<Meter>) -> Self {
        let files = ShardFiles::new(budget.saturating_mul(MAPPED_BUDGETS).max(MIN_MAPPED));
        let blocks = KeptBlocks::new(budget / 100 * KEPT_BLOCKS_PERCENT);
        Self { pattern, budget, meter, files, blocks, pool: None, spans: None, next_rows: 1 }
    }

    /// The rows that the next window should have.
    pub(crate) fn window_rows(&self) -> u64 {
        let by_span_length = BUDGETS_PER_WINDOW.saturating_mul(self.budget) / self.pattern.mean_size.max(1);
        let by_plan_size = self.budget / PLAN_PARTS / 2 / self.pattern.plan_bytes_per_row;
        self.next_rows.min(by_span_length).min(by_plan_size).min(MAX_WINDOW_ROWS)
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

    /// Maps or opens the window's shards that are on this machine, as many as may be kept so.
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

    /// The reads that a decoding thread would have to wait for.
    fn slow_reads(&mut self, routing: &mut Routing, files: &WindowFiles) -> (Vec<Request>, bool) {
        let mut residency = Residency::new(&routing.shards, files, self.pattern.share);
        let are_warm = !page_cache::is_always_bypassed() && residency.are_warm(routing);
        let are_small =
            self.pattern.reads_runs && self.pattern.mean_size <= SMALL_SAMPLE && !routing.has_segments();
        let needs_merging = are_small && files.iter().flatten().any(|file| file.descriptor().is_some());
        let are_quick = are_warm && !needs_merging;
        if are_quick && routing.shards.iter().all(|shard| shard.data.is_plain_file()) {
            return (Vec::new(), true);
        }
        let mut requests: Vec<Request> = Vec::new();
        for read in pending_reads(&routing.plans) {
            let is_slow = !(are_quick && residency.is_here(read.range));
            if is_slow && matches!(routing.routes[read.index as usize], Route::Direct) {
                let shard = &routing.shards[read.range.shard as usize];
                if let Some(piece) =
                    read.part.and_then(|bytes| self.blocks.find(shard, &read.range.entry, bytes))
                {
                    routing.routes[read.index as usize] = Route::Prefetched(piece);
                    continue;
                }
                let mut request = Request::new(read.range, read.step, read.index);
                request.is_block = read.part.is_some();
                if !requests.last_mut().is_some_and(|last| last.absorb(&request)) {
                    requests.push(request);
                }
            }
        }
        residency.lacking_copies().for_each(|shard| self.files.drop_if_removed(shard));
        (requests, are_warm && needs_merging)
    }

    /// The rows of the window after one of `rows`, of which `span_bytes` were fetched as spans.
    fn rows_after(&self, rows: u64, span_bytes: u64) -> u64 {
        match span_bytes {
            0 => (DIRECT_WINDOW_GROWTH * rows).min(DIRECT_WINDOW_ROWS),
            bytes if bytes < self.budget / GROWN_WINDOW_PARTS => SPAN_WINDOW_GROWTH * rows,
            _ => u64::MAX,
        }
    }

    fn bytes_for_samples(&self) -> u64 {
        self.budget - self.budget / PLAN_PARTS
    }

    fn pool(&mut self) -> Pool {
        let bytes = self.bytes_for_samples();
        self.pool.get_or_insert_with(|| Pool::new(bytes + bytes / POOL_SLACK_PARTS)).clone()
    }

    /// Merges the requests into spans, queues those, and routes each read to its piece.
    fn prefetch(&mut self, mut requests: Vec<Request>, is_warm: bool, routing: &mut Routing) -> Result<()> {
        let percent = if routing.has_segments() { NEEDED_BLOCKS_PERCENT } else { NEEDED_SPANS_PERCENT };
        let merged = coalesce::coalesce(&mut requests, self.budget / 100 * percent);
        let fetcher = match self.spans.take() {
            Some(fetcher) => fetcher,
            None => {
                let is_direct = page_cache::should_bypass(self.pattern.node_bytes);
                let options = ReadOptions { pool: self.pool(), meter: self.meter.clone(), is_direct };
                SpanFetcher::start(self.bytes_for_samples(), options, self.pattern.share)?
            }
        };

        let mut spans = Vec::with_capacity(merged.len());
        for planned in merged {
            let shard = routing.shards[planned.shard as usize].clone();
            let mut pieces = Vec::with_capacity(planned.pieces.len());
            let mut used = Vec::new();
            for part in planned.pieces {
                let piece = fetcher.piece(part.bytes);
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
    /// Made when the first copy in the cache is looked at.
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

    /// What the cache holds for a share that nobody reads is fetched as a span once, which tags it for ours.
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

    /// It goes by a few reads spread over the window. One of those may only have lost the processor.
    fn are_warm(&mut self, routing: &Routing) -> bool {
        let (shards, files) = (self.shards, self.files);
        let is_cold = |range: &ShardRange| {
            let middle = range.entry.offset + range.entry.length / 2;
            let file = files[range.shard as usize].as_deref();
            file.is_some_and(|file| !file.is_warm(&shards[range.shard as usize], middle))
        };
        let spacing = routing.routes.len().div_ceil(PROBES).max(1);
        let probed = pending_reads(&routing.plans).step_by(spacing).filter(|read| self.is_here(read.range));
        probed.filter(|read| is_cold(read.range)).nth(1).is_none()
    }

    fn lacking_copies(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.shards
            .iter()
            .zip(&self.is_lacking)
            .filter_map(|(shard, &is_lacking)| is_lacking.then_some(shard))
    }
}
