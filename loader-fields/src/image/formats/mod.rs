//! The file formats. Each gives the pixels that Pillow gives, as grey, grey and alpha, RGB or RGBA.

pub(crate) mod avif;
pub(crate) mod bmp;
pub(crate) mod gif;
pub(crate) mod jpeg;
pub(crate) mod jpeg_markers;

pub mod png;
pub(crate) mod tiff;
pub(crate) mod webp;

use std::ops::Range;

use loader_base::{Result, ensure};
use loader_format::orientation::Orientation;

use super::pixels::Pixels;
use super::{MAX_PIXELS, Mode};

/// An image of more pixels than this must have a byte for each [`MAX_PIXELS_PER_BYTE`] of them. A blank
/// page can be denser than that, but is never so large, and a header that lies costs gigabytes.
const LARGE_IMAGE: u64 = 1 << 26;
const MAX_PIXELS_PER_BYTE: u64 = 1 << 15;

/// Returns the columns and rows that are needed, given the width and height of the stored image.
pub type ChooseArea<'a> = &'a mut dyn FnMut([u32; 2], Orientation) -> Result<[Range<u32>; 2]>;

/// What a decoder gives.
pub struct Raster<'a> {
    pub pixels: Pixels<'a>,
    /// The width and height of the whole image, as it is stored.
    pub size: [u32; 2],
    pub orientation: Orientation,
    /// Whether Pillow turns the image upright without being asked, as it does for a TIFF.
    pub is_always_turned: bool,
}

impl<'a> Raster<'a> {
    pub fn new(pixels: Pixels<'a>, orientation: Orientation) -> Self {
        Self { pixels, size: [pixels.width, pixels.height], orientation, is_always_turned: false }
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

/// Makes 16-bit samples into bytes, in place, by keeping their high bytes. The modes of 16 bits keep them whole.
///
/// Returns the bytes that a pixel then has.
fn narrow(data: &mut [u8], channels: usize, mode: Mode, read: fn([u8; 2]) -> u16) -> Result<usize> {
    if mode.is_wide() {
        ensure!(
            channels == 1,
            Sample,
            "it has several 16-bit channels, and only one can be kept; save it as grey"
        );
        for sample in data.as_chunks_mut::<2>().0 {
            *sample = read(*sample).to_le_bytes();
        }
        return Ok(2);
    }
    for at in 0..data.len() / 2 {
        data[at] = (read([data[2 * at], data[2 * at + 1]]) >> 8) as u8;
    }
    Ok(channels)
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
