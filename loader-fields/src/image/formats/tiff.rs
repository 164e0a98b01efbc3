//! The first image of a TIFF or BigTIFF. The tiff crate gives its samples, and their colours are made here.

use std::borrow::Cow;
use std::io::Cursor;

use loader_base::error::foreign;
use loader_base::{Error, Result, ensure, error, ring};
use loader_format::orientation::Orientation;
use tiff::decoder::{ChunkType, Decoder, Limits};
use tiff::tags::Tag;
use tiff::{ColorType, TiffError};

use super::{Raster, apply_palette, check_size, narrow, unpack_bits};
use crate::image::pixels::Pixels;
use crate::image::{MAX_PIXELS, Mode};

const PHOTOMETRIC_TAG: usize = 262;
const BLACK_IS_ZERO: u8 = 1;
const PALETTE: u16 = 3;
const UNSIGNED: u16 = 1;
const PREMULTIPLIED: u16 = 1;
const JPEG_COMPRESSION: u16 = 7;
const YCBCR_COEFFICIENTS: Tag = Tag::Unknown(529);
const REFERENCE_BLACK_WHITE: Tag = Tag::Unknown(532);

type Tiff<'a> = Decoder<Cursor<&'a [u8]>>;

pub(crate) fn is_tiff(data: &[u8]) -> bool {
    matches!(data, [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..])
}

fn failed(cause: TiffError) -> Error {
    match cause {
        TiffError::UnsupportedError(what) => unsupported(what),
        _ => error!(Sample, "the TIFF is damaged ({cause})"),
    }
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    error!(
        Sample,
        "this kind of TIFF is not supported ({what}); convert it, or read it with Bytes and a transform"
    )
}

fn open(data: &[u8]) -> Result<Tiff<'_>> {
    let mut limits = Limits::default();
    limits.intermediate_buffer_size = 8 * MAX_PIXELS as usize;
    Ok(foreign(|| Decoder::new(Cursor::new(data)))?.map_err(failed)?.with_limits(limits))
}

fn numbers(tiff: &mut Tiff<'_>, tag: Tag) -> Result<Vec<u16>> {
    Ok(foreign(|| tiff.find_tag_unsigned_vec(tag))?.map_err(failed)?.unwrap_or_default())
}

/// Returns a copy of a palette file that is declared to be grey, so that it decodes to its indices. The tiff crate refuses
/// a palette.
fn declared_grey(data: &[u8]) -> Option<Vec<u8>> {
    let is_big_endian = data[0] == b'M';
    let number = |at: usize, length: usize| {
        let bytes = data.get(at..at.checked_add(length)?)?.iter();
        let join = |value, &byte| value << 8 | usize::from(byte);
        Some(if is_big_endian { bytes.fold(0, join) } else { bytes.rev().fold(0, join) })
    };
    // A directory is a count and then entries: a tag, a type, a count and a value. BigTIFF widens them.
    let (word, count_bytes) = if data[2..4].contains(&b'+') { (8, 8) } else { (4, 2) };
    let directory = number(word, word)?;
    let entries = (0..number(directory, count_bytes)?.min(data.len()))
        .map(|it| directory + count_bytes + it * (4 + 2 * word));
    let value = entries.into_iter().find(|&entry| number(entry, 2) == Some(PHOTOMETRIC_TAG))? + 4 + word;
    let mut grey = data.to_vec();
    *grey.get_mut(value + usize::from(is_big_endian))? = BLACK_IS_ZERO;
    Some(grey)
}

/// Returns the file's palette, if it has one. The colour map holds all reds, then all greens, then all blues, in 16 bits.
fn palette(tiff: &mut Tiff<'_>) -> Result<Option<[[u8; 3]; 256]>> {
    if numbers(tiff, Tag::PhotometricInterpretation)? != [PALETTE] {
        return Ok(None);
    }
    let map = numbers(tiff, Tag::ColorMap)?;
    let count = map.len() / 3;
    let level = |channel: usize, index: usize| {
        if index < count { (map[channel * count + index] >> 8) as u8 } else { 0 }
    };
    Ok(Some(std::array::from_fn(|index| [0, 1, 2].map(|channel| level(channel, index)))))
}

pub fn decode<'a>(data: &[u8], mode: Mode, buffer: &'a mut Vec<u8>) -> Result<Raster<'a>> {
    let palette = palette(&mut open(data)?)?;
    let readable = palette.and_then(|_| declared_grey(data)).map_or(Cow::Borrowed(data), Cow::Owned);
    let mut tiff = open(&readable)?;
    let (width, height) = tiff.dimensions().map_err(failed)?;
    check_size(width, height, data.len())?;
    let colour = foreign(|| tiff.colortype())?.map_err(failed)?;
    let bits = usize::from(colour.bit_depth());
    let is_unsigned = numbers(&mut tiff, Tag::SampleFormat)?.iter().all(|&format| format == UNSIGNED);
    ensure!(
        is_unsigned && bits <= 16,
        Sample,
        "its pixels are floats, signed or 32 bits wide; store it as .npy, and read it with Array"
    );

    let count = width as usize * height as usize;
    let mut channels = usize::from(colour.num_samples());
    let is_known = matches!(bits, 8 | 16) || (channels == 1 && matches!(bits, 1 | 2 | 4));
    if !is_known || channels > 5 || (palette.is_some() && bits > 8) {
        return Err(unsupported(format_args!("{channels} channels of {bits} bits")));
    }
    let out = ring::scratch(buffer, count * (channels * bits.div_ceil(8)).max(3))?;
    read_samples(&mut tiff, out, count * channels * bits.div_ceil(8), bits / 8)?;

    if bits == 16 {
        channels = narrow(&mut out[..2 * count * channels], channels, mode, u16::from_ne_bytes)?;
    } else if bits < 8 {
        let keeps_values = palette.is_some() || (mode == Mode::Labels && bits == 1);
        let gain = if keeps_values { 1 } else { 255 / ((1 << bits) - 1) };
        unpack_bits(out, [width as usize, height as usize], (width as usize * bits).div_ceil(8), bits, gain);
    }
    match palette.filter(|_| mode != Mode::Labels) {
        Some(palette) => {
            apply_palette(out, count, &palette);
            channels = 3;
        }
        None => {
            channels = to_pillows_colours(&mut tiff, colour, &mut out[..count * channels], channels, mode)?
        }
    }

    let orientation = numbers(&mut tiff, Tag::Orientation).ok().and_then(|it| it.first().copied());
    let orientation = Orientation::new(orientation.unwrap_or_default());
    Ok(Raster {
        is_always_turned: true,
        ..Raster::new(Pixels::whole(out, channels, width, height), orientation)
    })
}

/// Fills the start of `out`, at most `size` bytes, with the channels of each pixel side by side.
fn read_samples(tiff: &mut Tiff<'_>, out: &mut [u8], size: usize, sample_bytes: usize) -> Result<()> {
    let layout = foreign(|| tiff.image_buffer_layout())?.map_err(failed)?;
    if layout.planes == 1 && layout.complete_len <= size {
        return foreign(|| tiff.read_image_bytes(&mut out[..layout.complete_len]))?.map_err(failed);
    }
    let plane_bytes = layout.plane_stride.map_or(0, usize::from);
    if sample_bytes == 0
        || plane_bytes == 0
        || !size.is_multiple_of(plane_bytes)
        || size > layout.complete_len
    {
        return Err(unsupported("the layout of its planes"));
    }
    let mut planes = ring::zeroed(size as u64)?;
    match tiff.get_chunk_type() {
        ChunkType::Strip => foreign(|| tiff.read_image_bytes(&mut planes))?.map_err(failed)?,
        ChunkType::Tile => read_tiled_planes(tiff, planes.chunks_exact_mut(plane_bytes), sample_bytes)?,
    }
    let pixel_bytes = size / plane_bytes * sample_bytes;
    for (channel, plane) in planes.chunks_exact(plane_bytes).enumerate() {
        for (pixel, sample) in out.chunks_exact_mut(pixel_bytes).zip(plane.chunks_exact(sample_bytes)) {
            pixel[channel * sample_bytes..][..sample_bytes].copy_from_slice(sample);
        }
    }
    Ok(())
}

/// Reads planes one tile at a time. Asked for all at once, the tiff crate overruns the lower edge of all but the first.
fn read_tiled_planes<'a>(
    tiff: &mut Tiff<'_>,
    planes: impl Iterator<Item = &'a mut [u8]>,
    sample_bytes: usize,
) -> Result<()> {
    let ((width, _), (tile_width, tile_height)) =
        (tiff.dimensions().map_err(failed)?, tiff.chunk_dimensions());
    check_size(tile_width, tile_height, usize::MAX)?;
    let [row_bytes, tile_row_bytes] = [width, tile_width].map(|side| side as usize * sample_bytes);
    let mut tile = ring::zeroed(tile_row_bytes as u64 * u64::from(tile_height))?;
    let mut number = 0;
    for band in planes.flat_map(|plane| plane.chunks_mut(row_bytes * tile_height as usize)) {
        for left in (0..row_bytes).step_by(tile_row_bytes) {
            foreign(|| tiff.read_chunk_bytes(number, &mut tile))?.map_err(failed)?;
            let used = tile_row_bytes.min(row_bytes - left);
            for (row, tile_row) in band.chunks_exact_mut(row_bytes).zip(tile.chunks_exact(used)) {
                row[left..][..used].copy_from_slice(tile_row);
            }
            number += 1;
        }
    }
    Ok(())
}

/// Makes 8-bit pixels grey, grey and alpha, RGB or RGBA, in place, and says how many bytes each then has.
fn to_pillows_colours(
    tiff: &mut Tiff<'_>,
    colour: ColorType,
    data: &mut [u8],
    channels: usize,
    mode: Mode,
) -> Result<usize> {
    match colour {
        ColorType::Gray(_) | ColorType::RGB(_) => Ok(channels),
        ColorType::GrayA(_) | ColorType::Multiband { num_samples: 2, .. } => {
            if mode.is_wide() {
                data.as_chunks_mut::<2>().0.iter_mut().for_each(|[_, alpha]| *alpha = 0);
            }
            Ok(2)
        }
        ColorType::RGBA(_) => {
            if numbers(tiff, Tag::ExtraSamples)?.first() == Some(&PREMULTIPLIED) {
                data.as_chunks_mut::<4>().0.iter_mut().for_each(divide_by_alpha);
            }
            Ok(4)
        }
        ColorType::CMYK(_) | ColorType::CMYKA(_) => {
            for at in 0..data.len() / channels {
                let ink = &data[at * channels..];
                let level =
                    |channel: usize| (u32::from(255 - ink[channel]) * u32::from(255 - ink[3]) + 127) / 255;
                let rgb = [0, 1, 2].map(|channel| level(channel) as u8);
                data[3 * at..][..3].copy_from_slice(&rgb);
            }
            Ok(3)
        }
        ColorType::YCbCr(_) => {
            let ycbcr = YCbCr::of(tiff)?;
            data.as_chunks_mut::<3>().0.iter_mut().for_each(|pixel| *pixel = ycbcr.to_rgb(*pixel));
            Ok(3)
        }
        other => Err(unsupported(format_args!("its colours are {other:?}"))),
    }
}

fn divide_by_alpha([red, green, blue, alpha]: &mut [u8; 4]) {
    for level in [red, green, blue] {
        *level = (u32::from(*level) * 255).checked_div(u32::from(*alpha)).map_or(0, |it| it.min(255) as u8);
    }
}

/// How a file codes its colours, as section 21 of TIFF 6.0 has it.
struct YCbCr {
    /// The shares of red, green and blue in luma.
    weights: [f32; 3],
    /// The codes of zero and of the top of the range, for each channel in turn.
    reference: [f32; 6],
}

impl YCbCr {
    fn of(tiff: &mut Tiff<'_>) -> Result<Self> {
        let usual =
            Self { weights: [0.299, 0.587, 0.114], reference: [0.0, 255.0, 128.0, 255.0, 128.0, 255.0] };
        // libtiff leaves the colours of an embedded JPEG to libjpeg, which knows only the usual ones.
        if numbers(tiff, Tag::Compression)? == [JPEG_COMPRESSION] {
            return Ok(usual);
        }
        Ok(Self {
            weights: fractions(tiff, YCBCR_COEFFICIENTS).unwrap_or(usual.weights),
            reference: fractions(tiff, REFERENCE_BLACK_WHITE).unwrap_or(usual.reference),
        })
    }

    fn to_rgb(&self, codes: [u8; 3]) -> [u8; 3] {
        let scaled = |channel: usize, range: f32| {
            let [zero, top] = [self.reference[2 * channel], self.reference[2 * channel + 1]];
            (f32::from(codes[channel]) - zero) * range / (top - zero)
        };
        let [red_weight, green_weight, blue_weight] = self.weights;
        let luma = scaled(0, 255.0);
        let blue = luma + scaled(1, 127.0) * (2.0 - 2.0 * blue_weight);
        let red = luma + scaled(2, 127.0) * (2.0 - 2.0 * red_weight);
        let green = (luma - red_weight * red - blue_weight * blue) / green_weight;
        [red, green, blue].map(|level| level.round() as u8)
    }
}

fn fractions<const N: usize>(tiff: &mut Tiff<'_>, tag: Tag) -> Option<[f32; N]> {
    use tiff::decoder::ifd::Value;
    let Value::List(items) = tiff.find_tag(Tag::from_u16_exhaustive(tag.to_u16())).ok()?? else {
        return None;
    };
    let fraction = |item: &Value| match *item {
        Value::Rational(numerator, denominator @ 1..) => Some(numerator as f32 / denominator as f32),
        _ => None,
    };
    items.iter().map(fraction).collect::<Option<Vec<f32>>>()?.try_into().ok()
}
