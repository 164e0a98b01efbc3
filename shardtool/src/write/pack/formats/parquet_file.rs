//! A Parquet file on any store, of which only the wanted row groups and columns are fetched.

use std::io::Read;
use std::ops::Range;

use bytes::Bytes;
use loader_base::{Error, Result, parallel};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{ChunkReader, Length};

use super::pieces::SourceFile;
use super::ranged::RangedFile;
use super::spool::Spool;

/// Larger row groups are fetched a page at a time.
const MAX_HELD: u64 = 256 << 20;
/// Columns that are nearer than this come in one request.
const MAX_GAP: u64 = 64 << 10;

pub enum ParquetFile {
    /// Where it is, or a copy from a server that has no ranges.
    Local(std::fs::File),
    Remote {
        file: RangedFile,
        held: Vec<(u64, Bytes)>,
    },
}

impl ParquetFile {
    pub fn open(file: &SourceFile, scratch: &Spool) -> Result<Self> {
        if file.location.path().is_some() || file.size == u64::MAX || !file.location.has_ranges()? {
            return scratch.seekable(&file.location).map(Self::Local);
        }
        Ok(Self::Remote { file: RangedFile::new(&file.location, file.size), held: Vec::new() })
    }

    /// Returns the same file, with these bytes fetched ahead if that helps.
    pub fn holding(&self, mut ranges: Vec<Range<u64>>) -> Result<Self> {
        let file = match self {
            Self::Local(file) => {
                return file.try_clone().map(Self::Local).map_err(|it| Error::io("open", "it", it));
            }
            Self::Remote { file, .. } => file.clone(),
        };
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, range| {
            let is_near = next.start <= range.end.saturating_add(MAX_GAP);
            if is_near {
                range.end = range.end.max(next.end);
            }
            is_near
        });
        if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > MAX_HELD {
            ranges.clear();
        }
        let held =
            parallel::map(ranges, parallel::io_threads(), |range| Ok((range.start, file.read(range)?)))?;
        Ok(Self::Remote { file, held })
    }
}

/// Returns the bytes that are held from `start` on.
fn held_from(held: &[(u64, Bytes)], start: u64) -> Bytes {
    let found = held.iter().find(|(first, bytes)| (*first..first + bytes.len() as u64).contains(&start));
    found.map(|(first, bytes)| bytes.slice((start - first) as usize..)).unwrap_or_default()
}

impl Length for ParquetFile {
    fn len(&self) -> u64 {
        match self {
            Self::Local(file) => file.len(),
            Self::Remote { file, .. } => file.size,
        }
    }
}

impl ChunkReader for ParquetFile {
    type T = Box<dyn Read + Send>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(match self {
            Self::Local(file) => Box::new(file.get_read(start)?),
            Self::Remote { file, held } => Box::new(file.reader_holding(start, held_from(held, start))),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        let (file, held) = match self {
            Self::Local(file) => return file.get_bytes(start, length),
            Self::Remote { file, held } => (file, held_from(held, start)),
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
