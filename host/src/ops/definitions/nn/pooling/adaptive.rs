//! Adaptive average pooling. Of `n` inputs and `m` outputs, output `o` averages the *bin* from
//! `floor(o n / m)` to `ceil((o + 1) n / m)`.
//!
//! Input `i` is in the bin of `o` just when `o` is in the bin of `i` with `n` and `m` swapped, so
//! the backward pass sums bins too.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::{average_spec, pooled_extents, sample_input};
use crate::ops::batching::leading;
use crate::ops::definitions::nn::blocks::divide_up;
use crate::ops::definitions::nn::{check_operand, take, wide};
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor",
            |args| plan_forward(args, 2),
            |s| sample_forward(s, 2),
            Bound::Sums,
        )
        .means("Averages windows that are sized so that the result has output_size.")
        .batched(&[leading::folded]);
    table
        .define(
            "_adaptive_avg_pool3d(Tensor self, SymInt[3] output_size) -> Tensor",
            |args| plan_forward(args, 3),
            |s| sample_forward(s, 3),
            Bound::Sums,
        )
        .means("Averages windows that are sized so that the result has output_size.")
        .batched(&[leading::folded]);
    table
        .define(
            "_adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self) -> Tensor",
            |args| plan_backward(args, 2),
            |s| sample_backward(s, 2),
            Bound::Sums,
        )
        .batched(&[leading::folded]);
    table
        .define(
            "_adaptive_avg_pool3d_backward(Tensor grad_output, Tensor self) -> Tensor",
            |args| plan_backward(args, 3),
            |s| sample_backward(s, 3),
            Bound::Sums,
        )
        .batched(&[leading::folded]);
}

/// Where a bin starts and ends.
pub(super) fn bin(output: Expr<'_>, inputs: i64, outputs: i64) -> (Expr<'_>, Expr<'_>) {
    (output * inputs / outputs, ((output + 1) * inputs - 1) / outputs + 1)
}

/// `tensor` over the number of inputs in each output's bin.
fn divided(tensor: &Tensor, inputs: &[i64], outputs: &[i64], dtype: DType) -> Result<Tensor> {
    let p = Builder::new(tensor.device());
    let lengths = inputs.iter().zip(outputs).zip(0..).map(|((&n, &m), dim)| {
        let (start, end) = bin(p.coordinate(outputs, dim), n, m);
        end - start
    });
    let size = lengths.fold(p.number(1, dtype.loads_as()), |size, length| size * length);
    p.map(p.load(tensor) / p.load(&p.map(size, wide(tensor))?), dtype)
}

/// The sums of the bins that cut the last dimensions to `extents`, one dimension at a time.
fn sum_bins(tensor: &Tensor, extents: &[i64]) -> Result<Tensor> {
    let mut dims: Vec<(usize, i64)> =
        (tensor.rank() - extents.len()..).zip(extents.iter().copied()).collect();
    // With those that shrink first, no step is larger than both the input and the output.
    dims.sort_by_key(|&(dim, outputs)| outputs > tensor.shape()[dim]);
    dims.into_iter().try_fold(tensor.clone(), |tensor, (dim, outputs)| {
        let (p, inputs) = (Builder::new(tensor.device()), tensor.shape()[dim]);
        let mut shape = Dims::from_slice(tensor.shape());
        shape[dim] = outputs;
        let bins = if inputs == 1 {
            return tensor.expand(&shape);
        } else if inputs % outputs == 0 {
            shape.insert(dim + 1, inputs / outputs);
            tensor.view(&shape)?
        } else {
            let table = [outputs, divide_up(inputs, outputs) + 1];
            let (start, end) = bin(p.coordinate(&table, 0), inputs, outputs);
            let index = start + p.coordinate(&table, 1);
            take(&tensor, dim, &p.map(index.lt(end).select(index, -1), DType::I64)?)?
        };
        p.reduce(Reduction::Sum, p.load(&bins), &[dim as i64 + 1], false, wide(&tensor))
    })
}

pub(super) fn output_shape(input: &Tensor, outputs: &[i64]) -> Dims {
    [&input.shape()[..input.rank() - outputs.len()], outputs].concat().into()
}

fn plan_forward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (input, outputs): (&Tensor, Dims) = args.unpack()?;
    let inputs = pooled_extents(input, rank)?;
    DTypes::FLOATS.check(input.dtype(), "self")?;
    ensure!(outputs.len() == rank, "output_size {outputs:?} must have {rank} values");
    Ok(Plan::new([average_spec(input, &output_shape(input, &outputs), rank)?], move || {
        divided(&sum_bins(input, &outputs)?, inputs, &outputs, input.dtype())
    }))
}

/// The pooled extents of an input, and of a gradient that must suit it.
pub(super) fn pooled_gradient<'a>(
    grad: &'a Tensor,
    input: &'a Tensor,
    rank: usize,
) -> Result<[&'a [i64]; 2]> {
    let inputs = pooled_extents(input, rank)?;
    DTypes::FLOATS.check(input.dtype(), "self")?;
    ensure!(grad.rank() == input.rank(), "grad_output ({grad:?}) must have the rank of self");
    let outputs = &grad.shape()[grad.rank() - rank..];
    ensure!(!outputs.contains(&0), "grad_output ({grad:?}) has no outputs");
    check_operand(grad, "grad_output", &output_shape(input, outputs), input.dtype())?;
    Ok([inputs, outputs])
}

fn plan_backward(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (grad, input): (&Tensor, &Tensor) = args.unpack()?;
    let [inputs, outputs] = pooled_gradient(grad, input, rank)?;
    Ok(Plan::new([average_spec(input, input.shape(), rank)?], move || {
        sum_bins(&divided(grad, inputs, outputs, wide(grad))?, inputs)
    }))
}

pub(super) fn sample_outputs(s: &mut Sampler<'_>, input: &Tensor, rank: usize) -> Result<Vec<i64>> {
    Ok(pooled_extents(input, rank)?.iter().map(|&extent| s.int(1..=extent + 1)).collect())
}

pub(super) fn sample_forward(s: &mut Sampler<'_>, rank: usize) -> Result<Vec<Value>> {
    let input = sample_input(s, rank)?;
    Ok(values![&input, sample_outputs(s, &input, rank)?])
}

fn sample_backward(s: &mut Sampler<'_>, rank: usize) -> Result<Vec<Value>> {
    let input = sample_input(s, rank)?;
    let shape = output_shape(&input, &sample_outputs(s, &input, rank)?);
    Ok(values![s.tensor(&shape)?, input])
}
