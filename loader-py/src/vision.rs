//! What `VisionConfig` needs of the core.

use loader_core::rows::vision::Sizing;
use loader_store::{Locator, net};
use pyo3::prelude::*;

use crate::call::detached;
use crate::settings::from_plain_values;

const MAX_BYTES: u64 = 64 << 20;

/// Returns the number of tokens that an image of this width and height takes.
#[pyfunction]
pub fn image_tokens(sizing: &Bound<'_, PyAny>, size: [u32; 2]) -> PyResult<u64> {
    from_plain_values(sizing).map(|sizing: Sizing| sizing.tokens(size))
}

/// Returns the bytes of a file in the model's folder, or `None` if there is no such file.
#[pyfunction]
pub fn read_model_file(py: Python<'_>, folder: &str, name: &str) -> PyResult<Option<Vec<u8>>> {
    detached(py, || {
        let _net = net::lease();
        Locator::default().parse(folder)?.join(name).read_if_present(MAX_BYTES)
    })
}
