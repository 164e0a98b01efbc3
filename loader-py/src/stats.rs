//! The figures of a loader, and a recorder of the waits for anybody else's.

use std::time::Duration;

use loader_base::stats::{self, Delivery, Meter, Waits};
use pyo3::prelude::*;

use crate::call::{attached, from_json};

pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

#[pyclass(frozen, module = "shardline._native")]
pub struct Report(pub stats::Report);

#[pymethods]
impl Report {
    /// Rebuilds a report for pickle. Nothing else makes one in Python.
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        attached(py, || from_json(text).map(Self))
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.to_json(),)
    }

    fn to_json(&self) -> String {
        serde_json::json!(self.0).to_string()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    /// Returns the report with the reads and memory of the actors that did the work, and the bytes that the network
    /// carried.
    fn served_by(&self, actors: Vec<PyRef<'_, Self>>, network_bytes: u64) -> Self {
        if actors.is_empty() {
            return Self(self.0.clone());
        }
        let actors: Vec<_> = actors.iter().map(|actor| actor.0.clone()).collect();
        Self(stats::Report { network_bytes, ..self.0.clone().served_by(&actors) }.advise())
    }

    /// Returns the report of a process that has ended, whose reads still count and whose memory does not.
    fn without_memory(&self) -> Self {
        Self(stats::Report { memory_bytes: 0, memory_limit_bytes: 0, ..self.0.clone() })
    }
}

#[pyclass(module = "shardline._native")]
#[derive(Default)]
pub struct Recorder(Waits);

#[pymethods]
impl Recorder {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn record(&mut self, worked: f64, waited: f64) {
        self.0.record(Delivery { worked: duration(worked), waited: duration(waited), ..Delivery::default() });
    }

    fn add_time(&mut self, worked: f64, waited: f64) {
        self.0.add_time(duration(worked), duration(waited));
    }

    fn report(&self) -> Report {
        Report(self.0.report(&Meter::default()).advise())
    }
}
