//! An order that the caller lists, one epoch at a time.
//!
//! Each step takes the next rows of the list, and each rank a contiguous part of those. A cursor remembers which list it
//! is in, so a state can be saved and loaded before that list has been made again.

use std::sync::Arc;

use loader_base::random::{Key, Permutation, Purpose};
use loader_base::{Result, ensure, error};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::epoch::Partition;
use super::substitutes::MAX_ATTEMPTS;
use super::{Batching, Cursor, MAX_COUNT, Order, Row, RowId, State, own_portion};
use crate::rows::growth::Epochs;

/// The rows of one epoch, for all ranks.
pub struct EpochList {
    pub epoch: u64,
    pub rows: Vec<u64>,
    pub digest: u64,
}

/// What a cursor knows of its list. Before an epoch's first step, only `before` counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListPlace {
    pub digest: u64,
    rows: u64,
    /// The rows in the lists of earlier epochs.
    before: u64,
}

pub struct ListedOrder {
    batching: Batching,
    list: Option<Arc<EpochList>>,
    /// The length that a list is taken to have if it has never been made.
    usual_rows: u64,
}

impl EpochList {
    pub fn new(epoch: u64, rows: Vec<u64>) -> Self {
        Self { epoch, digest: xxh3_64(bytemuck::cast_slice(&rows)), rows }
    }
}

impl ListedOrder {
    pub fn new(batching: Batching, epochs: &Epochs, list: Option<Arc<EpochList>>) -> Result<Self> {
        batching.check()?;
        if let Some(EpochList { epoch, rows, .. }) = list.as_deref() {
            let count = epochs.version(*epoch).rows;
            let advice = match epochs.earlier_version(*epoch) {
                Some(_) => {
                    ", since it began before an append; give order a third parameter, `rows`, and return only numbers below it"
                }
                None => "",
            };
            let last =
                rows.iter().max().ok_or_else(|| error!(Usage, "order has given epoch {epoch} no rows"))?;
            ensure!(
                *last < count,
                Usage,
                "order has given epoch {epoch} the row {last}, but the rows of that epoch are 0 to {}{advice}",
                count - 1
            );
            ensure!(
                !batching.drop_last || rows.len() as u64 >= batching.global(),
                Usage,
                "drop_last would drop all {} rows that order has given, since a global batch holds {}",
                rows.len(),
                batching.global()
            );
        }
        let usual_rows = list.as_ref().map_or(epochs.present().rows, |list| list.rows.len() as u64);
        Ok(Self { batching, list, usual_rows })
    }

    /// Returns the list of a cursor's epoch, and the cursor with what it must know of that list.
    fn enter(&self, at: Cursor) -> Result<(&[u64], Cursor)> {
        let list = self.list.as_deref().filter(|list| list.epoch == at.epoch);
        let list = list.ok_or_else(|| error!(Internal, "epoch {} has not been listed", at.epoch))?;
        let listed = ListPlace { digest: list.digest, rows: list.rows.len() as u64, ..at.listed };
        if at.position == 0 {
            return Ok((&list.rows, Cursor { listed, end: self.batching.end(listed.rows, 0, true), ..at }));
        }
        ensure!(
            listed == at.listed,
            Usage,
            "order has given epoch {} another array than the one that the run is in the middle of ({} rows then, {} now). \
             It must draw only from its rng, and whatever else it reads, such as weights or the length of the data, must \
             be as it was when the epoch began. Restore that, or leave the rest unread with set_epoch({})",
            at.epoch,
            at.listed.rows,
            listed.rows,
            at.epoch + 1
        );
        Ok((&list.rows, at))
    }

    pub fn advance(&self, at: Cursor) -> Result<Cursor> {
        let (_, at) = self.enter(at)?;
        let next = Cursor { position: at.position + self.batching.stride(), step: at.step + 1, ..at };
        Ok(if self.is_spent(next) { self.seek_iteration(next, at.iteration + 1) } else { next })
    }

    /// Returns this rank's whole batch in the step at `at`.
    fn batch(&self, at: Cursor) -> Result<Vec<Row>> {
        let (list, at) = self.enter(at)?;
        let Batching { rank, world_size, .. } = self.batching;
        let count = self.batching.stride().min(at.end - at.position);
        let row = |offset: u64| {
            let position = at.position + offset;
            let row = Row::new(0, list[position as usize], at.epoch);
            Row { id: RowId { place: (position as u32).wrapping_add(1), ..row.id }, ..row }
        };
        let own = Partition::new(count, world_size).part(rank);
        let mut rows: Vec<Row> = own.clone().map(row).collect();
        rows.resize(count.div_ceil(world_size) as usize, Row { pad: true, ..row(own.end - 1) });
        Ok(rows)
    }

    /// Returns which of `count` portions each row of the batch at `at` is in.
    pub fn owners(&self, at: Cursor, count: u64) -> Result<Vec<u64>> {
        Ok(self.batching.owners(self.batch(at)?.len(), count))
    }

    pub fn rows(&self, at: Cursor) -> Result<Vec<Row>> {
        let rows = self.batch(at)?;
        let Some((portion, count)) = self.batching.portion else { return Ok(rows) };
        Ok(own_portion(&rows, self.batching.owners(rows.len(), count), portion))
    }

    /// Returns the row to try in place of a bad one. It comes from the list, which may have left rows out on purpose.
    pub fn substitute(&self, at: Cursor, bad: Row, attempt: u64) -> Result<Option<Row>> {
        let (list, _) = self.enter(at)?;
        let key = Key::new(self.batching.seed, at.epoch, Purpose::Substitute).with(bad.id.place.into());
        let (count, places) = (list.len() as u64, Permutation::new(key, list.len() as u64));
        let rows = (0..count.min(MAX_ATTEMPTS)).map(|number| list[places.get(number) as usize]);
        Ok(rows.filter(|&row| row != bad.id.index).nth(attempt as usize).map(|row| bad.replaced_by(row)))
    }
}

impl Order for ListedOrder {
    fn batching(&self) -> &Batching {
        &self.batching
    }

    fn steps(&self) -> Option<u64> {
        None
    }

    fn count_steps(&self, from: Cursor) -> Result<Option<u64>> {
        let (_, at) = self.enter(from)?;
        Ok(Some(at.step + (at.end - at.position).div_ceil(self.batching.stride())))
    }

    fn iteration_rows(&self) -> Option<u64> {
        self.list.as_ref().map(|list| (list.rows.len() as u64).div_ceil(self.batching.world_size))
    }

    fn start(&self, iteration: u64) -> Cursor {
        self.seek_iteration(Cursor::default(), iteration)
    }

    fn seek_iteration(&self, from: Cursor, iteration: u64) -> Cursor {
        // An epoch that is passed over counts with the latest length that is known.
        let each = if from.position > 0 { from.listed.rows } else { self.usual_rows };
        let between = iteration.abs_diff(from.iteration).saturating_mul(each);
        let before = match iteration {
            0 => 0,
            _ if iteration < from.iteration => from.listed.before.saturating_sub(between),
            _ => from.listed.before.saturating_add(between),
        };
        let listed = ListPlace { before, ..ListPlace::default() };
        Cursor {
            epoch: iteration,
            iteration,
            lanes: self.batching.global(),
            run: 1,
            listed,
            ..Cursor::default()
        }
    }

    fn seek_step(&self, from: Cursor, step: u64) -> Cursor {
        let (at, stride) = (self.enter(from).map_or(from, |(_, at)| at), self.batching.stride());
        let position =
            at.position.saturating_add(step.saturating_mul(stride)).saturating_sub(at.step * stride);
        Cursor { position, step, ..at }
    }

    fn is_spent(&self, at: Cursor) -> bool {
        at.position > 0 && at.position >= at.end
    }

    fn samples_before(&self, at: Cursor) -> Option<u128> {
        Some(u128::from(at.listed.before) + u128::from(at.position))
    }

    fn tied_world_size(&self) -> u64 {
        0
    }

    fn resume(&self, state: &State) -> Result<Cursor> {
        let State { epoch, position, listed, .. } = *state;
        ensure!(
            position <= listed.rows && listed.rows < MAX_COUNT,
            Usage,
            "the state holds numbers that no loader saves; use another checkpoint"
        );
        let (step, end) =
            (position.div_ceil(self.batching.stride()), self.batching.end(listed.rows, position, true));
        let at = Cursor { position, step, end, listed, ..self.start(epoch) };
        Ok(if position == 0 { self.seek_iteration(at, epoch) } else { at })
    }
}
