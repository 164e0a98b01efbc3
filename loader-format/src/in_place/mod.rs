//! The file that stands in for a tar when `pack --in-place` leaves the large values in their source files.
//!
//! It says where each byte of that tar would come from. The tar's index therefore serves unchanged, with its checksums
//! and its digest. The file has a [`Table`], then [`Page`]s of extents, and then a body with the bytes that were copied.

mod builder;
mod page;
mod reference;

use std::ops::Range;
use std::sync::Arc;

use loader_base::{Error, Result, ensure, error};

pub use self::builder::Builder;
pub use self::page::{Page, Part};
pub use self::reference::{Reference, SNAPPY_BLOCK};
use crate::index::wire::Input;
use crate::{Digest, array, crc32c, manifest};

/// Such a file has this suffix in place of `.tar`, so that no other tool takes it for a shard.
pub const SUFFIX: &str = ".refs";
/// Every file has at least this size, so that its start can be asked for without knowing its size.
pub const HEAD: u64 = 4096;
/// The number of the file that is the body. The source files follow it.
pub const BODY: u32 = 0;
const MAGIC: &[u8; 8] = b"SHRDLREF";
/// The magic, and then the size and the checksum of the table.
const PREAMBLE: usize = 16;
/// No tar and no source file is as large as this, which keeps all arithmetic in range.
const MAX_SIZE: u64 = 1 << 50;
const MAX_PAGE: u64 = 16 << 20;

/// A file that holds bytes of samples.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Its path under the source's folder.
    pub name: String,
    pub size: u64,
}

/// Says that some bytes are also in a source file.
#[derive(Clone, Debug)]
pub struct Placement {
    /// Where they begin among the bytes that the placement comes with.
    pub start: u64,
    pub source: Arc<Source>,
    pub reference: Reference,
}

impl Placement {
    pub fn end(&self) -> u64 {
        self.start + self.reference.length()
    }

    /// Returns the parts of sorted placements that lie in `range`, counted from its start.
    pub fn within(placements: &[Self], range: Range<u64>) -> Vec<Self> {
        let later = &placements[placements.partition_point(|it| it.end() <= range.start)..];
        let cut = |it: &Self| {
            let (start, end) = (it.start.max(range.start), it.end().min(range.end));
            let reference = it.reference.slice(start - it.start..end - it.start);
            Self { start: start - range.start, source: it.source.clone(), reference }
        };
        later.iter().take_while(|it| it.start < range.end).map(cut).collect()
    }

    /// Adds placements that count from `origin`, and joins those that follow each other.
    pub fn append(placements: &mut Vec<Self>, origin: u64, more: &[Self]) {
        for next in more {
            let mut next = Self { start: origin + next.start, ..next.clone() };
            if let Some(last) = placements.last_mut().filter(|last| last.source == next.source) {
                if last.end() == next.start && last.reference.absorb(&next.reference) {
                    continue;
                }
                next.source = last.source.clone();
            }
            placements.push(next);
        }
    }
}

/// What a file says before its pages.
pub struct Table {
    /// The digest and the size of the tar that the file stands for.
    pub digest: Digest,
    pub size: u64,
    /// Each source file, and the range of it that the references lie in.
    pub sources: Vec<(Source, Range<u64>)>,
    /// Where the bytes of each page begin in the tar.
    starts: Vec<u64>,
    /// Where each page is in the file, and its checksum.
    pages: Vec<(Range<u64>, u32)>,
    /// Where the body is in the file.
    body: Range<u64>,
}

pub fn damaged() -> Error {
    error!(
        Data,
        "it is damaged, or is not what the manifest lists; open the dataset again if it was overwritten, or make it \
         again with `shardtool pack --in-place --overwrite`"
    )
}

impl Table {
    /// Returns where the table ends, given the first [`HEAD`] bytes of the file.
    pub fn end(head: &[u8]) -> Result<u64> {
        let size = head.get(..PREAMBLE).filter(|it| it.starts_with(MAGIC)).ok_or_else(damaged)?;
        let size = u64::from(u32::from_le_bytes(array(size, MAGIC.len())));
        ensure!(size <= manifest::MAX_SIZE, Data, "{}", damaged());
        Ok(PREAMBLE as u64 + size)
    }

    /// Reads the table from the start of the file, which must reach its [end](Self::end).
    pub fn decode(start: &[u8]) -> Result<Self> {
        let end = Self::end(start)?;
        let checksum = u32::from_le_bytes(array(start, PREAMBLE - size_of::<u32>()));
        let bytes = start.get(PREAMBLE..end as usize).filter(|it| crc32c(it) == checksum);
        bytes.and_then(|bytes| Self::parse(Input(bytes), end)).ok_or_else(damaged)
    }

    fn parse(mut input: Input<'_>, mut end: u64) -> Option<Self> {
        let number = |input: &mut Input<'_>| input.number().ok().filter(|&it| it < MAX_SIZE);
        let (digest, size) = (Digest(u128::from_le_bytes(input.array().ok()?)), number(&mut input)?);
        let (mut sources, mut starts, mut pages) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..number(&mut input)? {
            let name = str::from_utf8(input.string().ok()?).ok().filter(|it| manifest::is_inside(it))?;
            let (size, used) = (number(&mut input)?, number(&mut input)?..number(&mut input)?);
            (used.start < used.end && used.end <= size).then_some(())?;
            sources.push((Source { name: name.into(), size }, used));
        }
        for _ in 0..number(&mut input)? {
            starts.push(number(&mut input)?);
            let length = number(&mut input).filter(|it| (1..=MAX_PAGE).contains(it))?;
            pages.push((end..end + length, u32::from_le_bytes(input.array().ok()?)));
            end += length;
        }
        let is_ordered =
            starts.first() == Some(&0) && starts.iter().chain([&size]).is_sorted_by(|one, next| one < next);
        let body = end..end + number(&mut input)?;
        is_ordered.then_some(Self { digest, size, sources, starts, pages, body })
    }

    /// Returns the size that the file must have.
    pub fn file_size(&self) -> u64 {
        self.body.end.max(HEAD)
    }

    /// Returns the range of a file that the references lie in.
    #[inline]
    pub fn used(&self, file: u32) -> Option<&Range<u64>> {
        match file {
            BODY => Some(&self.body),
            _ => self.sources.get(file as usize - 1).map(|(_, used)| used),
        }
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    /// Returns the numbers of the pages that have these bytes of the tar.
    #[inline]
    pub fn pages_of(&self, bytes: &Range<u64>) -> Range<usize> {
        let first = self.starts.partition_point(|&start| start <= bytes.start).saturating_sub(1);
        first..first + self.starts[first..].iter().take_while(|&&start| start < bytes.end).count()
    }

    /// Returns where a page is in the file.
    pub fn page_bytes(&self, page: usize) -> Range<u64> {
        self.pages[page].0.clone()
    }

    /// Reads the bytes at [`page_bytes`](Self::page_bytes).
    pub fn decode_page(&self, page: usize, bytes: &[u8]) -> Result<Page> {
        let covered = self.starts[page]..self.starts.get(page + 1).copied().unwrap_or(self.size);
        let is_intact = crc32c(bytes) == self.pages[page].1;
        is_intact.then(|| Page::parse(self, covered, bytes)).flatten().ok_or_else(damaged)
    }
}
