//! Records the trainer's waits, for our loader or anybody's.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use loader_core::pipeline::Loader;
use loader_core::stats::{Causes, Delivery, Meter, Report, Waits};
use pyo3::prelude::*;

use crate::call::{attached, from_json};

#[pyclass(frozen, module = "shardline._native")]
pub struct Recorder {
    loader: Option<Arc<Loader>>,
    own: Mutex<Waits>,
}

fn time(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

impl Recorder {
    pub fn of(loader: Arc<Loader>) -> Self {
        Self { loader: Some(loader), own: Mutex::default() }
    }

    fn note(&self, note: impl FnOnce(&mut Waits)) {
        match &self.loader {
            Some(loader) => loader.record(note),
            None => note(&mut self.own.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }
}

#[pymethods]
impl Recorder {
    #[new]
    fn new() -> Self {
        Self { loader: None, own: Mutex::default() }
    }

    fn record(
        &self,
        worked: f64,
        waited: f64,
        causes: (f64, f64, f64, f64, f64),
        samples: u64,
        bytes: u64,
        bad_samples: u64,
    ) {
        let causes = Causes {
            storage: causes.0,
            decode: causes.1,
            python: causes.2,
            device: causes.3,
            network: causes.4,
        };
        self.note(|waits| {
            waits.record(Delivery {
                worked: time(worked),
                waited: time(waited),
                causes,
                samples,
                bytes,
                bad_samples,
            })
        });
    }

    fn add_time(&self, worked: f64, waited: f64) {
        self.note(|waits| waits.add_time(time(worked), time(waited)));
    }

    /// The report as JSON and as a table, with those of any actors that did the work.
    fn report(&self, py: Python<'_>, actors: Vec<String>, network_bytes: u64) -> PyResult<(String, String)> {
        let own = || self.own.lock().unwrap_or_else(PoisonError::into_inner).report(&Meter::default());
        let mut report = self.loader.as_ref().map_or_else(own, |loader| loader.report());
        if !actors.is_empty() {
            let actors =
                attached(py, || actors.iter().map(|actor| from_json(actor)).collect::<Result<Vec<_>, _>>())?;
            report = Report { network_bytes, ..report.served_by(&actors) };
        }
        report = report.advise();
        Ok((serde_json::json!(report).to_string(), report.to_string()))
    }
}
