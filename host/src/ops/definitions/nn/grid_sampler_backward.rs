//! The gradients of sampling at a grid: the images' by the weights, and the grid's by their slopes.

use opdock_base::ensure;

use super::blocks::blocks;
use super::grid_sampler::{Sampling, Taps, channels_last, sample};
use super::{check_operand, wide};
use crate::ops::definitions::core::scatter;
use crate::ops::program::{Builder, Reduction};
use crate::ops::sample::values;
use crate::ops::value::read;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table.define(
        "grid_sampler_2d_backward(Tensor grad_output, Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners, bool[2] output_mask) -> (Tensor, Tensor)",
        |args| plan(args, 2),
        |s| sample_backward(s, 2),
        Bound::Sums,
    );
    table.define(
        "grid_sampler_3d_backward(Tensor grad_output, Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners, bool[2] output_mask) -> (Tensor, Tensor)",
        |args| plan(args, 3),
        |s| sample_backward(s, 3),
        Bound::Sums,
    );
}

fn plan(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (grad, input, grid): (&Tensor, &Tensor, &Tensor) = args.unpack()?;
    let (sampling, shape) = Sampling::of(args.skip(1), rank)?;
    let (dtype, mask) = (input.dtype(), read::<Vec<bool>>(args.values, 6)?);
    check_operand(grad, "grad_output", &shape, dtype)?;
    ensure!(mask.len() == 2, "output_mask {mask:?} must have two flags");
    // ATen gives the grid's gradient whether it is asked for or not.
    let for_input =
        if mask[0] { OutputMeta::new(input.shape(), dtype)? } else { OutputMeta::Absent };
    Ok(Plan::new([for_input, OutputMeta::new(grid.shape(), dtype)?], move || {
        let (device, pixels, channels) = (args.device, channels_last(input)?, shape[1]);
        let sums =
            mask[0].then(|| Tensor::zeros(device, pixels.shape(), wide(input))).transpose()?;
        let grid_grad = Tensor::empty(device, grid.shape(), dtype)?;
        let cost = sampling.cost(2 * channels + 2 * rank as i64, rank);
        for block in blocks(device, &grid.shape()[..=rank], cost) {
            let p = Builder::new(device);
            let taps = Taps::new(&p, sampling, &block.of(grid, 0..)?, &input.shape()[2..])?;
            let (count, points) = (block.shape()[0], block.shape()[1..].iter().product());
            let grad = block.of_images(grad)?.move_dim(1, rank + 1)?.contiguous()?;
            let grad =
                p.load(&grad.view(&[&[count], &vec![1; rank][..], &[points, channels]].concat())?);
            if let Some(sums) = &sums {
                let terms = p.map(grad * p.load(&taps.weights.unsqueeze(-1)?), sums.dtype())?;
                let index = taps.index_for(channels)?;
                scatter(
                    &block.of(sums, [0])?,
                    &index,
                    &terms.reshape(index.shape())?,
                    Some(Reduction::Sum),
                )?;
            }
            let products = grad * p.load(&taps.read(&block.of(&pixels, [0])?)?);
            let pull = p.load(&p.reduce(Reduction::Sum, products, &[-1], false, wide(input))?);
            for (coordinate, &slope) in (0..).zip(&taps.slopes) {
                let total =
                    p.reduce(Reduction::Sum, pull * slope, &taps.dims(), false, wide(input))?;
                block
                    .of(&grid_grad, 0..)?
                    .select(-1, coordinate)?
                    .copy_(&total.view(&block.shape())?)?;
            }
        }
        let input_grad = sums.map(|sums| sums.transpose(1, 2)?.reshape(input.shape()));
        Ok((input_grad.transpose()?, grid_grad))
    }))
}

fn sample_backward(s: &mut Sampler<'_>, rank: usize) -> Result<Vec<Value>> {
    let forward = sample(s, rank)?;
    let (input, grid): (&Tensor, &Tensor) = (read(&forward, 0)?, read(&forward, 1)?);
    let grad = s.tensor_in(&[&input.shape()[..2], &grid.shape()[1..=rank]].concat(), -8.0..8.0)?;
    Ok([values![grad], forward, values![[s.flag(), true]]].concat())
}
