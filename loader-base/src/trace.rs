//! Marks intervals for a trace. `telemetry` switches them on, and writes them out.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[doc(hidden)]
pub use tracing::info_span;

static IS_ON: AtomicBool = AtomicBool::new(false);

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub fn switch(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
}

/// An interval that lasts until it is dropped. With no trace on, it costs one load.
#[macro_export]
macro_rules! span {
    ($($name_and_fields:tt)+) => {
        $crate::trace::is_on().then(|| $crate::trace::info_span!(target: "shardline", parent: None, $($name_and_fields)+))
    };
}
