//! The core of Shardline. It knows nothing of Python or terminals.
//!
//! A sample moves one way: [`dataset`] says what exists, [`order`] which sample comes when, `fetch`
//! reads it from a [`store`] or the [`cache`], [`decode`] writes it into a slot of the [`ring`], and
//! [`pipeline`] runs those stages on threads. [`write`](mod@write) makes datasets.

pub mod cache;
pub mod dataset;
pub mod decode;
pub mod error;
mod fetch;
pub mod format;
pub mod interrupt;
pub mod order;
pub mod parallel;
pub mod pipeline;
pub mod pool;
pub mod process;
pub mod progress;
pub mod review;
pub mod ring;
pub mod stats;
pub mod store;
pub mod stream;
pub mod sync;
pub mod telemetry;
pub mod text;
pub mod write;

// The tests of interleavings put other locks here.
use std::sync as locks;

pub use error::{Error, Kind, Result};
