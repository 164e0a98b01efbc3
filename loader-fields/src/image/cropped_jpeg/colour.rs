//! From planes to pixels: libjpeg's smooth upsampling, and YCbCr to RGB. The loops are written for the
//! compiler to vectorise.

use std::ops::Range;

use super::Plane;
use crate::image::simd::PixelSimd;

#[derive(Default)]
pub struct ColourBuffers {
    blended: Vec<u16>,
    widened: [Vec<[u8; 2]>; 2],
}

impl Plane<'_> {
    #[inline(always)]
    fn row(&self, y: usize, columns: Range<usize>) -> &[u8] {
        &self.data[(y - self.origin[1]) * self.stride + columns.start - self.origin[0]..][..columns.len()]
    }

    /// Returns these columns of a row at twice the width. Each value is three parts its own sample and one part the nearest
    /// other sample.
    #[inline(always)]
    fn widened<'a>(
        &self,
        y: usize,
        columns: Range<usize>,
        is_tall: bool,
        blended: &mut Vec<u16>,
        out: &'a mut Vec<[u8; 2]>,
    ) -> &'a [u8] {
        let own = columns.start / 2..columns.end.div_ceil(2);
        let read = own.start.saturating_sub(1).max(self.origin[0])
            ..(own.end + 1).min(self.size[0]).min(self.origin[0] + self.stride);
        let (near, far) = match (is_tall, y % 2) {
            (false, _) => (y, y),
            (true, 0) => (y / 2, (y / 2).saturating_sub(1)),
            (true, _) => (y / 2, (y / 2 + 1).min(self.size[1] - 1)),
        };
        blended.resize(own.len() + 2, 0);
        let (first, last) = (read.start + 1 - own.start, read.end - own.start);
        for ((sum, &near), &far) in
            blended[first..].iter_mut().zip(self.row(near, read.clone())).zip(self.row(far, read))
        {
            *sum = 3 * u16::from(near) + u16::from(far);
        }
        (blended[0], blended[own.len() + 1]) = (blended[first], blended[last]);
        out.resize(own.len(), [0; 2]);
        // Rounding alternates, so that it adds no bias.
        let (even, odd) = if is_tall { (8, 7) } else { (4, 8) };
        for (((out, left), middle), right) in
            out.iter_mut().zip(&*blended).zip(&blended[1..]).zip(&blended[2..])
        {
            *out = (((3 * middle + left + even) >> 4) | ((3 * middle + right + odd) >> 4) << 8).to_le_bytes();
        }
        &out.as_flattened()[columns.start % 2..][..columns.len()]
    }
}

#[inline(always)]
fn pixel(luma: u8, blue: u8, red: u8) -> [u8; 3] {
    // Factors are times 2^14, so that each product has five bits of fraction.
    let times = |chroma: u8, factor: i16| {
        ((i32::from((i16::from(chroma) - 128) << 7) * i32::from(factor)) >> 16) as i16
    };
    let level = |offset: i16| (i16::from(luma) + ((offset + 16) >> 5)).clamp(0, 255) as u8;
    [level(times(red, 22970)), level(times(blue, -5638) + times(red, -11700) + 1), level(times(blue, 29032))]
}

#[inline(always)]
fn to_rgb(simd: impl PixelSimd, luma: &[u8], blue: &[u8], red: &[u8], out: &mut [[u8; 3]]) {
    const LANES: usize = 32;
    let (width, mut start) = (out.len(), 0);
    if width < LANES {
        return (0..width).for_each(|at| out[at] = pixel(luma[at], blue[at], red[at]));
    }
    while start < width {
        // The last stretch overlaps the one before, so no pixel is left to a slow loop.
        let at = start.min(width - LANES);
        let (luma, blue, red) = (&luma[at..][..LANES], &blue[at..][..LANES], &red[at..][..LANES]);
        let mut channels = [[0; LANES]; 3];
        for lane in 0..LANES {
            [channels[0][lane], channels[1][lane], channels[2][lane]] =
                pixel(luma[lane], blue[lane], red[lane]);
        }
        simd.store_rgb(&channels, &mut out[at..].as_chunks_mut().0[0]);
        start += LANES;
    }
}

#[inline(always)]
pub fn convert(
    simd: impl PixelSimd,
    planes: &[Plane<'_>],
    sampling: [usize; 2],
    area: &[Range<u32>; 2],
    buffers: &mut ColourBuffers,
    out: &mut [u8],
) {
    let (ColourBuffers { blended, widened: [blues, reds] }, columns) =
        (buffers, area[0].start as usize..area[0].end as usize);
    for (y, out) in (area[1].start as usize..).zip(out.chunks_exact_mut(columns.len() * planes.len())) {
        let luma = planes[0].row(y, columns.clone());
        let (blue, red) = match (planes, sampling) {
            ([_, blue, red], [1, _]) => (blue.row(y, columns.clone()), red.row(y, columns.clone())),
            ([_, blue, red], [_, down]) => (
                blue.widened(y, columns.clone(), down == 2, blended, blues),
                red.widened(y, columns.clone(), down == 2, blended, reds),
            ),
            _ => {
                out.copy_from_slice(luma);
                continue;
            }
        };
        to_rgb(simd, luma, blue, red, out.as_chunks_mut().0);
    }
}
