//! Attention's tensors as operands of `core::matmul`.
//!
//! Each is `[batch, groups, positions, sharers, columns]`, where the *sharers* are the query heads
//! that use one head of keys. A matrix has a row for each position and sharer, so one product
//! serves a whole group, and sums its keys' gradients.

use super::super::wide;
use crate::ops::definitions::core::{has_matmul_add, matmul_add, matmul_into};
use crate::{DType, Result, Tensor};

/// A tensor whose batch and groups do not merge needs a product for each entry of one of them, or
/// else a copy. On a GPU, the copy takes longer than the launches if each reads this many bytes.
const BYTES_WORTH_A_LAUNCH: i64 = 3 << 19;

/// The view `[batch, groups, rows, columns]`.
pub(super) fn matrices(tensor: &Tensor) -> Result<Tensor> {
    let shape = tensor.shape();
    tensor.view(&[shape[0], shape[1], shape[2] * shape[3], shape[4]])
}

/// The view `[batch, groups, columns, rows]`.
pub(super) fn transposed(tensor: &Tensor) -> Result<Tensor> {
    matrices(tensor)?.transpose(2, 3)
}

/// Those matrices with one batch dimension, if their strides allow it.
fn merged(matrices: &Tensor) -> Option<Tensor> {
    let shape = matrices.shape();
    matrices.view(&[shape[0] * shape[1], shape[2], shape[3]]).ok()
}

/// Whether products should use the tensor where it lies, in that many passes over its batch.
fn serves_in_place(tensor: &Tensor, passes: i64) -> bool {
    let launches = passes * tensor.shape()[0].min(tensor.shape()[1]);
    let is_large = tensor.numel() / launches >= BYTES_WORTH_A_LAUNCH / tensor.dtype().size() as i64;
    matrices(tensor).is_ok_and(|matrices| is_large || merged(&matrices).is_some())
}

/// The tensor or a copy of it, for products to read.
pub(super) fn factor(tensor: Tensor, passes: i64) -> Result<Tensor> {
    if serves_in_place(&tensor, passes) { Ok(tensor) } else { tensor.contiguous() }
}

/// A result that products write block by block.
pub(super) struct Target {
    result: Tensor,
    /// What they write: the result itself, or a temporary.
    pub(super) sums: Tensor,
}

impl Target {
    /// The sums are kept in `dtype`.
    pub(super) fn new(result: Tensor, dtype: DType, passes: i64) -> Result<Self> {
        let sums = match dtype == result.dtype() && serves_in_place(&result, passes) {
            true => result.clone(),
            false => Tensor::empty(result.device(), result.shape(), dtype)?,
        };
        Ok(Self { result, sums })
    }

    pub(super) fn finish(self) -> Result<()> {
        if self.sums.shares_storage(&self.result) { Ok(()) } else { self.result.copy_(&self.sums) }
    }
}

/// The unrounded products of [`matrices`] `a` and `b`, as a new tensor of that shape.
pub(super) fn wide_products(a: &Tensor, b: &Tensor, shape: &[i64]) -> Result<Tensor> {
    let (device, dtype) = (a.device(), wide(a));
    // A block's factors are small beside its products, so they need no blocks of their own.
    let factors = if has_matmul_add(device, a.dtype()) { a.dtype() } else { dtype };
    let (a, b) = (a.to_dtype(factors)?, b.to_dtype(factors)?);
    if let [Some(a), Some(b)] = [&a, &b].map(merged) {
        return matmul_add(&a, &b, None, dtype)?.view(shape);
    }
    let products = Tensor::empty(device, shape, dtype)?;
    multiply(&a, &b, &products, false).map(|()| products)
}

/// Writes the products of [`matrices`] `a` and `b` to the tensor `out`, or adds them to it.
pub(super) fn multiply(a: &Tensor, b: &Tensor, out: &Tensor, adds: bool) -> Result<()> {
    let out = matrices(out)?;
    let product =
        |a: &Tensor, b: &Tensor, out: &Tensor| matmul_into(a, b, adds.then_some(out), out);
    if let [Some(a), Some(b), Some(out)] = [a, b, &out].map(merged) {
        return product(&a, &b, &out);
    }
    let shorter = i64::from(a.shape()[1] < a.shape()[0]);
    (0..a.size(shorter)?).try_for_each(|at| {
        product(&a.select(shorter, at)?, &b.select(shorter, at)?, &out.select(shorter, at)?)
    })
}
