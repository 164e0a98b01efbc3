//! Merges a window's reads into spans: as long as the budget allows, since each costs a request.
//!
//! A span arrives whole for its first sample and is freed piece by piece, so on average it takes half
//! its size. With their ends staggered, spans can thus be twice the budget over the open strands. How
//! much will be held at each step is worked out beforehand, and spans are shortened until that fits.
//!
//! A span reads through bytes that nobody wants only between neighbours: what a subset leaves out there, or
//! members that no field names. Each such gap thus lies in the rank's own share, and is read at most once.

use std::ops::Range;

use loader_base::memory::share;
use loader_base::random::{Key, Purpose};

use super::config::CONFIG;
use crate::plan::ShardRange;

/// The lower and the upper bound on the length limit of a window's spans.
const MIN_SPAN_LIMIT: u64 = 1 << 20;
const MAX_SPAN_LIMIT: u64 = 16 << 20;
/// A window is split into at least this many requests, even if it is one contiguous range.
const MIN_SPANS: u64 = 16;
/// A longer gap is more than tar headers, and ends a piece so that its bytes take no memory.
const MAX_GAP_IN_A_PIECE: u64 = 4 << 10;
/// If spans hold too much memory, they are shortened to just under the limit, and by at least a tenth.
const SHORTEN_TO: f64 = 0.97;
const SHORTEN_AT_LEAST_TO: f64 = 0.9;
/// All strands begin a span at the start of a window. If those spans also ended together, the next ones would all have to
/// be in memory at once. So a span that begins within this fraction of a lifetime gets a random, shorter lifetime.
const STAGGERED_START_FRACTION: f64 = 0.125;
/// That lifetime is at least this fraction of the usual one, so that the first requests are not tiny.
const MIN_FIRST_REQUEST_FRACTION: f64 = 0.25;

/// What one read of the window needs, or several consecutive ones.
#[derive(Clone, Copy)]
pub struct Request {
    shard: u32,
    ordinal: u64,
    offset: u64,
    pub length: u64,
    /// The step of the window that needs it.
    pub step: u32,
    /// Its place among the window's reads.
    pub index: u32,
    /// The number of consecutive reads that it serves, starting from `index`.
    pub reads: u32,
    /// This increases each time that a sample is needed again too late to share its earlier read.
    repeat: u32,
    /// Whether it is a block of which rows take parts. Other windows need the blocks around it, so no span reads through those.
    pub is_block: bool,
}

impl Request {
    pub fn new(range: &ShardRange, step: u32, index: u32, is_block: bool) -> Self {
        let ShardRange { shard, ordinal, .. } = *range;
        let Range { start, end } = range.fetched();
        Self {
            shard,
            ordinal,
            offset: start,
            length: end - start,
            step,
            index,
            reads: 1,
            repeat: 0,
            is_block,
        }
    }

    /// Serves the next request too if that is for the same bytes, as those of one sample's members may be.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let is_same = (self.shard, self.step, self.bytes()) == (next.shard, next.step, next.bytes())
            && self.index + self.reads == next.index;
        self.reads += u32::from(is_same);
        is_same
    }

    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.length
    }
}

/// Consecutive requests, and the bytes that serve them.
pub struct PlannedPiece {
    pub requests: Range<usize>,
    pub bytes: Range<u64>,
}

pub struct PlannedSpan {
    pub shard: u32,
    pub pieces: Vec<PlannedPiece>,
    /// The step and the place of the first read that needs it.
    first_step: u32,
    first_index: u32,
    last_step: u32,
    /// The most steps between its first and last use.
    lifetime: u32,
    /// The bytes of the span that must be in memory at its first step.
    pub allowance: u64,
}

/// The limits on the spans of one window.
#[derive(Clone, Copy)]
struct SpanLimits {
    /// The most steps between a span's first and last use.
    lifetime: u32,
    is_staggered: bool,
    span_bytes: u64,
}

/// Sorts the requests, and gives their spans in the order of first need. Unless one step alone needs more,
/// no step holds over `memory`.
pub(crate) fn coalesce(requests: &mut [Request], memory: u64) -> Vec<PlannedSpan> {
    sort_by_place(requests);
    // The rows that share a block need it only once.
    let distinct = requests.chunk_by(|a, b| a.is_block && (a.shard, a.offset) == (b.shard, b.offset));
    let bytes: u64 = distinct.map(|same| same[0].length).sum();
    let steps = requests.iter().map(|request| request.step + 1).max().unwrap_or(1);
    let steps_in_memory = memory as f64 / bytes.max(1) as f64 * f64::from(steps);
    let mut limits = SpanLimits {
        lifetime: (2.0 * steps_in_memory).min(steps.into()) as u32,
        is_staggered: bytes > memory,
        span_bytes: (bytes.min(memory) / MIN_SPANS).clamp(MIN_SPAN_LIMIT, MAX_SPAN_LIMIT),
    };
    loop {
        separate_repeats(requests, limits.lifetime);
        let mut spans = merge(requests, limits);
        let held = bytes_at_each_step(&spans, requests, steps);
        let peak = held.iter().copied().max().unwrap_or(0);
        if peak <= memory || limits.lifetime == 0 {
            spans.iter_mut().for_each(|span| span.allowance = held[span.first_step as usize]);
            spans.sort_unstable_by_key(|span| (span.first_step, span.first_index));
            return spans;
        }
        let factor = (SHORTEN_TO * memory as f64 / peak as f64).min(SHORTEN_AT_LEAST_TO);
        limits.lifetime = (f64::from(limits.lifetime) * factor) as u32;
    }
}

fn sort_by_place(requests: &mut [Request]) {
    requests.sort_unstable_by_key(|it| (it.shard, it.offset, it.index));
}

/// Returns the bytes held at each step. A piece is held from its span's first step to its own last step.
fn bytes_at_each_step(spans: &[PlannedSpan], requests: &[Request], steps: u32) -> Vec<u64> {
    let mut changes = vec![0i64; steps as usize + 1];
    for span in spans {
        for piece in &span.pieces {
            let size = (piece.bytes.end - piece.bytes.start) as i64;
            let last_step = requests[piece.requests.clone()].iter().map(|it| it.step).max().unwrap_or(0);
            changes[span.first_step as usize] += size;
            changes[last_step as usize + 1] -= size;
        }
    }
    let mut held = 0;
    let add = |change: i64| {
        held += change;
        held as u64
    };
    changes.into_iter().map(add).collect()
}

/// Gives separate reads to the requests for one sample that are more than `lifetime` steps apart.
fn separate_repeats(requests: &mut [Request], lifetime: u32) {
    let has_repeats = |requests: &[Request]| requests.iter().any(|request| request.repeat > 0);
    if has_repeats(requests) {
        sort_by_place(requests);
    }
    for same in requests.chunk_by_mut(|a, b| (a.shard, a.offset) == (b.shard, b.offset)) {
        let mut repeat = 0;
        let mut first_step = same[0].step;
        for request in same {
            if request.step - first_step > lifetime {
                repeat += 1;
                first_step = request.step;
            }
            request.repeat = repeat;
        }
    }
    if has_repeats(requests) {
        requests.sort_unstable_by_key(|it| (it.repeat, it.shard, it.offset, it.index));
    }
}

fn merge(requests: &[Request], limits: SpanLimits) -> Vec<PlannedSpan> {
    let mut spans: Vec<PlannedSpan> = Vec::new();
    for (place, request) in requests.iter().enumerate() {
        let previous = &requests[place.saturating_sub(1)];
        match spans.last_mut().filter(|span| span.can_take(previous, request, limits)) {
            Some(span) => span.take(previous, request, place),
            None => spans.push(PlannedSpan::new(request, place, limits)),
        }
    }
    spans
}

impl PlannedSpan {
    fn new(request: &Request, place: usize, limits: SpanLimits) -> Self {
        let mut lifetime = limits.lifetime;
        let of_lifetime = |fraction| share(fraction, limits.lifetime.into()) as u32;
        if limits.is_staggered && request.step <= of_lifetime(STAGGERED_START_FRACTION) {
            let mut random = Key::new(request.ordinal, request.shard.into(), Purpose::Strand).generator();
            lifetime =
                (random.below(u64::from(lifetime) + 1) as u32).max(of_lifetime(MIN_FIRST_REQUEST_FRACTION));
        }
        Self {
            shard: request.shard,
            pieces: vec![PlannedPiece { requests: place..place + 1, bytes: request.bytes() }],
            first_step: request.step,
            first_index: request.index,
            last_step: request.step,
            lifetime,
            allowance: 0,
        }
    }

    /// Returns whether `request` may join the span, whose last request is `previous`.
    fn can_take(&self, previous: &Request, request: &Request, limits: SpanLimits) -> bool {
        if (previous.shard, previous.repeat) != (request.shard, request.repeat) {
            return false;
        }
        if previous.bytes() == request.bytes() {
            return true;
        }
        let is_neighbour = matches!(request.ordinal.wrapping_sub(previous.ordinal), 0 | 1);
        let gap = match is_neighbour {
            true if request.is_block || previous.is_block => MAX_GAP_IN_A_PIECE,
            true => CONFIG.max_gap_bytes,
            false => 0,
        };
        let is_near = request.offset.checked_sub(previous.bytes().end).is_some_and(|skipped| skipped <= gap);
        let steps = request.step.max(self.last_step) - request.step.min(self.first_step);
        is_near
            && steps <= self.lifetime
            && request.bytes().end - self.pieces[0].bytes.start <= limits.span_bytes
    }

    fn take(&mut self, previous: &Request, request: &Request, place: usize) {
        if (request.step, request.index) < (self.first_step, self.first_index) {
            self.first_step = request.step;
            self.first_index = request.index;
        }
        self.last_step = self.last_step.max(request.step);

        let is_same = previous.bytes() == request.bytes();
        let is_next = request.offset.saturating_sub(previous.bytes().end) <= MAX_GAP_IN_A_PIECE;
        match self.pieces.last_mut() {
            Some(open) if is_same || (is_next && open.bytes.end - open.bytes.start < CONFIG.piece_bytes) => {
                open.requests.end = place + 1;
                open.bytes.end = request.bytes().end;
            }
            _ => self.pieces.push(PlannedPiece { requests: place..place + 1, bytes: request.bytes() }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays the fetches and the steps through, in order, as the fetcher would at its slowest.
    #[test]
    fn every_request_is_served_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (strands, batch, rows, size) =
                (random.u64(1..60), random.u32(1..20), random.u64(1..400), random.u64(1..200_000));
            let request = |index: u32| {
                let row = (u64::from(index) % strands * 37 + u64::from(index) / strands) % rows;
                Request {
                    shard: 0,
                    ordinal: row,
                    offset: row * size,
                    length: size,
                    step: index / batch,
                    index,
                    reads: 1,
                    repeat: 0,
                    is_block: false,
                }
            };
            let (mut requests, limit): (Vec<_>, _) =
                ((0..random.u32(1..1500)).map(request).collect(), size * random.u64(1..300));
            let spans = coalesce(&mut requests, limit);
            assert_eq!(
                spans.iter().flat_map(|span| &span.pieces).map(|piece| piece.requests.len()).sum::<usize>(),
                requests.len()
            );
            for step in 0..=requests.len() as u32 / batch {
                let mut held = 0;
                for (span, PlannedPiece { requests: served, bytes }) in
                    spans.iter().flat_map(|span| span.pieces.iter().map(move |piece| (span, piece)))
                {
                    let served = &requests[served.clone()];
                    assert!(served.iter().all(|it| bytes.start <= it.offset
                        && it.offset + size <= bytes.end
                        && span.first_step <= it.step));
                    held += if span.first_step <= step && served.iter().any(|it| it.step >= step) {
                        bytes.end - bytes.start
                    } else {
                        0
                    };
                }
                assert!(held <= limit.max(u64::from(batch) * size));
                assert!(
                    spans.iter().filter(|span| span.first_step == step).all(|span| span.allowance == held)
                );
            }
        }
    }
}
