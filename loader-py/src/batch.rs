//! A batch's parts, for the package to make tensors of.

use std::sync::Arc;

use loader_base::ring::Slot;
use loader_core::codec::{ArrayType, Column, Ragged};
use loader_core::plan::BatchPlan;
use loader_core::{driver, order};
use loader_format::Dtype;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple, PyType};

use crate::buffer::Buffer;
use crate::pipeline::Cursor;
use crate::single_rows::Meter;

#[pyclass(frozen, module = "shardline._native")]
pub struct Batch {
    #[pyo3(get)]
    at: Py<Cursor>,
    #[pyo3(get)]
    after: Py<Cursor>,
    #[pyo3(get)]
    keys: Py<PyList>,
    /// Each column by its name, as a numpy array or a [`RaggedColumn`].
    #[pyo3(get)]
    columns: Py<PyDict>,
    #[pyo3(get)]
    faults: Vec<String>,
    #[pyo3(get)]
    size: u64,
    /// All its tokens, those that have a label, and those of images.
    #[pyo3(get)]
    tokens: (u64, u64, u64),
    #[pyo3(get)]
    storage_wait: f64,
    #[pyo3(get)]
    pinned_sizes: Vec<usize>,
    rows: Vec<order::Row>,
    meter: Arc<loader_base::stats::Meter>,
    pub plan: Option<Arc<BatchPlan>>,
}

#[pyclass(frozen, get_all, module = "shardline._native")]
pub struct RaggedColumn {
    data: Py<Buffer>,
    /// The offsets of the rows, as int64.
    offsets: Py<Buffer>,
    missing: Vec<usize>,
    /// Each row's type and shape, if the rows are arrays.
    arrays: Vec<Option<(&'static str, Vec<usize>)>>,
    /// The rows that are Python objects, each after its number.
    objects: Vec<(usize, Py<PyAny>)>,
}

#[pyclass(frozen, get_all, module = "shardline._native")]
pub struct Row {
    source: u16,
    index: u64,
    epoch: u64,
    place: u32,
    pad: bool,
    bucket: u16,
}

impl Row {
    pub fn core(&self) -> order::Row {
        let Self { source, index, epoch, place, pad, bucket } = *self;
        order::Row { id: order::RowId { source, index, epoch, place }, pad, bucket }
    }
}

#[pymethods]
impl Row {
    /// Rebuilds a row for pickle. Nothing else makes one in Python.
    #[new]
    fn new(source: u16, index: u64, epoch: u64, place: u32, pad: bool, bucket: u16) -> Self {
        Self { source, index, epoch, place, pad, bucket }
    }

    fn __getnewargs__(&self) -> (u16, u64, u64, u32, bool, u16) {
        (self.source, self.index, self.epoch, self.place, self.pad, self.bucket)
    }
}

/// Returns a name from a tar, as Python's tarfile decodes it.
pub fn name<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let leniently = |_| PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogateescape"));
    PyString::from_bytes(py, bytes).map(Bound::into_any).or_else(leniently)
}

fn int64s(values: impl ExactSizeIterator<Item = u64>) -> Slot {
    Slot::of(values.map(u64::to_ne_bytes))
}

/// Returns a numpy array that views the slot. Its `base` is the slot's [`Buffer`].
pub fn array<'py>(py: Python<'py>, slot: Slot, dtype: Dtype, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static DTYPES: [PyOnceLock<Py<PyAny>>; Dtype::ALL.len()] = [const { PyOnceLock::new() }; _];
    let new_dtype = || py.import("numpy")?.call_method1("dtype", (dtype.code(),)).map(Bound::unbind);
    let dtype = DTYPES[dtype as usize].get_or_try_init(py, new_dtype)?;
    NDARRAY.import(py, "numpy", "ndarray")?.call1((PyTuple::new(py, shape)?, dtype, Buffer(slot)))
}

fn column(py: Python<'_>, column: Column) -> PyResult<Bound<'_, PyAny>> {
    match column {
        Column::Dense { slot, array: ArrayType { dtype, shape } } => array(py, slot, dtype, &shape),
        Column::Ragged(Ragged { slot, offsets, missing, arrays, objects }) => {
            let from_python = |(row, object): (usize, loader_core::codec::Object)| {
                (row, *object.downcast().expect("only Python fields write objects"))
            };
            let objects = objects.into_iter().map(from_python).collect();
            let offsets = Py::new(py, Buffer(int64s(offsets.into_iter().map(|offset| offset as u64))))?;
            let arrays = arrays.into_iter().map(|row| row.map(|it| (it.dtype.code(), it.shape))).collect();
            RaggedColumn { data: Py::new(py, Buffer(slot))?, offsets, missing, arrays, objects }
                .into_bound_py_any(py)
        }
    }
}

impl Batch {
    pub fn new(py: Python<'_>, batch: driver::Batch) -> PyResult<Self> {
        let pinned_sizes = batch.pinned_sizes();
        let keys = PyList::new(
            py,
            batch.decoded.keys.iter().map(|key| name(py, key)).collect::<PyResult<Vec<_>>>()?,
        )?;
        let columns = PyDict::new(py);
        for (name, values) in batch.decoded.columns {
            columns.set_item(name, column(py, values)?)?;
        }
        Ok(Self {
            at: Py::new(py, Cursor(batch.at))?,
            after: Py::new(py, Cursor(batch.after))?,
            keys: keys.unbind(),
            columns: columns.unbind(),
            faults: batch.faults,
            size: batch.bytes,
            tokens: (batch.tokens.all, batch.tokens.labelled, batch.tokens.image),
            storage_wait: batch.storage_wait.as_secs_f64(),
            pinned_sizes,
            rows: batch.rows,
            meter: batch.meter,
            plan: batch.plan,
        })
    }
}

/// Each call makes new memory, which the caller may change.
#[pymethods]
impl Batch {
    fn rows(&self) -> Vec<Row> {
        self.rows
            .iter()
            .map(|row| Row::new(row.id.source, row.id.index, row.id.epoch, row.id.place, row.pad, row.bucket))
            .collect()
    }

    fn meter(&self) -> Meter {
        Meter(self.meter.clone())
    }

    fn indices<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        array(py, int64s(self.rows.iter().map(|row| row.id.index)), Dtype::Int64, &[self.rows.len()])
    }

    fn sources<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        array(py, int64s(self.rows.iter().map(|row| row.id.source.into())), Dtype::Int64, &[self.rows.len()])
    }

    fn pad<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        array(py, Slot::of(self.rows.iter().map(|row| [u8::from(row.pad)])), Dtype::Bool, &[self.rows.len()])
    }
}
