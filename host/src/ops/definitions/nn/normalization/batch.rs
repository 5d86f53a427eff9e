//! Batch normalization: over everything but the channels, or else by running statistics.

use opdock_base::layout::{Dims, Overlap};
use opdock_base::promote::promote;
use opdock_base::{ensure, invalid};

use super::{Loaded, Moments, Normalization, Statistics, parameter_dtype};
use crate::ops::batching::defined;
use crate::ops::definitions::nn::{
    check_count, check_operand, image_spec, is_packed_as, masked, wanted, wide,
};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    // ATen's schema does not admit that this one updates the running statistics.
    table
        .define(
            "native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
            plan_tracked,
            |s| {
                let (training, tracked) = s.pick(&[(true, true), (true, false), (false, true)]);
                sample_forward(s, Some(tracked), Some(training))
            },
            Bound::Sums,
        )
        .means(
            "Normalizes each channel over the batch, then scales by weight and adds bias. In \
             training it uses the batch's statistics and updates the running ones; otherwise it \
             uses those.",
        )
        .batched(&[defined]);
    table
        .define(
            "_native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, Tensor(b!) running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
            plan_tracked,
            |s| {
                let training = s.flag();
                sample_forward(s, Some(true), Some(training))
            },
            Bound::Sums,
        )
        .means(
            "Normalizes each channel over the batch, then scales by weight and adds bias. In \
             training it uses the batch's statistics and updates the running ones; otherwise it \
             uses those.",
        );
    table
        .define(
            "_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
            |args| plan_forward(args, (None, None), args.skip(3).unpack()?),
            |s| sample_forward(s, None, Some(true)),
            Bound::Sums,
        )
        .means(
            "Normalizes each channel by the batch's own statistics, then scales by weight and \
             adds bias.",
        )
        .batched(&[defined]);
    table
        .define(
            "_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, Tensor running_var, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
            |args| {
                let (mean, variance, momentum, eps) = args.skip(3).unpack()?;
                plan_forward(args, (mean, variance), (false, momentum, eps))
            },
            |s| sample_forward(s, Some(true), None),
            Bound::Propagated,
        )
        .means(
            "Normalizes each channel by the running statistics, then scales by weight and adds \
             bias.",
        )
        .batched(&[defined])
        // Two of its results are always empty, which no kernel is ever given.
        .without_kernel();
    table
        .define(
            "native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, Tensor? running_mean, Tensor? running_var, Tensor? save_mean, Tensor? save_invstd, bool train, float eps, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
            plan_backward,
            sample_backward,
            Bound::Sums,
        )
        .batched(&[defined]);
}

/// A mean, and a variance or its reciprocal root.
type Pair<'a> = (Option<&'a Tensor>, Option<&'a Tensor>);

/// Also gives the shape of its parameters.
fn normalization(input: &Tensor) -> Result<(Normalization, [i64; 1])> {
    ensure!(input.rank() >= 2, "input ({input:?}) must have a batch and channels");
    let others: Dims = (0..input.rank() as i64).filter(|&dim| dim != 1).collect();
    let batch = Normalization { input: input.clone(), averaged: others.clone(), shared: others };
    Ok((batch, [input.shape()[1]]))
}

impl<'p> Loaded<'p> {
    /// The reciprocal root is a launch of its own, not to be repeated for each element.
    fn running(&self, mean: &Tensor, variance: &Tensor, eps: f64) -> Result<Statistics<'p>> {
        self.saved(mean, &self.p.map(1.0 / (self.p.load(variance) + eps).sqrt(), wide(mean))?)
    }
}

fn plan_tracked(args: Args<'_>) -> Result<Plan<'_>> {
    plan_forward(args, args.skip(3).unpack()?, args.skip(5).unpack()?)
}

fn plan_forward<'a>(
    args: Args<'a>,
    running: Pair<'a>,
    (training, momentum, eps): (bool, f64, f64),
) -> Result<Plan<'a>> {
    let (input, weight, bias): (&Tensor, _, _) = args.unpack()?;
    let (batch, channels) = normalization(input)?;
    let parameters = [
        ("weight", weight),
        ("bias", bias),
        ("running_mean", running.0),
        ("running_var", running.1),
    ];
    let dtype = parameter_dtype(input, &channels, &parameters)?;
    ensure!(running.0.is_some() == running.1.is_some(), "running_mean and running_var go together");
    let saved = OutputMeta::new(if training { &channels } else { &[0] }, dtype)?;
    // ATen keeps a dense input's format even where it would suggest another, as for a batch of one.
    let formats = [MemoryFormat::ChannelsLast, MemoryFormat::ChannelsLast3d];
    let format = formats.into_iter().find(|&format| is_packed_as(input.layout(), format));
    let format = format.unwrap_or_else(|| input.layout().suggested_format());
    let metas =
        [OutputMeta::in_format(input.shape(), input.dtype(), format)?, saved.clone(), saved];
    let running = running.0.zip(running.1);
    if !training {
        let (mean, variance) = running.ok_or_else(no_running_statistics)?;
        return Ok(Plan::new(metas, move || {
            let p = &Builder::new(input.device());
            let loaded = batch.load(p);
            let output = loaded.normalized(loaded.running(mean, variance, eps)?, weight, bias)?;
            let nothing = || Tensor::empty(input.device(), &[0], dtype);
            Ok((p.map(output, input.dtype())?, nothing()?, nothing()?))
        }));
    }
    ensure!(input.numel() > 0, "input ({input:?}) has no elements to take statistics of");
    if let Some((mean, variance)) = running {
        mean.check_writable("running_mean")?;
        variance.check_writable("running_var")?;
        let apart = matches!(mean.overlap(variance), Overlap::Apart | Overlap::Possible);
        ensure!(apart, "running_mean ({mean:?}) overlaps running_var ({variance:?})");
    }
    Ok(Plan::new(metas, move || {
        let (p, wide) = (Builder::new(input.device()), wide(input));
        let loaded = batch.load(&p);
        let Moments { mean, variance } = loaded.moments()?;
        let rstd = (variance + eps).eq(0).select(0, 1.0 / (variance + eps).sqrt());
        let output = loaded.normalized(Statistics { mean, rstd }, weight, bias)?;
        let values = [(output, input.dtype()), (mean, wide), (variance, wide), (rstd, wide)];
        let [output, mean, variance, rstd] = p.map_rows(&batch.averaged, values)?;
        let (mean, rstd) = (mean.view(&channels)?, rstd.view(&channels)?);
        if let Some((running_mean, running_var)) = running {
            let count = batch.count() as f64;
            let unbiased = p.load(&variance.view(&channels)?) * (count / (count - 1.0));
            let blended =
                |new, running| (new * momentum + p.load(running) * (1.0 - momentum), running);
            p.store(&[blended(p.load(&mean), running_mean), blended(unbiased, running_var)])?;
        }
        Ok((output, mean, rstd))
    }))
}

fn no_running_statistics() -> crate::Error {
    invalid!("evaluation needs running_mean and running_var")
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, input, weight): (&Tensor, &Tensor, _) = args.unpack()?;
    let (running, saved): (Pair<'_>, Pair<'_>) = (args.skip(3).unpack()?, args.skip(5).unpack()?);
    let (training, eps, output_mask): (bool, f64, _) = args.skip(7).unpack()?;
    let ((batch, channels), wanted) = (normalization(input)?, wanted(output_mask)?);
    let parameters = [("weight", weight), ("running_mean", running.0), ("running_var", running.1)];
    let dtype = parameter_dtype(input, &channels, &parameters)?;
    check_operand(grad, "grad_out", input.shape(), input.dtype())?;
    let (mean, spread) = if training {
        let saved = saved.0.zip(saved.1);
        let (mean, rstd) =
            saved.ok_or_else(|| invalid!("train needs save_mean and save_invstd"))?;
        check_count(mean, "save_mean", &channels, wide(input))?;
        check_count(rstd, "save_invstd", &channels, wide(input))?;
        (mean, rstd)
    } else {
        running.0.zip(running.1).ok_or_else(no_running_statistics)?
    };
    let parameter = OutputMeta::new(&channels, promote(dtype, mean.dtype()))?;
    let metas = [image_spec(input, input.shape())?, parameter.clone(), parameter];
    Ok(Plan::new(masked(metas, wanted), move || {
        if training {
            return batch.backward(grad, [mean, spread], weight, &channels, wanted);
        }
        let p = &Builder::new(grad.device());
        let (loaded, g) = (batch.load(p), p.load(grad));
        let statistics = loaded.running(mean, spread, eps)?;
        let of_input = g * (statistics.rstd * loaded.parameter(weight, 1.0)?);
        let of_input = wanted[0].then(|| p.map(of_input, grad.dtype())).transpose()?;
        let [of_weight, of_bias] = loaded.parameter_gradients(g, statistics, &channels, wanted)?;
        Ok((of_input, of_weight, of_bias))
    }))
}

/// A mean and a positive spread, or two absent values.
fn sample_pair(s: &mut Sampler<'_>, channels: i64, present: bool) -> Result<Vec<Value>> {
    let mut draw = |range| present.then(|| s.tensor_in(&[channels], range)).transpose();
    Ok(values![draw(-1.0..1.0)?, draw(0.25..2.0)?])
}

/// Each of `tracked` and `training` is `None` where the schema has no such arguments.
fn sample_forward(
    s: &mut Sampler<'_>,
    tracked: Option<bool>,
    training: Option<bool>,
) -> Result<Vec<Value>> {
    let shape = s.shape(2..=5);
    let mut parameter = || s.maybe(|s| s.tensor_in(&shape[1..2], -2.0..2.0));
    let (weight, bias) = (parameter()?, parameter()?);
    let mut arguments = values![s.tensor(&shape)?, weight, bias];
    if let Some(tracked) = tracked {
        arguments.extend(sample_pair(s, shape[1], tracked)?);
    }
    arguments.extend(training.map(Value::from));
    Ok([arguments, values![s.pick(&[0.1, 1.0]), s.pick(&[1e-5, 0.5])]].concat())
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, training) = (s.shape(2..=5), s.flag());
    let tracked = !training || s.flag();
    let parts = [
        values![s.tensor(&shape)?, s.tensor(&shape)?, s.maybe(|s| s.tensor(&shape[1..2]))?],
        sample_pair(s, shape[1], tracked)?,
        sample_pair(s, shape[1], training)?,
        values![training, 1e-5, [s.flag(), s.flag(), s.flag()]],
    ];
    Ok(parts.concat())
}
