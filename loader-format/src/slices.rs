//! Checksums of the short slices of a block, by which a small part of it can be checked alone.

use std::sync::LazyLock;

use crate::checksum::shifted;
use crate::crc32c;

pub const SLICE: usize = 2048;

/// Returns the CRC32C of a block, given those of its slices. It reads the bytes again only if the last slice is short.
pub fn checksum_of_block(block: &[u8], slices: &[u32]) -> u32 {
    // Appending a slice changes a checksum linearly, so a table for each of its four bytes gives the change.
    static SHIFTS: LazyLock<[[u32; 256]; 4]> = LazyLock::new(|| {
        std::array::from_fn(|place| {
            std::array::from_fn(|byte| shifted((byte as u32) << (8 * place), SLICE as u64))
        })
    });
    if !block.len().is_multiple_of(SLICE) {
        return crc32c(block);
    }
    let append = |sum: u32, &slice: &u32| {
        SHIFTS
            .iter()
            .zip(sum.to_le_bytes())
            .fold(slice, |sum, (shifts, byte)| sum ^ shifts[usize::from(byte)])
    };
    slices.iter().fold(0, append)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksums_of_slices_give_that_of_their_block() {
        let bytes: Vec<u8> =
            (0..40 * SLICE as u32).map(|place| (place.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for length in (0..=32).flat_map(|slices| [slices * SLICE, slices * SLICE + 77]) {
            let block = &bytes[3..][..length];
            let slices: Vec<u32> = block.chunks(SLICE).map(crc32c).collect();
            assert_eq!(checksum_of_block(block, &slices), crc32c(block));
        }
    }
}
