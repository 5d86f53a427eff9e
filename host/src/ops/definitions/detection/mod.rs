//! Object detection: non-maximum suppression, the layers on it, and pooling of regions.
//!
//! A box is `(x1, y1, x2, y2)`. The layers call the operator `nms`, so a driver's kernel serves them.

mod multibox;
mod nms;
mod prior;
mod proposal;
mod roi_align;

use opdock_base::ensure;
use opdock_plugin::DType;

use crate::ops::Table;
use crate::ops::program::{Builder, Expr};
use crate::{Device, Result, Scalar, Tensor};

pub(super) fn define(table: &mut Table) {
    nms::define(table);
    prior::define(table);
    multibox::define(table);
    proposal::define(table);
    roi_align::define(table);
}

/// Loads the first `N` slices along a dimension.
fn unstack<'g, const N: usize>(
    program: &'g Builder,
    tensor: &Tensor,
    dim: i64,
) -> Result<[Expr<'g>; N]> {
    let slices =
        (0..N as i64).map(|index| tensor.select(dim, index)).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| program.load(&slices[index])))
}

/// Stores each value in a slice along the last dimension, from the first slice on.
fn stack(program: &Builder, values: &[Expr<'_>], target: &Tensor) -> Result<()> {
    let slices = (0..values.len() as i64)
        .map(|index| target.select(-1, index))
        .collect::<Result<Vec<_>>>()?;
    program.store(&values.iter().copied().zip(&slices).collect::<Vec<_>>())
}

/// `[N, 2]`: widths and heights that were computed from a call's numbers.
fn extents_table(device: &Device, extents: &[[f32; 2]], dtype: DType) -> Result<Tensor> {
    let numbers: Vec<Scalar> = extents.as_flattened().iter().map(|&extent| extent.into()).collect();
    Tensor::from_scalars(device, &numbers, &[extents.len() as i64, 2], dtype)
}

fn check_positive(numbers: &[f64], name: &str) -> Result<()> {
    ensure!(
        !numbers.is_empty() && numbers.iter().all(|&number| number.is_finite() && number > 0.0),
        "{name} must be one or more positive numbers, not {numbers:?}"
    );
    Ok(())
}

/// Refuses a tensor that lacks that shape, or the dtype of `cls_prob`.
fn check_companion(tensor: &Tensor, name: &str, shape: &[i64], dtype: DType) -> Result<()> {
    ensure!(
        (tensor.dtype(), tensor.shape()) == (dtype, shape),
        "{name} ({tensor:?}) must be {dtype} {shape:?}, to suit cls_prob"
    );
    Ok(())
}
