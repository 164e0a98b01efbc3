//! Each sample's key and members, in blocks that match those of the entries.
//!
//! Blocks vary in length, so a directory at a known place says where each begins. A large member also has a
//! checksum for each [`CHECKED_BLOCK`] of its data, so that a part of it can be read and trusted.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::{Result, cpu};

use super::wire::{self, Input};
use super::{BLOCK_ENTRIES, Entry, MAX_PIECE, Summary, damaged};
use crate::describe::DescribedSample;
use crate::tar::{BLOCK, padded};

pub const CHECKED_BLOCK: u64 = 64 << 10;
/// A member of up to this size is cheap to read whole.
const MAX_WITHOUT_BLOCKS: u64 = 256 << 10;
/// If more than this comes before a sample's first member, it is other files of the tar and not that member's header.
const MAX_HEADERS: u64 = 64 << 10;
const OFFSET: usize = size_of::<u64>();
const CHECKSUM: usize = size_of::<u32>();

pub fn has_block_checksums(member_length: u64) -> bool {
    member_length > MAX_WITHOUT_BLOCKS
}

#[derive(Clone)]
pub struct ListedMember {
    /// The extension, in lower case.
    pub extension: Arc<str>,
    pub entry: Entry,
    /// The number of its first block checksum, if it has those.
    first_checksum: u64,
}

/// The keys and members of consecutive samples. A loader holds one for each strand, so it is compact.
pub struct MemberPage {
    /// Where each sample's key and members begin, and where the last one's end.
    starts: Vec<SampleStart>,
    keys: Vec<u8>,
    members: Vec<PackedMember>,
    extensions: Vec<Arc<str>>,
    /// For each member that has block checksums: its place in `members`, and the number of the first.
    first_checksums: Vec<(usize, u64)>,
}

#[derive(Clone, Copy, Default)]
struct SampleStart {
    key: u32,
    member: u32,
}

struct PackedMember {
    offset: u64,
    length: u64,
    crc: u32,
    extension: u32,
}

impl PackedMember {
    fn entry(&self) -> Entry {
        Entry { offset: self.offset, length: self.length, crc: self.crc }
    }

    #[inline]
    fn padded_end(&self) -> u64 {
        self.offset + padded(self.length)
    }
}

fn offsets(directory: &[u8]) -> impl Iterator<Item = u64> {
    directory.as_chunks::<OFFSET>().0.iter().map(|bytes| u64::from_le_bytes(*bytes))
}

impl Summary {
    /// Returns the range of the directory that locates these blocks of members.
    pub fn directory_bytes(&self, blocks: Range<u64>) -> Range<u64> {
        let at = |block: u64| self.entries_end() + block * OFFSET as u64;
        at(blocks.start)..at(blocks.end + 1)
    }

    /// Returns where the blocks are, given their [part of the directory](Self::directory_bytes).
    pub fn member_bytes(&self, directory: &[u8]) -> Result<Range<u64>> {
        let range = offsets(directory).next().unwrap_or(0)..offsets(directory).last().unwrap_or(0);
        let is_inside = range.start < range.end && range.end <= self.index_length();
        (is_inside && range.end - range.start <= MAX_PIECE).then_some(range).ok_or_else(damaged)
    }

    pub(super) fn block_checksums_start(&self) -> u64 {
        self.directory_bytes(0..self.blocks()).end
    }
}

impl ListedMember {
    /// Returns where the checksums of these blocks of its data are in the index.
    pub fn checksum_bytes(&self, shard: &Summary, blocks: Range<u64>) -> Range<u64> {
        let at = |block: u64| shard.block_checksums_start() + (self.first_checksum + block) * CHECKSUM as u64;
        at(blocks.start)..at(blocks.end)
    }

    /// Reads the bytes at [`checksum_bytes`](Self::checksum_bytes).
    pub fn decode_checksums(&self, bytes: &[u8]) -> Vec<u32> {
        bytes.as_chunks::<CHECKSUM>().0.iter().map(|it| u32::from_le_bytes(*it) ^ self.entry.crc).collect()
    }
}

fn is_inside(shard: &Summary, Entry { offset, length, .. }: Entry, first_checksum: Option<u64>) -> bool {
    let has_room_for_checksums = |first: u64| {
        let end =
            || shard.block_checksums_start() + (first + length.div_ceil(CHECKED_BLOCK)) * CHECKSUM as u64;
        first <= shard.index_length() && end() <= shard.index_length()
    };
    offset.checked_add(length).is_some_and(|end| end <= shard.size)
        && first_checksum.is_none_or(has_room_for_checksums)
}

impl MemberPage {
    /// Decodes a page. `bytes` are the blocks' part of the directory, and then the blocks.
    pub fn decode(shard: &Summary, blocks: Range<u64>, bytes: &[u8]) -> Result<Self> {
        let directory_length = (blocks.end - blocks.start + 1) as usize * OFFSET;
        let (directory, mut rest) = bytes.split_at_checked(directory_length).ok_or_else(damaged)?;
        let mut page = Self {
            starts: vec![SampleStart::default()],
            keys: Vec::new(),
            members: Vec::new(),
            extensions: Vec::new(),
            first_checksums: Vec::new(),
        };
        for (number, (start, end)) in blocks.zip(offsets(directory).zip(offsets(directory).skip(1))) {
            let block = rest.split_off(..end.wrapping_sub(start) as usize).ok_or_else(damaged)?;
            let samples = BLOCK_ENTRIES.min(shard.samples - number * BLOCK_ENTRIES);
            page.decode_block(shard, samples, Input(shard.checked(number, block)?))?;
        }
        page.starts.shrink_to_fit();
        page.keys.shrink_to_fit();
        page.members.shrink_to_fit();
        Ok(page)
    }

    fn decode_block(&mut self, shard: &Summary, samples: u64, mut input: Input<'_>) -> Result<()> {
        let first_extension = self.extensions.len() as u64;
        let extensions = input.number()?;
        for _ in 0..extensions {
            self.extensions.push(str::from_utf8(input.string()?).map_err(|_| damaged())?.into());
        }
        let mut previous_end = 0u64;
        for _ in 0..samples {
            self.keys.extend_from_slice(input.string()?);
            let count = Some(input.number()?).filter(|&count| count > 0).ok_or_else(damaged)?;
            for _ in 0..count {
                let extension = Some(input.number()?).filter(|&it| it < extensions).ok_or_else(damaged)?;
                let offset = previous_end.saturating_add(input.number()?);
                let length = input.number()?;
                let crc = u32::from_le_bytes(input.array()?);
                let member =
                    PackedMember { offset, length, crc, extension: (first_extension + extension) as u32 };
                let first_checksum = has_block_checksums(length).then(|| input.number()).transpose()?;
                if !is_inside(shard, member.entry(), first_checksum) {
                    return Err(damaged());
                }
                previous_end = offset + length;
                self.first_checksums.extend(first_checksum.map(|first| (self.members.len(), first)));
                self.members.push(member);
            }
            self.starts.push(SampleStart { key: self.keys.len() as u32, member: self.members.len() as u32 });
        }
        Ok(())
    }

    pub fn samples(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline]
    pub fn key(&self, row: usize) -> &[u8] {
        &self.keys[self.starts[row].key as usize..self.starts[row + 1].key as usize]
    }

    #[inline]
    fn places(&self, row: usize) -> Range<usize> {
        self.starts[row].member as usize..self.starts[row + 1].member as usize
    }

    /// Returns a sample's first member with this extension, after its position among the sample's members.
    #[inline]
    pub fn find(&self, row: usize, extension: &str) -> Option<(usize, Entry)> {
        // Extensions are too short to be worth a call to compare them.
        let is_it =
            |member: &PackedMember| self.extensions[member.extension as usize].bytes().eq(extension.bytes());
        let members = &self.members[self.places(row)];
        members.iter().position(is_it).map(|position| (position, members[position].entry()))
    }

    pub fn members(&self, row: usize) -> impl Iterator<Item = ListedMember> {
        self.places(row).map(|place| {
            let member = &self.members[place];
            let checksums = self.first_checksums.binary_search_by_key(&place, |&(member, _)| member);
            ListedMember {
                extension: self.extensions[member.extension as usize].clone(),
                entry: member.entry(),
                first_checksum: checksums.map_or(0, |at| self.first_checksums[at].1),
            }
        })
    }

    /// Returns the range of a sample's members with their headers and padding, as far as the page can tell.
    #[inline]
    pub fn extent(&self, row: usize) -> Range<u64> {
        let places = self.places(row);
        let first = self.members[places.start].offset;
        let previous_end = places.start.checked_sub(1).map(|before| self.members[before].padded_end());
        let start = previous_end.filter(|&end| end <= first && first - end <= MAX_HEADERS);
        start.unwrap_or(first.saturating_sub(BLOCK as u64))..self.members[places.end - 1].padded_end()
    }

    /// Starts to bring the records of these rows into the CPU's cache.
    ///
    /// Each record is reached through several pointers. Following one pointer for all rows at a time lets their cache
    /// misses overlap.
    pub fn prefetch(rows: &[(&Self, usize)]) {
        rows.iter().for_each(|&(page, _)| cpu::prefetch(std::slice::from_ref(page)));
        for &(page, row) in rows {
            cpu::prefetch(&page.starts[row..row + 2]);
            cpu::prefetch(&page.extensions);
        }
        for &(page, row) in rows {
            let places = page.places(row);
            cpu::prefetch(&page.members[places.start.saturating_sub(1)..places.end]);
            cpu::prefetch(page.key(row));
            page.extensions
                .iter()
                .take(places.len())
                .for_each(|extension| cpu::prefetch(extension.as_bytes()));
        }
    }

    pub fn memory(&self) -> usize {
        let lists = size_of_val(&self.starts[..]) + size_of_val(&self.members[..]);
        lists + self.keys.len() + size_of_val(&self.first_checksums[..])
    }
}

/// Collects the blocks of members, and the block checksums.
#[derive(Default)]
pub(super) struct MemberBlocks {
    blocks: Vec<Vec<u8>>,
    checksums: Vec<u8>,
    open: OpenBlock,
}

#[derive(Default)]
struct OpenBlock {
    extensions: HashMap<String, u64>,
    names: Vec<u8>,
    records: Vec<u8>,
    samples: u64,
    previous_end: u64,
}

impl OpenBlock {
    fn extension_number(&mut self, extension: &str) -> u64 {
        if let Some(&number) = self.extensions.get(extension) {
            return number;
        }
        let number = self.extensions.len() as u64;
        wire::put_string(&mut self.names, extension.as_bytes());
        self.extensions.insert(extension.into(), number);
        number
    }
}

impl MemberBlocks {
    /// Adds a sample that begins at `start` in the shard.
    pub fn push(&mut self, sample: &DescribedSample, start: u64) {
        let open = &mut self.open;
        wire::put_string(&mut open.records, &sample.key);
        wire::put_number(&mut open.records, sample.members.len() as u64);
        for member in &sample.members {
            let Entry { offset, length, crc } = member.entry;
            let extension = open.extension_number(&member.extension);
            wire::put_number(&mut open.records, extension);
            wire::put_number(&mut open.records, start + offset - open.previous_end);
            wire::put_number(&mut open.records, length);
            open.records.extend(crc.to_le_bytes());
            open.previous_end = start + offset + length;
            if has_block_checksums(length) {
                wire::put_number(&mut open.records, (self.checksums.len() / CHECKSUM) as u64);
                // Each block's checksum is mixed with the member's own. That ties it to this data, because a few are read
                // without the rest.
                self.checksums.extend(member.block_checksums.iter().flat_map(|it| (it ^ crc).to_le_bytes()));
            }
        }
        open.samples += 1;
        if open.samples == BLOCK_ENTRIES {
            self.end_block();
        }
    }

    fn end_block(&mut self) {
        let open = std::mem::take(&mut self.open);
        let mut block = Vec::new();
        wire::put_number(&mut block, open.extensions.len() as u64);
        block.extend(open.names);
        block.extend(open.records);
        self.blocks.push(block);
    }

    /// Adds the directory, the block checksums and the blocks, and says where the checksums end.
    pub fn write(mut self, shard: &Summary, index: &mut Vec<u8>) -> u64 {
        if self.open.samples > 0 {
            self.end_block();
        }
        let checksums_end = shard.block_checksums_start() + (self.checksums.len() + CHECKSUM) as u64;
        let mut offset = checksums_end;
        index.extend(offset.to_le_bytes());
        for block in &self.blocks {
            offset += (block.len() + CHECKSUM) as u64;
            index.extend(offset.to_le_bytes());
        }
        index.extend_from_slice(&self.checksums);
        index.extend(shard.checksum(0, &self.checksums));
        for (number, block) in (0..).zip(&self.blocks) {
            index.extend_from_slice(block);
            index.extend(shard.checksum(number, block));
        }
        checksums_end
    }
}
