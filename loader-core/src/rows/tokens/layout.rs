//! Which pieces of which documents make each row of a group.

use std::ops::Range;

use super::documents::Document;
use crate::rows::Segment;

/// The part of a document that is in one row.
#[derive(Clone, Copy)]
pub struct DocumentPiece {
    /// Its place among the group's documents.
    pub document: u32,
    pub length: u32,
    /// Where it begins in the corpus.
    pub start: u64,
}

#[derive(Default)]
pub struct Layout {
    /// The pieces of all rows, in their order.
    pub pieces: Vec<DocumentPiece>,
    /// Where each row's pieces end.
    ends: Vec<u32>,
}

impl DocumentPiece {
    pub fn new(document: usize, tokens: Range<u64>) -> Self {
        Self { document: document as u32, length: (tokens.end - tokens.start) as u32, start: tokens.start }
    }
}

impl Layout {
    pub(crate) fn push_row(&mut self, pieces: impl IntoIterator<Item = DocumentPiece>) {
        self.pieces.extend(pieces);
        self.ends.push(self.pieces.len() as u32);
    }

    pub fn rows(&self) -> usize {
        self.ends.len()
    }
}

/// The segments of all rows of a group. It holds no tokens.
pub struct Group {
    segments: Box<[StoredSegment]>,
    /// Where each row's segments end.
    ends: Vec<u32>,
    unused_rows: usize,
}

/// A [`Segment`] in less memory.
struct StoredSegment {
    sample: u64,
    sample_length: u64,
    start: u64,
    length: u32,
}

impl Group {
    pub fn new(Layout { pieces, ends }: Layout, documents: &[Document]) -> Self {
        let segment = |DocumentPiece { document, length, start }| {
            let Document { sample, sample_length, offset, ref tokens } = documents[document as usize];
            StoredSegment { sample, sample_length, start: offset + start - tokens.start, length }
        };
        Self { segments: pieces.into_iter().map(segment).collect(), unused_rows: ends.len(), ends }
    }

    pub fn memory(&self) -> usize {
        size_of_val(&*self.segments) + size_of_val(&*self.ends)
    }

    /// Adds a row's segments to `out`, and says whether as many rows have now been taken as the group has.
    #[inline]
    pub(crate) fn take_row(&mut self, row: usize, out: &mut Vec<Segment>) -> bool {
        let (start, end) = (row.checked_sub(1).map_or(0, |before| self.ends[before]), self.ends[row]);
        let own = self.segments[start as usize..end as usize].iter();
        out.extend(own.map(|it| {
            Segment::elements(it.sample, it.start..it.start + u64::from(it.length), it.sample_length)
        }));
        // The next row of the group is likely to be the next that this strand asks for.
        loader_base::cpu::prefetch(&self.segments[end as usize..self.segments.len().min(end as usize + 4)]);
        self.unused_rows -= 1;
        self.unused_rows == 0
    }
}
