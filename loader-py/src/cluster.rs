//! `pack`, `index` and `verify`, in pieces that a cluster can share out.

use loader_base::sync::Mutex;
use loader_base::{Result, error};
use loader_core::dataset::{Data, OpenOptions};
use loader_format::encoding;
use loader_store::{Locator, StorageOptions};
use pyo3::prelude::*;
use pythonize::pythonize;
use serde_json::json;
use shardtool::review;
use shardtool::write;
use shardtool::write::pack::{
    self, ClassOptions, Labels, PackJob, TableOptions, Task, TokenOptions, Written,
};

use crate::call::{detached, from_json};
use crate::settings::from_plain_values;

/// `PackOptions` of `_native.pyi`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct PackOptions {
    shard_size: u64,
    seed: Option<u64>,
    shuffle_buffer: Option<u64>,
    #[pyo3(from_py_with = from_plain_values)]
    format: Option<pack::Format>,
    #[pyo3(from_py_with = from_plain_values)]
    keys: pack::Keys,
    split: Option<String>,
    join: bool,
    include: Vec<String>,
    exclude: Vec<String>,
    require: Vec<String>,
    skip_bad: bool,
    dry_run: bool,
    overwrite: bool,
    sync: bool,
    labels: Option<String>,
    file_column: Option<String>,
    label_column: Option<String>,
    text_column: Option<String>,
    label_separator: Option<String>,
    delimiter: Option<String>,
    no_header: bool,
    encoding: Option<String>,
    classes_from: Option<String>,
    numbered_classes: bool,
    literal_labels: bool,
    arrays: Vec<String>,
    columns: Vec<String>,
    tokenizer: Option<String>,
    tokens_column: Option<String>,
    mask_column: Option<String>,
    special_tokens: Option<String>,
    end_token: Option<String>,
    dtype: Option<String>,
    separate: bool,
}

/// Parses the text of an option, if it was given.
fn parsed<T>(name: &str, text: Option<String>, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    text.map(|text| parse(&text).map_err(|error| error.at(name))).transpose()
}

impl PackOptions {
    fn resolve(self, source: &str, locator: &mut Locator) -> Result<pack::Options> {
        let table = TableOptions {
            file_column: self.file_column,
            label_column: self.label_column,
            text_column: self.text_column,
            delimiter: parsed("delimiter", self.delimiter, TableOptions::parse_delimiter)?,
            no_header: self.no_header,
            encoding: parsed("encoding", self.encoding, encoding::by_name)?,
        };
        let classes = ClassOptions {
            known: self.classes_from.map(|shards| ClassOptions::classes_in(&shards, locator)).transpose()?,
            numbered: self.numbered_classes,
            literal: self.literal_labels,
            separator: parsed("label_separator", self.label_separator, TableOptions::parse_separator)?,
        };
        let tokens = TokenOptions {
            tokenizer: self.tokenizer,
            tokens_column: self.tokens_column,
            mask_column: self.mask_column,
            special_tokens: parsed("special_tokens", self.special_tokens, pack::SpecialTokens::parse)?,
            end_token: self.end_token,
            dtype: parsed("dtype", self.dtype, TokenOptions::parse_dtype)?,
            separate: self.separate,
        };
        Ok(pack::Options {
            shard_size: self.shard_size,
            seed: self.seed,
            shuffle_buffer: self.shuffle_buffer,
            tokens,
            labels: Labels::named(self.labels.as_deref(), source, locator)?,
            table,
            classes,
            arrays: self.arrays,
            columns: self.columns,
            format: self.format,
            split: parsed("split", self.split, pack::Split::parse)?,
            keys: self.keys,
            join: self.join,
            include: self.include,
            exclude: self.exclude,
            require: self.require,
            skip_bad: self.skip_bad,
            dry_run: self.dry_run,
            overwrite: self.overwrite,
            sync: self.sync,
            share: pack::Share::All,
        })
    }
}

#[pyfunction]
pub fn index(
    py: Python<'_>,
    sources: Vec<String>,
    output: Option<String>,
    overwrite: bool,
    columns: Vec<String>,
    storage: Vec<(String, String)>,
    part: Option<(usize, usize)>,
) -> PyResult<Bound<'_, PyAny>> {
    let indexed = detached(py, || {
        let mut locator = Locator::new(StorageOptions::new(storage)?);
        let output = output.map(|output| locator.parse(&output)).transpose()?;
        write::index::index(
            &sources,
            &mut locator,
            &write::index::Options { output, overwrite, columns, part },
            &(),
        )
    })?;
    Ok(pythonize(py, &indexed)?)
}

/// Faults are listed in the result, and are no error.
#[pyfunction]
pub fn verify(
    py: Python<'_>,
    sources: Vec<String>,
    decode: bool,
    storage: Vec<(String, String)>,
    part: (usize, usize),
) -> PyResult<Bound<'_, PyAny>> {
    let verified = detached(py, || {
        let options = OpenOptions { cache: None, storage: StorageOptions::new(storage)?, stream: Some(true) };
        let Data::Streamed(stream) = Data::open(&sources, &options)? else {
            unreachable!("streaming was asked for")
        };
        review::verify::verify(&stream, part, decode, &())
    })?;
    Ok(pythonize(py, &verified)?)
}

#[pyclass(frozen, module = "shardline._native")]
pub struct Packing(Mutex<Option<PackJob>>);

impl Packing {
    fn with<T>(&self, work: impl FnOnce(&mut PackJob) -> Result<T>) -> Result<T> {
        work(self.0.lock().as_mut().ok_or_else(|| error!(Usage, "the pack has ended"))?)
    }

    fn take(&self) -> Option<PackJob> {
        self.0.lock().take()
    }
}

#[pymethods]
impl Packing {
    #[new]
    fn plan(
        py: Python<'_>,
        source: &str,
        destination: &str,
        options: PackOptions,
        storage: Vec<(String, String)>,
    ) -> PyResult<Self> {
        detached(py, || {
            let mut locator = Locator::new(StorageOptions::new(storage)?);
            let options = options.resolve(source, &mut locator)?;
            let job = PackJob::plan(source, &locator.parse(destination)?, &mut locator, options, &())?;
            Ok(Self(Mutex::new(Some(job))))
        })
    }

    fn surveys(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        detached(py, || self.with(|job| job.surveys()))
    }

    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.with(|job| job.settle(&())))
    }

    fn tasks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        detached(py, || self.with(|job| Ok(job.tasks())))
    }

    fn task(&self, py: Python<'_>, number: usize) -> PyResult<String> {
        detached(py, || {
            self.with(|job| {
                Ok(serde_json::to_string(&job.task(number)?).expect("a task holds only text and numbers"))
            })
        })
    }

    #[staticmethod]
    fn run(py: Python<'_>, task: &str, threads: usize, options: Vec<(String, String)>) -> PyResult<String> {
        detached(py, || {
            let mut locator = Locator::new(StorageOptions::new(options)?);
            Ok(json!(from_json::<Task>(task)?.run(&mut locator, threads)?).to_string())
        })
    }

    /// Publishes the dataset, given the results of the tasks.
    fn finish<'py>(&self, py: Python<'py>, results: Vec<String>) -> PyResult<Bound<'py, PyAny>> {
        let packed = detached(py, || {
            let mut job = self.take().ok_or_else(|| error!(Usage, "the pack has ended"))?;
            for result in &results {
                job.record(from_json::<Written>(result)?);
            }
            job.finish(&())
        })?;
        Ok(pythonize(py, &packed)?)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.take()));
    }
}
