//! The core's pipeline, which can make any step, and its prefetchers.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loader_base::ring::PinnedBuffer;
use loader_base::stats::Waits;
use loader_base::{Result, error, text};
use loader_core::driver::{self, PortionHeader};
use loader_core::order;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::batch::{Batch, Row};
use crate::buffer::{Buffer, bytes_of};
use crate::call::{attached, detached, drop_detached, from_json};
use crate::data::Data;
use crate::settings::{self, Settings};
use crate::stats::Report;

#[pyclass(frozen, eq, module = "shardline._native")]
#[derive(PartialEq)]
pub struct Cursor(pub order::Cursor);

#[pymethods]
impl Cursor {
    /// Rebuilds a cursor for pickle. Nothing else makes one in Python.
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        attached(py, || from_json(text).map(Self))
    }

    fn __getnewargs__(&self) -> (String,) {
        (serde_json::json!(self.0).to_string(),)
    }

    #[getter]
    fn iteration(&self) -> u64 {
        self.0.iteration
    }

    #[getter]
    fn step(&self) -> u64 {
        self.0.step
    }

    /// Returns the digest of the caller's list that it is in the middle of.
    #[getter]
    fn list_digest(&self) -> Option<u64> {
        (self.0.position > 0).then_some(self.0.listed.digest)
    }
}

/// The rows that the caller has listed for one epoch.
#[pyclass(frozen, module = "shardline._native")]
pub struct EpochList(pub Arc<order::EpochList>);

#[pymethods]
impl EpochList {
    /// `rows` holds uint64 values.
    #[new]
    fn new(py: Python<'_>, epoch: u64, rows: PyBuffer<u8>) -> PyResult<Self> {
        attached(py, || {
            let rows = bytes_of(&rows)?.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
            Ok(Self(order::EpochList::new(epoch, rows.collect()).into()))
        })
    }

    fn __getnewargs__(&self) -> (u64, Vec<u8>) {
        (self.0.epoch, self.0.rows.iter().flat_map(|row| row.to_ne_bytes()).collect())
    }

    #[getter]
    fn epoch(&self) -> u64 {
        self.0.epoch
    }

    #[getter]
    fn digest(&self) -> u64 {
        self.0.digest
    }

    fn __len__(&self) -> usize {
        self.0.rows.len()
    }
}

#[pyclass(frozen, module = "shardline._native")]
pub struct Pipeline(pub Arc<driver::Pipeline>);

#[pymethods]
impl Pipeline {
    /// Makes a pipeline with no driver, for a process that makes the steps that it is asked for.
    #[new]
    fn new(
        py: Python<'_>,
        data: &Data,
        fields: Option<&Bound<'_, PyAny>>,
        settings: Settings,
    ) -> PyResult<Self> {
        let fields = settings::fields(fields)?;
        attached(py, || Ok(Self(Arc::new(driver::Pipeline::new(&data.core, &fields, settings.into())?))))
    }

    /// Returns the timeline of its blend, for `Data.with_timeline`.
    #[getter]
    fn timeline(&self) -> Option<String> {
        self.0.data().blend().map(|blend| blend.timeline().to_json())
    }

    /// Returns how its data has changed during the run, for the settings of another pipeline.
    #[getter]
    fn history<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.0.settings().history)?)
    }

    #[getter]
    fn epoch_list(&self) -> Option<EpochList> {
        self.0.settings().list.clone().map(EpochList)
    }

    #[getter]
    fn threads(&self) -> usize {
        self.0.threads()
    }

    #[getter]
    fn shortens_bad_batches(&self) -> bool {
        self.0.shortens_bad_batches()
    }

    #[getter]
    fn depth(&self) -> usize {
        self.0.depth()
    }

    fn report(&self) -> Report {
        Report(self.0.report(&Waits::default()))
    }

    fn prefetcher(&self, py: Python<'_>, at: &Cursor) -> PyResult<Prefetcher> {
        attached(py, || Ok(Prefetcher::new(Arc::new(driver::Prefetcher::start(&self.0, at.0)?))))
    }

    /// Returns the portion that each row of a step is in, and the place after that step.
    fn outline(&self, py: Python<'_>, at: &Cursor, portions: u64) -> PyResult<(Vec<u64>, Cursor)> {
        detached(py, || self.0.outline(at.0, portions).map(|outline| (outline.owners, Cursor(outline.after))))
    }

    /// Decodes the encoded rows of an `undecoded` batch.
    fn decode(
        &self,
        py: Python<'_>,
        at: &Cursor,
        rows: Vec<PyRef<'_, Row>>,
        samples: Vec<PyBackedBytes>,
        threads: usize,
    ) -> PyResult<Batch> {
        let rows: Vec<_> =
            rows.iter().zip(samples).map(|(row, sample)| (row.core(), sample.to_vec())).collect();
        Batch::new(py, detached(py, || self.0.decode_encoded(at.0, rows.into_iter(), threads))?)
    }

    /// Puts together what `Prefetcher.next_portion` gave in other processes.
    fn gather(
        &self,
        py: Python<'_>,
        at: &Cursor,
        portions: Vec<(String, Vec<PyBuffer<u8>>)>,
    ) -> PyResult<Batch> {
        let gathered = detached(py, || {
            let mut parsed = Vec::<(PortionHeader, Vec<&[u8]>)>::new();
            for (header, slots) in &portions {
                parsed.push((from_json(header)?, slots.iter().map(bytes_of).collect::<Result<_>>()?));
            }
            self.0.gather(at.0, &parsed)
        });
        Batch::new(py, gathered?)
    }

    fn substitutes(&self, py: Python<'_>, batch: &Batch, row: usize) -> PyResult<Substitutes> {
        attached(py, || {
            let plan = batch
                .plan
                .clone()
                .ok_or_else(|| error!(Internal, "the batch was not made for taking apart"))?;
            Ok(Substitutes(self.0.substitutes(plan, row)))
        })
    }

    fn shard_of(&self, row: &Row) -> String {
        text::printable(&self.0.shard_of(row.core())).into_owned()
    }

    /// Returns the seed for one sample. Seeds have 32 bits, which every library's generator accepts.
    fn sample_seed(&self, row: &Row) -> u32 {
        self.0.sample_key(row.core()).value() as u32
    }

    fn step_seed(&self, at: &Cursor) -> u32 {
        self.0.step_key(at.0).value() as u32
    }

    /// Returns a slot of the ring, holding whatever its last user left.
    fn slot(&self, py: Python<'_>, length: usize) -> PyResult<Buffer> {
        detached(py, || self.0.ring().take(length).map(Buffer))
    }

    fn known_pinned_sizes(&self) -> Vec<usize> {
        self.0.known_pinned_sizes()
    }

    fn has_pinned(&self) -> bool {
        self.0.ring().has_pinned()
    }

    /// Offers `length` bytes at `address`, which `owner` keeps alive and nothing else uses, for one slot.
    #[allow(unsafe_code)]
    fn add_pinned(
        &self,
        address: usize,
        length: usize,
        owner: Py<PyAny>,
        most_unused: usize,
    ) -> PyResult<()> {
        let start =
            NonNull::new(address as *mut u8).ok_or_else(|| PyValueError::new_err("the address is null"))?;
        // SAFETY: this private method's one caller passes a tensor that it has just made and then forgets.
        let buffer = unsafe { PinnedBuffer::new(start, length, Box::new(owner)) };
        drop(self.0.ring().add_pinned(buffer, most_unused));
        Ok(())
    }

    fn release_pinned(&self) {
        drop(self.0.ring().release_pinned());
    }

    /// Counts bytes of pinned memory until the result is dropped.
    fn count_pinned(&self, bytes: u64) -> PinnedBytes {
        let meter = self.0.meter();
        meter.pinned_bytes.fetch_add(bytes, Relaxed);
        PinnedBytes { meter, bytes }
    }
}

#[pyclass(frozen, module = "shardline._native")]
pub struct PinnedBytes {
    meter: Arc<loader_base::stats::Meter>,
    bytes: u64,
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        self.meter.pinned_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[pyclass(module = "shardline._native")]
pub struct Substitutes(driver::Substitutes);

#[pymethods]
impl Substitutes {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Batch>> {
        detached(py, || self.0.next().transpose())?.map(|batch| Batch::new(py, batch)).transpose()
    }
}

/// The core's prefetcher. It is `None` only while it is being dropped.
#[pyclass(frozen, module = "shardline._native")]
pub struct Prefetcher(Option<Arc<driver::Prefetcher>>);

impl Prefetcher {
    pub fn new(prefetcher: Arc<driver::Prefetcher>) -> Self {
        Self(Some(prefetcher))
    }

    fn core(&self) -> &driver::Prefetcher {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

#[pymethods]
impl Prefetcher {
    fn open(&self, iteration: u64) {
        self.core().open(iteration);
    }

    /// Returns the next batch if it is ready. Keeping the GIL for that saves having to wait for it again.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<Batch>> {
        attached(py, || self.core().try_next().transpose())?.map(|batch| Batch::new(py, batch)).transpose()
    }

    fn next(&self, py: Python<'_>) -> PyResult<Batch> {
        match self.poll(py)? {
            Some(batch) => Ok(batch),
            None => Batch::new(py, detached(py, || self.core().next())?),
        }
    }

    /// Returns the next batch as a header and slots for `Pipeline.gather`, the place after it, and the seconds that it
    /// waited on storage.
    fn next_portion(&self, py: Python<'_>) -> PyResult<(String, Vec<Buffer>, Cursor, f64)> {
        let batch = detached(py, || self.core().next())?;
        let (after, storage_wait) = (Cursor(batch.after), batch.storage_wait.as_secs_f64());
        let (header, slots) = batch.into_portion();
        let header = serde_json::to_string(&header).expect("a header holds only text and numbers");
        Ok((header, slots.into_iter().map(Buffer).collect(), after, storage_wait))
    }

    fn stop(&self) {
        self.core().stop();
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        drop_detached(self.0.take());
    }
}
