//! The ring, the pool, the byte budget and the run queue, with shuttle choosing which thread runs at each lock.
//!
//! Their source is compiled here once more, on shuttle's locks. A wait with a time limit never times
//! out there, so a lost wake-up shows as a deadlock.

#![allow(dead_code)]

// The files of `loader-core` name `loader_base::sync`, which must lead to the copy that is compiled here.
extern crate self as loader_base;

#[path = "../src/error.rs"]
mod error;
#[path = "../src/interrupt.rs"]
mod interrupt;
#[path = "../src/memory.rs"]
mod memory;
#[path = "../src/stats/mod.rs"]
mod stats;
#[path = "../src/text.rs"]
mod text;

#[path = "../../loader-core/src/fetch/budget.rs"]
mod budget;
#[path = "../src/pool.rs"]
mod pool;
#[path = "../../loader-core/src/driver/queue.rs"]
mod queue;
#[path = "../src/ring.rs"]
mod ring;
#[path = "../src/sync.rs"]
mod sync;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, future, sync as locks, thread};

use self::error::{Error, Kind, Result};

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
        let page = memory::page_size() as u64;
        let ring = ring::Ring::new(2 * page);
        let shared = ring.clone();
        on_threads(3, move |number| {
            for _ in 0..2 {
                let mut slot = shared.take(100).unwrap();
                slot.bytes_mut().fill(number);
                thread::sleep(Duration::ZERO);
                assert_eq!(slot.bytes(), [number; 100]);
            }
        });
        assert!((page..=2 * page).contains(&ring.mapped()));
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
        let budget = budget::ByteBudget::new(BUDGET, meter.clone());
        let span = |_| {
            let count = thread_rng().gen_range(1..3);
            (0..count).map(|_| budget.piece(0..thread_rng().gen_range(1..9))).collect::<Vec<_>>()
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
            let (allowance, budget) = (pieces.iter().map(|piece| piece.size()).sum(), budget.clone());
            future::block_on(budget.admit(&pieces, allowance));
            assert!(meter.span_bytes.load(Relaxed) <= BUDGET.max(allowance));
            let bytes = |piece: &Arc<budget::Piece>| vec![piece.size() as u8; piece.size() as usize].into();
            threads.push(thread::spawn(move || budget.fill(&pieces, Ok(pieces.iter().map(bytes).collect()))));
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(meter.span_bytes.load(Relaxed), 0);
    });
}

const SLOT_BYTES: u64 = 10;

/// A batch that takes `bytes`, is made in `tasks` parts, and may fail.
#[derive(Clone, Copy)]
struct Job {
    number: usize,
    bytes: u64,
    tasks: usize,
    fault: Option<Fault>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Split,
    Decode,
}

/// Counts the bytes of all jobs that have been started.
#[derive(Default)]
struct Counting {
    started: AtomicU64,
}

impl queue::Assembly for Counting {
    type Job = Job;
    type Task = usize;
    type Part = usize;
    type Batch = (usize, Vec<usize>);
    type Workspace = ();

    fn workspace(&self) {}

    fn need(&self, job: &Job) -> queue::Need {
        queue::Need { bytes: job.bytes, max_bytes: SLOT_BYTES, max_batches: 3 }
    }

    fn split(&self, job: &Job) -> Result<Vec<usize>> {
        loader_base::ensure!(job.fault != Some(Fault::Split), Data, "{}", job.number);
        Ok((0..job.tasks).collect())
    }

    fn decode(&self, job: &Job, task: usize, (): &mut ()) -> Result<usize> {
        thread::sleep(Duration::ZERO);
        loader_base::ensure!(job.fault != Some(Fault::Decode), Data, "{}", job.number);
        if task == 0 {
            self.started.fetch_add(job.bytes, Relaxed);
        }
        Ok(task)
    }

    fn finish(&self, job: &Job, parts: Vec<usize>) -> Result<(Self::Batch, u64)> {
        Ok(((job.number, parts), job.bytes))
    }
}

type Queue = queue::Queue<Job, usize, usize, (usize, Vec<usize>)>;

fn random_job(number: usize) -> Job {
    let fault =
        [Some(Fault::Split), Some(Fault::Decode)].get(thread_rng().gen_range(0..12)).copied().flatten();
    Job {
        number,
        bytes: thread_rng().gen_range(1..SLOT_BYTES + 3),
        tasks: thread_rng().gen_range(1..4),
        fault,
    }
}

/// Plans the jobs two at a time, those after the fourth only once iteration 1 is open, and then fails.
fn plan(queue: &Queue, jobs: &[Job]) {
    for (window, jobs) in jobs.chunks(2).enumerate() {
        if queue.wait_for_room(|opened| u64::from(window < 2 || opened > 0)).is_none() {
            return;
        }
        queue.push(Ok(jobs.to_vec()));
    }
    queue.push(Err(error!(Data, "the planner failed")));
    assert_eq!(queue.wait_for_room(|_| 1), None);
}

fn take(queue: &Queue) -> Result<(usize, Vec<usize>)> {
    let waited = || std::iter::repeat_with(|| queue.take(Duration::MAX)).flatten().next().unwrap();
    queue.try_take().unwrap_or_else(waited).map(|taken| taken.batch)
}

/// The caller stops after any number of batches, and every thread must then end.
#[test]
fn batches_and_errors_leave_in_order_and_within_memory() {
    explore(|| {
        let jobs: Vec<Job> = (0..6).map(random_job).collect();
        let queue = Arc::new(Queue::new(0));
        let counting = Arc::new(Counting::default());
        let worker = || {
            let (queue, counting) = (queue.clone(), counting.clone());
            thread::spawn(move || queue.work(&*counting))
        };
        let (planner_queue, planned) = (queue.clone(), jobs.clone());
        let threads = [worker(), worker(), thread::spawn(move || plan(&planner_queue, &planned))];

        let wanted = thread_rng().gen_range(0..2 * jobs.len());
        let mut taken_bytes = 0;
        for job in jobs.iter().take(wanted) {
            if job.number == 4 {
                queue.open(1);
            }
            assert!(counting.started.load(Relaxed) - taken_bytes <= SLOT_BYTES.max(job.bytes));
            match take(&queue) {
                Ok(batch) => assert_eq!(batch, (job.number, (0..job.tasks).collect())),
                Err(error) => {
                    assert_eq!((job.fault.is_some(), error.to_string()), (true, job.number.to_string()))
                }
            }
            taken_bytes += if job.fault.is_none() { job.bytes } else { 0 };
        }
        if wanted > jobs.len() {
            assert_eq!(take(&queue).unwrap_err().to_string(), "the planner failed");
        }
        queue.stop();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}
