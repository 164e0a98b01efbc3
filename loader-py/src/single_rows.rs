//! Rows and members that are read one at a time, outside any batch.

use std::sync::Arc;

use loader_base::sync::Mutex;
use loader_base::{ensure, stats};
use loader_core::driver::{RandomAccess, read_part};
use loader_core::fetch::{self, MemberReads, RowView, direct};
use loader_core::order::RowId;
use loader_core::rows::recordings::{SAMPLE, START};
use loader_core::rows::tokens::LENGTHS;
use loader_core::rows::{Data, Extent, Rows};
use loader_format::sample::Layout;
use loader_format::{name, npy};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::call::{attached, detached};
use crate::{batch, data};

pub fn sample<'py>(py: Python<'py>, rows: &Arc<dyn Rows>, row: u64) -> PyResult<Bound<'py, PyDict>> {
    let (shard, parts) = detached(py, || {
        let data = Data::Rows(rows.clone());
        let (dataset, number) = data.first_sample(0, row)?.expect("the rows are numbered");
        let parts = direct::read_sample(dataset, number, &Arc::default())?;
        Ok((dataset.locate(number).shard.clone(), parts))
    })?;
    let (mut layout, parts) = (Layout::default(), parts.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let sample = attached(py, || layout.read(&parts).map_err(|error| error.at(shard.location())))?;
    let members = PyDict::new(py);
    members.set_item("__key__", batch::name(py, sample.key())?)?;
    for member in sample.members() {
        members.set_item(name::extension(member.extension), PyBytes::new(py, member.data))?;
    }
    Ok(members)
}

/// Returns where a clip or a step is, with the `txt` and the `json` that a loader would give it.
pub fn part<'py>(py: Python<'py>, rows: &Arc<dyn Rows>, row: u64) -> PyResult<Bound<'py, PyDict>> {
    let found = detached(py, || read_part(rows, row, &["txt", "json"]))?;
    let members = PyDict::new(py);
    members.set_item("__key__", batch::name(py, &found.key)?)?;
    members.set_item(SAMPLE, found.segment.sample)?;
    match found.segment.extent {
        Extent::Span { span, .. } => members.set_item(START, span.start)?,
        Extent::Step { step, .. } => members.set_item(START, step)?,
        Extent::Whole | Extent::Elements { .. } => {}
    }
    found
        .members
        .iter()
        .try_for_each(|(extension, bytes)| members.set_item(extension, PyBytes::new(py, bytes)))?;
    Ok(members)
}

pub fn token_row<'py>(
    py: Python<'py>,
    access: &Mutex<RandomAccess>,
    extension: &str,
    row: u64,
) -> PyResult<Bound<'py, PyDict>> {
    let encode = |view: &RowView<'_>| {
        let (dtypes, runs): (Vec<_>, Vec<_>) = view.array(extension).unzip();
        ensure!(
            dtypes.iter().all(|&dtype| dtype == dtypes[0]),
            Data,
            "the tokens of row {row} are stored in several types; read it with a Loader, which converts them"
        );
        let lengths: Vec<u8> =
            view.segments.iter().flat_map(|&length| i64::from(length).to_le_bytes()).collect();
        let tokens = npy::encode(dtypes[0].code(), &[view.tokens()], &runs.concat());
        Ok((view.key.to_vec(), tokens, npy::encode("i8", &[view.segments.len()], &lengths)))
    };
    let ((key, tokens, lengths), samples) = detached(py, || {
        let mut access = access.lock();
        Ok((access.with_row(row, encode)?, access.samples(row)?))
    })?;
    let members = PyDict::new(py);
    members.set_item("__key__", batch::name(py, &key)?)?;
    members.set_item(extension, PyBytes::new(py, &tokens))?;
    members.set_item(LENGTHS, PyBytes::new(py, &lengths))?;
    members.set_item("__samples__", samples)?;
    Ok(members)
}

/// Counts the reads of one loader.
#[pyclass(frozen, module = "shardline._native")]
pub struct Meter(pub Arc<stats::Meter>);

#[pyclass(frozen, module = "shardline._native")]
pub struct MemberFile {
    #[pyo3(get)]
    size: u64,
    file: Mutex<fetch::MemberFile>,
}

#[pymethods]
impl MemberFile {
    #[new]
    fn open(
        py: Python<'_>,
        data: &data::Data,
        source: u16,
        index: u64,
        extensions: Vec<String>,
        meter: Option<&Meter>,
    ) -> PyResult<Self> {
        let (row, meter) =
            (RowId { source, index, epoch: 0, place: 0 }, meter.map(|it| it.0.clone()).unwrap_or_default());
        let file = detached(py, || fetch::MemberFile::open(&data.core, row, &extensions, &meter))?;
        Ok(Self { size: file.size(), file: Mutex::new(file) })
    }

    fn read(&self, py: Python<'_>, start: u64, count: u64) -> PyResult<Vec<u8>> {
        detached(py, || Ok(self.file.lock().read_at(start, count)?.to_vec()))
    }
}

/// Returns the seconds and the bytes of this thread's reads from member files since it last asked.
#[pyfunction]
pub fn take_member_reads() -> (f64, u64) {
    let reads = MemberReads::take();
    (reads.time.as_secs_f64(), reads.bytes)
}
