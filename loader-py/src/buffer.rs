//! A slot, as Python sees it.

use std::ffi::c_int;

use loader_base::ring::Slot;
use loader_base::{Result, ensure};
use pyo3::buffer::PyBuffer;
use pyo3::ffi;
use pyo3::prelude::*;

/// Bytes that arrays can view. The slot returns to its ring when this object dies, and not when an
/// export is released: numpy and torch release theirs early, and keep a reference instead.
#[pyclass(frozen, module = "shardline._native")]
pub struct Buffer(pub Slot);

#[allow(unsafe_code)]
#[pymethods]
impl Buffer {
    /// Returns the pinned tensor that owns this memory, if there is one.
    #[getter]
    fn owner(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.0.owner()?.downcast_ref::<Py<PyAny>>().map(|owner| owner.clone_ref(py))
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (start, length) = this.get().0.raw();
        // SAFETY: Python passes a valid view, which takes a reference to this object and so keeps the
        // slot alive. Rust never touches the bytes of a slot that it has handed over.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start.as_ptr().cast(), length as isize, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Returns the bytes of another object's buffer, which must not change while they are in use.
#[allow(unsafe_code)]
pub fn bytes_of(buffer: &PyBuffer<u8>) -> Result<&[u8]> {
    ensure!(buffer.is_c_contiguous(), Internal, "a buffer's bytes are not contiguous");
    if buffer.len_bytes() == 0 {
        return Ok(&[]);
    }
    // SAFETY: the export keeps that many contiguous bytes alive. Each caller passes what Ray, PyAV or a field has
    // given to it alone, and does not write to that.
    Ok(unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.len_bytes()) })
}
