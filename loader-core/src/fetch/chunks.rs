//! Reads a large member from a disk in chunks, which are copied to their place as they arrive.
//!
//! The disk cannot write to the slot itself, because a direct read needs aligned memory and rows lie end to end. A few
//! reused buffers cost one copy, which the checksum hides. Holding the whole member would cost fresh pages too.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use loader_base::Result;
use loader_format::checksum::{Reuse, copy_and_sum};
use loader_store::cache::Wanted;
use loader_store::net;

use super::config::CONFIG;
use super::page_cache::DiskPolicy;
use crate::dataset::Shard;

/// Fills `out` with this range of the shard, and returns its checksum.
pub fn read(shard: &Arc<Shard>, range: Range<u64>, disk: &DiskPolicy, out: &mut [u8]) -> Result<u32> {
    let (net, size) = (net::lease(), CONFIG.chunk_bytes.get());
    let mut requests = range.clone().step_by(size as usize).map(|start| {
        let wanted = Wanted { share: disk.share, ..Wanted::range(start..range.end.min(start + size)) };
        let (shard, options) = (shard.clone(), disk.options_for(shard, size));
        net.spawn(async move { shard.data.read_one(wanted, &options).await })
    });
    let (mut in_flight, mut crc) = (VecDeque::new(), 0);
    for place in out.chunks_mut(size as usize) {
        in_flight.extend(requests.by_ref().take(CONFIG.chunks_ahead.get() as usize - in_flight.len()));
        let bytes = in_flight.pop_front().expect("each chunk was requested")?.wait()?;
        crc = copy_and_sum(crc, &bytes, place, Reuse::Later);
    }
    Ok(crc)
}
