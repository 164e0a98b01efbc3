//! The format of decoded pixels in the node's cache.
//!
//! A record holds the sizes, a checksum for each band of rows, and the rows, so that a crop reads and
//! checks only its own.

use std::ops::Range;

use loader_base::ring;
use loader_format::{array, crc32c};
use loader_store::cache::Records;

use super::pixels::Pixels;

const BAND: usize = 16;
/// The size of a record's head, which has the image's width and height, those of the stored pixels, and a checksum.
const HEAD: usize = 20;

/// Ties a checksum to its record, and to its place there.
fn checksum(bytes: &[u8], name: u128, place: usize) -> [u8; 4] {
    (crc32c(bytes) ^ (name >> 96) as u32 ^ place as u32).to_le_bytes()
}

pub fn store(records: &Records, name: u128, original: [u32; 2], pixels: &Pixels<'_>) {
    let mut head = [original[0], original[1], pixels.width, pixels.height].map(u32::to_le_bytes).concat();
    head.extend(checksum(&head, name, usize::MAX));
    let bands = pixels.data.chunks(BAND * pixels.width as usize * pixels.channels);
    head.extend(bands.enumerate().flat_map(|(band, rows)| checksum(rows, name, band)));
    records.store(name, &[&head, pixels.data]);
}

/// Returns the rows that `wanted` picks, given the image's size and the zoom of the stored pixels.
pub fn load<'a>(
    records: &Records,
    name: u128,
    channels: usize,
    wanted: impl FnOnce([u32; 2], [f64; 2]) -> Option<Range<u32>>,
    buffer: &'a mut Vec<u8>,
) -> Option<Pixels<'a>> {
    let (record, mut head) = (records.find(name)?, [0; HEAD]);
    record
        .read(0, &mut head)
        .filter(|()| checksum(&head[..HEAD - 4], name, usize::MAX) == head[HEAD - 4..])?;
    let [across, down, width, height] = [0, 4, 8, 12].map(|at| u32::from_le_bytes(array(&head, at)));
    let zoom = [f64::from(width) / f64::from(across), f64::from(height) / f64::from(down)];
    let rows = wanted([across, down], zoom)?;
    let (bands, stride) =
        (rows.start as usize / BAND..(rows.end as usize).div_ceil(BAND), width as usize * channels);
    let (top, count) = (bands.start * BAND, (bands.end * BAND).min(height as usize) - bands.start * BAND);
    let (mut checksums, out) = (vec![0; 4 * bands.len()], ring::scratch(buffer, count * stride).ok()?);
    record.read(HEAD + 4 * bands.start, &mut checksums)?;
    record.read(HEAD + 4 * (height as usize).div_ceil(BAND) + top * stride, out)?;
    let is_whole = bands
        .zip(out.chunks(BAND * stride))
        .flat_map(|(band, rows)| checksum(rows, name, band))
        .eq(checksums);
    is_whole.then(|| Pixels { top: top as u32, zoom, ..Pixels::whole(out, channels, width, count as u32) })
}
