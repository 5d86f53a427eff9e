//! AVX2 and AVX-512.

use std::arch::x86_64::*;

use half::f16;

use super::{Baseline, Level};
use crate::buffer::{LINE, copy_row};

// pulp's own `V3` and `V4` leave out the conversions of f16.
pulp::simd_type! {
    pub(crate) struct Avx2 {
        avx2: "avx2",
        bmi1: "bmi1",
        bmi2: "bmi2",
        f16c: "f16c",
        fma: "fma",
        popcnt: "popcnt",
    }

    pub(crate) struct Avx512 {
        avx512bw: "avx512bw",
        avx512dq: "avx512dq",
        avx512f: "avx512f",
        avx512vl: "avx512vl",
        bmi1: "bmi1",
        bmi2: "bmi2",
        popcnt: "popcnt",
    }
}

macro_rules! levels {
    ($($level:ty),*) => {$(
        impl Level for $level {
            const FUSES: bool = true;

            #[inline(always)]
            unsafe fn assume() -> Self {
                // SAFETY: the caller's promise.
                unsafe { Self::new_unchecked() }
            }

            #[inline(always)]
            fn compile<T>(self, work: impl FnOnce() -> T) -> T {
                self.vectorize(work)
            }

            // `half` has these instructions too, but behind a call for each vector.
            #[inline(always)]
            fn widen_f16(self, target: &mut [f32], source: &[f16]) {
                let (target, source) = (target.as_chunks_mut::<8>(), source.as_chunks::<8>());
                for (to, from) in target.0.iter_mut().zip(source.0) {
                    let (to, from) = (to.as_mut_ptr(), from.as_ptr().cast());
                    // SAFETY: each chunk is one vector, and either level includes F16C.
                    unsafe { _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(from))) };
                }
                Baseline.widen_f16(target.1, source.1);
            }

            #[inline(always)]
            fn narrow_f16(self, target: &mut [f16], source: &[f32]) {
                const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
                let (target, source) = (target.as_chunks_mut::<8>(), source.as_chunks::<8>());
                for (to, from) in target.0.iter_mut().zip(source.0) {
                    let (to, from) = (to.as_mut_ptr().cast(), from.as_ptr());
                    // SAFETY: each chunk is one vector, and either level includes F16C.
                    unsafe { _mm_storeu_si128(to, _mm256_cvtps_ph::<NEAREST>(_mm256_loadu_ps(from))) };
                }
                Baseline.narrow_f16(target.1, source.1);
            }

            #[inline(always)]
            unsafe fn stream(self, target: *mut u8, source: *const u8, bytes: usize) {
                // SAFETY: the caller's promise, and either level includes AVX.
                unsafe { stream(target, source, bytes) }
            }

            #[inline(always)]
            unsafe fn transpose(self, target: (*mut u32, usize), source: (*const u32, usize)) {
                // SAFETY: the caller's promise, and either level includes AVX.
                unsafe { transpose((target.0.cast(), target.1), (source.0.cast(), source.1)) }
            }
        }
    )*};
}

levels!(Avx2, Avx512);

#[inline(always)]
pub(super) fn prefetch<const HINT: i32>(address: *const i8) {
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe { _mm_prefetch::<HINT>(address) }
}

#[inline(always)]
pub(super) fn fence_stores() {
    // SAFETY: every x86-64 has it.
    unsafe { _mm_sfence() }
}

/// Only whole lines are streamed, since the memory is slow to take part of one.
///
/// # Safety
/// As for [`Level::stream`], on a machine with AVX.
#[inline(always)]
unsafe fn stream(target: *mut u8, source: *const u8, bytes: usize) {
    let first = target.align_offset(LINE).min(bytes);
    let end = bytes - (bytes - first) % LINE;
    // SAFETY: the caller's promise. The three parts lie within `bytes`, and the lines are aligned.
    unsafe {
        for at in (first..end).step_by(size_of::<__m256i>()) {
            _mm256_stream_si256(target.add(at).cast(), _mm256_loadu_si256(source.add(at).cast()));
        }
        for part in [0..first, end..bytes].into_iter().filter(|part| !part.is_empty()) {
            copy_row(target.add(part.start), source.add(part.start), part.len());
        }
    }
}

/// # Safety
/// As for [`Level::transpose`], on a machine with AVX.
#[inline(always)]
unsafe fn transpose(target: (*mut f32, usize), source: (*const f32, usize)) {
    for half in [0, 4] {
        // SAFETY: the caller's promise.
        unsafe {
            // Loading rows `r` and `r + 4` side by side leaves two squares of four to turn over.
            let at = |row: usize| source.0.add(row * source.1 + half);
            let (a, b) = (_mm256_loadu2_m128(at(4), at(0)), _mm256_loadu2_m128(at(5), at(1)));
            let (c, d) = (_mm256_loadu2_m128(at(6), at(2)), _mm256_loadu2_m128(at(7), at(3)));
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let row = |row: usize| target.0.add((half + row) * target.1);
            _mm256_storeu_ps(row(0), _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
            _mm256_storeu_ps(row(1), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
            _mm256_storeu_ps(row(2), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
            _mm256_storeu_ps(row(3), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
        }
    }
}
