//! AVIF, through a decoder that the front end provides. An AV1 decoder with vector code needs an assembler to build.

use std::sync::OnceLock;

use loader_base::{Result, error};
use loader_format::orientation::Orientation;

use super::{Raster, check_size};
use crate::image::pixels::Pixels;

/// The first frame of a file, as it is stored.
pub struct DecodedAvif {
    /// Rows of 8-bit grey, RGB or RGBA pixels.
    pub pixels: Vec<u8>,
    pub size: [u32; 2],
    pub channels: usize,
    pub orientation: Orientation,
}

/// An error of kind `Sample` means that the file is bad.
pub type AvifDecoder = fn(&[u8]) -> Result<DecodedAvif>;

static DECODER: OnceLock<AvifDecoder> = OnceLock::new();

pub fn provide_avif_decoder(decoder: AvifDecoder) {
    DECODER.get_or_init(|| decoder);
}

pub fn decode<'a>(data: &[u8], buffer: &'a mut Vec<u8>) -> Result<Raster<'a>> {
    let decoder = DECODER
        .get()
        .ok_or_else(|| error!(Usage, "AVIF is decoded by Pillow; use the shardtool of the Python package"))?;
    let DecodedAvif { pixels, size: [width, height], channels, orientation } = decoder(data)?;
    check_size(width, height, data.len())?;
    *buffer = pixels;
    Ok(Raster::new(Pixels::whole(buffer, channels, width, height), orientation))
}
