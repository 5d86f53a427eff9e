//! Tensors as the core kernels see them: `[outer, length, inner]`, with lines along the middle.

use std::ops::Range;

use opdock_base::layout::Dims;
use opdock_plugin::{DType, Reduction};

use crate::ops::definitions::core;
use crate::{Result, Scalar, Tensor};

/// The number of elements before, within and after `dims`. Rank 0 counts as one element.
pub(super) fn folded(shape: &[i64], dims: Range<usize>) -> [i64; 3] {
    let count = |dims: Range<usize>| shape.iter().take(dims.end).skip(dims.start).product();
    [count(0..dims.start), count(dims.clone()), count(dims.end..shape.len())]
}

/// The lines along a dimension.
pub(super) fn along(tensor: &Tensor, dim: usize) -> Result<Tensor> {
    tensor.reshape(&folded(tensor.shape(), dim..dim + 1))
}

/// All the elements in row-major order, as a vector.
pub(in crate::ops) fn flat(tensor: &Tensor) -> Result<Tensor> {
    tensor.reshape(&[tensor.numel()])
}

/// All the elements in row-major order, as one line.
pub(in crate::ops) fn single(tensor: &Tensor) -> Result<Tensor> {
    tensor.reshape(&[1, tensor.numel(), 1])
}

/// A view of rank 1 in place of one of rank 0.
pub(super) fn dimensioned(tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() == 0 { tensor.unsqueeze(0) } else { Ok(tensor.clone()) }
}

/// `shape` with another extent along `dim`, unless it has rank 0.
pub(in crate::ops) fn resized(shape: &[i64], dim: usize, extent: i64) -> Dims {
    shape.iter().enumerate().map(|(at, &own)| if at == dim { extent } else { own }).collect()
}

/// The slices along `dim` at an i64 vector of positions. A position out of range gives zeros.
pub(in crate::ops) fn take(source: &Tensor, dim: usize, positions: &Tensor) -> Result<Tensor> {
    let (lines, count) = (along(source, dim)?, positions.numel());
    let index = positions.unsqueeze(1)?.expand(&resized(lines.shape(), 1, count))?;
    core::gather(&lines, &index)?.view(&resized(source.shape(), dim, count))
}

/// Adds the slices of `source` along `dim` to those of the contiguous `sums` at an i64 vector of
/// positions. A position out of range is skipped.
pub(in crate::ops) fn add_slices(
    sums: &Tensor,
    dim: usize,
    positions: &Tensor,
    source: &Tensor,
) -> Result<()> {
    let lines = along(source, dim)?;
    let index = positions.unsqueeze(1)?.expand(lines.shape())?;
    core::scatter(&along(sums, dim)?, &index, &lines, Some(Reduction::Sum))
}

/// One number in every element of the shape of `like`, for the memory of one.
pub(in crate::ops) fn repeated(
    number: impl Into<Scalar>,
    like: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    Tensor::full(like.device(), &[], number, dtype)?.expand(like.shape())
}

/// How often each of `0..bins` occurs in an i64 tensor.
pub(in crate::ops) fn histogram(values: &Tensor, bins: i64) -> Result<Tensor> {
    let (counts, values) = (Tensor::zeros(values.device(), &[bins], DType::I64)?, single(values)?);
    let ones = repeated(1, &values, DType::I64)?;
    core::scatter(&single(&counts)?, &values, &ones, Some(Reduction::Sum))?;
    Ok(counts)
}

/// For each of `0..bins`, how many of the i64 `values` lie from 0 to it.
pub(in crate::ops) fn running_histogram(values: &Tensor, bins: i64) -> Result<Tensor> {
    flat(&core::scan(&single(&histogram(values, bins)?)?, Reduction::Sum)?)
}
