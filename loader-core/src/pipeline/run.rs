//! The threads of one run, and the queue between them.
//!
//! The planner adds steps. A worker takes the first task of the oldest batch that has one, or else
//! starts the next batch if there is room for it. The lock is taken for each task, never each sample.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};

use super::assemble::{Bench, Done, Task, Tools};
use super::{Batch, Course, Loader};
use crate::error::guarded;
use crate::fetch::Plan;
use crate::order::Cursor;
use crate::sync::{Condvar, Mutex, MutexGuard};
use crate::telemetry::span;
use crate::{Error, Result, interrupt, process};

/// The most batches that are read of an epoch which has not been asked for.
const PAST_THE_END: usize = 4;
/// A wait of this long is logged, and again each time that it doubles.
const STALL: Duration = Duration::from_secs(10);
/// A read from a dead mount may never return, and closing must.
const PATIENCE: Duration = Duration::from_millis(300);
/// A thread stops looking for room by itself once the caller has taken nothing for this long.
const WATCH: Duration = Duration::from_secs(10);

struct Shared {
    loader: Arc<Loader>,
    queue: Mutex<Queue>,
    stop: AtomicBool,
    /// The planner may go on.
    room: Condvar,
    work: Condvar,
    ready: Condvar,
}

struct Queue {
    planned: VecDeque<(Plan, Instant)>,
    /// Why the planner stopped.
    failure: Option<Error>,
    started: VecDeque<Started>,
    /// The batches that have left, by which a started one is found again.
    taken: usize,
    /// The latest iteration that the caller has begun.
    opened: u64,
    /// The planner goes on once no more steps than this are waiting.
    low_water: usize,
    depth: usize,
    /// The workers that have nothing to do, and whether one of them will wake by itself.
    resting: usize,
    is_watched: bool,
    last_taken: Instant,
}

struct Started {
    /// Dropped when the batch is done, which frees its spans.
    plan: Option<Arc<Plan>>,
    planned: Instant,
    todo: VecDeque<(usize, Task)>,
    done: Vec<Option<Result<Done>>>,
    result: Option<Result<(Batch, f64)>>,
}

/// Dropping it stops its threads.
pub struct Run {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// Hangs up when the last thread ends.
    alive: Receiver<()>,
    pid: u32,
}

impl Run {
    pub fn start(loader: &Arc<Loader>, at: Cursor) -> Result<Self> {
        // Until one batch has been seen, the size of whole images, or of streamed samples, is only a guess.
        let is_guess = loader.decoder.is_heavy()
            && loader.decoder.strides().next().is_none()
            && !loader.settings.undecoded;
        let depth = if is_guess || matches!(loader.course, Course::Streamed(..)) {
            1
        } else {
            loader.budget.depth(0)
        };
        let (planned, started) = Default::default();
        let queue = Mutex::new(Queue {
            planned,
            failure: None,
            started,
            taken: 0,
            opened: at.iteration,
            low_water: 0,
            depth,
            resting: 0,
            is_watched: false,
            last_taken: Instant::now(),
        });
        let (stop, room, work, ready) = Default::default();
        let shared = Arc::new(Shared { loader: loader.clone(), queue, stop, room, work, ready });
        let (living, alive) = bounded(0);
        let mut run = Self { shared, threads: Vec::new(), alive, pid: std::process::id() };
        for number in 0..=loader.threads {
            let (shared, living) = (Arc::clone(&run.shared), living.clone());
            run.threads.push(process::spawn(if number == 0 { "plan" } else { "decode" }, move || {
                process::yield_to_the_trainer();
                let watched = shared.clone();
                interrupt::scope(
                    move || watched.stop.load(Relaxed),
                    || if number == 0 { shared.plan(at) } else { shared.work() },
                );
                drop((shared, living));
            })?);
        }
        Ok(run)
    }

    /// Lets the run go on into an iteration that the caller has begun.
    pub fn open(&self, iteration: u64) {
        self.shared.queue.lock().opened = iteration;
        self.shared.room.notify_one();
    }

    /// The next batch, if it is there already.
    pub fn try_next(&self) -> Option<Result<Batch>> {
        self.shared.take(&mut *self.shared.queue.try_lock()?, None)
    }

    pub fn next(&self) -> Result<Batch> {
        let (start, mut stall, _span) = (Instant::now(), STALL, span!("wait"));
        loop {
            let mut queue = self.shared.queue.lock();
            for may_wait in [true, false] {
                if let Some(batch) = self.shared.take(&mut queue, Some(start)) {
                    return batch;
                }
                if may_wait {
                    self.shared.ready.wait_for(&mut queue, interrupt::SLICE);
                }
            }
            if start.elapsed() > stall {
                log::warn!(
                    "the next batch has taken {} s, and is waiting for {}",
                    stall.as_secs(),
                    self.shared.stuck_on(&queue)
                );
                stall *= 2;
            }
            drop(queue);
            if self.shared.stop.load(Relaxed) {
                return Err(Error::interrupted());
            }
            interrupt::check()?;
        }
    }

    /// Ends the threads' work, and any wait in [`next`](Self::next).
    pub fn stop(&self) {
        if self.pid == std::process::id() {
            self.shared.stop.store(true, Relaxed);
            drop(self.shared.queue.lock());
            for waiters in [&self.shared.room, &self.shared.work, &self.shared.ready] {
                waiters.notify_all();
            }
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // A forked child has none of the threads, and must not touch the locks that they may hold.
        if self.pid != std::process::id() {
            return std::mem::forget((
                std::mem::take(&mut self.threads),
                self.shared.clone(),
                self.alive.clone(),
            ));
        }
        self.stop();
        if self.alive.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Disconnected) {
            self.threads.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

impl Shared {
    fn take(&self, queue: &mut Queue, waiting_since: Option<Instant>) -> Option<Result<Batch>> {
        let Some(front) = queue.started.front_mut() else {
            return queue.failure.clone().filter(|_| queue.planned.is_empty()).map(Err);
        };
        let (result, planned) = (front.result.take()?, front.planned);
        queue.started.pop_front();
        (queue.taken, queue.last_taken) = (queue.taken + 1, Instant::now());
        // Waking a thread is the larger part of the caller's wait for a batch that is ready.
        let is_ahead = queue.started.get(queue.depth / 2).is_some_and(|it| it.result.is_some());
        if queue.resting > 0 && !(queue.is_watched && is_ahead) {
            self.work.notify_one();
        }
        Some(result.map(|(mut batch, storage_share)| {
            if let Some(start) = waiting_since {
                // Until a step is planned, it waits for an index or a stream.
                let unplanned = planned.saturating_duration_since(start);
                batch.storage_wait =
                    unplanned + start.elapsed().saturating_sub(unplanned).mul_f64(storage_share);
            }
            batch
        }))
    }

    fn stuck_on(&self, queue: &Queue) -> String {
        match (queue.started.front().and_then(|front| front.plan.as_ref()), &self.loader.course) {
            (Some(plan), course) => match plan.awaited() {
                Some(shard) => format!("bytes of {}", shard.location()),
                None => format!(
                    "samples to be read and decoded, the first from {}",
                    course.shard_of(plan.rows[0])
                ),
            },
            (None, Course::Indexed(..)) => "the shards and their indexes to open".into(),
            (None, Course::Streamed(..)) => "the streamed shards".into(),
        }
    }

    fn plan(&self, at: Cursor) {
        let loader = &self.loader;
        let mut feeder = loader.course.feeder(at, loader.budget.spans(), loader.local.get().meter.clone());
        let endless = loader.settings.batching.steps.is_some();
        // Starting a stream early would run its commands for an epoch that may never come.
        let early = if matches!(loader.course, Course::Indexed(..)) {
            PAST_THE_END.min(loader.budget.depth(0)) as u64
        } else {
            0
        };
        let mut queue = self.queue.lock();
        while !self.stop.load(Relaxed) && queue.failure.is_none() {
            let Cursor { iteration, step, .. } = feeder.at();
            let most = match iteration.saturating_sub(queue.opened) {
                _ if endless => u64::MAX,
                0 => u64::MAX,
                1 => early.saturating_sub(step),
                _ => 0,
            };
            if most == 0 || queue.planned.len() > queue.low_water {
                self.room.wait(&mut queue);
                continue;
            }
            match MutexGuard::unlocked(&mut queue, || guarded(|| feeder.plan(most as usize))) {
                Ok(plans) => {
                    let now = Instant::now();
                    queue.low_water = plans.len();
                    queue.planned.extend(plans.into_iter().map(|plan| (plan, now)));
                    self.work.notify_all();
                }
                Err(error) => {
                    queue.failure = Some(error);
                    self.ready.notify_all();
                }
            }
        }
        // Steps that were planned before a failure still need their fetches.
        while !self.stop.load(Relaxed) {
            self.room.wait(&mut queue);
        }
    }

    fn work(&self) {
        let loader = &self.loader;
        let decoder = if loader.settings.undecoded { &loader.whole } else { &loader.decoder };
        let (bench, mut tools) = (&Bench::new(loader, decoder, loader.settings.skip), Tools::default());
        let mut queue = self.queue.lock();
        while !self.stop.load(Relaxed) {
            let taken = queue.taken;
            let mut started = (taken..).zip(&mut queue.started);
            if let Some((number, (at, task), plan)) =
                started.find_map(|(number, it)| Some((number, it.todo.pop_front()?, it.plan.clone()?)))
            {
                let done = MutexGuard::unlocked(&mut queue, || {
                    let _span = span!("decode", step = plan.at.step);
                    guarded(|| bench.work(&plan, task, &mut tools))
                });
                let batch = queue.batch(number);
                batch.done[at] = Some(done);
                if batch.done.iter().all(Option::is_some) {
                    let done: Result<Vec<_>> = batch.done.drain(..).flatten().collect();
                    batch.plan = None;
                    let result =
                        MutexGuard::unlocked(&mut queue, || guarded(move || bench.finish(&plan, done?)));
                    self.deliver(&mut queue, number, result);
                }
            } else if queue.started.len() < queue.depth
                && let Some((plan, planned)) = queue.planned.pop_front()
            {
                self.begin(&mut queue, bench, Arc::new(plan), planned);
            } else {
                self.rest(&mut queue);
            }
        }
    }

    /// One resting worker looks for room now and then, so that the caller need not wake it.
    fn rest(&self, queue: &mut MutexGuard<'_, Queue>) {
        let quiet = queue.last_taken.elapsed();
        queue.resting += 1;
        if queue.is_watched || quiet > WATCH {
            self.work.wait(queue);
        } else {
            queue.is_watched = true;
            self.work
                .wait_for(queue, (quiet / 2).clamp(Duration::from_millis(1), Duration::from_millis(100)));
            queue.is_watched = false;
            if queue.resting > 1 && queue.started.len() < queue.depth && !queue.planned.is_empty() {
                self.work.notify_one();
            }
        }
        queue.resting -= 1;
    }

    fn begin(&self, queue: &mut MutexGuard<'_, Queue>, bench: &Bench<'_>, plan: Arc<Plan>, planned: Instant) {
        if queue.planned.len() == queue.low_water {
            self.room.notify_one();
        }
        let number = queue.taken + queue.started.len();
        queue.started.push_back(Started {
            plan: Some(plan.clone()),
            planned,
            todo: VecDeque::new(),
            done: Vec::new(),
            result: None,
        });
        match MutexGuard::unlocked(queue, || guarded(|| bench.tasks(&plan, self.loader.threads))) {
            Ok(tasks) => {
                if tasks.len() > 1 {
                    self.work.notify_all();
                }
                let batch = queue.batch(number);
                batch.done.resize_with(tasks.len(), || None);
                batch.todo = tasks.into_iter().enumerate().collect();
            }
            Err(error) => self.deliver(queue, number, Err(error)),
        }
    }

    fn deliver(&self, queue: &mut Queue, number: usize, result: Result<(Batch, f64)>) {
        if let Ok((batch, _)) = &result {
            let depth =
                self.loader.budget.depth(batch.columns.iter().map(|(_, column)| column.bytes() as u64).sum());
            if depth > std::mem::replace(&mut queue.depth, depth) {
                self.work.notify_all();
            }
        }
        queue.batch(number).result = Some(result);
        if number == queue.taken {
            self.ready.notify_all();
        }
    }
}

impl Queue {
    fn batch(&mut self, number: usize) -> &mut Started {
        &mut self.started[number - self.taken]
    }
}
