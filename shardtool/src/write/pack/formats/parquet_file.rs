//! A Parquet file on any store, of which only the wanted row groups and columns are fetched.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use loader_base::stats::Meter;
use loader_base::sync::Mutex;
use loader_base::{Result, parallel};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{ChunkReader, Length};

use super::pieces::SourceFile;
use super::ranged::RangedFile;
use super::spool::Spool;

/// A pack fetches larger row groups a page at a time.
const MAX_HELD: u64 = 256 << 20;
/// Columns that are nearer than this come in one request.
const MAX_GAP: u64 = 64 << 10;

pub enum ParquetFile {
    /// Where it is, or a copy from a server that has no ranges.
    Local(std::fs::File),
    InMemory(Bytes),
    Remote {
        file: RangedFile,
        /// The ranges that have been fetched ahead, by their starts.
        held: Mutex<Vec<(u64, Bytes)>>,
        most_held: u64,
    },
}

impl ParquetFile {
    pub fn open(file: &SourceFile, scratch: &Spool) -> Result<Self> {
        Self::with(file, scratch, MAX_HELD, &Arc::default())
    }

    /// Opens a file of which at most `most_held` bytes are fetched ahead.
    pub fn with(file: &SourceFile, scratch: &Spool, most_held: u64, meter: &Arc<Meter>) -> Result<Self> {
        if file.location.path().is_some() || file.size == u64::MAX || !file.location.has_ranges()? {
            return scratch.seekable(&file.location).map(Self::Local);
        }
        let file = RangedFile::new(&file.location, file.size).counted_by(meter);
        Ok(Self::Remote { file, held: Mutex::default(), most_held })
    }

    pub fn most_held(&self) -> u64 {
        if let Self::Remote { most_held, .. } = self { *most_held } else { 0 }
    }

    /// Fetches these bytes ahead in place of the earlier ones, if that helps and they are few enough.
    pub fn hold(&self, mut ranges: Vec<Range<u64>>) -> Result<()> {
        let Self::Remote { file, held, most_held } = self else { return Ok(()) };
        held.lock().clear();
        if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > *most_held {
            return Ok(());
        }
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, range| {
            let is_near = next.start <= range.end.saturating_add(MAX_GAP);
            if is_near {
                range.end = range.end.max(next.end);
            }
            is_near
        });
        let fetched =
            parallel::map(ranges, parallel::io_threads(), |range| Ok((range.start, file.read(range)?)))?;
        *held.lock() = fetched;
        Ok(())
    }
}

/// Returns the bytes that are held from `start` on.
fn held_from(held: &Mutex<Vec<(u64, Bytes)>>, start: u64) -> Bytes {
    let held = held.lock();
    let found = held.iter().find(|(first, bytes)| (*first..first + bytes.len() as u64).contains(&start));
    found.map(|(first, bytes)| bytes.slice((start - first) as usize..)).unwrap_or_default()
}

impl Length for ParquetFile {
    fn len(&self) -> u64 {
        match self {
            Self::Local(file) => file.len(),
            Self::InMemory(bytes) => bytes.len() as u64,
            Self::Remote { file, .. } => file.size,
        }
    }
}

impl ChunkReader for ParquetFile {
    type T = Box<dyn Read + Send>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(match self {
            Self::Local(file) => Box::new(file.get_read(start)?),
            Self::InMemory(bytes) => Box::new(bytes.get_read(start)?),
            Self::Remote { file, held, .. } => Box::new(file.reader_holding(start, held_from(held, start))),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        let (file, held) = match self {
            Self::Local(file) => return file.get_bytes(start, length),
            Self::InMemory(bytes) => return bytes.get_bytes(start, length),
            Self::Remote { file, held, .. } => (file, held_from(held, start)),
        };
        if held.len() >= length {
            return Ok(held.slice(..length));
        }
        let bytes = file.read(start..start.saturating_add(length as u64));
        match bytes.map_err(|error| ParquetError::External(Box::new(error)))? {
            bytes if bytes.len() == length => Ok(bytes),
            _ => Err(ParquetError::EOF("a page lies past the end of the file".into())),
        }
    }
}
