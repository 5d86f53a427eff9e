//! A convolution with very small groups, as programs that read the windows where they lie.
//!
//! The terms of each product have the shape `[N, groups, filters, channels, taps..., outputs...]`.

use opdock_base::layout::Dims;
use opdock_plugin::Reduction;

use super::products::Convolution;
use crate::ops::program::Builder;
use crate::{Result, Tensor};

pub(super) fn apply_into(
    c: &Convolution,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let row: Dims = [3].into_iter().chain(c.window.tap_dims()).collect();
    for piece in c.window.pieces(input) {
        let p = Builder::new(input.device());
        let windows = for_every_filter(c, &piece.window.unfold(input, 0)?)?;
        let taps = for_every_output(c, &c.window.crop(weight, &piece.taps)?)?;
        let mut sum = (p.load(&windows) * p.load(&taps)).over_row(Reduction::Sum);
        if let Some(bias) = bias {
            let bias = bias.view(&c.window.shape(&[-1, 1], |_| 1))?;
            sum = sum + p.load(&for_every_output(c, &bias)?);
        }
        p.store_rows(&row, &[(sum, &for_every_channel(c, &piece.of_outputs(output)?)?)])?;
    }
    Ok(())
}

/// Adds what `output` sends back to `input`. Each group has one filter.
pub(super) fn fold(
    c: &Convolution,
    output: &Tensor,
    weight: &Tensor,
    input: &Tensor,
) -> Result<()> {
    let output = for_every_channel(c, &c.window.for_every_tap(output)?)?;
    c.window.fold(&for_every_filter(c, input)?, &[&output, &for_every_output(c, weight)?])
}

/// As `[groups, filters, channels, taps...]`.
pub(super) fn weight_gradient(c: &Convolution, input: &Tensor, output: &Tensor) -> Result<Tensor> {
    let p = Builder::new(input.device());
    let windows = for_every_filter(c, &c.window.unfold(input, 0)?)?;
    let terms = p.load(&windows) * p.load(&for_every_channel(c, &c.window.for_every_tap(output)?)?);
    let positions: Dims = (-(c.window.rank() as i64)..=0).collect();
    p.reduce(Reduction::Sum, terms, &positions, false, input.dtype())
}

/// `[N, C, ...]` as `[N, groups, 1, channels, ...]`.
fn for_every_filter(c: &Convolution, input: &Tensor) -> Result<Tensor> {
    c.grouped(input, 1)?.unsqueeze(2)
}

/// `[N, M, ...]` as `[N, groups, filters, 1, ...]`.
fn for_every_channel(c: &Convolution, output: &Tensor) -> Result<Tensor> {
    c.grouped(output, 1)?.unsqueeze(3)
}

/// `[M, channels, taps...]` as `[groups, filters, channels, taps..., 1...]`.
fn for_every_output(c: &Convolution, weight: &Tensor) -> Result<Tensor> {
    c.grouped(&weight.view(&c.window.shape(weight.shape(), |_| 1))?, 0)
}
