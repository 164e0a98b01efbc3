//! Calls from the core's threads into Python, which FFmpeg and the fields that are written in Python need.

use std::io::{Read, Seek, SeekFrom};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use loader_base::process::PerProcess;
use loader_base::sync::Mutex;
use loader_base::{Error, Kind, Result, error, interrupt};
use loader_format::recording::Input;
use pyo3::ffi;
use pyo3::prelude::*;

/// Python waits this long at its exit for the calls that are still running.
const LONGEST_WAIT_AT_EXIT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Calls {
    running: AtomicUsize,
    are_refused: AtomicBool,
}

static CALLS: LazyLock<PerProcess<Calls>> = LazyLock::new(PerProcess::default);

/// Runs `work` with the GIL, unless Python has begun to exit.
pub fn attach<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    struct Running<'a>(&'a Calls);
    impl Drop for Running<'_> {
        fn drop(&mut self) {
            self.0.running.fetch_sub(1, SeqCst);
        }
    }
    let calls = CALLS.get();
    calls.running.fetch_add(1, SeqCst);
    let _running = Running(&calls);
    if calls.are_refused.load(SeqCst) { None } else { Python::try_attach(work) }
}

/// Refuses further calls and waits for the others. Python would end their threads in the middle of our code.
#[pyfunction]
pub fn end_callbacks(py: Python<'_>) {
    let (calls, start) = (CALLS.get(), Instant::now());
    calls.are_refused.store(true, SeqCst);
    py.detach(|| {
        while calls.running.load(SeqCst) > 0 && start.elapsed() < LONGEST_WAIT_AT_EXIT {
            thread::sleep(Duration::from_millis(2));
        }
    });
}

/// Keeps Python's state of a thread between calls, so that a `threading.local` lasts as long as the thread.
pub struct KeptThread(Option<(ThreadId, ffi::PyGILState_STATE)>);

#[allow(unsafe_code)]
impl Default for KeptThread {
    fn default() -> Self {
        // SAFETY: the GIL is held, so this only adds one to the thread's count, which `drop` takes back.
        Self(attach(|_| (thread::current().id(), unsafe { ffi::PyGILState_Ensure() })))
    }
}

#[allow(unsafe_code)]
impl Drop for KeptThread {
    fn drop(&mut self) {
        if let Some((_, state)) = self.0.filter(|(owner, _)| *owner == thread::current().id()) {
            // SAFETY: this thread got the state while it held the GIL, as it does again now.
            attach(|_| unsafe { ffi::PyGILState_Release(state) });
        }
    }
}

/// Holds why an input could not be read. FFmpeg would take that for damage, or for the end.
pub type Failure = Arc<OnceLock<Error>>;

/// An input of the core as a file object. After a failure it seems to have ended.
#[pyclass(frozen, module = "shardline._native")]
pub struct InputFile {
    input: Mutex<Box<dyn Input>>,
    failure: Failure,
}

impl InputFile {
    pub fn new(input: Box<dyn Input>, failure: &Failure) -> Self {
        Self { input: Mutex::new(input), failure: failure.clone() }
    }
}

#[pymethods]
impl InputFile {
    fn read(&self, py: Python<'_>, size: u64) -> Vec<u8> {
        py.detach(|| {
            let mut bytes = Vec::new();
            let read = interrupt::check().and_then(|()| {
                let outcome = self.input.lock().by_ref().take(size).read_to_end(&mut bytes);
                outcome.map_err(|cause| Error::io("read", "it", cause))
            });
            if let Err(error) = read {
                self.failure.get_or_init(|| error);
            }
            bytes
        })
    }

    /// Returns -1 for a place before the start, which FFmpeg takes as an error.
    #[pyo3(signature = (offset, whence = 0))]
    fn seek(&self, offset: i64, whence: u8) -> i64 {
        let to = match whence {
            0 => u64::try_from(offset).ok().map(SeekFrom::Start),
            1 => Some(SeekFrom::Current(offset)),
            _ => Some(SeekFrom::End(offset)),
        };
        to.and_then(|to| self.input.lock().seek(to).ok()).map_or(-1, |position| position as i64)
    }

    fn tell(&self) -> i64 {
        self.seek(0, 1)
    }
}

/// Turns an exception into an error of the core. One that is not ours is kept, to be raised again.
fn error_of(py: Python<'_>, raised: PyErr) -> Error {
    let is = |name: &str| {
        let class = py.import("shardline._errors").and_then(|errors| errors.getattr(name));
        class.is_ok_and(|class| raised.is_instance(py, &class))
    };
    let text = raised.value(py).to_string();
    if is("Skip") {
        error!(Rejected, "it raised Skip{}", if text.is_empty() { text } else { format!(" ({text})") })
    } else if is("DataError") {
        Error::new(if is("BadSampleError") { Kind::Sample } else { Kind::Data }, text)
    } else {
        error!(Callback, "decoding it raised {raised}").caused_by(raised)
    }
}

/// Runs Python code that may read inputs with this `failure`.
pub fn in_python<T>(failure: &Failure, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    let outcome = attach(|py| work(py).map_err(|raised| error_of(py, raised)));
    failure.get().cloned().map_or(outcome.unwrap_or_else(|| Err(Error::interrupted())), Err)
}
