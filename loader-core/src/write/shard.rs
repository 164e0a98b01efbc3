//! One shard on its way to storage, and its index.

use std::io::Write;

use crate::format::index::{Builder, Entry, SUFFIX, Summary};
use crate::format::{crc32c, tar};
use crate::store::{Location, Upload};
use crate::{Error, Result};

/// Whole samples, laid out as they will stand in a tar.
#[derive(Default)]
pub struct Block {
    pub bytes: Vec<u8>,
    /// Offsets count from the start of the block.
    entries: Vec<Entry>,
}

impl Block {
    pub fn add_member(&mut self, name: &[u8], data: &[u8]) {
        tar::write_header(&mut self.bytes, name, data.len() as u64);
        self.bytes.extend_from_slice(data);
        self.bytes.extend_from_slice(tar::padding(data.len() as u64));
    }

    fn end(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.range().end as usize)
    }

    /// Makes a sample of the bytes added since the last one.
    pub fn end_sample(&mut self) {
        let (offset, bytes) = (self.end() as u64, &self.bytes[self.end()..]);
        self.entries.push(Entry { offset, length: bytes.len() as u64, crc: crc32c(bytes) });
    }

    /// Drops the bytes added since the last sample.
    pub fn abandon_sample(&mut self) {
        self.bytes.truncate(self.end());
    }
}

/// Dropping it unfinished leaves nothing behind.
pub struct ShardFile {
    location: Location,
    upload: Upload,
    index: Builder,
    size: u64,
    sync: bool,
}

pub fn index_of(shard: &Location) -> Location {
    let (folder, name) = shard.split();
    folder.join(name + SUFFIX)
}

impl ShardFile {
    pub fn create(location: Location, sync: bool) -> Result<Self> {
        Ok(Self { upload: Upload::new(&location, sync)?, location, index: Builder::default(), size: 0, sync })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn append(&mut self, block: &Block) -> Result<()> {
        for entry in &block.entries {
            self.index.push(Entry { offset: self.size + entry.offset, ..*entry });
        }
        self.write(&block.bytes)
    }

    /// Writes part of a sample that is too large for a block.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.size += bytes.len() as u64;
        self.upload.write_all(bytes).map_err(|cause| Error::io("write", &self.location, cause))
    }

    /// Makes a sample of what has been [written](Self::write) since `offset`.
    pub fn end_sample(&mut self, offset: u64, crc: u32) {
        self.index.push(Entry { offset, length: self.size - offset, crc });
    }

    /// The index comes second, so a shard that has one is finished.
    pub fn finish(mut self) -> Result<Summary> {
        self.write(&tar::END_MARKER)?;
        self.upload.finish()?;
        let index = self.index.finish(self.size);
        index_of(&self.location).put(&index.bytes, self.sync)?;
        Ok(index.summary)
    }
}
