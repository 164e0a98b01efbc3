//! One shard on its way to storage, and its index.

use std::io::{Seek, Write};

use loader_base::{Error, Result};
use loader_core::dataset::shard_columns::chosen_file;
use loader_format::chosen::{self, Footer};
use loader_format::describe::{DescribedSample, describe};
use loader_format::in_place::{self, Placement, Table};
use loader_format::index::{Builder, Index, IndexedShard, SUFFIX, Summary};
use loader_format::manifest::ColumnList;
use loader_format::sample::Layout;
use loader_format::tar;
use loader_store::{Location, Upload};

use super::pack::formats::ranged::RangedFile;
use super::pack::formats::spool::{Spool, Spooled};

/// Whole samples, laid out as they will stand in a tar.
#[derive(Default)]
pub struct Block {
    pub bytes: Vec<u8>,
    /// The bytes that may stay in their source files.
    pub placements: Vec<Placement>,
    /// Offsets count from the start of the block.
    samples: Vec<DescribedSample>,
    layout: Layout,
}

impl Block {
    fn end(&self) -> usize {
        self.samples.last().map_or(0, |sample| sample.entry.range().end as usize)
    }

    /// Makes a sample of the bytes added since the last one.
    pub(crate) fn end_sample(&mut self, columns: &[String]) -> Result<()> {
        let start = self.end();
        self.samples.push(describe(&self.bytes[start..], start as u64, columns, &mut self.layout)?);
        Ok(())
    }

    /// Drops the bytes added since the last sample.
    pub(crate) fn abandon_sample(&mut self) {
        self.bytes.truncate(self.end());
        self.placements = Placement::within(&self.placements, 0..self.bytes.len() as u64);
    }

    /// Adds a sample that was described by itself.
    pub fn push(&mut self, bytes: Vec<u8>, mut sample: DescribedSample) {
        sample.entry.offset = self.bytes.len() as u64;
        self.samples.push(sample);
        if self.bytes.is_empty() { self.bytes = bytes } else { self.bytes.extend(bytes) }
    }
}

/// A shard that is being written. Dropping it before it is finished leaves nothing behind.
pub struct ShardFile {
    location: Location,
    upload: Upload,
    /// If the shard is in place, this describes the tar, and holds the bytes that must be copied until that is done.
    in_place: Option<(in_place::Builder, Spool)>,
    index: Builder,
    size: u64,
    sync: bool,
}

pub fn index_of(shard: &Location) -> Location {
    let (folder, name) = shard.split();
    folder.join(name + SUFFIX)
}

fn is_in_place(shard: &Location) -> bool {
    shard.split().1.ends_with(in_place::SUFFIX)
}

/// Returns the size of the tar that a shard's file is or stands for, if that file is there.
pub(crate) fn size_of_tar(shard: &Location) -> Result<Option<u64>> {
    let size = shard.size()?;
    let Some(size) = size.filter(|_| is_in_place(shard)) else { return Ok(size) };
    let file = RangedFile::new(shard, size);
    let Ok(end) = Table::end(&file.read(0..in_place::HEAD)?) else { return Ok(None) };
    Ok(Table::decode(&file.read(0..end)?)
        .ok()
        .filter(|table| table.file_size() == size)
        .map(|table| table.size))
}

/// Writes a shard's columns and then its index, so that a shard with an index is always finished.
pub(crate) fn save_index(location: &Location, index: Index, sync: bool) -> Result<IndexedShard> {
    if let Some(chosen) = &index.chosen {
        chosen_file(location).put(chosen, sync)?;
    }
    location.put(&index.bytes, sync).map(|()| index.shard)
}

/// Returns what an index says, if it is there, sound and of the present version, and has these chosen columns.
pub(crate) fn stored_index(location: &Location, columns: &[String]) -> Result<Option<IndexedShard>> {
    let Some(bytes) = location.read_if_present(u64::MAX)? else { return Ok(None) };
    let Ok(summary) = Summary::decode(&bytes) else { return Ok(None) };
    let Ok(Some(contents)) = summary.check(&bytes) else { return Ok(None) };
    let mut list = ColumnList { built_in: contents.totals(), ..ColumnList::default() };
    if !columns.is_empty() {
        let file = chosen_file(location).read_if_present(chosen::MAX_SIZE)?.unwrap_or_default();
        list.chosen = Footer::check(file.into(), &summary).map(|footer| footer.types()).unwrap_or_default();
    }
    Ok(list.chosen.keys().eq(columns).then_some(IndexedShard { summary, columns: list }))
}

impl ShardFile {
    /// Begins a tar, or the file that stands for one if the location has that suffix.
    pub fn create(location: Location, columns: &[String], sync: bool) -> Result<Self> {
        let upload = Upload::new(&location, sync)?;
        let in_place =
            is_in_place(&location).then(|| (in_place::Builder::default(), Spool::beside(&location)));
        Ok(Self { location, upload, in_place, index: Builder::new(columns), size: 0, sync })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn append(&mut self, block: &Block) -> Result<()> {
        block.samples.iter().try_for_each(|sample| self.index.push(sample, self.size))?;
        self.write(&block.bytes, &block.placements)
    }

    /// Writes part of a sample that is too large for a block.
    pub fn write(&mut self, bytes: &[u8], placements: &[Placement]) -> Result<()> {
        self.size += bytes.len() as u64;
        match &mut self.in_place {
            Some((builder, body)) => {
                builder.add(bytes, placements, &mut |copied| body.write(copied).map(drop))
            }
            None => self.upload.write_all(bytes).map_err(|cause| Error::io("write", &self.location, cause)),
        }
    }

    /// Makes a sample of what has been [written](Self::write).
    pub(crate) fn end_sample(&mut self, sample: &DescribedSample) -> Result<()> {
        self.index.push(sample, 0)
    }

    pub fn finish(mut self) -> Result<IndexedShard> {
        self.write(&tar::END_MARKER, &[])?;
        let index = self.index.finish(self.size)?;
        if let Some((builder, body)) = self.in_place {
            let ((start, padding), body) = (builder.finish(index.shard.summary.digest), body.finish()?);
            let write = || {
                self.upload.write_all(&start)?;
                if let Some(Spooled { mut file, .. }) = body {
                    file.rewind()?;
                    std::io::copy(&mut file, &mut self.upload)?;
                }
                self.upload.write_all(&padding)
            };
            write().map_err(|cause| Error::io("write", &self.location, cause))?;
        }
        self.upload.finish()?;
        save_index(&index_of(&self.location), index, self.sync)
    }
}
