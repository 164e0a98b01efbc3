//! A decoder for ordinary JPEGs, sequential and progressive, that does only what a crop needs.
//!
//! Blocks outside the crop are stepped over, and never transformed. zune-jpeg has no cropped decode, and libjpeg-turbo
//! needs nasm to build. Anything unusual or damaged gives `None`, and is left to zune-jpeg.

mod colour;
mod entropy;
mod frame;
mod idct;
mod progressive;
mod sequential;

use std::ops::Range;

use loader_base::ring;

use self::entropy::{HuffmanTables, Scan};
pub use self::frame::Frame;
use super::pixels::Pixels;
use super::simd::with_simd;

#[derive(Default)]
pub struct Buffers {
    blocks: BlockBuffers,
    planes: [Vec<u8>; 3],
    colour: colour::ColourBuffers,
}

#[derive(Default)]
struct BlockBuffers {
    scan: Scan,
    tables: HuffmanTables,
    coefficients: Vec<i16>,
    /// For each block of a progressive file, a bit for each coefficient that is not zero.
    masks: Vec<u64>,
}

/// The samples of one component, over whole units.
pub struct Plane<'a> {
    data: &'a mut [u8],
    stride: usize,
    /// The place of its first sample, and the size of the whole component.
    origin: [usize; 2],
    size: [usize; 2],
    scales: idct::Scales,
}

/// The units that a crop needs. A unit is the blocks that cover one patch.
struct Units {
    /// Those of the whole image, across and down.
    all: [usize; 2],
    columns: Range<usize>,
    rows: Range<usize>,
    shrink: usize,
}

/// Decodes these columns and rows of the image at one `shrink`th of its size. `shrink` is 1, 2, 4 or 8.
pub fn decode<'a>(
    frame: &Frame<'_>,
    area: &[Range<u32>; 2],
    shrink: usize,
    buffers: &mut Buffers,
    out: &'a mut Vec<u8>,
) -> Option<Pixels<'a>> {
    let Buffers { blocks, planes, colour } = buffers;
    let (side, sampling, count) = (8 / shrink, frame.sampling, frame.components.len());
    let all = [0, 1].map(|axis| frame.size[axis].div_ceil(8 * sampling[axis]));
    let [columns, rows] = [0, 1].map(|axis| {
        // Smooth upsampling reads a neighbour on each side.
        let (margin, unit) = (2 * (sampling[axis] - 1), side * sampling[axis]);
        (area[axis].start as usize).saturating_sub(margin) / unit
            ..(area[axis].end as usize + margin).div_ceil(unit).min(all[axis])
    });
    // A block takes two bits or more, or one in a progressive file. A file that is too short for its size is bad
    // whatever the crop.
    let blocks_in_a_byte = if frame.is_progressive { 8 } else { 4 };
    (blocks_in_a_byte * frame.headers.rest.len() >= all[0] * all[1] * count).then_some(())?;

    let mut planes = (planes.iter_mut().zip(&frame.components).enumerate())
        .map(|(number, (buffer, component))| {
            let shape = frame.shape(number);
            let [across, down] = shape.map(|blocks| blocks * side);
            Some(Plane {
                data: ring::scratch(buffer, columns.len() * across * rows.len() * down).ok()?,
                stride: columns.len() * across,
                origin: [columns.start * across, rows.start * down],
                size: [0, 1].map(|axis| (frame.size[axis] * shape[axis]).div_ceil(sampling[axis] * shrink)),
                scales: idct::Scales::new(component.steps),
            })
        })
        .collect::<Option<Vec<_>>>()?;
    let units = Units { all, columns, rows, shrink };
    match frame.is_progressive {
        true => progressive::fill(frame, &units, blocks, &mut planes),
        false => sequential::fill(frame, &units, blocks, &mut planes),
    }?;

    let (width, height) = (area[0].len(), area[1].len());
    let out = ring::scratch(out, width * height * count).ok()?;
    with_simd!(simd => colour::convert(simd, &planes, sampling, area, colour, out));
    let zoom = [1.0 / shrink as f64; 2];
    Some(Pixels {
        left: area[0].start,
        top: area[1].start,
        zoom,
        ..Pixels::whole(out, count, width as u32, height as u32)
    })
}
