//! Runs the threads of one prefetcher. One thread plans and starts the fetches, and the others decode.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};
use loader_base::error::guarded;
use loader_base::process::{self, PerProcess};
use loader_base::span;
use loader_base::sync::Mutex;
use loader_base::{Error, Result, interrupt};

use super::assembler::{Assembler, DecodeTask, FinishedTask, SizedBatch};
use super::queue::{Queue, Taken};
use super::{Batch, Pipeline};
use crate::fetch::{Fetcher, ShardFiles};
use crate::order::Cursor;
use crate::plan::WindowSize;

/// At most this many batches of the next epoch are read before the caller asks for it.
const STEPS_PAST_THE_END: usize = 4;
/// A wait of this long is logged, and again each time that it doubles.
const STALL: Duration = Duration::from_secs(10);
/// Closing waits only this long for the threads, because a read from a dead mount may never return.
const PATIENCE: Duration = Duration::from_millis(300);
/// After waiting this long for storage, a prefetcher counts as short of data for a while.
const NOTICEABLE_WAIT: Duration = Duration::from_millis(2);
const SHORT_AFTER_A_WAIT: Duration = Duration::from_millis(500);

static RUNNING: LazyLock<PerProcess<Mutex<Vec<Weak<Shared>>>>> = LazyLock::new(PerProcess::default);

/// Returns whether the read-ahead of a loader in this process runs low, or has run out.
pub fn is_any_short_of_data() -> bool {
    let running: Vec<_> = RUNNING.get().lock().iter().filter_map(Weak::upgrade).collect();
    running.iter().any(|shared| shared.is_short_of_data())
}

struct Shared {
    pipeline: Arc<Pipeline>,
    assembler: Assembler,
    queue: Queue<SizedBatch, DecodeTask, FinishedTask, Batch>,
    /// When the caller last waited for storage.
    starved: Mutex<Option<Instant>>,
    /// The files that the planning thread had open when it ended.
    files: Mutex<Option<ShardFiles>>,
}

/// Makes batches ahead of the caller. Dropping it stops its threads.
pub struct Prefetcher {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// This channel is disconnected when the last thread ends.
    alive: Receiver<()>,
    pid: u32,
}

impl Prefetcher {
    pub fn start(pipeline: &Arc<Pipeline>, at: Cursor) -> Result<Self> {
        let assembler = Assembler::new(
            pipeline,
            pipeline.decoder_of_prefetchers(),
            Some(pipeline.settings().on_error),
            pipeline.threads(),
        );
        let shared = Arc::new(Shared {
            pipeline: pipeline.clone(),
            assembler,
            queue: Queue::new(at.iteration),
            starved: Mutex::default(),
            files: Mutex::default(),
        });
        let running = RUNNING.get();
        running.lock().retain(|other| other.strong_count() > 0);
        running.lock().push(Arc::downgrade(&shared));
        let (living, alive) = bounded(0);
        let mut prefetcher = Self { shared, threads: Vec::new(), alive, pid: std::process::id() };
        prefetcher.spawn("plan", living.clone(), move |shared| shared.plan(at))?;
        for _ in 0..pipeline.threads() {
            prefetcher.spawn("decode", living.clone(), |shared| shared.queue.work(&shared.assembler))?;
        }
        Ok(prefetcher)
    }

    fn spawn(
        &mut self,
        role: &str,
        living: impl Send + 'static,
        work: impl FnOnce(&Shared) + Send + 'static,
    ) -> Result<()> {
        let shared = self.shared.clone();
        self.threads.push(process::spawn(role, move || {
            process::yield_to_the_trainer();
            let watched = shared.clone();
            interrupt::scope(move || watched.queue.is_stopped(), || work(&shared));
            drop((shared, living));
        })?);
        Ok(())
    }

    /// Lets the prefetcher go on into an iteration that the caller has begun.
    pub fn open(&self, iteration: u64) {
        self.shared.queue.open(iteration);
    }

    /// Returns the next batch if it is ready.
    pub fn try_next(&self) -> Option<Result<Batch>> {
        Some(self.shared.queue.try_take()?.map(|taken| taken.batch))
    }

    pub fn next(&self) -> Result<Batch> {
        let _span = span!("wait");
        let asked = Instant::now();
        let mut stall = STALL;
        loop {
            if let Some(taken) = self.shared.queue.take(interrupt::SLICE) {
                let Taken { batch, planned } = taken?;
                // The time before a step was planned counts as storage, because the planner waits for an index or a stream.
                let unplanned = planned.saturating_duration_since(asked);
                let making = asked.elapsed().saturating_sub(unplanned);
                let storage_wait = unplanned + making.mul_f64(batch.storage_share);
                if storage_wait > NOTICEABLE_WAIT {
                    *self.shared.starved.lock() = Some(Instant::now());
                }
                return Ok(Batch { storage_wait, ..batch });
            }
            if self.shared.queue.is_stopped() {
                return Err(Error::interrupted());
            }
            if asked.elapsed() > stall {
                log::warn!(
                    "the next batch has taken {} s, and is waiting for {}",
                    stall.as_secs(),
                    self.shared.stuck_on()
                );
                stall *= 2;
            }
            interrupt::check()?;
        }
    }

    /// Stops it, and returns the files that it has opened and mapped.
    pub(super) fn into_files(self) -> Option<ShardFiles> {
        let shared = self.shared.clone();
        drop(self);
        shared.files.lock().take()
    }

    /// Ends the threads' work, and any wait in [`next`](Self::next).
    pub fn stop(&self) {
        if self.pid == std::process::id() {
            self.shared.queue.stop();
        }
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        // A forked child has none of the threads, and must not touch the locks that they may hold.
        if self.pid != std::process::id() {
            return std::mem::forget((threads, self.shared.clone(), self.alive.clone()));
        }
        self.stop();
        if self.alive.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Disconnected) {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}

impl Shared {
    /// Runs the planning thread. After a failure it still waits, because earlier steps need its fetches.
    fn plan(&self, at: Cursor) {
        let Pipeline { source, budget, .. } = &*self.pipeline;
        let mut planner = source.planner(at, budget.spans(), self.pipeline.meter());
        let mut pattern = source.access_pattern();
        pattern.may_fill_page_cache &= !self.pipeline.settings().stays_cold;
        let mut fetcher = Fetcher::new(pattern, budget.spans(), self.pipeline.meter());
        if let Some(files) = self.pipeline.swap_files(None) {
            fetcher.inherit_files(files);
        }
        loop {
            let next = planner.at();
            let Some(steps) = self.queue.wait_for_room(|opened| self.steps_allowed(next, opened)) else {
                *self.files.lock() = Some(fetcher.into_files());
                return;
            };
            self.queue.push(guarded(|| {
                let plans = planner.plan(WindowSize { rows: fetcher.window_rows(), steps })?;
                Ok(fetcher
                    .fetch(plans)?
                    .into_iter()
                    .map(|it| SizedBatch::new(it, self.pipeline.decoder_of_prefetchers()))
                    .collect())
            }));
        }
    }

    /// Returns how many steps may be planned from `next` on, while the caller is in iteration `opened`.
    fn steps_allowed(&self, next: Cursor, opened: u64) -> u64 {
        let pipeline = &self.pipeline;
        let is_endless = pipeline.batching().steps.is_some();
        if is_endless || next.iteration <= opened {
            return u64::MAX;
        }
        if next.iteration > opened + 1 || !pipeline.source.access_pattern().may_read_ahead {
            return 0;
        }
        (STEPS_PAST_THE_END.min(pipeline.depth()) as u64).saturating_sub(next.step)
    }

    fn is_short_of_data(&self) -> bool {
        let has_starved = self.starved.lock().is_some_and(|at| at.elapsed() < SHORT_AFTER_A_WAIT);
        let is_lagging = self.pipeline.meter().lagging_fetchers.load(Relaxed) > 0;
        !self.queue.is_stopped() && (has_starved || is_lagging)
    }

    fn stuck_on(&self) -> String {
        let Some(job) = self.queue.awaited() else { return self.pipeline.source.planning_waits_for().into() };
        match job.fetched.awaited_shard() {
            Some(shard) => format!("bytes of {}", shard.location()),
            None => {
                let shard = self.pipeline.shard_of(job.fetched.plan.rows[0].row);
                format!("samples to be read and decoded, the first from {shard}")
            }
        }
    }
}
