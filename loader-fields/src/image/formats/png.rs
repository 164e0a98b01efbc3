//! PNG, through the png crate.

use std::io::Cursor;

use loader_base::error::foreign;
use loader_base::{Error, Result, ensure, error, ring};
use loader_format::orientation::Orientation;
use png::{ColorType, DecodingError, Transformations};

use super::{Raster, check_size, narrow, unpack_bits};
use crate::image::Mode;
use crate::image::pixels::Pixels;

/// Deflate shrinks by at most 1,032 times, and expanding a one-bit palette adds 32 more.
const MAX_EXPANSION: usize = 1032 * 32;

fn damaged(cause: DecodingError) -> Error {
    match cause {
        DecodingError::IoError(_) => error!(Sample, "the PNG is cut short"),
        _ => error!(Sample, "the PNG is damaged ({cause})"),
    }
}

pub fn decode<'a>(data: &[u8], mode: Mode, buffer: &'a mut Vec<u8>) -> Result<Raster<'a>> {
    let mut decoder = png::Decoder::new(Cursor::new(data));
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let header = foreign(|| decoder.read_header_info().cloned())?.map_err(damaged)?;
    let (width, height) = header.size();
    let is_grey = header.color_type == ColorType::Grayscale;
    check_size(width, height, data.len())?;
    // Expanding would turn a mask's palette indices into colours, and give 16-bit grey an alpha channel.
    let keeps_values = mode == Mode::Labels || (mode.is_wide() && header.bit_depth == png::BitDepth::Sixteen);
    decoder.set_transformations(if keeps_values {
        Transformations::IDENTITY
    } else {
        Transformations::EXPAND
    });

    let mut reader = foreign(|| decoder.read_info())?.map_err(damaged)?;
    let pixels = width as usize * height as usize;
    let size = reader.output_buffer_size().unwrap_or(usize::MAX);
    ensure!(size / MAX_EXPANSION <= data.len(), Sample, "the PNG is cut short");
    let out = ring::scratch(buffer, size.max(pixels))?;
    let frame = foreign(|| reader.next_frame(&mut out[..size]))?.map_err(damaged)?;

    let pixel_bytes = match (frame.color_type.samples(), frame.bit_depth as usize) {
        (channels, 16) => narrow(&mut out[..size], channels, mode, u16::from_be_bytes)?,
        (2, _) if mode.is_wide() => {
            (0..pixels).for_each(|at| out[2 * at + 1] = 0);
            2
        }
        (channels, 8) => channels,
        (_, bits) => {
            // As in Pillow's arrays, grey of 2 or 4 bits is spread up to 255, and all else is kept.
            let gain = if is_grey && bits > 1 { 255 / ((1 << bits) - 1) } else { 1 };
            unpack_bits(out, [width as usize, height as usize], frame.line_size, bits, gain);
            1
        }
    };
    Ok(Raster::new(Pixels::whole(out, pixel_bytes, width, height), Orientation::of_file(data)))
}
