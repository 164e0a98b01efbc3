//! Reads and writes the parts of one span in a local file, either through the page cache or directly on the disk.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use loader_base::memory::page_size;
use loader_base::pool::{ALIGNMENT, Buffer, Pool};
use loader_base::{Error, Result};

use super::{ReadOptions, local};

/// The most buffers that one system call takes.
const MAX_VECTORS: usize = 1024;
/// A shorter write is left to the page cache, which can merge it with its neighbours.
const MIN_DIRECT_WRITE: u64 = 128 << 10;
/// A part under this size is copied out of its blocks, which would take several times its memory.
const MIN_KEPT_IN_PLACE: u64 = 8 * ALIGNMENT;

/// Reads parts of a file. `file` must be the caller's own, since it may be left in direct mode. `failed` describes an
/// error.
pub fn read(
    file: &File,
    parts: &[Range<u64>],
    options: &ReadOptions,
    failed: impl Fn(io::Error) -> Error,
) -> Result<Vec<Bytes>> {
    if options.is_direct && local::is_on_a_disk(file) && set_direct(file, true) {
        let mut blocks =
            parts.iter().map(|part| Blocks::new(part, &options.pool)).collect::<Result<Vec<_>>>()?;
        match blocks.chunk_by_mut(Blocks::touches).try_for_each(|run| read_run(file, run)) {
            Ok(()) => return Ok(blocks.into_iter().map(Blocks::into_part).collect()),
            // The file system accepts the flag but refuses the read, as it does if its blocks are larger than ours.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidInput && set_direct(file, false) => {}
            Err(cause) => return Err(failed(cause)),
        }
    }

    request_ahead(file, parts[0].start..parts[parts.len() - 1].end);
    let read = |part: &Range<u64>| {
        let mut buffer = options.pool.take(part.end - part.start)?;
        file.read_exact_at(&mut buffer, part.start).map_err(&failed)?;
        Ok(buffer.into())
    };
    parts.iter().map(read).collect()
}

/// Writes these parts one after another from `offset` on. `file` must be the caller's own, as for [`read`].
///
/// With `is_direct`, the whole pages among them go past the page cache, unless the disk refuses their alignment. Whole
/// blocks would not do where pages are larger: a neighbour's write through the cache could bring a stale copy of the same
/// page into memory meanwhile.
pub fn write(file: &File, offset: u64, parts: Vec<Bytes>, is_direct: bool) -> io::Result<()> {
    let end = offset + parts.iter().map(|part| part.len() as u64).sum::<u64>();
    let write_range = |range: Range<u64>| {
        let mut start = offset;
        let inside = parts.iter().map(|part| {
            let place = |at: u64| (at.saturating_sub(start) as usize).min(part.len());
            let bytes = &part[place(range.start)..place(range.end)];
            start += part.len() as u64;
            IoSlice::new(bytes)
        });
        write_vectored(file, &mut inside.filter(|bytes| !bytes.is_empty()).collect::<Vec<_>>(), range.start)
    };
    let page = page_size() as u64;
    let blocks = offset.next_multiple_of(page)..end / page * page;
    if is_direct
        && blocks.start + MIN_DIRECT_WRITE <= blocks.end
        && local::is_on_a_disk(file)
        && set_direct(file, true)
    {
        let written = write_range(blocks.clone());
        set_direct(file, false);
        if written.is_ok() {
            return write_range(offset..blocks.start).and_then(|()| write_range(blocks.end..end));
        }
    }
    write_range(offset..end)
}

fn write_vectored(file: &File, mut vectors: &mut [IoSlice<'_>], mut at: u64) -> io::Result<()> {
    while !vectors.is_empty() {
        let count = rustix::io::retry_on_intr(|| {
            rustix::io::pwritev(file, &vectors[..vectors.len().min(MAX_VECTORS)], at)
        })?;
        if count == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        at += count as u64;
        IoSlice::advance_slices(&mut vectors, count);
    }
    Ok(())
}

/// Asks the kernel for the whole span in one request to the disk, and turns off its read-ahead, which would stray into
/// other ranks' shares.
fn request_ahead(file: &File, span: Range<u64>) {
    local::read_no_further(file);
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(
        file,
        span.start,
        (span.end - span.start).try_into().ok(),
        rustix::fs::Advice::WillNeed,
    );
}

/// Turns direct mode on or off, and returns whether the file system agreed.
#[cfg(target_os = "linux")]
fn set_direct(file: &File, is_direct: bool) -> bool {
    use rustix::fs::{OFlags, fcntl_setfl};
    fcntl_setfl(file, if is_direct { OFlags::DIRECT } else { OFlags::empty() }).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn set_direct(_: &File, _: bool) -> bool {
    false
}

/// Aligned memory for the whole blocks under a part.
struct Blocks {
    part: Range<u64>,
    range: Range<u64>,
    buffer: Buffer,
    /// Where the first block is in the buffer.
    start: usize,
}

impl Blocks {
    fn new(part: &Range<u64>, pool: &Pool) -> Result<Self> {
        let range = part.start / ALIGNMENT * ALIGNMENT..part.end.next_multiple_of(ALIGNMENT);
        let (buffer, start) = pool.aligned(range.end - range.start)?;
        Ok(Self { part: part.clone(), range, buffer, start })
    }

    fn touches(&self, next: &Self) -> bool {
        next.range.start <= self.range.end
    }

    /// Returns where these bytes of the file are in the buffer.
    fn place(&self, bytes: Range<u64>) -> Range<usize> {
        let at = |offset: u64| self.start + (offset - self.range.start) as usize;
        at(bytes.start)..at(bytes.end)
    }

    fn into_part(self) -> Bytes {
        let place = self.place(self.part.clone());
        match self.part.end - self.part.start < MIN_KEPT_IN_PLACE {
            true => Bytes::copy_from_slice(&self.buffer[place]),
            false => Bytes::from(self.buffer).slice(place),
        }
    }
}

/// Reads consecutive blocks with one request. A block that two parts share is read for the first, and copied.
fn read_run(file: &File, run: &mut [Blocks]) -> io::Result<()> {
    let wanted = run[0].range.start..run[run.len() - 1].part.end;
    let mut covered = wanted.start;
    let mut vectors = Vec::with_capacity(run.len());
    for blocks in &mut *run {
        let place = blocks.place(covered..blocks.range.end);
        covered = blocks.range.end;
        if !place.is_empty() {
            vectors.push(IoSliceMut::new(&mut blocks.buffer[place]));
        }
    }
    read_vectored(file, &mut vectors, wanted)?;

    for next in 1..run.len() {
        let [before, after] = run.get_disjoint_mut([next - 1, next]).expect("they are neighbours");
        let shared = after.range.start..before.range.end;
        let place = after.place(shared.clone());
        after.buffer[place].copy_from_slice(&before.buffer[before.place(shared)]);
    }
    Ok(())
}

/// Fills the vectors from the file. The file may end inside the last block, but not before `wanted` does.
fn read_vectored(file: &File, mut vectors: &mut [IoSliceMut<'_>], wanted: Range<u64>) -> io::Result<()> {
    let mut at = wanted.start;
    while at < wanted.end {
        let most = vectors.len().min(MAX_VECTORS);
        let count = rustix::io::retry_on_intr(|| rustix::io::preadv(file, &mut vectors[..most], at))?;
        at += count as u64;
        if at < wanted.end && (count == 0 || !at.is_multiple_of(ALIGNMENT)) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        IoSliceMut::advance_slices(&mut vectors, count);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use loader_base::error;

    #[test]
    fn direct_reads_give_the_bytes_of_any_parts_and_notice_a_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let data: Vec<u8> = (0..3_000_001).map(|_| random.u8(..)).collect();
        let mut stored = tempfile::NamedTempFile::new().unwrap();
        stored.write_all(&data).unwrap();
        let options = ReadOptions { pool: Pool::new(1 << 20), is_direct: true, ..ReadOptions::default() };
        let read = |parts: &[Range<u64>]| {
            super::read(&stored.reopen().unwrap(), parts, &options, |cause| {
                error!(Data, "{:?}", cause.kind())
            })
        };
        let size = data.len() as u64;
        for _ in 0..100 {
            let longest = *random.choice(&[100, 5000, 200_000]).unwrap();
            let gap = *random.choice(&[0, 3000, 20_000]).unwrap();
            let mut parts = vec![];
            let mut start = random.u64(..size);
            while start < size && parts.len() < 1500 {
                let end = size.min(start + random.u64(1..=longest));
                parts.push(start..end);
                start = end + random.u64(0..=gap);
            }
            for (part, bytes) in parts.iter().zip(read(&parts).unwrap()) {
                assert!(bytes == data[part.start as usize..part.end as usize], "{part:?}");
            }
        }
        assert_eq!(read(&[size - 10..size + 1]).unwrap_err().to_string(), "UnexpectedEof");
    }

    #[test]
    fn direct_writes_put_each_byte_in_its_place_at_any_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let (pool, stored) = (Pool::new(8 << 20), tempfile::NamedTempFile::new().unwrap());
        let mut expected = vec![0; 2 << 20];
        stored.as_file().set_len(expected.len() as u64).unwrap();
        for _ in 0..60 {
            let unit = *random.choice(&[1, 512, 512]).unwrap();
            let offset = random.usize(..1 << 20) / unit * unit;
            let part = |_| {
                let mut buffer = pool.take((random.usize(20_000..200_000) / unit * unit) as u64).unwrap();
                random.fill(&mut buffer);
                Bytes::from(buffer)
            };
            let parts: Vec<Bytes> = (0..4).map(part).collect();
            let whole = parts.concat();
            expected[offset..][..whole.len()].copy_from_slice(&whole);
            write(&stored.reopen().unwrap(), offset as u64, parts, true).unwrap();
            assert!(std::fs::read(stored.path()).unwrap() == expected);
        }
    }
}
