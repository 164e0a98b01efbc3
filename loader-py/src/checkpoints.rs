//! Staged checkpoints. Names and runs cross as text, which ranks can send each other.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use loader_base::sync::Mutex;
use loader_base::{Result, ensure, error};
use loader_checkpoint::{Name, RunId};
use loader_store::{Location, Locator, StorageOptions};
use pyo3::prelude::*;

use crate::call::{detached, drop_detached};

#[pyclass(frozen, module = "shardline._native")]
pub struct CheckpointPlace(loader_checkpoint::Place);

#[pyclass(frozen, module = "shardline._native")]
pub struct Checkpoints {
    open: Mutex<Option<Arc<loader_checkpoint::Checkpoints>>>,
    pid: u32,
}

/// `CheckpointSettings` of `_native.pyi`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    rank: u64,
    world_size: u64,
    keep: Option<usize>,
    rate: Option<u64>,
    staging_size: Option<u64>,
}

fn parsed(name: &str) -> Result<Name> {
    Name::parse(name).ok_or_else(|| error!(Internal, "{name} names no checkpoint"))
}

#[pymethods]
impl CheckpointPlace {
    #[new]
    fn new(
        py: Python<'_>,
        destination: &str,
        staging: PathBuf,
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        detached(py, || {
            let destination = Locator::new(StorageOptions::new(options)?).parse(destination)?;
            let staging = Location::local(&staging)?;
            loader_checkpoint::Place::new(destination, staging.path().unwrap_or(Path::new("."))).map(Self)
        })
    }

    /// Returns the name and step of each checkpoint, newest first.
    fn whole(&self, py: Python<'_>) -> PyResult<Vec<(String, u64)>> {
        detached(py, || Ok(self.0.whole()?.iter().map(|name| (name.to_string(), name.step)).collect()))
    }

    fn finish_drains(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.finish_drains())
    }

    fn next_run(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || self.0.next_run().map(|run| run.to_string()))
    }

    fn start(&self, py: Python<'_>, run: &str, settings: Settings) -> PyResult<Checkpoints> {
        let Settings { rank, world_size, keep, rate, staging_size } = settings;
        let keep = keep.unwrap_or(usize::MAX);
        let is_short_of_data = loader_core::driver::is_any_short_of_data;
        let settings = loader_checkpoint::Settings {
            rank,
            world_size,
            keep,
            bytes_per_s: rate,
            staging_size,
            is_short_of_data,
        };
        detached(py, || {
            let run = RunId::parse(run).ok_or_else(|| error!(Internal, "{run} names no run"))?;
            let started = loader_checkpoint::Checkpoints::start(self.0.clone(), run, settings)?;
            Ok(Checkpoints { open: Mutex::new(Some(Arc::new(started))), pid: std::process::id() })
        })
    }
}

impl Checkpoints {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&loader_checkpoint::Checkpoints) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || {
            ensure!(self.pid == std::process::id(), Usage, "Checkpoints cannot be used after a fork");
            let open = self.open.lock().clone();
            work(&*open.ok_or_else(|| error!(Usage, "these Checkpoints are closed"))?)
        })
    }
}

#[pymethods]
impl Checkpoints {
    /// Returns the step and the save time of the newest checkpoint that is known to exist.
    fn durable(&self, py: Python<'_>) -> PyResult<Option<(u64, u64)>> {
        self.with(py, |core| Ok(core.durable().map(|it| (it.step, it.saved_at))))
    }

    fn begin(&self, py: Python<'_>, step: u64) -> PyResult<(String, PathBuf)> {
        self.with(py, |core| core.begin(step).map(|(name, folder)| (name.to_string(), folder)))
    }

    fn finish(&self, py: Python<'_>, name: &str, state: Option<String>) -> PyResult<()> {
        self.with(py, |core| core.finish(parsed(name)?, state))
    }

    fn abandon(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.with(py, |core| parsed(name).map(|name| core.abandon(name)))
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, loader_checkpoint::Checkpoints::wait)
    }

    fn confirm(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, loader_checkpoint::Checkpoints::confirm)
    }

    /// Returns the checkpoint's local folder, the loader's state, and the time of the save.
    fn fetch(
        &self,
        py: Python<'_>,
        name: &str,
        wants_state: bool,
    ) -> PyResult<(PathBuf, Option<String>, u64)> {
        self.with(py, |core| {
            core.fetch(parsed(name)?, wants_state).map(|it| (it.folder, it.state, it.saved_at))
        })
    }

    fn distrust(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.with(py, |core| parsed(name).map(|name| core.distrust(name)))
    }

    fn adopt(&self, py: Python<'_>, name: &str, saved_at: u64, newest: &str) -> PyResult<()> {
        self.with(py, |core| {
            core.adopt(parsed(name)?, saved_at, parsed(newest)?);
            Ok(())
        })
    }

    fn close(&self) {
        if self.pid == std::process::id() {
            let open = self.open.lock().take();
            drop_detached(open);
        }
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        self.close();
        // A forked child has none of the threads to wait for.
        std::mem::forget(self.open.get_mut().take());
    }
}
