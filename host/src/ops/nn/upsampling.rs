//! Resizing images, one dimension at a time.

use opdock_plugin::{DType, Type};

use super::{image_spec, take, wide};
use crate::error::ensure;
use crate::layout::Dims;
use crate::ops::batching::leading;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Sampler, Spec, Table};
use crate::program::Builder;
use crate::promote::DTypes;
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "upsample_nearest2d(Tensor self, SymInt[2] output_size, float? scales_h=None, float? scales_w=None) -> Tensor",
            plan_nearest,
            |s| sample(s, None),
            Bound::Exact,
        )
        .means("Resizes images by taking the nearest pixel.")
        .batched(&[leading::folded]);
    table
        .define(
            "upsample_bilinear2d(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor",
            plan_bilinear,
            |s| {
                let align_corners = s.flag();
                sample(s, Some(align_corners))
            },
            Bound::Sums,
        )
        .means("Resizes images by interpolating between the four nearest pixels.")
        .batched(&[leading::folded]);
}

/// The resizing of one dimension.
#[derive(Clone, Copy)]
struct Resize {
    dim: usize,
    inputs: i64,
    outputs: i64,
    /// The distance between two outputs, in inputs.
    step: f64,
}

/// The result, and its steps. The width goes first, since the height then moves whole rows.
fn resizes(input: &Tensor, size: &[i64], scales: Args<'_>) -> Result<(Spec, [Resize; 2])> {
    let (height, width): (Option<f64>, Option<f64>) = scales.unpack()?;
    ensure!(
        input.rank() == 4 && !input.shape()[1..].contains(&0),
        "self ({input:?}) must have rank 4, and may be empty only in its batch"
    );
    ensure!(
        size.len() == 2 && size.iter().all(|&extent| extent > 0),
        "output_size {size:?} must be two positive extents"
    );
    let resizes = [(3, width), (2, height)].map(|(dim, scale)| {
        let (inputs, outputs) = (input.shape()[dim], size[dim - 2]);
        let given = scale.filter(|&scale| scale > 0.0);
        Resize {
            dim,
            inputs,
            outputs,
            step: given.map_or(inputs as f64 / outputs as f64, f64::recip),
        }
    });
    Ok((image_spec(input, &[&input.shape()[..2], size].concat())?, resizes))
}

fn plan_nearest(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, size): (&Tensor, Dims) = args.unpack()?;
    DTypes(DTypes::FLOATS.0 | DTypes::of(&[DType::U8]).0).check(input.dtype(), "self")?;
    let (spec, resizes) = resizes(input, &size, args.skip(2))?;
    Ok(Plan::new([spec], move || resizes.iter().try_fold(input.clone(), nearest)))
}

fn nearest(images: Tensor, &Resize { dim, inputs, outputs, step }: &Resize) -> Result<Tensor> {
    // ATen ignores the scale where the extent stays or doubles.
    if outputs == inputs {
        return Ok(images);
    }
    let (p, step) = (Builder::new(images.device()), if outputs == 2 * inputs { 0.5 } else { step });
    let position = (p.index(&[outputs]).cast(Type::F32) * step).min(inputs);
    take(&images, dim, &p.map(position.cast(Type::I64).min(inputs - 1), DType::I64)?)
}

fn plan_bilinear(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, size, align_corners): (&Tensor, Dims, bool) = args.unpack()?;
    DTypes::FLOATS.check(input.dtype(), "self")?;
    let (spec, [width, height]) = resizes(input, &size, args.skip(3))?;
    Ok(Plan::new([spec], move || {
        linear(
            &linear(input, width, align_corners, wide(input))?,
            height,
            align_corners,
            input.dtype(),
        )
    }))
}

fn linear(images: &Tensor, resize: Resize, align_corners: bool, dtype: DType) -> Result<Tensor> {
    let (p, Resize { dim, inputs, outputs, step }) = (Builder::new(images.device()), resize);
    let (step, centre) = match align_corners {
        _ if inputs == outputs => (1.0, 0.0),
        true => ((inputs - 1) as f64 / (outputs - 1).max(1) as f64, 0.0),
        false => (step, 0.5),
    };
    let output = p.index(&[outputs]).cast(dtype.loads_as());
    let position = ((output + centre) * step - centre).max(0).min(inputs);
    let before = position.cast(Type::I64).min(inputs - 1);
    let after = (before + i64::from(inputs != outputs)).min(inputs - 1);
    let fraction = (position - before).min(1);
    let [before, after, fraction] =
        p.map_many([(before, DType::I64), (after, DType::I64), (fraction, wide(images))])?;
    let fraction = p.load(&if dim == 2 { fraction.unsqueeze(1)? } else { fraction });
    let (before, after) = (take(images, dim, &before)?, take(images, dim, &after)?);
    p.map(p.load(&before) * (1.0 - fraction) + p.load(&after) * fraction, dtype)
}

fn sample(s: &mut Sampler<'_>, align_corners: Option<bool>) -> Result<Vec<Value>> {
    let shape = s.shape(4..=4);
    let (mut size, mut scales) = (Vec::new(), Vec::new());
    for &extent in &shape[2..] {
        let scale = s.pick(&[None, None, Some(0.5), Some(2.0), Some(4.0)]).filter(|_| extent > 1);
        size.push(scale.map_or(s.int(1..=2 * extent), |scale| (extent as f64 * scale) as i64));
        scales.push(Value::from(scale));
    }
    // An output that falls on an input may take its other neighbour from either side.
    let input =
        if align_corners.is_some() { s.tensor_in(&shape, -8.0..8.0) } else { s.tensor(&shape) };
    Ok([values![input?, size], Vec::from_iter(align_corners.map(Value::from)), scales].concat())
}
