//! The layers and losses of neural networks, with their backward passes.

mod antialiasing;
mod attention;
pub(super) mod blocks;
mod col2im;
mod convolution;
mod ctc;
mod dropout;
mod embedding;
mod embedding_bag;
mod embedding_bag_backward;
mod grid_sampler;
mod grid_sampler_backward;
mod losses;
mod normalization;
mod pooling;
mod rotary;
mod softmax;
mod transformer;
mod upsampling;
mod upsampling_backward;
mod window;

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout, broadcast};
use opdock_base::promote::{Priority, result_type};
use opdock_plugin::DType;

use crate::ops::definitions::core::gather;
use crate::ops::{OutputMeta, Table};
use crate::{Device, MemoryFormat, Result, Tensor};

pub(super) fn define(table: &mut Table) {
    softmax::define(table);
    normalization::define(table);
    convolution::define(table);
    col2im::define(table);
    pooling::define(table);
    upsampling::define(table);
    grid_sampler::define(table);
    embedding::define(table);
    embedding_bag::define(table);
    attention::define(table);
    dropout::define(table);
    losses::define(table);
    upsampling_backward::define(table);
    embedding_bag_backward::define(table);
    transformer::define(table);
    rotary::define(table);
    antialiasing::define(table);
    grid_sampler_backward::define(table);
    ctc::define(table);
}

/// The dtype in which a tensor's elements are computed with, and summed.
fn wide(tensor: &Tensor) -> DType {
    tensor.dtype().loads_as().dtype()
}

/// Refuses an operand of any other shape or dtype.
fn check_operand(tensor: &Tensor, name: &str, shape: &[i64], dtype: DType) -> Result<()> {
    ensure!(
        (tensor.shape(), tensor.dtype()) == (shape, dtype),
        "{name} ({tensor:?}) must be {dtype} {shape:?}"
    );
    Ok(())
}

/// Refuses a saved statistic that lacks the elements of `shape`, or does not compute in `dtype`.
fn check_count(tensor: &Tensor, name: &str, shape: &[i64], dtype: DType) -> Result<()> {
    ensure!(
        (tensor.numel(), wide(tensor)) == (shape.iter().product(), dtype),
        "{name} ({tensor:?}) must have the elements of {shape:?}, in the input's precision"
    );
    Ok(())
}

/// A result in the dtype of `input`, with its channels last if that has them so.
fn image_spec(input: &Tensor, shape: &[i64]) -> Result<OutputMeta> {
    OutputMeta::in_format(shape, input.dtype(), input.layout().suggested_format())
}

/// A planned result, for a definition that writes it in parts.
fn allocate(device: &Device, meta: &OutputMeta) -> Result<Tensor> {
    match meta {
        OutputMeta::Tensor { layout, dtype } => Tensor::allocate(device, layout.clone(), *dtype),
        _ => unreachable!("the result is a tensor of known size"),
    }
}

/// Whether a layout is dense in `format`, and not contiguous as well. Unlike the suggested format,
/// this ignores the strides of dimensions with one element.
fn is_packed_as(layout: &Layout, format: MemoryFormat) -> bool {
    let Ok(packed) = Layout::in_format(layout.shape(), format) else { return false };
    let mut dims = layout.shape().iter().zip(layout.strides().iter().zip(packed.strides()));
    !layout.is_contiguous() && dims.all(|(&extent, (own, wanted))| extent == 1 || own == wanted)
}

/// A result that has `format` once it is unsqueezed at `dim`, which is how ATen computes it.
fn squeezed_spec(
    shape: &[i64],
    dtype: DType,
    dim: usize,
    format: MemoryFormat,
) -> Result<OutputMeta> {
    let layout = Layout::in_format(&[&shape[..dim], &[1], &shape[dim..]].concat(), format)?;
    Ok(OutputMeta::Tensor { layout: layout.squeeze(&[dim as i64])?, dtype })
}

/// The layout and dtype of an elementwise result.
fn elementwise(operands: &[&Tensor]) -> Result<(Layout, DType)> {
    let shape = operands.iter().try_fold(Dims::new(), |shape, x| broadcast(&shape, x.shape()))?;
    let layout = Layout::following(&shape, operands.iter().map(|operand| operand.layout()))?;
    let dtype = result_type(operands.iter().map(|operand| match operand.rank() {
        0 => (Priority::ZeroDimensional, operand.dtype()),
        _ => (Priority::Dimensioned, operand.dtype()),
    }));
    Ok((layout, dtype.unwrap_or(DType::F32)))
}

/// The slices of `tensor` along `dim` at the i64 `index`, whose dimensions take the place of `dim`.
/// An index out of range gives zeros.
fn take(tensor: &Tensor, dim: usize, index: &Tensor) -> Result<Tensor> {
    let (outer, inner) = (&tensor.shape()[..dim], &tensor.shape()[dim + 1..]);
    let shape: Dims = [outer, index.shape(), inner].concat().into();
    let (outer, inner, count) = (outer.iter().product(), inner.iter().product(), index.numel());
    let index = index.reshape(&[count, 1])?.expand(&[outer, count, inner])?;
    gather(&tensor.reshape(&[outer, tensor.shape()[dim], inner])?, &index)?.view(&shape)
}

/// Which of the gradients of the input, the weight and the bias a backward pass is asked for.
fn wanted(output_mask: Vec<bool>) -> Result<[bool; 3]> {
    ensure!(output_mask.len() == 3, "output_mask {output_mask:?} must have three flags");
    Ok([output_mask[0], output_mask[1], output_mask[2]])
}

fn masked(metas: [OutputMeta; 3], wanted: [bool; 3]) -> Vec<OutputMeta> {
    metas
        .into_iter()
        .zip(wanted)
        .map(|(meta, on)| if on { meta } else { OutputMeta::Absent })
        .collect()
}
