//! Samples images at the points of a grid, whose coordinates run from -1 to 1.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction, Type};

use super::blocks::blocks;
use super::{check_operand, wide};
use crate::ops::batching::leading;
use crate::ops::definitions::core::gather;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor",
            plan,
            sample,
            Bound::Sums,
        )
        .means("Samples images at the coordinates in grid, with interpolation.")
        .batched(&[leading::folded]);
}

#[derive(Clone, Copy)]
enum Interpolation {
    Bilinear,
    Nearest,
    Bicubic,
}

#[derive(Clone, Copy)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

#[derive(Clone, Copy)]
struct Sampling {
    interpolation: Interpolation,
    padding: Padding,
    align_corners: bool,
}

impl Sampling {
    /// How many pixels along each dimension one point is made from.
    fn taps(self) -> i64 {
        match self.interpolation {
            Interpolation::Nearest => 1,
            Interpolation::Bilinear => 2,
            Interpolation::Bicubic => 4,
        }
    }

    /// How far the grid's -1 and 1 lie beyond the centres of the outermost pixels.
    fn margin(self) -> f64 {
        if self.align_corners { 0.0 } else { 0.5 }
    }

    /// The distance from the grid's -1 to its 1, in pixels.
    fn span(self, extent: i64) -> f64 {
        (extent - 1) as f64 + 2.0 * self.margin()
    }

    /// A position, brought into the image unless the padding is zeros. NaN goes to 0.
    fn padded(self, position: Expr<'_>, extent: i64) -> Expr<'_> {
        let inside = match self.padding {
            Padding::Zeros => return position,
            Padding::Border => position,
            Padding::Reflection => {
                let (period, distance) =
                    (2.0 * self.span(extent), (position + self.margin()).abs());
                let phase = distance - (distance / period).trunc() * period;
                phase.min(period - phase) - self.margin()
            }
        };
        inside.gt(0).select(inside.min(extent - 1), 0)
    }

    /// The pixel under a point's `tap` along one dimension, or -1 for none, and its weight.
    fn pixel<'p>(self, point: Expr<'p>, tap: Expr<'p>, extent: i64) -> (Expr<'p>, Expr<'p>) {
        let position = (point + 1.0) * (self.span(extent) / 2.0) - self.margin();
        let (pixel, weight) = match self.interpolation {
            Interpolation::Nearest => (self.padded(position, extent).round() + tap, point.like(1)),
            Interpolation::Bilinear => {
                let position = self.padded(position, extent);
                let fraction = position - position.floor();
                (position.floor() + tap, tap.select(fraction, 1.0 - fraction))
            }
            Interpolation::Bicubic => {
                let distance = (position - position.floor() - (tap - 1)).abs();
                (self.padded(position.floor() + (tap - 1), extent), cubic(distance))
            }
        };
        ((pixel.ge(0) & pixel.lt(extent)).select(pixel, -1).cast(Type::I64), weight)
    }
}

/// Keys' cubic convolution kernel, for a distance up to 2.
fn cubic(distance: Expr<'_>) -> Expr<'_> {
    const A: f64 = -0.75;
    let near = ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0;
    let far = ((A * distance - 5.0 * A) * distance + 8.0 * A) * distance - 4.0 * A;
    distance.le(1).select(near, far)
}

fn mode<T: Copy>(modes: [T; 3], code: i64, name: &str) -> Result<T> {
    let mode = usize::try_from(code).ok().and_then(|code| modes.get(code).copied());
    mode.ok_or_else(|| invalid!("{name} must be 0, 1 or 2, not {code}"))
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    use {Interpolation::*, Padding::*};
    let (input, grid, interpolation, padding, align_corners): (&Tensor, &Tensor, _, _, _) =
        args.unpack()?;
    let sampling = Sampling {
        interpolation: mode([Bilinear, Nearest, Bicubic], interpolation, "interpolation_mode")?,
        padding: mode([Zeros, Border, Reflection], padding, "padding_mode")?,
        align_corners,
    };
    let (&[batch, channels, height, width], &[_, rows, columns, _]) = (input.shape(), grid.shape())
    else {
        return Err(invalid!("input ({input:?}) and grid ({grid:?}) must have rank 4"));
    };
    DTypes::FLOATS.check(input.dtype(), "input")?;
    check_operand(grid, "grid", &[batch, rows, columns, 2], input.dtype())?;
    ensure!(height > 0 && width > 0, "input ({input:?}) has no pixels");
    let shape = [batch, channels, rows, columns];
    Ok(Plan::new([OutputMeta::new(&shape, input.dtype())?], move || {
        let output = Tensor::empty(input.device(), &shape, input.dtype())?;
        // With the channels last, one index fetches a run of memory.
        let pixels = input.permute(&[0, 2, 3, 1])?.contiguous()?;
        let cost = (channels + 3).saturating_mul(sampling.taps().pow(2));
        for block in blocks(input.device(), &[batch, rows, columns], cost) {
            let points = sample_at(&block.of(&pixels, [0])?, &block.of(grid, 0..)?, sampling)?;
            block.of_images(&output)?.copy_(&points.permute(&[0, 3, 1, 2])?)?;
        }
        Ok(output)
    }))
}

/// From pixels `[N, H, W, C]` and a grid `[N, rows, columns, 2]` to `[N, rows, columns, C]`.
fn sample_at(pixels: &Tensor, grid: &Tensor, sampling: Sampling) -> Result<Tensor> {
    let [batch, height, width, channels] = [0, 1, 2, 3].map(|dim| pixels.shape()[dim]);
    let (p, taps) = (Builder::new(pixels.device()), sampling.taps());
    let shape = [batch, taps, taps, grid.shape()[1], grid.shape()[2]];
    let pixel = |coordinate, dim, extent| {
        let points = grid.select(3, coordinate)?.unsqueeze(1)?.unsqueeze(1)?;
        Ok(sampling.pixel(p.load(&points), p.coordinate(&shape, dim), extent))
    };
    let ((y, y_weight), (x, x_weight)) = (pixel(1, 1, height)?, pixel(0, 2, width)?);
    let index = y.min(x).lt(0).select(-1, y * width + x);
    let [index, weights] =
        p.map_many([(index, DType::I64), (y_weight * x_weight, wide(pixels))])?;
    let index = index.reshape(&[batch, -1, 1])?.expand(&[-1, -1, channels])?;
    let taken = gather(&pixels.view(&[batch, -1, channels])?, &index)?;
    let terms =
        p.load(&taken.view(&[&shape[..], &[channels]].concat())?) * p.load(&weights.unsqueeze(-1)?);
    p.reduce(Reduction::Sum, terms, &[1, 2], false, pixels.dtype())
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dtype) = (s.shape(4..=4), s.dtype);
    let points = [shape[0], s.int(1..=shape[2] + 1), s.int(1..=shape[3] + 1), 2];
    // Sixty-fourths scale to pixels exactly, so the nearest one does not hang on a rounding.
    let grid = s.filled(&points, dtype, |s| (s.int(-128..=128) as f64 / 64.0).into())?;
    Ok(values![s.tensor_in(&shape, -8.0..8.0)?, grid, s.int(0..=2), s.int(0..=2), s.flag()])
}
