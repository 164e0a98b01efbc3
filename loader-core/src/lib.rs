//! The core of Shardline. It knows nothing of Python or terminals.
//!
//! A sample moves one way, and a module uses only those that the sample has passed:
//!
//! | Module | Job |
//! | --- | --- |
//! | [`format`](mod@format), [`store`], [`cache`] | bytes, and where they lie |
//! | [`dataset`] | what exists: a sample's number gives its shard |
//! | [`order`] | which samples come at which step |
//! | [`plan`] | a step's rows, their reads, and what they will cost |
//! | [`fetch`] | those reads' bytes, checked |
//! | [`codec`] | bytes into the columns of a batch, in slots of the [`ring`] |
//! | [`driver`] | threads that run the stages, and the position |
//!
//! [`checkpoint`], [`review`], [`write`](mod@write) and [`telemetry`] are tools that stand on all of those. The other
//! modules are small utilities. `tests/layers.rs` holds the imports to this.

pub mod cache;
pub mod checkpoint;
pub mod codec;
mod cpu;
pub mod dataset;
pub mod driver;
pub mod error;
pub mod fetch;
pub mod format;
pub mod interrupt;
pub mod order;
pub mod parallel;
pub mod plan;
pub mod pool;
pub mod process;
pub mod progress;
pub mod random;
pub mod review;
pub mod ring;
pub mod stats;
pub mod store;
pub mod sync;
pub mod telemetry;
pub mod text;
mod trace;
pub mod write;

// The tests of interleavings put other locks here.
use std::sync as locks;

pub use error::{Error, Kind, Result};
