//! The codec of the fields that are written in Python. It calls them on the core's decoding threads.

use std::io::Cursor;

use loader_base::random::Key;
use loader_base::{Result, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output};
use loader_format::{Dtype, Scalar};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use serde::Deserialize;

use crate::buffer::bytes_of;
use crate::callback::{Failure, InputFile, KeptThread, attach, in_python};
use crate::settings::from_plain_values;

/// This is `Callback` of the package's `_fields/declaration.py`, which describes its parts.
#[derive(FromPyObject)]
pub struct PythonCodec {
    decode: Py<PyAny>,
    default: Option<Py<PyAny>>,
    #[pyo3(from_py_with = from_plain_values)]
    takes: Takes,
    #[pyo3(from_py_with = from_plain_values)]
    gives: Gives,
    length: Option<usize>,
    seconds: f64,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Takes {
    Bytes,
    File,
    Nothing,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Gives {
    Values,
    Padded,
    Nothing,
}

/// What a callback returns for one row.
#[derive(FromPyObject)]
enum Value {
    /// The code of its type, its shape, and its bytes.
    Array(String, Vec<usize>, PyBuffer<u8>),
    /// An object that must go to another machine.
    Pickled(PyBackedBytes),
    Object((Py<PyAny>,)),
}

/// The source of the random draws of one field of one row.
#[pyclass(frozen, module = "shardline._native")]
pub struct Draws {
    pub key: Key,
    pub bucket: usize,
}

#[pymethods]
impl Draws {
    #[getter]
    fn seed(&self) -> u64 {
        self.key.value()
    }
}

/// What the Python fields of one sample share.
#[derive(Default)]
struct SampleState {
    /// The package's `SampleState`.
    object: Option<Py<PyAny>>,
    failure: Failure,
}

impl SampleState {
    fn object(&mut self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        let new =
            || py.import("shardline._fields.declaration")?.call_method0("SampleState").map(Bound::unbind);
        let object = self.object.take().map_or_else(new, Ok)?;
        Ok(self.object.insert(object))
    }
}

impl Drop for SampleState {
    fn drop(&mut self) {
        if let Some(object) = self.object.take() {
            attach(|py| drop(object.into_bound(py).call_method0("close")));
        }
    }
}

fn write(value: Option<Value>, cell: &mut Cell<'_>) -> Result<()> {
    match value {
        None => cell.write(&[]),
        Some(Value::Pickled(bytes)) => cell.write(&bytes),
        Some(Value::Object((object,))) => cell.write_object(Box::new(object)),
        Some(Value::Array(code, shape, buffer)) => {
            let dtype =
                Dtype::from_code(&code).ok_or_else(|| error!(Internal, "an array has the type {code}"))?;
            cell.reserve_array(ArrayType { dtype, shape })?.copy_from_slice(bytes_of(&buffer)?);
            Ok(())
        }
    }
}

impl Codec for PythonCodec {
    fn output(&self) -> Output {
        match self.gives {
            Gives::Values => Output::Values,
            Gives::Padded => {
                Output::Padded { pad: Scalar::Int(0), length: self.length, advice: "give channels=" }
            }
            Gives::Nothing => Output::Nothing,
        }
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: self.seconds * 1e9, expands: true, ..Cost::default() }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        input.per_thread.get::<KeptThread>();
        let state: &mut SampleState = input.per_sample.get();
        let failure = state.failure.clone();
        let file = match input.open_member {
            _ if self.takes != Takes::File => None,
            Some(open) => Some(InputFile::new(Box::new(open()?), &failure)),
            None => Some(InputFile::new(Box::new(Cursor::new(input.data.to_vec())), &failure)),
        };
        let draws = Draws { key: input.key, bucket: cell.bucket };
        // Everything that came from Python is dropped while the GIL is still held.
        let written = in_python(&failure, |py| {
            let value = match self.takes {
                Takes::Bytes => self.decode.call1(py, (PyBytes::new(py, input.data), draws)),
                Takes::File | Takes::Nothing => self.decode.call1(py, (file, draws, state.object(py)?)),
            };
            Ok(write(value?.extract(py)?, cell))
        });
        written?.map(|()| Outcome::Written)
    }

    fn needs(&self) -> Needs {
        let reads_later = self.takes != Takes::Bytes;
        Needs {
            takes_stored_bytes: reads_later,
            defers_from: reads_later.then_some(0.0),
            fill_dtype: self.default.as_ref().map(|_| Dtype::Uint8),
            ..Needs::default()
        }
    }

    fn fill(&self, _: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        let default = self.default.as_ref().expect("only a field with a default is filled");
        in_python(&Failure::default(), |py| Ok(write(default.call0(py)?.extract(py)?, cell)))?
    }
}
