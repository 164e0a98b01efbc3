//! Stops long waits. A thread installs a check, and every wait in the crate polls it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError};

use crate::{Error, Result};

/// The longest that any wait goes without a check.
pub const SLICE: Duration = Duration::from_millis(40);

type Check = Rc<dyn Fn() -> bool>;

thread_local!(static CHECK: RefCell<Option<Check>> = const { RefCell::new(None) });

/// Runs `work`. Its waits on this thread fail as interrupted once `stop` returns true.
pub fn scope<T>(stop: impl Fn() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Check>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHECK.set(self.0.take());
        }
    }
    let _restore = Restore(CHECK.replace(Some(Rc::new(stop))));
    work()
}

/// Runs the clearing up that must be done even after an interrupt, but not for long.
pub fn briefly<T>(work: impl FnOnce() -> T) -> T {
    const LONGEST: Duration = Duration::from_secs(5);
    let start = Instant::now();
    scope(move || start.elapsed() > LONGEST, work)
}

pub fn check() -> Result<()> {
    match CHECK.with_borrow(Clone::clone) {
        Some(stop) if stop() => Err(Error::interrupted()),
        _ => Ok(()),
    }
}

pub fn sleep(time: Duration) -> Result<()> {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        std::thread::sleep(left.min(SLICE));
        check()?;
    }
    Ok(())
}

/// Returns the next message, or `None` once every sender is gone.
pub fn receive<T>(channel: &Receiver<T>) -> Result<Option<T>> {
    loop {
        match channel.recv_timeout(SLICE) {
            Ok(message) => return Ok(Some(message)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => check()?,
        }
    }
}
