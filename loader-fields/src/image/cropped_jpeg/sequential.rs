//! The one scan of a sequential JPEG. Blocks outside the crop are stepped over several codes at a time.

use loader_base::cpu;

use super::entropy::{Bits, HuffmanTable, Kind};
use super::{BlockBuffers, Frame, Plane, Units, idct};
use crate::image::formats::jpeg::END_MARKER;
use crate::image::simd::with_simd;

/// A block's component, and its DC and AC tables.
type Codes<'a> = (usize, &'a HuffmanTable, &'a HuffmanTable);

pub(super) fn fill(
    frame: &Frame<'_>,
    units: &Units,
    buffers: &mut BlockBuffers,
    planes: &mut [Plane<'_>],
) -> Option<()> {
    let BlockBuffers { scan, tables, coefficients, .. } = buffers;
    let (all, columns, rows, shrink) = (units.all, units.columns.clone(), units.rows.clone(), units.shrink);
    let (header, interval) = (frame.headers.scan(&frame.components)?, frame.headers.interval());
    ((header.parts.len(), header.band, header.bits) == (planes.len(), [0, 63], [0, 0])).then_some(())?;
    scan.read(frame.headers.rest)?.starts_with(&END_MARKER).then_some(())?;
    // A file that has lost a restart marker is bad whatever the crop.
    scan.interval((all[0] * all[1] - 1) / interval)?;

    let codes = tables.prepare(&frame.headers, &header, &[Kind::Dc, Kind::Ac])?;
    // The component of each block of a unit, and its place in that unit.
    let blocks: Vec<(usize, [usize; 2])> = (0..planes.len())
        .flat_map(|it| {
            let [across, down] = frame.shape(it);
            (0..across * down).map(move |at| (it, [at % across, at / across]))
        })
        .collect();
    let codes: Vec<Codes<'_>> =
        blocks.iter().map(|&(it, _)| (it, codes[2 * it], codes[2 * it + 1])).collect();
    // It holds one row of blocks. A block's end code writes a zero just past it, so there is room to spare.
    coefficients.clear();
    coefficients.resize((columns.len() * blocks.len() + 1) * 64, 0);

    let first = (rows.start * all[0] + columns.start) / interval * interval;
    let (mut bits, mut predicted, mut left) = (Bits::default(), [0; 3], 0);
    let (mut column, mut row, side) = (first % all[0], first / all[0], 8 / shrink);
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
            let in_row = coefficients.as_chunks_mut::<64>().0.chunks_exact_mut(blocks.len());
            with_simd!(simd => for (unit, coefficients) in in_row.take(columns.len()).enumerate() {
                for (block, &(component, [x, y])) in coefficients.iter_mut().zip(&blocks) {
                    let (plane, [across, down]) = (&mut planes[component], frame.shape(component));
                    let at = (((row - rows.start) * down + y) * plane.stride + unit * across + x) * side;
                    idct::transform(simd, block, &plane.scales, shrink, &mut plane.data[at..], plane.stride);
                }
            });
        }
        if column == all[0] {
            (column, row) = (0, row + 1);
        }
    }
    Some(())
}

// The two functions below are kept apart from their caller, so that the bits stay in registers.
#[inline(never)]
fn read_unit<'a>(
    bits: Bits<'a>,
    codes: &[Codes<'_>],
    predicted: &mut [i16; 3],
    out: &mut [i16],
    with_ac: bool,
) -> Option<Bits<'a>> {
    cpu::vectorised(
        #[inline(always)]
        move || {
            let mut bits = bits;
            for (at, &(component, dc, ac)) in codes.iter().enumerate() {
                let block = out[at * 64..].first_chunk_mut()?;
                block[0] = bits.dc(dc, &mut predicted[component])?;
                if with_ac { bits.ac(ac, block)? } else { bits.skip_ac(ac)? }
            }
            Some(bits)
        },
    )
}

#[inline(never)]
fn skip_unit<'a>(bits: Bits<'a>, codes: &[Codes<'_>], predicted: &mut [i16; 3]) -> Option<Bits<'a>> {
    cpu::vectorised(
        #[inline(always)]
        move || {
            let mut bits = bits;
            for &(component, dc, ac) in codes {
                bits.dc(dc, &mut predicted[component])?;
                bits.skip_ac(ac)?;
            }
            Some(bits)
        },
    )
}
