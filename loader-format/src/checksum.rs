//! CRC32C, by itself and together with a copy.

use crc_fast::CrcAlgorithm::Crc32Iscsi;

/// Without the combined loop, a copy is summed in pieces of this size, while each is still in the CPU's cache.
const PIECE: usize = 16 << 10;
/// The polynomial of CRC32C, with its bits reversed.
const POLYNOMIAL: u32 = 0x82f6_3b78;

#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Computes a CRC32C over bytes that come in parts.
#[derive(Clone, Copy)]
pub struct Crc(crc_fast::Digest);

impl Default for Crc {
    fn default() -> Self {
        Self::after(0)
    }
}

impl Crc {
    /// Continues the checksum of earlier bytes.
    fn after(earlier: u32) -> Self {
        Self(crc_fast::Digest::new_with_init_state(Crc32Iscsi, (!earlier).into()))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn value(&self) -> u32 {
        self.0.finalize() as u32
    }
}

/// Multiplies two polynomials modulo that of CRC32C. The highest bit of each stands for the power 0.
fn multiply(one: u32, mut other: u32) -> u32 {
    let mut product = 0;
    for bit in (0..u32::BITS).rev() {
        product ^= other * (one >> bit & 1);
        other = (other >> 1) ^ ((other & 1) * POLYNOMIAL);
    }
    product
}

/// Returns what the checksum of some bytes adds, by XOR, to that of `length` bytes which follow them.
///
/// The library has this too, but it squares matrices, which takes as long as decoding a small frame.
pub fn shifted(mut checksum: u32, length: u64) -> u32 {
    // A byte multiplies by the power 8.
    let mut factor = 1 << (u32::BITS - 1 - u8::BITS);
    for bit in 0..u64::BITS - length.leading_zeros() {
        if length >> bit & 1 == 1 {
            checksum = multiply(checksum, factor);
        }
        factor = multiply(factor, factor);
    }
    checksum
}

/// Says whether the thread that makes a copy goes on to read it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Soon,
    /// A long copy is then written past the CPU's cache, which saves reading its destination first.
    Later,
}

/// Copies `source` to `out`, which must be as long. Returns the checksum of the copy, continued from `earlier`.
#[inline]
#[allow(unsafe_code)]
pub fn copy_and_sum(earlier: u32, source: &[u8], out: &mut [u8], reuse: Reuse) -> u32 {
    assert_eq!(source.len(), out.len());
    // SAFETY: the source has that many bytes, and cannot overlap a mutable slice.
    unsafe { copy_and_sum_raw(earlier, source.as_ptr(), out, reuse) }
}

/// Does the same as [`copy_and_sum`] for a source that may change meanwhile. Each byte of it is read once, so the
/// checksum is always that of the copy.
///
/// # Safety
/// `out.len()` bytes at `source` must be readable, and must not overlap `out`.
#[inline]
#[allow(unsafe_code)]
pub unsafe fn copy_and_sum_raw(earlier: u32, source: *const u8, out: &mut [u8], reuse: Reuse) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if loader_base::cpu::vector_unit().is_some() && is_x86_feature_detected!("vpclmulqdq") {
        // SAFETY: the processor has the features, and the caller vouches for the source.
        return unsafe {
            match reuse == Reuse::Later && out.len() >= PIECE {
                true => !combined::copy::<true>(!earlier, source, out),
                false => !combined::copy::<false>(!earlier, source, out),
            }
        };
    }
    let _ = reuse;
    let mut crc = None;
    let is_one_piece = earlier == 0 && out.len() <= PIECE;
    for (number, piece) in out.chunks_mut(PIECE).enumerate() {
        // SAFETY: the caller vouches for the source, and the piece lies within its length.
        unsafe { source.add(number * PIECE).copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
        if is_one_piece {
            return crc32c(piece);
        }
        crc.get_or_insert_with(|| Crc::after(earlier)).update(piece);
    }
    crc.map_or(earlier, |crc| crc.value())
}

/// One loop that loads, stores and sums each vector, so that the sum is made while the memory is waited for. No library
/// offers that. The functions take and return the checksum's register, which is the checksum inverted.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod combined {
    use std::arch::asm;
    use std::arch::x86_64::*;

    const VECTOR: usize = size_of::<__m256i>();
    /// Four vectors are summed side by side, which hides the latency of a multiplication.
    const BLOCK: usize = 4 * VECTOR;
    const CACHE_LINE: usize = 64;
    const PREFETCH_DISTANCE: usize = 2048;

    /// Returns x to this power, modulo the polynomial of CRC32C, with its bits reversed.
    const fn power_of_x(power: usize) -> i64 {
        let (mut remainder, mut done) = (1 << 31, 0);
        while done < power {
            remainder = (remainder >> 1) ^ ((remainder & 1) * super::POLYNOMIAL as i64);
            done += 1;
        }
        remainder
    }

    #[inline]
    #[target_feature(enable = "sse4.2")]
    fn sum(register: u32, bytes: &[u8]) -> u32 {
        let (words, rest) = bytes.as_chunks();
        let after_words =
            words.iter().fold(register.into(), |sum, &it| _mm_crc32_u64(sum, u64::from_le_bytes(it)));
        rest.iter().fold(after_words as u32, |sum, &byte| _mm_crc32_u8(sum, byte))
    }

    /// # Safety
    /// `out.len()` bytes at `source` must be readable, and must not overlap `out`.
    #[inline]
    #[target_feature(enable = "sse4.2")]
    unsafe fn copy_short(register: u32, source: *const u8, out: &mut [u8]) -> u32 {
        // SAFETY: the caller vouches for the source.
        unsafe { source.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        sum(register, out)
    }

    /// # Safety
    /// `out.len()` bytes at `source` must be readable, and must not overlap `out`. The processor must have the features.
    #[target_feature(enable = "avx2,vpclmulqdq")]
    pub unsafe fn copy<const BYPASSES_CACHE: bool>(
        mut register: u32,
        mut source: *const u8,
        out: &mut [u8],
    ) -> u32 {
        // Multiplying the halves of 128 bits by these moves them one block further without changing the checksum.
        let [low, high] = const { [power_of_x(8 * BLOCK + 31), power_of_x(8 * BLOCK - 33)] };
        let factors = _mm256_set_epi64x(high, low, high, low);
        let unaligned = if BYPASSES_CACHE { out.as_ptr().addr().wrapping_neg() % CACHE_LINE } else { 0 };
        let (head, body) = out.split_at_mut(unaligned.min(out.len()));
        let (blocks, tail) = body.as_chunks_mut::<BLOCK>();

        // SAFETY: the source advances by just what has been written of `out`, so each read is inside it. A store that
        // bypasses the cache is aligned, because the head was split off, and the fence ends all of them.
        unsafe {
            if BYPASSES_CACHE {
                register = copy_short(register, source, head);
                source = source.add(head.len());
            }
            let mut carried = [_mm256_setzero_si256(); 4];
            carried[0] = _mm256_set_epi64x(0, 0, 0, register.into());
            let mut folded = carried;
            for block in &mut *blocks {
                if BYPASSES_CACHE {
                    _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(PREFETCH_DISTANCE).cast());
                    _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(PREFETCH_DISTANCE + CACHE_LINE).cast());
                }
                for lane in 0..4 {
                    // The compiler would turn an ordinary load and store into a copy, and then read the source again.
                    let vector: __m256i;
                    asm!(
                        "vmovdqu {}, [{}]",
                        out(ymm_reg) vector,
                        in(reg) source.add(lane * VECTOR),
                        options(nostack, readonly, preserves_flags)
                    );
                    let place = block.as_mut_ptr().cast::<__m256i>().add(lane);
                    match BYPASSES_CACHE {
                        true => _mm256_stream_si256(place, vector),
                        false => _mm256_storeu_si256(place, vector),
                    }
                    folded[lane] = _mm256_xor_si256(carried[lane], vector);
                    carried[lane] = _mm256_xor_si256(
                        _mm256_clmulepi64_epi128::<0x00>(folded[lane], factors),
                        _mm256_clmulepi64_epi128::<0x11>(folded[lane], factors),
                    );
                }
                source = source.add(BLOCK);
            }
            if BYPASSES_CACHE {
                _mm_sfence();
            }
            if !blocks.is_empty() {
                register = sum(0, &std::mem::transmute::<[__m256i; 4], [u8; BLOCK]>(folded));
            }
            copy_short(register, source, tail)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_the_checksum_that_the_library_gives() {
        let mut random = fastrand::Rng::with_seed(1);
        let data: Vec<u8> = (0..100_000).map(|_| random.u8(..)).collect();
        for length in
            (0..400).chain((0..300).map(|_| fastrand::Rng::with_seed(random.u64(..)).usize(..99_000)))
        {
            let (start, place) = (length % 67, length % 71);
            for reuse in [Reuse::Soon, Reuse::Later] {
                let mut out = vec![0; place + length + 1];
                let source = &data[start..start + length];
                let sum =
                    copy_and_sum(crc32c(&data[..start]), source, &mut out[place..place + length], reuse);
                assert_eq!(sum, crc32c(&data[..start + length]), "{length} bytes");
                assert_eq!(out, [&vec![0; place], source, &[0]].concat());
            }
        }
    }
}
