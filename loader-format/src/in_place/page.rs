//! The extents of a stretch of the tar. Whatever no extent covers is zeros.

use std::ops::Range;

use super::{BODY, Reference, Table};
use crate::index::wire::Input;
use crate::tar;

/// An extent begins with the gap before it, and then one of these codes or the code of a file.
pub(super) const INLINE: u64 = 0;
pub(super) const HEADER: u64 = 1;
pub(super) const FIRST_FILE: u64 = 2;

pub struct Page {
    covered: Range<u64>,
    /// Where each extent ends in the tar. They are kept apart, so that a search touches little memory.
    ends: Vec<u64>,
    extents: Vec<Extent>,
    /// The page as it was read, which has the names and the inline bytes.
    bytes: Box<[u8]>,
}

enum Extent {
    Inline(Range<u32>),
    Header { name: Range<u32>, size: u64 },
    Stored(u32, Reference),
}

/// Where some consecutive bytes of the tar come from.
pub enum Part<'a> {
    Zeros,
    Inline(&'a [u8]),
    /// The headers of a member, from their byte `skip` on.
    Header {
        name: &'a [u8],
        size: u64,
        skip: usize,
    },
    /// The number of a file, and the place in it.
    Stored(u32, Reference),
}

impl Part<'_> {
    /// Fills `out` with the part's bytes, unless they are stored in a file.
    pub fn write(&self, out: &mut [u8]) {
        match *self {
            Self::Zeros => out.fill(0),
            Self::Inline(bytes) => out.copy_from_slice(bytes),
            Self::Header { name, size, skip } => {
                let mut header = Vec::with_capacity(tar::BLOCK);
                tar::write_header(&mut header, name, size);
                out.copy_from_slice(&header[skip..][..out.len()]);
            }
            Self::Stored(..) => {}
        }
    }
}

impl Extent {
    #[inline]
    fn length(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Header { name, .. } => tar::member_length(name.len(), 0),
            Self::Stored(_, reference) => reference.length(),
        }
    }

    /// Reads the next extent. `size` is that of the whole page.
    fn parse(input: &mut Input<'_>, size: usize, table: &Table) -> Option<Self> {
        let string = |input: &mut Input<'_>| {
            let length = input.string().ok()?.len();
            Some((size - input.0.len() - length) as u32..(size - input.0.len()) as u32)
        };
        Some(match input.number().ok()? {
            INLINE => Self::Inline(string(input)?),
            HEADER => Self::Header { name: string(input)?, size: input.number().ok()? },
            code => {
                let file = u32::try_from(code - FIRST_FILE).ok()?;
                let (used, mut reference) = (table.used(file)?, Reference::read(input).ok()??);
                // The body's place is not known until the pages have been written, so its offsets count from its start.
                if file == BODY {
                    let stored = Some(reference.stored()).filter(|_| reference.is_plain())?;
                    reference = Reference::plain(used.start + stored.start..used.start + stored.end);
                }
                let stored = reference.stored();
                (used.start <= stored.start && stored.end <= used.end)
                    .then_some(Self::Stored(file, reference))?
            }
        })
    }
}

impl Page {
    pub(super) fn parse(table: &Table, covered: Range<u64>, bytes: &[u8]) -> Option<Self> {
        let (mut input, mut end) = (Input(bytes), covered.start);
        let (mut ends, mut extents) = (Vec::new(), Vec::new());
        while !input.0.is_empty() {
            let start = end.checked_add(input.number().ok()?)?;
            let extent = Extent::parse(&mut input, bytes.len(), table)?;
            end = start.checked_add(extent.length()).filter(|&end| start < end && end <= covered.end)?;
            ends.push(end);
            extents.push(extent);
        }
        ends.shrink_to_fit();
        extents.shrink_to_fit();
        Some(Self { covered, ends, extents, bytes: bytes.into() })
    }

    pub fn memory(&self) -> usize {
        self.bytes.len() + size_of_val(&self.ends[..]) + size_of_val(&self.extents[..])
    }

    /// Returns the parts of those bytes of `range` that the page covers, each after its place in `range`.
    #[inline]
    pub fn parts(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<usize>, Part<'_>)> + use<'_> {
        let (origin, end) = (range.start, range.end.min(self.covered.end));
        let mut at = range.start.max(self.covered.start);
        let mut next = self.ends.partition_point(|&end| end <= at);
        std::iter::from_fn(move || {
            let from = Some(at).filter(|&at| at < end)?;
            let start = self.extents.get(next).map_or(end, |extent| self.ends[next] - extent.length());
            let part = if from < start {
                at = start.min(end);
                Part::Zeros
            } else {
                at = self.ends[next].min(end);
                next += 1;
                self.part_of(&self.extents[next - 1], from - start..at - start)
            };
            Some(((from - origin) as usize..(at - origin) as usize, part))
        })
    }

    #[inline]
    fn part_of(&self, extent: &Extent, part: Range<u64>) -> Part<'_> {
        let text = |place: &Range<u32>| &self.bytes[place.start as usize..place.end as usize];
        match extent {
            Extent::Inline(bytes) => Part::Inline(&text(bytes)[part.start as usize..part.end as usize]),
            Extent::Header { name, size } => {
                Part::Header { name: text(name), size: *size, skip: part.start as usize }
            }
            Extent::Stored(file, reference) => Part::Stored(*file, reference.slice(part)),
        }
    }
}
