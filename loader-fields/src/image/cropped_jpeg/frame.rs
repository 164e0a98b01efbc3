//! The headers of an 8-bit, grey or YCbCr JPEG with Huffman codes.

use super::entropy::Kind;
use crate::image::formats::jpeg_markers::wide;

pub struct Component<'a> {
    id: u8,
    /// The quantisation table, in zigzag order.
    pub steps: &'a [u8; 64],
}

pub struct Frame<'a> {
    /// Width and height.
    pub size: [usize; 2],
    /// The first component's blocks in a unit, across and down. The others have one.
    pub(super) sampling: [usize; 2],
    pub(super) components: Vec<Component<'a>>,
    pub(super) is_progressive: bool,
    /// The headers up to the first scan.
    pub(super) headers: Headers<'a>,
}

/// What the segments have said so far.
#[derive(Clone, Default)]
pub(super) struct Headers<'a> {
    steps: [Option<&'a [u8; 64]>; 4],
    /// Each DC and AC Huffman table as it is stored: 16 counts, and then the symbols.
    codes: [[Option<&'a [u8]>; 4]; 2],
    /// The marker and the body of the frame header.
    described: Option<(u8, &'a [u8])>,
    /// The units between restart markers, or 0.
    restart: usize,
    scan_header: &'a [u8],
    /// The rest of the file, which begins with the coded data of the latest scan.
    pub rest: &'a [u8],
}

pub(super) struct ScanHeader {
    /// The number of each component in it, and the numbers of its two Huffman tables.
    pub parts: Vec<(usize, u8)>,
    /// Its first and last coefficient.
    pub band: [u8; 2],
    /// The lowest bit that earlier scans have coded, or 0 if there are none, and the lowest bit that it codes.
    pub bits: [u8; 2],
}

impl<'a> Headers<'a> {
    /// Reads the segments at the start of `rest`, up to the data of the next scan.
    pub fn read_on(&mut self, mut rest: &'a [u8]) -> Option<()> {
        loop {
            let [0xff, marker, ..] = *rest else { return None };
            let mut body;
            (body, rest) = rest[2..].split_at_checked(wide(rest, 2)?)?;
            body = body.get(2..)?;
            match marker {
                0xc0..=0xc2 if self.described.is_none() => self.described = Some((marker, body)),
                0xc4 => {
                    while let Some(&kind) = body.split_off_first() {
                        let length =
                            16 + body.get(..16)?.iter().map(|&count| usize::from(count)).sum::<usize>();
                        *self.codes.get_mut(usize::from(kind >> 4))?.get_mut(usize::from(kind & 15))? =
                            Some(body.split_off(..length)?);
                    }
                }
                0xdb if self.scan_header.is_empty() => {
                    while let Some(&number) = body.split_off_first() {
                        *self.steps.get_mut(usize::from(number))? =
                            Some(body.split_off(..64)?.first_chunk()?);
                    }
                }
                0xdd => self.restart = wide(body, 0)?,
                // Adobe's marker may say that the components are not YCbCr.
                0xee if body.starts_with(b"Adobe") && body.get(11) != Some(&1) => return None,
                0xe0..=0xef | 0xfe => {}
                0xda => {
                    (self.scan_header, self.rest) = (body, rest);
                    return Some(());
                }
                _ => return None,
            }
        }
    }

    /// Returns the header of the latest scan.
    pub fn scan(&self, components: &[Component<'_>]) -> Option<ScanHeader> {
        let [count, ref chosen @ .., first, last, bits] = *self.scan_header else { return None };
        let part = |&[id, tables]: &[u8; 2]| Some((components.iter().position(|it| it.id == id)?, tables));
        let parts: Vec<_> = chosen.as_chunks().0.iter().map(part).collect::<Option<_>>()?;
        let is_usual = count > 0 && parts.len() == usize::from(count) && parts.is_sorted_by(|a, b| a.0 < b.0);
        is_usual.then_some(ScanHeader { parts, band: [first, last], bits: [bits >> 4, bits & 15] })
    }

    /// Returns one of the two Huffman tables that a scan has chosen for a component.
    pub fn code(&self, tables: u8, kind: Kind) -> Option<&'a [u8]> {
        let (class, number) = if kind == Kind::Dc { (0, tables >> 4) } else { (1, tables & 15) };
        *self.codes[class].get(usize::from(number))?
    }

    /// Returns the units between restart markers.
    pub fn interval(&self) -> usize {
        if self.restart == 0 { usize::MAX } else { self.restart }
    }
}

impl<'a> Frame<'a> {
    pub fn read(data: &'a [u8]) -> Option<Self> {
        let mut headers = Headers::default();
        headers.read_on(data.get(2..)?)?;
        let (marker, described) = headers.described?;
        let [8, _, _, _, _, count @ (1 | 3), ref listed @ ..] = *described else { return None };
        let (size, listed) = ([wide(described, 3)?, wide(described, 1)?], listed.as_chunks::<3>().0);
        let sampling = match listed {
            [_] => [1, 1],
            [[b'R', ..], ..] => return None,
            [[_, first @ (0x11 | 0x21 | 0x22), _], [_, 0x11, _], [_, 0x11, _]] => {
                [first >> 4, first & 15].map(usize::from)
            }
            _ => return None,
        };
        let component = |&[id, _, table]: &[u8; 3]| {
            Some(Component { id, steps: (*headers.steps.get(usize::from(table))?)? })
        };
        let components: Vec<_> = listed.iter().map(component).collect::<Option<_>>()?;
        // libjpeg upsamples the narrowest images in another way.
        let is_usual = components.len() == usize::from(count) && size[0] >= 8 && size[1] > 0;
        let is_progressive = marker == 0xc2;
        is_usual.then_some(Self { size, sampling, components, is_progressive, headers })
    }

    /// Returns a component's blocks in a unit, across and down.
    #[inline(always)]
    pub(super) fn shape(&self, component: usize) -> [usize; 2] {
        if component == 0 { self.sampling } else { [1, 1] }
    }
}
