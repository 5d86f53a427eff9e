//! `convolution` and `convolution_backward` in f32.
//!
//! Any two of a plain convolution's input, weight and output give the third. A transposed
//! convolution is the plain one from its output to its input, run backwards.

mod dense;
mod depthwise;
mod matrix;
mod stencil;

use opdock_plugin::Result;

use self::stencil::Stencil;
use super::grid::first;
use super::window::{CHUNK, Window};
use super::{Call, Tensor};
use crate::buffer::Shared;
use crate::device::Cpu;
use crate::pool::Work;

/// A plain convolution from `[images, groups, channels, inputs]` to `[images, groups, filters,
/// outputs]`, with a weight of `[groups, filters, channels, taps]`.
struct Convolution<'a> {
    cpu: &'a Cpu,
    window: Window,
    images: usize,
    groups: usize,
    channels: usize,
    filters: usize,
}

/// A result of a [`Convolution`], with the shape that it has there. Nothing else touches it.
type Target = Shared<f32>;

fn elements<'a>(tensor: &Tensor<'a>) -> Result<&'a [f32]> {
    // SAFETY: a kernel's argument is contiguous, and nothing writes it during the call.
    Ok(unsafe { first(tensor)?.slice(0..tensor.numel()) })
}

fn scratch(call: &Call<'_>, elements: usize) -> Result<Target> {
    Ok(Shared::new(call.context.scratch(elements * size_of::<f32>())?.start().cast()))
}

pub(super) fn forward(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let [input, weight] = [call.arguments.tensor(0)?, call.arguments.tensor(1)?];
    let (output, bias) = (call.outputs.tensor(0)?, call.arguments.optional_tensor(2)?);
    let (plain, transposed) = Convolution::new(cpu, call, [&input, &weight, &output], 3)?;
    let bias = bias.as_ref().map(elements).transpose()?;
    let product = if transposed { Convolution::adjoint } else { Convolution::apply };
    product(&plain, call, elements(&input)?, elements(&weight)?, bias, first(&output)?)
}

pub(super) fn backward(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let [grad, input, weight] = [0, 1, 2].map(|index| call.arguments.tensor(index));
    let (grad, input, weight) = (grad?, input?, weight?);
    let (plain, transposed) = Convolution::new(cpu, call, [&input, &weight, &grad], 4)?;
    let (channels, grad) = (grad.shape[1] as usize, elements(&grad)?);
    if let Some(target) = call.outputs.optional_tensor(1)? {
        let input = elements(&input)?;
        let (input, output) = if transposed { (grad, input) } else { (input, grad) };
        plain.weight_gradient(call, input, output, first(&target)?)?;
    }
    if let Some(target) = call.outputs.optional_tensor(2)? {
        plain.bias_gradient(grad, channels, first(&target)?);
    }
    // This comes last, since the next layer wants it in the cache.
    if let Some(target) = call.outputs.optional_tensor(0)? {
        let product = if transposed { Convolution::apply } else { Convolution::adjoint };
        product(&plain, call, grad, elements(&weight)?, None, first(&target)?)?;
    }
    Ok(())
}

impl<'a> Convolution<'a> {
    /// From the call's arguments that begin with `stride`, and whether that is transposed.
    fn new(
        cpu: &'a Cpu,
        call: &Call<'_>,
        [input, weight, output]: [&Tensor<'_>; 3],
        stride: usize,
    ) -> Result<(Self, bool)> {
        let list = |after| call.arguments.integers(stride + after);
        let transposed = call.arguments.flag(stride + 3)?;
        let groups = call.arguments.integer(stride + 5)? as usize;
        let ends = if transposed { [output, input] } else { [input, output] };
        let kernel = &weight.shape[2..];
        let window = Window::new(kernel.len(), ends, [kernel, list(0)?, list(1)?, list(2)?])?;
        let (filters, channels) = (weight.shape[0] as usize / groups, weight.shape[1] as usize);
        let images = input.shape[0] as usize;
        Ok((Self { cpu, window, images, groups, channels, filters }, transposed))
    }

    /// What a depthwise convolution needs to go its own way.
    fn stencil(&self, backwards: bool) -> Option<Stencil> {
        let is_depthwise = (self.channels, self.filters) == (1, 1);
        is_depthwise.then(|| Stencil::new(&self.window, backwards)).flatten()
    }

    /// Of each of the three products.
    fn work(&self) -> Work {
        let columns = self.images * self.groups * self.window.outputs();
        Work::picoseconds(columns, self.channels * self.window.taps() * (20 * self.filters + 60))
    }

    fn apply(
        &self,
        call: &Call<'_>,
        input: &[f32],
        weight: &[f32],
        bias: Option<&[f32]>,
        output: Target,
    ) -> Result<()> {
        match self.stencil(false) {
            Some(stencil) => depthwise::slide(self, call, &stencil, [input, weight], bias, output),
            None => dense::apply(self, call, input, weight, bias, output),
        }
    }

    /// What `output` sends back to the input, plus a bias for each of its channels.
    fn adjoint(
        &self,
        call: &Call<'_>,
        output: &[f32],
        weight: &[f32],
        bias: Option<&[f32]>,
        input: Target,
    ) -> Result<()> {
        match self.stencil(true) {
            Some(stencil) => depthwise::slide(self, call, &stencil, [output, weight], bias, input),
            None => dense::adjoint(self, call, output, weight, bias, input),
        }
    }

    fn weight_gradient(
        &self,
        call: &Call<'_>,
        input: &[f32],
        output: &[f32],
        weight: Target,
    ) -> Result<()> {
        match self.stencil(false) {
            Some(stencil) => {
                depthwise::weight_gradient(self, call, &stencil, [input, output], weight)
            }
            None => dense::weight_gradient(self, call, input, output, weight),
        }
    }

    /// The sum of each channel of `grad`.
    fn bias_gradient(&self, grad: &[f32], channels: usize, bias: Target) {
        let plane = grad.len() / self.images / channels;
        self.cpu.pool.split(channels, Work::picoseconds(grad.len(), 100), |own| {
            for channel in own {
                let planes = grad.chunks_exact(plane).skip(channel).step_by(channels);
                let total: f64 = planes.flat_map(|plane| plane.chunks(64 * CHUNK)).map(sum).sum();
                // SAFETY: each task has its own channels.
                unsafe { *bias.at(channel) = total as f32 };
            }
        });
    }
}

/// The sum of a few thousand terms at most.
#[inline(always)]
fn sum(terms: &[f32]) -> f64 {
    let ((chunks, rest), mut sums) = (terms.as_chunks::<CHUNK>(), [0.0; CHUNK]);
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, term)| *sum += term);
    }
    sums.iter().chain(rest).map(|&sum| f64::from(sum)).sum()
}
