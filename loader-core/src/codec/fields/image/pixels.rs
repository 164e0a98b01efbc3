//! Decoded pixels, and the conversions that Pillow's `convert` makes.

use super::Mode;
use crate::{Result, cpu, ensure, ring};

/// A rectangle of an image, row by row.
#[derive(Clone, Copy)]
pub struct Pixels<'a> {
    pub data: &'a [u8],
    /// The bytes of a pixel: grey, grey and alpha (or a label), RGB, or RGBA.
    pub channels: usize,
    pub left: u32,
    pub top: u32,
    pub width: u32,
    pub height: u32,
    /// These pixels for each of the image's own, across and down. All the figures above count these.
    pub zoom: [f64; 2],
}

impl<'a> Pixels<'a> {
    pub fn whole(data: &'a [u8], channels: usize, width: u32, height: u32) -> Self {
        Self {
            data: &data[..width as usize * height as usize * channels],
            channels,
            left: 0,
            top: 0,
            width,
            height,
            zoom: [1.0; 2],
        }
    }

    /// The same rectangle, whose bytes are elsewhere.
    pub fn with_data(self, data: &[u8]) -> Pixels<'_> {
        let Self { channels, left, top, width, height, zoom, .. } = self;
        Pixels { data, channels, left, top, width, height, zoom }
    }

    pub fn convert(self, mode: Mode, buffer: &'a mut Vec<u8>) -> Result<Self> {
        fn each<const FROM: usize, const TO: usize>(
            from: &[u8],
            out: &mut [u8],
            convert: impl Fn([u8; FROM]) -> [u8; TO],
        ) {
            for (pixel, out) in from.as_chunks::<FROM>().0.iter().zip(out.as_chunks_mut::<TO>().0) {
                *out = convert(*pixel);
            }
        }
        let luma = |r, g, b| {
            ((u32::from(r) * 19595 + u32::from(g) * 38470 + u32::from(b) * 7471 + 0x8000) >> 16) as u8
        };
        if self.channels == mode.bytes() {
            return Ok(self);
        }
        let (data, out) = (self.data, ring::scratch(buffer, self.data.len() / self.channels * mode.bytes())?);
        match (self.channels, mode) {
            (1, Mode::Labels | Mode::Grey16) => each(data, out, |[label]| [label, 0]),
            (channels, Mode::Labels | Mode::Grey16) => {
                for (pixel, out) in data.chunks_exact(channels).zip(out.as_chunks_mut::<2>().0) {
                    ensure!(
                        pixel[0] == pixel[1] && pixel[1] == pixel[2],
                        Sample,
                        "its pixels are colours, not labels or grey; save it as a grey or palette PNG"
                    );
                    *out = [pixel[0], 0];
                }
            }
            (1, Mode::Rgb) => each(data, out, |[grey]| [grey; 3]),
            (1, _) => each(data, out, |[grey]| [grey, grey, grey, 255]),
            (2, Mode::Grey) => each(data, out, |[grey, _]| [grey]),
            (2, Mode::Rgb) => each(data, out, |[grey, _]| [grey; 3]),
            (2, _) => each(data, out, |[grey, alpha]| [grey, grey, grey, alpha]),
            (3, Mode::Grey) => each(data, out, |[r, g, b]| [luma(r, g, b)]),
            (3, _) => each(data, out, |[r, g, b]| [r, g, b, 255]),
            (_, Mode::Grey) => each(data, out, |[r, g, b, _]| [luma(r, g, b)]),
            _ => each(data, out, |[r, g, b, _]| [r, g, b]),
        }
        Ok(Self { data: out, channels: mode.bytes(), ..self })
    }

    /// Turns a whole image upright, by its EXIF orientation from 2 to 8.
    pub fn orient(self, orientation: u8, buffer: &'a mut Vec<u8>) -> Result<Self> {
        let (w, h, channels) = (self.width as usize, self.height as usize, self.channels);
        let (width, height) =
            if orientation >= 5 { (self.height, self.width) } else { (self.width, self.height) };
        let out = ring::scratch(buffer, self.data.len())?;
        for (y, row) in out.chunks_exact_mut(width as usize * channels).enumerate() {
            for (x, pixel) in row.chunks_exact_mut(channels).enumerate() {
                let (across, down) = if orientation >= 5 { (y, x) } else { (x, y) };
                let across = if matches!(orientation, 2 | 3 | 7 | 8) { w - 1 - across } else { across };
                let down = if matches!(orientation, 3 | 4 | 6 | 7) { h - 1 - down } else { down };
                pixel.copy_from_slice(&self.data[(down * w + across) * channels..][..channels]);
            }
        }
        Ok(Self::whole(out, channels, width, height))
    }
}

/// Writes `(level / white - mean) / deviation` as float32, where white is 255 or 65,535.
pub fn normalise(levels: &[u8], mode: Mode, normal: &[[f32; 2]], out: &mut [u8]) {
    if mode.is_wide() {
        let [mean, deviation] = normal[0];
        for (level, out) in levels.as_chunks::<2>().0.iter().zip(out.as_chunks_mut::<4>().0) {
            *out = ((f32::from(u16::from_le_bytes(*level)) / 65535.0 - mean) / deviation).to_le_bytes();
        }
        return;
    }
    /// A multiple of every channel count and vector width, so that the loop needs no shuffles.
    const LANES: usize = 48;
    let gain: [f32; LANES] = std::array::from_fn(|at| 1.0 / (255.0 * normal[at % normal.len()][1]));
    let bias: [f32; LANES] =
        std::array::from_fn(|at| -normal[at % normal.len()][0] / normal[at % normal.len()][1]);
    let scale = |levels: &[u8], out: &mut [[u8; 4]]| {
        for (((&level, out), gain), bias) in levels.iter().zip(out).zip(&gain).zip(&bias) {
            *out = (f32::from(level) * gain + bias).to_le_bytes();
        }
    };
    let (whole, rest) = levels.as_chunks::<LANES>();
    let (out, out_of_rest) = out.as_chunks_mut::<4>().0.as_chunks_mut::<LANES>();
    cpu::vectorised(
        #[inline(always)]
        || whole.iter().zip(out).for_each(|(levels, out)| scale(levels, out)),
    );
    scale(rest, out_of_rest);
}
