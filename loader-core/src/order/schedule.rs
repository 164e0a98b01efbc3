//! Cuts epochs into one rank's steps, and moves through them.

use loader_base::random::{Key, Purpose};
use loader_base::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::buckets::{SavedWindow, Window};
use super::epoch::{EpochOrder, EpochShape};
use super::{ListPlace, Order, Shuffle, State};
use crate::dataset::strands::{run_length, strand_count};
use crate::rows::growth::Epochs;

/// The most lanes, and so the largest global batch.
pub(crate) const MAX_LANES: u64 = 1 << 32;
/// The bound on epochs, iterations and steps, which keeps their arithmetic in range.
pub(crate) const MAX_COUNT: u64 = 1 << 48;

/// The number of positions in a blend, whose single epoch never ends.
pub(super) const ENDLESS: u64 = 1 << 62;

/// A warning is given if `drop_last` leaves a sample out of at least one epoch in this many.
const OFTEN_DROPPED: u64 = 10;

/// The caller's choices that shape the order.
#[derive(Clone, Copy, Debug)]
pub struct Batching {
    pub batch_size: u64,
    pub rank: u64,
    pub world_size: u64,
    pub global_batch_size: Option<u64>,
    pub shuffle: Shuffle,
    pub seed: u64,
    pub drop_last: bool,
    pub steps: Option<u64>,
    /// Take only the Ith of N portions of each of the rank's batches.
    pub portion: Option<(u64, u64)>,
}

impl Batching {
    /// Returns the number of steps that take at least `rows` rows, in whole global batches.
    pub(crate) fn steps_for(&self, rows: u64) -> u64 {
        rows.div_ceil(self.global()) * (self.global() / self.stride())
    }

    /// Returns the batching of one rank that reads everything in storage order.
    pub fn new(batch_size: u64) -> Self {
        Self {
            batch_size,
            rank: 0,
            world_size: 1,
            global_batch_size: None,
            shuffle: Shuffle::Off,
            seed: 0,
            drop_last: false,
            steps: None,
            portion: None,
        }
    }

    pub fn check(&self) -> Result<()> {
        let Self { batch_size, rank, world_size, .. } = *self;
        ensure!(batch_size > 0, Usage, "batch_size must be at least 1");
        ensure!(rank < world_size, Usage, "rank must be less than world_size, not {rank} of {world_size}");
        let stride = batch_size.saturating_mul(world_size);
        let global = self.global_batch_size.unwrap_or(stride);
        ensure!(
            global.max(stride) <= MAX_LANES,
            Usage,
            "a global batch may hold at most {MAX_LANES} samples"
        );
        ensure!(
            global > 0 && global.is_multiple_of(stride),
            Usage,
            "global_batch_size ({global}) must be a multiple of batch_size times world_size ({stride})"
        );
        let steps = self.steps.unwrap_or(1);
        ensure!((1..MAX_COUNT).contains(&steps), Usage, "steps must be between 1 and 2**48, not {steps}");
        Ok(())
    }

    /// Returns the number of positions that all ranks take in one step.
    pub fn stride(&self) -> u64 {
        self.batch_size * self.world_size
    }

    pub fn global(&self) -> u64 {
        self.global_batch_size.unwrap_or(self.stride())
    }

    /// Returns the number of lanes that an epoch begins with.
    pub(super) fn lanes(&self) -> u64 {
        if self.shuffle.is_random() { self.global() } else { self.world_size }
    }

    /// Returns where an epoch of so many rows stops if it is entered at `position`.
    ///
    /// A state from the middle of a global batch keeps the boundaries that it had, if it `may_align` and can.
    pub(super) fn end(&self, rows: u64, position: u64, may_align: bool) -> u64 {
        if !self.drop_last || self.steps.is_some() {
            return rows;
        }
        let origin = if may_align && position.is_multiple_of(self.stride()) { 0 } else { position };
        (rows - (rows - origin) % self.global()).max(position)
    }

    /// Divides the rows of a batch into `count` contiguous portions, and returns the portion of each.
    pub(super) fn owners(&self, rows: usize, count: u64) -> Vec<u64> {
        (0..rows as u64).map(|row| row * count / self.batch_size).collect()
    }
}

/// Returns the rows of a batch that one portion owns. A batch is never empty, so a portion with none reads a stand-in.
pub(super) fn own_portion(rows: &[Row], owners: impl IntoIterator<Item = u64>, portion: u64) -> Vec<Row> {
    let owned = rows.iter().zip(owners).filter(|(_, owner)| *owner == portion).map(|(row, _)| *row);
    Some(owned.collect::<Vec<_>>())
        .filter(|it| !it.is_empty())
        .unwrap_or_else(|| vec![Row { pad: true, ..rows[0] }])
}

/// A place between two steps. It is the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub epoch: u64,
    pub position: u64,
    /// The number of lanes. It stays with an epoch, as does the length of a run, whatever batch size the epoch is resumed
    /// at.
    pub lanes: u64,
    pub run: u64,
    /// The epoch, or under `steps` the number of the loop.
    pub iteration: u64,
    /// The steps taken in this iteration.
    pub step: u64,
    /// The position at which the epoch stops. Under `drop_last`, that may be before its last sample.
    pub(crate) end: u64,
    /// The position within the present window, if there are buckets.
    pub(crate) window: Window,
    /// Which list it is in, if the caller lists the rows.
    pub listed: ListPlace,
}

/// Says which row is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowId {
    /// The number of its source in a blend, and otherwise 0.
    pub source: u16,
    /// Its number among the rows of that source.
    pub index: u64,
    pub epoch: u64,
    /// If the caller lists the rows, this is its place in the list counting from 1, so that a row which comes twice has
    /// other random draws. Otherwise it is 0.
    pub place: u32,
}

impl RowId {
    /// Returns the key of all random draws for this row. Saved states depend on how it is made.
    #[inline]
    pub(crate) fn random_key(self, seed: u64) -> Key {
        let key = Key::new(seed, self.epoch, Purpose::Sample).with(u64::from(self.source) << 48 | self.index);
        if self.place == 0 { key } else { key.with(self.place.into()) }
    }
}

/// One row of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub id: RowId,
    /// Whether it only fills the batch, and so must not be counted.
    pub pad: bool,
    /// Which of the buckets' sizes its batch takes.
    pub bucket: u16,
}

impl Row {
    pub fn new(source: u16, index: u64, epoch: u64) -> Self {
        Self { id: RowId { source, index, epoch, place: 0 }, pad: false, bucket: 0 }
    }

    /// Returns the row of the same source with this index, as a stand-in for this one.
    pub(crate) fn replaced_by(self, index: u64) -> Self {
        Self { id: RowId { index, ..self.id }, pad: true, ..self }
    }
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub batching: Batching,
    pub epochs: Epochs,
}

impl Schedule {
    pub fn new(batching: Batching, epochs: Epochs) -> Result<Self> {
        batching.check()?;
        let samples = epochs.present().rows;
        ensure!(samples > 0, Data, "the dataset has no samples; check the source");
        ensure!(
            !batching.drop_last || batching.steps.is_some() || samples >= batching.global(),
            Usage,
            "drop_last would drop all {samples} samples, since a global batch holds {}; use a smaller \
             batch, or drop_last=False",
            batching.global()
        );
        let schedule = Self { batching, epochs };
        schedule.warn_of_uneven_drops();
        Ok(schedule)
    }

    /// Creates the schedule of a blend, which has no end. `batching` must have steps.
    pub fn endless(batching: Batching) -> Result<Self> {
        Self::new(batching, Epochs::alike(ENDLESS, 1))
    }

    fn samples(&self, epoch: u64) -> u64 {
        self.epochs.version(epoch).rows
    }

    /// Warns if `drop_last` always drops from the same part of the data. The last round of an epoch holds only the longer
    /// strands, which come first in storage.
    fn warn_of_uneven_drops(&self) {
        let (global, samples) = (self.batching.global(), self.epochs.present().rows);
        let dropped = samples % global;
        let is_dropping = self.batching.drop_last && self.batching.steps.is_none() && dropped > 0;
        if !is_dropping || !self.batching.shuffle.draws_in_rounds() || self.batching.portion.is_some() {
            return;
        }
        let strands = strand_count(global);
        let strand_length = samples.div_ceil(strands);
        let longer_in_a_lane = (samples % strands).div_ceil(global);
        let one_in = strand_length * longer_in_a_lane;
        if one_in <= OFTEN_DROPPED {
            log::warn!(
                "drop_last leaves out {dropped} of {samples} samples in each epoch, and always from the same {}, each of \
                 which is missing from one epoch in {one_in}; shuffle=\"full\" spreads that over all samples",
                dropped * one_in
            );
        }
    }

    /// Returns the number of strands that this rank reads at once.
    pub(crate) fn open_strands(&self) -> u64 {
        let Batching { shuffle, world_size, .. } = self.batching;
        if shuffle.is_random() { strand_count(self.batching.lanes()) / world_size } else { 1 }
    }

    fn epoch_start(&self, epoch: u64) -> Cursor {
        let (lanes, version) = (self.batching.lanes(), self.epochs.version(epoch));
        let (run, end) =
            (run_length(version.rows, version.nominal_size, lanes), self.batching.end(version.rows, 0, true));
        Cursor { epoch, lanes, run, iteration: epoch, end, ..Cursor::default() }
    }

    /// Returns the number of positions before this one, in all epochs.
    fn absolute(&self, at: Cursor) -> u128 {
        self.epochs.rows_before(at.epoch) + u128::from(at.position)
    }

    /// Warns of a seek in a run whose batch size has changed. A state does not say which step had which batch size.
    fn warn_of_other_batches(&self, from: Cursor, step: u64) {
        let Some(steps) = self.batching.steps else { return };
        let taken = u128::from(from.iteration) * u128::from(steps) + u128::from(from.step);
        if taken * u128::from(self.batching.stride()) != self.absolute(from) {
            log::warn!(
                "this run has had another batch size or number of steps, and step {step} is counted back from step {} \
                 at the present batch size; for a step before that change, use a state and a loader from before it",
                from.step
            );
        }
    }

    /// Moves along the endless stream of joined epochs.
    fn moved(&self, from: Cursor, positions: u128) -> Cursor {
        let (epoch, position) = self.epochs.locate(self.absolute(from).saturating_add(positions));
        let base = if epoch == from.epoch { from } else { self.epoch_start(epoch) };
        Cursor { position, iteration: from.iteration, step: from.step, ..base }
    }

    /// Returns the place after the step at `at`. After an iteration's last step, it is the next one's start.
    pub fn advance(&self, at: Cursor) -> Cursor {
        let stepped = Cursor { step: at.step + 1, ..at };
        let next = match self.batching.steps {
            Some(_) => self.moved(stepped, self.batching.stride().into()),
            None => Cursor { position: at.position + self.batching.stride(), ..stepped },
        };
        if self.is_spent(next) { self.seek_iteration(next, at.iteration + 1) } else { next }
    }

    /// Returns this rank's positions in the step at `at`: the first, where they stop, and the rows of its batch.
    fn positions(&self, at: Cursor) -> (u64, u64, usize) {
        let (Batching { rank, world_size, steps, .. }, whole) =
            (self.batching, at.position + self.batching.stride());
        let stop = if steps.is_some() { whole } else { whole.min(at.end) };
        let first = at.position + (rank + world_size - at.position % world_size) % world_size;
        (first, stop, (stop - at.position).div_ceil(world_size) as usize)
    }

    /// Reorders a step's rows from the order of their positions to the order of the batch.
    fn shuffle_rows<T>(&self, at: Cursor, first: u64, rows: &mut [T]) {
        if self.batching.shuffle.draws_in_rounds() {
            Key::new(self.batching.seed, at.epoch, Purpose::Rows).with(first).generator().shuffle(rows);
        }
    }

    /// Returns which of `count` portions each row of the batch at `at` is in. A portion keeps its lanes.
    pub fn owners(&self, at: Cursor, count: u64) -> Vec<u64> {
        let (first, stop, height) = self.positions(at);
        let mut owners = self.batching.owners(height, count);
        self.shuffle_rows(
            at,
            first,
            &mut owners[..stop.saturating_sub(first).div_ceil(self.batching.world_size) as usize],
        );
        owners
    }

    /// Returns this rank's rows in the step at `at`, given the row at a position of an epoch.
    pub fn rows(&self, at: Cursor, mut row_at: impl FnMut(EpochShape, u64) -> Row) -> Vec<Row> {
        let batching = self.batching;
        let (world_size, (first, stop, height)) = (batching.world_size, self.positions(at));
        let mut rows = Vec::with_capacity(height);
        let mut shape = self.shape(at, at.epoch);
        let mut origin = 0;
        for position in (first..stop).step_by(world_size as usize) {
            if position - origin >= shape.samples {
                let (epoch, in_epoch) =
                    self.epochs.locate(self.epochs.rows_before(at.epoch) + u128::from(position));
                (origin, shape) = (position - in_epoch, self.shape(at, epoch));
            }
            rows.push(row_at(shape, position - origin));
        }
        self.shuffle_rows(at, first, &mut rows);
        if rows.len() < height {
            // Padding repeats the rank's own latest position, so that the rank reads nothing outside its share.
            let next = first + rows.len() as u64 * world_size;
            rows.push(Row {
                pad: true,
                ..row_at(shape, next.checked_sub(world_size).unwrap_or(next % shape.samples))
            });
        }
        let Some((portion, count)) = batching.portion else { return rows };
        own_portion(&rows, self.owners(at, count), portion)
    }

    /// Returns the order of `epoch`, which is the cursor's own or a later one.
    pub fn shape(&self, at: Cursor, epoch: u64) -> EpochShape {
        let Cursor { lanes, run, .. } = if epoch == at.epoch { at } else { self.epoch_start(epoch) };
        EpochShape {
            samples: self.samples(epoch),
            shuffle: self.batching.shuffle,
            seed: self.batching.seed,
            epoch,
            lanes,
            run,
        }
    }
}

impl Order for Schedule {
    fn batching(&self) -> &Batching {
        &self.batching
    }

    fn steps(&self) -> Option<u64> {
        self.count_steps(Cursor { epoch: u64::MAX, ..Cursor::default() }).ok()?
    }

    fn count_steps(&self, from: Cursor) -> Result<Option<u64>> {
        let end = self.batching.end(self.samples(from.epoch), 0, true);
        Ok(self.batching.steps.or(Some(end.div_ceil(self.batching.stride()))))
    }

    fn start(&self, iteration: u64) -> Cursor {
        match self.batching.steps {
            None => self.epoch_start(iteration),
            Some(steps) => {
                let taken = u128::from(iteration) * u128::from(steps) * u128::from(self.batching.stride());
                Cursor { iteration, ..self.moved(self.epoch_start(0), taken) }
            }
        }
    }

    fn seek_iteration(&self, from: Cursor, iteration: u64) -> Cursor {
        let ahead =
            iteration.checked_sub(from.iteration).zip(self.batching.steps).and_then(|(loops, steps)| {
                (u128::from(loops) * u128::from(steps)).checked_sub(from.step.min(steps).into())
            });
        match ahead {
            Some(steps) => {
                Cursor { iteration, step: 0, ..self.moved(from, steps * u128::from(self.batching.stride())) }
            }
            // A blend keeps its lanes for the whole run.
            None if self.samples(0) == ENDLESS && iteration > 0 => {
                // Its loops grow with its sources, so the way back is counted from here.
                self.warn_of_other_batches(from, 0);
                let loops = u128::from(from.iteration - iteration);
                let steps = loops * u128::from(self.batching.steps.unwrap_or(0)) + u128::from(from.step);
                let back = steps * u128::from(self.batching.stride());
                let position = u128::from(from.position).saturating_sub(back) as u64;
                Cursor { lanes: from.lanes, position, ..self.start(iteration) }
            }
            None => self.start(iteration),
        }
    }

    fn seek_step(&self, from: Cursor, step: u64) -> Cursor {
        let stride = self.batching.stride();
        if let Some(ahead) = step.checked_sub(from.step) {
            return match self.batching.steps {
                Some(_) => Cursor { step, ..self.moved(from, u128::from(ahead) * u128::from(stride)) },
                None => Cursor { step, position: (from.position + ahead * stride).min(from.end - 1), ..from },
            };
        }
        let back = u128::from(from.step - step) * u128::from(stride);
        self.warn_of_other_batches(from, step);
        if self.batching.steps.is_none() || back <= u128::from(from.position) {
            return Cursor { step, position: u128::from(from.position).saturating_sub(back) as u64, ..from };
        }
        let reached = self.absolute(from).saturating_sub(back);
        Cursor { step, iteration: from.iteration, ..self.moved(self.epoch_start(0), reached) }
    }

    fn is_spent(&self, at: Cursor) -> bool {
        at.position >= at.end || self.batching.steps.is_some_and(|steps| at.step >= steps)
    }

    fn samples_before(&self, at: Cursor) -> Option<u128> {
        Some(self.absolute(at))
    }

    fn tied_world_size(&self) -> u64 {
        0
    }

    fn resume(&self, state: &State) -> Result<Cursor> {
        let State { epoch, position, lanes, run, iteration, step, .. } = *state;
        let samples = self.samples(epoch);
        ensure!(position < samples, Usage, "the state's position is past the end of the dataset");
        let buckets = state.buckets.as_deref().map(SavedWindow::from_json).transpose()?;
        ensure!(
            buckets.is_none_or(|window| position == 0 && !window.has_begun()),
            Usage,
            "the state is from the middle of an epoch with buckets; give the loader those, or begin the next with \
             set_epoch({})",
            iteration + 1
        );
        let Batching { world_size, steps, shuffle, .. } = self.batching;
        let (iteration, step) = match steps {
            Some(_) => (iteration, step),
            None => (epoch, position.div_ceil(self.batching.stride())),
        };
        if let Some(steps) = steps.filter(|&steps| step >= steps) {
            log::warn!(
                "the state is at step {step}, so with steps={steps} its iteration is over; the next one goes on from there"
            );
        }
        // An epoch that has not begun is free to take the new batch size.
        let fresh = self.epoch_start(epoch);
        let (lanes, run) = if position == 0 { (fresh.lanes, fresh.run) } else { (lanes, run) };
        if !lanes.is_multiple_of(world_size) && shuffle.keeps_lanes() {
            let begun = if samples == ENDLESS { "the blend".into() } else { format!("epoch {epoch}") };
            log::warn!(
                "{begun} began with {lanes} lanes, which {world_size} ranks cannot divide; until it \
                 ends, ranks share lanes and read more than their own share"
            );
        }
        let end =
            self.batching.end(samples, position, lanes == self.batching.global() || !shuffle.is_random());
        Ok(Cursor { epoch, position, lanes, run, iteration, step, end, ..Cursor::default() })
    }
}

/// Lists the rows of steps.
pub struct Steps {
    schedule: Schedule,
    order: EpochOrder,
}

impl Steps {
    pub fn new(schedule: Schedule) -> Self {
        Self { order: EpochOrder::new(schedule.shape(schedule.start(0), 0)), schedule }
    }

    /// Returns this rank's rows in the step at `at`.
    pub fn rows(&mut self, at: Cursor) -> Vec<Row> {
        let order = &mut self.order;
        self.schedule.rows(at, |shape, position| {
            if order.shape() != shape {
                *order = EpochOrder::new(shape);
            }
            Row::new(0, order.sample(position), shape.epoch)
        })
    }
}
