//! Makes the index of a tar by reading it.

use std::io::{self, BufRead, Read};

use loader_base::progress::Progress;
use loader_base::{Error, Result, ensure};
use loader_format::compression::Compression;
use loader_format::index::{self, Index};
use loader_store::{InPlaceTar, Location, Reader};

const REPORT_EVERY_BYTES: u64 = 1 << 20;

/// A reader that reports the bytes consumed as progress.
struct ProgressReader<'a> {
    reader: Reader,
    progress: &'a dyn Progress,
    unreported: u64,
}

impl Read for ProgressReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.reader.read(out)
    }
}

impl BufRead for ProgressReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.reader.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.reader.consume(count);
        self.unreported += count as u64;
        if self.unreported >= REPORT_EVERY_BYTES {
            self.progress.advance(std::mem::take(&mut self.unreported));
        }
    }
}

/// Reads a whole tar, and gives its index and the count of its stray members.
pub fn scan(
    tar: &Location,
    in_place: Option<&InPlaceTar>,
    columns: &[String],
    progress: &dyn Progress,
) -> Result<(Index, u64)> {
    let mut reader = ProgressReader { reader: Reader::of_tar(tar, in_place)?, progress, unreported: 0 };
    let start = reader.fill_buf().map_err(|cause| Error::io("read", tar, cause))?;
    ensure!(
        Compression::of(start).is_none(),
        Data,
        "{tar} is compressed, so it cannot be indexed; stream it as it is, or make plain shards of it with `shardtool pack`"
    );
    let built = index::build(&mut reader, columns).map_err(|error| error.at(tar));
    progress.advance(reader.unreported);
    built
}
