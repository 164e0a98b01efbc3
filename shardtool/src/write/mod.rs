//! Makes datasets: shards, then their indexes, and last the manifest that publishes them.

mod addition;
mod columns;
mod coverage;
mod destination;
mod folder;
pub mod index;
pub(crate) mod layer;
pub mod pack;
pub(crate) mod repoint;
mod shard;
mod stragglers;
pub mod tokenizer;
mod writer;

pub use addition::{Existing, WriterPart, finish_parts};
pub use coverage::LayerOptions;
use loader_base::text;
pub use writer::{Writer, WriterOptions};

pub(crate) const DEFAULT_SHARD_SIZE: u64 = 256_000_000;

fn warn_of_shard_size(size: u64) {
    if !(100_000_000..=1 << 30).contains(&size) {
        log::warn!(
            "a shard size of {} is outside 100 MB to 1 GB: smaller shards cost more requests, and larger \
             ones are slow to copy and to write again",
            text::size(size)
        );
    }
}
