//! The index beside each shard: where each sample and member is, their checksums, and built-in columns.
//!
//! It begins with the samples' entries, which are all that version 1 has. Version 2 adds [`members`], [`tables`] and
//! [`columns`] after them. Every piece carries a checksum tied to the shard's digest. A reader can thus load
//! and trust the few pieces that it needs, and its memory does not grow with the dataset.

mod builder;
pub mod columns;
pub mod members;
pub mod tables;
pub mod wire;

use std::ops::Range;

use loader_base::{Error, Result, ensure, error};
use serde::{Deserialize, Serialize};

pub use self::builder::{Builder, Index, IndexedShard, build};
use self::columns::Contents;
use self::members::MemberPage;
pub use self::members::{CHECKED_BLOCK, has_block_checksums};
use super::{Digest, array, crc32c};

/// The suffix that is added to a shard's name. It is not `.idx`, because other tools already use that.
pub const SUFFIX: &str = ".slx";
pub const HEADER: usize = 64;
pub const BLOCK_ENTRIES: u64 = 256;
const MAGIC: &[u8; 8] = b"SHRDLIDX";
pub const VERSION: u32 = 2;
/// The most that is read of an index in one piece.
pub(crate) const MAX_PIECE: u64 = 1 << 30;
/// The bytes of the checksum that follows each piece.
pub(crate) const PIECE_CHECKSUM: u64 = 4;
const MAX_SIZE: u64 = 1 << 40;
/// This limits the samples of a shard, because a column takes memory for each of them.
const MAX_SAMPLES: u64 = 1 << 28;
const ENTRY: usize = 20;
const BLOCK: u64 = BLOCK_ENTRIES * ENTRY as u64 + 4;
const REINDEX: &str = "run `shardtool index --overwrite` on shards that you trust";

pub fn damaged() -> Error {
    error!(
        Data,
        "the index is damaged, or was made for other data than the manifest lists; open the dataset again if it was \
         overwritten, or {REINDEX}"
    )
}

/// A place in a shard: of a sample with its headers and padding, or of one member's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub offset: u64,
    pub length: u64,
    pub crc: u32,
}

impl Entry {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.length
    }
}

/// What the manifest and the index both say of a shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub size: u64,
    pub samples: u64,
    pub digest: Digest,
    /// The size of its index, unless that has version 1.
    pub index_size: Option<u64>,
}

impl Summary {
    /// Reads an index's header.
    pub fn decode(index: &[u8]) -> Result<Self> {
        ensure!(index.len() >= HEADER && index.starts_with(MAGIC), Data, "it is not an index; {REINDEX}");
        let whole = crc32c(&index[..HEADER - 4]) == u32::from_le_bytes(array(index, HEADER - 4));
        ensure!(whole, Data, "the index is damaged; {REINDEX}");
        let version = u32::from_le_bytes(array(index, 8));
        ensure!(
            (1..=VERSION).contains(&version),
            Data,
            "the index has format version {version}; upgrade Shardline"
        );
        let summary = Self {
            size: u64::from_le_bytes(array(index, 16)),
            samples: u64::from_le_bytes(array(index, 24)),
            digest: Digest(u128::from_le_bytes(array(index, 32))),
            index_size: (version > 1).then(|| u64::from_le_bytes(array(index, 48))),
        };
        ensure!(summary.is_possible(), Data, "the index is damaged; {REINDEX}");
        Ok(summary)
    }

    /// Returns whether a tar could have these figures, which keeps all arithmetic on them in range.
    pub fn is_possible(&self) -> bool {
        let fits =
            |size| self.samples <= MAX_SAMPLES && (self.block_checksums_start()..MAX_SIZE).contains(&size);
        self.size < 1 << 50 && self.samples <= self.size / 512 && self.index_size.is_none_or(fits)
    }

    pub fn blocks(&self) -> u64 {
        self.samples.div_ceil(BLOCK_ENTRIES)
    }

    /// Returns the length of the whole index.
    pub fn index_length(&self) -> u64 {
        self.index_size.unwrap_or(self.entries_end())
    }

    fn entries_end(&self) -> u64 {
        HEADER as u64 + self.samples * ENTRY as u64 + self.blocks() * 4
    }

    /// Returns where these blocks are in the index.
    pub fn block_bytes(&self, blocks: Range<u64>) -> Range<u64> {
        let at = |block: u64| (HEADER as u64 + block * BLOCK).min(self.entries_end());
        at(blocks.start)..at(blocks.end)
    }

    /// Reads the bytes at [`block_bytes`](Self::block_bytes).
    pub fn decode_blocks(&self, blocks: Range<u64>, bytes: &[u8]) -> Result<Vec<Entry>> {
        let expected = self.block_bytes(blocks.clone());
        ensure!(
            bytes.len() as u64 == expected.end - expected.start,
            Data,
            "the index is cut short; {REINDEX}"
        );
        let mut entries = Vec::with_capacity(bytes.len() / ENTRY);
        for (number, block) in blocks.zip(bytes.chunks(BLOCK as usize)) {
            let body = self.checked(number, block)?;
            entries.extend(body.chunks_exact(ENTRY).map(|entry| Entry {
                offset: u64::from_le_bytes(array(entry, 0)),
                length: u64::from_le_bytes(array(entry, 8)),
                crc: u32::from_le_bytes(array(entry, 16)),
            }));
        }
        let inside = |entry: &Entry| {
            entry.length > 0 && entry.offset <= self.size && entry.length <= self.size - entry.offset
        };
        ensure!(entries.iter().all(inside), Data, "the index points outside its shard; {REINDEX}");
        Ok(entries)
    }

    /// Reads all the entries of a whole index.
    pub fn decode_entries(&self, index: &[u8]) -> Result<Vec<Entry>> {
        self.decode_blocks(
            0..self.blocks(),
            index.get(HEADER..self.entries_end() as usize).unwrap_or_default(),
        )
    }

    /// Checks all of a whole index, and gives the list of its columns unless it has version 1.
    pub fn check(&self, index: &[u8]) -> Result<Option<Contents>> {
        self.decode_entries(index)?;
        let Some(size) = self.index_size else { return Ok(None) };
        let piece =
            |range: Range<u64>| index.get(range.start as usize..range.end as usize).ok_or_else(damaged);
        for block in 0..self.blocks() {
            let directory = piece(self.directory_bytes(block..block + 1))?;
            let bytes = [directory, piece(self.member_bytes(directory)?)?].concat();
            MemberPage::decode(self, block..block + 1, &bytes)?;
        }
        let contents = Contents::decode(self, piece(0..size)?)?;
        self.checked(0, piece(self.block_checksums_start()..contents.block_checksums_end)?)?;
        for column in &contents.columns {
            column.decode(self, piece(column.bytes.clone())?)?;
        }
        contents.tables.clone().map_or(Ok(()), |directory| self.check_tables(directory, index))?;
        Ok(Some(contents))
    }

    /// Returns the checksum that follows a piece of the index. `number` tells pieces of one kind apart.
    fn checksum(&self, number: u64, body: &[u8]) -> [u8; 4] {
        (crc32c(body) ^ self.digest.0 as u32 ^ number as u32).to_le_bytes()
    }

    /// Returns a piece without its checksum, if that is right.
    fn checked<'a>(&self, number: u64, piece: &'a [u8]) -> Result<&'a [u8]> {
        let (body, stored) = piece.split_last_chunk().ok_or_else(damaged)?;
        (self.checksum(number, body) == *stored).then_some(body).ok_or_else(damaged)
    }
}
