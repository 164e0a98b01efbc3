//! What all crates of Shardline use: errors, threads, buffers and counters. It knows nothing of datasets.

pub mod cpu;
pub mod error;
pub mod interrupt;
pub mod memory;
pub mod parallel;
pub mod pool;
pub mod process;
pub mod progress;
pub mod random;
pub mod ring;
pub mod stats;
pub mod sync;
pub mod text;
pub mod trace;
pub mod type_map;

// The tests of interleavings replace these locks with shuttle's.
use std::sync as locks;

pub use error::{Error, Kind, Result};
