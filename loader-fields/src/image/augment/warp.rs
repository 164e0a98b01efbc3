//! Shears, shifts and rotations.

use super::planar::{Planar, rounded};
use crate::image::resample::Interpolation;

/// Places have this many binary digits after the point.
const FRACTION_BITS: u32 = 24;
const ONE: i64 = 1 << FRACTION_BITS;

/// Gives the place in the source for one in the result, as `[a, b, c]` with `a x + b y + c` for x and for y.
pub type Inverse = [[f64; 3]; 2];

pub fn rotation(image: &Planar, degrees: f64) -> Inverse {
    let (sine, cosine) = libm::sincos(degrees.to_radians());
    let (x, y) = (image.width as f64 / 2.0, image.height as f64 / 2.0);
    [[cosine, -sine, x - cosine * x + sine * y], [sine, cosine, y - sine * x - cosine * y]]
}

/// Warps the image. `fill` has a level for each channel, which is used for whatever lies outside the source.
pub(crate) fn warp(image: &mut Planar, inverse: Inverse, interpolation: Interpolation, fill: [u8; 3]) {
    match image.levels.len() / image.pixels() {
        1 => warp_channels(image, inverse, interpolation, [fill[0]]),
        _ => warp_channels(image, inverse, interpolation, fill),
    }
}

fn warp_channels<const N: usize>(
    image: &mut Planar,
    inverse: Inverse,
    interpolation: Interpolation,
    fill: [u8; N],
) {
    let (width, height, pixels) = (image.width, image.height, image.pixels());
    let Planar { levels, spare, .. } = image;
    spare.resize(levels.len(), 0);
    let planes: [&[u8]; N] = std::array::from_fn(|channel| &levels[channel * pixels..][..pixels]);
    let pixel_at = |x: i64, y: i64| match (x as usize) < width && (y as usize) < height {
        true => std::array::from_fn(|channel| planes[channel][y as usize * width + x as usize]),
        false => fill,
    };
    let fixed = |value: f64| (value * ONE as f64).round() as i64;
    let [step_x, step_y] = inverse.map(|[across, ..]| fixed(across));

    for row in 0..height {
        let [mut x, mut y] =
            inverse.map(|[across, down, shift]| fixed(across * 0.5 + down * (row as f64 + 0.5) + shift));
        if matches!(interpolation, Interpolation::Nearest) && [step_x, step_y] == [ONE, 0] {
            for (channel, plane) in planes.iter().enumerate() {
                let source = plane.chunks_exact(width).nth((y >> FRACTION_BITS) as usize).unwrap_or(&[]);
                let out = &mut spare[channel * pixels + row * width..][..width];
                shift_row(source, x >> FRACTION_BITS, fill[channel], out);
            }
            continue;
        }
        for place in row * width..(row + 1) * width {
            let pixel = match interpolation {
                Interpolation::Nearest => pixel_at(x >> FRACTION_BITS, y >> FRACTION_BITS),
                _ => bilinear(pixel_at, x - ONE / 2, y - ONE / 2),
            };
            (0..N).for_each(|channel| spare[channel * pixels + place] = pixel[channel]);
            (x, y) = (x + step_x, y + step_y);
        }
    }
    std::mem::swap(levels, spare);
}

/// Copies a row so that `out` begins at `start` in `source`. That place may lie outside `source`.
fn shift_row(source: &[u8], start: i64, fill: u8, out: &mut [u8]) {
    out.fill(fill);
    let source = source.get(start.max(0) as usize..).unwrap_or(&[]);
    let out = out.get_mut((-start).max(0) as usize..).unwrap_or(&mut []);
    let length = source.len().min(out.len());
    out[..length].copy_from_slice(&source[..length]);
}

#[inline(always)]
fn bilinear<const N: usize>(pixel_at: impl Fn(i64, i64) -> [u8; N], x: i64, y: i64) -> [u8; N] {
    let [(left, across), (top, down)] =
        [x, y].map(|at| (at >> FRACTION_BITS, (at & (ONE - 1)) as f32 / ONE as f32));
    let corners =
        [pixel_at(left, top), pixel_at(left + 1, top), pixel_at(left, top + 1), pixel_at(left + 1, top + 1)];
    let between = |from: f32, to: f32, share: f32| from + (to - from) * share;
    std::array::from_fn(|channel| {
        let [a, b, c, d] = corners.map(|corner| f32::from(corner[channel]));
        rounded(between(between(a, b, across), between(c, d, across), down))
    })
}
