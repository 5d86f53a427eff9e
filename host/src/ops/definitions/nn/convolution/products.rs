//! The three products of a convolution: any two of its input, weight and output give the third.
//!
//! Each goes through the outputs a block at a time. A block's windows are copied side by side into
//! the columns of a matrix, one for each group, which the group's filters multiply. Where a group
//! has one filter, as in a depthwise convolution, that copy would take longer than the arithmetic,
//! so a program reads the windows where they lie.

use opdock_base::layout::{Dims, Layout};
use opdock_plugin::Reduction;

use crate::ops::definitions::core::matmul;
use crate::ops::definitions::nn::blocks::{Block, blocks};
use crate::ops::definitions::nn::wide;
use crate::ops::definitions::nn::window::Window;
use crate::ops::program::Builder;
use crate::{Device, MemoryFormat, Result, Tensor};

/// From an input `[N, C, inputs...]` and a weight `[M, C / groups, taps...]` to an output
/// `[N, M, outputs...]`. All three have elements.
pub(super) struct Convolution {
    pub(super) window: Window,
    pub(super) groups: i64,
}

impl Convolution {
    /// The output, plus a bias that broadcasts to it.
    pub(super) fn apply(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        format: MemoryFormat,
    ) -> Result<Tensor> {
        let (batch, filters) = (input.shape()[0], weight.shape()[0]);
        let shape = self.window.shape(&[batch, filters], |axis| axis.output);
        let output =
            Tensor::allocate(input.device(), Layout::in_format(&shape, format)?, input.dtype())?;
        let matrices = self.matrices(weight)?;
        for (block, window) in self.blocks(input.device(), batch, input.shape()[1], filters) {
            let (p, target) = (Builder::new(input.device()), block.of_images(&output)?);
            let windows = window.unfold(&block.of(input, [0])?, 0)?;
            let sums = if filters == self.groups {
                let terms = p.load(&self.grouped(&windows)?) * p.load(&self.at_taps(weight)?);
                let dims: Dims = (2..3 + window.rank() as i64).collect();
                p.reduce(Reduction::Sum, terms, &dims, false, wide(input))?
            } else {
                self.uncolumned(&matmul(&matrices, &self.columns(&windows)?)?, target.shape())?
            };
            let sum = p.load(&sums);
            p.store(&[(bias.map_or(sum, |bias| sum + p.load(bias)), &target)])?;
        }
        Ok(output)
    }

    /// What `output` sends back to the input, plus a bias that broadcasts to that.
    pub(super) fn adjoint(
        &self,
        output: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        format: MemoryFormat,
    ) -> Result<Tensor> {
        let (batch, filters) = (output.shape()[0], weight.shape()[0]);
        let channels = weight.shape()[1] * self.groups;
        let shape = self.window.shape(&[batch, channels], |axis| axis.input);
        let input =
            Tensor::allocate(output.device(), Layout::in_format(&shape, format)?, wide(output))?;
        bias.map_or_else(|| input.zero_(), |bias| input.copy_(bias))?;
        let matrices = self.matrices(weight)?.transpose(1, 2)?;
        for (block, window) in self.blocks(input.device(), batch, channels, filters) {
            let (source, target) = (block.of_images(output)?, block.of(&input, [0])?);
            if filters == self.groups {
                let factors = [&self.at_outputs(&source)?, &self.at_taps(weight)?];
                window.fold(&self.grouped(&target)?, &factors)?;
            } else {
                let shape = window.unfolded_shape(&target.shape()[..2]);
                let columns = matmul(&matrices, &self.columns(&source)?)?;
                window.fold(&target, &[&self.uncolumned(&columns, &shape)?])?;
            }
        }
        Ok(input)
    }

    /// The gradient of the weight, given the input and the gradient of the output.
    pub(super) fn weight_gradient(&self, input: &Tensor, output: &Tensor) -> Result<Tensor> {
        let (batch, channels, filters) = (input.shape()[0], input.shape()[1], output.shape()[1]);
        let shape = self.window.shape(&[filters, channels / self.groups], |axis| axis.kernel);
        let total = Tensor::zeros(input.device(), &shape, wide(input))?;
        for (block, window) in self.blocks(input.device(), batch, channels, filters) {
            let windows = window.unfold(&block.of(input, [0])?, 0)?;
            let source = block.of_images(output)?;
            let sums = if filters == self.groups {
                let p = Builder::new(input.device());
                let terms = p.load(&self.grouped(&windows)?) * p.load(&self.at_outputs(&source)?);
                let positions: Dims = (-(window.rank() as i64)..=0).collect();
                p.reduce(Reduction::Sum, terms, &positions, false, wide(input))?
            } else {
                matmul(&self.columns(&source)?, &self.columns(&windows)?.transpose(1, 2)?)?
            };
            total.add_(&sums.view(&shape)?)?;
        }
        Ok(total)
    }

    /// Blocks of `[N, outputs...]`, each with the part of the window that it is.
    fn blocks(
        &self,
        device: &Device,
        batch: i64,
        channels: i64,
        filters: i64,
    ) -> impl Iterator<Item = (Block, Window)> {
        // With long strides, the padded copy of the input is larger than the columns.
        let inputs = self.window.0.iter().map(|axis| axis.kernel.max(axis.stride.min(axis.input)));
        let cost = inputs.fold(channels, i64::saturating_mul).saturating_add(filters);
        let with_window = |block: Block| {
            let window = self.window.part(&block.0[1..]);
            (block, window)
        };
        blocks(device, &self.window.shape(&[batch], |axis| axis.output), cost).map(with_window)
    }

    /// The weight as `[groups, filters, channels x taps]`.
    fn matrices(&self, weight: &Tensor) -> Result<Tensor> {
        weight.to_dtype(wide(weight))?.reshape(&[self.groups, weight.shape()[0] / self.groups, -1])
    }

    /// `[N, C, ..., outputs...]` as `[groups, C / groups x ..., N x outputs]`, in the wide dtype.
    fn columns(&self, tensor: &Tensor) -> Result<Tensor> {
        let outputs = (tensor.rank() - self.window.rank()) as i64;
        let order: Dims = (1..outputs).chain([0]).chain(outputs..tensor.rank() as i64).collect();
        let mut moved = tensor.permute(&order)?;
        if tensor.dtype() != wide(tensor) {
            moved = moved.converted(wide(tensor), MemoryFormat::Contiguous)?;
        }
        moved.reshape(&[self.groups, -1, moved.shape()[outputs as usize - 1..].iter().product()])
    }

    /// The reverse of [`columns`](Self::columns), as a view.
    fn uncolumned(&self, columns: &Tensor, shape: &[i64]) -> Result<Tensor> {
        let batch = shape.len() - self.window.rank() - 1;
        let mut moved = Dims::from_slice(shape);
        moved[..=batch].rotate_left(1);
        let mut order: Dims = (0..shape.len() as i64).collect();
        order[..=batch].rotate_right(1);
        columns.view(&moved)?.permute(&order)
    }

    /// `[N, C, ...]` as `[N, groups, C / groups, ...]`.
    fn grouped(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.view(&[&[tensor.shape()[0], self.groups, -1], &tensor.shape()[2..]].concat())
    }

    /// A weight of one filter for each group, to broadcast against the grouped windows.
    fn at_taps(&self, weight: &Tensor) -> Result<Tensor> {
        weight.view(&self.window.shape(weight.shape(), |_| 1))
    }

    /// An output of one channel for each group, likewise.
    fn at_outputs(&self, output: &Tensor) -> Result<Tensor> {
        self.window.for_every_tap(&self.grouped(output)?)
    }
}
