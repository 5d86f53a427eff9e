//! Adaptive max pooling: the bins of [`adaptive`](super::adaptive), and the indices of
//! [`max`](super::max).

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::adaptive::{bin, output_shape, pooled_gradient, sample_forward, sample_outputs};
use super::max::{greatest, index_plane, plan_scatter};
use super::{pooled_extents, sample_input};
use crate::ops::batching::leading;
use crate::ops::definitions::nn::blocks::divide_up;
use crate::ops::definitions::nn::take;
use crate::ops::program::Builder;
use crate::ops::sample::{Samples, values};
use crate::ops::{Args, Bound, MetaFn, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let ranks: [([MetaFn; 2], [Samples; 2]); 2] = [
        (
            [|args| plan_forward(args, 2), |args| plan_backward(args, 2)],
            [|s| sample_forward(s, 2), |s| sample_backward(s, 2)],
        ),
        (
            [|args| plan_forward(args, 3), |args| plan_backward(args, 3)],
            [|s| sample_forward(s, 3), |s| sample_backward(s, 3)],
        ),
    ];
    for (rank, (rules, samples)) in (2..).zip(ranks) {
        let name = format!("adaptive_max_pool{rank}d");
        let forward = format!("{name}(Tensor self, int[{rank}] output_size) -> (Tensor, Tensor)");
        table
            .define(forward.leak(), rules[0], samples[0], Bound::Exact)
            .means("Gives the maxima, and their indices, of windows that are sized so that the result has output_size.")
            .batched(&[leading::folded]);
        let backward =
            format!("{name}_backward(Tensor grad_output, Tensor self, Tensor indices) -> Tensor");
        table
            .define(backward.leak(), rules[1], samples[1], Bound::Sums)
            .batched(&[leading::folded]);
    }
}

/// Each of the last dimensions becomes two: its bins, and their inputs. A short bin repeats its last.
fn binned(tensor: &Tensor, outputs: &[i64]) -> Result<Tensor> {
    let mut dims = (0..tensor.rank()).rev().zip(outputs.iter().rev());
    dims.try_fold(tensor.clone(), |tensor, (dim, &outputs)| {
        let (p, inputs) = (Builder::new(tensor.device()), tensor.shape()[dim]);
        let table = [outputs, divide_up(inputs, outputs) + i64::from(inputs % outputs != 0)];
        let (start, end) = bin(p.coordinate(&table, 0), inputs, outputs);
        take(&tensor, dim, &p.map((start + p.coordinate(&table, 1)).min(end - 1), DType::I64)?)
    })
}

/// As in ATen, a result keeps the channels last only where two dimensions are pooled.
fn meta(input: &Tensor, rank: usize, shape: &[i64], dtype: DType) -> Result<OutputMeta> {
    match rank {
        2 => OutputMeta::in_format(shape, dtype, input.layout().suggested_format()),
        _ => OutputMeta::new(shape, dtype),
    }
}

fn plan_forward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (input, outputs): (&Tensor, Dims) = args.unpack()?;
    let plane = pooled_extents(input, rank)?;
    DTypes::FLOATS.check(input.dtype(), "self")?;
    ensure!(outputs.len() == rank, "output_size {outputs:?} must have {rank} values");
    let shape = output_shape(input, &outputs);
    let [values, indices] = [input.dtype(), DType::I64].map(|it| meta(input, rank, &shape, it));
    Ok(Plan::new([values?, indices?], move || {
        let taps: Dims = (0..rank as i64).map(|dim| -1 - 2 * dim).collect();
        let (index, padding) = index_plane(args.device, plane)?;
        let p = Builder::new(args.device);
        let [maximum, chosen] =
            greatest(&p, &binned(input, &outputs)?, &binned(&index, &outputs)?, padding);
        let [values, indices] =
            p.map_rows(&taps, [(maximum, input.dtype()), (chosen, DType::I64)])?;
        Ok((values.squeeze(&taps)?, indices.squeeze(&taps)?))
    }))
}

fn plan_backward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (grad, input, indices): (&Tensor, &Tensor, &Tensor) = args.unpack()?;
    pooled_gradient(grad, input, rank)?;
    plan_scatter(meta(input, rank, input.shape(), input.dtype())?, [grad, input, indices], rank)
}

/// A kernel may look for an index within its own bin alone, so each is the first of its bin.
fn sample_backward(s: &mut Sampler<'_>, rank: usize) -> Result<Vec<Value>> {
    let input = sample_input(s, rank)?;
    let (inputs, outputs) = (pooled_extents(&input, rank)?, sample_outputs(s, &input, rank)?);
    let firsts = inputs.iter().zip(&outputs).fold(vec![0], |firsts, (&n, &m)| {
        firsts.iter().flat_map(|first| (0..m).map(move |at| first * n + at * n / m)).collect()
    });
    let (shape, mut firsts) = (output_shape(&input, &outputs), firsts.into_iter().cycle());
    let indices = s.filled(&shape, DType::I64, |_| firsts.next().unwrap_or(0).into())?;
    Ok(values![s.tensor(&shape)?, input, indices])
}
