//! Sample matrices. They are well conditioned, and no pivot or sign hangs on a rounding.

use opdock_base::layout::Dims;

use crate::ops::Sampler;
use crate::{DType, Result, Scalar, Tensor};

/// Beyond this order, the bounds that follow from a definition grow too wide to decide.
const LARGEST: i64 = 40;

/// The leading dimensions of a call, and an extent for its matrices.
pub(super) fn batch_and_extent(s: &mut Sampler<'_>) -> (Dims, i64) {
    let batch: Dims = (0..s.int(0..=2)).map(|_| s.int(1..=2)).collect();
    (batch, extent(s))
}

pub(super) fn extent(s: &mut Sampler<'_>) -> i64 {
    s.int(1..=s.size.isqrt().clamp(1, LARGEST))
}

pub(super) fn any(s: &mut Sampler<'_>, batch: &[i64], rows: i64, columns: i64) -> Result<Tensor> {
    s.tensor_in(&[batch, &[rows, columns]].concat(), -1.0..1.0)
}

/// Matrices with a dominant positive diagonal. They are symmetric unless their rows are `shuffled`.
pub(super) fn dominant(
    s: &mut Sampler<'_>,
    batch: &[i64],
    [rows, columns]: [i64; 2],
    shuffled: bool,
) -> Result<Tensor> {
    let (order, mut numbers) = (rows.max(columns) as usize, Vec::<Scalar>::new());
    for _ in 0..batch.iter().product() {
        let drawn = Vec::from_iter((0..order * order).map(|_| s.real(-1.0..1.0) / order as f64));
        let mut sources = Vec::from_iter(0..rows as usize);
        if shuffled {
            s.shuffle(&mut sources);
        }
        for (row, column) in
            sources.iter().flat_map(|&i| (0..columns as usize).map(move |j| (i, j)))
        {
            let own = drawn[row.max(column) * order + row.min(column)];
            numbers.push((own + if row == column { 3.0 } else { 0.0 }).into());
        }
    }
    Tensor::from_scalars(s.device, &numbers, &[batch, &[rows, columns]].concat(), s.dtype)
}

pub(super) fn square(s: &mut Sampler<'_>, shuffled: bool) -> Result<Tensor> {
    let (batch, order) = batch_and_extent(s);
    dominant(s, &batch, [order; 2], shuffled)
}

pub(super) fn rectangular(s: &mut Sampler<'_>, shuffled: bool) -> Result<Tensor> {
    let ((batch, rows), columns) = (batch_and_extent(s), extent(s));
    dominant(s, &batch, [rows, columns], shuffled)
}

/// `A` and `B` of `A X = B`, or unless `left` of `X A = B`.
pub(super) fn system(s: &mut Sampler<'_>, left: bool, shuffled: bool) -> Result<[Tensor; 2]> {
    let ((batch, order), other) = (batch_and_extent(s), extent(s));
    let (rows, columns) = if left { (order, other) } else { (other, order) };
    Ok([dominant(s, &batch, [order; 2], shuffled)?, any(s, &batch, rows, columns)?])
}

/// Pivots that go with a factorization of that shape.
pub(super) fn pivots(s: &mut Sampler<'_>, factors: &Tensor) -> Result<Tensor> {
    let (rows, columns) = (factors.size(-2)?, factors.size(-1)?);
    let shape = [&factors.shape()[..factors.rank() - 2], &[rows.min(columns)]].concat();
    let mut steps = (1..=rows.min(columns)).cycle();
    s.filled(&shape, DType::I32, |s| s.int(steps.next().unwrap_or(1)..=rows).into())
}
