//! Ways to watch a loader from outside. Both are off unless the caller starts them.

mod metrics;
mod trace;

pub use metrics::MetricsServer;
pub use trace::Trace;
