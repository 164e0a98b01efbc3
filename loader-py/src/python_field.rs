//! The codec of the fields that are written in Python. It calls them on the core's decoding threads.

use std::io::Cursor;

use loader_base::{Result, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output};
use loader_core::rows::Extent;
use loader_format::{Dtype, Scalar};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use serde::Deserialize;

use crate::buffer::bytes_of;
use crate::callback::{Failure, InputFile, KeptThread, in_python};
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
    clip_of: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Takes {
    Bytes,
    File,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Gives {
    Values,
    Padded,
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

/// About how long one row takes.
const ROW_NS: f64 = 1e5;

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
        }
    }

    fn cost(&self) -> Cost {
        Cost { fixed_ns: ROW_NS, expands: true, ..Cost::default() }
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        input.per_thread.get::<KeptThread>();
        let failure = Failure::default();
        let clip =
            self.clip_of.as_ref().and_then(|field| loader_fields::video::clip_of(input.per_sample, field));
        let channel = match input.segment.map(|it| &it.extent) {
            Some(Extent::Span { span, .. }) => span.channel,
            _ => None,
        };
        let file = match input.open_member {
            _ if self.takes != Takes::File => None,
            Some(open) => Some(InputFile::new(Box::new(open()?), &failure)),
            None => Some(InputFile::new(Box::new(Cursor::new(input.data.to_vec())), &failure)),
        };
        // Everything that came from Python is dropped while the GIL is still held.
        let written = in_python(&failure, |py| {
            let value = match self.takes {
                Takes::Bytes => self.decode.call1(py, (PyBytes::new(py, input.data), input.key.value())),
                Takes::File => {
                    self.decode.call1(py, (file, clip.map(|it| (it.start, it.seconds, it.origin, channel))))
                }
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
