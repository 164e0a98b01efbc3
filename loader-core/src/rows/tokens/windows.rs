//! Rows that are cut from all documents joined. Saved states depend on every step here.

use std::ops::Range;

use loader_base::random::{Key, Purpose};

use super::documents::Document;
use super::layout::{DocumentPiece, Layout};

/// The rows of about this many tokens are laid out together. The value does not affect any row.
const GROUP_TOKENS: u64 = 1 << 19;

pub struct Windows {
    pub length: u64,
    /// The number of tokens from the start of one row to the start of the next.
    stride: u64,
    /// The first row is this many tokens short, which moves every later cut.
    shift: u64,
    tokens: u64,
}

impl Windows {
    pub fn new(tokens: u64, length: u64, overlap: u64, regroup: u64) -> Self {
        let stride = length - overlap;
        let shift = match regroup {
            0 => 0,
            seed => Key::new(seed, 0, Purpose::Regroup).generator().below(stride),
        };
        Self { length, stride, shift, tokens }
    }

    pub fn rows(&self) -> u64 {
        1 + (self.tokens + self.shift).saturating_sub(self.length).div_ceil(self.stride)
    }

    fn group_rows(&self) -> u64 {
        GROUP_TOKENS.div_ceil(self.length)
    }

    /// Returns a row's group, and its place there.
    pub fn locate(&self, row: u64) -> (u64, usize) {
        (row / self.group_rows(), (row % self.group_rows()) as usize)
    }

    fn rows_of(&self, group: u64) -> Range<u64> {
        group * self.group_rows()..self.rows().min((group + 1) * self.group_rows())
    }

    fn row_tokens(&self, row: u64) -> Range<u64> {
        let start = row * self.stride;
        start.saturating_sub(self.shift)..self.tokens.min(start + self.length - self.shift)
    }

    pub fn tokens_of(&self, group: u64) -> Range<u64> {
        let rows = self.rows_of(group);
        self.row_tokens(rows.start).start..self.row_tokens(rows.end - 1).end
    }

    pub fn layout(&self, group: u64, documents: &[Document]) -> Layout {
        let mut layout = Layout::default();
        for row in self.rows_of(group).map(|row| self.row_tokens(row)) {
            let first = documents.partition_point(|document| document.tokens.end <= row.start);
            let inside = (first..).zip(&documents[first..]).take_while(|(_, it)| it.tokens.start < row.end);
            layout.push_row(inside.map(|(place, Document { tokens, .. })| {
                DocumentPiece::new(place, tokens.start.max(row.start)..tokens.end.min(row.end))
            }));
        }
        layout
    }
}
