//! The product in AVX2's integers.
//!
//! A vector has a lane for each of eight rows of weights. A run of their codes is unpacked into
//! registers once, and then meets every input.

use std::arch::x86_64::*;
use std::ops::Range;

use half::{bf16, f16};
use opdock_plugin::DType;

use super::{RUN, round};
use crate::buffer::{LINE, Shared};
use crate::gemm::QuantizedProduct;
use crate::gemm::matrix::{Element, pieces};
use crate::gemm::vector::Vector;
use crate::pool::{Pool, Work};
use crate::simd::{Avx2, Level, SQUARE, prefetch, prefetch_outer};

/// The inputs that meet the weights together. Their runs stay in the second-level cache.
const INPUTS: usize = 64;
/// The scales of successive groups lie far apart, and would evict each other from the first-level
/// cache. So they come to the second that many bytes ahead, and to the first that many runs ahead.
const SCALES_DISTANCE: usize = 2 * LINE;
const SCALES_RUNS: usize = 3;

/// A run of an input, as whole multiples of a step.
#[derive(Clone, Copy, Default)]
struct Run {
    /// Those at even places, and those at odd ones, as the halves of the weights' bytes are.
    codes: [[[i8; 4]; 4]; 2],
    step: f32,
    /// The sum of the codes, which meets the weights' zero.
    total: f32,
    /// What the weights' codes add by being unsigned.
    excess: i32,
}

/// # Safety
/// As for [`multiply_w4a8`](crate::gemm::Gemms::multiply_w4a8).
pub(super) unsafe fn multiply(avx2: Avx2, pool: &Pool, product: &QuantizedProduct) {
    // SAFETY: the caller's promise.
    unsafe {
        match (product.inputs.dtype, product.scales.dtype) {
            (DType::F16, _) => multiply_as::<f16, f16>(avx2, pool, product),
            (DType::BF16, _) => multiply_as::<bf16, bf16>(avx2, pool, product),
            (_, DType::BF16) => multiply_as::<f32, bf16>(avx2, pool, product),
            _ => multiply_as::<f32, f32>(avx2, pool, product),
        }
    }
}

/// # Safety
/// As for [`multiply`], with inputs of `E` and scales of `S`.
unsafe fn multiply_as<E: Element + Default, S: Element + Default>(
    avx2: Avx2,
    pool: &Pool,
    product: &QuantizedProduct,
) {
    let ([count, depth], columns) = (product.inputs.shape, product.out.shape[1]);
    let mut runs = vec![Run::default(); count.min(INPUTS) * depth / RUN];
    for inputs in pieces(count, INPUTS) {
        let (count, runs) = (inputs.len(), &mut runs[..inputs.len() * depth / RUN]);
        let target = Shared::new(runs.as_mut_ptr());
        pool.split(depth / RUN, Work::picoseconds(count * depth, 500), |places| {
            avx2.compile(
                #[inline(always)]
                || {
                    for place in places {
                        for (index, input) in inputs.clone().enumerate() {
                            let from = product.inputs.at::<E>(input, place * RUN);
                            // SAFETY: the caller's promise, and each task has its own runs.
                            unsafe { *target.at(place * count + index) = Run::new(from) };
                        }
                    }
                },
            );
        });
        let work = Work::picoseconds(columns * depth, 55 + 10 * count);
        // A task that is bound by memory must be long enough for its prefetches to pay.
        let tasks = pool.large_tasks(work, count.max(columns / 1024));
        pool.split_into(columns.div_ceil(SQUARE), tasks, |tiles| {
            avx2.compile(
                #[inline(always)]
                || {
                    let mut sums = Vec::with_capacity(count);
                    for tile in tiles {
                        let rows = tile * SQUARE..columns.min((tile + 1) * SQUARE);
                        // SAFETY: the caller's promise, and each task has its own columns.
                        unsafe {
                            sums.resize(count, __m256::zero());
                            accumulate::<S>(product, &rows, runs, &mut sums);
                            for (input, sum) in inputs.clone().zip(sums.drain(..)) {
                                store(sum, product.out.at::<E>(input, rows.start), rows.len());
                            }
                        }
                    }
                },
            );
        });
    }
}

impl Run {
    /// # Safety
    /// The pointer leads to a [`RUN`] of floats, and the machine has AVX2.
    #[inline(always)]
    unsafe fn new<E: Element>(from: *const E) -> Self {
        let mut values = [0.0_f32; RUN];
        for at in (0..RUN).step_by(SQUARE) {
            // SAFETY: the caller's promise.
            unsafe { __m256::load(from.add(at)).store(values.as_mut_ptr().add(at)) };
        }
        let (codes, step) = round(&values);
        let total: i32 = codes.iter().map(|&code| i32::from(code)).sum();
        let mut run = Self { step, total: total as f32, excess: 8 * total, ..Self::default() };
        for (at, code) in codes.into_iter().enumerate() {
            run.codes[at % 2].as_flattened_mut()[at / 2] = code;
        }
        run
    }
}

/// Adds the products of up to [`SQUARE`] rows of weights to each input's sums. The lanes are those
/// of the rows 0, 1, 4, 5, 2, 3, 6 and 7, in which order their scales are quickest to load.
///
/// # Safety
/// As for [`multiply_as`], on a machine with AVX2. The runs are `[place][input]`, for each of the sums.
#[inline(always)]
unsafe fn accumulate<S: Element + Default>(
    product: &QuantizedProduct,
    rows: &Range<usize>,
    runs: &[Run],
    sums: &mut [__m256],
) {
    let (depth, scales) = (product.inputs.shape[1], product.scales);
    let (pitch, places, shift) = (depth / 2, depth / RUN, product.group.map_or(0, usize::ilog2));
    let pairs =
        |place: usize, row: usize| scales.at::<S>((place * RUN) >> shift, 0).wrapping_add(2 * row);
    // A row that is missing is computed as a copy of the last, and not stored.
    let starts = [0, 1, 4, 5, 2, 3, 6, 7]
        .map(|row| product.codes.at((rows.start + row).min(rows.end - 1) * pitch));
    // SAFETY: the caller's promise, and every place lies within a row.
    unsafe {
        for place in 0..places {
            let ahead = starts[0].wrapping_add(SQUARE * pitch + place * 2 * LINE);
            prefetch(ahead);
            prefetch(ahead.wrapping_add(LINE));
            let codes = unpack(starts, place * RUN / 2);
            prefetch_outer(pairs(place, rows.start).wrapping_byte_add(SCALES_DISTANCE));
            prefetch(match (place + SCALES_RUNS).checked_sub(places) {
                None => pairs(place + SCALES_RUNS, rows.start),
                Some(place) => pairs(place, rows.end),
            });
            let [scales, zeros] = affine(pairs(place, rows.start), rows.len());
            for (run, sum) in runs[place * sums.len()..][..sums.len()].iter().zip(&mut *sums) {
                // Each of the 16-bit lanes gets 16 products of at most 15 * 127.
                let mut halves = _mm256_setzero_si256();
                for (weights, inputs) in codes.as_flattened().iter().zip(run.codes.as_flattened()) {
                    let inputs = _mm256_set1_epi32(inputs.as_ptr().cast::<i32>().read_unaligned());
                    halves = _mm256_add_epi16(halves, _mm256_maddubs_epi16(*weights, inputs));
                }
                let dots = _mm256_madd_epi16(halves, _mm256_set1_epi16(1));
                let dots =
                    _mm256_cvtepi32_ps(_mm256_sub_epi32(dots, _mm256_set1_epi32(run.excess)));
                let steps = dots.mul_add(scales, _mm256_mul_ps(zeros, __m256::splat(run.total)));
                *sum = steps.mul_add(__m256::splat(run.step), *sum);
            }
        }
    }
}

/// The codes of a run, a byte for each, in the order of [`Run::codes`] and with a lane for each row.
///
/// # Safety
/// Each row has a run from that byte on, and the machine has AVX2.
#[inline(always)]
unsafe fn unpack(rows: [*mut u8; SQUARE], at: usize) -> [[__m256i; 4]; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        let mut loaded = [_mm256_setzero_si256(); 4];
        for (row, vector) in loaded.iter_mut().enumerate() {
            *vector = _mm256_loadu2_m128i(rows[row + 4].add(at).cast(), rows[row].add(at).cast());
        }
        let [a, b, c, d] = loaded;
        let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
        let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
        let mut odd = [
            _mm256_unpacklo_epi64(ab_low, cd_low),
            _mm256_unpackhi_epi64(ab_low, cd_low),
            _mm256_unpacklo_epi64(ab_high, cd_high),
            _mm256_unpackhi_epi64(ab_high, cd_high),
        ];
        let (mut even, mask) = (odd, _mm256_set1_epi8(15));
        for (even, odd) in even.iter_mut().zip(&mut odd) {
            *even = _mm256_and_si256(_mm256_srli_epi16::<4>(*even), mask);
            *odd = _mm256_and_si256(*odd, mask);
        }
        [even, odd]
    }
}

/// The scales and the zeros of that many rows, in the lanes' order.
///
/// # Safety
/// The pointer leads to a pair for each, and the machine has AVX2.
#[inline(always)]
unsafe fn affine<E: Element + Default>(pairs: *const E, rows: usize) -> [__m256; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        let [low, high] = if rows == SQUARE {
            [__m256::load(pairs), __m256::load(pairs.add(SQUARE))]
        } else {
            let mut padded = [[E::default(); SQUARE]; 2];
            for (at, element) in padded.as_flattened_mut()[..2 * rows].iter_mut().enumerate() {
                *element = *pairs.add(at);
            }
            [__m256::load(padded[0].as_ptr()), __m256::load(padded[1].as_ptr())]
        };
        [_mm256_shuffle_ps::<0x88>(low, high), _mm256_shuffle_ps::<0xdd>(low, high)]
    }
}

/// Stores the sums of that many rows, in the rows' order.
///
/// # Safety
/// The pointer leads to an element for each, and the machine has AVX2.
#[inline(always)]
unsafe fn store<E: Element + Default>(sums: __m256, to: *mut E, rows: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let sums = _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(_mm256_castps_pd(sums)));
        if rows == SQUARE {
            return sums.store(to);
        }
        let mut padded = [E::default(); SQUARE];
        sums.store(padded.as_mut_ptr());
        to.copy_from_nonoverlapping(padded.as_ptr(), rows);
    }
}
