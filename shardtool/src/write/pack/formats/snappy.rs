//! Finds the parts of a Snappy stream that can be read without the rest.
//!
//! Snappy's writers compress each 64 KiB of their input by itself, so such a block can be decompressed alone. Data that
//! does not compress, such as a JPEG, is stored as long literals, which need no decompression at all.

use std::ops::Range;

use loader_format::in_place::{Reference, SNAPPY_BLOCK};
use loader_format::index::wire::Input;

/// A shorter literal is not worth a reference of its own.
const MIN_LITERAL: u64 = 256;
/// If its literals leave out no more than a block's part of a value divided by this, the rest is copied.
const COPIED_DIVISOR: u64 = 64;

pub struct SnappyMap {
    /// Where each block begins in the file, and where the last one ends.
    restarts: Vec<u64>,
    /// The place of each long literal in the decompressed bytes, and its offset in the file.
    literals: Vec<(Range<u64>, u64)>,
    size: u64,
}

/// Takes a little-endian number of so many bytes.
fn number(input: &mut &[u8], bytes: usize) -> Option<u64> {
    Some(input.split_off(..bytes)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

impl SnappyMap {
    /// Maps a stream that begins at `offset` in its file. Returns `None` unless all its blocks are independent, which the
    /// format does not promise.
    pub fn new(stream: &[u8], offset: u64) -> Option<Self> {
        let mut header = Input(stream);
        let mut map = Self { size: header.number().ok()?, restarts: Vec::new(), literals: Vec::new() };
        let (mut input, mut written) = (header.0, 0);
        let position = |rest: &[u8]| offset + (stream.len() - rest.len()) as u64;
        while !input.is_empty() {
            let in_block = written % SNAPPY_BLOCK;
            map.restarts.extend((in_block == 0).then(|| position(input)));
            let tag = number(&mut input, 1)?;
            let (length, distance) = match (tag & 3, tag >> 2) {
                (0, short @ ..60) => (short + 1, None),
                (0, long) => (number(&mut input, long as usize - 59)? + 1, None),
                (1, rest) => ((rest & 7) + 4, Some(rest >> 3 << 8 | number(&mut input, 1)?)),
                (2, length) => (length + 1, Some(number(&mut input, 2)?)),
                (_, length) => (length + 1, Some(number(&mut input, 4)?)),
            };
            if in_block + length > SNAPPY_BLOCK || distance.is_some_and(|distance| distance > in_block) {
                return None;
            }
            if distance.is_none() {
                map.literals
                    .extend((length >= MIN_LITERAL).then(|| (written..written + length, position(input))));
                input.split_off(..length as usize)?;
            }
            written += length;
        }
        map.restarts.push(position(input));
        let are_small = map.restarts.windows(2).all(|pair| pair[1] - pair[0] <= 2 * SNAPPY_BLOCK);
        (written == map.size && are_small).then_some(map)
    }

    /// Returns references to a range of the decompressed bytes, each after its place in that range. They may leave out a
    /// few bytes.
    pub fn references(&self, value: Range<u64>) -> Vec<(u64, Reference)> {
        let mut references = Vec::new();
        for block in value.start / SNAPPY_BLOCK..value.end.div_ceil(SNAPPY_BLOCK) {
            let whole = block * SNAPPY_BLOCK..self.size.min((block + 1) * SNAPPY_BLOCK);
            let part = value.start.max(whole.start)..value.end.min(whole.end);
            let later = &self.literals[self.literals.partition_point(|(place, _)| place.end <= part.start)..];
            let refer = |(place, offset): &(Range<u64>, u64)| {
                let (start, end) = (place.start.max(part.start), place.end.min(part.end));
                (
                    start - value.start,
                    Reference::plain(offset + start - place.start..offset + end - place.start),
                )
            };
            let literals: Vec<_> =
                later.iter().take_while(|(place, _)| place.start < part.end).map(refer).collect();
            let copied = part.end - part.start - literals.iter().map(|(_, it)| it.length()).sum::<u64>();
            if copied <= (value.end - value.start).min(SNAPPY_BLOCK) / COPIED_DIVISOR {
                references.extend(literals);
                continue;
            }
            let stored = self.restarts[block as usize]..self.restarts[block as usize + 1];
            let block = Reference::snappy(stored, whole.end - whole.start);
            references.push((
                part.start - value.start,
                block.slice(part.start - whole.start..part.end - whole.start),
            ));
        }
        references
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mixed_bytes(random: &mut fastrand::Rng) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < 300_000 {
            let (length, alphabet) = (random.usize(1..90_000), *random.choice(&[0, 3, 255, 255]).unwrap());
            bytes.extend((0..length).map(|_| random.u8(..=alphabet)));
        }
        bytes
    }

    #[test]
    fn references_give_the_bytes_of_any_range_and_leave_out_few() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            let bytes = mixed_bytes(&mut random);
            let file = [&[7; 11][..], &snap::raw::Encoder::new().compress_vec(&bytes).unwrap()].concat();
            let map = SnappyMap::new(&file[11..], 11).unwrap();
            for _ in 0..30 {
                let start = random.usize(..bytes.len());
                let value = start..random.usize(start + 1..=bytes.len());
                let mut covered = 0;
                for (place, reference) in map.references(value.start as u64..value.end as u64) {
                    let (stored, mut out) = (reference.stored(), vec![0; reference.length() as usize]);
                    reference.decode(&file[stored.start as usize..stored.end as usize], &mut out);
                    assert!(bytes[start + place as usize..].starts_with(&out));
                    covered += out.len();
                }
                assert!((value.len() - value.len() / 20..=value.len()).contains(&covered));
            }
        }
    }

    #[test]
    fn a_copy_from_an_earlier_block_makes_the_stream_unusable() {
        // The size 65,540, a literal of 65,536 bytes, and four more bytes that are either a literal or a copy.
        let first_block = [&[0x84, 0x80, 0x04, 61 << 2, 0xff, 0xff][..], &[9; 1 << 16]].concat();
        for (end, is_usable) in [(&[3 << 2, 1, 2, 3, 4][..], true), (&[3 << 2 | 2, 8, 0], false)] {
            let stream = [&first_block, end].concat();
            assert_eq!(snap::raw::Decoder::new().decompress_vec(&stream).unwrap().len(), 65_540);
            assert_eq!(SnappyMap::new(&stream, 0).is_some(), is_usable);
        }
    }

    #[test]
    fn damaged_streams_never_panic() {
        let stream = snap::raw::Encoder::new().compress_vec(&b"abcd".repeat(300)).unwrap();
        for copy in super::super::damaged_copies(&stream) {
            SnappyMap::new(&copy, 0).inspect(|map| drop(map.references(0..map.size)));
        }
    }
}
