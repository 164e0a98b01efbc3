//! Rows of whole documents: best fit, longest first, within each group. Saved states depend on every step here.
//!
//! A group is the documents that begin in one stretch of the corpus, so it can be found without the others.

use std::cmp::Reverse;
use std::ops::Range;

use loader_base::random::{Key, Purpose};
use serde::Deserialize;

use super::RowOptions;
use super::documents::Document;
use super::layout::{DocumentPiece, Layout};

/// A group has about as many tokens as this many rows. Larger groups fill their rows better, but take more memory.
pub(crate) const GROUP_ROWS: u64 = 256;
/// The order takes a group to have 1 MiB, so that a run holds several however long the rows are.
pub(crate) const NOMINAL_ROW_BYTES: u64 = (1 << 20) / GROUP_ROWS;
/// Under `regroup`, a piece is sorted as if it were longer by up to one part in this many. Strict order would pair the
/// same documents again wherever they share a group.
pub(crate) const JITTER_DIVISOR: u64 = 8;

/// What becomes of a document that is longer than a row.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TooLong {
    Split = 0,
    Truncate = 1,
    Drop = 2,
    Raise = 3,
}

pub struct Packing {
    pub length: u64,
    pub too_long: TooLong,
    multiple_of: u32,
    key: Key,
    is_regrouped: bool,
    /// The first group is this many tokens short, which moves the start of every later group.
    shift: u64,
    tokens: u64,
}

impl Packing {
    pub fn new(tokens: u64, options: &RowOptions, too_long: TooLong) -> Self {
        let (length, regroup, multiple_of) = (options.length, options.regroup, options.multiple_of() as u32);
        let key = Key::new(regroup, 0, Purpose::Regroup);
        let shift = if regroup == 0 { 0 } else { key.generator().below(GROUP_ROWS * length) };
        Self { length, too_long, multiple_of, key, is_regrouped: regroup != 0, shift, tokens }
    }

    pub fn groups(&self) -> u64 {
        (self.tokens + self.shift).div_ceil(GROUP_ROWS * self.length)
    }

    pub fn tokens_of(&self, group: u64) -> Range<u64> {
        let bound = |group: u64| (group * GROUP_ROWS * self.length).saturating_sub(self.shift);
        bound(group)..self.tokens.min(bound(group + 1))
    }

    /// Returns the pieces that begin in the group's stretch, longest first.
    pub fn pieces(&self, group: u64, documents: &[Document]) -> Vec<DocumentPiece> {
        let stretch = self.tokens_of(group);
        let mut pieces = Vec::with_capacity(documents.len());
        for (place, Document { tokens, .. }) in documents.iter().enumerate() {
            let kept = match self.too_long {
                TooLong::Truncate => tokens.start..tokens.end.min(tokens.start + self.length),
                TooLong::Drop if tokens.end - tokens.start > self.length => continue,
                TooLong::Split | TooLong::Drop | TooLong::Raise => tokens.clone(),
            };
            let mut start =
                kept.start + stretch.start.saturating_sub(kept.start).next_multiple_of(self.length);
            while start < kept.end.min(stretch.end) {
                pieces.push(DocumentPiece::new(place, start..kept.end.min(start + self.length)));
                start += self.length;
            }
        }
        pieces.sort_unstable_by_key(|piece| (Reverse(self.sorted_length(piece)), piece.start));
        pieces
    }

    fn sorted_length(&self, piece: &DocumentPiece) -> u64 {
        let length = u64::from(piece.length);
        match self.is_regrouped {
            true => length + self.key.with(piece.start).generator().below(length / JITTER_DIVISOR + 1),
            false => length,
        }
    }

    /// Tells `place` the row of each piece, and gives the number of rows.
    pub(crate) fn best_fit(
        &self,
        pieces: &[DocumentPiece],
        mut place: impl FnMut(usize, DocumentPiece),
    ) -> usize {
        // This holds the free space and the number of each row, sorted by free space.
        let mut rooms: Vec<(u32, u32)> = Vec::new();
        for &piece in pieces {
            let size = piece.length.next_multiple_of(self.multiple_of);
            let best = rooms.partition_point(|&(room, _)| room < size);
            if best == rooms.len() {
                rooms.push((self.length as u32, rooms.len() as u32));
            }
            let (room, row) = rooms[best];
            let filled = (room - size, row);
            let new_place = rooms[..best].partition_point(|&other| other < filled);
            rooms.copy_within(new_place..best, new_place + 1);
            rooms[new_place] = filled;
            place(row as usize, piece);
        }
        rooms.len()
    }

    pub fn layout(&self, group: u64, documents: &[Document]) -> Layout {
        let pieces = self.pieces(group, documents);
        let mut placed = Vec::with_capacity(pieces.len());
        self.best_fit(&pieces, |row, piece| placed.push((row, piece)));
        placed.sort_unstable_by_key(|&(row, piece)| (row, piece.start));

        // Best fit makes the rows of long documents first.
        let mut rows: Vec<_> = placed.chunk_by(|one, next| one.0 == next.0).collect();
        self.key.with(group).generator().shuffle(&mut rows);
        let mut layout = Layout::default();
        for row in rows {
            layout.push_row(row.iter().map(|&(_, piece)| piece));
        }
        layout
    }
}
