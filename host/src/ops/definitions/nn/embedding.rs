//! Looking rows up in a table, and summing gradients back into it.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction, Type};

use super::{take, wide};
use crate::ops::batching::defined;
use crate::ops::definitions::core::scatter;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) const INDICES: DTypes = DTypes::of(&[DType::I32, DType::I64]);

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
            plan_forward,
            sample_forward,
            Bound::Exact,
        )
        .means("Looks up a row of weight for each index.")
        .batched(&[defined]);
    table
        .define(
            "embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
            plan_backward,
            sample_backward,
            Bound::Sums,
        )
        .means(
            "Gives the gradient of the weight of embedding, by adding each row of grad_output at \
             its index.",
        );
}

/// Combines each row of `source` into the row of `target` that the i64 `index` names, if any.
/// Both are matrices, or both vectors.
pub(super) fn scatter_rows(
    target: &Tensor,
    index: &Tensor,
    source: &Tensor,
    reduction: Reduction,
) -> Result<()> {
    let width = target.shape().get(1).copied().unwrap_or(1);
    let (shape, count) = ([1, target.shape()[0], width], index.numel());
    let index = index.reshape(&[count, 1])?.expand(&[1, count, width])?;
    scatter(&target.view(&shape)?, &index, &source.reshape(index.shape())?, Some(reduction))
}

/// How often each of `0..length` occurs in the i64 `index`.
pub(super) fn occurrences(index: &Tensor, length: i64) -> Result<Tensor> {
    let counts = Tensor::zeros(index.device(), &[length], DType::I64)?;
    let ones = Tensor::ones(index.device(), &[], DType::I64)?.expand(&[index.numel()])?;
    scatter_rows(&counts, index, &ones, Reduction::Sum).map(|()| counts)
}

fn plan_forward(args: Args<'_>) -> Result<Plan<'_>> {
    let (weight, indices): (&Tensor, &Tensor) = args.unpack()?;
    ensure!(weight.rank() == 2, "weight ({weight:?}) must have rank 2");
    INDICES.check(indices.dtype(), "indices")?;
    let meta = OutputMeta::new(&[indices.shape(), &weight.shape()[1..]].concat(), weight.dtype())?;
    let plan = Plan::new([meta], move || take(weight, 0, &indices.to_dtype(DType::I64)?));
    Ok(plan.checking(move || check_range(indices, "indices", 0..weight.shape()[0], None)))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, indices, rows, padding, by_frequency): (&Tensor, &Tensor, i64, i64, bool) =
        args.unpack()?;
    DTypes::FLOATS.check(grad.dtype(), "grad_output")?;
    INDICES.check(indices.dtype(), "indices")?;
    let width = grad.size(-1)?;
    ensure!(
        grad.rank() > 0 && indices.numel().checked_mul(width) == Some(grad.numel()),
        "grad_output ({grad:?}) must have a row for each of indices ({indices:?})"
    );
    let plan = Plan::new([OutputMeta::new(&[rows, width], grad.dtype())?], move || {
        let p = Builder::new(grad.device());
        let index = p.load(indices).cast(Type::I64);
        let index = p.map(index.eq(padding).select(-1, index), DType::I64)?;
        let sums = Tensor::zeros(grad.device(), &[rows, width], wide(grad))?;
        scatter_rows(&sums, &index, grad, Reduction::Sum)?;
        if !by_frequency {
            return Ok(sums);
        }
        let counts = p.load(&occurrences(&index, rows)?.unsqueeze(1)?);
        p.map(p.load(&sums) / counts.max(1), grad.dtype())
    });
    Ok(plan.checking(move || check_range(indices, "indices", 0..rows, Some(padding))))
}

/// Indices, and the shape of their table.
fn sample_indices(s: &mut Sampler<'_>) -> Result<(Tensor, [i64; 2])> {
    let (shape, dtype) = (s.shape(1..=3), s.pick(&[DType::I64, DType::I32]));
    let rows = s.int(1..=(s.size / shape[0]).max(1));
    Ok((s.tensor_of(&shape[1..], dtype, 0.0..rows as f64)?, [rows, shape[0]]))
}

fn sample_forward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (indices, table) = sample_indices(s)?;
    Ok(values![s.tensor(&table)?, indices, s.int(-1..=0)])
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (indices, [rows, width]) = sample_indices(s)?;
    let grad = s.tensor(&[indices.shape(), &[width]].concat())?;
    Ok(values![grad, indices, rows, s.int(-1..=0), s.flag()])
}
