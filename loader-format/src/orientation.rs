//! The EXIF orientation of an image, which says how its stored pixels must be turned to stand upright.

use std::ops::Range;

use super::array;

/// A number from 1 to 8. To stand upright, the stored axes are first mirrored and then swapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Orientation(u8);

const EXIF_MARK: &[u8] = b"Exif\0\0";

/// Returns the EXIF segment of a JPEG, given what follows its start marker.
fn jpeg_exif(mut rest: &[u8]) -> Option<&[u8]> {
    const APP1: u8 = 0xe1;
    const SCAN: u8 = 0xda;
    loop {
        rest = &rest[rest.iter().position(|&byte| byte != 0xff).filter(|&fill| fill > 0)?..];
        let (&[marker, high, low], _) =
            rest.split_first_chunk::<3>().filter(|(start, _)| start[0] != SCAN)?;
        let (segment, after) = rest[1..].split_at_checked(u16::from_be_bytes([high, low]).into())?;
        if marker == APP1 && segment.get(2..)?.starts_with(EXIF_MARK) {
            return Some(&segment[2..]);
        }
        rest = after;
    }
}

/// Finds the chunk with this name. `parse` takes a chunk's header, and gives its name, its length and its padding.
fn find_chunk<'a>(
    mut rest: &'a [u8],
    wanted: &[u8; 4],
    parse: impl Fn(&[u8; 8]) -> ([u8; 4], u32, usize),
) -> Option<&'a [u8]> {
    loop {
        let (header, after) = rest.split_first_chunk()?;
        let (name, length, padding) = parse(header);
        let (body, after) = after.split_at_checked(length as usize)?;
        if name == *wanted {
            return Some(body);
        }
        rest = after.get(padding..)?;
    }
}

impl Orientation {
    pub const UPRIGHT: Self = Self(1);

    /// Wraps an EXIF orientation. A number that EXIF does not define is taken as upright.
    pub fn new(number: u16) -> Self {
        if (1..=8).contains(&number) { Self(number as u8) } else { Self::UPRIGHT }
    }

    pub fn of_exif(exif: Option<&[u8]>) -> Self {
        let exif = exif.map(|exif| exif.strip_prefix(EXIF_MARK).unwrap_or(exif));
        exif.and_then(image::metadata::Orientation::from_exif_chunk)
            .map_or(Self::UPRIGHT, |it| Self(it.to_exif()))
    }

    /// Reads it from a JPEG, a PNG, a WebP or a TIFF, without decoding the image.
    pub fn of_file(data: &[u8]) -> Self {
        Self::of_exif(match data {
            [0xff, 0xd8, rest @ ..] => jpeg_exif(rest),
            [0x89, b'P', b'N', b'G', _, _, _, _, rest @ ..] => find_chunk(rest, b"eXIf", |header| {
                (array(header, 4), u32::from_be_bytes(array(header, 0)), 4)
            }),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', rest @ ..] => {
                find_chunk(rest, b"EXIF", |header| {
                    let length = u32::from_le_bytes(array(header, 4));
                    (array(header, 0), length, length as usize % 2)
                })
            }
            // EXIF has the form of a TIFF.
            _ => Some(data),
        })
    }

    /// Says for the stored columns, and for the stored rows, whether they are in reverse order.
    pub fn mirrors(self) -> [bool; 2] {
        [matches!(self.0, 2 | 3 | 7 | 8), matches!(self.0, 3 | 4 | 6 | 7)]
    }

    /// Swaps a pair of values for the two axes, if the image is turned by a quarter. It is its own inverse.
    pub fn upright<T>(self, [across, down]: [T; 2]) -> [T; 2] {
        if self.0 >= 5 { [down, across] } else { [across, down] }
    }

    /// Mirrors an area along the stored axes of an image of this size. It is its own inverse.
    pub fn mirrored(self, area: [Range<u32>; 2], size: [u32; 2]) -> [Range<u32>; 2] {
        std::array::from_fn(|axis| match (self.mirrors()[axis], &area[axis]) {
            (true, range) => size[axis] - range.end..size[axis] - range.start,
            (false, range) => range.clone(),
        })
    }
}
