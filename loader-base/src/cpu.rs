//! Hints to the processor, and its wider instructions.

use std::sync::LazyLock;

use fearless_simd::Simd;

const CACHE_LINE: usize = 64;

/// The vector instructions that the fast paths use on this architecture. A value is proof that the processor has them.
#[cfg(target_arch = "x86_64")]
pub type VectorUnit = fearless_simd::Avx2;
#[cfg(target_arch = "aarch64")]
pub type VectorUnit = fearless_simd::Neon;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub type VectorUnit = fearless_simd::Fallback;

/// Returns the processor's vector unit, unless it has none or `SHARDLINE_PORTABLE=1` turns it off.
#[inline]
pub fn vector_unit() -> Option<VectorUnit> {
    static UNIT: LazyLock<Option<VectorUnit>> =
        LazyLock::new(|| detect().filter(|_| crate::process::env_switch("SHARDLINE_PORTABLE") != Some(true)));
    *UNIT
}

fn detect() -> Option<VectorUnit> {
    #[cfg(target_arch = "x86_64")]
    return fearless_simd::Level::new().as_avx2();
    #[cfg(target_arch = "aarch64")]
    return fearless_simd::Level::new().as_neon();
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    None
}

/// Starts to bring values into the CPU's cache.
#[inline]
pub fn prefetch<T>(values: &[T]) {
    prefetch_at(values.as_ptr().cast(), size_of_val(values));
}

/// Starts to bring the bytes at any address into the CPU's cache. They need not be readable.
#[inline]
pub fn prefetch_at(start: *const u8, length: usize) {
    let misalignment = start.addr() % CACHE_LINE;
    for line in 0..(misalignment + length).div_ceil(CACHE_LINE) {
        prefetch_line(start.cast::<i8>().wrapping_add(line * CACHE_LINE).wrapping_sub(misalignment));
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline]
fn prefetch_line(address: *const i8) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    // SAFETY: every x86-64 processor has the instruction, which changes no memory and cannot fault.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address) }
}

#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
#[inline]
fn prefetch_line(address: *const i8) {
    // SAFETY: every 64-bit ARM processor has the instruction, which changes no memory and cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn prefetch_line(_: *const i8) {}

/// Runs `work` with the widest vectors that this processor has. It must be inlined here to gain from them, and so
/// must the loops that it calls.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    match vector_unit() {
        Some(unit) => unit.vectorize(work),
        None => work(),
    }
}
