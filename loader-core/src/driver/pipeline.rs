//! The stages of one rank, put together. It holds no position, so that any process can make any step.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use loader_base::process::{self, PerProcess};
use loader_base::random::{Key, Purpose};
use loader_base::ring::{self, Ring};
use loader_base::stats::{Meter, Report, Waits};
use loader_base::sync::Mutex;
use loader_base::{Error, Result, ensure, interrupt};
use loader_format::Digest;

use super::assembler::Assembler;
use super::budget::Budget;
use super::{Batch, OnError, Settings};
use crate::codec::{Decoder, Fields, Stacking};
use crate::fetch::{FetchedBatch, ShardFiles};
use crate::order::{ANY_BLEND, Batching, Cursor, MAX_COUNT, Order, Row, Shuffle, State};
use crate::plan::{self, BatchPlan, Contents, Read, Source, StepOutline, Wanted};
use crate::rows::{Data, RowShape};

const MAX_THREADS: usize = 1024;

pub struct Pipeline {
    pub(super) data: Data,
    /// The digest by which a state names the data.
    digest: Digest,
    pub(super) source: Box<dyn Source>,
    pub(super) settings: Settings,
    pub(super) decoder: Arc<Decoder>,
    /// If other processes decode, prefetchers use this in place of `decoder`.
    undecoded: Option<Arc<Decoder>>,
    pub(super) budget: Budget,
    threads: usize,
    local: Arc<PerProcess<Local>>,
}

/// Holds what a forked child must not share with its parent.
#[derive(Default)]
struct Local {
    ring: OnceLock<Arc<Ring>>,
    meter: Arc<Meter>,
    /// The files that the last epoch's prefetcher has left for the next one.
    files: Mutex<Option<ShardFiles>>,
}

/// Returns the most rows that a batch can have.
fn batch_rows(data: &Data, batching: &Batching) -> u64 {
    let portions = batching.portion.map_or(1, |(_, count)| count);
    let may_repeat =
        batching.steps.is_some() || data.blend().is_some() || batching.shuffle == Shuffle::Listed;
    let epoch = data.count().filter(|_| !may_repeat);
    batching.batch_size.div_ceil(portions).min(epoch.unwrap_or(u64::MAX))
}

impl Pipeline {
    pub fn new(data: &Data, fields: &Fields, settings: Settings) -> Result<Self> {
        let batching = settings.batching;
        batching.check()?;
        let threads = settings.threads.unwrap_or_else(process::default_threads);
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            Usage,
            "threads must be between 1 and {MAX_THREADS}, not {threads}"
        );

        let mut decoder = Decoder::new(fields, batching.seed, settings.stacking)?;
        decoder.check_suits(data, settings.on_error == OnError::Substitute)?;
        // Rows for workers are copied anyway, and a full shuffle would load a page of members for each sample.
        let may_copy_once = !settings.decodes_elsewhere && batching.shuffle.keeps_lanes();
        let wanted = decoder.choose_reads(data, may_copy_once);
        let row_size =
            if let Wanted::Members(choice) = &wanted { Some(choice.mean_size) } else { data.row_size() };
        let undecoded = settings
            .decodes_elsewhere
            .then(|| Decoder::new(&Fields::Encoded, 0, Stacking::None).map(Arc::new))
            .transpose()?;
        let cost = undecoded.as_deref().unwrap_or(&decoder).cost();
        let mut budget =
            Budget::new(settings.memory, batch_rows(data, &batching), row_size.unwrap_or(0), cost, threads)?;
        decoder.limits = budget.limits;
        let source = plan::open_source(data, wanted, settings.ordering(), budget.memory)?;
        // The Ray actors that make portions do not know how many of them share a machine.
        if settings.memory.is_none()
            && batching.portion.is_none()
            && data.dataset().is_some_and(|it| !it.is_local())
        {
            budget.grow_for(&source.access_pattern());
        }
        decoder.open_cache(|fields| source.records(fields))?;
        Ok(Self {
            data: data.clone(),
            digest: data.blend().map_or_else(|| data.digest(), |_| ANY_BLEND),
            source,
            settings,
            decoder: Arc::new(decoder),
            undecoded,
            budget,
            threads,
            local: Arc::default(),
        })
    }

    /// Returns a pipeline that takes over from this one, with its counts and its ring.
    pub(super) fn followed_by(&self, data: &Data, fields: &Fields, settings: Settings) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { local: self.local.clone(), ..Self::new(data, fields, settings)? }))
    }

    pub fn data(&self) -> &Data {
        &self.data
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Returns the batching of the settings, with the values that the order has filled in.
    pub fn batching(&self) -> Batching {
        *self.order().batching()
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn order(&self) -> &dyn Order {
        self.source.order()
    }

    pub fn ring(&self) -> Arc<Ring> {
        self.local.get().ring.get_or_init(|| Ring::new(self.budget.spare())).clone()
    }

    pub fn meter(&self) -> Arc<Meter> {
        self.local.get().meter.clone()
    }

    /// Replaces the files that wait for the next prefetcher, and returns those that did.
    pub(super) fn swap_files(&self, files: Option<ShardFiles>) -> Option<ShardFiles> {
        std::mem::replace(&mut self.local.get().files.lock(), files)
    }

    pub(super) fn decoder_of_prefetchers(&self) -> &Arc<Decoder> {
        self.undecoded.as_ref().unwrap_or(&self.decoder)
    }

    pub(super) fn state(&self, at: Cursor) -> State {
        // A blend may resume with other sources, so the state names them in its timeline and not in its digest.
        let reached = at.window.first_free(at.position, at.lanes);
        let blend = self.data.blend().map(|blend| blend.timeline().before(reached).to_json());
        State { blend, history: self.settings.history.clone(), ..State::new(self.digest, self.order(), at) }
    }

    pub(super) fn resume(&self, state: &State) -> Result<Cursor> {
        state.check(self.digest, &self.batching())?;
        self.order().resume(state)
    }

    /// Returns the place of another step of the iteration that `from` is in.
    pub(super) fn at_step(&self, from: Cursor, step: u64) -> Result<Cursor> {
        // A step that has already been reached must exist. Counting all steps could mean reading a whole column.
        let is_reached = step <= from.step && self.order().steps().is_none();
        let steps = if is_reached { None } else { self.order().count_steps(from)? }.unwrap_or(MAX_COUNT);
        ensure!(
            step < steps,
            Usage,
            "there is no step {step} in an epoch of {steps}; set_epoch chooses the epoch"
        );
        self.order().settle(self.order().seek_step(from, step))
    }

    /// Returns the rows of the step at `at`, cut into the given number of portions.
    pub fn outline(&self, at: Cursor, portions: u64) -> Result<StepOutline> {
        self.source.outline(at, portions)
    }

    pub fn shard_of(&self, row: Row) -> String {
        self.source.shard_of(row)
    }

    /// Adds to an error the shard in which its batch begins. `first` is that batch's first row.
    pub(super) fn in_batch(&self, error: Error, first: Row) -> Error {
        error.at(format_args!("the batch that begins in {}", self.shard_of(first)))
    }

    /// Returns the key of a caller's own random draws for one sample.
    pub fn sample_key(&self, row: Row) -> Key {
        row.id.random_key(self.batching().seed)
    }

    pub fn step_key(&self, at: Cursor) -> Key {
        let Batching { seed, rank, .. } = self.batching();
        // With buckets, all steps of a window have one position.
        let (epoch, place) =
            if self.settings.buckets.is_some() { (at.iteration, at.step) } else { (at.epoch, at.position) };
        Key::new(seed, epoch, Purpose::Step).with(place).with(rank)
    }

    /// Returns the sizes of the pinned buffers that every batch takes. [`Batch::pinned_sizes`] also has those that vary.
    pub fn known_pinned_sizes(&self) -> Vec<usize> {
        let rows = batch_rows(&self.data, &self.batching()) as usize;
        self.decoder.fixed_row_bytes().map(|bytes| ring::pinned_size(bytes * rows)).collect()
    }

    /// Returns how many batches of mean size are made at once.
    pub fn depth(&self) -> usize {
        self.budget.usual_depth()
    }

    pub fn report(&self, waits: &Waits) -> Report {
        let mut report = waits.report(&self.meter());
        report.memory_bytes += self.ring().mapped();
        report.memory_limit_bytes = self.budget.memory;
        report.threads = self.threads;
        let places =
            if let RowShape::Tokens { length, .. } = self.data.shape() { report.samples * length } else { 0 };
        report.fill = report.tokens as f64 / places.max(1) as f64;
        report.advise()
    }

    /// Makes the batch of a plan here and now.
    pub fn decode(self: &Arc<Self>, plan: BatchPlan, threads: usize) -> Result<Batch> {
        let start = Instant::now();
        let batch = Assembler::new(self, &self.decoder, Some(self.settings.on_error), threads)
            .assemble(FetchedBatch::direct(plan))?;
        Ok(Batch { storage_wait: start.elapsed().mul_f64(batch.storage_share), ..batch })
    }

    /// Makes a batch of rows that another process has fetched, as a worker process does.
    pub fn decode_encoded(
        self: &Arc<Self>,
        at: Cursor,
        rows: impl Iterator<Item = (Row, Vec<u8>)>,
        threads: usize,
    ) -> Result<Batch> {
        let mut plan = BatchPlan { contents: Contents::Encoded, ..BatchPlan::new(at, at) };
        rows.for_each(|(row, encoded)| plan.push(row, [Read::Ready(encoded.into())]));
        self.decode(plan, threads)
    }

    /// Returns whether a batch of nothing but bad samples is replaced by a single substitute.
    ///
    /// Under a budget, many empty samples share one batch, and as many substitutes would be far over the budget. A portion
    /// keeps its rows, because whoever gathers the portions counts on them.
    pub fn shortens_bad_batches(&self) -> bool {
        let has_budget = self.settings.buckets.as_ref().is_some_and(|buckets| buckets.budget.is_some());
        has_budget && self.settings.batching.portion.is_none()
    }

    /// Returns the rows that a caller may try in place of one that it rejects. The batch must have kept its plan.
    pub fn substitutes(self: &Arc<Self>, plan: Arc<BatchPlan>, row: usize) -> Substitutes {
        Substitutes { pipeline: self.clone(), plan, row, attempts: 0 }
    }

    /// Offers `accept` the substitutes for a row from attempt number `attempts` on, until it takes one.
    /// Those that are bad themselves are passed over, if bad samples may be.
    pub(super) fn find_substitute<T>(
        &self,
        plan: &BatchPlan,
        row: usize,
        attempts: &mut u64,
        mut accept: impl FnMut(FetchedBatch) -> Result<T>,
    ) -> Result<Option<T>> {
        let meter = self.meter();
        loop {
            interrupt::check()?;
            let substitute = self.source.substitute(plan, row, *attempts, &meter);
            *attempts += 1;
            match substitute.and_then(|found| found.map(FetchedBatch::direct).map(&mut accept).transpose()) {
                Err(fault) if self.settings.on_error.replaces(&fault) => {}
                outcome => return outcome,
            }
        }
    }
}

/// Yields the substitutes for a row, each as a batch of one row.
pub struct Substitutes {
    pipeline: Arc<Pipeline>,
    plan: Arc<BatchPlan>,
    row: usize,
    attempts: u64,
}

impl Iterator for Substitutes {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let Self { pipeline, plan, row, attempts } = self;
        let decode = |alone| Assembler::new(pipeline, &pipeline.decoder, None, 1).assemble(alone);
        pipeline.find_substitute(plan, *row, attempts, decode).transpose()
    }
}
