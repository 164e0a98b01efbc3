//! Rows that are each a part of one sample: a stretch of its recordings, or a step of its episode.

mod clips;
mod timesteps;

use loader_base::{Result, ensure};
use loader_format::values::{Value, Values};

pub use self::clips::{ClipOptions, Clips};
pub use self::timesteps::Timesteps;
use crate::dataset::{Dataset, part_of, shard_columns, starts_of};

/// The columns that give each row's sample, and its time or its step there.
pub const SAMPLE: &str = "__sample__";
pub const START: &str = "__start__";
const MAX_ROWS: u64 = 1 << 48;
/// A column reads the members of this many samples at a time.
const SAMPLES_AT_ONCE: usize = 1024;

/// Numbers the parts of all samples, one sample after another.
struct Numbering {
    /// The number of each sample's first row.
    firsts: Vec<u64>,
    count: u64,
}

impl Numbering {
    /// `what` names the parts in a message.
    fn new(parts_of_each: Vec<u64>, what: &str) -> Result<Self> {
        let count = parts_of_each.iter().copied().fold(0, u64::saturating_add);
        ensure!(count > 0, Usage, "the samples have no {what}");
        ensure!(count < MAX_ROWS, Usage, "the samples have over 2**48 {what}");
        Ok(Self { firsts: starts_of(parts_of_each.into_iter()), count })
    }

    /// Returns a row's sample, and the row's number among the parts of that sample.
    fn locate(&self, row: u64) -> (u64, u64) {
        let (sample, part) = part_of(&self.firsts, row);
        (sample as u64, part)
    }

    /// Returns the number of parts in so many samples from the first on.
    fn parts_before(&self, samples: u64) -> u64 {
        *self.firsts.get(samples as usize).unwrap_or(&self.count)
    }

    fn parts_of(&self, sample: u64) -> u64 {
        self.parts_before(sample + 1) - self.parts_before(sample)
    }
}

/// Refuses a dataset with an index of version 1, which does not say where members are.
fn check_index_version(dataset: &Dataset) -> Result<()> {
    dataset.shard_without_columns().map_or(Ok(()), |shard| Err(shard_columns::old_index(shard)))
}

fn column_of(values: impl IntoIterator<Item = Value<'static>>) -> Result<Values> {
    let mut column = Values::default();
    values.into_iter().try_for_each(|value| column.push(&value)).map(|()| column)
}
