//! The commands, in pieces that a cluster can share out. Options are `shardtool`'s own words.

use std::ffi::OsString;
use std::sync::{Mutex, PoisonError};

use loader_core::store::{Locator, StorageOptions};
use loader_core::write::pack::{Job, ShardTask, Written};
use loader_core::{Result, error};
use pyo3::prelude::*;
use serde_json::json;

use crate::call::{detached, from_json};

/// Runs a subcommand, and gives its JSON even if that lists faults.
#[pyfunction]
pub fn call(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<String> {
    detached(py, || shardtool::call(arguments))
}

#[pyclass(frozen, module = "shardline._native")]
pub struct Packing(Mutex<Option<Job>>);

impl Packing {
    fn with<T>(&self, work: impl FnOnce(&Job) -> Result<T>) -> Result<T> {
        work(
            self.0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .as_ref()
                .ok_or_else(|| error!(Usage, "the pack has ended"))?,
        )
    }

    fn take(&self) -> Option<Job> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

#[pymethods]
impl Packing {
    #[new]
    fn plan(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<Self> {
        detached(py, || shardtool::plan_pack(arguments).map(|job| Self(Mutex::new(Some(job)))))
    }

    fn missing(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        detached(py, || self.with(|job| Ok(job.missing())))
    }

    fn task(&self, py: Python<'_>, shard: usize) -> PyResult<String> {
        detached(py, || {
            self.with(|job| {
                Ok(serde_json::to_string(&job.task(shard)?).expect("a task holds only text and numbers"))
            })
        })
    }

    #[staticmethod]
    fn run(py: Python<'_>, task: &str, options: Vec<(String, String)>) -> PyResult<String> {
        detached(py, || {
            Ok(json!(from_json::<ShardTask>(task)?.run(&mut Locator::new(StorageOptions::new(options)?))?)
                .to_string())
        })
    }

    /// Publishes the dataset, given the result of each missing shard's task in order.
    fn finish(&self, py: Python<'_>, results: Vec<String>) -> PyResult<String> {
        detached(py, || {
            let written = results.iter().map(|result| from_json::<Written>(result)).collect::<Result<_>>()?;
            Ok(json!(self.take().ok_or_else(|| error!(Usage, "the pack has ended"))?.finish(written)?)
                .to_string())
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}
