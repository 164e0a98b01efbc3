//! The core's loader, its cursors and its runs.

use std::ptr::NonNull;
use std::sync::Arc;

use loader_core::decode::{self, Fields};
use loader_core::order::random::{Key, Purpose};
use loader_core::order::{self, Row, State};
use loader_core::pipeline::{self, Loader};
use loader_core::ring::Loan;
use loader_core::text;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::call::{attached, detached, from_json};
use crate::data::Data;
use crate::stats::Recorder;

#[pyclass(frozen, eq, module = "shardline._native")]
#[derive(PartialEq)]
pub struct Cursor(pub order::Cursor);

#[pymethods]
impl Cursor {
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
}

/// A sample's number, epoch, source, and whether it only fills the batch.
type RowTuple = (u64, u64, u32, bool);

fn row((sample, epoch, _, pad): RowTuple) -> Row {
    Row { sample, epoch, pad }
}

#[pyclass(frozen, module = "shardline._native")]
pub struct Engine(pub Arc<Loader>);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, data: &Data, fields: Option<&str>, settings: &str) -> PyResult<Self> {
        attached(py, || {
            let fields = fields.map(from_json).transpose()?.map_or(Fields::Members, Fields::Named);
            Loader::new(data.0.clone(), fields, from_json(settings)?).map(|loader| Self(Arc::new(loader)))
        })
    }

    #[getter]
    fn steps(&self) -> Option<u64> {
        self.0.course.steps()
    }

    #[getter]
    fn threads(&self) -> usize {
        self.0.threads()
    }

    fn recorder(&self) -> Recorder {
        Recorder::of(self.0.clone())
    }

    fn seek(&self, py: Python<'_>, origin: Option<&Cursor>, iteration: u64) -> PyResult<Cursor> {
        attached(py, || self.0.course.seek(origin.map(|origin| origin.0), iteration).map(Cursor))
    }

    fn seek_step(&self, py: Python<'_>, origin: &Cursor, step: u64) -> PyResult<Cursor> {
        attached(py, || self.0.course.seek_step(origin.0, step).map(Cursor))
    }

    fn samples_before(&self, at: &Cursor) -> Option<u128> {
        self.0.course.samples_before(at.0)
    }

    fn advance(&self, py: Python<'_>, at: &Cursor) -> PyResult<Cursor> {
        attached(py, || Ok(Cursor(self.0.course.schedule()?.advance(at.0))))
    }

    fn owners(&self, py: Python<'_>, at: &Cursor, count: u64) -> PyResult<Vec<u64>> {
        attached(py, || Ok(self.0.course.schedule()?.owners(at.0, count)))
    }

    fn is_spent(&self, at: &Cursor) -> bool {
        self.0.course.is_spent(at.0)
    }

    fn state(&self, at: &Cursor) -> String {
        serde_json::json!(self.0.course.state(at.0)).to_string()
    }

    fn resume(&self, py: Python<'_>, state: &str) -> PyResult<Cursor> {
        attached(py, || self.0.course.resume(&State::from_json(state)?).map(Cursor))
    }

    fn run(&self, py: Python<'_>, at: &Cursor) -> PyResult<Run> {
        attached(py, || pipeline::Run::start(&self.0, at.0).map(|run| Run(Some(run))))
    }

    fn decode(
        &self,
        py: Python<'_>,
        at: &Cursor,
        rows: Vec<RowTuple>,
        samples: Vec<PyBackedBytes>,
        threads: usize,
    ) -> PyResult<Batch> {
        let (sources, rows) = rows.into_iter().map(|it| (it.2, row(it))).unzip();
        let samples = samples.iter().map(|sample| sample.to_vec()).collect();
        Batch::new(py, detached(py, || self.0.decode(at.0, rows, sources, samples, threads))?)
    }

    fn substitute(
        &self,
        py: Python<'_>,
        at: &Cursor,
        bad: RowTuple,
        attempt: usize,
    ) -> PyResult<Option<Batch>> {
        detached(py, || self.0.substitute(at.0, row(bad), attempt))?
            .map(|batch| Batch::new(py, batch))
            .transpose()
    }

    fn shard_of(&self, of: RowTuple) -> String {
        text::printable(&self.0.course.shard_of(row(of))).into_owned()
    }

    /// 32 bits, which every library's generator accepts.
    fn sample_seed(&self, of: RowTuple) -> u32 {
        decode::sample_key(self.0.batching().seed, row(of)).value() as u32
    }

    fn step_seed(&self, at: &Cursor) -> u32 {
        let batching = self.0.batching();
        Key::new(batching.seed, at.0.epoch, Purpose::Step).with(at.0.position).with(batching.rank).value()
            as u32
    }

    fn loans(&self) -> (Vec<usize>, usize) {
        self.0.loans()
    }

    /// A slot of the ring, holding whatever its last user left.
    fn slot(&self, py: Python<'_>, length: usize) -> PyResult<Buffer> {
        detached(py, || self.0.ring().take(length).map(Buffer))
    }

    fn recall(&self) {
        drop(self.0.ring().recall());
    }

    fn unused_loans(&self, length: usize) -> usize {
        self.0.ring().loans_of(length)
    }

    /// Offers `length` bytes at `address`, which `owner` keeps alive and nothing else uses, for one slot.
    #[allow(unsafe_code)]
    fn lend(&self, address: usize, length: usize, owner: Py<PyAny>) -> PyResult<()> {
        let start =
            NonNull::new(address as *mut u8).ok_or_else(|| PyValueError::new_err("the address is null"))?;
        // SAFETY: this private method's one caller passes a tensor that it has just made and then forgets.
        self.0.ring().lend(unsafe { Loan::new(start, length, Box::new(owner)) });
        Ok(())
    }
}

#[pyclass(frozen, module = "shardline._native")]
pub struct Run(Option<pipeline::Run>);

impl Run {
    fn run(&self) -> &pipeline::Run {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

#[pymethods]
impl Run {
    fn open(&self, iteration: u64) {
        self.run().open(iteration);
    }

    /// The next batch if it is ready. Keeping the GIL for that saves having to wait for it again.
    fn poll(&self, py: Python<'_>) -> PyResult<Option<Batch>> {
        attached(py, || self.run().try_next().transpose())?.map(|batch| Batch::new(py, batch)).transpose()
    }

    fn next(&self, py: Python<'_>) -> PyResult<Batch> {
        match self.poll(py)? {
            Some(batch) => Ok(batch),
            None => Batch::new(py, detached(py, || self.run().next())?),
        }
    }

    fn stop(&self) {
        self.run().stop();
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let run = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(run)));
    }
}
