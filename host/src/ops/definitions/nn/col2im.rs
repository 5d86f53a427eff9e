//! Sums the columns of sliding windows back into images.

use opdock_base::ensure;
use opdock_base::layout::{self, Dims};
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::wide;
use super::window::Settings;
use crate::ops::batching::leading;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "col2im(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor",
            plan,
            sample,
            Bound::Sums,
        )
        .means("Adds sliding blocks, given as columns, back into the image that they cover.")
        .batched(&[leading::folded]);
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (columns, size, kernel, dilation, padding, stride): (
        &Tensor,
        Dims,
        Dims,
        Dims,
        Dims,
        Dims,
    ) = args.unpack()?;
    DTypes(DTypes::FLOATS.0 | DTypes::of(&[DType::Bool]).0).check(columns.dtype(), "self")?;
    ensure!((2..=3).contains(&columns.rank()), "self ({columns:?}) must have rank 2 or 3");
    ensure!(size.len() == 2, "output_size {size:?} must have 2 values");
    layout::count(&size)?;
    let settings =
        Settings { kernel: &kernel, stride: &stride, padding: &padding, dilation: &dilation };
    let window = settings.slide(&size, false)?;
    let taps = layout::count(&window.shape(&[], |axis| axis.kernel))?;
    let windows = layout::count(&window.shape(&[], |axis| axis.output))?;
    let rows = columns.size(-2)?;
    ensure!(
        rows > 0 && rows % taps == 0 && columns.size(-1)? == windows,
        "self ({columns:?}) must have {taps} rows for each channel, and {windows} columns"
    );
    let leading = [&columns.shape()[..columns.rank() - 2], &[rows / taps]].concat();
    let shape = window.shape(&leading, |axis| axis.input);
    Ok(Plan::new([OutputMeta::new(&shape, columns.dtype())?], move || {
        let images = Tensor::zeros(columns.device(), &shape, wide(columns))?;
        window.fold(&images, &[&columns.view(&window.unfolded_shape(&leading))?]).map(|()| images)
    }))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    // Perhaps a batch, then the channels and the numbers of windows down and across.
    let mut shape = s.shape(3..=4);
    let windows: Dims = shape.drain(shape.len() - 2..).collect();
    let mut pair = |most| [s.int(1..=most), s.int(1..=most)];
    let (kernel, dilation, stride) = (pair(3), pair(2), pair(3));
    let reach = [0, 1].map(|d| (windows[d] - 1) * stride[d] + (kernel[d] - 1) * dilation[d] + 1);
    let padding = reach.map(|reach| s.int(0..=((reach - 1) / 2).min(2)));
    let size = [0, 1].map(|d| reach[d] - 2 * padding[d] + s.int(0..=stride[d] - 1));
    let channels = shape.len() - 1;
    shape[channels] *= kernel[0] * kernel[1];
    shape.push(windows[0] * windows[1]);
    Ok(values![s.tensor(&shape)?, size, kernel, dilation, padding, stride])
}
