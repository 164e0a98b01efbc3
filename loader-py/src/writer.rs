//! Writes shards.

use std::sync::{Mutex, PoisonError};

use loader_core::store::{Locator, StorageOptions};
use loader_core::{Result, error, write};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::call::detached;

#[pyclass(frozen, module = "shardline._native")]
pub struct Writer {
    open: Mutex<Option<write::Writer>>,
    pid: u32,
}

impl Writer {
    fn with<T>(&self, work: impl FnOnce(&mut Option<write::Writer>) -> Result<T>) -> Result<T> {
        if self.pid != std::process::id() {
            return Err(error!(
                Usage,
                "a Writer cannot be used after a fork; send samples to the process that made it"
            ));
        }
        work(&mut self.open.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        py: Python<'_>,
        destination: &str,
        shard_size: u64,
        overwrite: bool,
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let writer = detached(py, || {
            write::Writer::new(
                &Locator::new(StorageOptions::new(options)?).parse(destination)?,
                shard_size,
                overwrite,
            )
        })?;
        Ok(Self { open: Mutex::new(Some(writer)), pid: std::process::id() })
    }

    fn write(&self, py: Python<'_>, key: &[u8], members: Vec<(String, PyBackedBytes)>) -> PyResult<()> {
        let members: Vec<(&str, &[u8])> =
            members.iter().map(|(extension, data)| (&**extension, &**data)).collect();
        detached(py, || {
            self.with(|open| {
                open.as_mut().ok_or_else(|| error!(Usage, "the Writer is closed"))?.write(key, &members)
            })
        })
    }

    fn finish(&self, py: Python<'_>, classes: Option<Vec<String>>) -> PyResult<()> {
        detached(py, || self.with(|open| open.take().map_or(Ok(()), |writer| writer.finish(classes))))
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.with(|open| open.take().map_or(Ok(()), write::Writer::abandon)))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // A forked child must not remove the file that its parent is writing.
        if self.pid != std::process::id() {
            std::mem::forget(std::mem::take(&mut self.open));
        }
    }
}
