//! `pack`, `index` and `verify`, in pieces that a cluster can share out.

use loader_base::sync::Mutex;
use loader_base::{Result, error};
use loader_store::{Locator, StorageOptions};
use pyo3::prelude::*;
use pythonize::pythonize;
use serde_json::json;
use shardtool::write::pack::{PackJob, Task, Written};
use shardtool::{keywords, review, write};

use crate::call::from_json;

/// Runs work whose advice names the command's flags, which are keywords for the caller.
fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    crate::call::detached(py, || work().map_err(keywords::with_keywords))
}

#[pyfunction]
pub fn index(
    py: Python<'_>,
    sources: Vec<String>,
    output: Option<String>,
    overwrite: bool,
    columns: Vec<String>,
    storage: Vec<(String, String)>,
    part: Option<(usize, usize)>,
) -> PyResult<Bound<'_, PyAny>> {
    let indexed = detached(py, || {
        let mut locator = Locator::new(StorageOptions::new(storage)?);
        let output = output.map(|output| locator.parse(&output)).transpose()?;
        let options = write::index::Options { output, overwrite, columns, part };
        write::index::index(&sources, &mut locator, &options, &())
    })?;
    Ok(pythonize(py, &indexed)?)
}

/// Faults are listed in the result, and are no error.
#[pyfunction]
pub fn verify(
    py: Python<'_>,
    sources: Vec<String>,
    decode: bool,
    storage: Vec<(String, String)>,
    part: (usize, usize),
) -> PyResult<Bound<'_, PyAny>> {
    let verified = detached(py, || {
        let stream = shardtool::open::streamed(&sources, StorageOptions::new(storage)?)?;
        review::verify::verify(&stream, part, decode, &())
    })?;
    Ok(pythonize(py, &verified)?)
}

#[pyclass(frozen, module = "shardline._native")]
pub struct Packing {
    job: Mutex<Option<PackJob>>,
    /// The storage options that its tasks need.
    #[pyo3(get)]
    storage: Vec<(String, String)>,
}

impl Packing {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut PackJob) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || work(self.job.lock().as_mut().ok_or_else(|| error!(Usage, "the pack has ended"))?))
    }

    fn take(&self) -> Option<PackJob> {
        self.job.lock().take()
    }
}

#[pymethods]
impl Packing {
    #[new]
    fn plan(
        py: Python<'_>,
        source: &str,
        destination: &str,
        given: Vec<keywords::Keyword>,
    ) -> PyResult<Self> {
        detached(py, || {
            let pack = keywords::pack(source, destination, &given)?;
            Ok(Self { job: Mutex::new(Some(pack.plan(&())?)), storage: pack.storage_options()? })
        })
    }

    fn surveys(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.with(py, |job| job.surveys())
    }

    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |job| job.settle(&()))
    }

    fn tasks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.with(py, |job| Ok(job.tasks()))
    }

    fn task(&self, py: Python<'_>, number: usize) -> PyResult<String> {
        self.with(py, |job| {
            Ok(serde_json::to_string(&job.task(number)?).expect("a task holds only text and numbers"))
        })
    }

    #[staticmethod]
    fn run(py: Python<'_>, task: &str, threads: usize, options: Vec<(String, String)>) -> PyResult<String> {
        detached(py, || {
            let mut locator = Locator::new(StorageOptions::new(options)?);
            Ok(json!(from_json::<Task>(task)?.run(&mut locator, threads)?).to_string())
        })
    }

    /// Publishes the dataset, given the results of the tasks.
    fn finish<'py>(&self, py: Python<'py>, results: Vec<String>) -> PyResult<Bound<'py, PyAny>> {
        let packed = detached(py, || {
            let mut job = self.take().ok_or_else(|| error!(Usage, "the pack has ended"))?;
            for result in &results {
                job.record(from_json::<Written>(result)?);
            }
            job.finish(&())
        })?;
        Ok(pythonize(py, &packed)?)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}
