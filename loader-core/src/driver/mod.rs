//! Runs the stages on threads, and alone holds what changes while a loader is used.
//!
//! | Part | Job | Lasts |
//! | --- | --- | --- |
//! | [`Driver`] | the position, and the statistics | as long as the loader |
//! | [`Pipeline`] | a source, a decoder and a budget for one rank; nothing in it moves | until the rank, the data, the run's past or the caller's list changes |
//! | [`Iteration`] | one pass: moves the position as batches are handed over, and counts bad samples | an epoch |
//! | [`Prefetcher`] | threads that keep the batches after a cursor ready, in order | while nothing seeks |
//!
//! The position moves when the trainer gets a batch, and not when a prefetcher makes one. Whatever lies
//! between the two, such as Python workers or Ray, therefore cannot make a saved state run ahead.

mod assembler;
mod budget;
mod iteration;
mod pipeline;
mod portion;
mod position;
mod prefetcher;
mod queue;
mod random_access;
mod settings;
mod skip_limit;

use std::sync::Arc;

use arc_swap::ArcSwap;
use loader_base::Result;
use loader_base::process::PerProcess;
use loader_base::stats::{Report, Waits};
use loader_base::sync::Mutex;

pub use self::assembler::Batch;
pub use self::iteration::Iteration;
pub use self::pipeline::{Pipeline, Substitutes};
pub use self::portion::PortionHeader;
use self::position::Position;
pub use self::position::Snapshot;
pub use self::prefetcher::{Prefetcher, is_any_short_of_data};
pub use self::random_access::{RandomAccess, RowPart, check_mask, read_part};
pub use self::settings::{OnError, Settings};
use crate::codec::Fields;
use crate::order::{Batching, BlendOrder, Cursor, EpochList, Row, State, resumption};
use crate::rows::Data;
use crate::rows::growth::Epochs;

pub struct Driver {
    fields: ArcSwap<Fields>,
    pipeline: ArcSwap<Pipeline>,
    position: Mutex<Position>,
    local: PerProcess<Local>,
}

/// Holds what a forked child must not share with its parent.
#[derive(Default)]
struct Local {
    waits: Mutex<Waits>,
    /// A prefetcher that has read on into the next epoch, which can then start at once, and where it stands.
    parked: Mutex<Option<(Cursor, Arc<Prefetcher>)>>,
}

impl Driver {
    pub fn new(data: Data, fields: Fields, settings: Settings) -> Result<Arc<Self>> {
        let pipeline = Pipeline::new(&data, &fields, settings)?;
        let position = Mutex::new(Position::new(pipeline.order().start(0)));
        let pipeline = ArcSwap::from_pointee(pipeline);
        Ok(Arc::new(Self {
            fields: ArcSwap::from_pointee(fields),
            pipeline,
            position,
            local: PerProcess::default(),
        }))
    }

    pub fn pipeline(&self) -> Arc<Pipeline> {
        self.pipeline.load_full()
    }

    /// Changes the rank and the world size, and keeps the position. Launchers often tell the rank late.
    pub fn set_rank(&self, rank: u64, world_size: u64) -> Result<()> {
        let old = self.pipeline();
        let batching = Batching { rank, world_size, ..old.settings().batching };
        let new =
            Pipeline::new(old.data(), &self.fields.load(), Settings { batching, ..old.settings().clone() })?;
        self.position.lock().carry_over(&old, &new)?;
        self.adopt(Arc::new(new));
        Ok(())
    }

    fn adopt(&self, pipeline: Arc<Pipeline>) {
        if !Arc::ptr_eq(&self.pipeline.swap(pipeline.clone()), &pipeline) {
            drop(self.unpark());
        }
    }

    /// Returns the pipeline that goes on from a state, and the state as that pipeline would have saved it.
    fn pipeline_after(&self, state: &State, data: &Data, fields: &Fields) -> Result<(Arc<Pipeline>, State)> {
        let present = self.pipeline();
        let (state, data) = resumption::fit(state, data, &present.settings().batching)?;
        let timeline = |data: &Data| data.blend().map(|blend| blend.timeline().clone());
        let is_same = (data.digest(), timeline(&data)) == (present.data().digest(), timeline(present.data()));
        if is_same && state.history == present.settings().history {
            return Ok((present, state));
        }
        let settings = Settings { history: state.history.clone(), list: None, ..present.settings().clone() };
        Ok((present.followed_by(&data, fields, settings)?, state))
    }

    /// Goes on from the same position with data that has been appended to, and with fields that were made for it.
    pub fn replace_data(&self, data: &Data, fields: Fields) -> Result<()> {
        self.restore_on(&self.snapshot(), data, &fields)?;
        self.fields.store(fields.into());
        Ok(())
    }

    /// Gives it the rows of one epoch, if the caller lists them. Only the steps of that epoch can then be made.
    pub fn set_list(&self, list: Arc<EpochList>) -> Result<()> {
        let old = self.pipeline();
        if old.settings().list.as_ref().is_none_or(|own| (own.epoch, own.digest) != (list.epoch, list.digest))
        {
            let settings = Settings { list: Some(list), ..old.settings().clone() };
            let new = old.followed_by(old.data(), &self.fields.load(), settings)?;
            // Each list needs a new prefetcher. Unmapping the shards and faulting them in again would take a third of a
            // warm epoch's time, so it inherits them.
            let parked = self.unpark().and_then(|(_, prefetcher)| Arc::into_inner(prefetcher));
            new.swap_files(parked.and_then(Prefetcher::into_files));
            self.adopt(new);
        }
        Ok(())
    }

    /// Returns the rows that the run has taken of each source of a blend, and how many epochs of that source they make.
    pub fn source_progress(&self) -> Result<Vec<(u64, f64)>> {
        let (pipeline, at) = (self.pipeline(), self.cursor());
        let Some(blend) = pipeline.data().blend() else { return Ok(Vec::new()) };
        let sizes = Epochs::of_sources(pipeline.data(), &pipeline.settings().history);
        let order = BlendOrder::new(blend.clone(), sizes.clone(), pipeline.batching(), at.lanes);
        let row = self.samples_seen().map_or(at.position, |seen| seen as u64);
        let progress = |(source, epochs): (usize, &Epochs)| {
            let rows = order.drawn(source, row)?.rows;
            let (epoch, position) = epochs.locate(rows.into());
            Ok((rows, epoch as f64 + position as f64 / epochs.version(epoch).rows as f64))
        };
        sizes.iter().enumerate().map(progress).collect()
    }

    /// Returns the position of the next batch.
    pub fn cursor(&self) -> Cursor {
        self.position.lock().cursor()
    }

    /// Returns the number of steps in a cursor's iteration, if it can be known. Buckets with a budget read their column
    /// for it.
    pub fn steps(&self, at: Cursor) -> Result<Option<u64>> {
        self.pipeline().order().count_steps(at)
    }

    /// Returns the number of rows that the data has in an epoch. Those of a blend are the present ones of all sources.
    pub fn rows_in(&self, epoch: u64) -> u64 {
        let pipeline = self.pipeline();
        let epoch = if pipeline.data().blend().is_some() { u64::MAX - 1 } else { epoch };
        let sources = Epochs::of_sources(pipeline.data(), &pipeline.settings().history);
        sources.iter().map(|source| source.version(epoch).rows).sum()
    }

    pub fn has_begun(&self) -> bool {
        self.position.lock().has_begun()
    }

    /// Makes the next iteration this epoch. A state just loaded for that epoch keeps its position.
    pub fn set_epoch(&self, epoch: u64) -> Result<()> {
        self.position.lock().set_epoch(self.pipeline().order(), epoch)
    }

    /// Makes the next iteration begin at this step of the present epoch.
    pub fn seek(&self, step: u64) -> Result<()> {
        let at = self.pipeline().at_step(self.cursor(), step)?;
        self.position.lock().load(at);
        Ok(())
    }

    /// Makes the next iteration go on from the present position, even in the middle of an epoch.
    pub fn hold_position(&self) {
        let mut position = self.position.lock();
        let at = position.cursor();
        position.load(at);
    }

    /// Returns this rank's rows at a step of an epoch, or of the present one, without reading anything.
    pub fn rows_at(&self, epoch: Option<u64>, step: u64) -> Result<Vec<Row>> {
        let pipeline = self.pipeline();
        let mut position = *self.position.lock();
        if let Some(epoch) = epoch.filter(|&epoch| epoch != position.cursor().iteration) {
            position.set_epoch(pipeline.order(), epoch)?;
        }
        Ok(pipeline.outline(pipeline.at_step(position.cursor(), step)?, 1)?.rows)
    }

    /// Returns the number of samples before the next batch, in all epochs and on all ranks, if that is known.
    pub fn samples_seen(&self) -> Option<u128> {
        self.pipeline().order().samples_before(self.cursor())
    }

    pub fn state(&self) -> State {
        self.pipeline().state(self.cursor())
    }

    pub fn load_state(&self, state: &State) -> Result<()> {
        let (pipeline, state) = self.pipeline_after(state, self.pipeline().data(), &self.fields.load())?;
        let at = pipeline.resume(&state)?;
        self.position.lock().load(at);
        self.adopt(pipeline);
        Ok(())
    }

    /// Returns all that a copy of the loader needs in order to go on as this one would.
    pub fn snapshot(&self) -> Snapshot {
        self.position.lock().snapshot(&self.pipeline())
    }

    pub fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.restore_on(snapshot, self.pipeline().data(), &self.fields.load())
    }

    fn restore_on(&self, snapshot: &Snapshot, data: &Data, fields: &Fields) -> Result<()> {
        let (pipeline, state) = self.pipeline_after(&snapshot.state, data, fields)?;
        if data.digest() != self.pipeline().data().digest() {
            // Other data is refused even if no position has to be restored.
            pipeline.resume(&state)?;
        }
        *self.position.lock() = Position::restore(&Snapshot { state, ..*snapshot }, &pipeline)?;
        self.adopt(pipeline);
        Ok(())
    }

    /// Returns the place of the next batch: in the iteration that is going on, or else in a new one.
    pub fn upcoming(&self, is_iterating: bool) -> Cursor {
        let pipeline = self.pipeline();
        let position = self.position.lock();
        let at = if is_iterating { position.cursor() } else { position.next_start(pipeline.order()) };
        position::skip_if_spent(pipeline.order(), at)
    }

    /// Begins an iteration, unless a loaded state has left nothing of it.
    pub fn begin(self: &Arc<Self>) -> Option<Iteration> {
        let pipeline = self.pipeline();
        let start = self.position.lock().begin(pipeline.order());
        let parked = self.unpark();
        let prefetcher = parked.filter(|(at, _)| Some(*at) == start).map(|(_, prefetcher)| prefetcher);
        Some(Iteration::new(self.clone(), pipeline, start?, prefetcher))
    }

    fn unpark(&self) -> Option<(Cursor, Arc<Prefetcher>)> {
        self.local.get().parked.lock().take()
    }

    /// Stops what was reading ahead for another iteration.
    pub fn rest(&self) {
        self.pipeline().swap_files(None);
        drop(self.unpark());
    }

    /// Returns the statistics since the loader was made.
    pub fn report(&self) -> Report {
        self.pipeline().report(&self.local.get().waits.lock())
    }
}
