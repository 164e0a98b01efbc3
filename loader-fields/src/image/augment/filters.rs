//! Operations on a pixel's neighbourhood.

use loader_base::cpu::vectorised;

use super::planar::{Planar, rounded, truncated};

/// A weight under this changes no level by more than a twentieth.
const NEGLIGIBLE: f32 = 1e-4;
const HALF_A_LEVEL: u16 = 1 << 7;
const CONVOLVED_AT_ONCE: usize = 2048;

/// Returns the weights from the middle of a kernel outwards, as shares of 2^16. Each but the first is the weight of a pair
/// of taps.
fn gaussian(size: usize, deviation: f32) -> Vec<u16> {
    let mut weights: Vec<f32> =
        (0..=size / 2).map(|at| libm::expf(-0.5 * (at as f32 / deviation).powi(2))).collect();
    let total = |weights: &[f32]| 2.0 * weights.iter().sum::<f32>() - weights[0];
    let least = NEGLIGIBLE * total(&weights);
    weights.truncate(weights.partition_point(|&weight| weight >= least).max(1));
    let total = total(&weights);
    weights[1..].iter_mut().for_each(|weight| *weight *= 2.0);
    weights.iter().map(|weight| (weight / total * 65_536.0).round() as u16).collect()
}

/// Returns the place in `0..length` that mirrors another, without repeating the edge.
fn reflected(place: isize, length: usize) -> usize {
    let period = (2 * (length - 1)).max(1);
    let place = place.unsigned_abs() % period;
    place.min(period - place)
}

/// Blurs with a kernel whose width and height are `size`. A plane is given mirrored margins, and then filtered as one long
/// row.
pub(crate) fn blur(image: &mut Planar, size: [usize; 2], deviation: f32) {
    let [across, down] = size.map(|size| gaussian(size, deviation));
    let (width, height, left, top) = (image.width, image.height, across.len() - 1, down.len() - 1);
    let stride = width + 2 * left;
    let margins = (0..left).chain(left + width..stride);
    let mirrors: Vec<_> = margins.map(|x| (x, left + reflected(x as isize - left as isize, width))).collect();
    let Planar { levels, fine: [padded, filtered], .. } = image;
    padded.resize(stride * (height + 2 * top), 0);
    filtered.resize(stride * height, 0);
    vectorised(
        #[inline(always)]
        || {
            for plane in levels.chunks_exact_mut(width * height) {
                for (y, out) in (-(top as isize)..).zip(padded.chunks_exact_mut(stride)) {
                    let row = &plane[reflected(y, height) * width..][..width];
                    out[left..]
                        .iter_mut()
                        .zip(row)
                        .for_each(|(out, &level)| *out = u16::from(level) << u8::BITS);
                    mirrors.iter().for_each(|&(margin, inside)| out[margin] = out[inside]);
                }
                convolve(padded, &down, stride, filtered);
                convolve(filtered, &across, 1, &mut padded[..stride * height - 2 * left]);
                for (out, row) in plane.chunks_exact_mut(width).zip(padded.chunks(stride)) {
                    for (out, fine) in out.iter_mut().zip(row) {
                        *out = (fine.saturating_add(HALF_A_LEVEL) >> u8::BITS) as u8;
                    }
                }
            }
        },
    );
}

/// Applies a kernel whose taps lie `spacing` apart. The first output is centred as far into `values` as the kernel reaches.
#[inline(always)]
fn convolve(values: &[u16], weights: &[u16], spacing: usize, out: &mut [u16]) {
    let share = |value: u16, weight: u16| ((u32::from(value) * u32::from(weight)) >> u16::BITS) as u16;
    let mean = |one: u16, other: u16| ((u32::from(one) + u32::from(other) + 1) >> 1) as u16;
    let own_weight = weights[0];
    for (part, out) in out.chunks_mut(CONVOLVED_AT_ONCE).enumerate() {
        let middle = part * CONVOLVED_AT_ONCE + (weights.len() - 1) * spacing;
        out.iter_mut().zip(&values[middle..]).for_each(|(out, &value)| *out = share(value, own_weight));
        for (tap, &weight) in weights.iter().enumerate().skip(1) {
            let pairs = values[middle - tap * spacing..].iter().zip(&values[middle + tap * spacing..]);
            for (out, (&before, &after)) in out.iter_mut().zip(pairs) {
                *out = out.saturating_add(share(mean(before, after), weight));
            }
        }
    }
}

/// Blends with a smoothed copy, in which a pixel counts five times as much as each neighbour. Edges stay as they are.
pub(crate) fn sharpness(image: &mut Planar, factor: f32) {
    let (width, pixels) = (image.width, image.pixels());
    if width.min(image.height) < 3 {
        return;
    }
    let Planar { levels, spare, .. } = image;
    spare.clone_from(levels);
    for (plane, out) in spare.chunks_exact(pixels).zip(levels.chunks_exact_mut(pixels)) {
        for (rows, out) in plane.windows(3 * width).step_by(width).zip(out.chunks_exact_mut(width).skip(1)) {
            vectorised(
                #[inline(always)]
                || sharpen_row(rows, factor, &mut out[1..width - 1]),
            );
        }
    }
}

#[inline(always)]
fn sharpen_row(rows: &[u8], factor: f32, out: &mut [u8]) {
    let (length, width) = (out.len(), out.len() + 2);
    let neighbours: [&[u8]; 9] = std::array::from_fn(|at| &rows[at / 3 * width + at % 3..][..length]);
    for (x, out) in out.iter_mut().enumerate() {
        let own = f32::from(neighbours[4][x]);
        let sum: i32 = neighbours.iter().map(|row| i32::from(row[x])).sum();
        let smooth = f32::from(rounded((sum as f32 + 4.0 * own) * (1.0 / 13.0)));
        *out = truncated(own + (1.0 - factor) * (smooth - own));
    }
}
