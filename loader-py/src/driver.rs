//! The core's driver, which holds the position, and its iterations.

use std::sync::Arc;

use loader_base::stats::{Causes, Delivery, TokenCounts};
use loader_core::driver::{self, Snapshot};
use loader_core::fetch::MemberReads;
use loader_core::order::State;
use pyo3::prelude::*;
use pyo3::types::PyString;
use shardtool::Step;

use crate::bench::TakenStep;
use crate::call::{attached, detached, drop_detached};
use crate::data::Data;
use crate::pipeline::{Cursor, EpochList, Pipeline, Prefetcher};
use crate::settings::{self, Settings};
use crate::stats::{Report, duration};

/// The core's driver. It is `None` only while it is being dropped.
#[pyclass(frozen, module = "shardline._native")]
pub struct Driver(Option<Arc<driver::Driver>>);

impl Driver {
    pub fn core(&self) -> &Arc<driver::Driver> {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        drop_detached(self.0.take());
    }
}

#[pymethods]
impl Driver {
    #[new]
    fn new(
        py: Python<'_>,
        data: &Data,
        fields: Option<&Bound<'_, PyAny>>,
        settings: Settings,
    ) -> PyResult<Self> {
        let fields = settings::fields(fields)?;
        attached(py, || Ok(Self(Some(driver::Driver::new(data.core.clone(), fields, settings.into())?))))
    }

    #[getter]
    fn pipeline(&self) -> Pipeline {
        Pipeline(self.core().pipeline())
    }

    #[getter]
    fn cursor(&self) -> Cursor {
        Cursor(self.core().cursor())
    }

    #[getter]
    fn has_begun(&self) -> bool {
        self.core().has_begun()
    }

    #[getter]
    fn samples_seen(&self) -> Option<u128> {
        self.core().samples_seen()
    }

    fn steps(&self, py: Python<'_>, at: &Cursor) -> PyResult<Option<u64>> {
        detached(py, || self.core().steps(at.0))
    }

    fn rows_in(&self, epoch: u64) -> u64 {
        self.core().rows_in(epoch)
    }

    fn set_rank(&self, py: Python<'_>, rank: u64, world_size: u64) -> PyResult<()> {
        detached(py, || self.core().set_rank(rank, world_size))
    }

    fn replace_data(&self, py: Python<'_>, data: &Data, fields: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let fields = settings::fields(fields)?;
        detached(py, || self.core().replace_data(&data.core, fields))
    }

    fn set_list(&self, py: Python<'_>, list: &EpochList) -> PyResult<()> {
        detached(py, || self.core().set_list(list.0.clone()))
    }

    fn source_progress(&self, py: Python<'_>) -> PyResult<Vec<(u64, f64)>> {
        detached(py, || self.core().source_progress())
    }

    fn hold_position(&self) {
        self.core().hold_position();
    }

    fn set_epoch(&self, py: Python<'_>, epoch: u64) -> PyResult<()> {
        attached(py, || self.core().set_epoch(epoch))
    }

    fn seek(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        detached(py, || self.core().seek(step))
    }

    /// Returns each row's source, and its number there.
    fn samples_at(&self, py: Python<'_>, epoch: Option<u64>, step: u64) -> PyResult<Vec<(u16, u64)>> {
        detached(py, || {
            Ok(self.core().rows_at(epoch, step)?.iter().map(|row| (row.id.source, row.id.index)).collect())
        })
    }

    fn state(&self) -> String {
        self.core().state().to_json()
    }

    fn load_state(&self, py: Python<'_>, state: &str) -> PyResult<()> {
        detached(py, || self.core().load_state(&State::from_json(state)?))
    }

    /// Returns the arguments of `restore`.
    fn snapshot(&self) -> (String, bool, bool, bool) {
        let Snapshot { state, is_chosen, is_loaded, has_begun } = self.core().snapshot();
        (state.to_json(), is_chosen, is_loaded, has_begun)
    }

    fn restore(
        &self,
        py: Python<'_>,
        state: &str,
        is_chosen: bool,
        is_loaded: bool,
        has_begun: bool,
    ) -> PyResult<()> {
        detached(py, || {
            self.core().restore(&Snapshot {
                state: State::from_json(state)?,
                is_chosen,
                is_loaded,
                has_begun,
            })
        })
    }

    fn upcoming(&self, is_iterating: bool) -> Cursor {
        Cursor(self.core().upcoming(is_iterating))
    }

    fn begin(&self, py: Python<'_>) -> Option<Iteration> {
        py.detach(|| self.core().begin()).map(|iteration| Iteration(Some(iteration), Delivery::default()))
    }

    fn rest(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || {
            self.core().rest();
            Ok(())
        })
    }

    fn report(&self) -> Report {
        Report(self.core().report())
    }
}

/// The figures of the package's `Delivery`, which describes them.
#[derive(FromPyObject)]
struct StageDelivery {
    samples: u64,
    size: u64,
    skipped: Vec<Py<PyAny>>,
    storage_s: f64,
    decode_s: f64,
    device_s: f64,
    network_s: f64,
    storage_share: f64,
    decode_share: f64,
    tokens: (u64, u64, u64),
}

/// Holds the core's iteration until it is dropped, and the latest batch that was recorded.
#[pyclass(module = "shardline._native")]
pub struct Iteration(Option<driver::Iteration>, Delivery);

impl Iteration {
    fn core(&mut self) -> &mut driver::Iteration {
        self.0.as_mut().expect("it is taken only when dropped")
    }
}

impl Drop for Iteration {
    fn drop(&mut self) {
        drop_detached(self.0.take());
    }
}

#[pymethods]
impl Iteration {
    #[getter]
    fn start(&mut self) -> Cursor {
        Cursor(self.core().start())
    }

    fn prefetcher(this: &Bound<'_, Self>) -> PyResult<Prefetcher> {
        attached(this.py(), || this.borrow_mut().core().prefetcher().map(Prefetcher::new))
    }

    fn take_prefetcher(&mut self) -> Option<Prefetcher> {
        self.core().take_prefetcher().map(Prefetcher::new)
    }

    /// Returns whether that was the last batch. Warnings run Python code, so every borrow must end before they are logged.
    fn advance(
        this: &Bound<'_, Self>,
        after: &Cursor,
        rows: u64,
        faults: Vec<Bound<'_, PyString>>,
    ) -> PyResult<bool> {
        let faults: Vec<String> = faults.iter().map(|fault| fault.to_string_lossy().into_owned()).collect();
        attached(this.py(), || {
            let mut iteration = this.borrow_mut();
            iteration.core().advance(after.0, rows, &faults)?;
            Ok(iteration.core().is_over())
        })
    }

    /// Counts a batch that the trainer gets after waiting so many seconds.
    fn record(&mut self, delivery: StageDelivery, waited: f64) {
        let StageDelivery { storage_s, decode_s, device_s: device, network_s: network, tokens, .. } =
            delivery;
        let rest = (waited - storage_s - decode_s - device - network).max(0.0);
        let (storage, decode) = (rest * delivery.storage_share, rest * delivery.decode_share);
        let python = (rest - storage - decode).max(0.0);
        self.1 = self.core().record(Delivery {
            waited: duration(waited),
            causes: Causes {
                storage: storage_s + storage,
                decode: decode_s + decode,
                python,
                device,
                network,
            },
            samples: delivery.samples,
            // The trainer itself may have read from the files of the batch before.
            bytes: delivery.size + MemberReads::take().bytes,
            tokens: TokenCounts { all: tokens.0, labelled: tokens.1, image: tokens.2 },
            bad_samples: delivery.skipped.len() as u64,
            ..Delivery::default()
        });
    }

    /// Returns the latest batch as a step of a benchmark, which got it at this time.
    fn step_at(&self, at_s: f64) -> TakenStep {
        TakenStep(Step { at_s, delivery: self.1, is_last: false })
    }

    fn record_end(&mut self) {
        self.core().record_end();
    }
}
