//! Decides how each read of a window is made, and how long the next window should be.
//!
//! Windows start at one step and grow, so the first batch comes soon and later requests are long.

use std::fs::File;
use std::sync::Arc;

use super::bundles::{self, Bundles};
use super::coalesce::{self, Request};
use super::files::{self, OpenFiles};
use super::spans::{Span, SpanFetcher};
use super::{FetchedBatch, Route, Window};
use crate::dataset::Shard;
use crate::plan::{AccessPattern, BatchPlan, Read, ShardRange};
use crate::pool::Pool;
use crate::stats::Meter;
use crate::{Error, Result};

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
/// A window's bundles take at most one part in this many of the budget, since two windows' may be held.
const BUNDLE_PARTS: u64 = 3;
/// A window holds no more of one strand's small samples than this.
const MAX_BUNDLED_RUN: u64 = 16;
/// The spans that one step needs take this share of the budget. The rest holds the plans, and spans that
/// are on their way before they are needed.
const NEEDED_SPANS_PERCENT: u64 = 70;

pub struct Fetcher {
    pattern: AccessPattern,
    budget: u64,
    meter: Arc<Meter>,
    files: OpenFiles,
    /// This and the next are made when they are first needed.
    pool: Option<Pool>,
    spans: Option<SpanFetcher>,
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
}

impl Routing {
    fn new(plans: Vec<BatchPlan>) -> Self {
        let shards = plans.first().map(|plan| plan.shards.clone()).unwrap_or_default();
        let reads = plans.iter().map(|plan| plan.reads.len()).sum();
        Self { plans, shards, routes: std::iter::repeat_with(|| Route::Direct).take(reads).collect() }
    }

    fn into_batches(self, window: Window) -> Vec<FetchedBatch> {
        let window = Arc::new(window);
        let mut routes = self.routes.into_iter();
        let batch = |plan: BatchPlan| FetchedBatch {
            routes: routes.by_ref().take(plan.reads.len()).collect(),
            plan: Arc::new(plan),
            window: window.clone(),
        };
        self.plans.into_iter().map(batch).collect()
    }
}

fn pending_reads(plans: &[BatchPlan]) -> impl Iterator<Item = PendingRead<'_>> {
    let reads = (0..).zip(plans).flat_map(|(step, plan)| plan.reads.iter().map(move |read| (step, read)));
    (0..).zip(reads).filter_map(|(index, (step, read))| match read {
        Read::Range(range) => Some(PendingRead { step, index, range }),
        _ => None,
    })
}

impl Fetcher {
    pub fn new(pattern: AccessPattern, budget: u64, meter: Arc<Meter>) -> Self {
        Self { pattern, budget, meter, files: OpenFiles::new(), pool: None, spans: None, next_rows: 1 }
    }

    /// The rows that the next window should have.
    pub fn window_rows(&self) -> u64 {
        let by_span_length = BUDGETS_PER_WINDOW.saturating_mul(self.budget) / self.pattern.mean_size.max(1);
        let by_plan_size = self.budget / PLAN_PARTS / 2 / self.pattern.plan_bytes_per_row;
        self.next_rows.min(by_span_length).min(by_plan_size).min(MAX_WINDOW_ROWS)
    }

    /// Starts to fetch what a window of plans needs.
    pub fn fetch(&mut self, plans: Vec<BatchPlan>) -> Result<Vec<FetchedBatch>> {
        let rows = plans.iter().map(|plan| plan.rows.len() as u64).sum();
        let mut routing = Routing::new(plans);
        let files = self.open_files(&mut routing);
        let requests = slow_reads(&routing, &files);
        self.next_rows = self.rows_after(rows, requests.iter().map(|request| request.length).sum());

        let mut bundles = Bundles::default();
        if !requests.is_empty() {
            self.prefetch(requests, &mut routing)?;
        } else if self.has_small_samples() {
            let reads = pending_reads(&routing.plans).map(|read| (read.index as usize, read.range));
            bundles =
                Bundles::plan(reads, &mut routing.routes, &files, self.pool(), self.budget / BUNDLE_PARTS);
        }
        Ok(routing.into_batches(Window { files, bundles }))
    }

    /// Opens the window's local shards, as many as may stay open.
    fn open_files(&mut self, routing: &mut Routing) -> Vec<Option<Arc<File>>> {
        self.files.begin_window();
        let open = |shard: &Arc<Shard>| match shard.data.is_plain_file() {
            true => self.files.get(shard).map_err(Arc::new),
            false => Ok(None),
        };
        let opened: Vec<Result<Option<Arc<File>>, Arc<Error>>> = routing.shards.iter().map(open).collect();
        if opened.iter().any(Result::is_err) {
            for read in pending_reads(&routing.plans) {
                if let Err(error) = &opened[read.range.shard as usize] {
                    routing.routes[read.index as usize] = Route::Failed(error.clone());
                }
            }
        }
        opened.into_iter().map(Result::unwrap_or_default).collect()
    }

    /// The rows of the window after one of `rows`, of which `span_bytes` were fetched as spans.
    fn rows_after(&self, rows: u64, span_bytes: u64) -> u64 {
        match span_bytes {
            0 => (DIRECT_WINDOW_GROWTH * rows).min(self.direct_window_rows()),
            bytes if bytes < self.budget / GROWN_WINDOW_PARTS => SPAN_WINDOW_GROWTH * rows,
            _ => u64::MAX,
        }
    }

    fn has_small_samples(&self) -> bool {
        self.pattern.reads_runs && (1..=bundles::MAX_MEAN_SIZE).contains(&self.pattern.mean_size)
    }

    /// The rows in a window of warm files.
    fn direct_window_rows(&self) -> u64 {
        if !self.has_small_samples() {
            return DIRECT_WINDOW_ROWS;
        }
        let AccessPattern { mean_size, open_strands, .. } = self.pattern;
        let run = (bundles::USUAL_RUN_BYTES / mean_size).min(MAX_BUNDLED_RUN);
        let by_memory = self.budget / BUNDLE_PARTS / mean_size;
        (open_strands * run).max(DIRECT_WINDOW_ROWS).min(by_memory).max(1)
    }

    fn bytes_for_samples(&self) -> u64 {
        self.budget - self.budget / PLAN_PARTS
    }

    fn pool(&mut self) -> Pool {
        let bytes = self.bytes_for_samples();
        self.pool.get_or_insert_with(|| Pool::new(bytes)).clone()
    }

    /// Merges the requests into spans, queues those, and routes each read to its piece.
    fn prefetch(&mut self, mut requests: Vec<Request>, routing: &mut Routing) -> Result<()> {
        let merged = coalesce::coalesce(&mut requests, self.budget / 100 * NEEDED_SPANS_PERCENT);
        let fetcher = match self.spans.take() {
            Some(fetcher) => fetcher,
            None => SpanFetcher::start(self.bytes_for_samples(), self.pool(), self.meter.clone())?,
        };

        let mut spans = Vec::with_capacity(merged.len());
        for planned in merged {
            let mut pieces = Vec::with_capacity(planned.pieces.len());
            for part in planned.pieces {
                let piece = fetcher.piece(part.bytes);
                for request in &requests[part.requests] {
                    routing.routes[request.index as usize] = Route::Prefetched(piece.clone());
                }
                pieces.push(piece);
            }
            let shard = routing.shards[planned.shard as usize].clone();
            spans.push(Span { shard, pieces, allowance: planned.allowance });
        }
        fetcher.fetch(spans);
        self.spans = Some(fetcher);
        Ok(())
    }
}

/// Whether the window's local files seem to be in the page cache, by a few reads spread over it.
fn are_files_warm(routing: &Routing, files: &[Option<Arc<File>>]) -> bool {
    let place = |read: &Read| match read {
        Read::Range(ShardRange { shard, entry, .. }) => {
            Some((files[*shard as usize].as_deref()?, entry.offset + entry.length / 2))
        }
        _ => None,
    };
    let spacing = routing.routes.len().div_ceil(files::PROBES).max(1);
    let places = routing.plans.iter().flat_map(|plan| &plan.reads).filter_map(place);
    files::are_warm(places.step_by(spacing))
}

/// The reads that a decoding thread would have to wait for.
fn slow_reads(routing: &Routing, files: &[Option<Arc<File>>]) -> Vec<Request> {
    let are_warm = are_files_warm(routing, files);
    let is_slow: Vec<bool> =
        routing.shards.iter().map(|shard| !(are_warm && shard.data.is_plain_file())).collect();
    if !is_slow.contains(&true) {
        return Vec::new();
    }
    let is_wanted = |read: &PendingRead<'_>| {
        is_slow[read.range.shard as usize] && matches!(routing.routes[read.index as usize], Route::Direct)
    };
    let request = |read: PendingRead<'_>| Request::new(read.range, read.step, read.index);
    pending_reads(&routing.plans).filter(is_wanted).map(request).collect()
}
