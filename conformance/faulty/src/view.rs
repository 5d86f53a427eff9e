//! A tensor that keeps its buffer alive, and that a defect may change.
//!
//! The methods that move elements panic if they fail: only a mistake in this crate makes them.

use std::sync::Arc;

use bytemuck::Pod;
use opdock_plugin::{DType, Tensor};

use crate::call::Argument;
use crate::cpu::Block;
use crate::group::Group;

#[derive(Clone)]
pub(crate) struct View {
    pub(crate) block: Arc<Block>,
    pub(crate) dtype: DType,
    pub(crate) offset: i64,
    pub(crate) shape: Vec<i64>,
    pub(crate) strides: Vec<i64>,
}

/// A type that elements are read and written as, whatever their dtype.
pub(crate) trait Element: Pod {
    const DTYPE: DType;
}

impl Element for f64 {
    const DTYPE: DType = DType::F64;
}

impl Element for i64 {
    const DTYPE: DType = DType::I64;
}

impl From<Tensor<'_, Arc<Block>>> for View {
    fn from(tensor: Tensor<'_, Arc<Block>>) -> Self {
        let Tensor { buffer, dtype, offset, shape, strides, .. } = tensor;
        Self { block: buffer.clone(), dtype, offset, shape: shape.into(), strides: strides.into() }
    }
}

impl View {
    pub(crate) fn numel(&self) -> i64 {
        self.shape.iter().product()
    }

    /// The last extent.
    pub(crate) fn row(&self) -> i64 {
        self.shape.last().copied().unwrap_or(1)
    }

    pub(crate) fn size(&self) -> i64 {
        self.dtype.size() as i64
    }

    fn row_major(&self) -> impl Iterator<Item = i64> {
        (1..=self.shape.len()).map(|next| self.shape[next..].iter().product())
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        let mut dimensions = self.shape.iter().zip(&self.strides).zip(self.row_major());
        dimensions.all(|((&extent, &stride), dense)| extent == 1 || stride == dense)
    }

    /// Whether its elements fill one range, in any order.
    pub(crate) fn is_dense(&self) -> bool {
        let steps = self.shape.iter().zip(&self.strides).map(|(extent, step)| (extent - 1) * step);
        steps.sum::<i64>() + 1 == self.numel()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.block, &other.block) && self.offset == other.offset
    }

    pub(crate) fn ignore_strides(&mut self) {
        self.strides = self.row_major().collect();
    }

    /// That many adjacent elements of its buffer, from `start` elements after its first.
    pub(crate) fn range(&self, start: i64, length: i64) -> Self {
        Self { offset: self.offset + start, shape: vec![length], strides: vec![1], ..self.clone() }
    }

    pub(crate) fn narrow(&mut self, dimension: usize, start: i64, length: i64) {
        self.offset = self.offset.wrapping_add(start.wrapping_mul(self.strides[dimension]));
        self.shape[dimension] = length;
    }

    pub(crate) fn limit(&mut self, dimension: usize, most: i64) {
        self.shape[dimension] = self.shape[dimension].min(most);
    }

    /// The first element of each row, where that many of the last dimensions are reduced.
    pub(crate) fn first_of_rows(&self, reduced: usize) -> Self {
        let mut first = self.clone();
        first.shape[self.shape.len() - reduced..].fill(1);
        first
    }

    /// Broadcast to that shape.
    pub(crate) fn expanded(&self, shape: &[i64]) -> Self {
        let own = self.shape.iter().zip(&self.strides);
        let mut strides = vec![0; shape.len() - self.shape.len()];
        strides.extend(own.map(|(&extent, &stride)| if extent == 1 { 0 } else { stride }));
        Self { shape: shape.into(), strides, ..self.clone() }
    }

    /// A new contiguous tensor of its shape.
    pub(crate) fn like(&self, dtype: DType) -> Self {
        let block = self.block.cpu.allocate(self.numel() as usize * dtype.size());
        let (shape, strides) = (self.shape.clone(), self.row_major().collect());
        Self { block: block.expect("a temporary fits"), dtype, offset: 0, shape, strides }
    }

    pub(crate) fn copy_from(&self, source: &Self) {
        let (source, ty) = (Argument::Tensor(source.clone()), self.dtype.loads_as());
        let copy = Group::pointwise(&[source], self, |w, x| w.cast(x[0], ty));
        copy.run().expect("a copy stays in its buffers");
    }

    /// A contiguous copy in that dtype.
    pub(crate) fn cast(&self, dtype: DType) -> Self {
        let copy = self.like(dtype);
        copy.copy_from(self);
        copy
    }

    pub(crate) fn staged(&self) -> Self {
        self.cast(self.dtype)
    }

    fn download<T: Pod>(&self) -> Vec<T> {
        let mut all = vec![T::zeroed(); self.block.bytes / size_of::<T>()];
        self.block.download(0, bytemuck::cast_slice_mut(&mut all)).expect("it is the whole buffer");
        all
    }

    fn upload<T: Pod>(&self, all: &[T]) {
        self.block.upload(0, bytemuck::cast_slice(all)).expect("it is the whole buffer");
    }

    /// In row-major order.
    pub(crate) fn read<T: Element>(&self) -> Vec<T> {
        self.cast(T::DTYPE).download()
    }

    pub(crate) fn write<T: Element>(&self, elements: &[T]) {
        let staged = self.like(T::DTYPE);
        staged.upload(elements);
        self.copy_from(&staged);
    }

    pub(crate) fn update<T: Element>(&self, change: impl FnMut(T) -> T) {
        self.write(&self.read().into_iter().map(change).collect::<Vec<_>>());
    }

    /// Becomes a changed copy, and leaves its buffer alone.
    pub(crate) fn map<T: Element>(&mut self, change: impl FnMut(T) -> T) {
        *self = self.staged();
        self.update(change);
    }

    /// Becomes a copy that runs backwards along that dimension.
    pub(crate) fn flip(&mut self, dimension: usize) {
        *self = self.staged();
        let (bytes, step) = (self.download::<u8>(), self.strides[dimension] * self.size());
        let lines = bytes.chunks((step * self.shape[dimension]) as usize);
        self.upload(
            &lines.flat_map(|line| line.rchunks(step as usize)).collect::<Vec<_>>().concat(),
        );
    }
}
