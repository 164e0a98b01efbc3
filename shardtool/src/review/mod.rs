//! Looks through a dataset outside of training: to describe it, check it, stage it, or take it apart.

pub mod distribution;
pub mod inspect;
pub mod probe;
pub mod sheet;
pub mod stage;
pub mod unpack;
pub mod verify;

use std::io::Read;
use std::sync::Arc;

use loader_base::{Error, Result, ensure, ring};
use loader_core::dataset::stream::{Origin, StreamedShard};
use loader_format::crc32c;
use loader_store::Reader;

/// Hands `take` each sample of a shard in order, or what is wrong with it. With an index, one bad
/// sample does not hide the others.
fn walk(shard: &StreamedShard, mut take: impl FnMut(Result<&[u8]>) -> Result<()>) -> Result<()> {
    let (Origin::File(tar), Some((summary, _)), Some(entries)) =
        (&shard.origin, &shard.listed, shard.entries()?)
    else {
        return shard.scan(32 << 20, &Default::default(), &Arc::default(), |sample| take(Ok(&sample.bytes)));
    };
    let (mut reader, mut at, mut buffer) = (Reader::open(tar)?, 0, Vec::new());
    let size = tar.size()?.filter(|&size| size != u64::MAX).unwrap_or(summary.size);
    for entry in entries.iter().filter(|entry| entry.range().end <= size) {
        let failed = |cause| Error::io("read", tar, cause);
        std::io::copy(&mut reader.by_ref().take(entry.offset.saturating_sub(at)), &mut std::io::sink())
            .map_err(failed)?;
        let sample = ring::scratch(&mut buffer, entry.length as usize)?;
        reader.read_exact(sample).map_err(failed)?;
        at = entry.range().end;
        take(if crc32c(sample) == entry.crc {
            Ok(sample)
        } else {
            Err(loader_core::dataset::damaged(tar, entry, sample))
        })?;
    }
    ensure!(
        size == summary.size,
        Data,
        "{tar} has {size} bytes and should have {}, so it was cut, added to or replaced; restore it",
        summary.size
    );
    Ok(())
}
