//! The options that the caller gives a loader.

use std::sync::Arc;

use loader_base::{Error, Kind};

use crate::codec::Stacking;
use crate::order::{Batching, Buckets, EpochList, Ordering};
use crate::rows::growth::History;

#[derive(Clone)]
pub struct Settings {
    pub batching: Batching,
    pub buckets: Option<Arc<Buckets>>,
    /// If the caller lists the rows, this is the list of one epoch. The driver sets it.
    pub list: Option<Arc<EpochList>>,
    /// How the data has changed during the run. The driver takes it from a state.
    pub history: History,
    /// The number of decoding threads. It does not affect the order of the rows.
    pub threads: Option<usize>,
    pub memory: Option<u64>,
    pub on_error: OnError,
    /// The share of an epoch's samples that may be bad or skipped.
    pub max_skipped: f64,
    pub stacking: Stacking,
    /// Whether prefetchers give encoded rows, which other processes then [decode](super::Pipeline::decode).
    pub decodes_elsewhere: bool,
    /// Whether the data is treated as too large for memory, as a benchmark of a cold disk needs.
    pub stays_cold: bool,
}

/// What to do about a bad sample.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnError {
    Raise,
    Substitute,
}

impl OnError {
    /// Returns whether a row that has failed with this error is replaced by another.
    pub(super) fn replaces(self, error: &Error) -> bool {
        error.kind() == Kind::Rejected || (error.kind() == Kind::Sample && self == Self::Substitute)
    }
}

impl Settings {
    pub(super) fn ordering(&self) -> Ordering<'_> {
        let Self { batching, buckets, list, history, .. } = self;
        Ordering { batching: *batching, buckets: buckets.as_ref(), list: list.as_ref(), history }
    }

    /// Returns the settings for whole batches, in which no sample may be bad.
    pub fn new(batching: Batching) -> Self {
        Self {
            batching,
            buckets: None,
            list: None,
            history: History::new(),
            threads: None,
            memory: None,
            on_error: OnError::Raise,
            max_skipped: 0.0,
            stacking: Stacking::All,
            decodes_elsewhere: false,
            stays_cold: false,
        }
    }
}
