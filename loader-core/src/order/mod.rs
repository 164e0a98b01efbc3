//! The order of an epoch: pure arithmetic on a few numbers, whose cost does not grow with the
//! dataset. `docs/guarantees.md` describes it, and golden tests pin it.

mod epoch;
pub mod random;
mod schedule;
mod state;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use epoch::{EpochOrder, Shape, run_length};
pub use schedule::{Batching, Cursor, MAX_COUNT, Row, Schedule, Steps};
pub use state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shuffle {
    /// Each rank reads one contiguous share in storage order.
    Off,
    /// About a thousand strands are read at once, a run at a time.
    Strands,
    /// A permutation of all samples.
    Full,
}

/// As a Python caller writes it.
impl fmt::Display for Shuffle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Off => "False",
            Self::Strands => "True",
            Self::Full => "\"full\"",
        })
    }
}
