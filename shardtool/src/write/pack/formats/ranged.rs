//! Reads a file on any store from the middle.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use loader_base::stats::Meter;
use loader_base::{Error, Result, ensure};
use loader_store::{Location, Object};

const SMALLEST_STEP: u64 = 64 << 10;
const LOCAL_STEP: u64 = 1 << 20;
const REMOTE_STEP: u64 = 16 << 20;

#[derive(Clone)]
pub struct RangedFile {
    object: Arc<Object>,
    pub size: u64,
    meter: Arc<Meter>,
}

impl RangedFile {
    pub fn new(location: &Location, size: u64) -> Self {
        Self { object: Arc::new(Object::new(location.clone(), Some(size))), size, meter: Arc::default() }
    }

    #[must_use]
    pub fn counted_by(self, meter: &Arc<Meter>) -> Self {
        Self { meter: meter.clone(), ..self }
    }

    /// Opens a file whose format can only be read by ranges, and refuses a server that has none.
    pub fn checked(location: &Location, size: u64) -> Result<Self> {
        ensure!(location.has_ranges()?, Usage, "its server has no byte ranges; download it first");
        Ok(Self::new(location, size))
    }

    /// Returns the part of `range` that the file has.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let range = range.start..range.end.min(self.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        Ok(self.object.read_blocking(range, &self.meter)?.into())
    }

    /// Reads from the start of `expected`, and past its end only in small steps.
    pub fn reader(&self, expected: Range<u64>) -> RangeReader {
        RangeReader { file: self.clone(), expected, held: Bytes::new() }
    }

    /// Returns a reader that begins with `held`, the bytes at `start`.
    pub(crate) fn reader_holding(&self, start: u64, held: Bytes) -> RangeReader {
        let end = start + held.len() as u64;
        RangeReader { file: self.clone(), expected: end..end, held }
    }
}

pub struct RangeReader {
    file: RangedFile,
    /// It starts after the bytes that are held.
    expected: Range<u64>,
    held: Bytes,
}

impl RangeReader {
    pub fn position(&self) -> u64 {
        self.expected.start - self.held.len() as u64
    }

    pub fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.read_exact(&mut bytes).map_err(|cause| Error::io("read", &self.file.object.location, cause))?;
        Ok(bytes)
    }
}

impl BufRead for RangeReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.held.is_empty() {
            let largest = if self.file.object.location.path().is_some() { LOCAL_STEP } else { REMOTE_STEP };
            let start = self.expected.start;
            let step = self.expected.end.saturating_sub(start).clamp(SMALLEST_STEP, largest);
            self.held = self.file.read(start..start.saturating_add(step))?;
            self.expected.start += self.held.len() as u64;
        }
        Ok(&self.held)
    }

    fn consume(&mut self, count: usize) {
        self.held.advance(count);
    }
}

impl Read for RangeReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}
