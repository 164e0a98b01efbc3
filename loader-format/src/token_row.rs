//! A row of tokens on its way from the planner to the codecs. It is never stored.
//!
//! It travels as the one member of a sample, so that workers and substitutes treat it as any other.
//!
//! | Part | Holds |
//! | --- | --- |
//! | segments | their count, and each one's length; a segment is the part of a document that is in the row |
//! | arrays | their count |
//! | each array | its extension, and for each segment numpy's code of its type, and its elements |

use super::array;
use super::tar::{self, BLOCK};

pub const EXTENSION: &str = "token-row";
/// The usual name of the array that says which tokens are learnt.
pub const MASK: &str = "mask.npy";

/// Such as `u2`. The digit is an element's size.
pub type TypeCode = [u8; 2];

type Count = u32;
const COUNT: usize = size_of::<Count>();

pub fn element_size(code: TypeCode) -> usize {
    usize::from(code[1] - b'0')
}

/// It is reused for one row after another.
#[derive(Default)]
pub struct RowWriter {
    bytes: Vec<u8>,
    header: Vec<u8>,
}

impl RowWriter {
    pub fn begin(&mut self, lengths: impl ExactSizeIterator<Item = u32>, arrays: usize) {
        self.bytes.resize(BLOCK, 0);
        self.bytes.extend((lengths.len() as Count).to_le_bytes());
        self.bytes.extend(lengths.flat_map(Count::to_le_bytes));
        self.bytes.extend((arrays as Count).to_le_bytes());
    }

    pub fn begin_array(&mut self, extension: &str) {
        self.bytes.extend((extension.len() as Count).to_le_bytes());
        self.bytes.extend_from_slice(extension.as_bytes());
    }

    /// Gives the bytes to which the caller must add the segment's elements.
    pub fn begin_segment(&mut self, code: TypeCode) -> &mut Vec<u8> {
        self.bytes.extend_from_slice(&code);
        &mut self.bytes
    }

    /// The row as a sample in a tar, whose key is its number.
    pub fn finish(&mut self, number: u64) -> &[u8] {
        let size = (self.bytes.len() - BLOCK) as u64;
        self.header.clear();
        tar::write_header(&mut self.header, format!("{number}.{EXTENSION}").as_bytes(), size);
        self.bytes[..BLOCK].copy_from_slice(&self.header);
        self.bytes.extend_from_slice(tar::padding(size));
        &self.bytes
    }
}

/// A member that a [`RowWriter`] wrote.
#[derive(Clone, Copy)]
pub struct TokenRow<'a> {
    lengths: &'a [[u8; COUNT]],
    array_count: usize,
    arrays: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub code: TypeCode,
    pub length: usize,
    pub elements: &'a [u8],
}

/// One array's segments.
#[derive(Clone)]
pub struct Segments<'a> {
    lengths: std::slice::Iter<'a, [u8; COUNT]>,
    rest: &'a [u8],
}

fn split_count(bytes: &[u8]) -> (usize, &[u8]) {
    (Count::from_le_bytes(array(bytes, 0)) as usize, &bytes[COUNT..])
}

impl<'a> TokenRow<'a> {
    pub fn new(member: &'a [u8]) -> Self {
        let (count, rest) = split_count(member);
        let (lengths, rest) = rest.split_at(count * COUNT);
        let (array_count, arrays) = split_count(rest);
        Self { lengths: lengths.as_chunks().0, array_count, arrays }
    }

    /// The row in what [`RowWriter::finish`] gave.
    pub fn of_sample(sample: &'a [u8]) -> Self {
        Self::new(&sample[BLOCK..])
    }

    pub fn lengths(self) -> impl ExactSizeIterator<Item = usize> {
        self.lengths.iter().map(|&bytes| Count::from_le_bytes(bytes) as usize)
    }

    pub fn tokens(self) -> usize {
        self.lengths().sum()
    }

    /// Returns the segments of an array, or `None` if the row was written without it.
    pub fn array(self, extension: &str) -> Option<Segments<'a>> {
        let mut rest = self.arrays;
        for _ in 0..self.array_count {
            let (name_length, after_count) = split_count(rest);
            let (name, after_name) = after_count.split_at(name_length);
            let mut segments = Segments { lengths: self.lengths.iter(), rest: after_name };
            if name == extension.as_bytes() {
                return Some(segments);
            }
            segments.by_ref().for_each(drop);
            rest = segments.rest;
        }
        None
    }

    /// Counts the tokens that get a label: all but the first of each document, where the mask is not 0.
    pub fn labelled_tokens(self, mask: Option<&str>) -> usize {
        let Some(masks) = mask.and_then(|mask| self.array(mask)) else {
            return self.tokens() - self.lengths.len();
        };
        let count = |mask: Segment<'_>| match element_size(mask.code) {
            1 => mask.elements[1..].iter().filter(|&&value| value != 0).count(),
            size => mask.elements[size..].chunks(size).filter(|it| it.iter().any(|&byte| byte != 0)).count(),
        };
        masks.map(count).sum()
    }
}

impl<'a> Iterator for Segments<'a> {
    type Item = Segment<'a>;

    fn next(&mut self) -> Option<Segment<'a>> {
        let length = Count::from_le_bytes(*self.lengths.next()?) as usize;
        let (&code, after_code) = self.rest.split_first_chunk()?;
        let (elements, rest) = after_code.split_at(length * element_size(code));
        self.rest = rest;
        Some(Segment { code, length, elements })
    }
}
