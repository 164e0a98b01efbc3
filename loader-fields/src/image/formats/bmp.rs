//! BMP, through the image crate.

use std::io::Cursor;

use image::{ImageDecoder, ImageFormat, ImageReader};
use loader_base::error::foreign;
use loader_base::{Result, ensure, error, ring};
use loader_format::orientation::Orientation;

use super::{Raster, check_size};
use crate::image::pixels::Pixels;
use crate::image::{MAX_PIXELS, Mode};

pub fn decode<'a>(data: &[u8], mode: Mode, buffer: &'a mut Vec<u8>) -> Result<Raster<'a>> {
    let damaged = |cause: image::ImageError| error!(Sample, "the image cannot be decoded ({cause})");
    let mut reader = ImageReader::with_format(Cursor::new(data), ImageFormat::Bmp);
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(8 * MAX_PIXELS);
    reader.limits(limits);
    let decoder = foreign(|| reader.into_decoder())?.map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width, height, data.len())?;

    // This decoder gives a palette's colours, from which its indices cannot be told.
    let channels = usize::from(decoder.color_type().channel_count());
    ensure!(
        mode != Mode::Labels || channels == 1,
        Sample,
        "its palette indices cannot be read; save the mask as a PNG"
    );
    let out = ring::scratch(buffer, decoder.total_bytes() as usize)?;
    // Runs may leave pixels out.
    out.fill(0);
    foreign(|| decoder.read_image(out))?.map_err(damaged)?;
    Ok(Raster::new(Pixels::whole(out, channels, width, height), Orientation::of_file(data)))
}
