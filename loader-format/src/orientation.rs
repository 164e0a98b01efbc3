//! The EXIF orientation of an image, which says how its stored pixels must be turned to stand upright.

use std::ops::Range;

use super::image_metadata::{Metadata, is_turned_by_container};

/// A number from 1 to 8. To stand upright, the stored axes are first mirrored and then swapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Orientation(u8);

/// XMP holds the number in an attribute or in an element.
fn number_in_xmp(xmp: &[u8]) -> Option<u8> {
    const NAME: &[u8] = b"tiff:Orientation";
    memchr::memmem::find_iter(xmp, NAME).find_map(|start| match xmp[start + NAME.len()..] {
        [b'=', b'"', digit, ..] | [b'>', digit, ..] if digit.is_ascii_digit() => Some(digit - b'0'),
        _ => None,
    })
}

impl Orientation {
    pub const UPRIGHT: Self = Self(1);

    /// Wraps an EXIF orientation. A number that EXIF does not define is taken as upright.
    pub fn new(number: u16) -> Self {
        if (1..=8).contains(&number) { Self(number as u8) } else { Self::UPRIGHT }
    }

    /// Reads it from a JPEG, a PNG, a WebP or a TIFF, without decoding the image.
    ///
    /// As in Pillow, the copy in XMP counts only if the EXIF has no orientation. An AVIF's container takes the place of
    /// its EXIF, and whoever reads the container applies it. So for an AVIF, this is only the turn that XMP adds.
    pub fn of_file(data: &[u8]) -> Self {
        let metadata = Metadata::of(data);
        let in_exif = metadata.exif().and_then(|exif| image::metadata::Orientation::from_exif_chunk(&exif));
        if matches!(metadata, Metadata::Avif(file) if in_exif.is_some() || is_turned_by_container(file)) {
            return Self::UPRIGHT;
        }
        let number = in_exif.map(|it| it.to_exif()).or_else(|| number_in_xmp(&metadata.xmp()?));
        number.map_or(Self::UPRIGHT, |number| Self::new(number.into()))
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
