//! The inverse DCT, in floats, by the factorisation of Arai, Agui and Nakajima.

use std::arch::x86_64::*;

use bytemuck::cast;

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

/// The quantisation steps, times the factors that the transform leaves out.
pub struct Scales([[f32; 8]; 8]);

impl Scales {
    pub fn new(steps: &[u8; 64]) -> Self {
        // 1, and then the square root of 2 times the cosine of k sixteenths of a half turn.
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

/// Computes eight transforms of eight points.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn pass(v: [__m256; 8]) -> [__m256; 8] {
    let both = |a, b| (_mm256_add_ps(a, b), _mm256_sub_ps(a, b));
    let times_minus = |a, factor, b| _mm256_fmsub_ps(a, _mm256_set1_ps(factor), b);
    let ((sum04, gap04), (sum26, gap26)) = (both(v[0], v[4]), both(v[2], v[6]));
    let ((even0, even3), (even1, even2)) =
        (both(sum04, sum26), both(gap04, times_minus(gap26, std::f32::consts::SQRT_2, sum26)));

    let ((sum53, gap53), (sum17, gap17)) = (both(v[5], v[3]), both(v[1], v[7]));
    let (odd0, middle) = both(sum17, sum53);
    let shared = _mm256_mul_ps(_mm256_add_ps(gap53, gap17), _mm256_set1_ps(1.847_759));
    let odd1 = _mm256_sub_ps(_mm256_fnmadd_ps(gap53, _mm256_set1_ps(2.613_126), shared), odd0);
    let odd2 = times_minus(middle, std::f32::consts::SQRT_2, odd1);
    let odd3 = _mm256_sub_ps(_mm256_fnmadd_ps(gap17, _mm256_set1_ps(1.082_392_2), shared), odd2);

    let (a, b, c, d) = (both(even0, odd0), both(even1, odd1), both(even2, odd2), both(even3, odd3));
    [a.0, b.0, c.0, d.0, d.1, c.1, b.1, a.1]
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn transposed(v: [__m256; 8]) -> [__m256; 8] {
    let quarter = |a, b, c, d| {
        let (low, high) = (
            (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)),
            (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)),
        );
        [
            _mm256_shuffle_ps::<0x44>(low.0, low.1),
            _mm256_shuffle_ps::<0xee>(low.0, low.1),
            _mm256_shuffle_ps::<0x44>(high.0, high.1),
            _mm256_shuffle_ps::<0xee>(high.0, high.1),
        ]
    };
    let (top, bottom, mut out) = (quarter(v[0], v[1], v[2], v[3]), quarter(v[4], v[5], v[6], v[7]), v);
    for at in 0..4 {
        (out[at], out[at + 4]) = (
            _mm256_permute2f128_ps::<0x20>(top[at], bottom[at]),
            _mm256_permute2f128_ps::<0x31>(top[at], bottom[at]),
        );
    }
    out
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn samples(block: &[i16; 64], scales: &Scales) -> [[u8; 8]; 8] {
    let mut columns = [_mm256_setzero_ps(); 8];
    for ((column, stored), scales) in columns.iter_mut().zip(block.as_chunks::<8>().0).zip(scales.0) {
        *column = _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(cast(*stored))), cast(scales));
    }
    columns[0] = _mm256_add_ps(columns[0], _mm256_setr_ps(128.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0));
    let rows = pass(transposed(pass(columns)));
    let two = |at: usize| _mm256_packs_epi32(_mm256_cvtps_epi32(rows[at]), _mm256_cvtps_epi32(rows[at + 1]));
    let four = |at| {
        _mm256_permutevar8x32_epi32(
            _mm256_packus_epi16(two(at), two(at + 2)),
            _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7),
        )
    };
    cast([four(0), four(4)])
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
#[inline]
#[target_feature(enable = "avx2,fma")]
pub fn transform(block: &mut [i16; 64], scales: &Scales, shrink: usize, out: &mut [u8], stride: usize) {
    if shrink == 8 {
        out[0] = f32::from(block[0]).mul_add(scales.0[0][0], 128.5) as u8;
        return;
    }
    let samples = samples(block, scales);
    *block = [0; 64];
    match shrink {
        1 => write::<1>(&samples, out, stride),
        2 => write::<2>(&samples, out, stride),
        _ => write::<4>(&samples, out, stride),
    }
}
