//! Pieces of sample calls.

use std::ops::{Range, RangeInclusive};

use opdock_base::layout::Dims;
use opdock_plugin::DType;

use super::lines::folded;
use crate::ops::Sampler;
use crate::{Result, Scalar, Tensor};

/// A shape and one of its dimensions, as a caller may write it and counted from the start.
pub(super) fn shape_and_dim(s: &mut Sampler<'_>, ranks: RangeInclusive<i64>) -> (Dims, i64, usize) {
    let shape = s.shape(ranks);
    let dim = s.dim(shape.len());
    let axis = dim.rem_euclid(shape.len().max(1) as i64) as usize;
    (shape, dim, axis)
}

/// Half of the time `shape`, else one that fits within it.
pub(super) fn within(s: &mut Sampler<'_>, shape: &[i64]) -> Dims {
    let whole = s.flag();
    shape.iter().map(|&extent| if whole { extent } else { s.int(1..=extent) }).collect()
}

pub(in crate::ops) fn indices(
    s: &mut Sampler<'_>,
    shape: &[i64],
    range: Range<i64>,
) -> Result<Tensor> {
    s.filled(shape, DType::I64, |s| s.int(range.start..=range.end - 1).into())
}

/// Values from `range`, of which no line along `dim` holds one twice.
pub(in crate::ops) fn distinct(
    s: &mut Sampler<'_>,
    shape: &[i64],
    dim: usize,
    range: Range<i64>,
    dtype: DType,
) -> Result<Tensor> {
    let [outer, length, inner] = folded(shape, dim..dim + 1).map(|extent| extent as usize);
    let mut pool: Vec<i64> = range.collect();
    let mut numbers = vec![Scalar::Int(0); outer * length * inner];
    for line in 0..outer * inner {
        s.shuffle(&mut pool);
        for (place, &value) in pool[..length].iter().enumerate() {
            numbers[(line / inner * length + place) * inner + line % inner] = value.into();
        }
    }
    Tensor::from_scalars(s.device, &numbers, shape, dtype)
}

/// A tensor of the dtype under test, which half of the time is full of ties.
pub(super) fn with_ties(s: &mut Sampler<'_>, shape: &[i64]) -> Result<Tensor> {
    if s.flag() { s.tensor(shape) } else { s.filled(shape, s.dtype, |s| s.int(0..=3).into()) }
}

/// A tensor and a dimension along which it has no ties, which a driver may order as it likes.
pub(super) fn without_ties(s: &mut Sampler<'_>) -> Result<(Tensor, i64)> {
    let (mut shape, dim, axis) = shape_and_dim(s, 1..=3);
    // A narrow dtype has few values.
    if s.dtype.is_narrow() {
        shape[axis] = shape[axis].min(256);
    }
    let length = shape[axis];
    Ok((distinct(s, &shape, axis, -length / 2..length - length / 2, s.dtype)?, dim))
}

pub(super) fn mask(s: &mut Sampler<'_>, shape: &[i64]) -> Result<Tensor> {
    let density = s.pick(&[0.05, 0.5, 0.95]);
    s.filled(shape, DType::Bool, |s| (s.real(0.0..1.0) < density).into())
}
