//! Says where some bytes are in another file, and how they are stored there.

use std::ops::Range;

use loader_base::Result;

use crate::Dtype;
use crate::index::wire::{Input, put_number};

/// Snappy's writers compress each block of this size without regard to the blocks before it.
pub const SNAPPY_BLOCK: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference {
    /// Where the stored bytes begin in their file.
    offset: u64,
    /// The number of bytes that the reference stands for.
    length: u64,
    /// The number of decoded bytes that come before those.
    skip: u32,
    coding: Coding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Coding {
    Plain,
    /// One block of a Snappy stream, with its compressed size and its own.
    Snappy {
        stored: u32,
        size: u32,
    },
    /// Little-endian integers that are not negative, with their width in the file and in the member.
    Integers {
        stored: u8,
        width: u8,
    },
}

fn unsigned(width: u8) -> Option<Dtype> {
    let types = [Dtype::Uint8, Dtype::Uint16, Dtype::Uint32, Dtype::Uint64];
    types.into_iter().find(|dtype| dtype.size() == usize::from(width))
}

impl Reference {
    pub fn plain(bytes: Range<u64>) -> Self {
        Self { offset: bytes.start, length: bytes.end - bytes.start, skip: 0, coding: Coding::Plain }
    }

    /// Refers to the `size` bytes that a block of a Snappy stream decompresses to.
    pub fn snappy(block: Range<u64>, size: u64) -> Self {
        let coding = Coding::Snappy { stored: (block.end - block.start) as u32, size: size as u32 };
        Self { offset: block.start, length: size, skip: 0, coding }
    }

    /// Refers to `count` integers that the file has as `stored`, and the member as `dtype`.
    pub fn integers(offset: u64, count: u64, stored: Dtype, dtype: Dtype) -> Self {
        let (stored, width) = (stored.size() as u8, dtype.size() as u8);
        let coding = if stored == width { Coding::Plain } else { Coding::Integers { stored, width } };
        Self { offset, length: count * u64::from(width), skip: 0, coding }
    }

    #[inline]
    pub fn length(&self) -> u64 {
        self.length
    }

    #[inline]
    pub fn is_plain(&self) -> bool {
        self.coding == Coding::Plain
    }

    /// Returns the range of the file that must be read.
    #[inline]
    pub fn stored(&self) -> Range<u64> {
        let size = match self.coding {
            Coding::Plain => self.length,
            Coding::Snappy { stored, .. } => stored.into(),
            Coding::Integers { stored, width } => {
                (u64::from(self.skip) + self.length).div_ceil(width.into()) * u64::from(stored)
            }
        };
        self.offset..self.offset + size
    }

    /// Returns a reference to a part of these bytes.
    #[inline]
    #[must_use]
    pub fn slice(&self, part: Range<u64>) -> Self {
        let start = u64::from(self.skip) + part.start;
        let (passed, skip) = match self.coding {
            Coding::Plain => (start, 0),
            Coding::Snappy { .. } => (0, start),
            Coding::Integers { stored, width } => {
                (start / u64::from(width) * u64::from(stored), start % u64::from(width))
            }
        };
        Self { offset: self.offset + passed, length: part.end - part.start, skip: skip as u32, ..*self }
    }

    /// Lengthens this reference by `next` if that goes on where this one ends, and returns whether it does.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let follows = self.slice(self.length..self.length + next.length) == *next;
        self.length += if follows { next.length } else { 0 };
        follows
    }

    /// Fills `out` from the bytes at [`stored`](Self::stored).
    ///
    /// Bytes that cannot be decoded give wrong output and no error, so the caller's checksum reports all damage alike.
    pub fn decode(&self, stored: &[u8], out: &mut [u8]) {
        let (size, skip) = match self.coding {
            Coding::Plain => return out.copy_from_slice(stored),
            Coding::Snappy { size, .. } => (size as usize, self.skip as usize),
            Coding::Integers { stored: from, width } => {
                (stored.len() / usize::from(from) * usize::from(width), self.skip as usize)
            }
        };
        if size == out.len() {
            return self.decode_whole(stored, out);
        }
        let mut whole = vec![0; size];
        self.decode_whole(stored, &mut whole);
        out.copy_from_slice(&whole[skip..][..out.len()]);
    }

    fn decode_whole(&self, stored: &[u8], out: &mut [u8]) {
        let is_decoded = match self.coding {
            Coding::Integers { stored: from, width } => unsigned(from)
                .zip(unsigned(width))
                .is_some_and(|(from, to)| from.convert(stored, to, out).is_ok()),
            _ => {
                // A block becomes a stream of its own when its size is put before it.
                let mut stream = Vec::with_capacity(stored.len() + size_of::<u64>());
                put_number(&mut stream, out.len() as u64);
                stream.extend_from_slice(stored);
                snap::raw::Decoder::new().decompress(&stream, out).is_ok()
            }
        };
        if !is_decoded {
            out.fill(0);
        }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let skip = self.skip.into();
        let coding: &[u64] = match self.coding {
            Coding::Plain => &[0],
            Coding::Snappy { stored, size } => &[1, skip, stored.into(), size.into()],
            Coding::Integers { stored, width } => &[2, skip, stored.into(), width.into()],
        };
        [self.offset, self.length].iter().chain(coding).for_each(|&number| put_number(out, number));
    }

    /// Reads a reference, or returns `None` if its numbers are impossible.
    pub(super) fn read(input: &mut Input<'_>) -> Result<Option<Self>> {
        let (offset, length, code) = (input.number()?, input.number()?, input.number()?);
        if offset.max(length) >= super::MAX_SIZE {
            return Ok(None);
        }
        if code == 0 {
            return Ok(Some(Self::plain(offset..offset + length)));
        }
        let (skip, stored, size) = (input.number()?, input.number()?, input.number()?);
        let is_width = |width: u64| matches!(width, 1 | 2 | 4 | 8);
        let coding = match code {
            1 if size <= SNAPPY_BLOCK
                && skip.saturating_add(length) <= size
                && (1..=2 * SNAPPY_BLOCK).contains(&stored) =>
            {
                Coding::Snappy { stored: stored as u32, size: size as u32 }
            }
            2 if is_width(stored) && is_width(size) && skip < size => {
                Coding::Integers { stored: stored as u8, width: size as u8 }
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { offset, length, skip: skip as u32, coding }))
    }
}
