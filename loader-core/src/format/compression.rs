//! gzip and zstd, known by their first bytes and not by a file's name.

use std::io::{self, BufRead, BufReader, Read};

use crate::{Error, Result, ensure, error, text};

/// The most that one compressed member may hold.
pub const MAX_INFLATED: u64 = 1 << 30;
const BUFFER: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
    /// One that is recognised only to say so.
    Unsupported(&'static str),
}

impl Compression {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Unsupported("xz")),
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => Some(Self::Unsupported("bzip2")),
            _ => None,
        }
    }
}

/// The bytes of `input`, decompressed if they are compressed.
pub fn plain<'a>(mut input: impl BufRead + Send + 'a) -> Result<Box<dyn BufRead + Send + 'a>> {
    let failed = |cause| Error::io("read", "its first bytes", cause);
    // A pipe or a network may hand over fewer bytes at first than the longest signature has.
    let mut start = Vec::new();
    input.by_ref().take(8).read_to_end(&mut start).map_err(failed)?;
    let (compression, input) = (Compression::of(&start), io::Cursor::new(start).chain(input));
    Ok(match compression {
        None => Box::new(input),
        Some(Compression::Gzip) => {
            Box::new(BufReader::with_capacity(BUFFER, flate2::bufread::MultiGzDecoder::new(input)))
        }
        Some(Compression::Zstd) => {
            Box::new(BufReader::with_capacity(BUFFER, zstd::Decoder::with_buffer(input).map_err(failed)?))
        }
        Some(Compression::Unsupported(name)) => {
            return Err(error!(
                Data,
                "it is compressed with {name}; decompress it, or read it as \"pipe:{name} -dc FILE\""
            ));
        }
    })
}

/// Decompresses a gzip member into `out`.
pub fn gunzip(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    /// Up to this size it is done in one pass.
    const SMALL: u64 = 32 << 20;
    let damaged = |cause| error!(Sample, "it is not whole gzip data ({cause})");
    let decoder = || flate2::bufread::MultiGzDecoder::new(bytes);
    out.clear();
    if decoder().take(SMALL).read_to_end(out).map_err(damaged)? as u64 == SMALL {
        // Counting first refuses a member that is over the limit without holding any of it.
        let size = io::copy(&mut decoder().take(MAX_INFLATED + 1), &mut io::sink()).map_err(damaged)?;
        ensure!(
            size <= MAX_INFLATED,
            Sample,
            "decompressed, it is over the limit of {}",
            text::size(MAX_INFLATED)
        );
        *out = crate::ring::reserved(size + 64)?;
        decoder().read_to_end(out).map_err(damaged)?;
    }
    Ok(())
}
