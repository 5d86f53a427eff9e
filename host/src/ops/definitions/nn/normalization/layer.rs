//! Layer normalization: over the last dimensions, with a weight for each element of those.

use opdock_base::ensure;
use opdock_base::layout::Dims;

use super::{Normalization, parameter_dtype};
use crate::ops::batching::{defined, leading};
use crate::ops::definitions::nn::{check_count, check_operand, masked, wanted, wide};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
            plan_forward,
            sample_forward,
            Bound::Sums,
        )
        .means(
            "Normalizes each sample over its last dimensions, then scales by weight and adds \
             bias. It also gives the means and reciprocal deviations.",
        )
        .batched(&[leading::first, defined]);
    table
        .define(
            "native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
            plan_backward,
            sample_backward,
            Bound::Sums,
        )
        .batched(&[defined]);
}

/// Also gives the shape of its statistics.
pub(super) fn normalization(input: &Tensor, normalized: &[i64]) -> Result<(Normalization, Dims)> {
    ensure!(
        !normalized.is_empty() && input.shape().ends_with(normalized),
        "normalized_shape {normalized:?} must be the last extents of input ({input:?})"
    );
    let (rank, first) = (input.rank() as i64, (input.rank() - normalized.len()) as i64);
    let (averaged, shared) = ((first..rank).collect(), (0..first).collect());
    let layer = Normalization { input: input.clone(), averaged, shared };
    Ok((layer, statistics_shape(input.shape(), first as usize)))
}

pub(super) fn statistics_shape(input: &[i64], first_averaged: usize) -> Dims {
    let mut shape = Dims::from_slice(input);
    shape[first_averaged..].fill(1);
    shape
}

fn plan_forward(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, normalized, weight, bias, eps): (&Tensor, Dims, _, _, f64) = args.unpack()?;
    let (layer, rows) = normalization(input, &normalized)?;
    let dtype = parameter_dtype(input, &normalized, &[("weight", weight), ("bias", bias)])?;
    let saved = OutputMeta::new(&rows, dtype)?;
    Ok(Plan::new(
        [OutputMeta::new(input.shape(), input.dtype())?, saved.clone(), saved],
        move || {
            let [output, mean, rstd] = layer.forward(weight, bias, eps, dtype)?;
            Ok((output, mean, rstd))
        },
    ))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, input, normalized, mean, rstd): (&Tensor, &Tensor, Dims, &Tensor, &Tensor) =
        args.unpack()?;
    let (weight, bias, output_mask) = args.skip(5).unpack()?;
    let ((layer, rows), wanted) = (normalization(input, &normalized)?, wanted(output_mask)?);
    let dtype = parameter_dtype(input, &normalized, &[("weight", weight), ("bias", bias)])?;
    check_operand(grad, "grad_out", input.shape(), input.dtype())?;
    check_count(mean, "mean", &rows, wide(input))?;
    check_count(rstd, "rstd", &rows, wide(input))?;
    let parameter = OutputMeta::new(&normalized, dtype)?;
    let metas = [OutputMeta::new(input.shape(), input.dtype())?, parameter.clone(), parameter];
    Ok(Plan::new(masked(metas, wanted), move || {
        layer.backward(grad, [mean, rstd], weight, &normalized, wanted)
    }))
}

fn sample_forward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let normalized = &shape[s.int(0..=shape.len() as i64 - 1) as usize..];
    let mut parameter = || s.maybe(|s| s.tensor_in(normalized, -2.0..2.0));
    let (weight, bias) = (parameter()?, parameter()?);
    Ok(values![s.tensor(&shape)?, normalized, weight, bias, s.pick(&[1e-5, 0.5])])
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let first = s.int(0..=shape.len() as i64 - 1) as usize;
    let (normalized, rows) = (&shape[first..], statistics_shape(&shape, first));
    let (weight, bias) = (s.maybe(|s| s.tensor(normalized))?, s.maybe(|s| s.tensor(normalized))?);
    let mask = [s.flag(), weight.is_some() && s.flag(), bias.is_some() && s.flag()];
    let (mean, rstd) = (s.tensor_in(&rows, -1.0..1.0)?, s.tensor_in(&rows, 0.1..0.5)?);
    Ok(values![s.tensor(&shape)?, s.tensor(&shape)?, normalized, mean, rstd, weight, bias, mask])
}
