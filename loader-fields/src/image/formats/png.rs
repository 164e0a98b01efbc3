//! PNG through the png crate, which stops after the last row that is needed.

use std::io::Cursor;

use loader_base::error::foreign;
use loader_base::{Error, Result, ensure, error, ring};
use loader_format::orientation::Orientation;
use png::{ColorType, DecodingError, Transformations};

use super::{ChooseArea, Raster, check_size, narrow, unpack_bits};
use crate::image::Mode;
use crate::image::pixels::Pixels;

/// Deflate shrinks by at most 1,032 times, and expanding a one-bit palette adds 32 more.
const MAX_EXPANSION: usize = 1032 * 32;

fn damaged(cause: DecodingError) -> Error {
    match cause {
        DecodingError::IoError(_) => error!(Sample, "the PNG is cut short"),
        // The decoder describes a broken format with the debug text of its own types.
        DecodingError::Format(_) => error!(Sample, "the PNG is damaged"),
        _ => error!(Sample, "the PNG cannot be decoded ({cause})"),
    }
}

/// Returns whether all chunks up to the last one are there, and match their checksums.
fn is_intact(data: &[u8]) -> Option<bool> {
    let mut rest = data.get(8..)?;
    loop {
        let (length, after) = rest.split_first_chunk()?;
        let (chunk, after) = after.split_at_checked(4 + u32::from_be_bytes(*length) as usize)?;
        let (checksum, after) = after.split_first_chunk()?;
        let matches = crc32fast::hash(chunk) == u32::from_be_bytes(*checksum);
        if !matches || chunk.starts_with(b"IEND") {
            return Some(matches);
        }
        rest = after;
    }
}

pub fn decode<'a>(
    data: &[u8],
    mode: Mode,
    choose: ChooseArea<'_>,
    buffer: &'a mut Vec<u8>,
) -> Result<Raster<'a>> {
    let (mut decoder, is_intact) = (png::Decoder::new(Cursor::new(data)), is_intact(data) == Some(true));
    if is_intact {
        decoder.ignore_checksums(true);
    }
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
    let size = reader.output_buffer_size().unwrap_or(usize::MAX);
    ensure!(size / MAX_EXPANSION <= data.len(), Sample, "the PNG is cut short");
    // Whether an image is bad must not depend on its crop, so a file that may be bad is decoded whole. The modes of 16
    // bits refuse any pixel in colour.
    let orientation = Orientation::of_file(data);
    let may_stop = is_intact && !header.interlaced && !mode.is_wide() && !reader.info().is_animated();
    let rows = if may_stop { choose([width, height], orientation)?[1].end } else { height };
    let (pixels, line_size) = (width as usize * rows as usize, size / height as usize);
    let size = line_size * rows as usize;
    let out = ring::scratch(buffer, size.max(pixels))?;
    if rows == height {
        foreign(|| reader.next_frame(&mut out[..size]))?.map_err(damaged)?;
    } else {
        let mut lines = out[..size].chunks_exact_mut(line_size);
        foreign(|| lines.try_for_each(|line| reader.read_row(line).map(drop)))?.map_err(damaged)?;
    }

    let (colour, depth) = reader.output_color_type();
    let pixel_bytes = match (colour.samples(), depth as usize) {
        (channels, 16) => narrow(&mut out[..size], channels, mode, u16::from_be_bytes)?,
        (2, _) if mode.is_wide() => {
            (0..pixels).for_each(|at| out[2 * at + 1] = 0);
            2
        }
        (channels, 8) => channels,
        (_, bits) => {
            // As in Pillow's arrays, grey of 2 or 4 bits is spread up to 255, and all else is kept.
            let gain = if is_grey && bits > 1 { 255 / ((1 << bits) - 1) } else { 1 };
            unpack_bits(out, [width as usize, rows as usize], line_size, bits, gain);
            1
        }
    };
    Ok(Raster {
        size: [width, height],
        ..Raster::new(Pixels::whole(out, pixel_bytes, width, rows), orientation)
    })
}
