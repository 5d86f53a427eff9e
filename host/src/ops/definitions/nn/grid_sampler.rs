//! Samples images or volumes at the points of a grid, whose coordinates run from -1 to 1.

use opdock_base::layout::Dims;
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
            |args| plan(args, 2),
            |s| sample(s, 2),
            Bound::Sums,
        )
        .means("Samples images at the coordinates in grid, with interpolation.")
        .batched(&[leading::folded]);
    table
        .define(
            "grid_sampler_3d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor",
            |args| plan(args, 3),
            |s| sample(s, 3),
            Bound::Sums,
        )
        .means("Samples volumes at the coordinates in grid, with interpolation.")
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
pub(super) struct Sampling {
    interpolation: Interpolation,
    padding: Padding,
    align_corners: bool,
}

impl Sampling {
    /// With the shape of the result. `args` starts at `input`, which has `rank` spatial dimensions.
    pub(super) fn of(args: Args<'_>, rank: usize) -> Result<(Self, Dims)> {
        use {Interpolation::*, Padding::*};
        let (input, grid, interpolation, padding, align_corners): (&Tensor, &Tensor, _, _, _) =
            args.unpack()?;
        let sampling = Self {
            interpolation: mode([Bilinear, Nearest, Bicubic], interpolation, "interpolation_mode")?,
            padding: mode([Zeros, Border, Reflection], padding, "padding_mode")?,
            align_corners,
        };
        ensure!(
            input.rank() == rank + 2 && grid.rank() == rank + 2,
            "input ({input:?}) and grid ({grid:?}) must have rank {}",
            rank + 2
        );
        DTypes::FLOATS.check(input.dtype(), "input")?;
        let (shape, points) = (input.shape(), &grid.shape()[1..=rank]);
        check_operand(
            grid,
            "grid",
            &[&shape[..1], points, &[rank as i64]].concat(),
            input.dtype(),
        )?;
        ensure!(!shape[2..].contains(&0), "input ({input:?}) has no pixels");
        Ok((sampling, [&shape[..2], points].concat().into()))
    }

    /// The scratch for one point, where each of its pixels needs that much beside its index and weight.
    pub(super) fn cost(self, elements: i64, rank: usize) -> i64 {
        (elements + 3).saturating_mul(self.taps().pow(rank as u32))
    }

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

    /// A position, brought into the image unless the padding is zeros, and its slope. NaN goes to 0.
    fn padded(self, position: Expr<'_>, extent: i64) -> [Expr<'_>; 2] {
        let one = position.like(1);
        let (inside, slope) = match self.padding {
            Padding::Zeros => return [position, one],
            Padding::Border => (position, one),
            Padding::Reflection => {
                let (period, from_edge) = (2.0 * self.span(extent), position + self.margin());
                let phase = from_edge.abs() - (from_edge.abs() / period).trunc() * period;
                let is_mirrored = from_edge.lt(0) ^ phase.gt(period - phase);
                (phase.min(period - phase) - self.margin(), is_mirrored.select(-one, one))
            }
        };
        let is_free = inside.gt(0) & inside.lt(extent - 1);
        [inside.gt(0).select(inside.min(extent - 1), 0), is_free.select(slope, 0)]
    }

    /// The pixel under a point's `tap` along one dimension, or -1 for none, its weight, and the
    /// derivative of that by the point.
    fn pixel<'p>(self, point: Expr<'p>, tap: Expr<'p>, extent: i64) -> [Expr<'p>; 3] {
        let scale = self.span(extent) / 2.0;
        let position = (point + 1.0) * scale - self.margin();
        let (pixel, [weight, slope]) = match self.interpolation {
            Interpolation::Nearest => {
                (self.padded(position, extent)[0].round() + tap, [point.like(1), point.like(0)])
            }
            Interpolation::Bilinear => {
                let [position, slope] = self.padded(position, extent);
                let fraction = position - position.floor();
                (
                    position.floor() + tap,
                    [tap.select(fraction, 1.0 - fraction), tap.select(slope, -slope)],
                )
            }
            Interpolation::Bicubic => {
                let [weight, slope] = cubic((position - position.floor() - (tap - 1)).abs());
                let pixel = self.padded(position.floor() + (tap - 1), extent)[0];
                (pixel, [weight, tap.le(1).select(slope, -slope)])
            }
        };
        [(pixel.ge(0) & pixel.lt(extent)).select(pixel, -1).cast(Type::I64), weight, slope * scale]
    }
}

/// Keys' cubic convolution kernel and its slope, for a distance up to 2.
fn cubic(distance: Expr<'_>) -> [Expr<'_>; 2] {
    const A: f64 = -0.75;
    let near = ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0;
    let far = ((A * distance - 5.0 * A) * distance + 8.0 * A) * distance - 4.0 * A;
    let near_slope = (3.0 * (A + 2.0) * distance - 2.0 * (A + 3.0)) * distance;
    let far_slope = (3.0 * A * distance - 10.0 * A) * distance + 8.0 * A;
    [distance.le(1).select(near, far), distance.le(1).select(near_slope, far_slope)]
}

fn mode<T: Copy>(modes: [T; 3], code: i64, name: &str) -> Result<T> {
    let mode = usize::try_from(code).ok().and_then(|code| modes.get(code).copied());
    mode.ok_or_else(|| invalid!("{name} must be 0, 1 or 2, not {code}"))
}

/// The pixels that the points of a grid are made from, as `[N, taps for each dimension, points]`.
pub(super) struct Taps<'p> {
    /// Each pixel's row-major place in its image, or -1 for none.
    index: Tensor,
    pub(super) weights: Tensor,
    /// The derivatives of the weights by each of the grid's coordinates.
    pub(super) slopes: Vec<Expr<'p>>,
}

impl<'p> Taps<'p> {
    /// For images with those spatial extents.
    pub(super) fn new(
        p: &'p Builder,
        sampling: Sampling,
        grid: &Tensor,
        extents: &[i64],
    ) -> Result<Self> {
        let (rank, count) = (extents.len(), grid.size(0)?);
        let grid = grid.reshape(&[&[count], &vec![1; rank][..], &[-1, rank as i64]].concat())?;
        let shape = [&[count], &vec![sampling.taps(); rank][..], &[grid.size(-2)?]].concat();
        let along = |dim: usize| {
            // The grid's first coordinate is along the last dimension.
            let point = p.load(&grid.select(-1, (rank - 1 - dim) as i64)?);
            Ok(sampling.pixel(point, p.coordinate(&shape, dim as i64 + 1), extents[dim]))
        };
        let [mut index, mut weight, slope] = along(0)?;
        let mut slopes = vec![slope];
        for (dim, &extent) in extents.iter().enumerate().skip(1) {
            let [pixel, own, slope] = along(dim)?;
            index = index.min(pixel).lt(0).select(-1, index * extent + pixel);
            slopes =
                [weight * slope].into_iter().chain(slopes.iter().map(|&it| it * own)).collect();
            weight = weight * own;
        }
        let [index, weights] = p.map_many([(index, DType::I64), (weight, wide(&grid))])?;
        Ok(Self { index, weights, slopes })
    }

    /// The dimensions of the taps.
    pub(super) fn dims(&self) -> Dims {
        (1..self.index.rank() as i64 - 1).collect()
    }

    /// The index of a gather or scatter in pixels `[N, places, channels]`.
    pub(super) fn index_for(&self, channels: i64) -> Result<Tensor> {
        self.index.reshape(&[self.index.size(0)?, -1, 1])?.expand(&[-1, -1, channels])
    }

    /// The pixels themselves, with their channels as a last dimension.
    pub(super) fn read(&self, pixels: &Tensor) -> Result<Tensor> {
        let channels = pixels.size(2)?;
        gather(pixels, &self.index_for(channels)?)?
            .view(&[self.index.shape(), &[channels]].concat())
    }
}

/// `[N, places, channels]`. With the channels last, one index fetches a run of memory.
pub(super) fn channels_last(images: &Tensor) -> Result<Tensor> {
    let shape = images.shape();
    let moved = images.move_dim(1, images.rank() - 1)?.contiguous()?;
    moved.view(&[shape[0], shape[2..].iter().product(), shape[1]])
}

fn plan(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (input, grid): (&Tensor, &Tensor) = args.unpack()?;
    let (sampling, shape) = Sampling::of(args, rank)?;
    Ok(Plan::new([OutputMeta::new(&shape, input.dtype())?], move || {
        let (output, pixels) =
            (Tensor::empty(args.device, &shape, input.dtype())?, channels_last(input)?);
        for block in blocks(args.device, &grid.shape()[..=rank], sampling.cost(shape[1], rank)) {
            let p = Builder::new(args.device);
            let taps = Taps::new(&p, sampling, &block.of(grid, 0..)?, &input.shape()[2..])?;
            let terms = p.load(&taps.read(&block.of(&pixels, [0])?)?)
                * p.load(&taps.weights.unsqueeze(-1)?);
            let points = p.reduce(Reduction::Sum, terms, &taps.dims(), false, input.dtype())?;
            let points = points.view(&[&block.shape()[..], &shape[1..2]].concat())?;
            block.of_images(&output)?.copy_(&points.move_dim(rank + 1, 1)?)?;
        }
        Ok(output)
    }))
}

pub(super) fn sample(s: &mut Sampler<'_>, rank: usize) -> Result<Vec<Value>> {
    let (shape, dtype) = (s.shape(rank as i64 + 2..=rank as i64 + 2), s.dtype);
    let points = Vec::from_iter(shape[2..].iter().map(|&extent| s.int(1..=extent + 1)));
    // Sixty-fourths scale to pixels exactly, so the nearest one does not hang on a rounding.
    let grid = [&shape[..1], &points, &[rank as i64]].concat();
    let grid = s.filled(&grid, dtype, |s| (s.int(-128..=128) as f64 / 64.0).into())?;
    Ok(values![s.tensor_in(&shape, -8.0..8.0)?, grid, s.int(0..=2), s.int(0..=2), s.flag()])
}
