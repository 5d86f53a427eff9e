//! Layer, group, batch and RMS normalization, which differ in the dimensions that they average over.
//! Each pass is one row program, whose rows are those dimensions.

mod batch;
mod group;
mod layer;
mod rms;
mod weight;

use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::{check_operand, wide};
use crate::ops::Table;
use crate::ops::program::{Builder, Expr};
use crate::{Result, Tensor};

pub(super) fn define(table: &mut Table) {
    layer::define(table);
    group::define(table);
    batch::define(table);
    rms::define(table);
    weight::define(table);
}

/// The one dtype of the parameters and statistics: the input's, or f32 beside f16 and bf16.
fn parameter_dtype(
    input: &Tensor,
    shape: &[i64],
    parameters: &[(&str, Option<&Tensor>)],
) -> Result<DType> {
    DTypes::FLOATS.check(input.dtype(), "input")?;
    let mut given = parameters.iter().filter_map(|&(name, tensor)| Some((name, tensor?)));
    let first = given.clone().next().map(|(_, tensor)| tensor.dtype());
    let dtype = first.filter(|&dtype| dtype == wide(input)).unwrap_or(input.dtype());
    given.try_for_each(|(name, tensor)| check_operand(tensor, name, shape, dtype)).map(|()| dtype)
}

/// An input, and how it is normalized.
struct Normalization {
    input: Tensor,
    /// The dimensions that one mean is taken over.
    averaged: Dims,
    /// The dimensions that one weight is shared along.
    shared: Dims,
}

/// The mean of a row that is too long for a driver is first estimated from this part of it, which
/// saves a pass. The estimate is then off by at most 4 deviations, so the variance loses at most 4 bits.
const SAMPLE_FRACTION: i64 = 16;

/// Shorter rows are not worth the launch that sampling takes.
const LEAST_SAMPLED: i64 = 1 << 12;

struct Moments<'p> {
    mean: Expr<'p>,
    /// The biased one.
    variance: Expr<'p>,
}

/// The values that standardize a row.
#[derive(Clone, Copy)]
struct Statistics<'p> {
    mean: Expr<'p>,
    /// The reciprocal of the standard deviation.
    rstd: Expr<'p>,
}

/// An input, loaded by a builder.
struct Loaded<'p> {
    of: &'p Normalization,
    p: &'p Builder,
    x: Expr<'p>,
}

impl Normalization {
    /// The number of elements under one mean.
    fn count(&self) -> i64 {
        self.averaged.iter().map(|&dim| self.input.shape()[dim as usize]).product()
    }

    /// A parameter or statistic, shaped to broadcast along `dims` of the input.
    fn along(&self, dims: &[i64], tensor: &Tensor) -> Result<Tensor> {
        let mut shape = Dims::from_slice(self.input.shape());
        dims.iter().for_each(|&dim| shape[dim as usize] = 1);
        tensor.reshape(&shape)
    }

    fn load<'p>(&'p self, p: &'p Builder) -> Loaded<'p> {
        Loaded { of: self, p, x: p.load(&self.input) }
    }

    /// The first elements of each row, if reading those is cheaper than a pass of the row program.
    fn sample(&self) -> Result<Option<Tensor>> {
        let (count, programs) = (self.count(), self.input.device().claims().programs());
        if count < LEAST_SAMPLED || programs.is_some_and(|claim| claim.holds_row(count)) {
            return Ok(None);
        }
        let extent = |dim: i64| self.input.shape()[dim as usize];
        let mut dims = self.averaged.iter().copied();
        let Some(dim) = dims.find(|&dim| extent(dim) >= SAMPLE_FRACTION) else { return Ok(None) };
        let length = (extent(dim) + SAMPLE_FRACTION - 1) / SAMPLE_FRACTION;
        self.input.narrow(dim, 0, length).map(Some)
    }

    /// The output, the mean and the reciprocal deviation of layer or group normalization.
    fn forward(
        &self,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f64,
        saved: DType,
    ) -> Result<[Tensor; 3]> {
        let p = &Builder::new(self.input.device());
        let input = self.load(p);
        let Moments { mean, variance } = input.moments()?;
        // In ATen a row with an infinity has no mean.
        let mean = mean.abs().eq(f64::INFINITY).select(f64::NAN, mean);
        let rstd = 1.0 / (variance + eps).sqrt();
        let output = input.normalized(Statistics { mean, rstd }, weight, bias)?;
        p.map_rows(&self.averaged, [(output, self.input.dtype()), (mean, saved), (rstd, saved)])
    }

    /// The `wanted` gradients of the input, the weight and the bias, the last two in that shape. The
    /// statistics were taken from the input.
    fn backward(
        &self,
        grad: &Tensor,
        [mean, rstd]: [&Tensor; 2],
        weight: Option<&Tensor>,
        shape: &[i64],
        wanted: [bool; 3],
    ) -> Result<Gradients> {
        let p = &Builder::new(grad.device());
        let (input, g) = (self.load(p), p.load(grad));
        let statistics = input.saved(mean, rstd)?;
        let (x, weight) = (input.standardized(statistics), input.parameter(weight, 1.0)?);
        let share = (self.count() as f64).recip();
        if self.averaged == self.shared && wanted[0] {
            // With one weight for each row, the sums that the input's gradient needs are theirs.
            let [of_bias, of_weight] = [g, g * x].map(|term| term.over_row(Reduction::Sum));
            let of_input =
                (g - of_bias * share - x * (of_weight * share)) * (statistics.rstd * weight);
            let values = [(of_input, grad.dtype()), (of_weight, wide(grad)), (of_bias, wide(grad))];
            let [of_input, of_weight, of_bias] = p.map_rows(&self.averaged, values)?;
            return Ok((Some(of_input), Some(of_weight.view(shape)?), Some(of_bias.view(shape)?)));
        }
        let of_input = wanted[0].then(|| {
            let g = g * weight;
            let [offset, slope] = [g, g * x].map(|term| term.over_row(Reduction::Sum) * share);
            let of_input = (g - offset - x * slope) * statistics.rstd;
            p.map_rows(&self.averaged, [(of_input, grad.dtype())]).map(|[of_input]| of_input)
        });
        let (of_input, [of_weight, of_bias]) =
            (of_input.transpose()?, input.parameter_gradients(g, statistics, shape, wanted)?);
        Ok((of_input, of_weight, of_bias))
    }
}

/// Those of the input, the weight and the bias.
type Gradients = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

impl<'p> Loaded<'p> {
    /// The squares are taken around a first estimate of the mean, so they do not cancel. The
    /// deviations' own mean then corrects both for that estimate's error.
    fn moments(&self) -> Result<Moments<'p>> {
        let Self { of, p, x } = *self;
        let count = of.count() as f64;
        let estimate = match of.sample()? {
            Some(sample) => {
                let sums =
                    p.reduce(Reduction::Sum, p.load(&sample), &of.averaged, true, wide(&sample))?;
                p.load(&sums) * (sums.numel() as f64 / sample.numel().max(1) as f64)
            }
            None => x.over_row(Reduction::Sum) / count.max(1.0),
        };
        let estimate = estimate.abs().lt(f64::INFINITY).select(estimate, 0);
        let deviation = x - estimate;
        let error = deviation.over_row(Reduction::Sum) / count.max(1.0);
        let square = (deviation * deviation).over_row(Reduction::Sum) / count;
        Ok(Moments { mean: estimate + error, variance: (square - error * error).max(0) })
    }

    /// The statistics that a forward pass returned.
    fn saved(&self, mean: &Tensor, rstd: &Tensor) -> Result<Statistics<'p>> {
        let load = |tensor| self.of.along(&self.of.averaged, tensor).map(|it| self.p.load(&it));
        Ok(Statistics { mean: load(mean)?, rstd: load(rstd)? })
    }

    fn standardized(&self, Statistics { mean, rstd }: Statistics<'p>) -> Expr<'p> {
        (self.x - mean) * rstd
    }

    /// A weight's or bias's elements, or else `absent`.
    fn parameter(&self, tensor: Option<&Tensor>, absent: f64) -> Result<Expr<'p>> {
        Ok(match tensor {
            Some(tensor) => self.p.load(&self.of.along(&self.of.shared, tensor)?),
            None => self.p.number(absent, self.x.ty()),
        })
    }

    fn normalized(
        &self,
        statistics: Statistics<'p>,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
    ) -> Result<Expr<'p>> {
        Ok(self.standardized(statistics) * self.parameter(weight, 1.0)?
            + self.parameter(bias, 0.0)?)
    }

    /// The gradients of the weight and the bias in that shape, unless neither is `wanted`.
    fn parameter_gradients(
        &self,
        grad: Expr<'p>,
        statistics: Statistics<'p>,
        shape: &[i64],
        wanted: [bool; 3],
    ) -> Result<[Option<Tensor>; 2]> {
        if !wanted[1] && !wanted[2] {
            return Ok([None, None]);
        }
        let terms = [grad * self.standardized(statistics), grad];
        let terms = terms.map(|term| (Reduction::Sum, term, self.x.ty().dtype()));
        let [weight, bias] = self.p.reduce_many(terms, &self.of.shared, true)?;
        Ok([Some(weight.view(shape)?), Some(bias.view(shape)?)])
    }
}
