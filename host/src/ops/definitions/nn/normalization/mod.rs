//! Layer, group and batch normalization, which differ in the dimensions that they average over.

mod batch;
mod group;
mod layer;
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

struct Moments<'p> {
    /// The plain sum over the count.
    estimate: Expr<'p>,
    /// More accurate, but NaN if an element is infinite.
    mean: Expr<'p>,
    /// The biased one.
    variance: Expr<'p>,
}

/// Each has the input's rank, with extent 1 along the averaged dimensions.
struct Statistics {
    mean: Tensor,
    /// The reciprocal of the standard deviation.
    rstd: Tensor,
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

    /// The squares are taken around a first estimate of the mean, so they do not cancel. The
    /// deviations' own mean then corrects both for that estimate's rounding.
    fn moments<'p>(&self, p: &'p Builder) -> Result<Moments<'p>> {
        let (x, count, wide) = (p.load(&self.input), self.count() as f64, wide(&self.input));
        let sum = p.reduce(Reduction::Sum, x, &self.averaged, true, wide)?;
        let estimate = p.load(&sum.div(count.max(1.0))?);
        let deviation = x - estimate;
        let terms = [deviation, deviation * deviation].map(|term| (Reduction::Sum, term, wide));
        let sums = p.reduce_many(terms, &self.averaged, true)?;
        let [error, square] = sums.map(|sum| p.load(&sum));
        let error = error / count.max(1.0);
        let variance = (square / count - error * error).max(0);
        Ok(Moments { estimate, mean: estimate + error, variance })
    }

    fn statistics(&self, eps: f64) -> Result<Statistics> {
        let (p, wide) = (Builder::new(self.input.device()), wide(&self.input));
        let Moments { mean, variance, .. } = self.moments(&p)?;
        let [mean, rstd] = p.map_many([(mean, wide), (1.0 / (variance + eps).sqrt(), wide)])?;
        Ok(Statistics { mean, rstd })
    }

    /// The statistics that a forward pass returned.
    fn saved(&self, mean: &Tensor, rstd: &Tensor) -> Result<Statistics> {
        let dims = &self.averaged;
        Ok(Statistics { mean: self.along(dims, mean)?, rstd: self.along(dims, rstd)? })
    }

    fn standardized<'p>(&self, p: &'p Builder, statistics: &Statistics) -> Expr<'p> {
        (p.load(&self.input) - p.load(&statistics.mean)) * p.load(&statistics.rstd)
    }

    /// A weight's or bias's elements, or else `absent`.
    fn parameter<'p>(
        &self,
        p: &'p Builder,
        tensor: Option<&Tensor>,
        absent: f64,
    ) -> Result<Expr<'p>> {
        Ok(match tensor {
            Some(tensor) => p.load(&self.along(&self.shared, tensor)?),
            None => p.number(absent, self.input.dtype().loads_as()),
        })
    }

    fn forward(
        &self,
        statistics: &Statistics,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let p = &Builder::new(self.input.device());
        let scaled = self.standardized(p, statistics) * self.parameter(p, weight, 1.0)?;
        p.map(scaled + self.parameter(p, bias, 0.0)?, self.input.dtype())
    }

    /// The gradient of the input, from which the statistics were taken.
    fn input_gradient(
        &self,
        grad: &Tensor,
        statistics: &Statistics,
        weight: Option<&Tensor>,
    ) -> Result<Tensor> {
        let p = &Builder::new(grad.device());
        let (x, g) =
            (self.standardized(p, statistics), p.load(grad) * self.parameter(p, weight, 1.0)?);
        let terms = [g, g * x].map(|term| (Reduction::Sum, term, wide(grad)));
        let [offset, slope] = p.reduce_many(terms, &self.averaged, true)?.map(|sum| p.load(&sum));
        let explained = (offset + slope * x) * (self.count() as f64).recip();
        p.map((g - explained) * p.load(&statistics.rstd), grad.dtype())
    }

    /// The gradients of the weight and the bias in that shape, unless neither is `wanted`.
    fn parameter_gradients(
        &self,
        grad: &Tensor,
        statistics: &Statistics,
        shape: &[i64],
        wanted: [bool; 3],
    ) -> Result<[Option<Tensor>; 2]> {
        if !wanted[1] && !wanted[2] {
            return Ok([None, None]);
        }
        let p = &Builder::new(grad.device());
        let (x, g) = (self.standardized(p, statistics), p.load(grad));
        let terms = [g * x, g].map(|term| (Reduction::Sum, term, wide(grad)));
        let [weight, bias] = p.reduce_many(terms, &self.shared, true)?;
        Ok([Some(weight.view(shape)?), Some(bias.view(shape)?)])
    }
}
