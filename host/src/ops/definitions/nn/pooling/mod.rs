//! Pooling over two or three dimensions, and its backward passes.

mod adaptive;
mod adaptive_max;
mod average;
mod max;

use opdock_base::ensure;
use opdock_base::layout::{self, Dims};

use super::image_spec;
use super::window::{Settings, Window};
use crate::ops::sample::values;
use crate::ops::{Args, OutputMeta, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    average::define(table);
    max::define(table);
    adaptive::define(table);
    adaptive_max::define(table);
}

/// The `rank` extents that are pooled, after the channels and perhaps a batch.
fn pooled_extents(input: &Tensor, rank: usize) -> Result<&[i64]> {
    ensure!(
        (rank + 1..=rank + 2).contains(&input.rank()),
        "self ({input:?}) must have rank {} or {}",
        rank + 1,
        rank + 2
    );
    let extents = &input.shape()[input.rank() - rank..];
    ensure!(!extents.contains(&0), "self ({input:?}) has nothing to pool");
    Ok(extents)
}

/// The result of an average. ATen keeps the channels last for images, but not for volumes.
fn average_spec(input: &Tensor, shape: &[i64], rank: usize) -> Result<OutputMeta> {
    if rank == 2 { image_spec(input, shape) } else { OutputMeta::new(shape, input.dtype()) }
}

/// A pool's window and the shape of its output. `args` start with `self`, `kernel_size`, `stride`
/// and `padding`.
fn sliding(
    args: Args<'_>,
    rank: usize,
    dilation: &[i64],
    ceil_mode: bool,
) -> Result<(Window, Dims)> {
    let (input, kernel, stride, padding): (&Tensor, Dims, Dims, Dims) = args.unpack()?;
    let extents = pooled_extents(input, rank)?;
    ensure!(input.size(-1 - rank as i64)? > 0, "self ({input:?}) has no channels");
    let stride = if stride.is_empty() { &kernel } else { &stride };
    let settings = Settings { kernel: &kernel, stride, padding: &padding, dilation };
    let window = settings.slide(extents, ceil_mode)?;
    ensure!(
        window.0.iter().all(|axis| axis.padding <= axis.kernel / 2),
        "padding {padding:?} is over half of kernel_size {kernel:?}"
    );
    let shape = window.shape(window.leading(input), |axis| axis.output);
    layout::count(&shape)?;
    Ok((window, shape))
}

fn sample_input(s: &mut Sampler<'_>, rank: usize) -> Result<Tensor> {
    let shape = s.shape(rank as i64 + 1..=rank as i64 + 2);
    s.tensor(&shape)
}

/// A valid pool.
struct Drawn {
    /// `self`, `kernel_size`, `stride` and `padding`.
    arguments: Vec<Value>,
    dilation: Vec<i64>,
    ceil_mode: bool,
    output: Dims,
    window: Window,
}

fn draw(s: &mut Sampler<'_>, rank: usize, most_dilation: i64) -> Result<Drawn> {
    let (input, ceil_mode, default_stride) = (sample_input(s, rank)?, s.flag(), s.int(0..=3) == 0);
    let extents = pooled_extents(&input, rank)?;
    let [mut kernel, mut stride, mut padding, mut dilation]: [Vec<i64>; 4] = Default::default();
    for &extent in extents {
        let gap = s.int(1..=most_dilation.min(extent));
        let taps = s.int(1..=4).min((extent - 1) / gap + 1);
        kernel.push(taps);
        stride.push(if default_stride { taps } else { s.int(1..=3) });
        padding.push(s.int(0..=taps / 2));
        dilation.push(gap);
    }
    let settings =
        Settings { kernel: &kernel, stride: &stride, padding: &padding, dilation: &dilation };
    let window = settings.slide(extents, ceil_mode)?;
    let output = window.shape(window.leading(&input), |axis| axis.output);
    let arguments =
        values![input, kernel, if default_stride { Vec::new() } else { stride }, padding];
    Ok(Drawn { arguments, dilation, ceil_mode, output, window })
}
