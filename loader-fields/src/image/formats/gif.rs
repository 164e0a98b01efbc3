//! The first frame of a GIF, on its canvas.

use gif::{ColorOutput, DecodeOptions, DecodingError};
use loader_base::error::foreign;
use loader_base::{Error, Result, error, ring};
use loader_format::orientation::Orientation;

use super::{Raster, apply_palette, check_size};
use crate::image::Mode;
use crate::image::pixels::Pixels;

fn damaged(cause: DecodingError) -> Error {
    error!(Sample, "the GIF is damaged ({cause})")
}

pub fn decode<'a>(data: &[u8], mode: Mode, buffer: &'a mut Vec<u8>) -> Result<Raster<'a>> {
    let mut options = DecodeOptions::new();
    options.set_color_output(ColorOutput::Indexed);
    let mut decoder = foreign(|| options.read_info(data))?.map_err(damaged)?;
    let frame = foreign(|| decoder.next_frame_info().map(Option::<&_>::cloned))?.map_err(damaged)?;
    let frame = frame.ok_or_else(|| error!(Sample, "the GIF has no frame"))?;
    let [left, top, frame_width, frame_height] =
        [frame.left, frame.top, frame.width, frame.height].map(usize::from);
    // Pillow widens the canvas for a frame that reaches beyond it.
    let width = usize::from(decoder.width()).max(left + frame_width);
    let height = usize::from(decoder.height()).max(top + frame_height);
    check_size(width as u32, height as u32, data.len())?;

    let mut indices = ring::zeroed((frame_width * frame_height) as u64)?;
    foreign(|| decoder.read_into_buffer(&mut indices))?.map_err(damaged)?;
    let channels = if mode == Mode::Labels { 1 } else { 4 };
    let out = ring::scratch(buffer, width * height * channels)?;
    // Around the frame Pillow puts the transparent colour, or else the first, and not the background.
    out[..width * height].fill(frame.transparent.unwrap_or(0));
    for (y, row) in indices.chunks_exact(frame_width.max(1)).enumerate() {
        out[(top + y) * width + left..][..frame_width].copy_from_slice(row);
    }

    if mode != Mode::Labels {
        let mut palette = [[0, 0, 0, 255]; 256];
        for (entry, colour) in palette.iter_mut().zip(decoder.palette().map_err(damaged)?.as_chunks::<3>().0)
        {
            entry[..3].copy_from_slice(colour);
        }
        if let Some(index) = frame.transparent {
            palette[usize::from(index)][3] = 0;
        }
        apply_palette(out, width * height, &palette);
    }
    Ok(Raster::new(Pixels::whole(out, channels, width as u32, height as u32), Orientation::UPRIGHT))
}
