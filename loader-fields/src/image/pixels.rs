//! Decoded pixels, and the conversions that Pillow's `convert` makes.

use loader_base::{Result, cpu, ensure, ring};
use loader_format::orientation::Orientation;

use super::Mode;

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
    /// The scale of these pixels relative to the image, across and down. The fields above count scaled pixels.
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

    /// Returns the same rectangle with other bytes.
    pub(crate) fn with_data(self, data: &[u8]) -> Pixels<'_> {
        let Self { channels, left, top, width, height, zoom, .. } = self;
        Pixels { data, channels, left, top, width, height, zoom }
    }

    /// Converts the pixels to a mode. If that has no alpha, they are laid on the `background`.
    pub fn convert(self, mode: Mode, background: Option<[u8; 3]>, buffer: &'a mut Vec<u8>) -> Result<Self> {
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
        let opaque = |colour: [u8; 3], alpha: u8| match background {
            Some(background) if alpha < u8::MAX => std::array::from_fn(|channel| {
                let [front, back, alpha] = [colour[channel], background[channel], alpha].map(u32::from);
                ((front * alpha + back * (255 - alpha) + 127) / 255) as u8
            }),
            _ => colour,
        };
        let grey_of = |[r, g, b]: [u8; 3]| [luma(r, g, b)];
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
            (2, Mode::Grey) => each(data, out, |[grey, alpha]| grey_of(opaque([grey; 3], alpha))),
            (2, Mode::Rgb) => each(data, out, |[grey, alpha]| opaque([grey; 3], alpha)),
            (2, _) => each(data, out, |[grey, alpha]| [grey, grey, grey, alpha]),
            (3, Mode::Grey) => each(data, out, grey_of),
            (3, _) => each(data, out, |[r, g, b]| [r, g, b, 255]),
            (_, Mode::Grey) => each(data, out, |[r, g, b, alpha]| grey_of(opaque([r, g, b], alpha))),
            _ => each(data, out, |[r, g, b, alpha]| opaque([r, g, b], alpha)),
        }
        Ok(Self { data: out, channels: mode.bytes(), ..self })
    }

    /// Turns these pixels upright. `stored` is the size of the whole image that they are a part of.
    pub fn orient(self, orientation: Orientation, stored: [u32; 2], buffer: &'a mut Vec<u8>) -> Result<Self> {
        fn copy<const N: usize>(from: &[u8], out: &mut [u8], width: usize, first: isize, steps: [isize; 2]) {
            let from = from.as_chunks::<N>().0;
            for (y, row) in (0..).zip(out.as_chunks_mut::<N>().0.chunks_exact_mut(width)) {
                for (x, pixel) in (0..).zip(row) {
                    *pixel = from[(first + x * steps[0] + y * steps[1]) as usize];
                }
            }
        }
        let (mut first, mut steps) = (0, [1, self.width as isize]);
        for ((step, side), mirrors) in
            steps.iter_mut().zip([self.width, self.height]).zip(orientation.mirrors())
        {
            if mirrors {
                first += (side as isize - 1) * *step;
                *step = -*step;
            }
        }
        let whole = [0, 1].map(|axis| (f64::from(stored[axis]) * self.zoom[axis]) as u32);
        let area = [self.left..self.left + self.width, self.top..self.top + self.height];
        let [columns, rows] = orientation.upright(orientation.mirrored(area, whole));

        let out = ring::scratch(buffer, self.data.len())?;
        let copy = [copy::<1>, copy::<2>, copy::<3>, copy::<4>][self.channels - 1];
        copy(self.data, out, columns.len(), first, orientation.upright(steps));
        let (width, height, zoom) = (columns.len() as u32, rows.len() as u32, orientation.upright(self.zoom));
        Ok(Self { data: out, left: columns.start, top: rows.start, width, height, zoom, ..self })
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
