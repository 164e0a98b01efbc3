//! A decoder for ordinary JPEGs that does only what a crop needs.
//!
//! Blocks outside the crop are stepped over, several codes at a time, and never transformed. zune-jpeg
//! has no cropped decode, and libjpeg-turbo needs nasm to build. Anything unusual or damaged gives
//! `None`, and is left to zune-jpeg.

mod colour;
mod entropy;
mod frame;
mod idct;

use std::ops::Range;

use loader_base::{cpu, ring};

use self::entropy::{Bits, HuffmanTable, HuffmanTables, Scan};
pub use self::frame::BaselineFrame;
use super::pixels::Pixels;

#[derive(Default)]
pub struct BaselineBuffers {
    scan: Scan,
    tables: HuffmanTables,
    /// One row of blocks. A block's end code writes a zero just past it, so there is room to spare.
    coefficients: Vec<i16>,
    planes: [Vec<u8>; 3],
    colour: colour::ColourBuffers,
}

/// The samples of one component, over whole units.
pub struct Plane<'a> {
    data: &'a mut [u8],
    stride: usize,
    /// The place of its first sample, and the size of the whole component.
    origin: [usize; 2],
    size: [usize; 2],
}

/// Decodes these columns and rows of the image at one `shrink`th of its size. `shrink` is 1, 2, 4 or 8.
#[allow(unsafe_code)]
pub fn decode<'a>(
    frame: &BaselineFrame<'_>,
    area: &[Range<u32>; 2],
    shrink: usize,
    buffers: &mut BaselineBuffers,
    out: &'a mut Vec<u8>,
) -> Option<Pixels<'a>> {
    // SAFETY: the processor has the features that the function is compiled for.
    cpu::has_avx2().then(|| unsafe { decode_area(frame, area, shrink, buffers, out) })?
}

#[target_feature(enable = "avx2,bmi2,fma")]
fn decode_area<'a>(
    frame: &BaselineFrame<'_>,
    area: &[Range<u32>; 2],
    shrink: usize,
    buffers: &mut BaselineBuffers,
    out: &'a mut Vec<u8>,
) -> Option<Pixels<'a>> {
    let BaselineBuffers { scan, tables, coefficients, planes, colour } = buffers;
    let (side, sampling, count) = (8 / shrink, frame.sampling, frame.components.len());
    // A unit is the blocks that cover one patch. Smooth upsampling reads a neighbour on each side.
    let all = [0, 1].map(|axis| frame.size[axis].div_ceil(8 * sampling[axis]));
    let [columns, rows] = [0, 1].map(|axis| {
        let (margin, unit) = (2 * (sampling[axis] - 1), side * sampling[axis]);
        (area[axis].start as usize).saturating_sub(margin) / unit
            ..(area[axis].end as usize + margin).div_ceil(unit).min(all[axis])
    });
    // A block takes two bits or more. A file that is too short for its size, or has lost a restart marker,
    // is bad whatever the crop.
    let interval = if frame.restart == 0 { usize::MAX } else { frame.restart };
    (4 * frame.scan.len() >= all[0] * all[1] * count).then_some(())?;
    scan.read(frame.scan)?;
    scan.interval((all[0] * all[1] - 1) / interval)?;

    let shape = |component: usize| if component == 0 { sampling } else { [1, 1] };
    let mut planes = (planes.iter_mut().take(count).enumerate())
        .map(|(component, buffer)| {
            let [across, down] = shape(component).map(|blocks| blocks * side);
            let data = ring::scratch(buffer, columns.len() * across * rows.len() * down).ok()?;
            let size = [0, 1]
                .map(|axis| (frame.size[axis] * shape(component)[axis]).div_ceil(sampling[axis] * shrink));
            Some(Plane {
                data,
                stride: columns.len() * across,
                origin: [columns.start * across, rows.start * down],
                size,
            })
        })
        .collect::<Option<Vec<_>>>()?;

    let codes = tables.prepare(frame)?;
    // The component of each block of a unit, and its place in that unit.
    let blocks: Vec<(usize, [usize; 2])> = (0..count)
        .flat_map(|it| {
            (0..shape(it)[0] * shape(it)[1]).map(move |at| (it, [at % shape(it)[0], at / shape(it)[0]]))
        })
        .collect();
    let codes: Vec<Codes<'_>> = blocks.iter().map(|&(it, _)| (it, codes[it].0, codes[it].1)).collect();
    let scales: Vec<_> =
        frame.components.iter().map(|component| idct::Scales::new(component.steps)).collect();
    coefficients.clear();
    coefficients.resize((columns.len() * blocks.len() + 1) * 64, 0);

    let first = (rows.start * all[0] + columns.start) / interval * interval;
    let (mut bits, mut predicted, mut left) = (Bits::default(), [0; 3], 0);
    let (mut column, mut row) = (first % all[0], first / all[0]);
    for unit in first..(rows.end - 1) * all[0] + columns.end {
        if left == 0 {
            (bits, predicted, left) = (scan.interval(unit / interval)?, [0; 3], interval);
        }
        left -= 1;
        if row >= rows.start && columns.contains(&column) {
            let start = (column - columns.start) * blocks.len() * 64;
            bits = read_unit(bits, &codes, &mut predicted, &mut coefficients[start..], shrink < 8)?;
        } else {
            bits = skip_unit(bits, &codes, &mut predicted)?;
        }
        bits.is_inside().then_some(())?;
        column += 1;
        if column == columns.end && row >= rows.start {
            for (unit, coefficients) in coefficients
                .as_chunks_mut::<64>()
                .0
                .chunks_exact_mut(blocks.len())
                .take(columns.len())
                .enumerate()
            {
                for (block, &(component, [x, y])) in coefficients.iter_mut().zip(&blocks) {
                    let (plane, [across, down]) = (&mut planes[component], shape(component));
                    let at = (((row - rows.start) * down + y) * plane.stride + unit * across + x) * side;
                    idct::transform(block, &scales[component], shrink, &mut plane.data[at..], plane.stride);
                }
            }
        }
        if column == all[0] {
            (column, row) = (0, row + 1);
        }
    }

    let (width, height) = (area[0].len(), area[1].len());
    let out = ring::scratch(out, width * height * count).ok()?;
    colour::convert(&planes, sampling, area, colour, out);
    let zoom = [1.0 / shrink as f64; 2];
    Some(Pixels {
        left: area[0].start,
        top: area[1].start,
        zoom,
        ..Pixels::whole(out, count, width as u32, height as u32)
    })
}

/// A block's component, and its DC and AC tables.
type Codes<'a> = (usize, &'a HuffmanTable, &'a HuffmanTable);

// The two functions below are kept apart from their caller, so that the bits stay in registers.
#[inline(never)]
#[target_feature(enable = "avx2,bmi2")]
fn read_unit<'a>(
    mut bits: Bits<'a>,
    codes: &[Codes<'_>],
    predicted: &mut [i16; 3],
    out: &mut [i16],
    with_ac: bool,
) -> Option<Bits<'a>> {
    for (at, &(component, dc, ac)) in codes.iter().enumerate() {
        let block = out[at * 64..].first_chunk_mut()?;
        block[0] = bits.dc(dc, &mut predicted[component])?;
        if with_ac { bits.ac(ac, block)? } else { bits.skip_ac(ac)? }
    }
    Some(bits)
}

#[inline(never)]
#[target_feature(enable = "avx2,bmi2")]
fn skip_unit<'a>(mut bits: Bits<'a>, codes: &[Codes<'_>], predicted: &mut [i16; 3]) -> Option<Bits<'a>> {
    for &(component, dc, ac) in codes {
        bits.dc(dc, &mut predicted[component])?;
        bits.skip_ac(ac)?;
    }
    Some(bits)
}
