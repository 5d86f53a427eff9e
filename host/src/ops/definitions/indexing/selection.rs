//! The elements of a tensor that indices pick, in the form that the core's gather and scatter take.

use std::ops::Range;

use opdock_base::layout::{Dims, Layout, broadcast, count};
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Type};

use super::lines::{dimensioned, folded, resized, single};
use crate::ops::definitions::core;
use crate::ops::definitions::indices::unexpanded;
use crate::ops::definitions::nn::blocks::{Block, INDEX_COST, blocks, is_large_index};
use crate::ops::program::{Builder, Expr};
use crate::{Result, Tensor};

/// What an index tensor may hold.
pub(in crate::ops) const INDEX_DTYPES: DTypes = DTypes::of(&[DType::I32, DType::I64]);

/// Making one never copies the tensor, so its cost follows the number of picked elements.
pub(in crate::ops) struct Selection {
    tensor: Tensor,
    /// The dimensions of the tensor that are indexed.
    dims: Range<usize>,
    indices: Vec<Tensor>,
    /// The shape of the picked elements.
    pub(super) shape: Dims,
    from_end: bool,
}

/// A selection as the operands of one gather or scatter.
pub(super) struct Located {
    /// A view `[O, N, I]` of the tensor.
    pub(super) region: Tensor,
    /// Whether the region also covers the gaps between the tensor's elements.
    pub(super) has_gaps: bool,
    /// `[O, M, I]`. An index that the caller gave out of range is out of range here too.
    pub(super) index: Tensor,
}

impl Selection {
    /// As `gather` picks: each element of `index` replaces its own coordinate along `dim`.
    pub(super) fn along(tensor: &Tensor, dim: usize, index: &Tensor) -> Result<Self> {
        let (tensor, index) = (dimensioned(tensor)?, dimensioned(index)?);
        let mut covered = Dims::from_slice(index.shape());
        covered[dim] = tensor.shape()[dim];
        let tensor = tensor.as_strided(&covered, tensor.strides(), tensor.offset())?;
        Self::new(&tensor, dim..dim + 1, std::slice::from_ref(&index), index.shape(), false)
    }

    /// As `index_select` picks: whole slices along `dim`, at a vector of indices.
    pub(super) fn slices(tensor: &Tensor, dim: usize, index: &Tensor) -> Result<Self> {
        let mut shape = Dims::from_slice(dimensioned(tensor)?.shape());
        shape[dim] = index.numel();
        let upright = resized(&vec![1; shape.len()], dim, index.numel());
        Self::along(tensor, dim, &index.view(&upright)?.expand(&shape)?)
    }

    /// `shape` is the tensor's with other dimensions in place of `dims`. There is an index for each of
    /// `dims`, which broadcasts to it. With `from_end`, a negative index counts from the end.
    pub(in crate::ops) fn new(
        tensor: &Tensor,
        dims: Range<usize>,
        indices: &[Tensor],
        shape: &[i64],
        from_end: bool,
    ) -> Result<Self> {
        let indices = indices.iter().map(unexpanded).collect::<Result<_>>()?;
        Ok(Self { tensor: tensor.clone(), dims, indices, shape: shape.into(), from_end })
    }

    /// The dimensions of the picked elements that stand in place of the indexed ones.
    fn picked(&self) -> Range<usize> {
        self.dims.start..self.shape.len() - (self.tensor.rank() - self.dims.end)
    }

    /// The tensor as `[O, N, I]`, if three strides describe it.
    fn region(&self) -> Result<Option<Layout>> {
        self.tensor.layout().view(&folded(self.tensor.shape(), self.dims.clone()))
    }

    pub(super) fn located(&self) -> Result<Located> {
        let Self { tensor, indices, shape, from_end, .. } = self;
        let (dims, picked) = (self.dims.clone(), self.picked());
        let (program, extents) = (Builder::new(tensor.device()), &tensor.shape()[dims.clone()]);
        let locate = |strides: &[i64]| locate(&program, indices, extents, strides, *from_end);
        let (region, index) = match self.region()? {
            Some(layout) => {
                let index = match &indices[..] {
                    [index] if !from_end => index.to_dtype(DType::I64)?,
                    _ => {
                        let (place, valid) = locate(Layout::contiguous(extents)?.strides())?;
                        program.map(valid.select(place, -1), DType::I64)?
                    }
                };
                (tensor.with_layout(layout)?, index.expand(shape)?.reshape(&folded(shape, picked))?)
            }
            // No three strides describe the tensor, so each element is found in its storage.
            None => {
                let (place, valid) = locate(&tensor.strides()[dims.clone()])?;
                let start = program.position(shape, &strides_around(tensor, dims, picked.len()), 0);
                let index = program.map(valid.select(start + place, -1), DType::I64)?;
                let span = tensor.layout().span();
                let storage = tensor.as_strided(&[span.end - span.start], &[1], span.start)?;
                (single(&storage)?, single(&index)?)
            }
        };
        Ok(Located { has_gaps: region.numel() > tensor.numel(), region, index })
    }

    /// A new tensor of the picked elements.
    pub(super) fn read(&self) -> Result<Tensor> {
        let (device, dtype) = (self.tensor.device(), self.tensor.dtype());
        if !self.needs_blocks()? {
            return self.gather();
        }
        let result = Tensor::empty(device, &self.shape, dtype)?;
        for block in blocks(device, &self.shape, INDEX_COST + 1) {
            block.of(&result, 0..)?.copy_(&self.part(&block)?.gather()?)?;
        }
        Ok(result)
    }

    fn gather(&self) -> Result<Tensor> {
        let Located { region, index, .. } = self.located()?;
        core::gather(&region, &index)?.view(&self.shape)
    }

    /// Whether its index would be large beside both the caller's indices and the result.
    fn needs_blocks(&self) -> Result<bool> {
        let elements = count(&self.shape)?;
        let is_large =
            |count| is_large_index(self.tensor.device(), count, elements, self.tensor.dtype());
        if !is_large(elements) {
            return Ok(false);
        }
        let mut shapes = self.indices.iter().map(Tensor::shape);
        let common = Layout::contiguous(&shapes.try_fold(Dims::new(), |a, b| broadcast(&a, b))?)?;
        let lines = common.expand(&self.shape)?.view(&folded(&self.shape, self.picked()))?;
        let made = if lines.and(self.region()?).is_some() { common.numel() } else { elements };
        Ok(is_large(made) && self.indices.iter().all(|index| index.numel() < made))
    }

    /// The selection of one block of the picked elements.
    fn part(&self, block: &Block) -> Result<Self> {
        let picked = self.picked();
        let (outer, inner) = (&block.0[..picked.start], &block.0[picked.end..]);
        let kept = (0..self.dims.start as i64).chain(self.dims.end as i64..);
        let tensor = Block([outer, inner].concat()).of(&self.tensor, kept)?;
        let indices = self.indices.iter().map(|index| block.of(&index.expand(&self.shape)?, 0..));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        Self::new(&tensor, self.dims.clone(), &indices, &block.shape(), self.from_end)
    }
}

/// A tensor's strides, with `count` zeros in place of those of `dims`.
pub(super) fn strides_around(tensor: &Tensor, dims: Range<usize>, count: usize) -> Dims {
    let strides = tensor.strides();
    [&strides[..dims.start], &vec![0; count], &strides[dims.end..]].concat().into()
}

/// The sum of each index times its stride, and whether all of them are in range.
fn locate<'g>(
    program: &'g Builder,
    indices: &[Tensor],
    extents: &[i64],
    strides: &[i64],
    from_end: bool,
) -> Result<(Expr<'g>, Expr<'g>)> {
    let (mut place, mut valid) = (program.number(0, Type::I64), program.number(true, Type::Bool));
    for ((index, &extent), &stride) in indices.iter().zip(extents).zip(strides) {
        let index = program.load(index).cast(Type::I64);
        let index = if from_end { index.lt(0).select(index + extent, index) } else { index };
        (place, valid) = (place + index * stride, valid & index.ge(0) & index.lt(extent));
    }
    Ok((place, valid))
}
