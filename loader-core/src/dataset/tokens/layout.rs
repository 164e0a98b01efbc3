//! Which pieces of which documents make each row of a group.

use std::ops::Range;

use super::documents::Document;

/// The part of a document that is in one row.
#[derive(Clone, Copy)]
pub struct Piece {
    /// Its place among the group's documents.
    pub document: u32,
    pub length: u32,
    /// Where it begins in the corpus.
    pub start: u64,
}

#[derive(Default)]
pub struct Layout {
    /// Those of all rows, in their order.
    pub pieces: Vec<Piece>,
    /// Where each row's pieces end.
    ends: Vec<u32>,
}

impl Piece {
    pub fn new(document: usize, tokens: Range<u64>) -> Self {
        Self { document: document as u32, length: (tokens.end - tokens.start) as u32, start: tokens.start }
    }

    /// Its place in its sample's arrays.
    pub fn elements(self, document: &Document) -> Range<u64> {
        let start = self.start - document.sample_start;
        start..start + u64::from(self.length)
    }
}

impl Layout {
    pub fn push_row(&mut self, pieces: impl IntoIterator<Item = Piece>) {
        self.pieces.extend(pieces);
        self.ends.push(self.pieces.len() as u32);
    }

    pub fn rows(&self) -> usize {
        self.ends.len()
    }

    /// The places in `pieces` of a row's own.
    pub fn row(&self, row: usize) -> Range<usize> {
        row.checked_sub(1).map_or(0, |before| self.ends[before] as usize)..self.ends[row] as usize
    }
}
