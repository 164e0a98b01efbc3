//! Runs libFuzzer on the target that `FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

use shardline_fuzz::{Target, target};

static TARGET: LazyLock<Target> =
    LazyLock::new(|| target(&std::env::var("FUZZ_TARGET").expect("set FUZZ_TARGET")));

/// libfuzzer-sys aborts at any panic, but we catch those of other crates' decoders on purpose.
fn abort_only_at_our_panics() {
    let report_and_abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // Only the workspace's files have relative paths.
        if panic.location().is_some_and(|place| !place.file().starts_with('/')) {
            report_and_abort(panic);
        }
    }));
}

libfuzzer_sys::fuzz_target!(init: abort_only_at_our_panics(), |input: &[u8]| TARGET(input));
