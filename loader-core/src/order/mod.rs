//! The order of an epoch: pure arithmetic on a few numbers, whose cost does not grow with the
//! dataset. `docs/guarantees.md` describes it, and golden tests pin it.

mod blend;
mod buckets;
mod epoch;
mod listed;
mod mix_state;
pub(crate) mod resumption;
mod rotation;
mod schedule;
mod sequence;
mod state;
mod streamed;
mod substitutes;

use std::fmt;

pub(crate) use blend::BlendOrder;
pub use buckets::Buckets;
pub use epoch::{EpochOrder, EpochShape};
pub use listed::EpochList;
use listed::ListPlace;
use loader_base::Result;
pub(crate) use schedule::MAX_COUNT;
use schedule::own_portion;
pub use schedule::{Batching, Cursor, Row, RowId, Schedule, Steps};
pub(crate) use sequence::StepRows;
pub use sequence::{Ordering, Sequence};
use serde::{Deserialize, Serialize};
pub(crate) use state::ANY_BLEND;
pub use state::State;
pub(crate) use streamed::StreamSchedule;

/// Moves a cursor through the steps. The driver knows an order only by this trait.
pub trait Order {
    fn batching(&self) -> &Batching;

    /// Returns the number of steps in a whole iteration, if it is known without reading anything.
    fn steps(&self) -> Option<u64>;

    /// Returns the number of steps in the iteration that a cursor is in, if it can be known. It may read a whole column.
    fn count_steps(&self, _from: Cursor) -> Result<Option<u64>> {
        Ok(self.steps())
    }

    /// Returns about how many rows this rank has in an iteration, if that is known.
    fn iteration_rows(&self) -> Option<u64> {
        self.steps().map(|steps| steps.saturating_mul(self.batching().batch_size))
    }

    /// Returns the first step of an iteration, in a run that began with this order.
    fn start(&self, iteration: u64) -> Cursor;

    /// Returns the first step of an iteration, in the run that `from` belongs to. Under `steps` that run may have had other
    /// batch sizes, so later iterations count on from `from`.
    fn seek_iteration(&self, from: Cursor, iteration: u64) -> Cursor;

    /// Returns another step of the iteration that `from` is in.
    fn seek_step(&self, from: Cursor, step: u64) -> Cursor;

    /// Completes a cursor after a seek, so that it equals the one that taking batches would have left. It may read a
    /// column.
    fn settle(&self, at: Cursor) -> Result<Cursor> {
        Ok(at)
    }

    /// Returns whether no step is left of the iteration, as when a larger batch resumes near its end.
    fn is_spent(&self, at: Cursor) -> bool;

    /// Returns the number of samples before this place, in all epochs and on all ranks, if that is known.
    fn samples_before(&self, at: Cursor) -> Option<u128>;

    /// Returns the world size that a saved state is tied to, or 0 if it resumes on any.
    fn tied_world_size(&self) -> u64;

    /// Returns what a saved state must record about buckets.
    fn saved_buckets(&self, _at: Cursor) -> Option<String> {
        None
    }

    /// Returns the sum of the buckets' column over this rank's batch, and the sum that it would have if every row were as
    /// long as the longest.
    fn used_and_room(&self, _at: Cursor) -> Result<(f64, f64)> {
        Ok((0.0, 0.0))
    }

    /// Returns the place that a [checked](State::check) state stands for.
    fn resume(&self, state: &State) -> Result<Cursor>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shuffle {
    /// Each rank reads one contiguous share in storage order.
    Off,
    /// About a thousand strands are read at once, a run at a time.
    Strands,
    /// A permutation of all samples.
    Full,
    /// The caller lists the rows of each epoch.
    Listed,
}

/// These methods match on every variant, so the compiler lists what must be decided for a new shuffle.
impl Shuffle {
    pub(crate) fn is_random(self) -> bool {
        match self {
            Self::Off => false,
            Self::Strands | Self::Full | Self::Listed => true,
        }
    }

    /// Returns whether a lane stays within its own strands, so that neighbours are read at about the same time. A stream
    /// can only be read in that way.
    pub(crate) fn keeps_lanes(self) -> bool {
        match self {
            Self::Off | Self::Strands => true,
            Self::Full | Self::Listed => false,
        }
    }

    /// Returns whether lanes take turns at their strands, which leaves the rows of a batch in an order of their own.
    pub(crate) fn draws_in_rounds(self) -> bool {
        match self {
            Self::Strands => true,
            Self::Off | Self::Full | Self::Listed => false,
        }
    }
}

/// Shows the shuffle as a Python caller writes it.
impl fmt::Display for Shuffle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Off => "shuffle=False",
            Self::Strands => "shuffle=True",
            Self::Full => "shuffle=\"full\"",
            Self::Listed => "order=",
        })
    }
}
