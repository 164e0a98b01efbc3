//! Reads whole shards in sequence, as streamed datasets and the tools do.

use std::io::{BufRead, Read};
use std::sync::Arc;

use loader_base::pool::{Buffer, Pool};
use loader_base::stats::Meter;
use loader_base::{Error, Result, ensure, ring};
use loader_format::scan::{Keep, Scanned, Scanner};
use loader_format::{compression, crc32c};
use loader_store::{Object, Reader};

use crate::dataset::stream::{Origin, StreamedShard};

/// The largest sample that is held in memory.
const MAX_SAMPLE: u64 = 4 << 30;

/// Returns a tar's bytes, decompressed. About `ahead` of them are fetched before they are needed.
fn open(shard: &StreamedShard, ahead: u64, meter: &Arc<Meter>) -> Result<Box<dyn BufRead + Send>> {
    let StreamedShard { origin, form, .. } = shard;
    let plain = match origin {
        Origin::File(location) => {
            compression::plain(Reader::of_tar_with(location, form.in_place(), ahead, meter)?)
        }
        Origin::Command(command) => compression::plain(super::pipe::run(command)?),
    };
    plain.map_err(|error| error.at(origin))
}

/// Hands `take` each sample, checked against the index if there is one.
pub fn scan(
    shard: &StreamedShard,
    ahead: u64,
    pool: &Pool,
    meter: &Arc<Meter>,
    mut take: impl FnMut(Scanned) -> Result<()>,
) -> Result<()> {
    let mut listed = shard.entries()?.map(Vec::into_iter);
    let keep = Keep { pool: pool.clone(), largest: MAX_SAMPLE, checksums: listed.is_some() };
    let mut scanner = Scanner::new(open(shard, ahead, meter)?, Some(keep));
    loop {
        let (start, sample) = (scanner.offset(), scanner.sample().map_err(|error| error.at(&shard.origin))?);
        ensure!(
            listed.as_mut().is_none_or(|listed| listed.next() == sample.as_ref().map(|sample| sample.entry)),
            Data,
            "{} differs from its index near byte {start}, so it was damaged or altered; restore it, or run \
                 `shardtool index --overwrite` if the change was meant",
            shard.origin
        );
        let Some(sample) = sample else { return Ok(()) };
        take(sample)?;
    }
}

/// Hands `take` the bytes of each sample. They are a part of a tar, or an encoded row if the shard has another format.
pub(super) fn samples(
    shard: &StreamedShard,
    ahead: u64,
    pool: &Pool,
    meter: &Arc<Meter>,
    mut take: impl FnMut(Buffer) -> Result<()>,
) -> Result<()> {
    match (&shard.origin, shard.form.reader()) {
        (Origin::File(file), Some(reader)) => reader.read(file, ahead, meter, &mut |key, members| {
            take(super::view::encode_sample(key, members).into())
        }),
        _ => scan(shard, ahead, pool, meter, |sample| take(sample.bytes)),
    }
}

/// Hands `take` each sample of a shard in order, or what is wrong with it. With an index, one bad
/// sample does not hide the others.
pub fn walk(shard: &StreamedShard, mut take: impl FnMut(Result<&[u8]>) -> Result<()>) -> Result<()> {
    let (Origin::File(tar), Some((summary, _)), Some(entries)) =
        (&shard.origin, &shard.listed, shard.entries()?)
    else {
        return scan(shard, 32 << 20, &Default::default(), &Arc::default(), |sample| take(Ok(&sample.bytes)));
    };
    let in_place = shard.form.in_place();
    let object = Object::new(tar.clone(), None).standing_for(in_place.cloned());
    let (mut reader, mut at, mut buffer) = (Reader::of_tar(tar, in_place)?, 0, Vec::new());
    let size = tar.size()?.filter(|&size| size != u64::MAX && in_place.is_none()).unwrap_or(summary.size);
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
            Err(super::direct::damaged(&object, entry, sample))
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
