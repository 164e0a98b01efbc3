//! Gives the image fields an AVIF decoder, through Pillow and the package's `_avif` module.

use loader_base::Result;
use loader_fields::image::DecodedAvif;
use loader_format::orientation::Orientation;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::callback::{Failure, in_python};

pub fn decode(data: &[u8]) -> Result<DecodedAvif> {
    in_python(&Failure::default(), |py| {
        let decoded = py.import("shardline._avif")?.call_method1("decode", (PyBytes::new(py, data),))?;
        let (pixels, size, channels, orientation): (Bound<'_, PyBytes>, _, _, _) = decoded.extract()?;
        Ok(DecodedAvif {
            pixels: pixels.as_bytes().to_vec(),
            size,
            channels,
            orientation: Orientation::new(orientation),
        })
    })
}
