//! Scales and flips grey or RGB pixels with vector instructions, in about half the time of the general resizer.
//!
//! Blending whole rows suits vectors, and blending neighbours in a row does not. So 32 rows are scaled
//! down the image, turned on their side, scaled again in the same way, and turned back.

use fearless_simd::prelude::*;
use fearless_simd::{i16x16, u8x16, u8x32};
use loader_base::cpu;

use super::resample::Interpolation;
use super::simd::PixelSimd;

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

/// The filter taps of each output pixel: its first source pixel, and its weights.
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
    /// The source pixels, starting with the first pixel of the first row.
    pub source: &'a [u8],
    pub stride: usize,
    pub channels: usize,
    pub across: Scale,
    pub down: Scale,
    pub flip: bool,
}

/// One row or column of a tile. It is aligned, so that no load of it spans two cache lines.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Line([u8; SIDE]);

#[derive(Default)]
pub struct Tiles {
    across: Taps,
    down: Taps,
    rows: Vec<Line>,
    columns: Vec<Line>,
    made: Vec<Line>,
}

impl Tiles {
    /// Writes all of `out`, unless the processor or the job does not suit.
    pub fn run(&mut self, job: &TileJob<'_>, interpolation: Interpolation, out: &mut [u8]) -> Option<()> {
        let is_wide = job.across.pixels.min(job.across.count) * job.channels >= SIDE;
        let simd = cpu::vector_unit().filter(|_| is_wide)?;
        self.across.fill(job.across, interpolation)?;
        self.down.fill(job.down, interpolation)?;
        simd.vectorize(
            #[inline(always)]
            || match job.channels {
                3 => self.scale::<_, 3>(simd, job, out),
                _ => self.scale::<_, 1>(simd, job, out),
            },
        );
        Some(())
    }

    #[inline(always)]
    fn scale<S: PixelSimd, const CHANNELS: usize>(&mut self, simd: S, job: &TileJob<'_>, out: &mut [u8]) {
        let Self { across, down, rows, columns, made } = self;
        let (from, to) = (job.across.pixels * CHANNELS, job.across.count * CHANNELS);
        let tiles = from.div_ceil(SIDE);
        rows.resize(SIDE * tiles, Line::default());
        columns.resize(from, Line::default());
        made.resize(to, Line::default());
        for (band, out) in down.places.chunks(SIDE).zip(out.chunks_mut(SIDE * to)) {
            for (row, (first, weights)) in band.iter().enumerate() {
                let (source, weights) = (&job.source[first * job.stride..], &down.weights[weights.clone()]);
                // Three tiles at a time keep the multipliers busy.
                let (triples, rest) = rows.as_chunks_mut::<SIDE>().0.split_at_mut(from / (3 * SIDE) * 3);
                for (triple, start) in triples.as_chunks_mut::<3>().0.iter_mut().zip((0..).step_by(3 * SIDE))
                {
                    [triple[0][row], triple[1][row], triple[2][row]] =
                        blend(simd, weights, |tap| load(&source[tap * job.stride + start..]));
                }
                for (tile, start) in rest.iter_mut().zip(starts(from).skip(triples.len())) {
                    [tile[row]] = blend(simd, weights, |tap| load(&source[tap * job.stride + start..]));
                }
            }
            for (tile, start) in starts(from).enumerate() {
                let turned = &mut columns[start..][..SIDE];
                let tile = &rows[tile * SIDE..][..SIDE];
                transpose(simd, |row| tile[row], |column, line| turned[column] = line);
            }
            for (at, (first, weights)) in across.places.iter().enumerate() {
                let at = if job.flip { job.across.count - 1 - at } else { at };
                let source = &columns.as_chunks::<CHANNELS>().0[*first..][..weights.len()];
                made.as_chunks_mut().0[at] = blend(simd, &across.weights[weights.clone()], |tap| source[tap]);
            }
            for start in starts(to) {
                let tile = &made[start..][..SIDE];
                let write = |row: usize, line: Line| {
                    if let Some(out) = out.get_mut(row * to + start..row * to + start + SIDE) {
                        out.copy_from_slice(&line.0);
                    }
                };
                transpose(simd, |column| tile[column], write);
            }
        }
    }
}

/// Returns where the tiles of a row begin. The last overlaps the one before, so that it stays inside.
fn starts(bytes: usize) -> impl Iterator<Item = usize> {
    (0..bytes.div_ceil(SIDE)).map(move |tile| (tile * SIDE).min(bytes - SIDE))
}

#[inline(always)]
fn load<const N: usize>(bytes: &[u8]) -> [Line; N] {
    let lines = &bytes.as_chunks::<SIDE>().0[..N];
    std::array::from_fn(|at| Line(lines[at]))
}

/// Returns the weighted sums of the lines that `load` gives for each tap. Sums are kept in 64ths of a level.
#[inline(always)]
fn blend<S: PixelSimd, const N: usize>(
    simd: S,
    weights: &[i16],
    load: impl Fn(usize) -> [Line; N],
) -> [Line; N] {
    let mut sums = [[i16x16::splat(simd, 32); 2]; N];
    for (tap, &weight) in weights.iter().enumerate() {
        let (lines, weight) = (load(tap), i16x16::splat(simd, weight));
        for (sums, line) in sums.iter_mut().zip(&lines) {
            let [low, high] = simd.widen_bytes(u8x32::load_array_ref(simd, &line.0));
            sums[0] = sums[0].saturating_add(simd.multiply_fractions(low << 7, weight));
            sums[1] = sums[1].saturating_add(simd.multiply_fractions(high << 7, weight));
        }
    }
    let mut blended = [Line::default(); N];
    for (line, &[low, high]) in blended.iter_mut().zip(&sums) {
        simd.narrow_bytes([low >> 6, high >> 6]).store_array(&mut line.0);
    }
    blended
}

/// Transposes 32 by 32 bytes. Four perfect shuffles do that to 16 rows, in each half of the vectors.
#[inline(always)]
fn transpose<S: PixelSimd>(simd: S, load: impl Fn(usize) -> Line, mut store: impl FnMut(usize, Line)) {
    transpose_half::<S, 0>(simd, &load, &mut store);
    transpose_half::<S, 16>(simd, &load, &mut store);
}

/// Turns the 16 columns from `FIRST` on into rows.
#[inline(always)]
fn transpose_half<S: PixelSimd, const FIRST: usize>(
    simd: S,
    load: &impl Fn(usize) -> Line,
    store: &mut impl FnMut(usize, Line),
) {
    let mut rows = [u8x32::splat(simd, 0); 16];
    for (at, row) in rows.iter_mut().enumerate() {
        let upper = u8x16::from_slice(simd, &load(at).0[FIRST..][..16]);
        *row = upper.combine(u8x16::from_slice(simd, &load(at + 16).0[FIRST..][..16]));
    }
    for _ in 0..4 {
        let before = rows;
        for at in 0..8 {
            [rows[2 * at], rows[2 * at + 1]] = simd.interleave_in_halves(before[at], before[at + 8]);
        }
    }
    for (at, row) in rows.iter().enumerate() {
        store(FIRST + at, Line(**row));
    }
}
