//! Decodes an image by its content, whatever its extension says.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::Image;
use super::formats::jpeg::Jpeg;
use super::formats::{self, Raster, UPRIGHT};
use super::geometry::View;
use super::pixels::Pixels;
use crate::Result;

/// The fractions of its size that an ordinary JPEG can be decoded at.
const SHRINKS: [usize; 3] = [8, 4, 2];

#[derive(Default)]
pub struct Buffers {
    decoded: Decoded,
    converted: Vec<u8>,
    upright: Vec<u8>,
}

#[derive(Default)]
struct Decoded {
    general: Vec<u8>,
    #[cfg(target_arch = "x86_64")]
    baseline: (super::baseline::Buffers, Vec<u8>),
}

/// Chooses the view as soon as the image's size is known, and only once.
struct Viewer<'a, F> {
    image: &'a Image,
    choose: F,
    view: Option<View>,
}

/// The columns and rows of a JPEG that are needed, at one `shrink`th of its size.
struct Region {
    area: [Range<u32>; 2],
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    shrink: usize,
}

impl<F: FnMut(u32, u32) -> Result<View>> Viewer<'_, F> {
    fn view(&mut self, width: u32, height: u32) -> Result<View> {
        match self.view {
            Some(view) => Ok(view),
            None => Ok(*self.view.insert((self.choose)(width, height)?)),
        }
    }

    /// An image that is to be turned is needed whole.
    fn region(&mut self, [width, height]: [u32; 2], orientation: u8, may_shrink: bool) -> Result<Region> {
        if self.image.exif && orientation != UPRIGHT {
            return Ok(Region { area: [0..width, 0..height], shrink: 1 });
        }
        let view = self.view(width, height)?;
        let fits = |&shrink: &usize| view.x.step().min(view.y.step()) >= shrink as f64;
        let shrink = SHRINKS.into_iter().find(fits).filter(|_| self.image.fast && may_shrink).unwrap_or(1);
        Ok(Region { area: self.image.needed(&view, [1.0 / shrink as f64; 2]), shrink })
    }

    fn decode_jpeg<'a>(&mut self, data: &[u8], buffers: &'a mut Decoded) -> Result<Raster<'a>> {
        #[cfg(target_arch = "x86_64")]
        if let Some(frame) = super::baseline::Frame::read(data) {
            let size = frame.size.map(|side| side as u32);
            formats::check_size(size[0], size[1], data.len())?;
            let orientation = formats::exif_orientation(frame.exif);
            let Region { area, shrink } = self.region(size, orientation, true)?;
            let (scratch, out) = &mut buffers.baseline;
            if let Some(pixels) = super::baseline::decode(&frame, &area, shrink, scratch, out) {
                return Ok(Raster::new(pixels, orientation));
            }
        }
        let jpeg = Jpeg::open(data)?;
        let [_, rows] = self.region([jpeg.width, jpeg.height], jpeg.orientation, false)?.area;
        Ok(Raster::new(jpeg.rows(rows, &mut buffers.general)?, jpeg.orientation))
    }
}

/// The view that `choose` makes of the image's size, and at least the pixels that it needs.
pub fn decode<'a>(
    data: &[u8],
    image: &Image,
    choose: impl FnMut(u32, u32) -> Result<View>,
    buffers: &'a mut Buffers,
) -> Result<(Pixels<'a>, View)> {
    let Buffers { decoded, converted, upright } = buffers;
    let mut viewer = Viewer { image, choose, view: None };
    let raster = match data {
        [0xff, 0xd8, 0xff, ..] => viewer.decode_jpeg(data, decoded),
        [0x89, b'P', b'N', b'G', ..] => formats::png::decode(data, image.mode, &mut decoded.general),
        [b'G', b'I', b'F', b'8', ..] => formats::gif::decode(data, image.mode, &mut decoded.general),
        _ if formats::tiff::is_tiff(data) => formats::tiff::decode(data, image.mode, &mut decoded.general),
        _ => formats::other::decode(data, image.mode, &mut decoded.general),
    }?;
    if raster.is_clipped && !image.has_warned_of_clipping.swap(true, Relaxed) {
        log::warn!(
            "an image is 16-bit grey, and its values over 255 become white, as in Pillow's convert; \
             Image(mode=\"I;16\") keeps all 16 bits"
        );
    }

    let mut pixels = raster.pixels.convert(image.mode, converted)?;
    if raster.orientation != UPRIGHT && (image.exif || raster.is_always_turned) {
        pixels = pixels.orient(raster.orientation, upright)?;
    } else if raster.orientation != UPRIGHT
        && image.doubts_orientation
        && !image.has_warned_of_orientation.swap(true, Relaxed)
    {
        log::warn!(
            "an image with boxes or points has an EXIF orientation, which is ignored; give the Image exif=True if \
             they were drawn on the upright picture, as most tools do, and otherwise exif=False"
        );
    }
    Ok((pixels, viewer.view(pixels.width, pixels.height)?))
}
