//! What `shardtool bench` would say of steps that the package has taken.

use pyo3::prelude::*;
use shardtool::{Outcome, Pace, Step};

use crate::call::attached;
use crate::driver::Driver;
use crate::stats::duration;

#[pyclass(frozen, module = "shardline._native")]
pub struct TakenStep(pub Step);

/// Returns the lines, the figures as JSON, and the page. There must be a step.
#[pyfunction]
pub fn bench_outcome(
    py: Python<'_>,
    driver: &Driver,
    steps: Vec<PyRef<'_, TakenStep>>,
    step_s: f64,
    target: f64,
    source: String,
) -> PyResult<(Vec<String>, String, String)> {
    attached(py, || {
        let pace = Pace { step: duration(step_s), target, longest: None };
        let outcome =
            Outcome::new(steps.iter().map(|step| step.0).collect(), pace, driver.core(), Vec::new());
        let outcome = Outcome { source, ..outcome };
        Ok((outcome.lines(), serde_json::json!(outcome).to_string(), shardtool::page(&outcome)))
    })
}
