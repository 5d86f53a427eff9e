//! Products with weights of 8 or 4 bits.
//!
//! For a few inputs, the time goes into reading the weights, so those are decoded in registers. For
//! more, a block of weights is decoded once, and multiplied as any other matrix.

use std::ops::Range;

use super::matrix::{Matrix, Panels, pieces};
use super::vector::{Portable, Vector, compile};
use super::{Gemm, Gemms};
use crate::buffer::Shared;
use crate::pool::{Pool, Work, share};
use crate::simd::{Baseline, SQUARE, prefetch};

/// The weights that are decoded at once, into two vectors.
const STEP: usize = 2 * SQUARE;
/// The rows of weights in a block: whole strips, and whole squares.
const BLOCK: usize = 96;
/// Up to this many inputs, each decodes the weights for itself.
const FEW: usize = 3;
/// The most inputs that are widened at once.
const INPUTS: usize = 512;
/// How far ahead the weights are prefetched, in bytes.
const DISTANCE: usize = 3072;

/// A vector of [`SQUARE`] lanes that loads quantized weights.
///
/// # Safety
/// As for any method of a [`Vector`]. A pointer leads to [`SQUARE`] bytes.
pub(super) trait Decoder: Vector<Lane = f32> {
    unsafe fn signed_bytes(from: *const u8) -> Self;
    /// The high and the low halves of the bytes, each less 8.
    unsafe fn nibbles(from: *const u8) -> [Self; 2];
}

impl Decoder for Portable<Baseline, f32, SQUARE> {
    #[inline(always)]
    unsafe fn signed_bytes(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self::from_lanes(|lane| unsafe { *from.add(lane) }.cast_signed().into())
    }

    #[inline(always)]
    unsafe fn nibbles(from: *const u8) -> [Self; 2] {
        // SAFETY: the caller's promise.
        let bytes = unsafe { *from.cast::<[u8; SQUARE]>() };
        [4, 0].map(|shift| Self::from_lanes(|lane| f32::from(bytes[lane] >> shift & 15) - 8.0))
    }
}

/// `out [M, N] = inputs [M, K] @ weights [N, K]ᵀ`.
///
/// It is *valid* if all of it lies in memory and is not empty, its matrices hold f32, f16 or bf16,
/// and nothing shares an element with `out`.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedProduct {
    pub(crate) inputs: Matrix,
    /// Dense rows of i8, or of pairs of 4-bit codes with the first in the high half.
    pub(crate) codes: Shared<u8>,
    /// The 4-bit codes that share a scale: a multiple of [`STEP`] that divides `K`.
    pub(crate) group: Option<usize>,
    /// `[1, N]` for i8. Else `[K / group, 2 * N]`, with a row's scale and zero side by side.
    pub(crate) scales: Matrix,
    pub(crate) out: Matrix,
}

/// Some rows of weights, with their part of the scales in f32.
struct Block<'a> {
    codes: *const u8,
    rows: usize,
    depth: usize,
    /// The weights of a row that share a scale. Of i8, all that fill whole steps.
    group: usize,
    scales: &'a [f32],
}

/// [`dots`] and [`decode`].
type Routines = (unsafe fn(&Block<'_>, &[f32], &mut [f32]), unsafe fn(&Block<'_>, &mut [f32]));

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
            let (part, mut packed) = (QuantizedProduct { inputs, out, ..product }, Vec::new());
            let gemm = self.get::<f32>();
            // SAFETY: the caller's promise.
            let inputs = unsafe { part.widened_inputs(&gemm) };
            let panels = (rows.len() > FEW).then(|| {
                let transposed = Matrix::new(inputs.as_ptr(), [depth, rows.len()], [1, depth]);
                packed.resize(gemm.packed_len(transposed.shape) + STEP, 0.0);
                let start = packed.as_ptr().align_offset(STEP * size_of::<f32>());
                // SAFETY: the matrix is all of `inputs`.
                unsafe { gemm.pack(transposed, &mut packed[start..]) }
            });
            drop(gemm);
            let grains = columns.div_ceil(SQUARE);
            let work = Work::picoseconds(columns * depth, 40 + 20 * rows.len());
            let tasks = pool.large_tasks(work, 1 + columns / (16 * BLOCK)).min(grains);
            pool.run(tasks, &|task| {
                let own = share(grains, tasks, task);
                let own = own.start * SQUARE..columns.min(own.end * SQUARE);
                // SAFETY: the caller's promise, and each task has its own columns of the output.
                unsafe { part.multiply(&mut self.get(), routines, (&inputs, panels), own) };
            });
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
                *step = std::array::from_fn(|at| step[at % SQUARE * 2 + at / SQUARE]);
            }
        }
        widened
    }

    /// Computes those columns of the output.
    ///
    /// # Safety
    /// The product is valid, the machine can run the routines, and no other thread has the columns.
    /// The inputs are the [widened ones](Self::widened_inputs), and the panels their transpose.
    unsafe fn multiply(
        &self,
        gemm: &mut Gemm<'_, f32>,
        (dots, decode): Routines,
        (inputs, panels): (&[f32], Option<Panels>),
        columns: Range<usize>,
    ) {
        let ([count, depth], groups) = (self.inputs.shape, self.scales.shape[0]);
        let (per_byte, most) = (if self.group.is_some() { 2 } else { 1 }, BLOCK.min(columns.len()));
        let (mut scales, mut sums) = (vec![0.0; groups * per_byte * most], vec![0.0; most * count]);
        let mut decoded = vec![0.0; if panels.is_some() { most * depth } else { 0 }];
        for rows in pieces(columns.len(), BLOCK) {
            let rows = columns.start + rows.start..columns.start + rows.end;
            let own = self.scales.columns(per_byte * rows.start..per_byte * rows.end);
            let sums = &mut sums[..rows.len() * count];
            let matrix = |memory: &mut [f32], shape: [usize; 2]| {
                Matrix::new(memory.as_mut_ptr(), shape, [shape[1], 1])
            };
            // SAFETY: the caller's promise, and each vector has room for a block.
            unsafe {
                gemm.copy(matrix(&mut scales, own.shape), own);
                let block = Block {
                    codes: self.codes.at(rows.start * depth / per_byte),
                    rows: rows.len(),
                    depth,
                    group: self.group.unwrap_or(depth / STEP * STEP),
                    scales: &scales,
                };
                match panels {
                    None => dots(&block, inputs, sums),
                    Some(panels) => {
                        decode(&block, &mut decoded);
                        let weights = matrix(&mut decoded, [rows.len(), depth]);
                        let out = matrix(sums, [rows.len(), count]);
                        gemm.multiply_packed(weights, panels, None, out);
                    }
                }
                if self.group.is_none() {
                    for (sums, scale) in sums.chunks_exact_mut(count).zip(&scales) {
                        sums.iter_mut().for_each(|sum| *sum *= scale);
                    }
                }
                gemm.copy(self.out.columns(rows.clone()).t(), matrix(sums, [rows.len(), count]));
            }
        }
    }
}

impl Block<'_> {
    /// The groups of a row, each with its first weight.
    #[inline(always)]
    fn groups<const NIBBLES: bool>(&self) -> impl Iterator<Item = (usize, usize)> {
        let (count, length) = (if NIBBLES { self.depth / self.group } else { 1 }, self.group);
        (0..count).map(move |group| (group, group * length))
    }

    /// A group's scale and zero. The scale of i8 applies to the finished sum instead.
    ///
    /// # Safety
    /// The block has that group and row, and the machine has the vector.
    #[inline(always)]
    unsafe fn affine<V: Decoder, const NIBBLES: bool>(&self, group: usize, row: usize) -> [V; 2] {
        let pair = self.scales.as_ptr().wrapping_add(2 * (group * self.rows + row));
        // SAFETY: the caller's promise.
        unsafe { if NIBBLES { [V::splat(*pair), V::splat(*pair.add(1))] } else { [V::zero(); 2] } }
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

/// The [`STEP`] weights from `at` on. Of 4-bit ones, those at even places come first.
///
/// # Safety
/// The row of codes has them, and the machine has the vector.
#[inline(always)]
unsafe fn weights<V: Decoder, const NIBBLES: bool>(
    codes: *const u8,
    at: usize,
    [scale, zero]: [V; 2],
) -> [V; 2] {
    let from = codes.wrapping_add(at >> u8::from(NIBBLES));
    prefetch(from.wrapping_add(DISTANCE));
    // SAFETY: the caller's promise.
    unsafe {
        if NIBBLES {
            let [even, odd] = V::nibbles(from);
            [even.mul_add(scale, zero), odd.mul_add(scale, zero)]
        } else {
            [V::signed_bytes(from), V::signed_bytes(from.add(SQUARE))]
        }
    }
}

/// Writes the sums `[row][input]`, for `ROWS` rows of weights at a time.
///
/// # Safety
/// The block is valid, the inputs are widened for it, and the machine has the vector.
unsafe fn dots<V: Decoder, const NIBBLES: bool, const ROWS: usize>(
    block: &Block<'_>,
    inputs: &[f32],
    sums: &mut [f32],
) {
    let count = inputs.len() / block.depth;
    // SAFETY: the caller's promise, and every step lies within a row.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || {
                for own in pieces(block.rows, ROWS) {
                    // A row that is missing is computed as a copy of the last, and not stored.
                    let rows: [_; ROWS] =
                        std::array::from_fn(|row| (own.start + row).min(own.end - 1));
                    for (index, input) in inputs.chunks_exact(block.depth).enumerate() {
                        let totals = dot::<V, NIBBLES, ROWS>(block, rows, input.as_ptr());
                        for (row, total) in own.clone().zip(totals) {
                            let rest = block.rest(row).map(|(at, weight)| weight * input[at]);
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
    block: &Block<'_>,
    rows: [usize; ROWS],
    input: *const f32,
) -> [f32; ROWS] {
    // SAFETY: the caller's promise.
    unsafe {
        let (mut partial, mut totals) = ([[V::zero(); 2]; ROWS], [0.0; ROWS]);
        for (group, first) in block.groups::<NIBBLES>() {
            let mut affines = [[V::zero(); 2]; ROWS];
            for (affine, row) in affines.iter_mut().zip(rows) {
                *affine = block.affine::<V, NIBBLES>(group, row);
            }
            for at in (0..block.group / STEP).map(|step| first + step * STEP) {
                let values = [V::load(input.add(at)), V::load(input.add(at + SQUARE))];
                for row in 0..ROWS {
                    let codes = block.codes::<NIBBLES>(rows[row]);
                    let weights = weights::<V, NIBBLES>(codes, at, affines[row]);
                    for half in 0..2 {
                        partial[row][half] =
                            weights[half].mul_add(values[half], partial[row][half]);
                    }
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
unsafe fn decode<V: Decoder, const NIBBLES: bool>(block: &Block<'_>, decoded: &mut [f32]) {
    // SAFETY: the caller's promise, and every step lies within a row.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || {
                for (row, out) in (0..block.rows).zip(decoded.chunks_exact_mut(block.depth)) {
                    let codes = block.codes::<NIBBLES>(row);
                    for (group, first) in block.groups::<NIBBLES>() {
                        let affine = block.affine::<V, NIBBLES>(group, row);
                        for at in (0..block.group / STEP).map(|step| first + step * STEP) {
                            let [low, high] = weights::<V, NIBBLES>(codes, at, affine);
                            low.store(out.as_mut_ptr().add(at));
                            high.store(out.as_mut_ptr().add(at + SQUARE));
                        }
                    }
                    block.rest(row).for_each(|(at, weight)| out[at] = weight);
                }
            },
        );
    }
}
