//! The figures that shape requests and divide the memory for reading. None of them changes the order of the rows.

use std::num::NonZeroU64;
use std::sync::LazyLock;

use loader_base::process::env_var;
use serde::Deserialize;

/// A benchmark can change any field by setting this variable to JSON, such as `{"max_gap_bytes": 0}`.
const VARIABLE: &str = "SHARDLINE_FETCH_CONFIG";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FetchConfig {
    /// The part of the spans' memory that one step may need. The rest holds spans that come before they are needed.
    pub span_fraction: f64,
    /// Replaces `span_fraction` where rows are parts of blocks, in order to leave room for kept blocks.
    pub block_span_fraction: f64,
    /// The part of the spans' memory for blocks that are kept for the rows of later windows.
    pub kept_blocks_fraction: f64,
    /// The end of a window cuts every span, so a window reads this many budgets if there is room to plan that.
    pub budgets_per_window: NonZeroU64,
    /// A window of warm reads has this many rows, which is enough to spread the cost of planning it.
    pub warm_window_rows: NonZeroU64,
    /// A span reads through a gap of up to this size, because that costs less than another request.
    pub max_gap_bytes: u64,
    /// A span is freed in pieces of at least this size. Smaller pieces free memory sooner, and cost more to track.
    pub piece_bytes: u64,
    /// A large member on this machine is read in requests of this size, which any disk serves at full speed.
    pub chunk_bytes: NonZeroU64,
    /// The number of such requests that each decoding thread keeps in flight.
    pub chunks_ahead: NonZeroU64,
    /// Below this speed, filling the page cache takes too little CPU time to slow the reading down.
    pub max_caching_bytes_per_s: f64,
}

impl Default for FetchConfig {
    fn default() -> Self {
        let positive = |number| NonZeroU64::new(number).expect("it is not 0");
        Self {
            span_fraction: 0.85,
            block_span_fraction: 0.52,
            kept_blocks_fraction: 0.46,
            budgets_per_window: positive(8),
            warm_window_rows: positive(2048),
            max_gap_bytes: 256 << 10,
            piece_bytes: 64 << 10,
            chunk_bytes: positive(8 << 20),
            chunks_ahead: positive(4),
            max_caching_bytes_per_s: 300e6,
        }
    }
}

pub static CONFIG: LazyLock<FetchConfig> = LazyLock::new(|| {
    let given = serde_json::from_str(&env_var(VARIABLE).unwrap_or("{}".into()));
    given.inspect_err(|cause| log::warn!("{VARIABLE} is ignored ({cause})")).unwrap_or_default()
});

impl FetchConfig {
    /// Returns the memory that reading in chunks takes. A member of at least this size is read that way.
    pub fn chunked_bytes(&self) -> u64 {
        self.chunk_bytes.get().saturating_mul(self.chunks_ahead.get())
    }
}
