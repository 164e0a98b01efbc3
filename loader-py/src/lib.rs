//! `shardline._native`: a thin binding. The package's Python code checks arguments and builds tensors.

mod avif;
mod batch;
mod bench;
mod buffer;
mod call;
mod callback;
mod checkpoints;
mod cluster;
mod columns;
mod data;
mod driver;
mod ffmpeg;

mod pipeline;
mod python_field;
mod settings;
mod single_rows;
mod stats;
mod telemetry;
mod vision;
mod writer;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::{Batch, RaggedColumn, Row},
        bench::TakenStep,
        bench::bench_outcome,
        buffer::Buffer,
        callback::end_callbacks,
        checkpoints::{CheckpointPlace, Checkpoints},
        cluster::{Packing, index, verify},
        columns::ColumnValues,
        data::Data,
        driver::{Driver, Iteration},
        pipeline::{Cursor, EpochList, Pipeline, Prefetcher, Substitutes},
        single_rows::{MemberFile, take_member_reads},
        stats::{Recorder, Report},
        telemetry::Watch,
        vision::{image_tokens, read_model_file},
        writer::Writer,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::call::install_logger();
        loader_format::ffmpeg::provide(&crate::ffmpeg::PyAv);
        loader_fields::image::provide_avif_decoder(crate::avif::decode);
        // A panic becomes an error at its batch, and must not be printed as well.
        loader_base::error::silence_panics();
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("IS_DEBUG_BUILD", cfg!(debug_assertions))
    }

    #[pyfunction]
    fn parse_size(py: Python<'_>, text: &str) -> PyResult<u64> {
        loader_base::text::parse_size(text).map_err(|error| crate::call::exception(py, &error))
    }

    #[pyfunction]
    fn assume_local_ranks(ranks: usize) -> usize {
        loader_base::process::assume_local_ranks(ranks)
    }

    #[pyfunction]
    fn end_with_parent(py: Python<'_>, parent: u32) -> PyResult<()> {
        crate::call::attached(py, || loader_base::process::end_with_parent(parent))
    }

    #[pyfunction]
    fn without_signatures(source: &str) -> String {
        loader_core::dataset::source::without_signatures(source)
    }

    /// Returns what a member with this extension holds, if it is media or an array.
    #[pyfunction]
    fn medium_of(extension: &str) -> Option<&'static str> {
        use loader_format::measure::Medium;
        match Medium::of(extension)? {
            Medium::Image => Some("image"),
            Medium::Audio => Some("audio"),
            Medium::Video => Some("video"),
            Medium::Array => Some("array"),
            Medium::Label | Medium::Segments => None,
        }
    }

    /// Makes the process end with the status 1, after Python has done all its own clearing up.
    #[pyfunction]
    #[allow(unsafe_code)]
    fn fail_at_exit() {
        extern "C" fn fail() {
            std::process::exit(1)
        }
        // SAFETY: the caller holds the GIL, and `fail` uses nothing of Python.
        unsafe { pyo3::ffi::Py_AtExit(Some(fail)) };
    }

    /// Runs `shardtool`, which then owns the process's signals and warnings.
    #[pyfunction]
    fn command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        crate::call::log_to_terminal();
        py.detach(|| shardtool::run(program, arguments))
    }
}
