//! The scans of a progressive JPEG.
//!
//! Each scan is read down to the crop's last row. The codes of a later scan depend only on which coefficients of a block
//! are zero, so a block outside the crop is kept as a mask of those, and only the blocks inside have values.

use std::hint::select_unpredictable;
use std::ops::Range;

use loader_base::cpu;

use super::entropy::{Bits, END, HuffmanTable, Kind, Scan};
use super::frame::ScanHeader;
use super::idct::{self, PLACES};
use super::{BlockBuffers, Frame, Plane, Units};
use crate::image::formats::jpeg::END_MARKER;
use crate::image::simd::with_simd;

/// A lowest bit which says that no scan has coded a coefficient.
const UNCODED: u8 = u8::MAX;
const HIGHEST_BIT: u8 = 13;

/// The blocks of one component, down to the crop's last row.
struct Blocks<'a> {
    /// The blocks that hold a part of the image, across and down. Units may have more.
    size: [usize; 2],
    /// Its blocks in a unit, across and down.
    shape: [usize; 2],
    columns: Range<usize>,
    rows: Range<usize>,
    inside: &'a mut [[i16; 64]],
    masks: &'a mut [u64],
    /// For each coefficient, the lowest bit that has been coded.
    lowest_bits: [u8; 64],
}

/// A scan's coded data, unit by unit.
struct Reader<'a> {
    scan: &'a Scan,
    interval: usize,
    bits: Bits<'a>,
    next_interval: usize,
    /// The units before the next restart marker.
    left: usize,
}

pub(super) fn fill(
    frame: &Frame<'_>,
    units: &Units,
    buffers: &mut BlockBuffers,
    planes: &mut [Plane<'_>],
) -> Option<()> {
    let BlockBuffers { scan, tables, coefficients, masks } = buffers;
    let mut components = blocks_of(frame, units, coefficients, masks)?;
    let mut headers = frame.headers.clone();
    loop {
        let (header, rest) = (headers.scan(&frame.components)?, scan.read(headers.rest)?);
        record_progress(&header, &mut components)?;
        let (all, rows) = match header.parts[..] {
            [(only, _)] => (components[only].size, components[only].rows.end.min(components[only].size[1])),
            _ => (units.all, units.rows.end),
        };
        // A file that has lost a restart marker, or is too short for its size, is bad whatever the crop.
        let (interval, is_dc) = (headers.interval(), header.band[0] == 0);
        scan.interval((all[0] * all[1] - 1) / interval)?;
        (!is_dc || 8 * (headers.rest.len() - rest.len()) >= all[0] * all[1]).then_some(())?;

        let reader = Reader { scan, interval, bits: Bits::default(), next_interval: 0, left: 0 };
        if is_dc {
            let kinds: &[Kind] = if header.bits[0] == 0 { &[Kind::Dc] } else { &[] };
            let codes = tables.prepare(&headers, &header, kinds)?;
            cpu::vectorised(
                #[inline(always)]
                || read_dc(reader, &header, &codes, [all[0], rows], &mut components),
            )?;
        } else if units.shrink < 8 {
            let (code, blocks) =
                (tables.prepare(&headers, &header, &[Kind::Band])?[0], &mut components[header.parts[0].0]);
            cpu::vectorised(
                #[inline(always)]
                || match header.bits[0] {
                    0 => read_band::<false>(reader, &header, code, rows, blocks),
                    _ => read_band::<true>(reader, &header, code, rows, blocks),
                },
            )?;
        }
        if rest.starts_with(&END_MARKER) {
            break;
        }
        headers.read_on(rest)?;
    }

    let side = 8 / units.shrink;
    for (blocks, plane) in components.iter_mut().zip(planes) {
        // libjpeg smooths an image whose scans leave bits out.
        (blocks.lowest_bits == [0; 64]).then_some(())?;
        with_simd!(simd => for (y, row) in blocks.inside.chunks_exact_mut(blocks.columns.len()).enumerate() {
            for (x, block) in row.iter_mut().enumerate() {
                let out = &mut plane.data[(y * plane.stride + x) * side..];
                idct::transform(simd, block, &plane.scales, units.shrink, out, plane.stride);
            }
        });
    }
    Some(())
}

fn zeroed<T: Copy + Default>(buffer: &mut Vec<T>, length: usize) -> Option<&mut [T]> {
    buffer.clear();
    buffer.try_reserve(length).ok()?;
    buffer.resize(length, T::default());
    Some(buffer)
}

fn blocks_of<'a>(
    frame: &Frame<'_>,
    Units { all, columns, rows, .. }: &Units,
    coefficients: &'a mut Vec<i16>,
    masks: &'a mut Vec<u64>,
) -> Option<Vec<Blocks<'a>>> {
    let shapes = || (0..frame.components.len()).map(|number| frame.shape(number));
    let in_unit: usize = shapes().map(|[across, down]| across * down).sum();
    let mut inside = zeroed(coefficients, columns.len() * rows.len() * in_unit * 64)?.as_chunks_mut().0;
    let mut masks = zeroed(masks, all[0] * rows.end * in_unit)?;
    let blocks = |shape @ [across, down]: [usize; 2]| {
        Some(Blocks {
            size: [0, 1].map(|axis| (frame.size[axis] * shape[axis]).div_ceil(8 * frame.sampling[axis])),
            shape,
            columns: columns.start * across..columns.end * across,
            rows: rows.start * down..rows.end * down,
            inside: inside.split_off_mut(..columns.len() * rows.len() * across * down)?,
            masks: masks.split_off_mut(..all[0] * rows.end * across * down)?,
            lowest_bits: [UNCODED; 64],
        })
    };
    shapes().map(blocks).collect()
}

/// Records the bits that a scan codes, or returns `None` unless they are the next ones of its coefficients.
fn record_progress(header: &ScanHeader, components: &mut [Blocks<'_>]) -> Option<()> {
    let ([first, last], [earlier, lowest]) = (header.band.map(usize::from), header.bits);
    let is_band = if first == 0 { last == 0 } else { first <= last && header.parts.len() == 1 };
    (is_band && lowest <= HIGHEST_BIT && (earlier == 0 || earlier == lowest + 1)).then_some(())?;
    for &(component, _) in &header.parts {
        let band = components[component].lowest_bits.get_mut(first..=last)?;
        band.iter().all(|&bit| bit == if earlier == 0 { UNCODED } else { earlier }).then_some(())?;
        band.fill(lowest);
    }
    Some(())
}

impl Reader<'_> {
    /// Moves to the next unit, and returns whether that is the first after a restart marker.
    #[inline(always)]
    fn next_unit(&mut self) -> Option<bool> {
        let restarts = self.left == 0;
        if restarts {
            self.bits.is_inside().then_some(())?;
            (self.bits, self.left) = (self.scan.interval(self.next_interval)?, self.interval);
            self.next_interval += 1;
        }
        self.left -= 1;
        Some(restarts)
    }
}

impl Blocks<'_> {
    /// Returns the coefficients of a block, if it is inside the crop.
    #[inline(always)]
    fn block(&mut self, x: usize, y: usize) -> Option<&mut [i16; 64]> {
        (y >= self.rows.start && self.columns.contains(&x)).then_some(())?;
        self.inside.get_mut((y - self.rows.start) * self.columns.len() + x - self.columns.start)
    }
}

/// Reads the first bits of the DC coefficients or, if there are no `codes`, one more bit of each.
#[inline(always)]
fn read_dc(
    mut reader: Reader<'_>,
    header: &ScanHeader,
    codes: &[&HuffmanTable],
    [columns, rows]: [usize; 2],
    components: &mut [Blocks<'_>],
) -> Option<()> {
    let mut predicted = [0; 3];
    for row in 0..rows {
        for column in 0..columns {
            if reader.next_unit()? {
                predicted = [0; 3];
            }
            for (part, &(component, _)) in header.parts.iter().enumerate() {
                let blocks = &mut components[component];
                let [across, down] = if header.parts.len() == 1 { [1, 1] } else { blocks.shape };
                for y in row * down..(row + 1) * down {
                    for x in column * across..(column + 1) * across {
                        let value = match codes.get(part) {
                            Some(code) => reader.bits.dc(code, &mut predicted[part])?,
                            None => reader.bits.append_to(0, 1)? as i16,
                        };
                        if let Some(block) = blocks.block(x, y) {
                            block[0] |= value << header.bits[1];
                        }
                    }
                }
            }
        }
    }
    reader.bits.is_inside().then_some(())
}

/// A scan of some AC coefficients of one component.
struct Band<'a> {
    code: &'a HuffmanTable,
    first: u32,
    last: u32,
    /// A bit for each of its coefficients.
    mask: u64,
    lowest_bit: u8,
    /// The blocks from here on that gain no new coefficient.
    ended: u32,
}

#[inline(always)]
fn read_band<const REFINES: bool>(
    mut reader: Reader<'_>,
    header: &ScanHeader,
    code: &HuffmanTable,
    rows: usize,
    blocks: &mut Blocks<'_>,
) -> Option<()> {
    let [first, last] = header.band.map(u32::from);
    let mask = u64::MAX >> (63 - last) & u64::MAX << first;
    let mut band = Band { code, first, last, mask, lowest_bit: header.bits[1], ended: 0 };
    let mut discarded = [0; 64];
    for y in 0..rows {
        for x in 0..blocks.size[0] {
            if reader.next_unit()? {
                band.ended = 0;
            }
            let (at, bits) = (y * blocks.size[0] + x, &mut reader.bits);
            let old = *blocks.masks.get(at)?;
            let new = match (REFINES, blocks.block(x, y)) {
                (false, block) => band.begin(bits, block.unwrap_or(&mut discarded))?,
                (true, Some(block)) => band.refine::<true>(bits, old, block)?,
                (true, None) => band.refine::<false>(bits, old, &mut discarded)?,
            };
            blocks.masks[at] = old | new;
        }
    }
    reader.bits.is_inside().then_some(())
}

#[inline(always)]
fn place(coefficient: u32) -> usize {
    usize::from(PLACES[coefficient as usize & 127]) & 63
}

/// Returns the mask without its `count` lowest bits that are set. The usual counts take no branch.
#[inline(always)]
fn without_lowest(mut mask: u64, count: usize) -> u64 {
    let less = |mask: u64| mask & mask.wrapping_sub(1);
    mask = select_unpredictable(count & 1 != 0, less(mask), mask);
    mask = select_unpredictable(count & 2 != 0, less(less(mask)), mask);
    for _ in 0..count / 4 {
        mask = less(less(less(less(mask))));
    }
    mask
}

impl Band<'_> {
    /// Reads the first bits of a block's coefficients, and returns the mask of those that are not zero.
    #[inline(always)]
    fn begin(&mut self, bits: &mut Bits<'_>, block: &mut [i16; 64]) -> Option<u64> {
        let (mut at, mut found) = (self.first, 0);
        while self.ended == 0 && at <= self.last {
            let (run, value, extra) = bits.band_symbol(self.code)?;
            if let Some(length) = run.checked_sub(END as usize) {
                self.ended = (1 << length) + extra;
                break;
            }
            at += run as u32;
            (at <= self.last).then_some(())?;
            block[place(at)] = value << self.lowest_bit;
            found |= u64::from(value != 0) << at;
            at += 1;
        }
        self.ended = self.ended.saturating_sub(1);
        Some(found)
    }

    /// Reads one more bit of a block's coefficients, and returns the mask of those that were zero until now.
    ///
    /// A code's run counts only zeros. It is followed by one bit for each of the `old` coefficients that it passes.
    #[inline(always)]
    fn refine<const IS_KEPT: bool>(
        &mut self,
        bits: &mut Bits<'_>,
        old: u64,
        block: &mut [i16; 64],
    ) -> Option<u64> {
        let (mut ahead, mut found, mut corrections) = (self.mask, 0, 0);
        while self.ended == 0 && ahead != 0 {
            let (run, value, extra) = bits.band_symbol(self.code)?;
            if let Some(length) = run.checked_sub(END as usize) {
                self.ended = (1 << length) + extra;
                break;
            }
            let zeros = without_lowest(ahead & !old, run);
            (zeros != 0 && value.unsigned_abs() <= 1).then_some(())?;
            let (at, passed) = (zeros.trailing_zeros(), zeros ^ (zeros - 1));
            corrections = bits.append_to(corrections, (old & ahead & passed).count_ones())?;
            if IS_KEPT {
                block[place(at)] = value << self.lowest_bit;
            }
            found |= u64::from(value != 0) << at;
            ahead &= !passed;
        }
        self.ended = self.ended.saturating_sub(1);
        corrections = bits.append_to(corrections, (old & ahead).count_ones())?;
        if IS_KEPT {
            let mut left = old & self.mask;
            corrections = corrections.wrapping_shl(64 - left.count_ones());
            while left != 0 {
                let value = &mut block[place(left.trailing_zeros())];
                let step = ((corrections >> 63) as i16) << self.lowest_bit;
                *value = value.wrapping_add(step * (*value >> 15 | 1));
                (left, corrections) = (left & (left - 1), corrections << 1);
            }
        }
        Some(found)
    }
}
