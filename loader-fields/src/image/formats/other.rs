//! WebP and BMP, through the image crate.

use std::io::Cursor;

use image::{ImageDecoder, ImageFormat, ImageReader};
use loader_base::error::foreign;
use loader_base::{Result, ensure, error, ring};
use loader_format::orientation::Orientation;

use super::{Raster, check_size};
use crate::image::pixels::Pixels;
use crate::image::{MAX_PIXELS, Mode};

pub fn decode<'a>(data: &[u8], mode: Mode, buffer: &'a mut Vec<u8>) -> Result<Raster<'a>> {
    let format =
        image::guess_format(data).ok().filter(|it| matches!(it, ImageFormat::WebP | ImageFormat::Bmp));
    let format = format.ok_or_else(|| {
        let start = data[..data.len().min(12)].escape_ascii();
        error!(
            Sample,
            "it is not a JPEG, PNG, WebP, GIF, BMP or TIFF image (it has {} bytes, and begins \"{start}\")",
            data.len()
        )
    })?;
    let damaged = |cause: image::ImageError| error!(Sample, "the image cannot be decoded ({cause})");
    let mut reader = ImageReader::with_format(Cursor::new(data), format);
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(8 * MAX_PIXELS);
    reader.limits(limits);
    let decoder = foreign(|| reader.into_decoder())?.map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width, height, data.len())?;

    // These decoders give a palette's colours, from which its indices cannot be told.
    let channels = usize::from(decoder.color_type().channel_count());
    ensure!(
        mode != Mode::Labels || channels == 1,
        Sample,
        "its palette indices cannot be read; save the mask as a PNG"
    );
    let out = ring::scratch(buffer, decoder.total_bytes() as usize)?;
    // An animation's first frame may not cover the canvas.
    out.fill(0);
    foreign(|| decoder.read_image(out))?.map_err(damaged)?;
    Ok(Raster::new(Pixels::whole(out, channels, width, height), Orientation::of_file(data)))
}
