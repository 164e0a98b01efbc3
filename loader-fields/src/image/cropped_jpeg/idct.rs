//! The inverse DCT, in floats, by the factorisation of Arai, Agui and Nakajima.

use std::f32::consts::SQRT_2;

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i16x16, i32x8};

use crate::image::simd::{PixelSimd, clamp_to_bytes};

/// The place of each coefficient, by its order in the file. Blocks are kept column by column, which
/// saves transposing them once. Past the last is a place outside the block.
pub(crate) static PLACES: [u8; 128] = {
    let (mut places, mut at, mut diagonal) = ([64; 128], 0, 0);
    while diagonal < 15 {
        let mut along = 0;
        while along <= diagonal {
            let (row, column) =
                if diagonal % 2 == 1 { (along, diagonal - along) } else { (diagonal - along, along) };
            if row < 8 && column < 8 {
                places[at] = column * 8 + row;
                at += 1;
            }
            along += 1;
        }
        diagonal += 1;
    }
    places
};

/// Samples are stored less 128. The half makes their truncation round to the nearest level, as libjpeg does.
const MIDDLE_LEVEL: f32 = 128.5;

/// The quantisation steps, times the factors that the transform leaves out.
pub struct Scales([[f32; 8]; 8]);

impl Scales {
    pub fn new(steps: &[u8; 64]) -> Self {
        // The first factor is 1, and factor k is sqrt(2) * cos(k * pi / 16).
        const FACTORS: [f32; 8] =
            [1.0, 1.387_039_9, 1.306_563, 1.175_875_5, 1.0, 0.785_694_96, 0.541_196_1, 0.275_899_38];
        let mut scales = [[0.0; 8]; 8];
        for (&step, &place) in steps.iter().zip(&PLACES) {
            let (column, row) = (usize::from(place / 8), usize::from(place % 8));
            scales[column][row] = f32::from(step) * FACTORS[column] * FACTORS[row] / 8.0;
        }
        Self(scales)
    }
}

#[inline(always)]
fn sum_and_difference<S: Simd>(a: f32x8<S>, b: f32x8<S>) -> (f32x8<S>, f32x8<S>) {
    (a + b, a - b)
}

/// Computes eight transforms of eight points.
#[inline(always)]
fn pass<S: Simd>(v: [f32x8<S>; 8]) -> [f32x8<S>; 8] {
    let both = sum_and_difference::<S>;
    let ((sum04, gap04), (sum26, gap26)) = (both(v[0], v[4]), both(v[2], v[6]));
    let ((even0, even3), (even1, even2)) = (both(sum04, sum26), both(gap04, gap26.mul_sub(SQRT_2, sum26)));

    let ((sum53, gap53), (sum17, gap17)) = (both(v[5], v[3]), both(v[1], v[7]));
    let (odd0, middle) = both(sum17, sum53);
    let shared = (gap53 + gap17) * 1.847_759;
    let odd1 = gap53.mul_add(-2.613_126, shared) - odd0;
    let odd2 = middle.mul_sub(SQRT_2, odd1);
    let odd3 = gap17.mul_add(-1.082_392_2, shared) - odd2;

    let (a, b, c, d) = (both(even0, odd0), both(even1, odd1), both(even2, odd2), both(even3, odd3));
    [a.0, b.0, c.0, d.0, d.1, c.1, b.1, a.1]
}

#[inline(always)]
fn two_rows<S: Simd>(upper: f32x8<S>, lower: f32x8<S>) -> i16x16<S> {
    i32x8::truncate_from(upper).saturating_narrow(i32x8::truncate_from(lower))
}

#[inline(always)]
fn samples<S: PixelSimd>(simd: S, block: &[i16; 64], scales: &Scales) -> [[u8; 8]; 8] {
    let mut columns = [f32x8::splat(simd, 0.0); 8];
    for (pair, stored) in block.as_chunks::<16>().0.iter().enumerate() {
        let (even, odd) = i16x16::load_array_ref(simd, stored).widen();
        columns[2 * pair] = f32x8::float_from(even) * f32x8::load_array_ref(simd, &scales.0[2 * pair]);
        columns[2 * pair + 1] = f32x8::float_from(odd) * f32x8::load_array_ref(simd, &scales.0[2 * pair + 1]);
    }
    columns[0] += f32x8::load_array(simd, [MIDDLE_LEVEL, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    let rows = pass(simd.transpose(pass(columns)));
    let upper = clamp_to_bytes(two_rows(rows[0], rows[1]), two_rows(rows[2], rows[3]));
    let lower = clamp_to_bytes(two_rows(rows[4], rows[5]), two_rows(rows[6], rows[7]));
    bytemuck::cast([*upper, *lower])
}

/// Writes the mean of each square of `SHRINK` samples.
#[inline(always)]
fn write<const SHRINK: usize>(samples: &[[u8; 8]; 8], out: &mut [u8], stride: usize) {
    for (y, rows) in samples.as_chunks::<SHRINK>().0.iter().enumerate() {
        let out = &mut out[y * stride..][..8 / SHRINK];
        if SHRINK == 1 {
            out.copy_from_slice(&rows[0]);
            continue;
        }
        let sums: [u16; 8] = std::array::from_fn(|x| rows.iter().map(|row| u16::from(row[x])).sum());
        for (out, sums) in out.iter_mut().zip(sums.as_chunks::<SHRINK>().0) {
            *out = ((usize::from(sums.iter().sum::<u16>()) + SHRINK * SHRINK / 2) / (SHRINK * SHRINK)) as u8;
        }
    }
}

/// Writes a block's samples, and leaves its coefficients zero.
#[inline(always)]
pub fn transform(
    simd: impl PixelSimd,
    block: &mut [i16; 64],
    scales: &Scales,
    shrink: usize,
    out: &mut [u8],
    stride: usize,
) {
    if shrink == 8 {
        out[0] = (f32::from(block[0]) * scales.0[0][0] + MIDDLE_LEVEL) as u8;
        return;
    }
    let samples = samples(simd, block, scales);
    *block = [0; 64];
    match shrink {
        1 => write::<1>(&samples, out, stride),
        2 => write::<2>(&samples, out, stride),
        _ => write::<4>(&samples, out, stride),
    }
}
