//! The standard library's locks, without poisoning.
//!
//! parking_lot will not do: it lists sleeping threads in one table for the whole process, and a forked
//! child that starts threads of its own finds that table full of threads that are gone.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::time::Duration;

use crate::locks;

#[derive(Default)]
pub struct Mutex<T>(locks::Mutex<T>);

/// A held lock. The inner guard is `None` only inside the calls that release the lock for a while.
pub struct MutexGuard<'a, T>(&'a Mutex<T>, Option<locks::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(locks::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(self, Some(self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard(self, Some(self.0.try_lock().ok()?)))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> MutexGuard<'_, T> {
    /// Runs `work` without the lock.
    pub fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
        guard.1 = None;
        let result = work();
        *guard = guard.0.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.1.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.1.as_mut().expect("the lock is held")
    }
}

#[derive(Default)]
pub struct Condvar(locks::Condvar);

impl Condvar {
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.1 = guard.1.take().map(|held| self.0.wait(held).unwrap_or_else(PoisonError::into_inner));
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, time: Duration) {
        guard.1 = guard
            .1
            .take()
            .map(|held| self.0.wait_timeout(held, time).unwrap_or_else(PoisonError::into_inner).0);
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
