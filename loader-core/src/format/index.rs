//! The index beside each shard: where each sample is, and its CRC32C.
//!
//! Entries come in blocks that each carry a checksum tied to the shard's digest. A reader can thus
//! load and trust the few blocks that it needs, and its memory does not grow with the dataset.

use std::io::BufRead;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::scan::Scanner;
use super::{Digest, Digester, array, crc32c};
use crate::{Result, ensure};

/// What is added to a shard's name. Other tools already use `.idx`.
pub const SUFFIX: &str = ".slx";
pub const HEADER: usize = 64;
pub const BLOCK_ENTRIES: u64 = 256;
const MAGIC: &[u8; 8] = b"SHRDLIDX";
const VERSION: u32 = 1;
const ENTRY: usize = 20;
const BLOCK: u64 = BLOCK_ENTRIES * ENTRY as u64 + 4;
const MEND: &str = "run `shardtool index --overwrite` on shards that you trust";

/// A sample's place in its shard, headers and padding included.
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
}

impl Summary {
    /// Reads an index's header.
    pub fn decode(index: &[u8]) -> Result<Self> {
        ensure!(index.len() >= HEADER && index.starts_with(MAGIC), Data, "it is not an index; {MEND}");
        let whole = crc32c(&index[..HEADER - 4]) == u32::from_le_bytes(array(index, HEADER - 4));
        ensure!(whole, Data, "the index is damaged; {MEND}");
        let version = u32::from_le_bytes(array(index, 8));
        ensure!(version == VERSION, Data, "the index has format version {version}; upgrade Shardline");
        let summary = Self {
            size: u64::from_le_bytes(array(index, 16)),
            samples: u64::from_le_bytes(array(index, 24)),
            digest: Digest(u128::from_le_bytes(array(index, 32))),
        };
        ensure!(summary.is_possible(), Data, "the index is damaged; {MEND}");
        Ok(summary)
    }

    /// Whether a tar could have these figures, which keeps all arithmetic on them in range.
    pub fn is_possible(&self) -> bool {
        self.size < 1 << 50 && self.samples <= self.size / 512
    }

    pub fn blocks(&self) -> u64 {
        self.samples.div_ceil(BLOCK_ENTRIES)
    }

    /// The length of the index without any later columns.
    pub fn index_length(&self) -> u64 {
        HEADER as u64 + self.samples * ENTRY as u64 + self.blocks() * 4
    }

    /// Where these blocks are in the index.
    pub fn block_bytes(&self, blocks: Range<u64>) -> Range<u64> {
        let at = |block: u64| (HEADER as u64 + block * BLOCK).min(self.index_length());
        at(blocks.start)..at(blocks.end)
    }

    /// Reads the bytes at [`block_bytes`](Self::block_bytes).
    pub fn decode_blocks(&self, blocks: Range<u64>, bytes: &[u8]) -> Result<Vec<Entry>> {
        let expected = self.block_bytes(blocks.clone());
        ensure!(bytes.len() as u64 == expected.end - expected.start, Data, "the index is cut short; {MEND}");
        let mut entries = Vec::with_capacity(bytes.len() / ENTRY);
        for (number, block) in blocks.zip(bytes.chunks(BLOCK as usize)) {
            let (body, stored) = block.split_at(block.len() - 4);
            let right = self.block_checksum(number, body) == u32::from_le_bytes(array(stored, 0));
            ensure!(
                right,
                Data,
                "the index is damaged, or was made for other data than the manifest lists; {MEND}"
            );
            entries.extend(body.chunks_exact(ENTRY).map(|entry| Entry {
                offset: u64::from_le_bytes(array(entry, 0)),
                length: u64::from_le_bytes(array(entry, 8)),
                crc: u32::from_le_bytes(array(entry, 16)),
            }));
        }
        let inside = |entry: &Entry| {
            entry.length > 0 && entry.offset <= self.size && entry.length <= self.size - entry.offset
        };
        ensure!(entries.iter().all(inside), Data, "the index points outside its shard; {MEND}");
        Ok(entries)
    }

    /// Reads all the entries of a whole index, which may have later columns after them.
    pub fn decode_entries(&self, index: &[u8]) -> Result<Vec<Entry>> {
        self.decode_blocks(
            0..self.blocks(),
            index.get(HEADER..self.index_length() as usize).unwrap_or_default(),
        )
    }

    fn block_checksum(&self, number: u64, body: &[u8]) -> u32 {
        crc32c(body) ^ self.digest.0 as u32 ^ number as u32
    }
}

/// Collects a shard's entries.
#[derive(Default)]
pub struct Builder(Vec<u8>);

/// A whole index.
pub struct Index {
    pub summary: Summary,
    pub bytes: Vec<u8>,
}

impl Builder {
    pub fn push(&mut self, entry: Entry) {
        self.0.extend(entry.offset.to_le_bytes());
        self.0.extend(entry.length.to_le_bytes());
        self.0.extend(entry.crc.to_le_bytes());
    }

    /// The index of a shard of `size` bytes.
    pub fn finish(self, size: u64) -> Index {
        let digest = Digester::default().number(size).bytes(&self.0).finish();
        let summary = Summary { size, samples: (self.0.len() / ENTRY) as u64, digest };
        let mut bytes = Vec::with_capacity(summary.index_length() as usize);
        bytes.extend(MAGIC);
        bytes.extend(u64::from(VERSION).to_le_bytes());
        bytes.extend(size.to_le_bytes());
        bytes.extend(summary.samples.to_le_bytes());
        bytes.extend(digest.0.to_le_bytes());
        bytes.resize(HEADER - 4, 0);
        bytes.extend(crc32c(&bytes).to_le_bytes());
        for (number, body) in (0..).zip(self.0.chunks(BLOCK as usize - 4)) {
            bytes.extend_from_slice(body);
            bytes.extend(summary.block_checksum(number, body).to_le_bytes());
        }
        Index { summary, bytes }
    }
}

/// Indexes a plain tar, and counts its stray members.
pub fn build(tar: impl BufRead) -> Result<(Index, u64)> {
    let (mut scanner, mut builder) = (Scanner::new(tar, None), Builder::default());
    while let Some(sample) = scanner.sample()? {
        builder.push(sample.entry);
    }
    Ok((builder.finish(scanner.offset()), scanner.strays))
}
