//! An array of which many rows each take a part, and what is known of it so far.
//!
//! The index has a checksum for each block of 64 KiB, and a row may need 4 KB. So the first read from a block checks all
//! of it, and notes a checksum for each of its slices. Later reads copy and check only the slices that they need.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use loader_base::stats::Meter;
use loader_base::{Error, Result, ensure, error, text};
use loader_format::index::members::ListedMember;
use loader_format::index::{CHECKED_BLOCK, Entry, has_block_checksums};
use loader_format::npy::Vector;
use loader_format::slices;

use super::direct;
use crate::dataset::{Place, Shard};

/// The memory that knowing a member takes, beside that of its blocks.
const MEMBER_BYTES: usize = 300;

pub struct ArrayMember {
    pub shard: Arc<Shard>,
    /// The ordinal of its sample's [`Place`].
    pub ordinal: u64,
    key: Box<[u8]>,
    listed: ListedMember,
    /// The number of elements that it must have.
    length: u64,
    layout: Option<(u64, u64)>,
    header: OnceLock<Vector>,
    /// A member that has no block checksums is one block.
    blocks: Box<[Block]>,
    /// Counts the memory that it takes, together with other members.
    memory: Arc<AtomicU64>,
}

struct Block {
    checksum: u32,
    slices: OnceLock<Box<[u32]>>,
}

impl ArrayMember {
    /// Describes a member in this part of the sample at `place`. Call [`load_checksums`](Self::load_checksums) before
    /// reading it.
    pub fn new(
        place: Place<'_>,
        part: usize,
        key: &[u8],
        listed: &ListedMember,
        length: u64,
        memory: &Arc<AtomicU64>,
    ) -> Self {
        memory.fetch_add(MEMBER_BYTES as u64, Relaxed);
        let (header, size) = (listed.entry.length % length, listed.entry.length / length);
        Self {
            layout: (matches!(size, 1 | 2 | 4 | 8) && (1..=CHECKED_BLOCK).contains(&header))
                .then_some((header, size)),
            shard: place.shard_of_part(part).clone(),
            ordinal: place.ordinal,
            key: key.into(),
            listed: listed.clone(),
            length,
            header: OnceLock::new(),
            blocks: [Block { checksum: listed.entry.crc, slices: OnceLock::new() }].into(),
            memory: memory.clone(),
        }
    }

    /// Reads the block checksums of those members that have any, with the requests side by side.
    pub(crate) fn load_checksums(members: &mut [Result<Self>], meter: &Arc<Meter>) -> Result<()> {
        let is_large = |member: &Self| has_block_checksums(member.entry().length);
        let request = |Self { shard, listed, .. }: &'_ Self| {
            listed.checksum_bytes(&shard.summary, 0..listed.entry.length.div_ceil(CHECKED_BLOCK))
        };
        let requests: Vec<_> = members
            .iter()
            .flatten()
            .filter(|it| is_large(it))
            .map(|it| (&it.shard.index, request(it)))
            .collect();
        let answers = direct::read_ranges(&requests, meter)?;
        for (outcome, answer) in members.iter_mut().filter(|it| it.as_ref().is_ok_and(is_large)).zip(answers)
        {
            let Ok(member) = outcome else { continue };
            match answer {
                Ok(bytes) => {
                    let checksums = member.listed.decode_checksums(&bytes).into_iter();
                    member.blocks =
                        checksums.map(|checksum| Block { checksum, slices: OnceLock::new() }).collect();
                    member.memory.fetch_add(size_of_val(&*member.blocks) as u64, Relaxed);
                }
                Err(error) => *outcome = Err(member.shard.index_error(error)),
            }
        }
        Ok(())
    }

    pub fn entry(&self) -> Entry {
        self.listed.entry
    }

    pub(super) fn key(&self) -> &[u8] {
        &self.key
    }

    pub(crate) fn is_header_known(&self) -> bool {
        self.header.get().is_some()
    }

    /// Returns the sizes of its header and of an element, if they follow from its size and its length.
    ///
    /// They do if the header has fewer bytes than the array has elements. The header itself must then confirm them.
    #[inline]
    pub(crate) fn likely_layout(&self) -> Option<(u64, u64)> {
        self.layout
    }

    #[inline]
    fn block_size(&self) -> u64 {
        if self.blocks.len() > 1 { CHECKED_BLOCK } else { self.entry().length }
    }

    /// Returns each block that has any of these bytes of the member, and the place of those bytes in it.
    #[inline]
    pub(crate) fn blocks_under(&self, bytes: Range<u64>) -> impl Iterator<Item = (Entry, Range<u32>)> {
        let (size, whole) = (self.block_size(), self.entry());
        (bytes.start / size..bytes.end.div_ceil(size)).map(move |number| {
            let (start, end) = (number * size, whole.length.min((number + 1) * size));
            let block = Entry {
                offset: whole.offset + start,
                length: end - start,
                crc: self.blocks[number as usize].checksum,
            };
            (block, (bytes.start.max(start) - start) as u32..(bytes.end.min(end) - start) as u32)
        })
    }

    #[inline]
    fn block(&self, entry: &Entry) -> &Block {
        &self.blocks[((entry.offset - self.entry().offset) / CHECKED_BLOCK) as usize]
    }

    /// Returns the checksums of a block's slices, if the block has been checked.
    #[inline]
    pub(super) fn slices_of(&self, block: &Entry) -> Option<&[u32]> {
        self.block(block).slices.get().map(|slices| &**slices)
    }

    /// Checks a whole block, whose slices have these checksums. If it is intact, this notes them.
    pub(super) fn check_block(&self, block: &Entry, bytes: &[u8], sums: &[u32]) -> bool {
        let is_intact = slices::checksum_of_block(bytes, sums) == block.crc;
        if is_intact {
            self.memory.fetch_add(size_of_val(sums) as u64, Relaxed);
            self.block(block).slices.get_or_init(|| sums.into());
        }
        is_intact
    }

    /// Returns what its header says. `head` is the start of the member, and is only needed until the header is known.
    #[inline]
    pub(super) fn header(&self, head: &[u8]) -> Result<Vector> {
        if let Some(&header) = self.header.get() {
            return Ok(header);
        }
        let header = Vector::parse(head, self.entry().length).map_err(|error| self.at(error))?;
        self.check_length(header.length).map_err(|error| self.at(error))?;
        Ok(*self.header.get_or_init(|| header))
    }

    /// Returns the header for a part that was planned by [`likely_layout`](Self::likely_layout), and confirms that layout.
    #[inline]
    pub(super) fn header_for_part(&self, head: &[u8]) -> Result<Vector> {
        let header = self.header(head)?;
        match self.layout == Some((header.start, header.dtype.size() as u64)) {
            true => Ok(header),
            false => {
                Err(self
                    .at(error!(Sample, "its header takes {} bytes; save it again with numpy", header.start)))
            }
        }
    }

    fn check_length(&self, found: u64) -> Result<()> {
        let wanted = self.length;
        ensure!(
            found == wanted,
            Sample,
            "it has {found} elements, but the tokens have {wanted}; only arrays as long as the tokens can follow their cuts"
        );
        Ok(())
    }

    /// Reads these bytes of a block from the source itself, after their checksum was found to be wrong.
    #[cold]
    pub(super) fn read_again(&self, block: &Entry, part: &Range<u32>, meter: &Arc<Meter>) -> Result<Vec<u8>> {
        let mut file =
            super::MemberFile::new(self.shard.clone(), &self.key, self.listed.clone(), meter.clone());
        let start = block.offset - self.entry().offset + u64::from(part.start);
        Ok(file.read_at(start, part.len() as u64).map_err(|error| self.at(error))?.to_vec())
    }

    /// Says that an error is about this member.
    pub(super) fn at(&self, error: Error) -> Error {
        let (shard, key) = (self.shard.location(), text::name(&self.key));
        error.at(format_args!("{shard}, sample {key:?}, {}", self.listed.extension))
    }
}
