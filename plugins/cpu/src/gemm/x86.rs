//! The vectors of AVX2 and AVX-512.

use std::arch::x86_64::*;

use opdock_plugin::DType;

use super::matrix::Element;
use super::quantized::Decoder;
use super::vector::{Lane, Portable, Square, Vector};
use crate::simd::{Avx2, Avx512, Baseline, SQUARE};

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

type Doubles = Portable<Baseline, f64, SQUARE>;

/// Implements [`Vector`] from the intrinsics of its arithmetic, and the bodies of the rest.
macro_rules! vector {
    (
        $vector:ty: [$lane:ty; $lanes:literal] on $level:ty, $square:ty, $splat:ident, $add:ident, $fma:ident;
        load($from:ident) => $load:expr;
        store($stored:ident, $to:ident) => $store:expr;
        total($summed:ident) => $total:expr;
    ) => {
        impl Vector for $vector {
            type Level = $level;
            type Lane = $lane;
            type Square = $square;
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn splat(value: $lane) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $splat(value) }
            }

            #[inline(always)]
            unsafe fn load<E: Element>($from: *const E) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $load }
            }

            #[inline(always)]
            unsafe fn store<E: Element>(self, $to: *mut E) {
                let $stored = self;
                // SAFETY: the caller's promise.
                unsafe { $store }
            }

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $add(self, other) }
            }

            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $fma(self, factor, term) }
            }

            #[inline(always)]
            unsafe fn total(self) -> $lane {
                let $summed = self;
                // SAFETY: the caller's promise.
                unsafe { $total }
            }
        }
    };
}

vector! {
    __m256: [f32; 8] on Avx2, __m256, _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps;
    load(from) => match E::DTYPE {
        DType::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
        DType::BF16 => {
            let bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))
        }
        _ => _mm256_loadu_ps(from.cast()),
    };
    store(vector, to) => match E::DTYPE {
        DType::F16 => _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<NEAREST>(vector)),
        DType::BF16 => store_lanes(std::mem::transmute::<__m256, [f32; 8]>(vector), to),
        _ => _mm256_storeu_ps(to.cast(), vector),
    };
    total(vector) => {
        let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    };
}

vector! {
    __m256d: [f64; 4] on Avx2, Doubles, _mm256_set1_pd, _mm256_add_pd, _mm256_fmadd_pd;
    load(from) => _mm256_loadu_pd(from.cast());
    store(vector, to) => _mm256_storeu_pd(to.cast(), vector);
    total(vector) => {
        let two = _mm_add_pd(_mm256_castpd256_pd128(vector), _mm256_extractf128_pd::<1>(vector));
        _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
    };
}

vector! {
    __m512: [f32; 16] on Avx512, __m256, _mm512_set1_ps, _mm512_add_ps, _mm512_fmadd_ps;
    load(from) => match E::DTYPE {
        DType::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
        DType::BF16 => {
            let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))
        }
        _ => _mm512_loadu_ps(from.cast()),
    };
    store(vector, to) => store_lanes(std::mem::transmute::<__m512, [f32; 16]>(vector), to);
    total(vector) => _mm512_reduce_add_ps(vector);
}

vector! {
    __m512d: [f64; 8] on Avx512, Doubles, _mm512_set1_pd, _mm512_add_pd, _mm512_fmadd_pd;
    load(from) => _mm512_loadu_pd(from.cast());
    store(vector, to) => _mm512_storeu_pd(to.cast(), vector);
    total(vector) => _mm512_reduce_add_pd(vector);
}

/// A store that the compiler vectorizes.
///
/// # Safety
/// As for [`Vector::store`].
#[inline(always)]
unsafe fn store_lanes<E: Element, const N: usize>(lanes: [f32; N], to: *mut E) {
    // SAFETY: the caller's promise.
    unsafe {
        if E::DTYPE == DType::F32 {
            return to.cast::<[f32; N]>().write(lanes);
        }
        for (lane, value) in lanes.into_iter().enumerate() {
            value.write(to.add(lane));
        }
    }
}

impl Decoder for __m256 {
    #[inline(always)]
    unsafe fn signed_bytes(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn nibbles(from: *const u8) -> [Self; 4] {
        // A code stays where it lies, under the exponent that makes its lowest bit count as 1. So
        // it takes a mask and a subtraction, and no shift or conversion.
        const EXPONENTS: i32 = 0x7f80_0000;
        // SAFETY: the caller's promise.
        unsafe {
            let pairs = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            let pairs = _mm256_or_si256(pairs, _mm256_set1_epi32(EXPONENTS));
            let mut codes = [Self::zero(); 4];
            for (code, bit) in codes.iter_mut().zip([4, 0, 12, 8]) {
                let base = (1 << (f32::MANTISSA_DIGITS - 1 - bit)) as f32;
                let mask = _mm256_set1_epi32((base.to_bits() | 15 << bit).cast_signed());
                let raised = _mm256_castsi256_ps(_mm256_and_si256(pairs, mask));
                *code = _mm256_sub_ps(raised, Self::splat(base + 8.0));
            }
            codes
        }
    }
}

impl Square for __m256 {
    #[inline(always)]
    unsafe fn transpose(mut rows: [Self; SQUARE]) -> [Self; SQUARE] {
        // SAFETY: the caller's promise.
        unsafe {
            // Each half of four rows is a square of four, and both turn over side by side.
            for four in rows.as_chunks_mut::<4>().0 {
                let [a, b, c, d] = *four;
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                *four = [
                    _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                    _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
                ];
            }
            for row in 0..4 {
                let (upper, lower) = (rows[row], rows[row + 4]);
                rows[row] = _mm256_permute2f128_ps::<0x20>(upper, lower);
                rows[row + 4] = _mm256_permute2f128_ps::<0x31>(upper, lower);
            }
        }
        rows
    }
}
