//! A batch's parts, for the package to make tensors of.

use loader_core::decode::{Column, Ragged};
use loader_core::pipeline;
use loader_core::ring::Slot;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use crate::buffer::Buffer;
use crate::engine::Cursor;

#[pyclass(frozen, get_all, module = "shardline._native")]
pub struct Batch {
    at: Py<Cursor>,
    after: Py<Cursor>,
    keys: Py<PyList>,
    /// Three rows of int64: sample numbers, epochs and sources.
    numbers: Py<Buffer>,
    pad: Py<Buffer>,
    /// By name: `(buffer, dtype, shape)` if dense, and `(buffer, offsets, missing, shapes)` if not.
    columns: Py<PyList>,
    skipped: Vec<String>,
    size: u64,
    storage_wait: f64,
}

/// A name from a tar, as Python's tarfile decodes it.
pub fn name<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    match std::str::from_utf8(bytes) {
        Ok(text) => Ok(PyString::new(py, text).into_any()),
        Err(_) => PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogateescape")),
    }
}

fn column(py: Python<'_>, column: Column) -> PyResult<Bound<'_, PyTuple>> {
    match column {
        Column::Dense { slot, dtype, shape } => (Buffer(slot), dtype.code(), shape).into_pyobject(py),
        Column::Ragged(Ragged { slot, offsets, missing, shapes }) => {
            let offsets = Slot::of(offsets.iter().map(|&offset| (offset as i64).to_ne_bytes()));
            let shapes: Vec<_> =
                shapes.into_iter().map(|row| row.map(|(dtype, shape)| (dtype.code(), shape))).collect();
            (Buffer(slot), Buffer(offsets), missing, shapes).into_pyobject(py)
        }
    }
}

impl Batch {
    pub fn new(py: Python<'_>, batch: pipeline::Batch) -> PyResult<Self> {
        let (rows, count) = (&batch.rows, batch.rows.len());
        let number = |at: usize| match at.checked_sub(count) {
            None => rows[at].sample,
            Some(at) if at < count => rows[at].epoch,
            Some(at) => batch.sources[at - count].into(),
        };
        let keys = batch.keys.iter().map(|key| name(py, key)).collect::<PyResult<Vec<_>>>()?;
        let columns = batch
            .columns
            .into_iter()
            .map(|(name, it)| Ok((name, column(py, it)?)))
            .collect::<PyResult<Vec<_>>>()?;
        Ok(Self {
            at: Py::new(py, Cursor(batch.at))?,
            after: Py::new(py, Cursor(batch.after))?,
            keys: PyList::new(py, keys)?.unbind(),
            numbers: Py::new(py, Buffer(Slot::of((0..3 * count).map(|at| number(at).to_ne_bytes()))))?,
            pad: Py::new(py, Buffer(Slot::of(rows.iter().map(|row| [u8::from(row.pad)]))))?,
            columns: PyList::new(py, columns)?.unbind(),
            skipped: batch.skipped.iter().map(ToString::to_string).collect(),
            size: batch.bytes,
            storage_wait: batch.storage_wait.as_secs_f64(),
        })
    }
}
