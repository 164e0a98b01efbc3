//! A slot, as Python sees it.

use std::ffi::c_int;

use loader_core::ring::Slot;
use pyo3::ffi;
use pyo3::prelude::*;

/// Bytes that arrays can view. The slot returns to its ring when this object dies, and not when an
/// export is released: numpy and torch release theirs early, and keep a reference instead.
#[pyclass(frozen, module = "shardline._native")]
pub struct Buffer(pub Slot);

#[allow(unsafe_code)]
#[pymethods]
impl Buffer {
    /// The object that lent this memory, if one did.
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
