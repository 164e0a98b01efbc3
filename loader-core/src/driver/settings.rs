//! The caller's choices.

use crate::codec::Stacking;
use crate::order::Batching;

#[derive(Clone, Copy)]
pub struct Settings {
    pub batching: Batching,
    /// This and the next never change the order of an indexed dataset.
    pub threads: Option<usize>,
    pub memory: Option<u64>,
    pub on_error: OnError,
    /// The share of an epoch's samples that may be bad or skipped.
    pub max_skipped: f64,
    pub stacking: Stacking,
    /// Whether prefetchers give whole samples, which other processes then [decode](super::Pipeline::decode).
    pub decodes_elsewhere: bool,
}

/// What a bad sample leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnError {
    Raise,
    Substitute,
}

impl Settings {
    /// Whole batches, in which no sample may be bad.
    pub fn new(batching: Batching) -> Self {
        Self {
            batching,
            threads: None,
            memory: None,
            on_error: OnError::Raise,
            max_skipped: 0.0,
            stacking: Stacking::All,
            decodes_elsewhere: false,
        }
    }
}
