//! Group normalization: over each sample's groups of channels, with a weight for each channel.

use opdock_base::{ensure, layout};
use smallvec::smallvec;

use super::{Normalization, parameter_dtype};
use crate::ops::batching::defined;
use crate::ops::definitions::nn::{check_count, check_operand, image_spec, masked, wanted, wide};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW, int group, float eps) -> (Tensor, Tensor, Tensor)",
            plan_forward,
            sample_forward,
            Bound::Sums,
        )
        .means(
            "Normalizes each group of channels of each sample, then scales by weight and adds \
             bias. It also gives the means and reciprocal deviations.",
        )
        .batched(&[defined]);
    table
        .define(
            "native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, SymInt N, SymInt C, SymInt HxW, int group, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
            plan_backward,
            sample_backward,
            Bound::Sums,
        )
        .batched(&[defined]);
}

/// `[N, groups, C / groups, HxW]`, from the arguments that start with `N`.
fn grouped_shape(input: &Tensor, sizes: Args<'_>) -> Result<[i64; 4]> {
    let (batch, channels, pixels, groups): (i64, i64, i64, i64) = sizes.unpack()?;
    ensure!(
        groups > 0 && channels % groups == 0,
        "C = {channels} does not divide into {groups} groups"
    );
    ensure!(channels > 0 && pixels > 0, "C = {channels} and HxW = {pixels} must be positive");
    ensure!(
        layout::count(&[batch, channels, pixels])? == input.numel(),
        "input ({input:?}) does not have N x C x HxW = {batch} x {channels} x {pixels} elements"
    );
    Ok([batch, groups, channels / groups, pixels])
}

fn normalization(input: &Tensor, shape: &[i64]) -> Result<Normalization> {
    let input = input.reshape(shape)?;
    Ok(Normalization { input, averaged: smallvec![2, 3], shared: smallvec![0, 3] })
}

fn plan_forward(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, weight, bias, (), channels, (), (), eps): (&Tensor, _, _, _, i64, _, _, f64) =
        args.unpack()?;
    let shape = grouped_shape(input, args.skip(3))?;
    let dtype = parameter_dtype(input, &[channels], &[("weight", weight), ("bias", bias)])?;
    let saved = OutputMeta::new(&shape[..2], dtype)?;
    Ok(Plan::new([image_spec(input, input.shape())?, saved.clone(), saved], move || {
        let [output, mean, rstd] =
            normalization(input, &shape)?.forward(weight, bias, eps, dtype)?;
        Ok((output.reshape(input.shape())?, mean.view(&shape[..2])?, rstd.view(&shape[..2])?))
    }))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, input, mean, rstd): (&Tensor, &Tensor, &Tensor, &Tensor) = args.unpack()?;
    let (weight, (), channels, (), (), output_mask) = args.skip(4).unpack()?;
    let (shape, wanted) = (grouped_shape(input, args.skip(5))?, wanted(output_mask)?);
    let dtype = parameter_dtype(input, &[channels], &[("weight", weight)])?;
    check_operand(grad, "grad_out", input.shape(), input.dtype())?;
    check_count(mean, "mean", &shape[..2], wide(input))?;
    check_count(rstd, "rstd", &shape[..2], wide(input))?;
    let parameter = OutputMeta::new(&[channels], dtype)?;
    let metas = [image_spec(input, input.shape())?, parameter.clone(), parameter];
    Ok(Plan::new(masked(metas, wanted), move || {
        let (groups, grad) = (normalization(input, &shape)?, &grad.reshape(&shape)?);
        let (of_input, of_weight, of_bias) =
            groups.backward(grad, [mean, rstd], weight, &[channels], wanted)?;
        Ok((of_input.map(|it| it.reshape(input.shape())).transpose()?, of_weight, of_bias))
    }))
}

/// An input, and its `N`, `C`, `HxW` and `group`.
fn sample_input(s: &mut Sampler<'_>) -> Result<(Tensor, [i64; 4])> {
    let mut shape = s.shape(3..=5);
    let groups = shape.remove(1);
    shape[1] *= groups;
    Ok((s.tensor(&shape)?, [shape[0], shape[1], shape[2..].iter().product(), groups]))
}

fn sample_forward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (input, [batch, channels, pixels, groups]) = sample_input(s)?;
    let mut parameter = || s.maybe(|s| s.tensor_in(&[channels], -2.0..2.0));
    let (weight, bias) = (parameter()?, parameter()?);
    Ok(values![input, weight, bias, batch, channels, pixels, groups, s.pick(&[1e-5, 0.5])])
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (input, [batch, channels, pixels, groups]) = sample_input(s)?;
    let (grad, weight) = (s.tensor(input.shape())?, s.maybe(|s| s.tensor(&[channels]))?);
    let mask = [s.flag(), weight.is_some() && s.flag(), weight.is_some() && s.flag()];
    let mean = s.tensor_in(&[batch, groups], -1.0..1.0)?;
    let rstd = s.tensor_in(&[batch, groups], 0.1..0.5)?;
    Ok(values![grad, input, mean, rstd, weight, batch, channels, pixels, groups, mask])
}
