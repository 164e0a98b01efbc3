//! The ring, the pool and the byte budget, with shuttle choosing which thread runs at each lock.
//!
//! Their source is compiled here once more, on shuttle's locks. A wait with a time limit never times
//! out there, so a lost wake-up shows as a deadlock.

#![allow(dead_code)]

#[path = "../src/fetch/held.rs"]
mod held;
#[path = "../src/pool.rs"]
mod pool;
#[path = "../src/ring.rs"]
mod ring;
#[path = "../src/sync.rs"]
mod sync;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loader_core::{Error, Result, error, interrupt, stats, text};
use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, future, sync as locks, thread};

fn explore(scenario: fn()) {
    Runner::new(RandomScheduler::new_from_seed(1, 2000), Default::default()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(1, 3, 2000), Default::default()).run(scenario);
}

fn on_threads(count: u8, work: impl Fn(u8) + Clone + Send + 'static) {
    let start = |number| {
        let work = work.clone();
        thread::spawn(move || work(number))
    };
    (1..=count).map(start).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn no_two_live_slots_share_memory_and_spares_stay_bounded() {
    explore(|| {
        let ring = ring::Ring::new(2 * 4096);
        let shared = ring.clone();
        on_threads(3, move |number| {
            for _ in 0..2 {
                let mut slot = shared.take(100).unwrap();
                slot.bytes_mut().fill(number);
                thread::sleep(Duration::ZERO);
                assert_eq!(slot.bytes(), [number; 100]);
            }
        });
        assert!((4096..=2 * 4096).contains(&ring.mapped()));
    });
}

#[test]
fn no_two_live_buffers_share_memory_even_when_the_pool_is_full() {
    explore(|| {
        let pool = pool::Pool::new(100 << 10);
        on_threads(3, move |number| {
            for _ in 0..2 {
                let mut buffer = pool.take(thread_rng().gen_range(32 << 10..50 << 10)).unwrap();
                buffer.fill(number);
                thread::sleep(Duration::ZERO);
                assert!(buffer.iter().step_by(1000).all(|&byte| byte == number));
            }
        });
    });
}

/// Spans of one or two pieces are admitted in order, arrive in any order, and are used by two threads.
#[test]
fn every_piece_arrives_within_the_budget_which_ends_at_zero() {
    const BUDGET: u64 = 10;
    explore(|| {
        let meter = Arc::<stats::Meter>::default();
        let held = held::Held::new(BUDGET, meter.clone());
        let span = |_| {
            let count = thread_rng().gen_range(1..3);
            (0..count).map(|_| held.piece(0..thread_rng().gen_range(1..9))).collect::<Vec<_>>()
        };
        let spans: Vec<_> = (0..4).map(span).collect();
        let consume = |first: usize| {
            let pieces: Vec<_> = spans.iter().flatten().skip(first).step_by(2).cloned().collect();
            thread::spawn(move || {
                for piece in pieces {
                    let bytes = piece.wait(piece.range.clone(), &mut Duration::default()).unwrap();
                    assert_eq!(bytes, vec![piece.size() as u8; piece.size() as usize]);
                }
            })
        };
        let mut threads = vec![consume(0), consume(1)];
        for pieces in spans {
            let (allowance, held) = (pieces.iter().map(|piece| piece.size()).sum(), held.clone());
            future::block_on(held.admit(&pieces, allowance));
            assert!(meter.span_bytes.load(Relaxed) <= BUDGET.max(allowance));
            let bytes = |piece: &Arc<held::Piece>| vec![piece.size() as u8; piece.size() as usize].into();
            threads.push(thread::spawn(move || held.fill(&pieces, Ok(pieces.iter().map(bytes).collect()))));
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(meter.span_bytes.load(Relaxed), 0);
    });
}
