//! Products of 4-bit weights with inputs that are rounded to 8 bits.

#[cfg(target_arch = "x86_64")]
mod avx2;

use super::{Gemms, Matrix, QuantizedProduct};
use crate::pool::Pool;

/// The neighbours of an input that share a step.
const RUN: usize = 32;

impl Gemms {
    /// # Safety
    /// The product is valid, with 4-bit codes. `out` has dense rows of the inputs' dtype, and the
    /// scales have that dtype too, or bf16 for f32.
    pub(crate) unsafe fn multiply_w4a8(&self, pool: &Pool, product: QuantizedProduct) {
        #[cfg(target_arch = "x86_64")]
        if let Some(level) = self.simd.avx2() {
            // SAFETY: the caller's promise.
            return unsafe { avx2::multiply(level, pool, &product) };
        }
        let shape @ [count, depth] = product.inputs.shape;
        let mut rounded = vec![0.0_f32; count * depth];
        let matrix = |memory: &mut [f32]| Matrix::new(memory.as_mut_ptr(), shape, [depth, 1]);
        // SAFETY: the caller's promise, and the copy has room.
        unsafe { self.get::<f32>().copy(matrix(&mut rounded), product.inputs) };
        for run in rounded.as_chunks_mut().0 {
            let (codes, step) = round(run);
            *run = codes.map(|code| f32::from(code) * step);
        }
        let inputs = matrix(&mut rounded);
        // SAFETY: the caller's promise, and the copy stands in for the inputs.
        unsafe { self.multiply_quantized(pool, QuantizedProduct { inputs, ..product }) }
    }
}

/// A run as whole multiples of a step, which is NaN unless all of it is finite.
#[inline(always)]
fn round(run: &[f32; RUN]) -> ([i8; RUN], f32) {
    // Adding this rounds to a whole number, and leaves that in the lowest bits.
    const SHIFTER: f32 = (3 << (f32::MANTISSA_DIGITS - 2)) as f32;
    // By their bits, a NaN is the greatest.
    let greatest = run.iter().fold(0, |most, value| most.max(value.abs().to_bits()));
    let step = match f32::from_bits(greatest) {
        greatest if greatest.is_finite() => (greatest / 127.0).max(f32::MIN_POSITIVE),
        _ => f32::NAN,
    };
    let mut codes = [0; RUN];
    for (code, value) in codes.iter_mut().zip(run) {
        *code = (value / step + SHIFTER).to_bits() as i8;
    }
    (codes, step)
}
