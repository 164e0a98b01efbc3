//! Blocking work on several threads, with results in order.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam::channel::{Sender, bounded, unbounded};

use crate::error::guarded;
use crate::sync::Mutex;
use crate::{Error, Result, interrupt};

/// Limits the items that wait, because each has a channel of about a kilobyte.
const MAX_AHEAD: usize = 1 << 14;

/// Returns the number of threads for work that mostly waits on storage.
pub fn io_threads() -> usize {
    (crate::process::cores() * 2).clamp(4, 32)
}

/// Returns the number of threads for small reads from many shards. Each remote read is a round trip.
pub fn read_threads(is_local: bool) -> usize {
    const REMOTE_THREADS: usize = 32;
    if is_local { io_threads() } else { REMOTE_THREADS }
}

/// Hands `take` the result of `work` on each item, in order. At most twice `threads` results exist
/// at once, and the first error stops the rest.
pub fn ordered<I: Send, O: Send>(
    items: impl IntoIterator<Item = I>,
    threads: usize,
    work: impl Fn(I) -> Result<O> + Sync,
    take: impl FnMut(O) -> Result<()>,
) -> Result<()> {
    run(items, threads, 2 * threads, work, take)
}

/// Runs `work` on each item, and passes the results to `take` in order. `ahead` is how many items may be begun before the
/// first of them is taken.
fn run<I: Send, O: Send>(
    items: impl IntoIterator<Item = I>,
    threads: usize,
    ahead: usize,
    work: impl Fn(I) -> Result<O> + Sync,
    mut take: impl FnMut(O) -> Result<()>,
) -> Result<()> {
    let (results, work) = (RefCell::new(VecDeque::new()), &work);
    let mut jobs = items.into_iter().map(|item| -> Job<'_> {
        let result = Arc::new(Mutex::new(None));
        results.borrow_mut().push_back(result.clone());
        Box::new(move || work(item).map(|value| *result.lock() = Some(value)))
    });
    run_jobs(&mut jobs, threads, ahead, &mut || {
        let value = results.borrow_mut().pop_front().and_then(|result| result.lock().take());
        take(value.expect("the job has left its result"))
    })
}

type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// Calls `on_done` for each job that has succeeded, in order. It is not generic, so its channels are compiled only once.
fn run_jobs(
    items: &mut dyn Iterator<Item = Job<'_>>,
    threads: usize,
    ahead: usize,
    on_done: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    let (jobs, queue) = unbounded::<(Job<'_>, Sender<Result<()>>)>();
    let serve = || {
        let stop = stop.clone();
        interrupt::scope(
            move || stop.load(Ordering::Relaxed),
            || {
                for (item, reply) in &queue {
                    let _ = reply.send(interrupt::check().and_then(|()| guarded(item)));
                }
            },
        );
    };
    std::thread::scope(|scope| {
        let (jobs, mut items) = (jobs, items.fuse());
        let (mut replies, mut started) = (VecDeque::new(), 0);
        let mut drive = || loop {
            for item in items.by_ref().take(ahead - replies.len()) {
                if started < threads {
                    let thread = std::thread::Builder::new().spawn_scoped(scope, serve);
                    thread.map_err(|cause| Error::io("start", "a thread", cause))?;
                    started += 1;
                }
                let (reply, answer) = bounded(1);
                let _ = jobs.send((item, reply));
                replies.push_back(answer);
            }
            let Some(answer) = replies.pop_front() else { return Ok(()) };
            interrupt::check()?;
            interrupt::receive(&answer)?.ok_or_else(Error::interrupted)??;
            on_done()?;
        };
        let result = drive();
        stop.store(true, Ordering::Relaxed);
        result
    })
}

/// Returns the result of `work` on each item. One slow item holds up no others.
pub fn map<I: Send, O: Send>(
    items: impl IntoIterator<Item = I>,
    threads: usize,
    work: impl Fn(I) -> Result<O> + Sync,
) -> Result<Vec<O>> {
    let mut results = Vec::new();
    run(items, threads, MAX_AHEAD, work, |result| {
        results.push(result);
        Ok(())
    })?;
    Ok(results)
}
