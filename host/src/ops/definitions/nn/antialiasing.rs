//! Resizing with a filter that widens as an image shrinks, one dimension at a time.

use std::f64::consts::PI;

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;

use super::blocks::blocks;
use super::upsampling::{Resize, resizes, sample_sizes};
use super::{check_operand, image_spec, take};
use crate::ops::batching::leading;
use crate::ops::definitions::core::scatter;
use crate::ops::definitions::indexing::lines::resized;
use crate::ops::program::{Builder, Expr, Reduction, Type};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, MetaFn, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

#[derive(Clone, Copy)]
enum Filter {
    Linear,
    Cubic,
    Lanczos,
}

pub(super) fn define(table: &mut Table) {
    macro_rules! filters {
        ($($name:literal $filter:ident $words:literal,)*) => {[$((
            $name,
            concat!("Resizes images with ", $words, ", which is stretched where they shrink."),
            |args| plan(args, Filter::$filter),
            |args| plan_backward(args, Filter::$filter),
        )),*]};
    }
    let filters: [(&str, &str, MetaFn, MetaFn); 3] = filters! {
        "bilinear" Linear "a triangular filter",
        "bicubic" Cubic "a cubic filter",
        "lanczos" Lanczos "Lanczos' filter of three lobes",
    };
    let rest = "bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor";
    for (name, words, forward, backward) in filters {
        let schema = format!("_upsample_{name}2d_aa(Tensor self, SymInt[2] output_size, {rest}");
        table
            .define(schema.leak(), forward, sample, Bound::Sums)
            .means(words)
            .batched(&[leading::folded]);
        let schema = format!(
            "_upsample_{name}2d_aa_backward(Tensor grad_output, SymInt[2] output_size, SymInt[4] input_size, {rest}"
        );
        table.define(schema.leak(), backward, sample_backward, Bound::Sums);
    }
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Linear => 1.0,
            Self::Cubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: Expr<'_>) -> Expr<'_> {
        let d = distance;
        let value = match self {
            Self::Linear => 1.0 - d,
            // Keys' kernel with Pillow's slope of -1/2, where plain resizing has -3/4.
            Self::Cubic => {
                d.lt(1).select((1.5 * d - 2.5) * d * d + 1.0, ((2.5 - 0.5 * d) * d - 4.0) * d + 2.0)
            }
            Self::Lanczos => {
                let angle = d * PI;
                d.eq(0).select(1, angle.sin() / angle * ((angle / 3.0).sin() * 3.0 / angle))
            }
        };
        d.lt(self.radius()).select(value, 0)
    }

    /// `[outputs, taps]`: the inputs that each output is made from, or -1, and their weights.
    fn taps(
        self,
        p: &Builder,
        resize: Resize,
        align_corners: bool,
        dtype: DType,
    ) -> Result<[Tensor; 2]> {
        let Resize { inputs, outputs, step, .. } = resize;
        let step = match align_corners {
            true if outputs == 1 => 0.0,
            true => (inputs - 1) as f64 / (outputs - 1) as f64,
            false => step,
        };
        let (stretch, ty) = (step.max(1.0), dtype.loads_as());
        let support = self.radius() * stretch;
        let count = (2.0 * support.ceil() + 1.0).min(inputs as f64) as i64;
        let centre = (p.index(&[outputs, 1]).cast(ty) + 0.5) * step;
        let edge = |offset: f64| (centre + offset + 0.5).max(0).min(inputs).cast(Type::I64);
        let input = edge(-support) + p.index(&[count]);
        let is_used = input.lt(edge(support).min(inputs));
        let weight = is_used.select(self.at(((input.cast(ty) - centre + 0.5) / stretch).abs()), 0);
        let total = weight.over_row(Reduction::Sum);
        let weight = total.eq(0).select(weight, weight / total);
        p.map_rows(&[1], [(is_used.select(input, -1), DType::I64), (weight, dtype)])
    }
}

/// `[outer, length, inner]`, with the lines along a dimension in the middle.
fn lines(images: &Tensor, dim: usize) -> Result<Tensor> {
    let shape = images.shape();
    images.reshape(&[shape[..dim].iter().product(), shape[dim], shape[dim + 1..].iter().product()])
}

/// The dtype of the weights and of their sums.
fn precision(images: &Tensor) -> DType {
    if images.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

fn plan(args: Args<'_>, filter: Filter) -> Result<Plan<'_>> {
    let (input, size, align_corners): (&Tensor, Dims, bool) = args.unpack()?;
    DTypes(DTypes::FLOATS.0 | DTypes::of(&[DType::U8]).0).check(input.dtype(), "self")?;
    let resizes = resizes(input.shape(), "self", &size, args.skip(3))?;
    Ok(Plan::new([image_spec(input, &[&input.shape()[..2], &size].concat())?], move || {
        // ATen leaves a dimension alone if it keeps its extent, whatever the scale.
        let mut changed = resizes.into_iter().filter(|it| it.inputs != it.outputs);
        changed.try_fold(input.clone(), |images, resize| {
            let taps =
                filter.taps(&Builder::new(args.device), resize, align_corners, precision(input))?;
            resample(&images, resize, &taps)
        })
    }))
}

fn resample(images: &Tensor, resize: Resize, [index, weights]: &[Tensor; 2]) -> Result<Tensor> {
    // As in ATen and Pillow, bytes are rounded after each dimension.
    let is_bytes = images.dtype() == DType::U8;
    let (device, dtype) = (images.device(), if is_bytes { DType::U8 } else { weights.dtype() });
    let result =
        Tensor::empty(device, &resized(images.shape(), resize.dim, resize.outputs), dtype)?;
    let (source, target) = (lines(images, resize.dim)?, lines(&result, resize.dim)?);
    for block in blocks(device, &[source.size(0)?, source.size(2)?], index.numel()) {
        let p = Builder::new(device);
        let terms =
            p.load(&take(&block.of(&source, [0, 2])?, 1, index)?) * p.load(&weights.unsqueeze(2)?);
        let sum = p.load(&p.reduce(Reduction::Sum, terms, &[2], false, weights.dtype())?);
        let value = if is_bytes { (sum + 0.5).max(0).min(255) } else { sum };
        p.store(&[(value, &block.of(&target, [0, 2])?)])?;
    }
    Ok(result)
}

fn plan_backward(args: Args<'_>, filter: Filter) -> Result<Plan<'_>> {
    let (grad, size, shape, align_corners): (&Tensor, Dims, Dims, bool) = args.unpack()?;
    DTypes::FLOATS.check(grad.dtype(), "grad_output")?;
    ensure!(shape.iter().all(|&extent| extent >= 0), "input_size {shape:?} has a negative extent");
    let resizes = resizes(&shape, "input_size", &size, args.skip(4))?;
    check_operand(grad, "grad_output", &[&shape[..2], &size].concat(), grad.dtype())?;
    Ok(Plan::new([image_spec(grad, &shape)?], move || {
        let mut changed = resizes.into_iter().rev().filter(|it| it.inputs != it.outputs);
        changed.try_fold(grad.clone(), |grad, resize| {
            let shape = resized(grad.shape(), resize.dim, resize.inputs);
            let sums = Tensor::zeros(args.device, &shape, precision(&grad))?;
            let taps =
                filter.taps(&Builder::new(args.device), resize, align_corners, sums.dtype())?;
            spread(&lines(&grad, resize.dim)?, &lines(&sums, resize.dim)?, &taps).map(|()| sums)
        })
    }))
}

/// Adds each output's gradient to the inputs that it was made from, by their weights.
fn spread(grad: &Tensor, sums: &Tensor, [index, weights]: &[Tensor; 2]) -> Result<()> {
    for block in blocks(grad.device(), &[grad.size(0)?, grad.size(2)?], index.numel()) {
        let p = Builder::new(grad.device());
        let terms = p.load(&block.of(grad, [0, 2])?.unsqueeze(2)?) * p.load(&weights.unsqueeze(2)?);
        let shape = [block.shape()[0], index.numel(), block.shape()[1]];
        let (terms, index) =
            (p.map(terms, sums.dtype())?.reshape(&shape)?, index.reshape(&[-1, 1])?);
        scatter(&block.of(sums, [0, 2])?, &index.expand(&shape)?, &terms, Some(Reduction::Sum))?;
    }
    Ok(())
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(4..=4);
    let (size, scales) = sample_sizes(s, &shape);
    Ok([values![s.tensor_in(&shape, -8.0..8.0)?, size, false], scales].concat())
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(4..=4);
    let (size, scales) = sample_sizes(s, &shape);
    let grad = s.tensor_in(&[&shape[..2], &size].concat(), -8.0..8.0)?;
    Ok([values![grad, size, &shape[..], false], scales].concat())
}
