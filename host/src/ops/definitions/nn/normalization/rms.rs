//! RMS normalization: layer normalization without the mean and the bias.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::Normalization;
use super::layer::{normalization, statistics_shape};
use crate::ops::batching::{defined, leading};
use crate::ops::definitions::nn::{check_count, check_operand, wide};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor",
            plan,
            sample_forward,
            Bound::Sums,
        )
        .means(
            "Divides each sample by the root of the mean square over its last dimensions, then \
             scales by weight.",
        )
        .batched(&[leading::first, defined]);
    table
        .define(
            "_fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps) -> (Tensor, Tensor)",
            plan_forward,
            sample_forward,
            Bound::Sums,
        )
        .means("Computes rms_norm, and also gives the reciprocal roots, which training keeps.")
        .batched(&[leading::first, defined]);
    table
        .define(
            "_fused_rms_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor rstd, Tensor? weight, bool[2] output_mask) -> (Tensor, Tensor)",
            plan_backward,
            sample_backward,
            Bound::Sums,
        )
        .means("Gives the gradients of the input and the weight of _fused_rms_norm.")
        .batched(&[defined]);
}

/// Also gives the shape of the reciprocal roots. The weight may have any floating dtype.
fn checked(
    input: &Tensor,
    normalized: &[i64],
    weight: Option<&Tensor>,
) -> Result<(Normalization, Dims)> {
    DTypes::FLOATS.check(input.dtype(), "input")?;
    if let Some(weight) = weight {
        DTypes::FLOATS.check(weight.dtype(), "weight")?;
        check_operand(weight, "weight", normalized, weight.dtype())?;
    }
    normalization(input, normalized)
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, normalized, weight, eps): (&Tensor, Dims, _, Option<f64>) = args.unpack()?;
    checked(input, &normalized, weight)?;
    Ok(Plan::new([OutputMeta::new(input.shape(), input.dtype())?], move || {
        let (output, _): (Tensor, Tensor) =
            call!("_fused_rms_norm", input, &normalized[..], weight, eps)?;
        Ok(output)
    }))
}

fn plan_forward(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, normalized, weight, eps): (&Tensor, Dims, _, Option<f64>) = args.unpack()?;
    let ((layer, rows), wide) = (checked(input, &normalized, weight)?, wide(input));
    let eps = eps.unwrap_or(if wide == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
    let metas = [OutputMeta::new(input.shape(), input.dtype())?, OutputMeta::new(&rows, wide)?];
    Ok(Plan::new(metas, move || {
        let p = &Builder::new(input.device());
        let loaded = layer.load(p);
        let square = (loaded.x * loaded.x).over_row(Reduction::Sum) / layer.count() as f64;
        let rstd = 1.0 / (square + eps).sqrt();
        let output = loaded.x * rstd * loaded.parameter(weight, 1.0)?;
        let [output, rstd] =
            p.map_rows(&layer.averaged, [(output, input.dtype()), (rstd, wide)])?;
        Ok((output, rstd))
    }))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, input, normalized, rstd, weight, wanted): (
        &Tensor,
        &Tensor,
        Dims,
        &Tensor,
        _,
        Vec<bool>,
    ) = args.unpack()?;
    let (layer, rows) = checked(input, &normalized, weight)?;
    check_operand(grad, "grad_out", input.shape(), input.dtype())?;
    check_count(rstd, "rstd", &rows, wide(input))?;
    ensure!(wanted.len() == 2, "output_mask {wanted:?} must have two flags");
    let (of_input, of_weight) = (wanted[0], weight.filter(|_| wanted[1]));
    let metas = [
        of_input.then(|| OutputMeta::new(input.shape(), input.dtype())),
        of_weight.map(|weight| OutputMeta::new(&normalized, weight.dtype())),
    ];
    let metas = metas.into_iter().map(|meta| meta.unwrap_or(Ok(OutputMeta::Absent)));
    Ok(Plan::new(metas.collect::<Result<Vec<_>>>()?, move || {
        let p = &Builder::new(input.device());
        let (loaded, g) = (layer.load(p), p.load(grad));
        let rstd = p.load(&rstd.reshape(&rows)?);
        let (x, weighted) = (loaded.x * rstd, g * loaded.parameter(weight, 1.0)?);
        let of_input = of_input.then(|| {
            let slope = (weighted * x).over_row(Reduction::Sum) / layer.count() as f64;
            let values = [((weighted - x * slope) * rstd, input.dtype())];
            p.map_rows(&layer.averaged, values).map(|[of_input]| of_input)
        });
        let of_weight =
            of_weight.map(|it| p.reduce(Reduction::Sum, g * x, &layer.shared, false, it.dtype()));
        Ok((of_input.transpose()?, of_weight.transpose()?))
    }))
}

fn sample_forward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let normalized = &shape[s.int(0..=shape.len() as i64 - 1) as usize..];
    let weight = s.maybe(|s| s.tensor_in(normalized, -2.0..2.0))?;
    Ok(values![s.tensor(&shape)?, normalized, weight, s.pick(&[None, Some(1e-5), Some(0.5)])])
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let first = s.int(0..=shape.len() as i64 - 1) as usize;
    let (normalized, wide) = (&shape[first..], s.dtype.loads_as().dtype());
    let weight = s.maybe(|s| s.tensor(normalized))?;
    let mask = [s.flag(), weight.is_some() && s.flag()];
    let rstd = s.tensor_of(&statistics_shape(&shape, first), wide, 0.1..0.5)?;
    Ok(values![s.tensor(&shape)?, s.tensor(&shape)?, normalized, rstd, weight, mask])
}
