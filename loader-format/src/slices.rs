//! Checksums of the short slices of a block, by which a small part of it can be checked alone.
//!
//! The library's CRC32C is fastest on long inputs. On slices it spends much of its time in joining its own streams, so
//! here three slices are summed side by side.

use std::sync::LazyLock;

use crc_fast::CrcAlgorithm::Crc32Iscsi;

use crate::crc32c;

pub const SLICE: usize = 2048;

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn three_checksums(bytes: &[u8; 3 * SLICE]) -> [u32; 3] {
    let words = bytes.as_chunks::<8>().0;
    let mut sums = [u64::from(u32::MAX); 3];
    for place in 0..SLICE / 8 {
        for (slice, sum) in sums.iter_mut().enumerate() {
            *sum =
                std::arch::x86_64::_mm_crc32_u64(*sum, u64::from_le_bytes(words[slice * SLICE / 8 + place]));
        }
    }
    sums.map(|sum| !(sum as u32))
}

/// Hands `take` the CRC32C of each slice, of which the last may be shorter.
#[inline]
#[allow(unsafe_code, unused_mut)]
pub fn for_each_checksum(mut bytes: &[u8], mut take: impl FnMut(u32)) {
    #[cfg(target_arch = "x86_64")]
    if loader_base::cpu::has_avx2() {
        let (triples, rest) = bytes.as_chunks();
        // SAFETY: every processor with AVX2 has SSE 4.2.
        triples.iter().flat_map(|triple| unsafe { three_checksums(triple) }).for_each(&mut take);
        bytes = rest;
    }
    bytes.chunks(SLICE).map(crc32c).for_each(take);
}

/// Returns the CRC32C of a block, given those of its slices. It reads the bytes again only if the last slice is short.
pub fn checksum_of_block(block: &[u8], slices: &[u32]) -> u32 {
    // Appending a slice changes a checksum linearly, so a table for each of its four bytes gives the change.
    static SHIFTS: LazyLock<[[u32; 256]; 4]> = LazyLock::new(|| {
        let of_bit: [u32; 32] = std::array::from_fn(|bit| {
            crc_fast::checksum_combine(Crc32Iscsi, 1 << bit, 0, SLICE as u64) as u32
        });
        let of_byte = |place: usize, byte: usize| {
            (0..8).filter(|bit| byte >> bit & 1 == 1).fold(0, |sum, bit| sum ^ of_bit[8 * place + bit])
        };
        std::array::from_fn(|place| std::array::from_fn(|byte| of_byte(place, byte)))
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
    fn the_checksums_are_the_librarys() {
        let bytes: Vec<u8> =
            (0..40 * SLICE as u32).map(|place| (place.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for length in (0..=32).flat_map(|slices| [slices * SLICE, slices * SLICE + 77]) {
            let (block, mut slices) = (&bytes[3..][..length], Vec::new());
            for_each_checksum(block, |sum| slices.push(sum));
            assert_eq!(slices, block.chunks(SLICE).map(crc32c).collect::<Vec<_>>());
            assert_eq!(checksum_of_block(block, &slices), crc32c(block));
        }
    }
}
