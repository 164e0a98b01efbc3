//! Reads that are made at once and waited for, outside any plan. They are checked like all others.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use loader_base::stats::Meter;
use loader_base::{Error, Result, error, text};
use loader_format::crc32c;
use loader_format::index::Entry;
use loader_format::sample::{Layout, Sample};
use loader_store::{Object, net, replaced};
use tokio::sync::Semaphore;

use crate::dataset::{Blob, Dataset, Shard};

/// The most small requests that all threads together have in flight.
const MAX_REQUESTS: usize = 256;
/// Ranges that follow each other with at most so many bytes between them, as lines do, come in one request.
const MAX_GAP: u64 = 16;
/// The requests take at most this share of the process's file descriptors.
const DESCRIPTOR_FRACTION: f64 = 0.25;

/// A member, and the key of its sample.
pub struct StoredMember<'a> {
    pub shard: &'a Shard,
    pub entry: Entry,
    pub key: Box<[u8]>,
}

struct Requests(Semaphore);

impl Default for Requests {
    fn default() -> Self {
        Self(Semaphore::new(super::files::descriptors(DESCRIPTOR_FRACTION).clamp(1, MAX_REQUESTS)))
    }
}

/// Reads many small ranges, with their requests side by side. The bytes are not checked.
pub(super) fn read_ranges(
    ranges: &[(&Blob, Range<u64>)],
    meter: &Arc<Meter>,
) -> Result<Vec<Result<Vec<u8>>>> {
    let follows = |(blob, one): &(&Blob, Range<u64>), (other, next): &(&Blob, Range<u64>)| {
        std::ptr::eq(*blob, *other) && next.start.checked_sub(one.end).is_some_and(|gap| gap <= MAX_GAP)
    };
    let runs: Vec<_> = ranges.chunk_by(follows).collect();
    let joined: Vec<_> =
        runs.iter().map(|run| (run[0].0, run[0].1.start..run[run.len() - 1].1.end)).collect();
    let mut each = Vec::with_capacity(ranges.len());
    for (run, bytes) in runs.into_iter().zip(read_each(&joined, meter)?) {
        let at = |offset: u64| (offset - run[0].1.start) as usize;
        let part =
            |range: &Range<u64>| bytes.as_ref().map(|all| all[at(range.start)..at(range.end)].to_vec());
        each.extend(run.iter().map(|(_, range)| part(range).map_err(Error::clone)));
    }
    Ok(each)
}

fn read_each(ranges: &[(&Blob, Range<u64>)], meter: &Arc<Meter>) -> Result<Vec<Result<Vec<u8>>>> {
    static REQUESTS: std::sync::LazyLock<loader_base::process::PerProcess<Requests>> =
        std::sync::LazyLock::new(Default::default);
    if ranges.iter().all(|(blob, _)| blob.is_plain_file()) {
        return Ok(ranges.iter().map(|(blob, range)| blob.read_blocking(range.clone(), meter)).collect());
    }
    let requests = REQUESTS.get();
    let read = async |(blob, range): &(&Blob, Range<u64>)| {
        let _permit = requests.0.acquire().await;
        blob.read_range(range.clone(), meter).await
    };
    net::block_on(async { Ok(stream::iter(ranges).map(read).buffered(MAX_REQUESTS).collect().await) })
}

/// Reads many small members, with their requests side by side.
pub fn read_members(members: &[&StoredMember<'_>], meter: &Arc<Meter>) -> Result<Vec<Result<Vec<u8>>>> {
    let ranges: Vec<_> = members.iter().map(|member| (&member.shard.data, member.entry.range())).collect();
    let check = |(member, bytes): (&&StoredMember<'_>, Result<Vec<u8>>)| {
        checked(member.shard, &member.entry, Some(&member.key), bytes?, meter)
    };
    Ok(members.iter().zip(read_ranges(&ranges, meter)?).map(check).collect())
}

/// Reads a whole sample as it is stored: its bytes in its own shard, and then those in each layer.
pub fn read_sample(dataset: &Dataset, number: u64, meter: &Arc<Meter>) -> Result<Vec<Vec<u8>>> {
    let read_part =
        |(shard, row): (&Arc<Shard>, u64)| read(shard, &dataset.entry(shard, row, meter)?, None, meter);
    dataset.visit(number)?.parts().map(read_part).collect()
}

/// Reads a sample or, if the key of its sample is given, a member.
pub(super) fn read(shard: &Shard, entry: &Entry, key: Option<&[u8]>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
    checked(shard, entry, key, shard.data.read_blocking(entry.range(), meter)?, meter)
}

fn checked(
    shard: &Shard,
    entry: &Entry,
    key: Option<&[u8]>,
    bytes: Vec<u8>,
    meter: &Arc<Meter>,
) -> Result<Vec<u8>> {
    if crc32c(&bytes) == entry.crc { Ok(bytes) } else { read_again(shard, entry, key, meter) }
}

/// Reads what has failed its checksum once more, from the source itself.
///
/// The network or the cache may have changed the bytes, or the shard may have been restored since.
pub(super) fn read_again(
    shard: &Shard,
    entry: &Entry,
    key: Option<&[u8]>,
    meter: &Arc<Meter>,
) -> Result<Vec<u8>> {
    let mut bytes = shard.data.read_from_source(entry.range(), meter)?;
    if crc32c(&bytes) != entry.crc && shard.data.object.relocate_blocking()? {
        bytes = shard.data.read_from_source(entry.range(), meter)?;
    }
    match key {
        _ if crc32c(&bytes) == entry.crc => Ok(bytes),
        _ if shard.data.object.has_other_version() => Err(replaced().at(shard.location())),
        Some(_) => Err(wrong_checksum(&shard.data.object, entry, key)),
        None => Err(damaged(&shard.data.object, entry, &bytes)),
    }
}

/// Reads consecutive samples of a shard into its cache and checks them. Returns the bytes that the cache had no room for.
pub fn fill_cache(shard: &Shard, samples: &[Entry], meter: &Arc<Meter>) -> Result<u64> {
    let range = samples[0].offset..samples[samples.len() - 1].range().end;
    let bytes = shard.data.read_blocking(range.clone(), meter)?;
    // A loader's writes are dropped if they come faster than room is made for them. These are tried once more.
    let is_lacking = || shard.data.uncached(&range) > 0;
    if let Some(cache) = shard.data.cache().filter(|_| is_lacking())
        && cache.settle(range.end - range.start)?
        && is_lacking()
    {
        shard.data.read_blocking(range.clone(), meter)?;
        cache.settle(0)?;
    }
    for entry in samples {
        if crc32c(&bytes[(entry.offset - range.start) as usize..][..entry.length as usize]) != entry.crc {
            read_again(shard, entry, None, meter)?;
        }
    }
    Ok(shard.data.uncached(&range))
}

/// Returns the error for a sample whose bytes do not have its checksum.
pub(super) fn damaged(shard: &Object, entry: &Entry, bytes: &[u8]) -> Error {
    wrong_checksum(shard, entry, Layout::default().parse(bytes).ok().map(Sample::key))
}

fn wrong_checksum(shard: &Object, entry: &Entry, key: Option<&[u8]>) -> Error {
    let key = key.map(|key| format!(" {:?}", text::name(key)));
    error!(
        Sample,
        "{}, sample{} at byte {}: its checksum is wrong, so {}",
        shard.location,
        key.unwrap_or_default(),
        entry.offset,
        shard.explain_wrong_checksum(&entry.range())
    )
}
