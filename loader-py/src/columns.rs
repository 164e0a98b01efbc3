//! A dataset's column, for the package to make an array of.

use loader_base::ring::Slot;
use loader_format::values::{ValueType, Values};
use pyo3::prelude::*;

use crate::buffer::Buffer;

#[pyclass(frozen, get_all, module = "shardline._native")]
pub struct ColumnValues {
    value_type: &'static str,
    /// Eight bytes for each row: its number, or where its text ends.
    words: Py<Buffer>,
    text: Py<Buffer>,
    /// A bool for each row.
    missing: Py<Buffer>,
}

impl ColumnValues {
    pub fn new(py: Python<'_>, values: &Values) -> PyResult<Self> {
        let buffer = |slot| Py::new(py, Buffer(slot));
        Ok(Self {
            value_type: match values.value_type() {
                Some(ValueType::Bool) => "bool",
                Some(ValueType::Int64) => "int64",
                Some(ValueType::Float64) | None => "float64",
                Some(ValueType::Text) => "text",
            },
            words: buffer(Slot::of(values.words().iter().map(|word| word.to_ne_bytes())))?,
            text: buffer(Slot::of(values.text().iter().map(|&byte| [byte])))?,
            missing: buffer(Slot::of(values.present().iter().map(|&is_present| [u8::from(!is_present)])))?,
        })
    }
}
