//! Joins a window's samples into spans: as long as the budget allows, since each costs a request.
//!
//! A span arrives whole for its first sample and is freed piece by piece, so on average it takes half
//! its size. With their ends staggered, spans can thus be twice the budget over the open strands. How
//! much will be held at each step is worked out beforehand, and spans are shortened until that fits.

use std::ops::Range;

use crate::order::random::{Key, Purpose};

const LONGEST_SPAN: u64 = 16 << 20;
/// Samples are freed in pieces of at least this size. A gap under it holds only stray members.
const PIECE: u64 = 64 << 10;

/// One row's need for a sample.
#[derive(Clone, Copy)]
pub struct Need {
    pub shard: u32,
    pub row: u64,
    pub offset: u64,
    pub length: u64,
    pub step: u32,
    /// Its place among the window's rows.
    pub user: u32,
    /// Sets apart the needs for one sample that are too far from each other to share a read.
    pub turn: u32,
}

/// Consecutive needs, and the bytes that serve them.
pub struct Cut {
    pub needs: Range<usize>,
    pub bytes: Range<u64>,
}

pub struct Joined {
    pub shard: u32,
    pub pieces: Vec<Cut>,
    /// The first row that needs it.
    pub first: (u32, u32),
    /// The least that must be in memory at that row's step.
    pub allowance: u64,
}

/// Sorts the needs, and gives their spans in the order of first need. Unless one step alone needs more,
/// no step holds over `limit`. Gaps up to `gap` are read through.
pub fn join(needs: &mut [Need], limit: u64, gap: u64) -> Vec<Joined> {
    let (bytes, steps) =
        needs.iter().fold((0, 1), |(bytes, steps), need| (bytes + need.length, steps.max(need.step + 1)));
    // Several requests share even a window that is all one stretch.
    let longest = (bytes.min(limit) / 16).clamp(1 << 20, LONGEST_SPAN);
    // The most steps between a span's first and last use.
    let mut reach = (2.0 * limit as f64 / bytes.max(1) as f64 * f64::from(steps)).min(steps.into()) as u32;
    needs.sort_unstable_by_key(|need| (need.shard, need.row, need.user));
    loop {
        separate_turns(needs, reach);
        let (mut spans, mut change) =
            (cut(needs, reach, bytes > limit, longest, gap), vec![0i64; steps as usize + 1]);
        for (span, piece) in spans.iter().flat_map(|span| span.pieces.iter().map(move |piece| (span, piece)))
        {
            let last = needs[piece.needs.clone()].iter().map(|need| need.step).max().unwrap_or(0);
            change[span.first.0 as usize] += (piece.bytes.end - piece.bytes.start) as i64;
            change[last as usize + 1] -= (piece.bytes.end - piece.bytes.start) as i64;
        }
        let held: Vec<u64> = change
            .iter()
            .scan(0, |held, change| Some(std::mem::replace(held, *held + change) + change))
            .map(|it| it as u64)
            .collect();
        let peak = held.iter().copied().max().unwrap_or(0);
        if peak <= limit || reach == 0 {
            spans.iter_mut().for_each(|span| span.allowance = held[span.first.0 as usize]);
            spans.sort_unstable_by_key(|span| span.first);
            return spans;
        }
        reach = (f64::from(reach) * (0.97 * limit as f64 / peak as f64).min(0.9)) as u32;
    }
}

fn separate_turns(needs: &mut [Need], reach: u32) {
    if needs.iter().any(|need| need.turn > 0) {
        needs.sort_unstable_by_key(|need| (need.shard, need.row, need.user));
    }
    for same in needs.chunk_by_mut(|a, b| (a.shard, a.row) == (b.shard, b.row)) {
        let (mut turn, mut since) = (0, same[0].step);
        for need in same {
            if need.step - since > reach {
                (turn, since) = (turn + 1, need.step);
            }
            need.turn = turn;
        }
    }
    if needs.iter().any(|need| need.turn > 0) {
        needs.sort_unstable_by_key(|need| (need.turn, need.shard, need.row, need.user));
    }
}

fn cut(needs: &[Need], reach: u32, staggers: bool, longest: u64, gap: u64) -> Vec<Joined> {
    let (mut spans, mut last_step, mut allowed) = (Vec::<Joined>::new(), 0, reach);
    for (at, need) in needs.iter().enumerate() {
        let (before, end) = (&needs[at.saturating_sub(1)], need.offset + need.length);
        let piece = Cut { needs: at..at + 1, bytes: need.offset..end };
        let (is_same, is_next) = (before.row == need.row, before.row + 1 == need.row);
        let skipped = need.offset.checked_sub(before.offset + before.length);
        let is_near =
            is_same || skipped.is_some_and(|skipped| skipped <= if is_next { gap.max(PIECE) } else { gap });
        let joins = |span: &&mut Joined| {
            let spread = need.step.max(last_step) - need.step.min(span.first.0);
            let fits = is_same || (spread <= allowed && end - span.pieces[0].bytes.start <= longest);
            (before.shard, before.turn) == (need.shard, need.turn) && is_near && fits
        };
        let Some(span) = spans.last_mut().filter(joins) else {
            // All strands begin a span as the window does, and must not all end it together too.
            let early = || {
                Key::new(need.row, need.shard.into(), Purpose::Strand).generator().below(u64::from(reach) + 1)
                    as u32
            };
            (last_step, allowed) =
                (need.step, if staggers && need.step <= reach / 8 { early().max(reach / 4) } else { reach });
            spans.push(Joined {
                shard: need.shard,
                pieces: vec![piece],
                first: (need.step, need.user),
                allowance: 0,
            });
            continue;
        };
        (span.first, last_step) = (span.first.min((need.step, need.user)), last_step.max(need.step));
        match span.pieces.last_mut() {
            Some(open) if is_same || (is_next && open.bytes.end - open.bytes.start < PIECE) => {
                (open.needs.end, open.bytes.end) = (at + 1, end)
            }
            _ => span.pieces.push(piece),
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays the fetches and the steps through, in order, as the fetcher would at its slowest.
    #[test]
    fn every_need_is_served_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (strands, batch, rows, size) =
                (random.u64(1..60), random.u32(1..20), random.u64(1..400), random.u64(1..200_000));
            let need = |user: u32| {
                let row = (u64::from(user) % strands * 37 + u64::from(user) / strands) % rows;
                Need { shard: 0, row, offset: row * size, length: size, step: user / batch, user, turn: 0 }
            };
            let (mut needs, limit): (Vec<_>, _) =
                ((0..random.u32(1..1500)).map(need).collect(), size * random.u64(1..300));
            let spans = join(&mut needs, limit, 0);
            assert_eq!(
                spans.iter().flat_map(|span| &span.pieces).map(|piece| piece.needs.len()).sum::<usize>(),
                needs.len()
            );
            for step in 0..=needs.len() as u32 / batch {
                let mut held = 0;
                for (span, Cut { needs: served, bytes }) in
                    spans.iter().flat_map(|span| span.pieces.iter().map(move |piece| (span, piece)))
                {
                    let served = &needs[served.clone()];
                    assert!(served.iter().all(|it| bytes.start <= it.offset
                        && it.offset + size <= bytes.end
                        && span.first.0 <= it.step));
                    held += if span.first.0 <= step && served.iter().any(|it| it.step >= step) {
                        bytes.end - bytes.start
                    } else {
                        0
                    };
                }
                assert!(held <= limit.max(u64::from(batch) * size));
                assert!(spans.iter().filter(|span| span.first.0 == step).all(|span| span.allowance == held));
            }
        }
    }
}
