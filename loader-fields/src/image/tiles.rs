//! Scales and flips grey or RGB pixels with AVX2, in about half the time of the general resizer.
//!
//! Blending whole rows suits vectors, and blending neighbours in a row does not. So 32 rows are scaled
//! down the image, turned on their side, scaled again in the same way, and turned back.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::resample::Interpolation;

const SIDE: usize = 32;
/// Each tap is rounded to a 64th of a level, and with more taps than this that would show.
const MOST_TAPS: f64 = 32.0;
const ONE: f64 = 16384.0;

/// One direction: `count` pixels are made from the stretch `start..start + length` of `pixels`.
#[derive(Clone, Copy)]
pub struct Scale {
    pub start: f64,
    pub length: f64,
    pub pixels: usize,
    pub count: usize,
}

/// For each pixel that is made, the first that it is made from and its weights.
#[derive(Default)]
struct Taps {
    places: Vec<(usize, std::ops::Range<usize>)>,
    weights: Vec<i16>,
}

impl Taps {
    /// Computes Pillow's weights, for which the filter is widened by as much as the image shrinks.
    fn fill(&mut self, scale: Scale, interpolation: Interpolation) -> Option<()> {
        let step = scale.length / scale.count as f64;
        let (narrowing, reach) = (1.0 / step.max(1.0), interpolation.radius() * step.max(1.0));
        (2.0 * reach < MOST_TAPS - 1.0).then_some(())?;
        let filter = |distance: f64| match (interpolation, distance.abs()) {
            (Interpolation::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            (Interpolation::Bicubic, x) if x < 2.0 => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
            (_, x) => (1.0 - x).max(0.0),
        };
        self.places.clear();
        self.weights.clear();
        for made in 0..scale.count {
            let centre = scale.start + (made as f64 + 0.5) * step;
            let used = (centre - reach + 0.5) as usize..scale.pixels.min((centre + reach + 0.5) as usize);
            let weights = used.clone().map(|pixel| filter((pixel as f64 + 0.5 - centre) * narrowing));
            let gain = ONE / Some(weights.clone().sum::<f64>()).filter(|sum| *sum > 0.0)?;
            // Rounding the running sum makes them add up to exactly one.
            let (start, mut sum, mut given) = (self.weights.len(), 0.0, 0);
            for weight in weights {
                sum += weight * gain;
                let rounded = (sum + ONE + 0.5) as i32 - ONE as i32;
                self.weights.push(i16::try_from(rounded - std::mem::replace(&mut given, rounded)).ok()?);
            }
            self.places.push((used.start, start..self.weights.len()));
        }
        Some(())
    }
}

pub struct TileJob<'a> {
    /// From the first pixel of the first row.
    pub source: &'a [u8],
    pub stride: usize,
    pub channels: usize,
    pub across: Scale,
    pub down: Scale,
    pub flip: bool,
}

#[derive(Default)]
pub struct Tiles {
    across: Taps,
    down: Taps,
    rows: Vec<__m256i>,
    columns: Vec<__m256i>,
    made: Vec<__m256i>,
}

impl Tiles {
    /// Writes all of `out`, unless the processor or the job does not suit.
    #[allow(unsafe_code)]
    pub fn run(&mut self, job: &TileJob<'_>, interpolation: Interpolation, out: &mut [u8]) -> Option<()> {
        let is_wide = job.across.pixels.min(job.across.count) * job.channels >= SIDE;
        (is_wide && loader_base::cpu::has_avx2()).then_some(())?;
        self.across.fill(job.across, interpolation)?;
        self.down.fill(job.down, interpolation)?;
        // SAFETY: the processor has AVX2, which is all that the function needs.
        unsafe { if job.channels == 3 { self.scale::<3>(job, out) } else { self.scale::<1>(job, out) } };
        Some(())
    }

    #[target_feature(enable = "avx2")]
    fn scale<const CHANNELS: usize>(&mut self, job: &TileJob<'_>, out: &mut [u8]) {
        let Self { across, down, rows, columns, made } = self;
        let zero = _mm256_setzero_si256();
        let (from, to) = (job.across.pixels * CHANNELS, job.across.count * CHANNELS);
        let tiles = from.div_ceil(SIDE);
        rows.resize(SIDE * tiles, zero);
        columns.resize(from, zero);
        made.resize(to, zero);
        for (band, out) in down.places.chunks(SIDE).zip(out.chunks_mut(SIDE * to)) {
            for ((first, weights), row) in band.iter().zip(rows.chunks_exact_mut(tiles)) {
                let (source, weights) = (&job.source[first * job.stride..], &down.weights[weights.clone()]);
                // Three tiles at a time keep the multipliers busy.
                let (triples, rest) = row.split_at_mut(from / (3 * SIDE) * 3);
                for (triple, start) in triples.as_chunks_mut::<3>().0.iter_mut().zip((0..).step_by(3 * SIDE))
                {
                    *triple = blend(weights, |tap| load(&source[tap * job.stride + start..]));
                }
                for (vector, start) in rest.iter_mut().zip(starts(from).skip(triples.len())) {
                    [*vector] = blend(weights, |tap| load(&source[tap * job.stride + start..]));
                }
            }
            for (tile, start) in starts(from).enumerate() {
                let turned = &mut columns[start..][..SIDE];
                turn(|row| rows[row * tiles + tile], |column, vector| turned[column] = vector);
            }
            for (at, (first, weights)) in across.places.iter().enumerate() {
                let at = if job.flip { job.across.count - 1 - at } else { at };
                let source = &columns.as_chunks::<CHANNELS>().0[*first..][..weights.len()];
                made.as_chunks_mut().0[at] = blend(&across.weights[weights.clone()], |tap| source[tap]);
            }
            for start in starts(to) {
                let tile = &made[start..][..SIDE];
                let write = |row: usize, vector| {
                    if let Some(out) = out.get_mut(row * to + start..row * to + start + SIDE) {
                        out.copy_from_slice(&cast::<__m256i, [u8; SIDE]>(vector));
                    }
                };
                turn(|column| tile[column], write);
            }
        }
    }
}

/// Returns where the tiles of a row begin. The last overlaps the one before, so that it stays inside.
fn starts(bytes: usize) -> impl Iterator<Item = usize> {
    (0..bytes.div_ceil(SIDE)).map(move |tile| (tile * SIDE).min(bytes - SIDE))
}

#[inline]
fn load<const N: usize>(bytes: &[u8]) -> [__m256i; N] {
    let bytes = &bytes[..N * SIDE];
    std::array::from_fn(|at| pod_read_unaligned(&bytes[at * SIDE..][..SIDE]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn blend<const N: usize>(weights: &[i16], load: impl Fn(usize) -> [__m256i; N]) -> [__m256i; N] {
    let (zero, mut sums) = (_mm256_setzero_si256(), [[_mm256_set1_epi16(32); 2]; N]);
    for (tap, &weight) in weights.iter().enumerate() {
        let (levels, weight) = (load(tap), _mm256_set1_epi16(weight));
        let times = |half| _mm256_mulhrs_epi16(_mm256_slli_epi16::<7>(half), weight);
        for ([low, high], &levels) in sums.iter_mut().zip(&levels) {
            *low = _mm256_adds_epi16(*low, times(_mm256_unpacklo_epi8(levels, zero)));
            *high = _mm256_adds_epi16(*high, times(_mm256_unpackhi_epi8(levels, zero)));
        }
    }
    let mut blended = [zero; N];
    for (vector, &[low, high]) in blended.iter_mut().zip(&sums) {
        *vector = _mm256_packus_epi16(_mm256_srai_epi16::<6>(low), _mm256_srai_epi16::<6>(high));
    }
    blended
}

/// Transposes 32 by 32 bytes. Four perfect shuffles do that to 16 rows, in each half of the vectors.
#[inline]
#[target_feature(enable = "avx2")]
fn turn(load: impl Fn(usize) -> __m256i, mut store: impl FnMut(usize, __m256i)) {
    for half in [0, 16] {
        let mut rows = [_mm256_setzero_si256(); 16];
        for (at, row) in rows.iter_mut().enumerate() {
            let (upper, lower) = (load(at), load(at + 16));
            *row = match half {
                0 => _mm256_permute2x128_si256::<0x20>(upper, lower),
                _ => _mm256_permute2x128_si256::<0x31>(upper, lower),
            };
        }
        for _ in 0..4 {
            let before = rows;
            for at in 0..8 {
                rows[2 * at] = _mm256_unpacklo_epi8(before[at], before[at + 8]);
                rows[2 * at + 1] = _mm256_unpackhi_epi8(before[at], before[at + 8]);
            }
        }
        for (at, row) in rows.into_iter().enumerate() {
            store(half + at, row);
        }
    }
}
