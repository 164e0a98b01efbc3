//! What `shardtool bench` would say of steps that the package has taken.

use loader_base::stats::{Causes, Delivery};
use pyo3::prelude::*;
use shardtool::{Outcome, Pace, Step};

use crate::call::attached;
use crate::driver::Driver;
use crate::stats::duration;

/// When its batch was there, the wait for that and its causes as `Iteration.record` takes them, and its samples and
/// bytes.
type TakenStep = (f64, f64, (f64, f64, f64, f64, f64), u64, u64);

/// The lines, the figures as JSON, and the page. There must be a step.
#[pyfunction]
pub fn bench_outcome(
    py: Python<'_>,
    driver: &Driver,
    steps: Vec<TakenStep>,
    step_s: f64,
    target: f64,
    source: String,
) -> PyResult<(Vec<String>, String, String)> {
    let step = |(at_s, waited, (storage, decode, python, device, network), samples, bytes): TakenStep| {
        let causes = Causes { storage, decode, python, device, network };
        let delivery = Delivery { waited: duration(waited), causes, samples, bytes, ..Delivery::default() };
        Step { at_s, delivery, is_last: false }
    };
    attached(py, || {
        let pace = Pace { step: duration(step_s), target, longest: None };
        let outcome = Outcome::new(steps.into_iter().map(step).collect(), pace, driver.core(), Vec::new());
        let outcome = Outcome { source, ..outcome };
        Ok((outcome.lines(), serde_json::json!(outcome).to_string(), shardtool::page(&outcome)))
    })
}
