//! The steps that a loader takes, whichever kind of data it has.

use std::sync::Arc;

use crate::dataset::{Data, Dataset};
use crate::fetch::{Feeder, Planner};
use crate::format::Digest;
use crate::order::{Batching, Cursor, MAX_COUNT, Row, Schedule, State};
use crate::stats::Meter;
use crate::stream::{Stream, StreamFeeder, StreamSchedule};
use crate::{Result, ensure};

/// Past this many bad samples in a row, the fault is in the fields or the dataset.
const MOST_SUBSTITUTES: usize = 10_000;

pub enum Course {
    Indexed(Arc<Dataset>, Schedule),
    Streamed(Arc<Stream>, StreamSchedule, Digest),
}

impl Course {
    pub(super) fn new(data: Data, batching: Batching, memory: u64) -> Result<Self> {
        Ok(match data {
            Data::Indexed(dataset) => Self::Indexed(
                dataset.clone(),
                Schedule::new(batching, dataset.samples(), dataset.mean_size())?,
            ),
            Data::Streamed(stream) => {
                Self::Streamed(stream.clone(), StreamSchedule::new(batching, memory)?, stream.digest())
            }
        })
    }

    fn identity(&self) -> (Digest, &Batching) {
        match self {
            Self::Indexed(dataset, schedule) => (dataset.digest(), &schedule.batching),
            Self::Streamed(_, schedule, digest) => (*digest, &schedule.batching),
        }
    }

    pub fn schedule(&self) -> Result<&Schedule> {
        match self {
            Self::Indexed(_, schedule) => Ok(schedule),
            Self::Streamed(..) => Err(crate::error!(
                Usage,
                "a streamed dataset cannot be shared out; run `shardtool index` on it"
            )),
        }
    }

    /// The steps in a whole iteration, if they are known.
    pub fn steps(&self) -> Option<u64> {
        match self {
            Self::Indexed(_, schedule) => Some(schedule.steps()),
            Self::Streamed(_, schedule, _) => schedule.batching.steps,
        }
    }

    /// The first step of an iteration, in the run that `from` belongs to if one is given.
    pub fn seek(&self, from: Option<Cursor>, iteration: u64) -> Result<Cursor> {
        ensure!(iteration < MAX_COUNT, Usage, "an epoch must be less than 2**48, not {iteration}");
        Ok(match self {
            Self::Indexed(_, schedule) => {
                from.map_or_else(|| schedule.start(iteration), |from| schedule.seek(from, iteration))
            }
            Self::Streamed(_, schedule, _) => {
                from.map_or_else(|| schedule.start(iteration), |from| schedule.seek(from, iteration))
            }
        })
    }

    /// Another step of the iteration that `from` is in.
    pub fn seek_step(&self, from: Cursor, step: u64) -> Result<Cursor> {
        let steps = self.steps().unwrap_or(MAX_COUNT);
        ensure!(
            step < steps,
            Usage,
            "there is no step {step} in an epoch of {steps}; set_epoch chooses the epoch"
        );
        Ok(match self {
            Self::Indexed(_, schedule) => schedule.seek_step(from, step),
            Self::Streamed(_, schedule, _) => schedule.seek_step(from, step),
        })
    }

    /// The samples before this place, in all epochs and on all ranks, if that is known.
    pub fn samples_before(&self, at: Cursor) -> Option<u128> {
        match self {
            Self::Indexed(_, schedule) => Some(schedule.samples_before(at)),
            Self::Streamed(_, StreamSchedule { batching, .. }, _) => {
                batching.steps.map(|_| u128::from(at.position) * u128::from(batching.world_size))
            }
        }
    }

    pub fn is_spent(&self, at: Cursor) -> bool {
        match self {
            Self::Indexed(_, schedule) => schedule.is_spent(at),
            Self::Streamed(_, schedule, _) => schedule.is_spent(at),
        }
    }

    pub fn state(&self, at: Cursor) -> State {
        let (digest, batching) = self.identity();
        let world_size = if matches!(self, Self::Streamed(..)) { batching.world_size } else { 0 };
        State { world_size, ..State::new(digest, batching, at) }
    }

    pub fn resume(&self, state: &State) -> Result<Cursor> {
        let (digest, batching) = self.identity();
        state.check(digest, batching)?;
        match self {
            Self::Indexed(_, schedule) => schedule.resume(state),
            Self::Streamed(_, schedule, _) => schedule.resume(state),
        }
    }

    /// The shard that a row's sample is in.
    pub fn shard_of(&self, row: Row) -> String {
        match self {
            Self::Indexed(dataset, _) => dataset.locate(row.epoch, row.sample).shard.location().to_string(),
            Self::Streamed(stream, ..) => stream.origin_of(row.sample).to_string(),
        }
    }

    /// The samples to try in place of a bad one. A stream has none to reach for.
    pub(super) fn substitutes(&self, at: Cursor, row: Row) -> Option<impl Iterator<Item = u64> + use<>> {
        let Self::Indexed(_, schedule) = self else { return None };
        Some(schedule.shape(at, row.epoch).substitutes(row.sample).take(MOST_SUBSTITUTES))
    }

    pub(super) fn feeder(&self, at: Cursor, budget: u64, meter: Arc<Meter>) -> Box<dyn Feeder> {
        match self {
            Self::Indexed(dataset, schedule) => {
                Box::new(Planner::new(dataset.clone(), *schedule, at, budget, meter))
            }
            Self::Streamed(stream, schedule, _) => {
                Box::new(StreamFeeder::new(stream.clone(), *schedule, at, budget, meter))
            }
        }
    }
}
