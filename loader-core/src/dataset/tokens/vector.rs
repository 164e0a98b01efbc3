//! The header of a `.npy` member that has one axis.

use std::ops::Range;

use loader_base::{Result, ensure, error};
use loader_format::npy::Header;
use loader_format::token_row::{TypeCode, element_size};

const TYPES: [&str; 12] = ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"];

#[derive(Clone, Copy)]
pub struct Vector {
    pub code: TypeCode,
    pub length: u64,
    /// Where its elements begin in the member.
    pub start: u64,
}

impl Vector {
    /// `head` is the start of a member of `size` bytes.
    pub fn parse(head: &[u8], size: u64) -> Result<Self> {
        let (header, after) = Header::split(head)?;
        let shape = header.shape()?;
        let &[length] = &shape[..] else {
            return Err(error!(Sample, "its shape is {shape:?}; save it with one axis, as by array.ravel()"));
        };
        let descr = header.descr()?;
        let code = descr.trim_start_matches(['<', '|', '=']);
        ensure!(TYPES.contains(&code), Sample, "its type is {descr:?}; save it as little-endian numbers");

        let code = code.as_bytes().try_into().expect("each code has two letters");
        let vector = Self { code, length: length as u64, start: (head.len() - after.len()) as u64 };
        let needed = vector.length.saturating_mul(element_size(code) as u64);
        let present = size - vector.start;
        ensure!(needed == present, Sample, "its shape needs {needed} bytes, but it has {present}");
        Ok(vector)
    }

    /// Where these elements are in the member.
    pub fn bytes(&self, elements: Range<u64>) -> Range<u64> {
        let size = element_size(self.code) as u64;
        self.start + elements.start * size..self.start + elements.end * size
    }
}

/// The elements of a whole member, which must be whole numbers and not negative.
pub fn counts(member: &[u8]) -> Result<Vec<u64>> {
    let Vector { code, start, .. } = Vector::parse(member, member.len() as u64)?;
    ensure!(matches!(code[0], b'i' | b'u'), Sample, "it does not hold whole numbers; save it as int64");
    let count = |element: &[u8]| {
        let is_negative = code[0] == b'i' && element[element.len() - 1].cast_signed() < 0;
        ensure!(!is_negative, Sample, "it holds a negative length");
        Ok(element.iter().rev().fold(0, |value, &byte| value << u8::BITS | u64::from(byte)))
    };
    member[start as usize..].chunks_exact(element_size(code)).map(count).collect()
}
