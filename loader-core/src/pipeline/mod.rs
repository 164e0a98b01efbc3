//! The loader: a planning thread and decoding threads that keep a few batches ready, in order.
//!
//! A [`Loader`] holds no position. The caller keeps a [`Cursor`], and starts a [`Run`] from it.

mod assemble;
mod budget;
mod course;
mod run;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Deserialize;

use self::budget::Budget;
pub use self::course::Course;
pub use self::run::Run;
use crate::cache::Records;
use crate::dataset::Data;
use crate::decode::{Column, Decoder, Fields, Packed};
use crate::fetch::{Plan, Supply};
use crate::order::{Batching, Cursor, Row};
use crate::process::{self, PerProcess};
use crate::ring::Ring;
use crate::stats::{Meter, Report, Waits};
use crate::sync::Mutex;
use crate::{Error, Result, ensure, parallel};

#[derive(Clone, Copy, Deserialize)]
pub struct Settings {
    #[serde(flatten)]
    pub batching: Batching,
    pub threads: Option<usize>,
    pub memory: Option<u64>,
    /// Whether a bad sample is replaced, and not an error.
    pub skip: bool,
    /// Whether the caller takes batches apart into samples.
    pub unstacked: bool,
    /// Whether runs give whole samples, which other processes then [decode](Loader::decode).
    pub undecoded: bool,
}

impl Settings {
    pub fn new(batching: Batching) -> Self {
        Self { batching, threads: None, memory: None, skip: false, unstacked: false, undecoded: false }
    }
}

pub struct Batch {
    pub at: Cursor,
    pub after: Cursor,
    pub rows: Vec<Row>,
    pub sources: Vec<u32>,
    pub keys: Packed,
    pub columns: Vec<(String, Column)>,
    /// What was wrong with each sample that was replaced.
    pub skipped: Vec<Error>,
    /// The bytes of its samples in their shards.
    pub bytes: u64,
    /// The part of the caller's wait for it that went to storage. The rest went to decoding.
    pub storage_wait: Duration,
}

/// What a forked child must not share.
#[derive(Default)]
struct Local {
    ring: OnceLock<Arc<Ring>>,
    meter: Arc<Meter>,
    waits: Mutex<Waits>,
}

pub struct Loader {
    pub course: Course,
    settings: Settings,
    decoder: Decoder,
    whole: Decoder,
    budget: Budget,
    threads: usize,
    local: PerProcess<Local>,
}

impl Loader {
    pub fn new(data: Data, fields: Fields, settings: Settings) -> Result<Self> {
        let Batching { seed, batch_size, .. } = settings.batching;
        settings.batching.check()?;
        let threads = settings.threads.unwrap_or_else(process::default_threads);
        ensure!((1..=1024).contains(&threads), Usage, "threads must be between 1 and 1024, not {threads}");
        let (mut decoder, whole) =
            (Decoder::new(fields, seed, !settings.unstacked)?, Decoder::new(Fields::Whole, seed, false)?);
        decoder.keep_pixels_in(|fields| {
            let Data::Indexed(dataset) = &data else { return None };
            Some(Records::open(dataset.cache()?, dataset.digest(), dataset.samples().saturating_mul(fields)))
        })?;
        let (samples, mean_size) = match &data {
            Data::Indexed(dataset) => (
                if settings.batching.steps.is_some() { u64::MAX } else { dataset.samples() },
                dataset.mean_size(),
            ),
            Data::Streamed(_) => (u64::MAX, 0),
        };
        let row = if settings.undecoded { &whole } else { &decoder }.row_bytes(mean_size);
        let budget = Budget::new(
            settings.memory,
            batch_size.div_ceil(settings.batching.portion.map_or(1, |(_, count)| count)).min(samples),
            mean_size,
            row,
            threads,
        )?;
        let course = Course::new(data, settings.batching, budget.memory)?;
        Ok(Self { course, settings, decoder, whole, budget, threads, local: PerProcess::default() })
    }

    pub fn batching(&self) -> Batching {
        self.settings.batching
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn ring(&self) -> Arc<Ring> {
        self.local.get().ring.get_or_init(|| Ring::new(self.budget.spare())).clone()
    }

    /// The size of each slot that a whole batch could borrow, and how many batches are made at once.
    pub fn loans(&self) -> (Vec<usize>, usize) {
        let rows = self.settings.batching.batch_size as usize;
        let wanted = self.decoder.strides().filter(|_| !self.settings.unstacked).map(|stride| stride * rows);
        (wanted.collect(), self.budget.depth(0))
    }

    pub fn record(&self, note: impl FnOnce(&mut Waits)) {
        note(&mut self.local.get().waits.lock());
    }

    pub fn report(&self) -> Report {
        let local = self.local.get();
        let mut report = local.waits.lock().report(&local.meter);
        report.memory_bytes += self.ring().mapped();
        report.memory_limit_bytes = self.budget.memory;
        report.threads = self.threads;
        report.advise()
    }

    /// Decodes the whole samples of an `undecoded` batch.
    pub fn decode(
        &self,
        at: Cursor,
        rows: Vec<Row>,
        sources: Vec<u32>,
        samples: Vec<Vec<u8>>,
        threads: usize,
    ) -> Result<Batch> {
        let plan = Plan {
            at,
            after: at,
            rows,
            sources,
            supply: Supply::Held(samples.into_iter().map(Into::into).collect()),
        };
        let bench = assemble::Bench::new(self, &self.decoder, self.settings.skip);
        let tasks = bench.tasks(&plan, threads)?;
        let work = |task| bench.work(&plan, task, &mut assemble::Tools::default());
        let done = if threads > 1 {
            parallel::map(tasks, threads, work)
        } else {
            tasks.into_iter().map(work).collect()
        };
        bench.finish(&plan, done?).map(|(batch, _)| batch)
    }

    /// A batch of one row: the `attempt`th sample that could stand in for `row`, if there is one.
    pub fn substitute(&self, at: Cursor, row: Row, attempt: usize) -> Result<Option<Batch>> {
        let Some(sample) = self.course.substitutes(at, row).and_then(|mut samples| samples.nth(attempt))
        else {
            return Ok(None);
        };
        let bench = assemble::Bench::new(self, &self.decoder, false);
        let row = Row { sample, pad: true, ..row };
        let (source, bytes) = bench.read(row)?;
        let plan = Plan {
            at,
            after: at,
            rows: vec![row],
            sources: vec![source],
            supply: Supply::Held(vec![bytes.into()]),
        };
        let done = bench
            .tasks(&plan, 1)?
            .into_iter()
            .map(|task| bench.work(&plan, task, &mut assemble::Tools::default()));
        bench.finish(&plan, done.collect::<Result<_>>()?).map(|(batch, _)| Some(batch))
    }
}
