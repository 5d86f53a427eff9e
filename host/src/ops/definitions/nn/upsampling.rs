//! Resizing images, one dimension at a time.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Type};

use super::{image_spec, take, wide};
use crate::ops::batching::leading;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::value::FromValue;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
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
pub(super) struct Resize {
    pub(super) dim: usize,
    pub(super) inputs: i64,
    pub(super) outputs: i64,
    /// The distance between two outputs, in inputs.
    pub(super) step: f64,
}

/// The steps from images of `shape` to `size`, with a scale for each dimension. The width goes
/// first, since the height then moves whole rows.
pub(super) fn resizes(
    shape: &[i64],
    name: &str,
    size: &[i64],
    scales: Args<'_>,
) -> Result<Vec<Resize>> {
    let rank = scales.values.len();
    ensure!(
        shape.len() == rank + 2 && !shape[1..].contains(&0),
        "{name} ({shape:?}) must have rank {}, and may be empty only in its batch",
        rank + 2
    );
    ensure!(
        size.len() == rank && size.iter().all(|&extent| extent > 0),
        "output_size {size:?} must be {rank} positive extents"
    );
    let resizes = scales.values.iter().enumerate().rev().map(|(at, scale)| {
        let (inputs, outputs) = (shape[at + 2], size[at]);
        let given = f64::from_value(scale).filter(|&scale| scale > 0.0);
        let step = given.map_or(inputs as f64 / outputs as f64, f64::recip);
        Resize { dim: at + 2, inputs, outputs, step }
    });
    Ok(resizes.collect())
}

impl Resize {
    /// For each output, the input in which it starts or, if `exact`, has its centre.
    pub(super) fn nearest(self, p: &Builder, exact: bool) -> Expr<'_> {
        let (Self { inputs, outputs, step, .. }, output) = (self, p.index(&[self.outputs]));
        // Unless exact, ATen ignores the scale where the extent stays or doubles.
        let position = match exact {
            true => (output.cast(Type::F32) + 0.5) * step,
            false if outputs == inputs => return output,
            false if outputs - inputs == inputs => return output >> 1,
            false => output.cast(Type::F32) * step,
        };
        position.min(inputs).cast(Type::I64).min(inputs - 1)
    }

    /// For each output, the two inputs around it and their weights.
    pub(super) fn linear(
        self,
        p: &Builder,
        align_corners: bool,
        ty: Type,
    ) -> [(Expr<'_>, Expr<'_>); 2] {
        let stays = self.inputs == self.outputs;
        let (before, fraction) = self.split(self.position(p, align_corners || stays, ty).max(0));
        let after = (before + i64::from(!stays)).min(self.inputs - 1);
        [(before, 1.0 - fraction), (after, fraction)]
    }

    /// Where each output lies among the inputs.
    pub(super) fn position(self, p: &Builder, align_corners: bool, ty: Type) -> Expr<'_> {
        let output = p.index(&[self.outputs]).cast(ty);
        match align_corners {
            true => output * ((self.inputs - 1) as f64 / (self.outputs - 1).max(1) as f64),
            false => (output + 0.5) * self.step - 0.5,
        }
    }

    /// The input before a position, and how far the position is beyond it.
    pub(super) fn split(self, position: Expr<'_>) -> (Expr<'_>, Expr<'_>) {
        let before = position.min(self.inputs).floor().cast(Type::I64).min(self.inputs - 1);
        (before, (position - before).min(1))
    }
}

fn resized_spec(input: &Tensor, size: &[i64]) -> Result<OutputMeta> {
    image_spec(input, &[&input.shape()[..2], size].concat())
}

fn plan_nearest(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, size): (&Tensor, Dims) = args.unpack()?;
    DTypes(DTypes::FLOATS.0 | DTypes::of(&[DType::U8]).0).check(input.dtype(), "self")?;
    let resizes = resizes(input.shape(), "self", &size, args.skip(2))?;
    Ok(Plan::new([resized_spec(input, &size)?], move || {
        resizes.into_iter().try_fold(input.clone(), nearest)
    }))
}

fn nearest(images: Tensor, resize: Resize) -> Result<Tensor> {
    if resize.outputs == resize.inputs {
        return Ok(images);
    }
    let p = Builder::new(images.device());
    take(&images, resize.dim, &p.map(resize.nearest(&p, false), DType::I64)?)
}

fn plan_bilinear(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, size, align_corners): (&Tensor, Dims, bool) = args.unpack()?;
    DTypes::FLOATS.check(input.dtype(), "self")?;
    let resizes = resizes(input.shape(), "self", &size, args.skip(3))?;
    Ok(Plan::new([resized_spec(input, &size)?], move || {
        let widened = linear(input, resizes[0], align_corners, wide(input))?;
        linear(&widened, resizes[1], align_corners, input.dtype())
    }))
}

fn linear(images: &Tensor, resize: Resize, align_corners: bool, dtype: DType) -> Result<Tensor> {
    let (p, dim) = (Builder::new(images.device()), resize.dim);
    let [(before, _), (after, fraction)] = resize.linear(&p, align_corners, dtype.loads_as());
    let [before, after, fraction] =
        p.map_many([(before, DType::I64), (after, DType::I64), (fraction, wide(images))])?;
    let fraction = p.load(&if dim == 2 { fraction.unsqueeze(1)? } else { fraction });
    let (before, after) = (take(images, dim, &before)?, take(images, dim, &after)?);
    p.map(p.load(&before) * (1.0 - fraction) + p.load(&after) * fraction, dtype)
}

/// An `output_size` for images of that shape, and its scales.
pub(super) fn sample_sizes(s: &mut Sampler<'_>, shape: &[i64]) -> (Vec<i64>, Vec<Value>) {
    let sizes = shape[2..].iter().map(|&extent| {
        let scale = s.pick(&[None, None, Some(0.5), Some(2.0), Some(4.0)]).filter(|_| extent > 1);
        (
            scale.map_or(s.int(1..=2 * extent), |scale| (extent as f64 * scale) as i64),
            Value::from(scale),
        )
    });
    sizes.unzip()
}

fn sample(s: &mut Sampler<'_>, align_corners: Option<bool>) -> Result<Vec<Value>> {
    let shape = s.shape(4..=4);
    let (size, scales) = sample_sizes(s, &shape);
    // An output that falls on an input may take its other neighbour from either side.
    let input =
        if align_corners.is_some() { s.tensor_in(&shape, -8.0..8.0) } else { s.tensor(&shape) };
    Ok([values![input?, size], Vec::from_iter(align_corners.map(Value::from)), scales].concat())
}
