//! Scales, crops and flips pixels as Pillow does.

use std::ops::Range;

use fast_image_resize::images::TypedImage;
use fast_image_resize::pixels::{U8, U8x3, U8x4, U16};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use loader_base::{Result, error, ring};
use serde::Deserialize;

use super::geometry::{Axis, View};
use super::pixels::Pixels;
use super::tiles::{Scale, TileJob, Tiles};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interpolation {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Interpolation {
    pub(crate) fn radius(self) -> f64 {
        match self {
            Self::Nearest | Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }
}

#[derive(Default)]
pub struct Resampler {
    general: Resizer,
    /// The pixels that the general resizer reads.
    cropped: Vec<u8>,
    /// Whether the present image is scaled along its rows first, and those rows at their new width.
    widens_first: bool,
    widened: Vec<u8>,
    tiles: Tiles,
}

impl Resampler {
    /// Writes all of `out`, which has the size of the view's window. The view must have no padding.
    pub fn run(
        &mut self,
        pixels: &Pixels<'_>,
        view: &View,
        interpolation: Interpolation,
        out: &mut [u8],
    ) -> Result<()> {
        self.widens_first = must_widen_first(pixels, view, interpolation);
        if self.widens_first || self.in_tiles(pixels, view, interpolation, out).is_none() {
            self.in_general(pixels, view, interpolation, out)?;
        }
        if view.vflip {
            let mut rows = out.chunks_exact_mut(view.x.window as usize * pixels.channels);
            while let (Some(upper), Some(lower)) = (rows.next(), rows.next_back()) {
                upper.swap_with_slice(lower);
            }
        }
        Ok(())
    }

    fn in_general(
        &mut self,
        pixels: &Pixels<'_>,
        view: &View,
        interpolation: Interpolation,
        out: &mut [u8],
    ) -> Result<()> {
        let done = match (interpolation, pixels.channels) {
            (Interpolation::Nearest, _) => {
                nearest(pixels, view, out);
                Some(())
            }
            (_, 1) => self.filter::<U8>(pixels, view, interpolation, out),
            (_, 2) => self.filter::<U16>(pixels, view, interpolation, out),
            (_, 3) => self.filter::<U8x3>(pixels, view, interpolation, out),
            _ => self.filter::<U8x4>(pixels, view, interpolation, out),
        };
        done.ok_or_else(|| error!(Internal, "internal error (cannot resample {view:?}); please report it"))?;
        if view.flip {
            out.chunks_exact_mut(view.x.window as usize * pixels.channels)
                .for_each(|row| flip(row, pixels.channels));
        }
        Ok(())
    }

    /// Resizes in tiles, or returns `None` if that is not possible. Alpha needs the general resizer, which weights colours
    /// by it.
    fn in_tiles(
        &mut self,
        pixels: &Pixels<'_>,
        view: &View,
        interpolation: Interpolation,
        out: &mut [u8],
    ) -> Option<()> {
        let (channels, stride) = (pixels.channels, pixels.width as usize * pixels.channels);
        (matches!(interpolation, Interpolation::Bilinear | Interpolation::Bicubic)
            && matches!(channels, 1 | 3))
        .then_some(())?;
        let [columns, rows] = view.needed(interpolation.radius(), pixels.zoom);
        let scale = |axis: Axis, zoom, held: &Range<u32>| {
            let (start, length) = edges(axis, zoom, held);
            Scale { start, length, pixels: held.len(), count: axis.window as usize }
        };
        let (across, down) = (scale(view.x, pixels.zoom[0], &columns), scale(view.y, pixels.zoom[1], &rows));
        // If nothing is scaled, the general resizer is faster, because it only copies.
        [across, down].iter().any(|it| it.length != it.count as f64).then_some(())?;
        let first =
            (rows.start - pixels.top) as usize * stride + (columns.start - pixels.left) as usize * channels;
        let job = TileJob { source: &pixels.data[first..], stride, channels, across, down, flip: view.flip };
        self.tiles.run(&job, interpolation, out)
    }

    fn filter<P: PixelTrait>(
        &mut self,
        pixels: &Pixels<'_>,
        view: &View,
        interpolation: Interpolation,
        out: &mut [u8],
    ) -> Option<()> {
        let [columns, rows] = view.needed(interpolation.radius(), pixels.zoom);
        let ((left, width), (top, height)) =
            (edges(view.x, pixels.zoom[0], &columns), edges(view.y, pixels.zoom[1], &rows));
        let window = [view.x.window, view.y.window];
        if [width, height] == window.map(f64::from) && left.fract() == 0.0 && top.fract() == 0.0 {
            return cut_out(pixels, [columns.start + left as u32, rows.start + top as u32], window[0], out);
        }

        // The filter must see only the pixels that are scaled. A cropped view would avoid this copy, but the resizer
        // would then be compiled once more for each pair of image types, which lengthens the build.
        let size = [columns.len() as u32, rows.len() as u32];
        let cropped = ring::scratch(&mut self.cropped, columns.len() * rows.len() * pixels.channels).ok()?;
        cut_out(pixels, [columns.start, rows.start], size[0], cropped)?;
        let source = TypedImage::<P>::from_buffer(size[0], size[1], cropped).ok()?;
        let mut target = TypedImage::<P>::from_buffer(window[0], window[1], out).ok()?;
        let filter = match interpolation {
            Interpolation::Nearest | Interpolation::Bilinear => FilterType::Bilinear,
            Interpolation::Bicubic => FilterType::CatmullRom,
            Interpolation::Lanczos => FilterType::Lanczos3,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        if !self.widens_first {
            return self
                .general
                .resize_typed(&source, &mut target, &options.crop(left, top, width, height))
                .ok();
        }
        let widened =
            ring::scratch(&mut self.widened, window[0] as usize * rows.len() * pixels.channels).ok()?;
        let mut widened = TypedImage::<P>::from_buffer(window[0], size[1], widened).ok()?;
        self.general
            .resize_typed(&source, &mut widened, &options.crop(left, 0.0, width, size[1].into()))
            .ok()?;
        self.general
            .resize_typed(&widened, &mut target, &options.crop(0.0, top, window[0].into(), height))
            .ok()
    }
}

/// Returns whether a grey or RGB image must be scaled along its rows first, to have Pillow's pixels.
///
/// The other order is faster, and as a rule gives the same. But a filter with negative weights overshoots at a sharp edge,
/// and each pass clips. That shows in an image which is full of such edges, such as a dithered one.
fn must_widen_first(pixels: &Pixels<'_>, view: &View, interpolation: Interpolation) -> bool {
    const ROWS_LOOKED_AT: usize = 16;
    const SHARP_STEP: u8 = 96;
    const ONE_SHARP_IN: usize = 25;
    // Pillow itself takes the other order if the image loses more than twice as many rows as columns.
    let [columns_lost, rows_lost] = [view.x, view.y].map(|it| i64::from(it.length) - i64::from(it.scaled));
    let channels = pixels.channels;
    if interpolation.radius() <= 1.0 || !matches!(channels, 1 | 3) || rows_lost > (2 * columns_lost).max(0) {
        return false;
    }
    let [columns, rows] = view.needed(interpolation.radius(), pixels.zoom);
    let (mut sharp, mut all) = (0, 0);
    for y in rows.clone().step_by(rows.len().div_ceil(ROWS_LOOKED_AT)) {
        let first =
            (y - pixels.top) as usize * pixels.width as usize + (columns.start - pixels.left) as usize;
        let row = &pixels.data[first * channels..][..columns.len() * channels];
        let is_sharp = |(one, next): (&u8, &u8)| u32::from(one.abs_diff(*next) > SHARP_STEP);
        sharp += row.iter().zip(&row[channels..]).map(is_sharp).sum::<u32>() as usize;
        all += row.len();
    }
    sharp * ONE_SHARP_IN > all
}

/// Fills `out` with rows of `width` pixels, the first of which is at this place in the whole image.
fn cut_out(pixels: &Pixels<'_>, [left, top]: [u32; 2], width: u32, out: &mut [u8]) -> Option<()> {
    let mut rows =
        pixels.data.chunks(pixels.width as usize * pixels.channels).skip((top - pixels.top) as usize);
    let start = (left - pixels.left) as usize * pixels.channels;
    for out in out.chunks_exact_mut(width as usize * pixels.channels) {
        out.copy_from_slice(rows.next()?.get(start..start + out.len())?);
    }
    Some(())
}

/// Returns the start and length of what is visible, among the `held` pixels.
fn edges(axis: Axis, zoom: f64, held: &Range<u32>) -> (f64, f64) {
    let [start, end] =
        [axis.visible().start, axis.visible().end].map(|edge| axis.edge(edge, zoom) - f64::from(held.start));
    // Rounding must not put the end slightly outside the image.
    (start, if start + (end - start) > held.len() as f64 { end - start - 1e-6 } else { end - start })
}

fn nearest(pixels: &Pixels<'_>, view: &View, out: &mut [u8]) {
    // Pillow adds up its steps, and a product would round differently on the edges of pixels.
    let picks = |axis: Axis, origin: u32, zoom: f64| -> Vec<usize> {
        let centres = std::iter::successors(Some(axis.step() / 2.0), |centre| Some(centre + axis.step()));
        let visible = centres.skip(axis.visible().start as usize).take(axis.visible().len());
        visible
            .map(|centre| {
                (f64::from(axis.start + (centre as u32).min(axis.length - 1)) * zoom) as usize
                    - origin as usize
            })
            .collect()
    };
    let (columns, size) = (picks(view.x, pixels.left, pixels.zoom[0]), pixels.channels);
    let rows = out.chunks_exact_mut(view.x.window as usize * size);
    for (out, row) in rows.zip(picks(view.y, pixels.top, pixels.zoom[1])) {
        let row = &pixels.data[row * pixels.width as usize * size..];
        for (out, column) in out.chunks_exact_mut(size).zip(&columns) {
            out.iter_mut().zip(&row[column * size..]).for_each(|(out, byte)| *out = *byte);
        }
    }
}

fn flip(row: &mut [u8], channels: usize) {
    match channels {
        1 => row.reverse(),
        2 => row.as_chunks_mut::<2>().0.reverse(),
        3 => row.as_chunks_mut::<3>().0.reverse(),
        _ => row.as_chunks_mut::<4>().0.reverse(),
    }
}
