//! Decodes an image by its content, whatever its extension says.

use std::ops::Range;

use loader_base::{Result, error};
use loader_format::image_metadata::is_avif;
use loader_format::orientation::Orientation;

use super::Image;
use super::formats::jpeg::Jpeg;
use super::formats::{self, Raster};
use super::geometry::View;
use super::pixels::Pixels;

/// The fractions of its size that an ordinary JPEG can be decoded at.
const SHRINKS: [usize; 3] = [8, 4, 2];

#[derive(Default)]
pub struct DecodeBuffers {
    decoded: DecoderOutputs,
    converted: Vec<u8>,
    upright: Vec<u8>,
}

#[derive(Default)]
struct DecoderOutputs {
    general: Vec<u8>,
    cropped_jpeg: (super::cropped_jpeg::Buffers, Vec<u8>),
}

/// Returns the view of an image, given its width and height.
pub type ChooseView<'a> = &'a mut dyn FnMut(u32, u32) -> Result<View>;

/// Chooses the view as soon as the image's size is known, and only once.
struct LazyView<'a> {
    image: &'a Image,
    choose: ChooseView<'a>,
    view: Option<View>,
}

/// The columns and rows of an image that are needed, at one `shrink`th of its size.
struct Region {
    area: [Range<u32>; 2],
    shrink: usize,
}

impl LazyView<'_> {
    fn view(&mut self, width: u32, height: u32) -> Result<View> {
        match self.view {
            Some(view) => Ok(view),
            None => Ok(*self.view.insert((self.choose)(width, height)?)),
        }
    }

    /// Returns the part of the stored image that the view of the upright one needs.
    fn region(&mut self, stored: [u32; 2], orientation: Orientation, may_shrink: bool) -> Result<Region> {
        let orientation = if self.image.exif { orientation } else { Orientation::UPRIGHT };
        let [width, height] = orientation.upright(stored);
        let view = self.view(width, height)?;
        // A reduced image ends in a partial pixel, which would shift everything if it came first.
        let is_aligned = |shrink: usize| {
            let mut axes = stored.into_iter().zip(orientation.mirrors());
            axes.all(|(side, mirrors)| !mirrors || side % shrink as u32 == 0)
        };
        let fits = |&shrink: &usize| view.x.step().min(view.y.step()) >= shrink as f64 && is_aligned(shrink);
        let shrink = SHRINKS.into_iter().find(fits).filter(|_| self.image.fast && may_shrink).unwrap_or(1);
        let area = orientation.upright(self.image.needed(&view, [1.0 / shrink as f64; 2]));
        Ok(Region { area: orientation.mirrored(area, stored.map(|side| side / shrink as u32)), shrink })
    }

    fn decode_jpeg<'a>(&mut self, data: &[u8], buffers: &'a mut DecoderOutputs) -> Result<Raster<'a>> {
        if let Some(frame) = super::cropped_jpeg::Frame::read(data) {
            let size = frame.size.map(|side| side as u32);
            formats::check_size(size[0], size[1], data.len())?;
            let orientation = Orientation::of_file(data);
            let Region { area, shrink } = self.region(size, orientation, true)?;
            let (scratch, out) = &mut buffers.cropped_jpeg;
            if let Some(pixels) = super::cropped_jpeg::decode(&frame, &area, shrink, scratch, out) {
                return Ok(Raster { size, ..Raster::new(pixels, orientation) });
            }
        }
        let jpeg = Jpeg::open(data)?;
        let size = [jpeg.width, jpeg.height];
        let [_, rows] = self.region(size, jpeg.orientation, false)?.area;
        Ok(Raster { size, ..Raster::new(jpeg.rows(rows, &mut buffers.general)?, jpeg.orientation) })
    }
}

/// Returns the view that `choose` makes of the image's size, and at least the pixels that it needs.
pub fn decode<'a>(
    data: &[u8],
    image: &Image,
    choose: ChooseView<'_>,
    buffers: &'a mut DecodeBuffers,
) -> Result<(Pixels<'a>, View)> {
    let DecodeBuffers { decoded, converted, upright } = buffers;
    let mut lazy_view = LazyView { image, choose, view: None };
    let area = &mut |size, orientation| Ok(lazy_view.region(size, orientation, false)?.area);
    let raster = match data {
        [0xff, 0xd8, 0xff, ..] => lazy_view.decode_jpeg(data, decoded),
        [0x89, b'P', b'N', b'G', ..] => formats::png::decode(data, image.mode, area, &mut decoded.general),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => {
            formats::webp::decode(data, image.mode, area, &mut decoded.general)
        }
        [b'B', b'M', ..] => formats::bmp::decode(data, image.mode, &mut decoded.general),
        [b'G', b'I', b'F', b'8', ..] => formats::gif::decode(data, image.mode, &mut decoded.general),
        _ if formats::tiff::is_tiff(data) => formats::tiff::decode(data, image.mode, &mut decoded.general),
        _ if is_avif(data) => formats::avif::decode(data, &mut decoded.general),
        _ => Err(error!(
            Sample,
            "it is not a JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF image (it has {} bytes, and begins \"{}\")",
            data.len(),
            data[..data.len().min(12)].escape_ascii()
        )),
    }?;
    let mut pixels = raster.pixels.convert(image.mode, image.background, converted)?;
    if raster.orientation != Orientation::UPRIGHT && (image.exif || raster.is_always_turned) {
        pixels = pixels.orient(raster.orientation, raster.size, upright)?;
    }
    Ok((pixels, lazy_view.view(pixels.width, pixels.height)?))
}
