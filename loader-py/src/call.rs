//! Calls into the core: without the GIL, open to Ctrl-C, with its warnings and errors made Python's.
//!
//! The core's threads take the GIL for callbacks, so a Python thread must release it while it waits for
//! them. Their warnings queue here until a Python thread comes by.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use loader_base::error::guarded;
use loader_base::process::PerProcess;
use loader_base::{Error, Kind, Result, interrupt, text};
use log::Log;
use pyo3::prelude::*;

const MOST_QUEUED: usize = 1000;

static WARNINGS: LazyLock<PerProcess<Mutex<Vec<String>>>> = LazyLock::new(PerProcess::default);
static HAS_WARNINGS: AtomicBool = AtomicBool::new(false);
static IS_COMMAND: AtomicBool = AtomicBool::new(false);

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        shardtool::Warnings.enabled(metadata)
    }

    fn log(&self, record: &log::Record<'_>) {
        if IS_COMMAND.load(Relaxed) {
            shardtool::Warnings.log(record);
        } else if self.enabled(record.metadata())
            && let Ok(mut queue) = WARNINGS.get().lock()
            && queue.len() < MOST_QUEUED
        {
            queue.push(text::printable(&record.args().to_string()).into_owned());
            HAS_WARNINGS.store(true, Relaxed);
        }
    }

    fn flush(&self) {}
}

pub fn install_logger() {
    let _ = log::set_logger(&Logger).map(|()| log::set_max_level(log::LevelFilter::Warn));
}

pub fn log_to_terminal() {
    IS_COMMAND.store(true, Relaxed);
}

pub fn pass_on_warnings(py: Python<'_>) -> PyResult<()> {
    if HAS_WARNINGS.load(Relaxed) && HAS_WARNINGS.swap(false, Relaxed) {
        let warnings = WARNINGS.get().lock().map(|mut queue| std::mem::take(&mut *queue)).unwrap_or_default();
        let logger = py.import("logging")?.call_method1("getLogger", ("shardline",))?;
        for warning in warnings {
            logger.call_method1("warning", (warning,))?;
        }
    }
    Ok(())
}

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    if let Some(raised) = std::error::Error::source(error).and_then(|source| source.downcast_ref::<PyErr>()) {
        let noted = raised.add_note(py, format!("It was raised in decoding {}.", error.place()));
        return noted.err().unwrap_or(raised.clone_ref(py));
    }
    let (module, name) = match error.kind() {
        Kind::Usage => ("builtins", "ValueError"),
        Kind::Sample | Kind::Rejected => ("shardline._errors", "BadSampleError"),
        Kind::Data => ("shardline._errors", "DataError"),
        Kind::NotFound => ("shardline._errors", "NotFoundError"),
        Kind::Denied => ("shardline._errors", "DeniedError"),
        Kind::Exists => ("shardline._errors", "ExistsError"),
        Kind::Storage => ("shardline._errors", "StorageError"),
        Kind::Interrupted => ("shardline._errors", "ClosedError"),
        Kind::Callback | Kind::Internal => ("shardline._errors", "ShardlineError"),
    };
    py.import(module)
        .and_then(|module| module.call_method1(name, (error.to_string(),)))
        .map_or_else(|failed| failed, PyErr::from_value)
}

fn check_interrupts(py: Python<'_>) -> PyResult<()> {
    py.check_signals()?;
    pass_on_warnings(py)
}

/// Runs `work` without the GIL, because it may wait.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let (result, signal) = py.detach(|| {
        let signal = Rc::new(RefCell::new(None));
        let (raised, looked) = (signal.clone(), Cell::new(Instant::now()));
        let stop = move || {
            if raised.borrow().is_none() && looked.get().elapsed() > interrupt::SLICE / 2 {
                let found = Python::try_attach(|py| check_interrupts(py).err());
                raised.replace(found.flatten());
                looked.set(Instant::now());
            }
            raised.borrow().is_some()
        };
        (interrupt::scope(stop, || guarded(work)), signal.take())
    });
    signal.map_or_else(|| pass_on_warnings(py), Err)?;
    result.map_err(|error| exception(py, &error))
}

/// Runs `work` with the GIL held, so it must be quick.
pub fn attached<T>(py: Python<'_>, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    let result = guarded(work);
    pass_on_warnings(py)?;
    result.map_err(|error| exception(py, &error))
}

/// Drops a value without the GIL, because dropping it may wait for its threads.
pub fn drop_detached<T: Send>(value: T) {
    Python::try_attach(|py| py.detach(|| drop(value)));
}

/// Reads what the package's own code has written as JSON.
pub fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|cause| loader_base::error!(Usage, "an argument is out of range: {cause}"))
}
