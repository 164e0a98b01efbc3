//! Hints to the processor, and its wider instructions.

const CACHE_LINE: usize = 64;

/// Returns whether code for AVX2, BMI2 and FMA may run. `SHARDLINE_PORTABLE=1` says no, and so takes the paths of other
/// processors.
#[cfg(target_arch = "x86_64")]
#[inline]
pub fn has_avx2() -> bool {
    static HAS_AVX2: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        crate::process::env_switch("SHARDLINE_PORTABLE") != Some(true)
            && is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("fma")
    });
    *HAS_AVX2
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

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: *const i8) {}

/// Runs `work` with the widest vectors that this processor has. It must be inlined here to gain from them, and so
/// must the loops that it calls.
#[inline(always)]
#[allow(unsafe_code)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(work) };
    }
    work()
}
