//! Writes shards.

use loader_base::sync::Mutex;
use loader_base::{Result, ensure, error};
use loader_store::{Locator, StorageOptions};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use shardtool::write::{self, Existing, LayerOptions, WriterOptions, WriterPart};

use crate::call::detached;
use crate::data::Data;

#[pyclass(frozen, module = "shardline._native")]
pub struct Writer {
    open: Mutex<Option<write::Writer>>,
    pid: u32,
}

/// `WriterSettings` of `_native.pyi`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    shard_size: u64,
    classes: Option<Vec<String>>,
    columns: Vec<String>,
    tokenizer: Option<String>,
    overwrite: bool,
    append: bool,
    part: Option<(u64, u64)>,
    layer_of: Option<Py<Data>>,
    replace: Vec<String>,
}

impl Settings {
    fn resolve(self, locator: &mut Locator) -> Result<WriterOptions> {
        let Self { shard_size, classes, columns, tokenizer, overwrite, append, part, layer_of, replace } =
            self;
        let base = layer_of.map(|data| data.get().dataset().cloned()).transpose()?;
        let existing = match (append, overwrite) {
            (true, _) => Existing::Append,
            (false, true) => Existing::Replace,
            (false, false) => Existing::Refuse,
        };
        Ok(WriterOptions {
            shard_size,
            classes,
            columns,
            tokenizer: tokenizer.map(|source| write::tokenizer::describe(&source, locator)).transpose()?,
            existing,
            overwrite_advice: "add to it with append=True, or replace it with overwrite=True",
            part: part.map(|(number, count)| WriterPart { number, count }),
            layer: base.map(|base| LayerOptions { base, replace }),
        })
    }
}

impl Writer {
    /// Runs `work` on the writer without the GIL. The writer is `None` once it has been closed.
    fn with(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Option<write::Writer>) -> Result<()> + Send,
    ) -> PyResult<()> {
        detached(py, || {
            ensure!(
                self.pid == std::process::id(),
                Usage,
                "a Writer cannot be used after a fork; send samples to the process that made it"
            );
            work(&mut self.open.lock())
        })
    }
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        py: Python<'_>,
        destination: &str,
        settings: Settings,
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let writer = detached(py, || {
            let mut locator = Locator::new(StorageOptions::new(options)?);
            let folder = locator.parse(destination)?;
            write::Writer::new(&folder, settings.resolve(&mut locator)?)
        })?;
        Ok(Self { open: Mutex::new(Some(writer)), pid: std::process::id() })
    }

    fn write(&self, py: Python<'_>, key: &[u8], members: Vec<(String, PyBackedBytes)>) -> PyResult<()> {
        let members: Vec<(&str, &[u8])> =
            members.iter().map(|(extension, data)| (&**extension, &**data)).collect();
        self.with(py, |open| {
            open.as_mut().ok_or_else(|| error!(Usage, "the Writer is closed"))?.write(key, &members)
        })
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |open| open.take().map_or(Ok(()), write::Writer::finish))
    }

    #[staticmethod]
    fn finish_parts(py: Python<'_>, destination: &str, options: Vec<(String, String)>) -> PyResult<()> {
        detached(py, || write::finish_parts(&Locator::new(StorageOptions::new(options)?).parse(destination)?))
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |open| open.take().map_or(Ok(()), write::Writer::abandon))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // A forked child must not remove the file that its parent is writing.
        if self.pid != std::process::id() {
            std::mem::forget(std::mem::take(&mut self.open));
        }
    }
}
