//! Batches of samples that are alike in a column. Saved states depend on every step here.
//!
//! A lane supplies whole batches. It draws a window of samples in the usual order, sorts them (`lane`), and cuts them
//! (`cut`) into as many batches as every other lane does. In each turn of a window every lane gives one, and the ranks
//! take those one after another.
//!
//! A cursor's position is the start of a window. Moving it only adds to the batches that are taken from there, which
//! needs no column. [`BucketOrder::settled`] then finds the window in which that ends.

mod cut;
mod lane;
mod moves;

use std::sync::Arc;

use foldhash::HashMap;
use loader_base::process::PerProcess;
use loader_base::random::{Key, Permutation, Purpose};
use loader_base::sync::Mutex;
use loader_base::{Result, ensure, error, interrupt};
use serde::{Deserialize, Serialize};

use self::cut::Cut;
use self::lane::LaneWindow;
use super::blend::BlendOrder;
use super::schedule::ENDLESS;
use super::substitutes::MAX_ATTEMPTS;
use super::{Batching, Cursor, EpochOrder, EpochShape, Row, own_portion};
use crate::dataset::strands::strand_count;
use crate::dataset::weighted_mean;
use crate::rows::blend::Blend;
use crate::rows::growth::Epochs;
use crate::rows::sort_column::SortColumn;
use crate::rows::{Data, Rows};

const MAX_DRAWS: u64 = 1 << 24;
/// The number of lane windows that are cached for the planner, substitutes and statistics. Two more are
/// cached for each lane that the rank reads.
const CACHED_WINDOWS: u64 = 4;
const CACHED_TURN_COUNTS: usize = 1 << 16;
/// Lanes are counted in groups of about this many samples, whose values are read together.
const COUNTED_AT_ONCE: u64 = 1 << 20;

/// The options of `Buckets`, as the caller gave them.
#[derive(Deserialize)]
pub struct Buckets {
    pub column: String,
    pub budget: Option<f64>,
    power: f64,
    window: u64,
    /// The height and the width of each size that a batch may take.
    sizes: Vec<[u32; 2]>,
}

/// Where a cursor stands among the batches that follow its position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    cut: Cut,
    /// The batches of each lane, or 0 if none has been taken or they have not been counted.
    turns: u64,
    /// The batches that all lanes have taken from this window, and from the epoch's earlier windows.
    taken: u64,
    before: u64,
}

/// The form of a [`Window`] in a saved state.
#[derive(Serialize, Deserialize)]
pub struct SavedWindow {
    column: String,
    #[serde(flatten)]
    window: Window,
}

pub struct BucketOrder {
    options: Arc<Buckets>,
    batching: Batching,
    /// The epochs that a cursor moves through. A blend has one, which never ends.
    epochs: Epochs,
    blend: Option<Arc<Blend>>,
    /// There is one of each for each source.
    columns: Vec<SortColumn>,
    sizes: Arc<[Epochs]>,
    has_text: bool,
    /// The settings for cutting any window that has not begun.
    cut: Cut,
    cache: PerProcess<Mutex<WindowCache>>,
}

/// The epoch, position and lanes of a window.
type WindowKey = (u64, u64, u64);

#[derive(Default)]
struct WindowCache {
    turns: HashMap<WindowKey, (Cut, u64)>,
    /// The sorted windows by window, cut and lane. The most recent is last.
    windows: Vec<((WindowKey, Cut, u64), Arc<LaneWindow>)>,
}

fn key_of(at: Cursor) -> WindowKey {
    (at.epoch, at.position, at.lanes)
}

impl SavedWindow {
    pub fn from_json(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| {
            error!(Usage, "the state's buckets are damaged ({cause}); use another checkpoint")
        })
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Returns the same window as it was before any of its batches had been taken.
    pub(crate) fn rewound(self) -> Self {
        Self { window: Window { turns: 0, taken: 0, ..self.window }, ..self }
    }

    pub fn has_begun(&self) -> bool {
        self.window.taken > 0
    }

    /// Returns the first position after `position` that no batch so far depends on.
    pub(crate) fn first_free(&self, position: u64, lanes: u64) -> u64 {
        self.window.first_free(position, lanes)
    }
}

impl Window {
    pub(crate) fn first_free(&self, position: u64, lanes: u64) -> u64 {
        position.saturating_add(if self.taken > 0 { self.cut.draws.saturating_mul(lanes) } else { 0 })
    }
}

impl BucketOrder {
    pub fn new(
        data: &Data,
        sizes: Arc<[Epochs]>,
        options: Arc<Buckets>,
        mut batching: Batching,
    ) -> Result<Self> {
        batching.check()?;
        let (sources, blend) = (data.sources(), data.blend().cloned());
        ensure!(
            !sources.is_empty(),
            Usage,
            "buckets need a column, which a streamed dataset lacks; run `shardtool index`"
        );
        let keeps_its_rows = |sizes: &Epochs| {
            sizes
                .earlier()
                .iter()
                .all(|it| data.shape().is_of_one_sample() && it.rows <= sizes.present().rows)
        };
        ensure!(
            sizes.iter().all(keeps_its_rows),
            Usage,
            "an append changes the last rows of tokens, which buckets have sorted; finish the run on the data as it was"
        );
        let column_of = |rows: &Arc<dyn Rows>| SortColumn::new(rows.clone(), &options.column);
        let columns = sources.iter().map(column_of).collect::<Result<Vec<_>>>()?;
        let has_text = columns.iter().any(SortColumn::is_text);
        let is_measure = options.budget.is_some() || !options.sizes.is_empty();
        ensure!(
            !is_measure || !has_text,
            Usage,
            "the column {:?} holds text, and a budget or sizes need numbers",
            options.column
        );

        let lanes = batching.global() / batching.batch_size;
        let mut draws = options.window;
        if let Some(blend) = &blend {
            ensure!(
                batching.steps.is_some() || options.budget.is_none(),
                Usage,
                "a Blend never ends, and under a budget its size tells no number of steps; give steps="
            );
            let usual_steps = batching.steps_for(blend.size());
            batching.steps = batching.steps.or(Some(usual_steps));
            // A sample that came twice in a window would come twice in a batch.
            draws = draws.min(blend.size().div_ceil(lanes));
        }
        let Batching { batch_size, drop_last, .. } = batching;
        let draws = if options.budget.is_some() { draws } else { draws.next_multiple_of(batch_size) };
        let cut = Cut { draws, batch_size, budget: options.budget, power: options.power, drop_last };
        ensure!(cut.is_possible(), Usage, "the budget, power and window of buckets must be above 0");
        ensure!(draws <= MAX_DRAWS, Usage, "a window may hold at most {MAX_DRAWS} samples");

        let mean_size = weighted_mean(sources.iter().map(|rows| (rows.count(), rows.nominal_size())));
        let epochs = if blend.is_some() { Epochs::alike(ENDLESS, mean_size) } else { sizes[0].clone() };
        let samples = epochs.present().rows;
        ensure!(samples > 0, Data, "the dataset has no samples; check the source");
        let order = Self {
            options,
            batching,
            epochs,
            sizes,
            blend,
            columns,
            has_text,
            cut,
            cache: PerProcess::default(),
        };
        ensure!(
            order.draws(order.epoch_start(0)) > 0,
            Usage,
            "drop_last would drop all {} samples of epoch 0; use a smaller batch, or drop_last=False",
            order.samples(0)
        );
        Ok(order)
    }

    fn samples(&self, epoch: u64) -> u64 {
        self.epochs.version(epoch).rows
    }

    /// Returns the number of rows in the epoch of its source that a row is in.
    fn source_rows(&self, row: Row) -> u64 {
        self.sizes[usize::from(row.id.source)].version(row.id.epoch).rows
    }

    /// Returns the number of strands that this rank reads at once.
    pub(crate) fn open_strands(&self) -> u64 {
        let lanes = self.epoch_start(0).lanes;
        let strands = if self.batching.shuffle.is_random() { strand_count(lanes) } else { lanes };
        strands / self.batching.world_size * self.columns.len() as u64
    }

    /// Returns the number of rows that each lane has in a window. The last window of an epoch has fewer.
    fn draws(&self, at: Cursor) -> u64 {
        let Cut { draws, batch_size, budget, drop_last, .. } = at.window.cut;
        let left = self.samples(at.epoch).saturating_sub(at.position);
        match (drop_last, budget) {
            (false, _) => left.div_ceil(at.lanes),
            (true, Some(_)) => left / at.lanes,
            (true, None) => left / at.lanes / batch_size * batch_size,
        }
        .min(draws)
    }

    /// Returns what these lanes draw for a window, one lane after another. A lane that is one short repeats a sample.
    fn draw(&self, at: Cursor, lanes: impl Iterator<Item = u64>) -> Result<Vec<(Row, f32)>> {
        let Batching { shuffle, seed, .. } = self.batching;
        let (Cursor { epoch, run, .. }, samples) = (at, self.samples(at.epoch));
        let mut epoch_order =
            EpochOrder::new(EpochShape { samples, shuffle, seed, epoch, lanes: at.lanes, run });
        let mut blend_order = self
            .blend
            .clone()
            .map(|blend| BlendOrder::new(blend, self.sizes.clone(), self.batching, at.lanes));
        self.blend.iter().try_for_each(|blend| blend.check_has_sources_from(at.position))?;
        let mut row_at = |position| match &mut blend_order {
            Some(order) => order.row(position),
            None => Row::new(0, epoch_order.sample(position), epoch),
        };

        let mut rows = Vec::new();
        for lane in lanes {
            interrupt::check()?;
            let positions = (0..self.draws(at)).map(|draw| at.position + draw * at.lanes + lane);
            rows.extend(positions.map(|position| match position < samples {
                true => row_at(position),
                false => {
                    Row { pad: true, ..row_at(position.checked_sub(at.lanes).unwrap_or(position % samples)) }
                }
            }));
        }
        for (source, column) in self.columns.iter().enumerate() {
            column.load(
                rows.iter().filter(|row| usize::from(row.id.source) == source).map(|row| row.id.index),
            )?;
        }
        let sort_value = |value| if at.window.cut.admits(value) { value } else { f32::NEG_INFINITY };
        Ok(rows.into_iter().map(|row| (row, sort_value(self.value_of(row)))).collect())
    }

    #[inline]
    fn value_of(&self, row: Row) -> f32 {
        self.columns[usize::from(row.id.source)].get(row.id.index)
    }

    /// Returns the number of batches that each lane has in a window, which is the most that any lane needs.
    fn turns(&self, at: Cursor) -> Result<u64> {
        let (Window { cut, turns, .. }, draws) = (at.window, self.draws(at));
        if turns > 0 || cut.budget.is_none() {
            return Ok(if turns > 0 { turns } else { draws.div_ceil(cut.batch_size) });
        }
        let cache = self.cache.get();
        if let Some(&(_, turns)) = cache.lock().turns.get(&key_of(at)).filter(|(own, _)| *own == cut) {
            return Ok(turns);
        }
        let (mut turns, group) = (0, COUNTED_AT_ONCE.div_ceil(draws));
        for first in (0..at.lanes).step_by(group as usize) {
            let drawn = self.draw(at, first..at.lanes.min(first + group))?;
            for lane in drawn.chunks(draws as usize) {
                let mut values: Vec<f32> = lane.iter().map(|&(_, value)| value).collect();
                turns = turns.max(cut.fewest_batches(&lane::sort(&cut, &mut values, |&it| it).0) as u64);
            }
        }
        let mut cache = cache.lock();
        if cache.turns.len() >= CACHED_TURN_COUNTS {
            cache.turns.clear();
        }
        cache.turns.insert(key_of(at), (cut, turns));
        Ok(turns)
    }

    /// Returns the lane's window that has the next batch of a settled cursor, and that batch's turn.
    fn batch_at(&self, at: Cursor) -> Result<(Arc<LaneWindow>, usize)> {
        let Window { cut, taken, .. } = at.window;
        let (lane, turn) = (taken % at.lanes, (taken / at.lanes) as usize);
        let (name, cache) = ((key_of(at), cut, lane), self.cache.get());
        if let Some((_, window)) = cache.lock().windows.iter().rfind(|(own, _)| *own == name) {
            return Ok((window.clone(), turn));
        }

        let key = Key::new(self.batching.seed, at.epoch, Purpose::Buckets).with(at.position);
        let turns = self.turns(at)? as usize;
        let window = LaneWindow::new(cut, self.draw(at, lane..=lane)?, turns, &self.options.sizes, key);
        let window = window.ok_or_else(|| {
            error!(
                Usage,
                "the column {:?} is not as it was when the state was saved; restore it", self.options.column
            )
        })?;
        let window = Arc::new(if self.batching.shuffle.is_random() { window } else { window.unshuffled() });
        let mut cache = cache.lock();
        let own_lanes = match at.lanes.is_multiple_of(self.batching.world_size) {
            true => at.lanes / self.batching.world_size,
            false => at.lanes,
        };
        let spare = cache.windows.len().saturating_sub((CACHED_WINDOWS + 2 * own_lanes) as usize);
        cache.windows.drain(..spare);
        cache.windows.push((name, window.clone()));
        Ok((window, turn))
    }

    /// Returns this rank's batch in the step at `at`. Where ranks do not divide the lanes, an epoch's last step may have
    /// none for it. The flag is then `false`, and the batch is that of another rank.
    fn own_batch(&self, at: Cursor) -> Result<(Arc<LaneWindow>, usize, bool)> {
        let own = self.settled(self.later(at, self.batching.rank))?;
        let place = match own {
            Some(own) => own,
            None => self.settled(at)?.unwrap_or(self.epoch_start(at.epoch)),
        };
        self.batch_at(place).map(|(window, turn)| (window, turn, own.is_some()))
    }

    /// Returns this rank's rows in the step at `at`.
    pub fn rows(&self, at: Cursor) -> Result<Vec<Row>> {
        let (window, turn, is_own) = self.own_batch(at)?;
        let rows = window.rows(turn);
        let stand_in = Row { pad: true, ..rows[0] };
        let rows = if is_own { rows } else { &[stand_in] };
        let Some((portion, count)) = self.batching.portion else { return Ok(rows.to_vec()) };
        Ok(own_portion(rows, rows.iter().map(|&row| self.owner(at, row, count)), portion))
    }

    /// Returns which of `count` portions a row is in. Each portion has its own part of every strand.
    pub fn owner(&self, at: Cursor, row: Row, count: u64) -> u64 {
        let parts = u128::from(strand_count(at.lanes)) * u128::from(count);
        (u128::from(row.id.index) * parts / u128::from(self.source_rows(row)) % u128::from(count)) as u64
    }

    /// Returns the sample to try in place of a bad one, or `None` when there are no more to try.
    ///
    /// The window's samples that fit the batch come first, and those include the batch's own. If they are all bad,
    /// any sample of the same source will do that fits a batch by itself.
    pub(crate) fn substitute(&self, at: Cursor, bad: Row, attempt: u64) -> Result<Option<Row>> {
        let (window, turn, _) = self.own_batch(at)?;
        if let Some(row) = window.substitutes(turn, bad).nth(attempt as usize) {
            return Ok(Some(row));
        }
        let (source, index) = (usize::from(bad.id.source), bad.id.index);
        let (column, samples) = (&self.columns[source], self.source_rows(bad));
        let key = Key::new(self.batching.seed, bad.id.epoch, Purpose::Substitute);
        let distances = Permutation::new(key, samples);
        let mut passed_over = attempt - window.substitutes(turn, bad).count() as u64;
        for place in 0..MAX_ATTEMPTS.min(samples) {
            let other = (index + distances.get(place)) % samples;
            column.load([other].into_iter())?;
            match (window.admits(column.get(other)), passed_over) {
                (false, _) => {}
                (true, 0) => return Ok(Some(bad.replaced_by(other))),
                (true, _) => passed_over -= 1,
            }
        }
        Ok(None)
    }

    /// Returns the position and the reason for each of these rows of the step at `at` that fits no batch.
    pub(crate) fn unfit_rows(&self, at: Cursor, rows: &[Row]) -> Result<Vec<(usize, String)>> {
        let cut = self.settled(self.later(at, self.batching.rank))?.unwrap_or(at).window.cut;
        let Buckets { column, .. } = &*self.options;
        let describe = |value: f32| match cut.budget {
            _ if !value.is_finite() => format!(
                "it has no {column} for the buckets, as when its member is missing or damaged; leave it out with subset"
            ),
            _ if value < 0.0 => {
                format!("its {column} is {value}, and a budget needs lengths; leave it out with subset")
            }
            budget => format!(
                "its {column} is {value} before any crop, so it alone is over the budget of {}; raise that, or leave it out with subset",
                budget.unwrap_or_default()
            ),
        };
        let values = rows.iter().map(|&row| self.value_of(row)).enumerate();
        let unfit = values.filter(|&(_, value)| !cut.admits(value));
        Ok(unfit.map(|(place, value)| (place, describe(value))).collect())
    }
}
