//! Crops, scales and flips the frames of a video, which the package decodes, as the core does an image.

use std::cell::RefCell;

use loader_core::codec::Codec;
use loader_fields::image::{Draws, Image, Scratch};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::buffer::bytes_of;
use crate::call::attached;
use crate::settings::from_plain_values;
use crate::{batch, python_field};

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
    /// Prepares to render the frames of one row. `options` are those of the core's `Image`.
    #[new]
    fn new(draws: &python_field::Draws, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { image: from_plain_values(options)?, key: draws.key, bucket: draws.bucket })
    }

    #[staticmethod]
    fn check(options: &Bound<'_, PyAny>) -> PyResult<()> {
        let image: Image = from_plain_values(options)?;
        attached(options.py(), || image.check())
    }

    /// Returns a random number from 0 to 1 that chooses the place of the clip.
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
        let rendered = py.detach(|| {
            let frame = bytes_of(&pixels)?;
            SCRATCH.with_borrow_mut(|scratch| {
                self.image.render(frame, [width, height], (self.key, self.bucket), scratch)
            })
        });
        let (array, slot) = attached(py, || rendered)?;
        batch::array(py, slot, array.dtype, &array.shape)
    }
}
