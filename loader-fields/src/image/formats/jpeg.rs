//! JPEG through zune-jpeg, which stops after the last row that is needed.

use std::borrow::Cow;
use std::ops::Range;

use loader_base::error::foreign;
use loader_base::{Error, Result, ensure, error, ring};
use loader_format::orientation::Orientation;
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::check_size;
use super::jpeg_markers::{self, FrameHeader};
use crate::image::pixels::Pixels;

/// The bytes with which programs pad a file.
const PADDING: [u8; 3] = [0x00, 0xff, b' '];
pub(crate) const END_MARKER: [u8; 2] = [0xff, 0xd9];
/// This is more than the coded data of one unit can take.
const FILLER_BYTES: usize = 4096;

pub struct Jpeg<'a> {
    data: Cow<'a, [u8]>,
    frame: FrameHeader,
    pub width: u32,
    pub height: u32,
    pub orientation: Orientation,
}

impl<'a> Jpeg<'a> {
    pub fn open(data: &'a [u8]) -> Result<Self> {
        let outline = jpeg_markers::outline(data);
        let frame = outline.as_ref().map(|outline| &outline.frame).ok();
        let decoder = foreign(|| read_headers(data))?.map_err(|cause| failure(frame, cause))?;
        let (width, height) = decoder.dimensions().ok_or_else(|| failure(frame, "it has no size"))?;
        let (width, height) = (width as u32, height as u32);
        check_size(width, height, data.len())?;
        let orientation = Orientation::of_file(data);

        let outline = outline?;
        let mut jpeg = Self { data: data.into(), frame: outline.frame, width, height, orientation };
        if !outline.has_end {
            jpeg.supply_end()?;
        }
        Ok(jpeg)
    }

    /// Accepts a file that has padding in place of its end marker, if its last rows do not depend on what follows the data.
    /// Some cameras write such files, but a download that broke off may be padded too.
    fn supply_end(&mut self) -> Result<()> {
        let padding = self.data.last().filter(|last| PADDING.contains(last));
        let padded = self.data.iter().rev().take_while(|byte| Some(*byte) == padding).count();
        ensure!(padded > 1, Sample, "the JPEG is cut short");
        ensure!(
            !self.frame.is_progressive(),
            Sample,
            "a progressive JPEG with no end marker is not supported, since it may lack scans; convert it"
        );
        let mut coded = self.data[..self.data.len() - padded].to_vec();
        // A zero after this byte is part of the data.
        if coded.last() == Some(&0xff) {
            coded.push(0);
        }

        let mut last_rows = Vec::new();
        for filler in [0x55, 0x00] {
            self.data = [&coded[..], &[filler; FILLER_BYTES], &END_MARKER].concat().into();
            jpeg_markers::outline(&self.data)?;
            let mut buffer = Vec::new();
            let rows = self.rows(self.height.saturating_sub(32)..self.height, &mut buffer);
            last_rows.push(rows.ok().map(|pixels| pixels.data.to_vec()));
        }
        ensure!(
            last_rows[0].is_some() && last_rows[0] == last_rows[1],
            Sample,
            "the JPEG is cut short, and padded"
        );
        Ok(())
    }

    /// Decodes at least these rows.
    pub fn rows<'b>(&self, rows: Range<u32>, buffer: &'b mut Vec<u8>) -> Result<Pixels<'b>> {
        let failed = |cause| failure(Some(&self.frame), cause);
        let mut decoder = foreign(|| read_headers(&self.data))?.map_err(failed)?;
        let (space, channels) = match decoder.input_colorspace() {
            Some(ColorSpace::Luma) => (ColorSpace::Luma, 1),
            _ => (ColorSpace::RGB, 3),
        };
        decoder.set_options(decoder.options().jpeg_set_out_colorspace(space));
        let stride = self.width as usize * channels;
        if self.frame.is_lossless() {
            let out = ring::scratch(buffer, self.height as usize * stride)?;
            foreign(|| decoder.decode_into(out))?.map_err(failed)?;
            return Ok(Pixels::whole(out, channels, self.width, self.height));
        }

        let out = ring::scratch(buffer, rows.len() * stride)?;
        let mut session = decoder.scanline_output();
        foreign(|| session.start())?.map_err(failed)?;
        while let Some(left @ 1..) = (rows.end as usize).checked_sub(session.output_scanline()) {
            let status = match left.checked_sub(rows.len()) {
                Some(above @ 1..) => foreign(|| session.skip_scanlines(above))?,
                _ => foreign(|| session.read_scanlines(&mut out[(rows.len() - left) * stride..], stride))?,
            };
            let has_advanced =
                matches!(status.map_err(failed)?, ScanlineReadStatus::RowsProcessed { rows: 1.. });
            ensure!(has_advanced, Sample, "the JPEG is cut short");
        }
        Ok(Pixels { top: rows.start, ..Pixels::whole(out, channels, self.width, rows.len() as u32) })
    }
}

fn read_headers(data: &[u8]) -> Result<JpegDecoder<ZCursor<&[u8]>>, zune_jpeg::errors::DecodeErrors> {
    let options =
        DecoderOptions::new_fast().set_strict_mode(false).set_max_width(1 << 16).set_max_height(1 << 16);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(data), options);
    decoder.decode_headers()?;
    Ok(decoder)
}

fn failure(frame: Option<&FrameHeader>, cause: impl std::fmt::Display) -> Error {
    match frame.and_then(FrameHeader::unsupported_feature) {
        Some(unsupported_feature) => error!(
            Sample,
            "this kind of JPEG is not supported ({unsupported_feature}); convert it, or read it with Bytes and a transform"
        ),
        None => error!(Sample, "the JPEG is damaged ({})", cause.to_string().trim().trim_matches('"')),
    }
}
