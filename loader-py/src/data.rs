//! Datasets.

use std::path::PathBuf;
use std::sync::Arc;

use loader_core::dataset::mix::Amounts;
use loader_core::dataset::{self, Dataset, OpenOptions};
use loader_core::format::name::extension;
use loader_core::format::sample::Layout;
use loader_core::store::StorageOptions;
use loader_core::{Result, cache, error};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::batch::name;
use crate::call::{attached, detached};

#[pyclass(frozen, module = "shardline._native")]
pub struct Data(pub dataset::Data);

impl Data {
    fn indexed(&self) -> Result<&Arc<Dataset>> {
        match &self.0 {
            dataset::Data::Indexed(dataset) => Ok(dataset),
            dataset::Data::Streamed(_) => {
                Err(error!(Usage, "a streamed dataset has no numbered samples; run `shardtool index` on it"))
            }
        }
    }

    fn of(dataset: Dataset) -> Self {
        Self(dataset::Data::Indexed(Arc::new(dataset)))
    }
}

#[pymethods]
impl Data {
    #[new]
    fn open(
        py: Python<'_>,
        sources: Vec<String>,
        cache: Option<PathBuf>,
        cache_size: Option<u64>,
        stream: Option<bool>,
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        detached(py, || {
            let (cache, storage) =
                (cache::Settings::resolve(cache.as_deref(), cache_size)?, StorageOptions::new(options)?);
            dataset::Data::open(&sources, &OpenOptions { cache, storage, stream }).map(Self)
        })
    }

    #[staticmethod]
    fn mix(
        py: Python<'_>,
        sources: Vec<Bound<'_, Self>>,
        shares: Option<Vec<f64>>,
        repeats: Option<Vec<f64>>,
        size: Option<u64>,
    ) -> PyResult<Self> {
        let amounts = shares.map(Amounts::Shares).or(repeats.map(Amounts::Repeats)).unwrap_or(Amounts::Whole);
        attached(py, || {
            let sources =
                sources.iter().map(|source| source.get().indexed().cloned()).collect::<Result<_>>()?;
            Dataset::mix(sources, &amounts, size).map(Self::of)
        })
    }

    /// `numbers` holds int64 values, none negative.
    fn subset(&self, py: Python<'_>, numbers: &[u8]) -> PyResult<Self> {
        let numbers = numbers.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
        detached(py, || Dataset::subset(self.indexed()?.clone(), numbers.collect()).map(Self::of))
    }

    #[getter]
    fn samples(&self) -> Option<u64> {
        self.indexed().ok().map(|dataset| dataset.samples())
    }

    #[getter]
    fn classes(&self) -> Option<Vec<String>> {
        self.0.classes().map(<[String]>::to_vec)
    }

    #[getter]
    fn digest(&self) -> String {
        self.0.digest().to_string()
    }

    #[getter]
    fn mix_counts(&self) -> Option<Vec<u64>> {
        self.indexed().ok()?.mix_counts().map(<[u64]>::to_vec)
    }

    fn get<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Bound<'py, PyDict>> {
        let (place, bytes) = detached(py, || self.indexed()?.get(number))?;
        let (mut layout, members) = (Layout::default(), PyDict::new(py));
        let sample = layout
            .parse(&bytes)
            .map_err(|error| crate::call::exception(py, &error.at(place.shard.location())))?;
        members.set_item("__key__", name(py, sample.key())?)?;
        for member in sample.members() {
            members.set_item(extension(member.extension), PyBytes::new(py, member.data))?;
        }
        if self.mix_counts().is_some() {
            members.set_item("__source__", place.source)?;
        }
        Ok(members)
    }
}
