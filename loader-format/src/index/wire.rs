//! The numbers and strings of the parts of an index that vary in length.

use loader_base::Result;

use super::damaged;

/// Adds an unsigned LEB128 number, as Protocol Buffers writes lengths.
pub(crate) fn put_number(out: &mut Vec<u8>, number: u64) {
    prost::encode_length_delimiter(number as usize, out).expect("a vector grows as needed");
}

/// Adds a number that may be negative, with its sign in the lowest bit.
pub(crate) fn put_signed(out: &mut Vec<u8>, number: i64) {
    put_number(out, (number << 1 ^ number >> 63) as u64);
}

pub fn put_string(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// The bytes that are left to parse. No length that is read from them causes an allocation.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    pub fn number(&mut self) -> Result<u64> {
        prost::decode_length_delimiter(&mut self.0).map(|number| number as u64).map_err(|_| damaged())
    }

    pub(crate) fn signed(&mut self) -> Result<i64> {
        self.number().map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
    }

    pub fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.number()?;
        self.0.split_off(..length as usize).ok_or_else(damaged)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or_else(damaged)?;
        self.0 = rest;
        Ok(*first)
    }
}
