//! Loads the seek tables of many members from their indexes, with the requests side by side.
//!
//! Finding a part of a recording takes several pieces, each of which says where the next is. So a caller writes how one
//! row is looked up, and [`Tables::settle`] repeats that for all rows until no piece is lacking.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::memory::share;
use loader_base::stats::Meter;
use loader_base::{Error, Result, parallel};
use loader_format::index::{Entry, tables};
use loader_format::seek::{Chunk, Head};

use super::direct;
use crate::dataset::{Shard, shard_columns};
use crate::rows::RowCache;
use crate::sized_lru::SizedLru;

/// The share of the memory for reading that pieces may take while they are kept for later rows.
const KEPT_FRACTION: f64 = 0.05;

/// A piece of an index, checked and without its checksum.
pub type Piece = Arc<[u8]>;

/// Why a lookup has not finished.
pub enum Stop {
    /// It needs a piece, which has been noted.
    Lacking,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

#[derive(Default)]
pub struct Tables {
    kept: SizedLru<Piece>,
    /// The pieces that the present rows have loaded, by their shard and their offset. These are never dropped early.
    held: HashMap<(u64, u64), Result<Piece>>,
    lacking: Vec<(Arc<Shard>, Range<u64>)>,
    /// Where the directory of each shard is, if it has one.
    directories: HashMap<u64, Result<Option<Range<u64>>>>,
    lacking_directories: HashMap<u64, Arc<Shard>>,
}

impl Tables {
    /// Returns what `look_up` gives for each number under `count`, once all that it needs has been loaded.
    pub fn settle<T>(
        cache: &mut RowCache,
        count: usize,
        mut look_up: impl FnMut(&mut Self, usize) -> Result<T, Stop>,
    ) -> Result<Vec<Result<T>>> {
        let (tables, limit) = (cache.state.get::<Self>(), share(KEPT_FRACTION, cache.memory));
        let mut outcomes: Vec<Option<Result<T>>> = std::iter::repeat_with(|| None).take(count).collect();
        let mut loaded = Ok(());
        while loaded.is_ok() && outcomes.iter().any(Option::is_none) {
            for (at, outcome) in outcomes.iter_mut().enumerate().filter(|(_, outcome)| outcome.is_none()) {
                *outcome = match look_up(tables, at) {
                    Ok(found) => Some(Ok(found)),
                    Err(Stop::Failed(error)) => Some(Err(error)),
                    Err(Stop::Lacking) => None,
                };
            }
            loaded = tables.load_directories(&cache.meter).and_then(|()| tables.load_pieces(&cache.meter));
        }
        for (key, piece) in std::mem::take(&mut tables.held) {
            piece.into_iter().for_each(|piece| tables.kept.insert(key, piece.clone(), piece.len(), limit));
        }
        tables.directories.retain(|_, found| found.is_ok());
        loaded.map(|()| outcomes.into_iter().flatten().collect())
    }

    fn piece(&mut self, shard: &Arc<Shard>, range: Range<u64>) -> Result<Piece, Stop> {
        let key = (shard.id, range.start);
        if let Some(piece) = self.held.get(&key).cloned().or_else(|| self.kept.get(key).cloned().map(Ok)) {
            return Ok(piece?);
        }
        shard.summary.check_piece_range(&range).map_err(|error| shard.index_error(error))?;
        self.lacking.push((shard.clone(), range));
        Err(Stop::Lacking)
    }

    /// Returns where the head of a member's table ends in the index and its bytes, if the member has a table.
    pub fn head(&mut self, shard: &Arc<Shard>, member: Entry) -> Result<Option<(u64, Piece)>, Stop> {
        let Some(directory) = self.directories.get(&shard.id).cloned() else {
            self.lacking_directories.insert(shard.id, shard.clone());
            return Err(Stop::Lacking);
        };
        let Some(directory) = directory? else { return Ok(None) };
        let Some(head) = tables::find(&self.piece(shard, directory)?, member.offset) else { return Ok(None) };
        Ok(Some((head.end, self.piece(shard, head)?)))
    }

    /// Returns the chunks with these numbers of a table whose head ends at `head_end`.
    pub fn chunks(
        &mut self,
        (shard, member): (&Arc<Shard>, Entry),
        (head_end, head): (u64, &Head<'_>),
        numbers: impl Iterator<Item = usize>,
    ) -> Result<Vec<Chunk>, Stop> {
        let mut chunk = |number: usize| -> Result<Chunk, Stop> {
            let bytes = &head.chunks[number].bytes;
            let decoded = match head.inline {
                Some(piece) => Chunk::decode(piece, member.length),
                None => {
                    let range = head_end.saturating_add(bytes.start)..head_end.saturating_add(bytes.end);
                    Chunk::decode(&self.piece(shard, range)?, member.length)
                }
            };
            Ok(decoded.map_err(|error| shard.index_error(error))?)
        };
        // Every chunk is asked for before the first that is lacking stops the lookup.
        numbers.map(&mut chunk).collect::<Vec<_>>().into_iter().collect()
    }

    fn load_directories(&mut self, meter: &Arc<Meter>) -> Result<()> {
        if self.lacking_directories.is_empty() {
            return Ok(());
        }
        let shards = std::mem::take(&mut self.lacking_directories);
        let threads = parallel::read_threads(shards.values().all(|shard| shard.index.is_plain_file()));
        let locate = |(id, shard): (u64, Arc<Shard>)| {
            let contents =
                || shard_columns::contents(&shard.summary, |range| shard.index.read_blocking(range, meter));
            let found = shard.once_more_if_damaged(|| contents().map_err(|error| shard.index_error(error)));
            Ok((id, found.map(|contents| contents.tables)))
        };
        self.directories.extend(parallel::map(shards, threads, locate)?);
        Ok(())
    }

    fn load_pieces(&mut self, meter: &Arc<Meter>) -> Result<()> {
        let mut lacking = std::mem::take(&mut self.lacking);
        lacking.sort_unstable_by_key(|(shard, range)| (shard.id, range.start));
        lacking.dedup_by_key(|(shard, range)| (shard.id, range.start));
        let ranges: Vec<_> = lacking.iter().map(|(shard, range)| (&shard.index, range.clone())).collect();
        for ((shard, range), bytes) in lacking.iter().zip(direct::read_ranges(&ranges, meter)?) {
            let check = |bytes: Result<Vec<u8>>| {
                let piece =
                    bytes.and_then(|bytes| shard.summary.table_piece(range.start, &bytes).map(Piece::from));
                piece.map_err(|error| shard.index_error(error))
            };
            let again = || check(shard.index.read_blocking(range.clone(), meter));
            self.held
                .insert((shard.id, range.start), check(bytes).or_else(|_| shard.once_more_if_damaged(again)));
        }
        Ok(())
    }
}
