//! Strided tensors.

mod arithmetic;
mod batched;
mod dense;
mod display;
mod einsum;
mod images;
mod indexing;
mod nn;
mod pinned;
mod pointwise;
mod random;
mod shaping;
mod subscript;
mod transfer;
mod views;

use std::fmt;
use std::sync::Arc;

use opdock_exec::{Storage, View};
use opdock_plugin::DType;

pub use pinned::PinnedBuffer;
pub use pointwise::Operand;
pub use subscript::{Subscript, Subscripts};

use crate::ops::router::caller;
use crate::{Device, MemoryFormat, Result, Scalar};
use opdock_base::ensure;
use opdock_base::layout::{self, Layout, Overlap};

/// A view of a storage on a device.
///
/// Cloning makes another view of the same elements; [`duplicate`](Self::duplicate) copies them.
/// Methods have ATen's names and meanings, and those that end in `_` work in place. Calls from
/// several threads take effect one launch at a time, in some order.
///
/// `+`, `-`, `*` and `/` take tensors and numbers. They give a `Result`, and one operand may be a `Result`:
///
/// ```
/// # use opdock::{Runtime, Tensor};
/// # let device = Runtime::new().device("reference")?;
/// let x = Tensor::from_slice(&device, &[1.0_f32, 2.0], &[2])?;
/// assert_eq!((2.0 * &x + x.relu()? - &x)?.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), opdock::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    view: View,
    device: Device,
    /// Inside vmap, the hidden axes along which it has many examples.
    batch: Option<Arc<batched::Batch>>,
}

impl Tensor {
    /// A contiguous tensor with unspecified elements.
    pub fn empty(device: &Device, shape: &[i64], dtype: DType) -> Result<Self> {
        Self::allocate(device, Layout::contiguous(shape)?, dtype)
    }

    /// A contiguous tensor of zeros.
    pub fn zeros(device: &Device, shape: &[i64], dtype: DType) -> Result<Self> {
        Self::full(device, shape, 0, dtype)
    }

    /// A contiguous tensor of ones.
    pub fn ones(device: &Device, shape: &[i64], dtype: DType) -> Result<Self> {
        Self::full(device, shape, 1, dtype)
    }

    /// A contiguous tensor of one number.
    pub fn full(
        device: &Device,
        shape: &[i64],
        value: impl Into<Scalar>,
        dtype: DType,
    ) -> Result<Self> {
        let tensor = Self::empty(device, shape, dtype)?;
        tensor.fill_(value.into())?;
        Ok(tensor)
    }

    /// A new storage that just holds `layout`.
    #[inline]
    pub(crate) fn allocate(device: &Device, layout: Layout, dtype: DType) -> Result<Self> {
        Ok(Self::from_view(device, device.queue().allocate(&caller(), layout, dtype)?))
    }

    /// As [`allocate`](Self::allocate), for a program to write. If that waits, so does the buffer.
    #[inline]
    pub(crate) fn for_result(device: &Device, layout: Layout, dtype: DType) -> Result<Self> {
        Ok(Self::from_view(device, device.queue().allocate_result(&caller(), layout, dtype)?))
    }

    /// Gives it its buffer now, if that has been put off.
    pub(crate) fn reserve(&self) -> Result<()> {
        let views = [&self.view].into_iter().filter(|view| view.numel() > 0);
        self.device.flush().reserve(&caller(), views)
    }

    /// The view is on that device.
    #[inline]
    pub(crate) fn from_view(device: &Device, view: View) -> Self {
        Self { view, device: device.for_tensor(), batch: None }
    }

    /// What a launch sees of it, which under vmap is the first example.
    #[inline]
    pub(crate) fn as_view(&self) -> &View {
        &self.view
    }

    /// A tensor with unspecified elements, and this one's device, shape and batch.
    pub(crate) fn empty_like(&self, dtype: DType, format: MemoryFormat) -> Result<Self> {
        let layout = self.layout().like(format)?;
        if self.is_batched() {
            return Self::allocate_batch(
                self.device(),
                layout,
                dtype,
                &crate::ops::vmap::levels([self])?,
            );
        }
        Self::allocate(self.device(), layout, dtype)
    }

    /// Where its elements are.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What its elements are.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.view.dtype()
    }

    /// The extents, outermost first.
    #[inline]
    pub fn shape(&self) -> &[i64] {
        self.layout().shape()
    }

    /// The step along each dimension, in elements.
    pub fn strides(&self) -> &[i64] {
        self.layout().strides()
    }

    /// Where its first element lies in the storage, in elements.
    pub fn offset(&self) -> i64 {
        self.layout().offset()
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.layout().rank()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> i64 {
        self.layout().numel()
    }

    /// The extent of a dimension, which may count from the end. It is 1 at rank 0.
    pub fn size(&self, dim: i64) -> Result<i64> {
        Ok(self.shape().get(self.axis(dim)?).copied().unwrap_or(1))
    }

    /// Whether its elements lie in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout().is_contiguous()
    }

    /// Whether both are views of one storage.
    #[inline]
    pub fn shares_storage(&self, other: &Self) -> bool {
        self.view.shares_storage(&other.view)
    }

    /// A dimension that may count from the end, as an index.
    pub(crate) fn axis(&self, dim: i64) -> Result<usize> {
        layout::axis(dim, self.rank())
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        self.view.layout()
    }

    #[inline]
    pub(crate) fn storage(&self) -> &Arc<Storage> {
        self.view.storage()
    }

    /// Another view of its storage, in any dtype.
    pub(crate) fn reinterpret(&self, layout: Layout, dtype: DType) -> Result<Self> {
        let length = (self.storage().bytes() / dtype.size()) as i64;
        let batch = self.batch();
        let last: i64 = batch.iter().map(|(level, stride)| (level.size() - 1) * stride).sum();
        ensure!(
            batch.is_empty() || dtype.size() == self.dtype().size(),
            "{self:?} cannot be viewed as {dtype}"
        );
        ensure!(
            layout.numel() == 0 || layout.span().end <= length - last,
            "shape {:?} with strides {:?} at offset {} lies outside a storage of {length} elements",
            layout.shape(),
            layout.strides(),
            layout.offset()
        );
        let view = self.view.reinterpret(layout, dtype);
        Ok(Self { view, device: self.device.clone(), batch: self.batch.clone() })
    }

    /// Another view of its storage.
    pub(crate) fn with_layout(&self, layout: Layout) -> Result<Self> {
        self.reinterpret(layout, self.dtype())
    }

    /// Whether writing it replaces all that its storage holds.
    pub(crate) fn fills_storage(&self) -> bool {
        self.view.fills_storage()
    }

    /// How its elements relate to another tensor's.
    #[inline]
    pub(crate) fn overlap(&self, other: &Self) -> Overlap {
        self.view.overlap(&other.view)
    }

    /// Refuses an operand that is on another device.
    #[inline]
    pub(crate) fn check_on(&self, device: &Device, name: &str) -> Result<()> {
        ensure!(
            self.device() == device || self.device().name() != device.name(),
            "{name} ({self:?}) is on a second opening of {device}, by another runtime or another \
             `open`, which has memory of its own; move it with `to_device`"
        );
        ensure!(self.device() == device, "{name} ({self:?}) is not on {device}");
        Ok(())
    }

    /// Refuses a target in which two elements are one.
    #[inline]
    pub(crate) fn check_writable(&self, name: &str) -> Result<()> {
        ensure!(
            !self.layout().overlaps_itself(),
            "{name} ({self:?}) overlaps itself, so it cannot be written"
        );
        Ok(())
    }

    /// Refuses an input that partly overlaps this target, and tells whether one with gaps might.
    #[inline]
    pub(crate) fn check_apart(&self, input: &Self, name: &str) -> Result<bool> {
        let overlap = self.overlap(input);
        ensure!(
            overlap != Overlap::Partial,
            "{name} ({input:?}) partly overlaps the output ({self:?}); copy it first"
        );
        Ok(overlap == Overlap::Possible)
    }
}

impl<'a> From<&'a Tensor> for opdock_exec::Operand<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        tensor.as_view().into()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype(), self.shape())?;
        if !self.is_contiguous() {
            write!(f, " with strides {:?}", self.strides())?;
        }
        if self.offset() != 0 {
            write!(f, " at offset {}", self.offset())?;
        }
        write!(f, " on {}", self.device())?;
        self.levels().try_for_each(|level| write!(f, " in a batch of {}", level.size()))
    }
}
