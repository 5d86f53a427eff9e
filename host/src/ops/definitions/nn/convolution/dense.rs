//! A convolution as matrix products, in blocks of outputs that are as large as the device likes.
//!
//! A block's windows are copied side by side into the columns of [`Matrices`], which the filters
//! multiply. The windows of a 1x1 convolution are its input, so that is one product and no copy.

use opdock_plugin::Reduction;

use super::matrices::Matrices;
use super::products::Convolution;
use crate::ops::definitions::core::{has_matmul_add, matmul_add};
use crate::ops::definitions::nn::blocks::{Block, blocks};
use crate::ops::definitions::nn::wide;
use crate::ops::definitions::nn::window::Window;
use crate::ops::program::Builder;
use crate::{MemoryFormat, Result, Tensor};

/// An image with fewer outputs makes too narrow a matrix on its own.
const LEAST_COLUMNS: i64 = 32;

/// Blocks of `[N, outputs...]`, each with the part of the window that it is. The columns are like
/// `input`, in its dtype.
fn parts(c: &Convolution, input: &Tensor, filters: i64) -> Vec<(Block, Window)> {
    let shape = c.window.shape(&input.shape()[..1], |axis| axis.output);
    if c.window.is_pointwise() {
        return vec![(Block(shape.iter().map(|&extent| 0..extent).collect()), c.window.clone())];
    }
    // With long strides, the padded copy of the input is larger than the columns.
    let inputs = c.window.0.iter().map(|axis| axis.kernel.max(axis.stride.min(axis.input)));
    let elements = inputs.fold(input.shape()[1], i64::saturating_mul).saturating_add(filters);
    let cost = elements.saturating_mul(input.dtype().size() as i64) / 4;
    let with_window = |block: Block| {
        let window = c.window.part(&block.0[1..]);
        (block, window)
    };
    blocks(input.device(), &shape, cost).map(with_window).collect()
}

/// Whether the result of one product can be the output itself.
pub(super) fn is_one_product(c: &Convolution, input: &Tensor, filters: i64) -> bool {
    c.groups == 1 && parts(c, input, filters).len() == 1
}

/// The matrices in which a product comes out as contiguous images, if they are wide enough.
fn matrices<'a>(c: &'a Convolution, window: &Window) -> Matrices<'a> {
    let outputs: i64 = window.0.iter().map(|axis| axis.output).product();
    let by_image =
        c.groups == 1 && c.format == MemoryFormat::Contiguous && outputs >= LEAST_COLUMNS;
    Matrices { convolution: c, by_image }
}

/// The output of a window, as `[N, groups, filters, outputs...]`.
fn multiply(
    m: Matrices<'_>,
    window: &Window,
    input: &Tensor,
    filters: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let count = filters.shape()[0] * filters.shape()[1];
    let shape = window.shape(&[input.shape()[0], count], |axis| axis.output);
    m.multiply([filters, &m.of_images(&window.unfold(input, 0)?)?], bias, &shape, input.dtype())
}

/// The output, if it [`is_one_product`].
pub(super) fn apply(
    c: &Convolution,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let m = matrices(c, &c.window);
    multiply(m, &c.window, input, &m.of_weight(weight)?, bias)?.select(1, 0)
}

pub(super) fn apply_into(
    c: &Convolution,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let filters = matrices(c, &c.window).of_weight(weight)?;
    parts(c, input, weight.shape()[0]).iter().try_for_each(|(block, window)| {
        let sums = multiply(matrices(c, window), window, &block.of(input, [0])?, &filters, bias)?;
        c.grouped(&block.of_images(output)?, 1)?.copy_(&sums)
    })
}

/// Adds what `output` sends back to `input`, which has the dtype of the sums.
pub(super) fn fold(
    c: &Convolution,
    output: &Tensor,
    weight: &Tensor,
    input: &Tensor,
) -> Result<()> {
    let filters = matrices(c, &c.window).of_weight(weight)?.transpose(1, 2)?;
    parts(c, input, weight.shape()[0]).iter().try_for_each(|(block, window)| {
        let (m, target) = (matrices(c, window), block.of(input, [0])?);
        let factors = [&filters, &m.of_images(&block.of_images(output)?)?];
        let shape = window.unfolded_shape(&target.shape()[..2]);
        window.fold(&c.grouped(&target, 1)?, &[&m.multiply(factors, None, &shape, input.dtype())?])
    })
}

/// As `[groups, filters, channels, taps...]`.
pub(super) fn weight_gradient(c: &Convolution, input: &Tensor, output: &Tensor) -> Result<Tensor> {
    let (joined, mut total) = (Matrices { convolution: c, by_image: false }, None);
    let parts = parts(c, input, output.shape()[1]);
    let dtype = if parts.len() == 1 { input.dtype() } else { wide(input) };
    for (block, window) in &parts {
        let (windows, output) =
            (window.unfold(&block.of(input, [0])?, 0)?, block.of_images(output)?);
        let m = Matrices { by_image: sums_by_image(joined, &windows, &output)?, ..joined };
        let (a, b) = (m.of_images(&output)?, m.of_images(&windows)?.transpose(1, 2)?);
        total = Some(if m.by_image {
            let p = Builder::new(input.device());
            let each = p.load(&matmul_add(&a, &b, None, wide(input))?);
            let sums = p.reduce(Reduction::Sum, each, &[0], true, dtype)?;
            total.map_or(Ok(sums.clone()), |total: Tensor| total.add(&sums))?
        } else {
            matmul_add(&a, &b, total.as_ref(), dtype)?
        });
    }
    joined.to_weight(&total.expect("there is a block"), input.shape()[1])
}

/// Whether a gradient for each image, to be summed afterwards, moves less than joining the images.
fn sums_by_image(joined: Matrices<'_>, windows: &Tensor, output: &Tensor) -> Result<bool> {
    let (c, dtype) = (joined.convolution, output.dtype());
    if c.groups > 1 || (dtype.is_narrow() && !has_matmul_add(output.device(), dtype)) {
        return Ok(false);
    }
    let apart = Matrices { by_image: true, ..joined };
    let mut spared = 0;
    for images in [windows, output] {
        if apart.views(images)? && !joined.views(images)? {
            spared += images.numel() * dtype.size() as i64;
        }
    }
    let rows: i64 = windows.shape()[1..output.rank()].iter().product();
    let gradients = (output.shape()[0] * output.shape()[1]).saturating_mul(rows);
    Ok(gradients.saturating_mul(wide(output).size() as i64) < spared)
}
