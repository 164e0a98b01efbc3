//! The queue between a prefetcher's planner, its workers and its caller.
//!
//! A batch is *planned*, then *started*, then *ready*, and leaves in the order in which it was planned. A
//! worker takes the first task of the oldest batch that has one, or else starts the next batch if memory
//! admits it. The oldest batch is always admitted, however large. The lock is taken for each task, never for
//! each sample.
//!
//! What the batches are is left to an [`Assembly`], so that `tests/interleavings.rs` can run this very file.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use loader_base::error::guarded;
use loader_base::sync::{Condvar, Mutex, MutexGuard};
use loader_base::{Error, Result};

/// A worker stops looking for room by itself once the caller has taken nothing for this long.
const WATCH_TIME: Duration = Duration::from_secs(10);
/// A resting worker looks for room at intervals between these two.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(100);

/// Turns jobs into batches. Every method except `need` is called without the queue's lock.
pub trait Assembly {
    type Job;
    type Task;
    type Part;
    type Batch;
    type Workspace;

    fn workspace(&self) -> Self::Workspace;

    fn need(&self, job: &Self::Job) -> Need;

    /// Cuts a job into one or more tasks.
    fn split(&self, job: &Self::Job) -> Result<Vec<Self::Task>>;

    fn decode(
        &self,
        job: &Self::Job,
        task: Self::Task,
        workspace: &mut Self::Workspace,
    ) -> Result<Self::Part>;

    /// Returns the finished batch, and the bytes that it holds.
    fn finish(&self, job: &Self::Job, parts: Vec<Self::Part>) -> Result<(Self::Batch, u64)>;
}

/// The memory that a job will take, and the limits that apply to all started batches once it has joined them.
pub struct Need {
    pub bytes: u64,
    pub max_bytes: u64,
    pub max_batches: usize,
}

/// A finished batch, as the caller takes it from the queue.
pub struct Taken<B> {
    pub batch: B,
    pub planned: Instant,
}

pub struct Queue<J, T, P, B> {
    state: Mutex<State<J, T, P, B>>,
    is_stopped: AtomicBool,
    planner_may_go_on: Condvar,
    has_work: Condvar,
    is_ready: Condvar,
}

struct State<J, T, P, B> {
    planned: VecDeque<(J, Instant)>,
    /// The planner goes on once no more steps than this are waiting.
    low_water: usize,
    /// Why the planner stopped.
    failure: Option<Error>,
    /// The latest iteration that the caller has begun.
    opened: u64,
    started: VecDeque<Started<J, T, P, B>>,
    /// The number of batches that the caller has taken. A started batch's place in the queue is counted from it.
    taken: usize,
    last_taken: Instant,
    /// How many batches had started when memory last refused another.
    depth: usize,
    /// The workers that have nothing to do, and whether one of them will wake by itself.
    resting: usize,
    is_watched: bool,
    /// The number of callers that wait for a batch. Waking nobody would still cost a system call.
    waiting: usize,
}

struct Started<J, T, P, B> {
    planned: Instant,
    /// The bytes that the batch counts for in the memory limit.
    bytes: u64,
    stage: Stage<J, T, P, B>,
}

enum Stage<J, T, P, B> {
    /// The batch is being decoded. It has no tasks and no parts until it has been split.
    Decoding {
        job: Arc<J>,
        tasks: VecDeque<(usize, T)>,
        parts: Vec<Option<Result<P>>>,
    },
    Joining,
    Ready(Result<B>),
}

/// One task of the batch with this number.
struct Claim<J, T> {
    batch: usize,
    job: Arc<J>,
    index: usize,
    task: T,
}

type Guard<'a, J, T, P, B> = MutexGuard<'a, State<J, T, P, B>>;

impl<J, T, P, B> State<J, T, P, B> {
    fn batch(&mut self, number: usize) -> &mut Started<J, T, P, B> {
        &mut self.started[number - self.taken]
    }

    fn claim_task(&mut self) -> Option<Claim<J, T>> {
        (self.taken..).zip(&mut self.started).find_map(|(batch, started)| {
            let Stage::Decoding { job, tasks, .. } = &mut started.stage else { return None };
            tasks.pop_front().map(|(index, task)| Claim { batch, job: job.clone(), index, task })
        })
    }

    /// Returns the bytes that the next job needs, if there is one and it may start.
    fn admit(&mut self, need_of: impl Fn(&J) -> Need) -> Option<u64> {
        let need = need_of(&self.planned.front()?.0);
        let bytes = self.started.iter().fold(need.bytes, |sum, started| sum.saturating_add(started.bytes));
        let fits = self.started.len() < need.max_batches && bytes <= need.max_bytes;
        if fits || self.started.is_empty() {
            return Some(need.bytes);
        }
        self.depth = self.started.len();
        None
    }

    /// Stores the part that a task has made. After the batch's last task, it returns all parts.
    fn complete(&mut self, number: usize, index: usize, part: Result<P>) -> Option<Result<Vec<P>>> {
        let stage = &mut self.batch(number).stage;
        let Stage::Decoding { parts, .. } = stage else {
            unreachable!("a batch with a task is being decoded")
        };
        parts[index] = Some(part);
        if parts.iter().any(Option::is_none) {
            return None;
        }
        let parts = parts.drain(..).flatten().collect();
        *stage = Stage::Joining;
        Some(parts)
    }
}

impl<J, T, P, B> Queue<J, T, P, B> {
    /// Creates an empty queue for a caller that has begun this iteration.
    pub fn new(iteration: u64) -> Self {
        let state = State {
            planned: VecDeque::new(),
            low_water: 0,
            failure: None,
            opened: iteration,
            started: VecDeque::new(),
            taken: 0,
            last_taken: Instant::now(),
            depth: usize::MAX,
            resting: 0,
            is_watched: false,
            waiting: 0,
        };
        Self {
            state: Mutex::new(state),
            is_stopped: AtomicBool::new(false),
            planner_may_go_on: Condvar::default(),
            has_work: Condvar::default(),
            is_ready: Condvar::default(),
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    /// Ends every wait.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        // Taking the lock first ensures that no waiter has checked the flag and is about to sleep.
        drop(self.state.lock());
        for waiters in [&self.planner_may_go_on, &self.has_work, &self.is_ready] {
            waiters.notify_all();
        }
    }

    /// Lets the planner go on into an iteration that the caller has begun.
    pub fn open(&self, iteration: u64) {
        self.state.lock().opened = iteration;
        self.planner_may_go_on.notify_one();
    }

    /// Waits until more jobs are wanted, and returns how many steps may be planned. `allowed` works that out from the
    /// latest iteration that is open. Returns `None` once the queue is stopped.
    pub fn wait_for_room(&self, allowed: impl Fn(u64) -> u64) -> Option<u64> {
        let mut state = self.state.lock();
        while !self.is_stopped() {
            let steps = allowed(state.opened);
            if steps > 0 && state.failure.is_none() && state.planned.len() <= state.low_water {
                return Some(steps);
            }
            self.planner_may_go_on.wait(&mut state);
        }
        None
    }

    /// Adds planned jobs, or the error that comes after all earlier ones.
    pub fn push(&self, jobs: Result<Vec<J>>) {
        let mut state = self.state.lock();
        match jobs {
            Ok(jobs) => {
                let now = Instant::now();
                state.low_water = jobs.len();
                state.planned.extend(jobs.into_iter().map(|job| (job, now)));
                self.has_work.notify_all();
            }
            Err(error) => {
                state.failure = Some(error);
                self.is_ready.notify_all();
            }
        }
    }

    /// Runs a decoding thread until the queue is stopped.
    pub fn work<A: Assembly<Job = J, Task = T, Part = P, Batch = B>>(&self, assembly: &A) {
        let mut workspace = assembly.workspace();
        let mut state = self.state.lock();
        while !self.is_stopped() {
            if let Some(Claim { batch, job, index, task }) = state.claim_task() {
                let part = MutexGuard::unlocked(&mut state, || {
                    guarded(|| assembly.decode(&job, task, &mut workspace))
                });
                if let Some(parts) = state.complete(batch, index, part) {
                    // The job is moved into the closure, so its spans are freed as soon as the batch is finished.
                    let result =
                        MutexGuard::unlocked(&mut state, || guarded(move || assembly.finish(&job, parts?)));
                    self.deliver(&mut state, batch, result);
                }
            } else if let Some(bytes) = state.admit(|job| assembly.need(job)) {
                self.start_next(&mut state, bytes, assembly);
            } else {
                self.rest(&mut state);
            }
        }
    }

    fn start_next<A: Assembly<Job = J, Task = T>>(
        &self,
        state: &mut Guard<'_, J, T, P, B>,
        bytes: u64,
        assembly: &A,
    ) {
        let (job, planned) = state.planned.pop_front().expect("it has been admitted");
        let job = Arc::new(job);
        let number = state.taken + state.started.len();
        let stage = Stage::Decoding { job: job.clone(), tasks: VecDeque::new(), parts: Vec::new() };
        state.started.push_back(Started { planned, bytes, stage });
        if state.planned.len() == state.low_water {
            self.planner_may_go_on.notify_one();
        }
        if state.resting > 0 && state.admit(|job| assembly.need(job)).is_some() {
            self.has_work.notify_one();
        }

        match MutexGuard::unlocked(state, || guarded(|| assembly.split(&job))) {
            Ok(tasks) => {
                if tasks.len() > 1 {
                    self.has_work.notify_all();
                }
                let parts = tasks.iter().map(|_| None).collect();
                let tasks = tasks.into_iter().enumerate().collect();
                state.batch(number).stage = Stage::Decoding { job, tasks, parts };
            }
            Err(error) => self.deliver(state, number, Err(error)),
        }
    }

    fn deliver(&self, state: &mut State<J, T, P, B>, number: usize, result: Result<(B, u64)>) {
        let started = state.batch(number);
        started.bytes = result.as_ref().map_or(0, |(_, bytes)| *bytes);
        started.stage = Stage::Ready(result.map(|(batch, _)| batch));
        if number == state.taken && state.waiting > 0 {
            self.is_ready.notify_all();
        }
    }

    /// Waits for work. One resting worker looks for room now and then, so that the caller need not wake it.
    fn rest(&self, state: &mut Guard<'_, J, T, P, B>) {
        let quiet = state.last_taken.elapsed();
        state.resting += 1;
        if state.is_watched || quiet > WATCH_TIME {
            self.has_work.wait(state);
        } else {
            state.is_watched = true;
            self.has_work.wait_for(state, (quiet / 2).clamp(SHORTEST_NAP, LONGEST_NAP));
            state.is_watched = false;
        }
        state.resting -= 1;
    }

    /// Returns the next batch if it is ready and the lock is free.
    pub fn try_take(&self) -> Option<Result<Taken<B>>> {
        self.take_ready(&mut *self.state.try_lock()?)
    }

    /// Returns the next batch, unless it takes longer than `patience`.
    pub fn take(&self, patience: Duration) -> Option<Result<Taken<B>>> {
        let mut state = self.state.lock();
        let taken = self.take_ready(&mut state);
        if taken.is_some() || self.is_stopped() {
            return taken;
        }
        state.waiting += 1;
        self.is_ready.wait_for(&mut state, patience);
        state.waiting -= 1;
        self.take_ready(&mut state)
    }

    fn take_ready(&self, state: &mut State<J, T, P, B>) -> Option<Result<Taken<B>>> {
        let is_ready = |started: &Started<J, T, P, B>| matches!(started.stage, Stage::Ready(_));
        if state.started.is_empty() && state.planned.is_empty() {
            return state.failure.clone().map(Err);
        }
        state.started.front().filter(|front| is_ready(front))?;
        let Some(Started { planned, stage: Stage::Ready(result), .. }) = state.started.pop_front() else {
            return None;
        };
        state.taken += 1;
        state.last_taken = Instant::now();
        // Waking a thread is the larger part of the caller's wait for a batch that is ready.
        let is_well_ahead = state.started.get(state.depth / 2).is_some_and(is_ready);
        if state.resting > 0 && !(state.is_watched && is_well_ahead) {
            self.has_work.notify_one();
        }
        Some(result.map(|batch| Taken { batch, planned }))
    }

    /// Returns the job of the next batch, if that is being decoded.
    pub fn awaited(&self) -> Option<Arc<J>> {
        match &self.state.lock().started.front()?.stage {
            Stage::Decoding { job, .. } => Some(job.clone()),
            _ => None,
        }
    }
}
