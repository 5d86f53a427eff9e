//! The three products of a convolution: any two of its input, weight and output give the third.
//!
//! Each is [`dense`](super::dense) or [`depthwise`](super::depthwise). The way back to the input is
//! a convolution too, for each phase, with the weight turned round.

use opdock_base::layout::{Dims, Layout};

use super::{dense, depthwise};
use crate::ops::definitions::nn::window::{Phase, Window};
use crate::ops::definitions::nn::{take, wide};
use crate::ops::program::Builder;
use crate::{DType, MemoryFormat, Result, Tensor};

/// A group with at most this many pairs of a channel and a filter is too small for a matrix product.
const FEW_PAIRS: i64 = 4;

/// With this many filters for each channel, as in a network's first layer, unfolding the output
/// moves more than folding the input does.
const FOLDING_RATIO: i64 = 4;

/// From an input `[N, C, inputs...]` and a weight `[M, C / groups, taps...]` to an output
/// `[N, M, outputs...]`. All three have elements. A bias has one for each channel of the result.
pub(super) struct Convolution {
    pub(super) window: Window,
    pub(super) groups: i64,
    /// Of the results.
    pub(super) format: MemoryFormat,
}

impl Convolution {
    /// The output, plus a bias.
    pub(super) fn apply(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let filters = weight.shape()[0];
        if !self.is_depthwise(input.shape()[1], filters)
            && dense::is_one_product(self, input, filters)
        {
            return dense::apply(self, input, weight, bias);
        }
        let shape = self.window.shape(&[input.shape()[0], filters], |axis| axis.output);
        let output = self.allocate(input, &shape, input.dtype())?;
        self.apply_into(input, weight, bias, &output).map(|()| output)
    }

    fn apply_into(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        output: &Tensor,
    ) -> Result<()> {
        match self.is_depthwise(input.shape()[1], output.shape()[1]) {
            true => depthwise::apply_into(self, input, weight, bias, output),
            false => dense::apply_into(self, input, weight, bias, output),
        }
    }

    /// What `output` sends back to the input, plus a bias.
    pub(super) fn adjoint(
        &self,
        output: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (filters, channels) = (weight.shape()[0], weight.shape()[1] * self.groups);
        let shape = self.window.shape(&[output.shape()[0], channels], |axis| axis.input);
        let start_from_bias = |input: &Tensor| match bias {
            Some(bias) => input.copy_(&bias.view(&self.window.shape(&[-1], |_| 1))?),
            None => input.zero_(),
        };
        let unfolds_more = filters >= FOLDING_RATIO * channels
            && self.window.0.iter().any(|axis| axis.kernel > 1)
            && !self.is_depthwise(filters, channels);
        let Some(phases) = self.window.phases().filter(|_| !unfolds_more) else {
            let input = self.allocate(output, &shape, wide(output))?;
            start_from_bias(&input)?;
            return match filters == self.groups {
                true => depthwise::fold(self, output, weight, &input).map(|()| input),
                false => dense::fold(self, output, weight, &input).map(|()| input),
            };
        };
        let of = |phase: &Phase| Self { window: phase.window.clone(), ..*self };
        if let ([whole], false) = (&phases[..], self.window.0.iter().any(|axis| axis.stride > 1)) {
            return of(whole).apply(output, &self.turned(weight, whole)?, bias);
        }
        let input = self.allocate(output, &shape, output.dtype())?;
        if self.window.skips_phases() {
            start_from_bias(&input)?;
        }
        for phase in &phases {
            let weight = self.turned(weight, phase)?;
            of(phase).apply_into(output, &weight, bias, &phase.of_inputs(&input)?)?;
        }
        Ok(input)
    }

    /// The gradient of the weight, given the input and the gradient of the output.
    pub(super) fn weight_gradient(&self, input: &Tensor, output: &Tensor) -> Result<Tensor> {
        let (channels, filters) = (input.shape()[1], output.shape()[1]);
        let sums = match self.is_depthwise(channels, filters) {
            true => depthwise::weight_gradient(self, input, output)?,
            false => dense::weight_gradient(self, input, output)?,
        };
        sums.reshape(&self.window.shape(&[filters, channels / self.groups], |axis| axis.kernel))
    }

    /// Whether the matrices would be so thin that making them takes longer than the arithmetic.
    fn is_depthwise(&self, channels: i64, filters: i64) -> bool {
        let (channels, filters) = (channels / self.groups, filters / self.groups);
        filters == 1 || channels.saturating_mul(filters) <= FEW_PAIRS
    }

    /// The weight of a phase's convolution: `[C, M / groups, taps...]`, with that phase's taps.
    fn turned(&self, weight: &Tensor, phase: &Phase) -> Result<Tensor> {
        // `[groups, filters, taps, channels]`, which a gather leaves in the order of a matrix.
        let depth = weight.shape()[1];
        let mut taps =
            weight.reshape(&[self.groups, weight.shape()[0] / self.groups, depth, -1])?;
        taps = taps.transpose(2, 3)?;
        let kernel = phase.window.shape(&[], |axis| axis.kernel);
        if taps.shape()[2] > 1 {
            let whole = Layout::contiguous(&weight.shape()[2..])?;
            let axes = phase.taps.iter().zip(whole.strides());
            let first = axes.clone().map(|(taps, stride)| taps.first * stride).sum();
            let steps: Dims = axes.map(|(taps, stride)| taps.step * stride).collect();
            let p = Builder::new(weight.device());
            let index = p.map(p.position(&kernel, &steps, first), DType::I64)?;
            taps = take(&taps, 2, &index.view(&[-1])?)?;
        }
        taps.move_dim(3, 1)?.reshape(&[&[self.groups * depth, -1], &kernel[..]].concat())
    }

    fn allocate(&self, like: &Tensor, shape: &[i64], dtype: DType) -> Result<Tensor> {
        Tensor::allocate(like.device(), Layout::in_format(shape, self.format)?, dtype)
    }

    /// `tensor` with its dimension `dim`, which counts channels or filters, as `[groups, each]`.
    pub(super) fn grouped(&self, tensor: &Tensor, dim: usize) -> Result<Tensor> {
        let (before, after) = (&tensor.shape()[..dim], &tensor.shape()[dim + 1..]);
        tensor.view(&[before, &[self.groups, -1], after].concat())
    }
}
