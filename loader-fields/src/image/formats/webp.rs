//! WebP through libwebp, which stops after the crop's last row, and filters and converts only the crop.

#![allow(unsafe_code)]

use std::ops::Range;

use libwebp_sys::{
    VP8StatusCode, WEBP_CSP_MODE, WebPAnimDecoderDelete, WebPAnimDecoderGetNext, WebPAnimDecoderNew,
    WebPData, WebPDecode, WebPDecoderConfig, WebPGetFeatures, WebPRGBABuffer,
};
use loader_base::{Result, ensure, error, ring};
use loader_format::orientation::Orientation;

use super::{ChooseArea, Raster, check_size};
use crate::image::Mode;
use crate::image::pixels::Pixels;

/// Colour is stored at half the size, and smooth upsampling reads a neighbour on each side.
const MARGIN: u32 = 2;

fn check(status: VP8StatusCode) -> Result<()> {
    match status {
        VP8StatusCode::VP8_STATUS_OK => Ok(()),
        VP8StatusCode::VP8_STATUS_NOT_ENOUGH_DATA => Err(error!(Sample, "the WebP is cut short")),
        // libwebp reports some kinds of damage as a lack of memory.
        _ => Err(error!(Sample, "the WebP is damaged")),
    }
}

pub fn decode<'a>(
    data: &[u8],
    mode: Mode,
    choose: ChooseArea<'_>,
    buffer: &'a mut Vec<u8>,
) -> Result<Raster<'a>> {
    ensure!(mode != Mode::Labels, Sample, "its palette indices cannot be read; save the mask as a PNG");
    let mut config =
        WebPDecoderConfig::new().map_err(|()| error!(Internal, "libwebp has another version"))?;
    // SAFETY: the pointer and the length are those of a slice, and the result is written to a valid struct.
    check(unsafe { WebPGetFeatures(data.as_ptr(), data.len(), &mut config.input) })?;
    let size @ [width, height] = [config.input.width, config.input.height].map(|side| side as u32);
    check_size(width, height, data.len())?;
    let (channels, orientation) = (3 + usize::from(config.input.has_alpha != 0), Orientation::of_file(data));
    if config.input.has_animation != 0 {
        let out = ring::scratch(buffer, width as usize * height as usize * channels)?;
        first_frame(data, channels, out)?;
        return Ok(Raster::new(Pixels::whole(out, channels, width, height), orientation));
    }

    // Any pixel in colour is an error for the modes of 16 bits, and that must not depend on the crop.
    let area = if mode.is_wide() { [0..width, 0..height] } else { choose(size, orientation)? };
    let [columns, rows]: [Range<u32>; 2] = std::array::from_fn(|axis| {
        area[axis].start.saturating_sub(MARGIN) & !1..(area[axis].end + MARGIN).min(size[axis])
    });
    let options = &mut config.options;
    (options.crop_left, options.crop_width) = (columns.start as i32, columns.len() as i32);
    (options.crop_top, options.crop_height) = (rows.start as i32, rows.len() as i32);
    options.use_cropping = 1;
    let stride = columns.len() * channels;
    let out = ring::scratch(buffer, stride * rows.len())?;
    config.output.colorspace = if channels == 3 { WEBP_CSP_MODE::MODE_RGB } else { WEBP_CSP_MODE::MODE_RGBA };
    config.output.is_external_memory = 1;
    config.output.u.RGBA = WebPRGBABuffer { rgba: out.as_mut_ptr(), stride: stride as i32, size: out.len() };
    // SAFETY: both pointers come with the lengths of their slices, and libwebp checks that the crop fits the output.
    check(unsafe { WebPDecode(data.as_ptr(), data.len(), &mut config) })?;
    let pixels = Pixels::whole(out, channels, columns.len() as u32, rows.len() as u32);
    Ok(Raster { size, ..Raster::new(Pixels { left: columns.start, top: rows.start, ..pixels }, orientation) })
}

/// Writes an animation's canvas after its first frame. `out` must have the size that the file's header gives.
fn first_frame(data: &[u8], channels: usize, out: &mut [u8]) -> Result<()> {
    let (file, mut canvas, mut time) =
        (WebPData { bytes: data.as_ptr(), size: data.len() }, std::ptr::null_mut(), 0);
    // SAFETY: the data outlives the decoder, which is deleted once. With no options its canvas has four bytes for each
    // pixel of the size in the header, and stays valid until then.
    let is_decoded = unsafe {
        let decoder = WebPAnimDecoderNew(&file, std::ptr::null());
        let is_decoded = !decoder.is_null() && WebPAnimDecoderGetNext(decoder, &mut canvas, &mut time) != 0;
        if is_decoded {
            let canvas = std::slice::from_raw_parts(canvas.cast::<[u8; 4]>(), out.len() / channels);
            for (out, pixel) in out.chunks_exact_mut(channels).zip(canvas) {
                out.copy_from_slice(&pixel[..channels]);
            }
        }
        WebPAnimDecoderDelete(decoder);
        is_decoded
    };
    ensure!(is_decoded, Sample, "the animated WebP is damaged or cut short");
    Ok(())
}
