//! Decodes an image by its content, whatever its extension says.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{ColorType, ImageDecoder, ImageFormat, ImageReader};

use super::geometry::View;
use super::jpeg::Jpeg;
use super::pixels::Pixels;
use super::{Image, MAX_PIXELS, Mode};
use crate::error::guarded;
use crate::{Error, Kind, Result, ensure, error, ring};

#[derive(Default)]
pub struct Buffers {
    decoded: Vec<u8>,
    converted: Vec<u8>,
    upright: Vec<u8>,
    #[cfg(target_arch = "x86_64")]
    baseline: (super::baseline::Buffers, Vec<u8>),
}

fn check_size(width: u32, height: u32) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(
        (1..=MAX_PIXELS).contains(&pixels),
        Sample,
        "the image is {width}x{height}, and the limit is 1 to {MAX_PIXELS} pixels"
    );
    Ok(())
}

fn orientation(exif: Option<&[u8]>) -> u8 {
    let exif = exif.map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
    exif.and_then(Orientation::from_exif_chunk).map_or(1, Orientation::to_exif)
}

/// The view that `choose` makes of the image's size, and at least the pixels that it needs.
pub fn decode<'a>(
    data: &[u8],
    image: &Image,
    mut choose: impl FnMut(u32, u32) -> Result<View>,
    buffers: &'a mut Buffers,
) -> Result<(Pixels<'a>, View)> {
    let (mut view, decoded, converted, upright) =
        (None, &mut buffers.decoded, &mut buffers.converted, &mut buffers.upright);
    #[cfg(target_arch = "x86_64")]
    let baseline = &mut buffers.baseline;
    let read = guarded(|| match data {
        [0xff, 0xd8, 0xff, ..] => {
            let mut plan = |size: [u32; 2], exif: Option<&[u8]>, may_shrink: bool| {
                check_size(size[0], size[1])?;
                let turn = if image.exif { orientation(exif) } else { 1 };
                if turn != 1 {
                    return Ok((size.map(|side| 0..side), 1, turn));
                }
                let view = *view.insert(choose(size[0], size[1])?);
                let fits = |&shrink: &usize| {
                    image.fast && may_shrink && view.x.step().min(view.y.step()) >= shrink as f64
                };
                let shrink = [8, 4, 2].into_iter().find(fits).unwrap_or(1);
                Ok::<_, Error>((image.needed(&view, [1.0 / shrink as f64; 2]), shrink, turn))
            };
            #[cfg(target_arch = "x86_64")]
            if let Some(frame) = super::baseline::Frame::read(data) {
                let (area, shrink, turn) = plan(frame.size.map(|side| side as u32), frame.exif, true)?;
                if let Some(pixels) =
                    super::baseline::decode(&frame, &area, shrink, &mut baseline.0, &mut baseline.1)
                {
                    return Ok((pixels, turn));
                }
            }
            let jpeg = Jpeg::open(data)?;
            let ([_, rows], _, turn) = plan([jpeg.width, jpeg.height], jpeg.exif(), false)?;
            Ok((jpeg.rows(rows, decoded)?, turn))
        }
        [0x89, b'P', b'N', b'G', ..] => png(data, image.mode, decoded),
        _ => other(data, image.mode, decoded),
    });
    // A library that panics on a hostile file has still only met a bad sample.
    let (pixels, turn) = read.map_err(|error| match error.kind() {
        Kind::Internal => error!(Sample, "the image is damaged, and its decoder gave up"),
        _ => error,
    })?;
    let mut pixels = pixels.convert(image.mode, converted)?;
    if image.exif && turn != 1 {
        pixels = pixels.orient(turn, upright)?;
    }
    Ok((pixels, view.map_or_else(|| choose(pixels.width, pixels.height), Ok)?))
}

/// Makes 16-bit samples into bytes, in place, and says how many bytes a pixel then has. Pillow clips
/// plain grey, and keeps the high byte of the rest. Labels stay whole.
fn narrow(
    data: &mut [u8],
    channels: usize,
    is_grey: bool,
    mode: Mode,
    read: fn([u8; 2]) -> u16,
) -> Result<usize> {
    ensure!(
        mode != Mode::Labels || channels == 1,
        Sample,
        "it has several 16-bit channels; save a mask as a grey PNG"
    );
    for at in 0..data.len() / 2 {
        let value = read([data[2 * at], data[2 * at + 1]]);
        match mode {
            Mode::Labels => data[2 * at..][..2].copy_from_slice(&value.to_le_bytes()),
            _ => data[at] = if is_grey { value.min(255) } else { value >> 8 } as u8,
        }
    }
    Ok(if mode == Mode::Labels { 2 } else { channels })
}

fn png<'a>(data: &[u8], mode: Mode, buffer: &'a mut Vec<u8>) -> Result<(Pixels<'a>, u8)> {
    let damaged = |cause: png::DecodingError| match cause {
        png::DecodingError::IoError(_) => error!(Sample, "the PNG is cut short"),
        _ => error!(Sample, "the PNG is damaged ({cause})"),
    };
    let mut decoder = png::Decoder::new(Cursor::new(data));
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder.set_transformations(if mode == Mode::Labels {
        png::Transformations::IDENTITY
    } else {
        png::Transformations::EXPAND
    });
    let (width, height) = decoder.read_header_info().map_err(damaged)?.size();
    check_size(width, height)?;
    let mut reader = decoder.read_info().map_err(damaged)?;
    let (pixels, size) =
        (width as usize * height as usize, reader.output_buffer_size().unwrap_or(usize::MAX));
    // Deflate shrinks by at most 1,032 times, and expanding a one-bit palette adds 32 more.
    ensure!(size / (1032 * 32) <= data.len(), Sample, "the PNG is cut short");
    let out = ring::scratch(buffer, size.max(pixels))?;
    let frame = reader.next_frame(&mut out[..size]).map_err(damaged)?;
    let is_grey = reader.info().color_type == png::ColorType::Grayscale;
    let channels = match (frame.color_type.samples(), frame.bit_depth as usize) {
        (channels, 16) => narrow(&mut out[..size], channels, is_grey, mode, u16::from_be_bytes)?,
        (2, _) if mode == Mode::Labels => {
            (0..pixels).for_each(|at| out[2 * at + 1] = 0);
            2
        }
        (channels, 8) => channels,
        (_, bits) => {
            // As in Pillow's arrays, grey of 2 or 4 bits is spread up to 255, and all else is kept.
            let (top, columns) = ((1u8 << bits) - 1, width as usize);
            let gain = if is_grey && bits > 1 { 255 / top } else { 1 };
            for at in (0..pixels).rev() {
                let (row, bit) = (at / columns, at % columns * bits);
                out[at] = (out[row * frame.line_size + bit / 8] >> (8 - bits - bit % 8) & top) * gain;
            }
            1
        }
    };
    Ok((Pixels::whole(out, channels, width, height), orientation(reader.info().exif_metadata.as_deref())))
}

fn other<'a>(data: &[u8], mode: Mode, buffer: &'a mut Vec<u8>) -> Result<(Pixels<'a>, u8)> {
    let known = [ImageFormat::WebP, ImageFormat::Gif, ImageFormat::Bmp, ImageFormat::Tiff];
    let format = image::guess_format(data).ok().filter(|format| known.contains(format)).ok_or_else(|| {
        let start = data[..data.len().min(12)].escape_ascii();
        error!(
            Sample,
            "it is not a JPEG, PNG, WebP, GIF, BMP or TIFF image (it has {} bytes, and begins \"{start}\")",
            data.len()
        )
    })?;
    let damaged =
        |cause: image::ImageError| Error::new(Kind::Sample, format!("the image cannot be decoded ({cause})"));
    let indexed = super::tiff::without_palette(data);
    let mut reader =
        ImageReader::with_format(Cursor::new(indexed.as_ref().map_or(data, |(grey, _)| grey)), format);
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(8 * MAX_PIXELS);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let ((width, height), colour) = (decoder.dimensions(), decoder.color_type());
    check_size(width, height)?;
    let channels = usize::from(colour.channel_count());
    ensure!(
        colour.bytes_per_pixel() <= 2 * colour.channel_count(),
        Sample,
        "its pixels are floats; store it as .npy, and read it with Array"
    );
    // These decoders give a palette's colours, from which its indices cannot be told.
    ensure!(
        mode != Mode::Labels || channels == 1,
        Sample,
        "only a PNG keeps a mask's palette indices; save it as one"
    );
    let turn = decoder.orientation().map_or(1, Orientation::to_exif);
    let size = decoder.total_bytes() as usize;
    let palette = indexed
        .as_ref()
        .map(|(_, colours)| colours)
        .filter(|_| colour == ColorType::L8 && mode != Mode::Labels);
    let out = ring::scratch(buffer, if palette.is_some() { 3 * size } else { size })?;
    // An animation's first frame may not cover the canvas.
    out.fill(0);
    decoder.read_image(&mut out[..size]).map_err(damaged)?;
    if let Some(colours) = palette {
        for at in (0..size).rev() {
            let colour = colours[usize::from(out[at])];
            out[3 * at..][..3].copy_from_slice(&colour);
        }
        return Ok((Pixels::whole(out, 3, width, height), turn));
    }
    let is_wide = colour.bytes_per_pixel() > colour.channel_count();
    let channels = if is_wide {
        narrow(out, channels, colour == ColorType::L16, mode, u16::from_ne_bytes)?
    } else {
        channels
    };
    Ok((Pixels::whole(out, channels, width, height), turn))
}
