//! JPEG through zune-jpeg, which stops after the last row that is needed.

use std::ops::Range;

use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::pixels::Pixels;
use crate::{Error, Result, ensure, error, ring};

pub struct Jpeg<'a> {
    decoder: JpegDecoder<ZCursor<&'a [u8]>>,
    data: &'a [u8],
    pub width: u32,
    pub height: u32,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Sample, "the JPEG is damaged ({})", cause.to_string().trim().trim_matches('"'))
}

/// Whether the last scan is followed by an end marker. Thumbnails have ends of their own, but inside
/// segments, and entropy-coded data never holds a marker by chance.
pub fn is_whole(data: &[u8]) -> bool {
    let (mut at, mut scanned) = (2, false);
    while let Some(found) = data.get(at..).and_then(|rest| memchr::memchr(0xff, rest)) {
        at += found + 1;
        match data[at..] {
            [0xd9, ..] => return scanned,
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => {}
            [0xda, ..] if data.ends_with(&[0xff, 0xd9]) => return true,
            [marker, high, low, ..] => {
                scanned |= marker == 0xda;
                at += 1 + usize::from(u16::from_be_bytes([high, low]));
            }
            _ => break,
        }
    }
    false
}

impl<'a> Jpeg<'a> {
    pub fn open(data: &'a [u8]) -> Result<Self> {
        let options =
            DecoderOptions::new_fast().set_strict_mode(false).set_max_width(1 << 16).set_max_height(1 << 16);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(data), options);
        decoder.decode_headers().map_err(damaged)?;
        let (width, height) = decoder.dimensions().ok_or_else(|| damaged("it has no size"))?;
        Ok(Self { decoder, data, width: width as u32, height: height as u32 })
    }

    pub fn exif(&self) -> Option<&[u8]> {
        self.decoder.exif().map(Vec::as_slice)
    }

    pub fn rows<'b>(mut self, rows: Range<u32>, buffer: &'b mut Vec<u8>) -> Result<Pixels<'b>> {
        // Whether an image is bad must not depend on its crop, so the end is looked for first.
        ensure!(is_whole(self.data), Sample, "the JPEG is cut short");
        let (space, channels) = match self.decoder.input_colorspace() {
            Some(ColorSpace::Luma) => (ColorSpace::Luma, 1),
            _ => (ColorSpace::RGB, 3),
        };
        self.decoder.set_options(self.decoder.options().jpeg_set_out_colorspace(space));
        let stride = self.width as usize * channels;
        let out = ring::scratch(buffer, rows.len() * stride)?;
        let mut session = self.decoder.scanline_output();
        session.start().map_err(damaged)?;
        while let Some(left @ 1..) = (rows.end as usize).checked_sub(session.output_scanline()) {
            let status = match left.checked_sub(rows.len()) {
                Some(above @ 1..) => session.skip_scanlines(above),
                _ => session.read_scanlines(&mut out[(rows.len() - left) * stride..], stride),
            };
            ensure!(
                matches!(status.map_err(damaged)?, ScanlineReadStatus::RowsProcessed { rows: 1.. }),
                Sample,
                "the JPEG is cut short"
            );
        }
        Ok(Pixels { top: rows.start, ..Pixels::whole(out, channels, self.width, rows.len() as u32) })
    }
}
