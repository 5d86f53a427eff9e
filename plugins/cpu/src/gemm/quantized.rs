//! Products with weights of 8 or 4 bits.
//!
//! For a few inputs, the time goes into reading the weights, so those are decoded in registers. For
//! more, a block of weights is decoded once, and multiplied as any other matrix.

use std::ops::Range;

use opdock_plugin::DType;

use super::matrix::{Matrix, Panels, pieces};
use super::tall::TASK_ROWS;
use super::thin::DISTANCE;
use super::vector::{Portable, Vector, compile};
use super::{Gemm, Gemms};
use crate::buffer::Shared;
use crate::pool::{Pool, Work};
use crate::simd::{Baseline, SQUARE, prefetch};

/// The vectors that are decoded at once, and the weights in them.
const VECTORS: usize = 4;
const STEP: usize = VECTORS * SQUARE;
/// The most rows in a block that is not decoded. The more, the longer its streams run.
const LONG_BLOCK: usize = 3072;
/// Up to this many inputs, each decodes the weights for itself.
const FEW: usize = 3;
/// The most inputs that are packed at once.
const INPUTS: usize = 256;
/// How far ahead the scales of a group are prefetched, in bytes.
const SCALES_DISTANCE: usize = 128;

/// A vector of [`SQUARE`] lanes that loads quantized weights.
///
/// # Safety
/// As for any method of a [`Vector`]. A pointer leads to all the bytes that are loaded.
pub(super) trait Decoder: Vector<Lane = f32> {
    unsafe fn signed_bytes(from: *const u8) -> Self;
    /// A [`STEP`] of 4-bit codes, each less 8. Vector `i` has every fourth, from code `i` on.
    unsafe fn nibbles(from: *const u8) -> [Self; VECTORS];
}

impl Decoder for Portable<Baseline, f32, SQUARE> {
    #[inline(always)]
    unsafe fn signed_bytes(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self::from_lanes(|lane| unsafe { *from.add(lane) }.cast_signed().into())
    }

    #[inline(always)]
    unsafe fn nibbles(from: *const u8) -> [Self; VECTORS] {
        // SAFETY: the caller's promise.
        let pairs = unsafe { *from.cast::<[[u8; 2]; SQUARE]>() };
        [(0, 4), (0, 0), (1, 4), (1, 0)].map(|(byte, shift)| {
            Self::from_lanes(|lane| f32::from(pairs[lane][byte] >> shift & 15) - 8.0)
        })
    }
}

/// `out [M, N] = inputs [M, K] @ weights [N, K]ᵀ`.
///
/// It is *valid* if all of it lies in memory and is not empty, its matrices hold f32, f16 or bf16,
/// and nothing shares an element with `out`.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedProduct {
    /// Its rows are dense.
    pub(crate) inputs: Matrix,
    /// Dense rows of i8, or of pairs of 4-bit codes with the first in the high half.
    pub(crate) codes: Shared<u8>,
    /// The 4-bit codes that share a scale: a power of two from [`STEP`] on, which divides `K`.
    pub(crate) group: Option<usize>,
    /// `[1, N]` for i8. Else `[K / group, 2 * N]`, with a row's scale and zero side by side. Its rows
    /// are dense.
    pub(crate) scales: Matrix,
    pub(crate) out: Matrix,
}

/// Some rows of weights, with their part of the scales in f32.
struct Block {
    codes: *const u8,
    rows: usize,
    depth: usize,
    /// The logarithm of how many 4-bit codes share a scale.
    group_shift: u32,
    /// Its rows are dense.
    scales: Matrix,
}

/// The inputs in f32, in the order in which the weights are decoded.
#[derive(Clone, Copy)]
enum Factor {
    /// Dense ones.
    Rows(Matrix),
    /// Of their transpose.
    Panels(Panels),
}

/// [`dots`] and [`decode`].
type Routines = (unsafe fn(&Block, &Matrix, &mut [f32]), unsafe fn(&Block, &mut [f32]));

impl Gemms {
    /// # Safety
    /// The product is valid.
    pub(crate) unsafe fn multiply_quantized(&self, pool: &Pool, product: QuantizedProduct) {
        let routines = match self.simd.avx2() {
            #[cfg(target_arch = "x86_64")]
            Some(_) => product.routines::<std::arch::x86_64::__m256>(),
            _ => product.routines::<Portable<Baseline, f32, SQUARE>>(),
        };
        let [depth, columns] = [product.inputs.shape[1], product.out.shape[1]];
        for rows in pieces(product.out.shape[0], INPUTS) {
            let (inputs, out) = (product.inputs.rows(rows.clone()), product.out.rows(rows.clone()));
            let (part, count) = (QuantizedProduct { inputs, out, ..product }, rows.len());
            let work = Work::picoseconds(columns * depth, 40 + 20 * count);
            let in_blocks = |factor: Factor, block: usize, tasks| {
                pool.split_into(columns.div_ceil(block), tasks, |blocks| {
                    let own = blocks.start * block..columns.min(blocks.end * block);
                    // SAFETY: the caller's promise, and each task has its own columns of the output.
                    unsafe { part.multiply(&mut self.get(), routines, factor, own) };
                });
            };
            // SAFETY: the caller's promise, and a copy outlives the tasks that read it.
            unsafe {
                let is_copied =
                    part.group.is_some() || (count <= FEW && inputs.dtype != DType::F32);
                let copy = is_copied.then(|| part.widened_inputs(&self.get()));
                let inputs = copy
                    .as_ref()
                    .map_or(inputs, |it| Matrix::new(it.as_ptr(), inputs.shape, [depth, 1]));
                if count <= FEW {
                    let tasks = pool.large_tasks(work, 1 + columns / (LONG_BLOCK / 2));
                    in_blocks(Factor::Rows(inputs), SQUARE, tasks);
                } else {
                    self.with_panels::<f32>(pool, inputs.t(), |panels| {
                        in_blocks(Factor::Panels(panels), TASK_ROWS, pool.tasks(work));
                    });
                }
            }
        }
    }
}

impl QuantizedProduct {
    fn routines<V: Decoder>(&self) -> Routines {
        match self.group {
            None => (dots::<V, false, 4>, decode::<V, false>),
            Some(_) => (dots::<V, true, 2>, decode::<V, true>),
        }
    }

    /// The inputs as dense rows of f32, in the order in which the weights are decoded.
    ///
    /// # Safety
    /// The product is valid.
    unsafe fn widened_inputs(&self, gemm: &Gemm<'_, f32>) -> Vec<f32> {
        let shape @ [rows, depth] = self.inputs.shape;
        let mut widened = vec![0.0; rows * depth];
        // SAFETY: the caller's promise, and the copy has room.
        unsafe { gemm.copy(Matrix::new(widened.as_mut_ptr(), shape, [depth, 1]), self.inputs) };
        if self.group.is_some() {
            for step in widened.as_chunks_mut::<STEP>().0 {
                *step = std::array::from_fn(|at| step[at % SQUARE * VECTORS + at / SQUARE]);
            }
        }
        widened
    }

    /// Computes those columns of the output.
    ///
    /// # Safety
    /// The product is valid, the machine can run the routines, and no other thread has the columns.
    /// The factor holds the product's inputs.
    unsafe fn multiply(
        &self,
        gemm: &mut Gemm<'_, f32>,
        (dots, decode): Routines,
        factor: Factor,
        columns: Range<usize>,
    ) {
        let ([count, depth], groups) = (self.inputs.shape, self.scales.shape[0]);
        let per_byte = if self.group.is_some() { 2 } else { 1 };
        let decodes = matches!(factor, Factor::Panels(_));
        let most = columns.len().min(if decodes { TASK_ROWS } else { LONG_BLOCK });
        let is_wide = self.scales.dtype == DType::F32;
        let mut widened = vec![0.0; if is_wide { 0 } else { groups * per_byte * most }];
        let mut decoded = vec![0.0; if decodes { most * depth } else { 0 }];
        let mut sums = vec![0.0; most * count];
        for rows in pieces(columns.len(), most) {
            let rows = columns.start + rows.start..columns.start + rows.end;
            let own = self.scales.columns(per_byte * rows.start..per_byte * rows.end);
            let sums = &mut sums[..rows.len() * count];
            let matrix = |memory: &mut [f32], shape: [usize; 2]| {
                Matrix::new(memory.as_mut_ptr(), shape, [shape[1], 1])
            };
            // SAFETY: the caller's promise, and each vector has room for a block.
            unsafe {
                let scales = if is_wide { own } else { matrix(&mut widened, own.shape) };
                if !is_wide {
                    gemm.copy(scales, own);
                }
                let block = Block {
                    codes: self.codes.at(rows.start * depth / per_byte),
                    rows: rows.len(),
                    depth,
                    group_shift: self.group.map_or(0, usize::ilog2),
                    scales,
                };
                match factor {
                    Factor::Rows(inputs) => dots(&block, &inputs, sums),
                    Factor::Panels(panels) => {
                        decode(&block, &mut decoded);
                        let weights = matrix(&mut decoded, [rows.len(), depth]);
                        let out = matrix(sums, [rows.len(), count]);
                        gemm.multiply_packed(weights, panels, None, out);
                    }
                }
                if self.group.is_none() {
                    for (row, sums) in sums.chunks_exact_mut(count).enumerate() {
                        sums.iter_mut().for_each(|sum| *sum *= *scales.at::<f32>(0, row));
                    }
                }
                gemm.copy(self.out.columns(rows.clone()).t(), matrix(sums, [rows.len(), count]));
            }
        }
    }
}

impl Block {
    /// The first weight of each whole step of a row, with its group.
    #[inline(always)]
    fn steps(&self) -> impl Iterator<Item = (usize, usize)> {
        let shift = self.group_shift;
        (0..self.depth / STEP).map(move |step| (step * STEP, (step * STEP) >> shift))
    }

    /// A group's scale and zero. The scale of i8 applies to the finished sum instead.
    ///
    /// # Safety
    /// The block has that group and row, and the machine has the vector.
    #[inline(always)]
    unsafe fn affine<V: Decoder, const NIBBLES: bool>(&self, group: usize, row: usize) -> [V; 2] {
        if !NIBBLES {
            // SAFETY: the caller's promise.
            return [unsafe { V::zero() }; 2];
        }
        let pair = self.scales.at::<f32>(group, 0).wrapping_add(2 * row);
        prefetch(pair.wrapping_byte_add(SCALES_DISTANCE));
        // SAFETY: the caller's promise.
        unsafe { [V::splat(*pair), V::splat(*pair.add(1))] }
    }

    #[inline(always)]
    fn codes<const NIBBLES: bool>(&self, row: usize) -> *const u8 {
        self.codes.wrapping_add(row * (self.depth >> u8::from(NIBBLES)))
    }

    /// The weights of a row that fill no whole step, with their places. Only i8 leaves any.
    ///
    /// # Safety
    /// The block has that row.
    #[inline(always)]
    unsafe fn rest(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        let codes = self.codes::<false>(row).cast::<i8>();
        // SAFETY: the caller's promise.
        (self.depth / STEP * STEP..self.depth).map(move |at| (at, unsafe { *codes.add(at) }.into()))
    }
}

/// The [`STEP`] weights from `at` on. 4-bit ones are in the order of [`Decoder::nibbles`].
///
/// # Safety
/// The row of codes has them, and the machine has the vector.
#[inline(always)]
unsafe fn weights<V: Decoder, const NIBBLES: bool>(
    codes: *const u8,
    at: usize,
    [scale, zero]: [V; 2],
) -> [V; VECTORS] {
    let from = codes.wrapping_add(at >> u8::from(NIBBLES));
    prefetch(from.wrapping_add(DISTANCE));
    // SAFETY: the caller's promise.
    unsafe {
        let mut weights = if NIBBLES { V::nibbles(from) } else { [zero; VECTORS] };
        for (index, weight) in weights.iter_mut().enumerate() {
            *weight = match NIBBLES {
                true => weight.mul_add(scale, zero),
                false => V::signed_bytes(from.add(index * SQUARE)),
            };
        }
        weights
    }
}

/// Writes the sums `[row][input]`, for `ROWS` rows of weights at a time.
///
/// # Safety
/// The block is valid, the inputs are widened for it, and the machine has the vector.
unsafe fn dots<V: Decoder, const NIBBLES: bool, const ROWS: usize>(
    block: &Block,
    inputs: &Matrix,
    sums: &mut [f32],
) {
    let count = inputs.shape[0];
    // SAFETY: the caller's promise, and every step lies within a row.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || {
                // The rows of a turn lie far apart, so that each stream runs on into the next turn.
                let turns = block.rows.div_ceil(ROWS);
                for turn in 0..turns {
                    // A row that is missing is computed as a copy of the last.
                    let rows: [_; ROWS] =
                        std::array::from_fn(|row| (turn + row * turns).min(block.rows - 1));
                    for index in 0..count {
                        let input = inputs.at::<f32>(index, 0);
                        let totals = dot::<V, NIBBLES, ROWS>(block, rows, input);
                        for (row, total) in rows.into_iter().zip(totals) {
                            let rest = block.rest(row).map(|(at, weight)| weight * *input.add(at));
                            sums[row * count + index] = rest.fold(total, |sum, term| sum + term);
                        }
                    }
                }
            },
        );
    }
}

/// # Safety
/// As for [`dots`], with rows of the block and one input.
#[inline(always)]
unsafe fn dot<V: Decoder, const NIBBLES: bool, const ROWS: usize>(
    block: &Block,
    rows: [usize; ROWS],
    input: *const f32,
) -> [f32; ROWS] {
    // SAFETY: the caller's promise.
    unsafe {
        let (mut partial, mut totals) = ([[V::zero(); 2]; ROWS], [0.0; ROWS]);
        for (at, group) in block.steps() {
            for row in 0..ROWS {
                let affine = block.affine::<V, NIBBLES>(group, rows[row]);
                let weights = weights::<V, NIBBLES>(block.codes::<NIBBLES>(rows[row]), at, affine);
                for (index, weight) in weights.into_iter().enumerate() {
                    let sum = &mut partial[row][index % 2];
                    *sum = weight.mul_add(V::load(input.add(at + index * SQUARE)), *sum);
                }
            }
        }
        for (total, [first, second]) in totals.iter_mut().zip(partial) {
            *total = first.add(second).total();
        }
        totals
    }
}

/// Writes the weights as dense rows of f32.
///
/// # Safety
/// The block is valid, `decoded` has room for it, and the machine has the vector.
unsafe fn decode<V: Decoder, const NIBBLES: bool>(block: &Block, decoded: &mut [f32]) {
    // SAFETY: the caller's promise, and every step lies within a row.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || {
                for (row, out) in (0..block.rows).zip(decoded.chunks_exact_mut(block.depth)) {
                    let codes = block.codes::<NIBBLES>(row);
                    for (at, group) in block.steps() {
                        let affine = block.affine::<V, NIBBLES>(group, row);
                        let weights = weights::<V, NIBBLES>(codes, at, affine);
                        for (index, weight) in weights.into_iter().enumerate() {
                            weight.store(out.as_mut_ptr().add(at + index * SQUARE));
                        }
                    }
                    block.rest(row).for_each(|(at, weight)| out[at] = weight);
                }
            },
        );
    }
}
