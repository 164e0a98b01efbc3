//! Metrics and traces, each on until it is closed.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Mutex;

use loader_core::telemetry::{MetricsServer, Trace};
use pyo3::prelude::*;

use crate::call::{attached, detached};
use crate::engine::Engine;

#[pyclass(frozen, module = "shardline._native")]
pub struct Watch {
    running: Mutex<Option<Box<dyn Any + Send>>>,
    /// Where metrics are served.
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Watch {
    #[staticmethod]
    fn metrics(py: Python<'_>, engine: &Engine, host: &str, port: u16) -> PyResult<Self> {
        let server = detached(py, || MetricsServer::start(&engine.0, host, port))?;
        Ok(Self { address: server.address.to_string(), running: Mutex::new(Some(Box::new(server))) })
    }

    #[staticmethod]
    fn trace(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(Self {
            running: Mutex::new(Some(Box::new(attached(py, || Trace::start(&path))?))),
            address: String::new(),
        })
    }

    /// Makes a server of metrics report on another engine.
    fn follow(&self, engine: &Engine) {
        if let Ok(running) = self.running.lock()
            && let Some(server) = running.as_ref().and_then(|it| it.downcast_ref::<MetricsServer>())
        {
            server.follow(&engine.0);
        }
    }

    fn close(&self, py: Python<'_>) {
        let running = self.running.lock().map(|mut running| running.take()).unwrap_or_default();
        py.detach(|| drop(running));
    }
}
