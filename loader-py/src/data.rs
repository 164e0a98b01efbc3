//! Datasets.

use std::path::PathBuf;
use std::sync::Arc;

use loader_base::sync::Mutex;
use loader_base::{Result, error};
use loader_core::dataset::blend::{Blend, Change};
use loader_core::dataset::mix::Amounts;
use loader_core::dataset::selection::{Bitmap, bitmap_of_mask};
use loader_core::dataset::subset::{self, Selectable};
use loader_core::dataset::timeline::Timeline;
use loader_core::dataset::tokens::{LENGTHS, TokenView};
use loader_core::dataset::{self, Dataset, FoundKeys, OpenOptions};
use loader_format::name::extension;
use loader_format::sample::Layout;
use loader_store::{Location, Locator, StorageOptions, cache};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict};

use crate::batch::name;
use crate::call::{attached, detached};
use crate::columns::ColumnValues;
use crate::settings::from_plain_values;

#[pyclass(frozen, weakref, module = "shardline._native")]
pub struct Data(pub dataset::Data);

impl Data {
    fn indexed(&self) -> Result<&Arc<Dataset>> {
        match &self.0 {
            dataset::Data::Indexed(dataset) => Ok(dataset),
            dataset::Data::Streamed(_) => Err(error!(
                Usage,
                "a streamed dataset has no numbered samples or columns; run `shardtool index` on it"
            )),
            dataset::Data::Tokens(_) => Err(error!(
                Usage,
                "rows of tokens have no keys, columns or layers of their own, and are mixed with Blend; for the \
                 others, use the dataset that they are made from"
            )),
            dataset::Data::Blended(_) => {
                Err(error!(Usage, "a Blend is an endless stream that only a Loader reads; use its sources"))
            }
        }
    }

    fn subset_of(&self, numbers: Bitmap) -> Result<Self> {
        match &self.0 {
            dataset::Data::Tokens(view) => TokenView::subset(view.clone(), numbers).map(Self::of_tokens),
            _ => Dataset::subset(self.indexed()?.clone(), numbers).map(Self::of),
        }
    }

    fn encoded_subset(&self) -> Result<Vec<u8>> {
        match &self.0 {
            dataset::Data::Tokens(view) => view.encode_subset(),
            _ => self.indexed()?.encode_subset(),
        }
    }

    fn decoded_subset(&self, bytes: &[u8]) -> Result<Self> {
        Ok(Self(match &self.0 {
            dataset::Data::Tokens(view) => {
                dataset::Data::Tokens(TokenView::decode_subset(view.clone(), bytes)?)
            }
            _ => dataset::Data::Indexed(Dataset::decode_subset(self.indexed()?.clone(), bytes)?),
        }))
    }

    /// Returns its rows of tokens, or those of each source of a blend.
    fn token_views(&self) -> impl Iterator<Item = &Arc<TokenView>> {
        let sources = self.0.blend().into_iter().flat_map(|blend| blend.sources()).map(|source| &source.data);
        sources
            .chain(Some(&self.0).filter(|data| data.blend().is_none()))
            .filter_map(dataset::Data::token_view)
    }

    fn of_tokens(view: TokenView) -> Self {
        Self(dataset::Data::Tokens(Arc::new(view)))
    }

    fn of_blend(blend: Blend) -> Self {
        Self(dataset::Data::Blended(Arc::new(blend)))
    }

    fn of(dataset: Dataset) -> Self {
        Self(dataset::Data::Indexed(Arc::new(dataset)))
    }
}

fn locate(name: &str, options: Vec<(String, String)>) -> Result<Location> {
    Locator::new(StorageOptions::new(options)?).parse(name)
}

fn amounts(shares: Option<Vec<f64>>, repeats: Option<Vec<f64>>) -> Amounts {
    shares.map(Amounts::Shares).or(repeats.map(Amounts::Repeats)).unwrap_or(Amounts::Whole)
}

fn token_row<'py>(py: Python<'py>, view: &TokenView, number: u64) -> PyResult<Bound<'py, PyDict>> {
    let row = detached(py, || view.get(number))?;
    let members = PyDict::new(py);
    members.set_item("__key__", row.key.to_string())?;
    members.set_item(view.extension(), PyBytes::new(py, &row.tokens))?;
    members.set_item(LENGTHS, PyBytes::new(py, &row.lengths))?;
    members.set_item("__samples__", row.samples)?;
    Ok(members)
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
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        detached(py, || {
            let (cache, storage) =
                (cache::Settings::resolve(cache.as_deref(), cache_size)?, StorageOptions::new(options)?);
            dataset::Data::open(&sources, &OpenOptions { cache, storage, stream }).map(Self)
        })
    }

    #[staticmethod]
    fn pin(py: Python<'_>, sources: Vec<String>, options: Vec<(String, String)>) -> PyResult<Vec<String>> {
        detached(py, || {
            let mut locator = Locator::new(StorageOptions::new(options)?);
            sources.iter().map(|source| dataset::source::pin(source, &mut locator)).collect()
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
        attached(py, || {
            let sources =
                sources.iter().map(|source| source.get().indexed().cloned()).collect::<Result<_>>()?;
            Dataset::mix(sources, &amounts(shares, repeats), size).map(Self::of)
        })
    }

    /// Each change is its first row, and an amount for each source.
    #[staticmethod]
    fn blend(
        py: Python<'_>,
        sources: Vec<(String, Bound<'_, Self>)>,
        shares: Option<Vec<f64>>,
        repeats: Option<Vec<f64>>,
        changes: Vec<(u64, Vec<f64>)>,
    ) -> PyResult<Self> {
        let named = sources.into_iter().map(|(name, data)| (name, data.get().0.clone())).collect();
        let changes: Vec<_> = changes.into_iter().map(|(from, amounts)| Change { from, amounts }).collect();
        attached(py, || Blend::new(named, &amounts(shares, repeats), &changes).map(Self::of_blend))
    }

    /// A blend as another process has resumed it.
    fn with_timeline(&self, py: Python<'_>, timeline: &str) -> PyResult<Self> {
        attached(py, || {
            let blend = self.0.blend().ok_or_else(|| error!(Internal, "only a blend has a timeline"))?;
            blend.with_timeline(Timeline::from_json(timeline)?).map(Self::of_blend)
        })
    }

    fn token_rows(&self, py: Python<'_>, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let options = from_plain_values(options)?;
        detached(py, || TokenView::new(self.indexed()?.clone(), &options).map(Self::of_tokens))
    }

    /// If its rows are tokens, their length and the extension of their member.
    #[getter]
    fn token_row(&self) -> Option<(u64, &str)> {
        self.0.token_view().map(|view| (view.length(), view.extension()))
    }

    #[getter]
    fn tokens(&self) -> Option<u64> {
        let dataset::Data::Tokens(view) = &self.0 else { return None };
        view.tokens()
    }

    /// Whether its rows tell their source.
    #[getter]
    fn has_sources(&self) -> bool {
        self.0.blend().is_some() || self.mix_counts().is_some()
    }

    /// Each piece holds int64 values, none negative.
    fn subset(&self, py: Python<'_>, pieces: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut bitmap = Bitmap::new();
        for piece in pieces.try_iter()? {
            let piece: PyBackedBytes = piece?.extract()?;
            let numbers = piece.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
            detached(py, || subset::select(&mut bitmap, numbers))?;
        }
        detached(py, || self.subset_of(bitmap))
    }

    /// `mask` has a bit for each sample, the lowest of each byte first.
    fn subset_by_mask(&self, py: Python<'_>, mask: &[u8]) -> PyResult<Self> {
        detached(py, || self.subset_of(bitmap_of_mask(mask)))
    }

    /// There is no subset if no key was found.
    fn subset_by_keys(
        &self,
        py: Python<'_>,
        keys: Vec<PyBackedBytes>,
    ) -> PyResult<(Option<Self>, KeyFaults)> {
        detached(py, || {
            let FoundKeys { numbers, missing, listed_twice, shared } = self.indexed()?.find_keys(&keys)?;
            let subset = (!numbers.is_empty()).then(|| self.subset_of(numbers)).transpose()?;
            Ok((subset, (missing, listed_twice, shared)))
        })
    }

    fn encode_subset(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        detached(py, || self.encoded_subset())
    }

    fn decode_subset(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<Self> {
        detached(py, || self.decoded_subset(bytes))
    }

    fn save_subset(&self, py: Python<'_>, name: &str, options: Vec<(String, String)>) -> PyResult<()> {
        detached(py, || locate(name, options)?.put(&self.encoded_subset()?, true))
    }

    fn load_subset(&self, py: Python<'_>, name: &str, options: Vec<(String, String)>) -> PyResult<Self> {
        detached(py, || {
            let file = locate(name, options)?;
            self.decoded_subset(&file.read(loader_format::subset::MAX_SIZE)?).map_err(|error| error.at(file))
        })
    }

    fn join(&self, py: Python<'_>, layer: &Self) -> PyResult<Self> {
        detached(py, || self.indexed()?.join(layer.indexed()?).map(Self::of))
    }

    /// How many samples the last layer has.
    fn count_covered(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || {
            self.indexed().map(|it| it.covered_samples().map_or(it.samples(), |covered| covered.len()))
        })
    }

    fn subset_of_covered(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        detached(py, || self.indexed()?.covered_samples().map(|covered| self.subset_of(covered)).transpose())
    }

    #[getter]
    fn column_names(&self) -> Vec<String> {
        self.indexed().map(|dataset| dataset.column_names()).unwrap_or_default()
    }

    fn column(&self, py: Python<'_>, name: &str) -> PyResult<ColumnValues> {
        ColumnValues::new(py, &detached(py, || self.indexed()?.column(name))?)
    }

    fn number_of_key(&self, py: Python<'_>, key: &[u8]) -> PyResult<Option<u64>> {
        detached(py, || self.indexed()?.number_of_key(key))
    }

    fn has_token_array(&self, extension: &str) -> bool {
        self.token_views().any(|view| view.has_array(extension))
    }

    fn check_mask(&self, py: Python<'_>, mask: &str, is_named: bool) -> PyResult<()> {
        let mut masked = self.token_views().filter(|view| view.has_array(mask));
        detached(py, || masked.try_for_each(|view| view.check_mask(mask, is_named)))
    }

    #[getter]
    fn class_conflict(&self) -> Option<&str> {
        self.0.class_conflict()
    }

    fn open_member(
        &self,
        py: Python<'_>,
        epoch: u64,
        number: u64,
        extensions: Vec<String>,
    ) -> PyResult<MemberFile> {
        let file = detached(py, || {
            let (dataset, index) =
                self.0.dataset_of(number).map_or_else(|| Ok((self.indexed()?, number)), Ok)?;
            dataset.open_member(epoch, index, &extensions)
        })?;
        Ok(MemberFile { size: file.size(), file: Mutex::new(file) })
    }

    #[getter]
    fn samples(&self) -> Option<u64> {
        self.0.samples()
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
        if let dataset::Data::Tokens(view) = &self.0 {
            return token_row(py, view, number);
        }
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

#[pyclass(frozen, module = "shardline._native")]
pub struct MemberFile {
    #[pyo3(get)]
    size: u64,
    file: Mutex<dataset::MemberFile>,
}

#[pymethods]
impl MemberFile {
    fn read(&self, py: Python<'_>, start: u64, count: u64) -> PyResult<Vec<u8>> {
        detached(py, || Ok(self.file.lock().read_at(start, count)?.to_vec()))
    }
}
