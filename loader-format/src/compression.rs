//! gzip, zstd, xz and bzip2, known by their first bytes and not by a file's name.

use std::io::{self, BufRead, BufReader, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use loader_base::{Error, Result, ensure, error, text};

/// The most that one compressed member may hold.
pub const MAX_INFLATED: u64 = 1 << 30;
const BUFFER: usize = 256 << 10;
/// An xz header says how much memory to take. The strongest preset needs 65 MiB.
const MAX_XZ_KIB: u32 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }
}

fn zstd_frame<R: BufRead>(input: R) -> io::Result<zstd::Decoder<'static, R>> {
    // `zstd --long=31` is usual for large corpora, and the library refuses its window unless told.
    const LARGEST_WINDOW_BITS: u32 = 31;
    let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
    decoder.window_log_max(LARGEST_WINDOW_BITS)?;
    Ok(decoder)
}

fn gzip_streams<R: BufRead>(input: R) -> io::Result<Streams<R, GzDecoder<R>>> {
    Streams::new(input, |input| Ok(GzDecoder::new(input)), GzDecoder::into_inner)
}

/// Reads consecutive compressed streams, and skips any zeros between or after them. bsdtar pads what it
/// writes to a pipe, and the libraries' own multi-stream readers report that padding as damage.
struct Streams<R, D> {
    /// The decoder of the current stream, or `None` at the end of the input.
    decoder: Option<D>,
    /// Creates a decoder that stops at the end of one stream.
    open: fn(R) -> io::Result<D>,
    into_input: fn(D) -> R,
}

impl<R: BufRead, D> Streams<R, D> {
    fn new(input: R, open: fn(R) -> io::Result<D>, into_input: fn(D) -> R) -> io::Result<Self> {
        Ok(Self { decoder: Some(open(input)?), open, into_input })
    }

    fn open_next(&self, mut input: R) -> io::Result<Option<D>> {
        loop {
            let ahead = input.fill_buf()?;
            match ahead.iter().take_while(|&&byte| byte == 0).count() {
                _ if ahead.is_empty() => return Ok(None),
                0 => return (self.open)(input).map(Some),
                zeros => input.consume(zeros),
            }
        }
    }
}

impl<R: BufRead, D: Read> Read for Streams<R, D> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder {
            let count = decoder.read(out)?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            if let Some(finished) = self.decoder.take() {
                self.decoder = self.open_next((self.into_input)(finished))?;
            }
        }
        Ok(0)
    }
}

/// Returns the bytes of `input`, decompressed if they are compressed.
pub fn plain<'a>(mut input: impl BufRead + Send + 'a) -> Result<Box<dyn BufRead + Send + 'a>> {
    fn buffered<'a>(decoder: impl Read + Send + 'a) -> Box<dyn BufRead + Send + 'a> {
        Box::new(BufReader::with_capacity(BUFFER, decoder))
    }
    let failed = |cause| Error::io("read", "its first bytes", cause);
    // A pipe or a network may hand over fewer bytes at first than the longest signature has.
    let mut start = Vec::new();
    input.by_ref().take(8).read_to_end(&mut start).map_err(failed)?;
    let compression = Compression::of(&start);
    let input = io::Cursor::new(start).chain(input);
    Ok(match compression {
        None => Box::new(input),
        Some(Compression::Gzip) => buffered(gzip_streams(input).map_err(failed)?),
        Some(Compression::Zstd) => {
            buffered(Streams::new(input, zstd_frame, zstd::Decoder::finish).map_err(failed)?)
        }
        Some(Compression::Bzip2) => {
            let streams = Streams::new(input, |input| Ok(BzDecoder::new(input)), BzDecoder::into_inner);
            buffered(streams.map_err(failed)?)
        }
        // The xz format allows padding between streams, so its decoder handles that.
        Some(Compression::Xz) => buffered(lzma_rust2::XzReader::new_mem_limit(input, true, MAX_XZ_KIB)),
    })
}

/// Decompresses a gzip member into `out`, unless it holds more than `most` bytes.
pub fn gunzip(bytes: &[u8], most: u64, out: &mut Vec<u8>) -> Result<()> {
    /// A member of up to this size is decompressed in one pass.
    const SMALL: u64 = 32 << 20;
    let damaged = |cause| error!(Sample, "it is not whole gzip data ({cause})");
    let decoder = || gzip_streams(bytes).expect("creating a gzip decoder does not fail");
    out.clear();
    if decoder().take(SMALL).read_to_end(out).map_err(damaged)? as u64 == SMALL {
        // Counting first refuses a member that is over the limit without holding any of it.
        let most = most.min(MAX_INFLATED);
        let size = io::copy(&mut decoder().take(most + 1), &mut io::sink()).map_err(damaged)?;
        let advice = if most < MAX_INFLATED { " for one row; raise memory=" } else { "" };
        ensure!(size <= most, Sample, "decompressed, it is over the limit of {}{advice}", text::size(most));
        *out = loader_base::ring::reserved(size + 64)?;
        decoder().read_to_end(out).map_err(damaged)?;
    }
    Ok(())
}
