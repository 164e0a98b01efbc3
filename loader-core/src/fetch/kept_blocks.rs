//! Blocks that one window has fetched, kept for the rows of the next windows that need other parts of them.

use std::ops::Range;
use std::sync::Arc;

use loader_base::text;
use loader_format::index::Entry;
use lru::LruCache;

use super::budget::Piece;
use crate::dataset::Shard;

/// A warning is given once this many times more has been fetched than the rows needed, and than the budget holds.
const WASTEFUL_FACTOR: u64 = 4;

/// A shard's id, and the offset of a block in it.
type BlockKey = (u64, u64);

struct KeptBlock {
    piece: Arc<Piece>,
    bytes: u64,
}

pub struct KeptBlocks {
    limit: u64,
    blocks: LruCache<BlockKey, KeptBlock, foldhash::fast::RandomState>,
    bytes: u64,
    /// The blocks that the present window fetches, each after the last step that needs it.
    offered: Vec<(u32, BlockKey, KeptBlock)>,
    /// The bytes that have been asked of stores with no cache in front, and those that the rows needed of them.
    fetched: u64,
    needed: u64,
    has_warned: bool,
}

impl KeptBlocks {
    pub fn new(limit: u64) -> Self {
        let blocks = LruCache::unbounded_with_hasher(Default::default());
        Self { limit, blocks, bytes: 0, offered: Vec::new(), fetched: 0, needed: 0, has_warned: false }
    }

    /// Returns the piece that holds a block of which a row needs so many bytes, if an earlier window has fetched it.
    pub fn find(&mut self, shard: &Shard, block: &Entry, needed: u64) -> Option<Arc<Piece>> {
        self.needed += needed;
        self.blocks.get(&(shard.id, block.offset)).map(|kept| kept.piece.clone())
    }

    /// Notes a block that the present window fetches, and needs until this step.
    pub(crate) fn offer(&mut self, shard: &Shard, block: Range<u64>, last_step: u32, piece: &Arc<Piece>) {
        let bytes = block.end - block.start;
        self.fetched += if shard.data.is_plain_remote() { bytes } else { 0 };
        self.offered.push((last_step, (shard.id, block.start), KeptBlock { piece: piece.clone(), bytes }));
    }

    /// Keeps the blocks that are needed last, since the next window goes on where this one ends.
    pub(crate) fn end_window(&mut self, budget: u64) {
        self.offered.sort_unstable_by_key(|&(last_step, ..)| std::cmp::Reverse(last_step));
        let mut room = Some(self.limit);
        let mut chosen = std::mem::take(&mut self.offered);
        chosen.retain(|(_, _, block)| {
            room = room.and_then(|room| room.checked_sub(block.bytes));
            room.is_some()
        });
        for (_, key, block) in chosen.into_iter().rev() {
            block.piece.keep();
            self.bytes += block.bytes;
            self.bytes -= self.blocks.put(key, block).map_or(0, |replaced| replaced.bytes);
        }
        while self.bytes > self.limit
            && let Some((_, oldest)) = self.blocks.pop_lru()
        {
            self.bytes -= oldest.bytes;
        }
        if self.fetched > WASTEFUL_FACTOR * self.needed.max(budget)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log::warn!(
                "{} were fetched for rows of {}, since memory cannot hold all the places that are being read; raise \
                 memory=, or open the dataset with cache=",
                text::size(self.fetched),
                text::size(self.needed)
            );
        }
    }
}
