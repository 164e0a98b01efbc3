//! Vector operations that the JPEG decoder and the resizer need, beyond those of `fearless_simd`.
//!
//! Each has a portable definition. A processor overrides it where it has a much shorter sequence of instructions, and
//! gives the same values.

use fearless_simd::prelude::*;
use fearless_simd::{Fallback, f32x8, i16x16, u8x32, u16x16};

/// Evaluates an expression with `$simd` bound to this processor's [`PixelSimd`]. The functions that the expression calls
/// must be inlined into it, or they are compiled without the processor's wider instructions.
macro_rules! with_simd {
    ($simd:ident => $work:expr) => {
        match loader_base::cpu::vector_unit() {
            Some($simd) => fearless_simd::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $work,
            ),
            None => {
                let $simd = fearless_simd::Fallback::new();
                $work
            }
        }
    };
}
pub(super) use with_simd;

pub trait PixelSimd: Simd {
    /// Widens bytes to 16 bits, in an order that only [`narrow_bytes`](Self::narrow_bytes) knows.
    #[inline(always)]
    fn widen_bytes(self, bytes: u8x32<Self>) -> [i16x16<Self>; 2] {
        let (low, high) = bytes.widen();
        [low.bitcast(), high.bitcast()]
    }

    /// Undoes [`widen_bytes`](Self::widen_bytes), and clamps each value to a byte.
    #[inline(always)]
    fn narrow_bytes(self, [low, high]: [i16x16<Self>; 2]) -> u8x32<Self> {
        clamp_to_bytes(low, high)
    }

    /// Multiplies numbers that have 15 bits of fraction, and rounds halves up. `a` must not be negative.
    #[inline(always)]
    fn multiply_fractions(self, a: i16x16<Self>, b: i16x16<Self>) -> i16x16<Self> {
        i16x16::from_fn(self, |lane| ((i32::from(a[lane]) * i32::from(b[lane]) + (1 << 14)) >> 15) as i16)
    }

    /// Interleaves the bytes of two vectors, separately in each half of 16 bytes.
    #[inline(always)]
    fn interleave_in_halves(self, a: u8x32<Self>, b: u8x32<Self>) -> [u8x32<Self>; 2] {
        let (a, b) = (a.split(), b.split());
        let (first, second) = (a.0.interleave(b.0), a.1.interleave(b.1));
        [first.0.combine(second.0), first.1.combine(second.1)]
    }

    /// Transposes eight rows of eight numbers. Three perfect shuffles do that.
    #[inline(always)]
    fn transpose(self, mut rows: [f32x8<Self>; 8]) -> [f32x8<Self>; 8] {
        for _ in 0..3 {
            let before = rows;
            for at in 0..4 {
                (rows[2 * at], rows[2 * at + 1]) = before[at].interleave(before[at + 4]);
            }
        }
        rows
    }

    /// Writes 32 pixels, given their three channels.
    #[inline(always)]
    fn store_rgb(self, channels: &[[u8; 32]; 3], out: &mut [[u8; 3]; 32]) {
        for (at, pixel) in out.iter_mut().enumerate() {
            *pixel = [channels[0][at], channels[1][at], channels[2][at]];
        }
    }
}

/// Returns the values of `low` and then those of `high`, each clamped to a byte.
#[inline(always)]
pub fn clamp_to_bytes<S: Simd>(low: i16x16<S>, high: i16x16<S>) -> u8x32<S> {
    low.max(0).bitcast::<u16x16<S>>().saturating_narrow(high.max(0).bitcast())
}

impl PixelSimd for Fallback {}

#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod neon {
    use std::arch::aarch64::{uint8x16x3_t, vqrdmulhq_s16, vst3q_u8};

    use fearless_simd::prelude::*;
    use fearless_simd::{Neon, i16x8, i16x16, u8x16};

    impl super::PixelSimd for Neon {
        #[inline(always)]
        fn multiply_fractions(self, a: i16x16<Self>, b: i16x16<Self>) -> i16x16<Self> {
            let multiply = |a: i16x8<Self>, b: i16x8<Self>| -> i16x8<Self> {
                // SAFETY: `self` shows that the processor has NEON.
                unsafe { vqrdmulhq_s16(a.into(), b.into()) }.simd_into(self)
            };
            let (a, b) = (a.split(), b.split());
            multiply(a.0, b.0).combine(multiply(a.1, b.1))
        }

        #[inline(always)]
        fn store_rgb(self, channels: &[[u8; 32]; 3], out: &mut [[u8; 3]; 32]) {
            for (half, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                let [red, green, blue] =
                    channels.each_ref().map(|it| u8x16::from_slice(self, &it[16 * half..][..16]).into());
                let channels = uint8x16x3_t(red, green, blue);
                // SAFETY: `self` shows that the processor has NEON, and the store writes the 48 bytes of `out`.
                unsafe { vst3q_u8(out.as_mut_ptr().cast(), channels) };
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, f32x8, i16x16, u8x32};

    /// For each third of 16 pixels and each channel, this says which pixel each byte takes, if any.
    const PICKS: [[[u8; 32]; 3]; 3] = {
        let (mut picks, mut at) = ([[[0x80; 32]; 3]; 3], 0);
        while at < 48 {
            picks[at / 16][at % 3][at % 16] = (at / 3) as u8;
            picks[at / 16][at % 3][at % 16 + 16] = (at / 3) as u8;
            at += 1;
        }
        picks
    };

    // AVX2 shuffles each half of a vector by itself. The portable definitions would pay to cross between the halves.
    impl super::PixelSimd for Avx2 {
        #[inline(always)]
        fn widen_bytes(self, bytes: u8x32<Self>) -> [i16x16<Self>; 2] {
            let [low, high] = self.interleave_in_halves(bytes, u8x32::splat(self, 0));
            [low.bitcast(), high.bitcast()]
        }

        #[inline(always)]
        fn narrow_bytes(self, [low, high]: [i16x16<Self>; 2]) -> u8x32<Self> {
            // SAFETY: `self` shows that the processor has AVX2.
            unsafe { _mm256_packus_epi16(low.into(), high.into()) }.simd_into(self)
        }

        #[inline(always)]
        fn multiply_fractions(self, a: i16x16<Self>, b: i16x16<Self>) -> i16x16<Self> {
            // SAFETY: `self` shows that the processor has AVX2.
            unsafe { _mm256_mulhrs_epi16(a.into(), b.into()) }.simd_into(self)
        }

        #[inline(always)]
        fn interleave_in_halves(self, a: u8x32<Self>, b: u8x32<Self>) -> [u8x32<Self>; 2] {
            let (a, b) = (a.into(), b.into());
            // SAFETY: `self` shows that the processor has AVX2.
            unsafe {
                [_mm256_unpacklo_epi8(a, b).simd_into(self), _mm256_unpackhi_epi8(a, b).simd_into(self)]
            }
        }

        #[inline(always)]
        fn transpose(self, mut rows: [f32x8<Self>; 8]) -> [f32x8<Self>; 8] {
            // SAFETY: `self` shows that the processor has AVX2.
            unsafe {
                let mut quarters = [[_mm256_setzero_ps(); 4]; 2];
                for (out, &[a, b, c, d]) in quarters.iter_mut().zip(rows.as_chunks::<4>().0) {
                    let (a, b, c, d) = (a.into(), b.into(), c.into(), d.into());
                    let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                    let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                    *out = [
                        _mm256_shuffle_ps::<0x44>(low.0, low.1),
                        _mm256_shuffle_ps::<0xee>(low.0, low.1),
                        _mm256_shuffle_ps::<0x44>(high.0, high.1),
                        _mm256_shuffle_ps::<0xee>(high.0, high.1),
                    ];
                }
                let [top, bottom] = quarters;
                for at in 0..4 {
                    rows[at] = _mm256_permute2f128_ps::<0x20>(top[at], bottom[at]).simd_into(self);
                    rows[at + 4] = _mm256_permute2f128_ps::<0x31>(top[at], bottom[at]).simd_into(self);
                }
            }
            rows
        }

        #[inline(always)]
        fn store_rgb(self, channels: &[[u8; 32]; 3], out: &mut [[u8; 3]; 32]) {
            for (third, picks) in PICKS.iter().enumerate() {
                let mut picked = u8x32::splat(self, 0);
                for (&channel, &picks) in channels.iter().zip(picks) {
                    // SAFETY: `self` shows that the processor has AVX2.
                    let bytes = unsafe { _mm256_shuffle_epi8(cast(channel), cast(picks)) };
                    picked |= u8x32::simd_from(self, bytes);
                }
                let (first, second) = picked.split();
                first.store_slice(&mut out.as_flattened_mut()[16 * third..][..16]);
                second.store_slice(&mut out.as_flattened_mut()[48 + 16 * third..][..16]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(always)]
    fn results<S: PixelSimd>(simd: S, bytes: [[u8; 32]; 3], weight: i16) -> impl std::fmt::Debug {
        let [a, b, _] = bytes.map(|it| u8x32::simd_from(simd, it));
        let weighted = |half: i16x16<S>| simd.multiply_fractions(half << 7, i16x16::splat(simd, weight)) >> 6;
        let rows = std::array::from_fn(|row| f32x8::from_fn(simd, |lane| (8 * row + lane) as f32));
        let mut pixels = [[0; 3]; 32];
        simd.store_rgb(&bytes, &mut pixels);
        (
            *simd.narrow_bytes(simd.widen_bytes(a).map(weighted)),
            simd.interleave_in_halves(a, b).map(|it| *it),
            simd.transpose(rows).map(|it| *it),
            pixels,
        )
    }

    #[test]
    fn this_processor_gives_the_values_of_the_portable_definitions() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let mut bytes = [[0; 32]; 3];
            random.fill(bytes.as_flattened_mut());
            let weight = random.i16(..);
            let own = with_simd!(simd => format!("{:?}", results(simd, bytes, weight)));
            assert_eq!(own, format!("{:?}", results(Fallback::new(), bytes, weight)));
        }
    }
}
