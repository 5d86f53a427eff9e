//! The backward passes of resizing, one dimension at a time. Each output's gradient goes to the
//! inputs that it was made from, by their weights.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Type};

use super::upsampling::{Resize, resizes, sample_sizes};
use super::{check_operand, image_spec, wide};
use crate::ops::definitions::indexing::lines::{add_slices, resized};
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::{Samples, values};
use crate::ops::{Args, Bound, MetaFn, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

/// The slope of the cubic convolution kernel at a distance of 1, as in ATen and OpenCV.
const SLOPE: f64 = -0.75;

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
}

pub(super) fn define(table: &mut Table) {
    macro_rules! passes {
        ($($name:literal $filter:ident $rank:literal,)*) => {
            [$(($name, Filter::$filter, $rank, |args| plan(args, Filter::$filter), |s| sample(s, Filter::$filter, $rank))),*]
        };
    }
    let passes: [(&str, Filter, usize, MetaFn, Samples); 10] = passes! {
        "upsample_nearest" Nearest 1,
        "upsample_nearest" Nearest 2,
        "upsample_nearest" Nearest 3,
        "_upsample_nearest_exact" NearestExact 1,
        "_upsample_nearest_exact" NearestExact 2,
        "_upsample_nearest_exact" NearestExact 3,
        "upsample_linear" Linear 1,
        "upsample_bilinear" Linear 2,
        "upsample_trilinear" Linear 3,
        "upsample_bicubic" Cubic 2,
    };
    for (name, filter, rank, meta_fn, samples) in passes {
        let align = if filter.interpolates() { "bool align_corners, " } else { "" };
        let scales = [
            "scales=None",
            "scales_h=None, float? scales_w=None",
            "scales_d=None, float? scales_h=None, float? scales_w=None",
        ][rank - 1];
        let schema = format!(
            "{name}{rank}d_backward(Tensor grad_output, SymInt[{rank}] output_size, SymInt[{}] input_size, {align}float? {scales}) -> Tensor",
            rank + 2
        );
        table.define(schema.leak(), meta_fn, samples, Bound::Sums).means(match filter {
            Filter::Nearest => "Sums each gradient of resized images into the input that its pixel starts in.",
            Filter::NearestExact => "Sums each gradient of resized images into the input that is nearest to its pixel's centre.",
            Filter::Linear => "Sums each gradient of resized images into the inputs around it, by the weights of linear interpolation.",
            Filter::Cubic => "Sums each gradient of resized images into the inputs around it, by the weights of cubic interpolation.",
        });
    }
}

impl Filter {
    fn interpolates(self) -> bool {
        matches!(self, Self::Linear | Self::Cubic)
    }
}

fn plan(args: Args<'_>, filter: Filter) -> Result<Plan<'_>> {
    let (grad, size, shape): (&Tensor, Dims, Dims) = args.unpack()?;
    let align_corners = filter.interpolates() && args.skip(3).unpack::<(bool,)>()?.0;
    let scales = args.skip(3 + usize::from(filter.interpolates()));
    DTypes::FLOATS.check(grad.dtype(), "grad_output")?;
    ensure!(shape.iter().all(|&extent| extent >= 0), "input_size {shape:?} has a negative extent");
    let resizes = resizes(&shape, "input_size", &size, scales)?;
    check_operand(grad, "grad_output", &[&shape[..2], &size].concat(), grad.dtype())?;
    // ATen keeps the channels last in all passes but these.
    let meta = match (filter, size.len()) {
        (Filter::Cubic, _) | (Filter::Nearest | Filter::NearestExact, 3) => {
            OutputMeta::new(&shape, grad.dtype())
        }
        _ => image_spec(grad, &shape),
    };
    Ok(Plan::new([meta?], move || {
        // ATen then ignores the scales.
        if filter == Filter::Cubic && grad.shape() == &shape[..] {
            return Ok(grad.clone());
        }
        resizes.iter().rev().try_fold(grad.clone(), |grad, &resize| {
            let (p, Resize { dim, inputs, .. }) = (Builder::new(args.device), resize);
            let sums =
                Tensor::zeros(args.device, &resized(grad.shape(), dim, inputs), wide(&grad))?;
            let ty = sums.dtype().loads_as();
            let taps = match filter {
                Filter::Linear => resize.linear(&p, align_corners, ty).to_vec(),
                Filter::Cubic => cubic(resize, &p, align_corners, ty).to_vec(),
                _ => {
                    let index = resize.nearest(&p, filter == Filter::NearestExact);
                    return add_slices(&sums, dim, &p.map(index, DType::I64)?, &grad)
                        .map(|()| sums);
                }
            };
            let column = resized(&Dims::from_elem(1, grad.rank()), dim, resize.outputs);
            for (index, weight) in taps {
                let [index, weight] = p.map_many([(index, DType::I64), (weight, sums.dtype())])?;
                add_slices(&sums, dim, &index, &grad.mul(&weight.view(&column)?)?)?;
            }
            Ok(sums)
        })
    }))
}

/// For each output, the four inputs around it and their weights.
fn cubic(resize: Resize, p: &Builder, align_corners: bool, ty: Type) -> [(Expr<'_>, Expr<'_>); 4] {
    let (before, fraction) = resize.split(resize.position(p, align_corners, ty));
    [-1, 0, 1, 2].map(|tap: i64| {
        let distance = (fraction - tap).abs();
        let weight = match tap {
            0 | 1 => ((SLOPE + 2.0) * distance - (SLOPE + 3.0)) * distance * distance + 1.0,
            _ => {
                ((SLOPE * distance - 5.0 * SLOPE) * distance + 8.0 * SLOPE) * distance - 4.0 * SLOPE
            }
        };
        ((before + tap).max(0).min(resize.inputs - 1), weight)
    })
}

fn sample(s: &mut Sampler<'_>, filter: Filter, rank: i64) -> Result<Vec<Value>> {
    let shape = s.shape(rank + 2..=rank + 2);
    let (size, scales) = sample_sizes(s, &shape);
    // An output that falls on an input may take its other neighbour from either side.
    let grad = s.tensor_in(&[&shape[..2], &size].concat(), -8.0..8.0)?;
    let align_corners = filter.interpolates().then(|| s.flag().into());
    Ok([values![grad, size, &shape[..]], Vec::from_iter(align_corners), scales].concat())
}
