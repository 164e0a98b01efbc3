//! One pass over a loader.
//!
//! A caller that only takes batches uses [`Iteration::next_batch`]. One that works on them first, as the
//! Python package does, takes them from the [`prefetcher`](Iteration::prefetcher) and reports each as it
//! hands it to the trainer: with [`advance`](Iteration::advance), and then [`record`](Iteration::record).

use std::sync::Arc;
use std::time::{Duration, Instant};

use loader_base::Result;
use loader_base::stats::{Causes, Delivery};

use super::skip_limit::SkipLimit;
use super::{Batch, Driver, Local, Pipeline, Prefetcher};
use crate::order::Cursor;

pub struct Iteration {
    driver: Arc<Driver>,
    local: Arc<Local>,
    pipeline: Arc<Pipeline>,
    start: Cursor,
    /// The step that is handed over next.
    at: Cursor,
    prefetcher: Option<Arc<Prefetcher>>,
    skips: SkipLimit,
    is_over: bool,
    /// When the latest batch was handed over.
    handed: Option<Instant>,
}

impl Iteration {
    pub(super) fn new(
        driver: Arc<Driver>,
        pipeline: Arc<Pipeline>,
        start: Cursor,
        prefetcher: Option<Arc<Prefetcher>>,
    ) -> Self {
        let rows = pipeline
            .order()
            .iteration_rows()
            .map(|rows| rows.saturating_mul(pipeline.data.skippable_parts()));
        let skips = SkipLimit::new(pipeline.settings().max_skipped, rows);
        let local = driver.local.get();
        Self { driver, local, pipeline, start, at: start, prefetcher, skips, is_over: false, handed: None }
    }

    pub fn start(&self) -> Cursor {
        self.start
    }

    /// Returns whether the iteration's last batch has been handed over.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Returns the prefetcher that makes the batches, and starts one if the last epoch left none.
    pub fn prefetcher(&mut self) -> Result<Arc<Prefetcher>> {
        let prefetcher = match self.prefetcher.take() {
            Some(prefetcher) => prefetcher,
            None => Arc::new(Prefetcher::start(&self.pipeline, self.start)?),
        };
        prefetcher.open(self.start.iteration);
        Ok(self.prefetcher.insert(prefetcher).clone())
    }

    /// Moves the position past a batch. It fails if the batch's `faults` exceed the limit on skipped samples.
    pub fn advance(&mut self, after: Cursor, rows: u64, faults: &[String]) -> Result<()> {
        self.skips.count(rows, faults)?;
        if self.pipeline.settings().buckets.is_some() {
            let (used, room) = self.pipeline.order().used_and_room(std::mem::replace(&mut self.at, after))?;
            self.local.waits.lock().add_padding(room - used, room);
        }
        self.driver.position.lock().advance(after);
        self.is_over = after.iteration != self.start.iteration;
        if self.is_over {
            let parked = self.prefetcher.take().map(|prefetcher| (after, prefetcher));
            let earlier = std::mem::replace(&mut *self.local.parked.lock(), parked);
            drop(earlier);
        }
        Ok(())
    }

    /// Records a batch that is being handed over, and fills in how long the trainer worked before it.
    pub fn record(&mut self, delivery: Delivery) -> Delivery {
        let now = Instant::now();
        let since_last = self.handed.replace(now).map(|handed| now - handed);
        let worked = since_last.unwrap_or_default().saturating_sub(delivery.waited);
        let delivery = Delivery { worked, ..delivery };
        self.local.waits.lock().record(delivery);
        delivery
    }

    /// Counts the trainer's work on the last batch.
    pub fn record_end(&mut self) {
        if let Some(handed) = self.handed.take() {
            self.local.waits.lock().add_time(handed.elapsed(), Duration::ZERO);
        }
    }

    /// Gives up its prefetcher, if that has not been kept for the next epoch.
    pub fn take_prefetcher(&mut self) -> Option<Arc<Prefetcher>> {
        self.prefetcher.take()
    }

    /// Returns the next batch and how it was waited for, or `None` after the last.
    pub fn next_batch(&mut self) -> Result<Option<(Batch, Delivery)>> {
        if self.is_over {
            self.record_end();
            return Ok(None);
        }
        let asked = Instant::now();
        let batch = self.prefetcher.clone().map_or_else(|| self.prefetcher(), Ok)?.next()?;
        let waited = asked.elapsed();
        let samples = batch.rows.len() as u64;
        self.advance(batch.after, samples, &batch.faults)?;

        let storage = batch.storage_wait.min(waited);
        let causes = Causes {
            storage: storage.as_secs_f64(),
            decode: (waited - storage).as_secs_f64(),
            ..Causes::default()
        };
        let bad_samples = batch.faults.len() as u64;
        let delivery = Delivery {
            waited,
            causes,
            samples,
            bytes: batch.bytes,
            tokens: batch.tokens,
            bad_samples,
            ..Delivery::default()
        };
        Ok(Some((batch, self.record(delivery))))
    }
}
