//! The file formats. Each gives the pixels that Pillow gives, as grey, grey and alpha, RGB or RGBA.

pub mod gif;
pub mod jpeg;
mod jpeg_markers;
pub mod other;
pub mod png;
pub mod tiff;

use image::metadata::Orientation;

use super::pixels::Pixels;
use super::{MAX_PIXELS, Mode};
use crate::{Result, ensure};

/// The EXIF orientation of an image that is stored as it is shown.
pub const UPRIGHT: u8 = 1;
/// An image of more pixels than this must have a byte for each [`MAX_PIXELS_PER_BYTE`] of them. A blank
/// page can be denser than that, but is never so large, and a header that lies costs gigabytes.
const LARGE_IMAGE: u64 = 1 << 26;
const MAX_PIXELS_PER_BYTE: u64 = 1 << 15;

/// What a decoder gives.
pub struct Raster<'a> {
    pub pixels: Pixels<'a>,
    /// How the pixels must be turned to stand upright, as EXIF numbers it.
    pub orientation: u8,
    /// Whether Pillow turns them without being asked, as it does for a TIFF.
    pub is_always_turned: bool,
    /// Whether 16-bit grey was cut off at 255.
    pub is_clipped: bool,
}

impl<'a> Raster<'a> {
    pub fn new(pixels: Pixels<'a>, orientation: u8) -> Self {
        Self { pixels, orientation, is_always_turned: false, is_clipped: false }
    }
}

/// Refuses an image by its header, before memory is taken for it.
pub fn check_size(width: u32, height: u32, file_size: usize) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(
        (1..=MAX_PIXELS).contains(&pixels),
        Sample,
        "the image is {width}x{height}, and the limit is 1 to {MAX_PIXELS} pixels"
    );
    ensure!(
        pixels <= LARGE_IMAGE || pixels / MAX_PIXELS_PER_BYTE <= file_size as u64,
        Sample,
        "the image claims to be {width}x{height}, which its {file_size} bytes cannot hold"
    );
    Ok(())
}

pub fn exif_orientation(exif: Option<&[u8]>) -> u8 {
    let exif = exif.map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
    exif.and_then(Orientation::from_exif_chunk).map_or(UPRIGHT, Orientation::to_exif)
}

/// What became of 16-bit samples.
struct Narrowed {
    pixel_bytes: usize,
    is_clipped: bool,
}

/// Makes 16-bit samples into bytes, in place. Pillow clips plain grey, and keeps the high byte of the
/// rest. The modes of 16 bits keep them whole.
fn narrow(
    data: &mut [u8],
    channels: usize,
    is_grey: bool,
    mode: Mode,
    read: fn([u8; 2]) -> u16,
) -> Result<Narrowed> {
    if mode.is_wide() {
        ensure!(
            channels == 1,
            Sample,
            "it has several 16-bit channels, and only one can be kept; save it as grey"
        );
        for sample in data.as_chunks_mut::<2>().0 {
            *sample = read(*sample).to_le_bytes();
        }
        return Ok(Narrowed { pixel_bytes: 2, is_clipped: false });
    }
    let mut largest = 0;
    for at in 0..data.len() / 2 {
        let value = read([data[2 * at], data[2 * at + 1]]);
        // A transparent colour gives plain grey a second channel.
        largest = largest.max(if at % channels == 0 { value } else { 0 });
        data[at] = if is_grey { value.min(255) } else { value >> 8 } as u8;
    }
    Ok(Narrowed { pixel_bytes: channels, is_clipped: is_grey && largest > 255 })
}

/// Gives each sample of 1, 2 or 4 bits a byte of its own, in place, and multiplies it by `gain`.
fn unpack_bits(data: &mut [u8], [width, height]: [usize; 2], row_bytes: usize, bits: usize, gain: u8) {
    let mask = (1u8 << bits) - 1;
    for at in (0..width * height).rev() {
        let row = at / width;
        let bit = at % width * bits;
        data[at] = (data[row * row_bytes + bit / 8] >> (8 - bits - bit % 8) & mask) * gain;
    }
}

/// Replaces the first `count` bytes, which are places in the palette, by their colours.
fn apply_palette<const N: usize>(data: &mut [u8], count: usize, palette: &[[u8; N]; 256]) {
    for at in (0..count).rev() {
        let colour = palette[usize::from(data[at])];
        data[N * at..][..N].copy_from_slice(&colour);
    }
}
