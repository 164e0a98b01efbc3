//! Metrics and traces, each on until it is closed.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use shardtool::telemetry::{MetricsServer, Trace};

use crate::call::{attached, detached};
use crate::driver::Driver;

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
    fn metrics(py: Python<'_>, driver: &Driver, host: &str, port: u16) -> PyResult<Self> {
        let server = detached(py, || MetricsServer::start(driver.core(), host, port))?;
        Ok(Self { address: server.address.to_string(), running: Mutex::new(Some(Box::new(server))) })
    }

    #[staticmethod]
    fn trace(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(Self {
            running: Mutex::new(Some(Box::new(attached(py, || Trace::start(&path))?))),
            address: String::new(),
        })
    }

    fn close(&self, py: Python<'_>) {
        let running = self.running.lock().map(|mut running| running.take()).unwrap_or_default();
        py.detach(|| drop(running));
    }
}
