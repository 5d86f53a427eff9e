//! The backward pass of padding by replication, one dimension at a time.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;

use super::pad::{Border, padded_shape, plan_border, sample_border, sides};
use crate::ops::batching::leading;
use crate::ops::definitions::core::wide;
use crate::ops::definitions::indexing::lines::{add_slices, resized};
use crate::ops::program::Builder;
use crate::ops::sample::{Samples, values};
use crate::ops::value::FromValues;
use crate::ops::{Args, Bound, MetaFn, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let ranks: [(MetaFn, Samples); 3] = [
        (|args| plan(args, 1), |s| sample(s, 1)),
        (|args| plan(args, 2), |s| sample(s, 2)),
        (|args| plan(args, 3), |s| sample(s, 3)),
    ];
    for (rank, (meta_fn, samples)) in (1..).zip(ranks) {
        let schema = format!(
            "replication_pad{rank}d_backward(Tensor grad_output, Tensor self, SymInt[{}] padding) -> Tensor",
            2 * rank
        );
        table.define(schema.leak(), meta_fn, samples, Bound::Sums).batched(&[leading::folded]);
    }
}

fn plan(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (grad, input, pad): (&Tensor, &Tensor, Dims) = args.unpack()?;
    DTypes::FLOATS.check(input.dtype(), "self")?;
    plan_border(args.skip(1), rank, Border::Replicate)?;
    let (shape, dtype) = (padded_shape(input, &pad), input.dtype());
    ensure!(
        (grad.shape(), grad.dtype()) == (&shape[..], dtype),
        "grad_output ({grad:?}) must be {dtype} {shape:?}"
    );
    let meta = OutputMeta::in_format(input.shape(), dtype, input.layout().suggested_format())?;
    Ok(Plan::new([meta], move || {
        sides(input, &pad).try_fold(grad.clone(), |grad, (dim, before, _)| {
            let (p, length) = (Builder::new(args.device), input.shape()[dim]);
            let origins = (p.index(&[shape[dim]]) - before).max(0).min(length - 1);
            let sums =
                Tensor::zeros(args.device, &resized(grad.shape(), dim, length), wide(dtype))?;
            add_slices(&sums, dim, &p.map(origins, DType::I64)?, &grad).map(|()| sums)
        })
    }))
}

fn sample(s: &mut Sampler<'_>, rank: i64) -> Result<Vec<Value>> {
    let forward = sample_border(s, rank)?;
    let (input, pad): (&Tensor, Dims) = FromValues::from_values(&forward)?;
    Ok(values![s.tensor(&padded_shape(input, &pad))?, input, &pad[..]])
}
