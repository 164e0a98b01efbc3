//! The tokio runtime. It starts on first use and stops when its last lease is dropped, so that a
//! closed loader leaves no threads, and a forked child starts its own.

use std::pin::pin;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use loader_base::error::guarded;
use loader_base::process::{self, PerProcess};
use loader_base::sync::Mutex;
use loader_base::{Error, Result, error, interrupt};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;

const MIN_THREADS: usize = 2;
/// As many reads as this can be in flight on disks, which at half a megabyte each keeps any array busy.
const FILE_THREADS: usize = 64;

pub struct Net {
    pid: u32,
    runtime: Mutex<Option<Runtime>>,
}

/// Keeps the runtime, and so its connections, alive. It costs nothing until the runtime is used.
pub fn lease() -> Arc<Net> {
    static CURRENT: LazyLock<PerProcess<Mutex<Weak<Net>>>> = LazyLock::new(PerProcess::default);
    let current = CURRENT.get();
    let mut current = current.lock();
    current.upgrade().unwrap_or_else(|| {
        let net = Arc::new(Net { pid: std::process::id(), runtime: Mutex::new(None) });
        *current = Arc::downgrade(&net);
        net
    })
}

impl Net {
    fn handle(&self) -> Result<Handle> {
        let mut runtime = self.runtime.lock();
        if let Some(runtime) = &*runtime {
            return Ok(runtime.handle().clone());
        }
        let started = Builder::new_multi_thread()
            .worker_threads(process::default_threads().max(MIN_THREADS))
            .max_blocking_threads(FILE_THREADS)
            .thread_name("sl-io")
            .enable_all()
            .build()
            .map_err(|cause| Error::io("start", "the I/O threads", cause))?;
        Ok(runtime.insert(started).handle().clone())
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<AbortOnDrop<T>> {
        Ok(AbortOnDrop(self.handle()?.spawn(work)))
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        match self.runtime.get_mut().take() {
            Some(runtime) if self.pid != std::process::id() => std::mem::forget(runtime),
            Some(runtime) if Handle::try_current().is_ok() => runtime.shutdown_background(),
            // A read from a dead mount may never return.
            Some(runtime) => runtime.shutdown_timeout(Duration::from_millis(100)),
            None => {}
        }
    }
}

/// Work on the runtime, which stops when this is dropped.
pub struct AbortOnDrop<T>(JoinHandle<T>);

impl<T> AbortOnDrop<Result<T>> {
    pub fn wait(mut self) -> Result<T> {
        self.outcome()?
    }

    /// Waits for the work's result, which can be taken once. An interrupt ends only the wait, with the outer error.
    pub fn outcome(&mut self) -> Result<Result<T>> {
        block_on(async { Ok((&mut self.0).await.map_err(lost).flatten()) })
    }
}

impl<T> Drop for AbortOnDrop<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn lost(cause: tokio::task::JoinError) -> Error {
    if cause.is_cancelled() {
        Error::interrupted()
    } else {
        error!(Internal, "internal error ({cause}); please report it")
    }
}

/// Waits for `work` on a thread outside the runtime, heeding [`interrupt`].
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let net = lease();
    let (handle, mut work) = (net.handle()?, pin!(work));
    loop {
        match handle.block_on(async { tokio::time::timeout(interrupt::SLICE, &mut work).await }) {
            Ok(result) => return result,
            Err(_) => interrupt::check()?,
        }
    }
}

/// Runs file-system calls from asynchronous code.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(|| guarded(work)).await.map_err(lost)?
}
