//! Anything that a loader can read: datasets, rows of other kinds, streams and blends.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use loader_base::process::PerProcess;
use loader_base::sync::Mutex;
use loader_base::{Result, error};
use loader_core::dataset::conversion::SampleReader;
use loader_core::dataset::selection::{Bitmap, bitmap_of_mask};
use loader_core::dataset::splits::Split;
use loader_core::dataset::{self, Catalog, Dataset, FoundKeys, OpenOptions, subset};
use loader_core::driver::{self, RandomAccess};
use loader_core::rows::blend::{Amounts, Blend, Change};
use loader_core::rows::recordings::{Clips, Timesteps};
use loader_core::rows::timeline::Timeline;
use loader_core::rows::tokens::{DocumentRows, TokenRows};
use loader_core::rows::vision::VisionRows;
use loader_core::rows::{self, RowShape, Rows, Samples, views};
use loader_format::index::columns::BYTES;
use loader_store::{Location, Locator, StorageOptions, cache};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;
use serde_json::json;

use crate::call::{attached, detached};
use crate::columns::ColumnValues;
use crate::settings::from_plain_values;
use crate::single_rows;

#[pyclass(frozen, weakref, module = "shardline._native")]
pub struct Data {
    pub core: rows::Data,
    /// Keeps what has been looked up for one row of tokens for the next.
    access: PerProcess<OnceLock<Mutex<RandomAccess>>>,
}

impl From<rows::Data> for Data {
    fn from(core: rows::Data) -> Self {
        Self { core, access: PerProcess::default() }
    }
}

impl Data {
    fn of_rows(rows: Arc<dyn Rows>) -> Self {
        rows::Data::Rows(rows).into()
    }

    fn of_blend(blend: Blend) -> Self {
        rows::Data::Blended(blend.into()).into()
    }

    fn rows(&self) -> Result<&Arc<dyn Rows>> {
        match &self.core {
            rows::Data::Rows(rows) => Ok(rows),
            rows::Data::Streamed(_) => Err(error!(
                Usage,
                "a streamed dataset has no numbered samples or columns; run `shardtool index` on it"
            )),
            rows::Data::Blended(_) => {
                Err(error!(Usage, "a Blend is an endless stream that only a Loader reads; use its sources"))
            }
        }
    }

    pub fn dataset(&self) -> Result<&Arc<Dataset>> {
        Samples::behind(self.rows()?).ok_or_else(|| {
            error!(
                Usage,
                "these rows are not whole samples, which Documents, Clips, Timesteps, vision=, layers and keys need; \
                 use the dataset that they are made from, or a subset of that"
            )
        })
    }

    fn subset_of(&self, numbers: Bitmap) -> Result<Self> {
        views::subset(self.rows()?, numbers).map(Self::of_rows)
    }

    /// Returns those of its sources whose samples have a member with this extension.
    fn sources_with(&self, extension: &str) -> Vec<Arc<dyn Rows>> {
        let mut sources = self.core.sources();
        sources.retain(|rows| rows.dataset().members_with(BYTES).contains(extension));
        sources
    }
}

fn locate(name: &str, options: Vec<(String, String)>) -> Result<Location> {
    Locator::new(StorageOptions::new(options)?).parse(name)
}

/// The places in a list of the keys that are missing, listed twice, and shared by samples.
type KeyFaults = (Vec<usize>, Vec<usize>, Vec<usize>);

#[pymethods]
impl Data {
    #[new]
    fn open(
        py: Python<'_>,
        sources: Vec<String>,
        cache: Option<PathBuf>,
        cache_size: Option<u64>,
        stream: Option<bool>,
        split: Option<&str>,
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        detached(py, || {
            let cache = cache::Settings::resolve(cache.as_deref(), cache_size)?;
            let (storage, split) = (StorageOptions::new(options)?, split.map(Split::named));
            let opened = shardtool::open::open(&sources, &OpenOptions { cache, storage, stream, split })?;
            Ok(rows::Data::from(opened).into())
        })
    }

    /// Pins the sources' names. Each source comes with whether the caller gave it as a path object.
    #[staticmethod]
    fn pin(
        py: Python<'_>,
        sources: Vec<(String, bool)>,
        options: Vec<(String, String)>,
    ) -> PyResult<Vec<String>> {
        detached(py, || {
            let mut locator = Locator::new(StorageOptions::new(options)?);
            sources
                .iter()
                .map(|(source, is_path)| dataset::source::pin(source, *is_path, &mut locator))
                .collect()
        })
    }

    #[staticmethod]
    #[pyo3(signature = (*parts))]
    fn concatenate(py: Python<'_>, parts: Vec<Bound<'_, Self>>) -> PyResult<Self> {
        attached(py, || {
            let parts = parts.iter().map(|part| part.get().rows().cloned()).collect::<Result<_>>()?;
            views::concatenate(parts).map(Self::of_rows)
        })
    }

    /// Creates a blend. Each change is its first row, and an amount for each source.
    #[staticmethod]
    #[pyo3(signature = (*sources, names, shares, repeats, changes))]
    fn blend(
        py: Python<'_>,
        sources: Vec<Bound<'_, Self>>,
        names: Vec<String>,
        shares: Option<Vec<f64>>,
        repeats: Option<Vec<f64>>,
        changes: Vec<(u64, Vec<f64>)>,
    ) -> PyResult<Self> {
        let named = names.into_iter().zip(sources.iter().map(|data| data.get().core.clone())).collect();
        let amounts = shares.map(Amounts::Shares).or(repeats.map(Amounts::Repeats)).unwrap_or(Amounts::Whole);
        let changes: Vec<_> = changes.into_iter().map(|(from, amounts)| Change { from, amounts }).collect();
        attached(py, || Blend::new(named, &amounts, &changes).map(Self::of_blend))
    }

    /// Returns a blend as another process has resumed it.
    fn with_timeline(&self, py: Python<'_>, timeline: &str) -> PyResult<Self> {
        attached(py, || {
            let blend = self.core.blend().ok_or_else(|| error!(Internal, "only a blend has a timeline"))?;
            blend.with_timeline(Timeline::from_json(timeline)?).map(Self::of_blend)
        })
    }

    fn token_rows(&self, py: Python<'_>, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let options = from_plain_values(options)?;
        detached(py, || Ok(Self::of_rows(Arc::new(TokenRows::of(self.rows()?, &options)?))))
    }

    fn documents(&self, py: Python<'_>, extension: Option<&str>, length: Option<u64>) -> PyResult<Self> {
        detached(py, || {
            Ok(Self::of_rows(Arc::new(DocumentRows::new(self.dataset()?.clone(), extension, length)?)))
        })
    }

    /// Returns the dataset as it was when it had this digest, if samples have only been appended since.
    fn before_append(&self, py: Python<'_>, digest: String) -> PyResult<Option<Self>> {
        let (rows::Data::Rows(rows), Ok(digest)) = (&self.core, digest.try_into()) else { return Ok(None) };
        detached(py, || Ok(rows.before_append(digest)?.map(Self::of_rows)))
    }

    fn vision_rows(
        &self,
        py: Python<'_>,
        options: &Bound<'_, PyAny>,
        vision: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (options, vision) = (from_plain_values(options)?, from_plain_values(vision)?);
        detached(py, || {
            Ok(Self::of_rows(Arc::new(VisionRows::new(self.dataset()?.clone(), &options, Arc::new(vision))?)))
        })
    }

    fn clips(&self, py: Python<'_>, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let options = from_plain_values(options)?;
        detached(py, || Ok(Self::of_rows(Arc::new(Clips::new(self.dataset()?.clone(), options)?))))
    }

    fn timesteps(&self, py: Python<'_>, extension: Option<&str>) -> PyResult<Self> {
        detached(py, || Ok(Self::of_rows(Arc::new(Timesteps::new(self.dataset()?.clone(), extension)?))))
    }

    /// Returns which part of a sample each row is, if the rows are such parts.
    #[getter]
    fn part(&self) -> Option<&'static str> {
        match self.core.shape() {
            RowShape::Clip => Some("clip"),
            RowShape::Step => Some("step"),
            RowShape::Sample | RowShape::Tokens { .. } => None,
        }
    }

    /// Returns the description of the model, if any rows have images.
    #[getter]
    fn vision(&self) -> Option<String> {
        self.core.vision().map(|vision| vision.description.clone())
    }

    /// Returns the length of the rows, the extension of their member and their `multiple_of`, if the rows are tokens.
    #[getter]
    fn token_row(&self) -> Option<(u64, &str, u64)> {
        let RowShape::Tokens { length, extension, multiple_of } = self.core.shape() else { return None };
        Some((*length, extension, *multiple_of))
    }

    #[getter]
    fn tokens(&self) -> Option<u64> {
        let rows: &dyn Any = &**self.rows().ok()?;
        rows.downcast_ref().map(TokenRows::tokens).or_else(|| rows.downcast_ref().map(VisionRows::tokens))
    }

    #[getter]
    fn is_blend(&self) -> bool {
        self.core.blend().is_some()
    }

    /// Selects samples by number. Each piece holds int64 values, none of which is negative.
    fn subset(&self, py: Python<'_>, pieces: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut bitmap = Bitmap::new();
        for piece in pieces.try_iter()? {
            let piece: PyBackedBytes = piece?.extract()?;
            let numbers = piece.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
            detached(py, || subset::select(&mut bitmap, numbers))?;
        }
        detached(py, || self.subset_of(bitmap))
    }

    /// Selects samples by a mask that has a bit for each sample, the lowest of each byte first.
    fn subset_by_mask(&self, py: Python<'_>, mask: &[u8]) -> PyResult<Self> {
        detached(py, || self.subset_of(bitmap_of_mask(mask)))
    }

    /// Selects samples by key. There is no subset if no key was found.
    fn subset_by_keys(
        &self,
        py: Python<'_>,
        keys: Vec<PyBackedBytes>,
    ) -> PyResult<(Option<Self>, KeyFaults)> {
        detached(py, || {
            let FoundKeys { numbers, missing, listed_twice, shared } = self.dataset()?.find_keys(&keys)?;
            let subset = (!numbers.is_empty()).then(|| self.subset_of(numbers)).transpose()?;
            Ok((subset, (missing, listed_twice, shared)))
        })
    }

    fn encode_subset(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        detached(py, || views::encode_subset(self.rows()?))
    }

    fn decode_subset(&self, py: Python<'_>, encoded: &[u8]) -> PyResult<Self> {
        detached(py, || views::decode_subset(self.rows()?, encoded).map(Self::of_rows))
    }

    fn save_subset(&self, py: Python<'_>, name: &str, options: Vec<(String, String)>) -> PyResult<()> {
        detached(py, || locate(name, options)?.put(&views::encode_subset(self.rows()?)?, true))
    }

    fn load_subset(&self, py: Python<'_>, name: &str, options: Vec<(String, String)>) -> PyResult<Self> {
        detached(py, || {
            let file = locate(name, options)?;
            let encoded = file.read(loader_format::subset::MAX_SIZE)?;
            views::decode_subset(self.rows()?, &encoded).map(Self::of_rows).map_err(|error| error.at(file))
        })
    }

    fn join(&self, py: Python<'_>, layer: &Self) -> PyResult<Self> {
        detached(py, || Ok(Self::of_rows(Arc::new(Samples(self.dataset()?.join(layer.dataset()?)?.into())))))
    }

    /// Counts the samples that the last layer has.
    fn count_covered(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || {
            self.dataset().map(|it| it.covered_samples().map_or(it.samples(), |covered| covered.len()))
        })
    }

    fn subset_of_covered(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        detached(py, || self.dataset()?.covered_samples().map(|covered| self.subset_of(covered)).transpose())
    }

    #[getter]
    fn column_names(&self) -> Vec<String> {
        self.rows().map(|rows| rows.column_names()).unwrap_or_default()
    }

    fn column(&self, py: Python<'_>, name: &str) -> PyResult<ColumnValues> {
        let read = || {
            let (rows, mut all) = (self.rows()?, Bitmap::new());
            all.insert_range(0..rows.count());
            rows.column(name, &all)
        };
        ColumnValues::new(py, &detached(py, read)?)
    }

    fn number_of_key(&self, py: Python<'_>, key: &[u8]) -> PyResult<Option<u64>> {
        detached(py, || Ok(self.dataset()?.find_key(key)?.map(|(number, _)| number)))
    }

    /// Describes the members and the source columns of each manifest, or of streamed rows. Bare tars that are streamed have neither.
    fn layouts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let of_catalog = |catalog: &Arc<Catalog>| {
            let totals = catalog.columns.built_in.iter();
            let members = totals.filter_map(|(name, total)| {
                Some((name.strip_suffix(BYTES)?.strip_suffix('.')?, total.samples))
            });
            json!({
                "samples": catalog.samples,
                "members": members.collect::<BTreeMap<_, _>>(),
                "columns": catalog.source_columns,
                "is_layer": catalog.layer_of.is_some(),
            })
        };
        let of_reader = |reader: &dyn SampleReader| {
            let members = reader.columns().iter().flat_map(|column| &column.members).map(String::as_str);
            let members: BTreeMap<_, _> = members.chain(["json"]).map(|member| (member, 1)).collect();
            json!({"samples": 1, "members": members, "columns": reader.columns(), "is_layer": false})
        };
        let layouts: Vec<_> = match &self.core {
            rows::Data::Streamed(stream) => {
                let readers = stream.shards.iter().filter_map(|shard| shard.form.reader());
                let mut readers = Vec::from_iter(readers);
                readers.dedup_by(|one, next| std::ptr::addr_eq(*one, *next));
                let mut catalogs =
                    Vec::from_iter(stream.shards.iter().filter_map(|shard| shard.catalog.as_ref()));
                catalogs.dedup_by(|one, next| Arc::ptr_eq(one, next));
                readers.into_iter().map(of_reader).chain(catalogs.into_iter().map(of_catalog)).collect()
            }
            data => data.dataset().iter().flat_map(|dataset| dataset.catalogs()).map(of_catalog).collect(),
        };
        Ok(pythonize::pythonize(py, &layouts)?)
    }

    fn has_member(&self, extension: &str) -> bool {
        !self.sources_with(extension).is_empty()
    }

    fn check_mask(&self, py: Python<'_>, mask: &str, is_named: bool) -> PyResult<()> {
        detached(py, || {
            self.sources_with(mask).iter().try_for_each(|rows| driver::check_mask(rows, mask, is_named))
        })
    }

    #[getter]
    fn class_conflict(&self) -> Option<&str> {
        self.core.class_conflict()
    }

    #[getter]
    fn count(&self) -> Option<u64> {
        self.core.count()
    }

    #[getter]
    fn classes(&self) -> Option<Vec<String>> {
        self.core.classes().map(<[String]>::to_vec)
    }

    #[getter]
    fn digest(&self) -> String {
        self.core.digest().to_string()
    }

    /// Returns a row's key and the bytes of its members.
    fn get<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Bound<'py, PyDict>> {
        let rows = attached(py, || self.rows())?;
        let extension = match rows.shape() {
            RowShape::Sample => return single_rows::sample(py, rows, number),
            RowShape::Clip | RowShape::Step => return single_rows::part(py, rows, number),
            RowShape::Tokens { extension, .. } => extension,
        };
        let access = self.access.get();
        let access = access.get_or_init(|| Mutex::new(RandomAccess::new(rows, &[extension])));
        single_rows::token_row(py, access, extension, number)
    }
}
