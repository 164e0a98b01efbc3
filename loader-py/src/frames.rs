//! Crops, scales and flips the frames of a video, which the package decodes, as the core does an image.

use std::cell::RefCell;

use loader_core::codec::{Codec, Column};
use loader_fields::image::{Draws, Image, Scratch};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::batch::{self, Row};
use crate::buffer::bytes_of;
use crate::call::{attached, detached};
use crate::pipeline::Pipeline;
use crate::settings::from_plain_values;

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// One field of one sample, whose frames all get the same draws.
#[pyclass(frozen, module = "shardline._native")]
pub struct Frames {
    image: Image,
    key: loader_base::random::Key,
    bucket: usize,
}

#[pymethods]
impl Frames {
    /// `options` are those of the core's `Image`.
    #[new]
    fn new(pipeline: &Pipeline, row: &Row, field: &str, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let row = row.core();
        Ok(Self {
            image: from_plain_values(options)?,
            key: pipeline.0.field_key(row, field),
            bucket: row.bucket.into(),
        })
    }

    #[staticmethod]
    fn check(options: &Bound<'_, PyAny>) -> PyResult<()> {
        let image: Image = from_plain_values(options)?;
        attached(options.py(), || image.check())
    }

    /// From 0 to 1, for the place of the clip.
    #[getter]
    fn draw(&self) -> f64 {
        self.key.with(Draws::ClipTime as u64).generator().uniform(0.0, 1.0)
    }

    fn render<'py>(
        &self,
        py: Python<'py>,
        pixels: PyBuffer<u8>,
        width: u32,
        height: u32,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (array, slot) = detached(py, || {
            let frame = bytes_of(&pixels)?;
            SCRATCH.with_borrow_mut(|scratch| {
                self.image.render(frame, [width, height], (self.key, self.bucket), scratch)
            })
        })?;
        batch::column(py, Column::Dense { slot, array })
    }
}
