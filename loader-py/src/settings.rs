//! A loader's settings and fields, as the package passes them.

use std::sync::Arc;

use loader_core::codec::{Field, Fields, Stacking};
use loader_core::driver::{self, OnError};
use loader_core::order::{Batching, Buckets, Shuffle};
use loader_core::rows::growth::History;
use loader_fields::NamedCodec;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::pipeline::EpochList;
use crate::python_field::PythonCodec;

/// `Settings` of `_native.pyi`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    batch_size: u64,
    global_batch_size: Option<u64>,
    rank: u64,
    world_size: u64,
    #[pyo3(from_py_with = from_plain_values)]
    shuffle: Shuffle,
    seed: u64,
    drop_last: bool,
    steps: Option<u64>,
    portion: Option<(u64, u64)>,
    threads: Option<usize>,
    memory: Option<u64>,
    skip: bool,
    max_skipped: f64,
    unstacked: bool,
    undecoded: bool,
    #[pyo3(from_py_with = from_plain_values)]
    buckets: Option<Buckets>,
    list: Option<Py<EpochList>>,
    #[pyo3(from_py_with = from_plain_values)]
    history: History,
}

impl From<Settings> for driver::Settings {
    fn from(given: Settings) -> Self {
        let Settings {
            batch_size,
            global_batch_size,
            rank,
            world_size,
            shuffle,
            seed,
            drop_last,
            steps,
            portion,
            ..
        } = given;
        let stacking = match (given.unstacked, portion) {
            (true, _) => Stacking::OnlyPadded,
            (false, Some(_)) => Stacking::None,
            (false, None) => Stacking::All,
        };
        Self {
            batching: Batching {
                batch_size,
                rank,
                world_size,
                global_batch_size,
                shuffle,
                seed,
                drop_last,
                steps,
                portion,
            },
            buckets: given.buckets.map(Into::into),
            list: given.list.map(|list| list.get().0.clone()),
            history: given.history,
            stays_cold: false,
            threads: given.threads,
            memory: given.memory,
            on_error: if given.skip { OnError::Substitute } else { OnError::Raise },
            max_skipped: given.max_skipped,
            stacking,
            decodes_elsewhere: given.undecoded,
        }
    }
}

pub fn from_plain_values<T: serde::de::DeserializeOwned>(value: &Bound<'_, PyAny>) -> PyResult<T> {
    pythonize::depythonize(value)
        .map_err(|cause| PyValueError::new_err(format!("an argument is out of range: {cause}")))
}

/// Converts the fields' specifications. Each codec declares its own options, so a new one needs nothing here.
pub fn fields(specs: Option<&Bound<'_, PyAny>>) -> PyResult<Fields> {
    let Some(specs) = specs else { return Ok(Fields::Members) };
    let field = |(plain, callback): (Bound<'_, PyAny>, Option<PythonCodec>)| {
        let field: Field<Option<NamedCodec>> = from_plain_values(&plain)?;
        Ok(field.resolve(|named| match named {
            Some(named) => named.into_codec(),
            None => Arc::new(callback.expect("a field has a codec or a callback")),
        }))
    };
    specs.extract::<Vec<_>>()?.into_iter().map(field).collect::<PyResult<_>>().map(Fields::Named)
}
