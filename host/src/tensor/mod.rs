//! Strided tensors.

mod batched;
mod dense;
mod element;
mod indexing;
mod nn;
mod pointwise;
mod random;
mod storage;
mod transfer;
mod views;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use opdock_plugin::DType;

pub use element::Element;
pub(crate) use element::{decode, encode};
pub use pointwise::Operand;
pub(crate) use storage::Storage;
pub(crate) use transfer::zeroed;

use crate::error::ensure;
use crate::layout::{self, Layout, Overlap};
use crate::{Device, MemoryFormat, Result, Scalar};

/// A view of a storage on a device.
///
/// Cloning makes another view of the same elements; [`duplicate`](Self::duplicate) copies them.
/// Methods have ATen's names and meanings, and those that end in `_` work in place. Calls from
/// several threads take effect one launch at a time, in some order.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    /// `None` for the view that the storage was made for. So a tensor is two words, which keeps
    /// long lists cheap, and a new one is a single allocation.
    view: Option<Arc<Derived>>,
}

/// Any other view than the storage's own. It is [batched](batched) if `batch` has a level.
struct Derived {
    view: View,
    batch: batched::Batch,
}

/// How a tensor reads its storage. It lies within the storage, unless it has no elements.
struct View {
    layout: Layout,
    dtype: DType,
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
        // Deferred work may be all that still holds some buffer, which this one can then take over.
        let planned = device.fusion().storages() > 0;
        Storage::new(device, View { layout, dtype }, planned).map(Self::whole)
    }

    #[inline]
    fn whole(storage: Arc<Storage>) -> Self {
        Self { storage, view: None }
    }

    /// A tensor with unspecified elements, and this one's device, shape and batch.
    pub(crate) fn empty_like(&self, dtype: DType, format: MemoryFormat) -> Result<Self> {
        let layout = self.layout().like(format)?;
        if self.is_batched() {
            return Self::allocate_batch(
                self.device(),
                layout,
                dtype,
                &crate::vmap::levels([self])?,
            );
        }
        Self::allocate(self.device(), layout, dtype)
    }

    /// Where its elements are.
    #[inline]
    pub fn device(&self) -> &Device {
        self.storage.device()
    }

    /// What its elements are.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.parts().dtype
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
        Arc::ptr_eq(&self.storage, &other.storage)
    }

    /// A dimension that may count from the end, as an index.
    pub(crate) fn axis(&self, dim: i64) -> Result<usize> {
        layout::axis(dim, self.rank())
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.parts().layout
    }

    #[inline]
    fn parts(&self) -> &View {
        self.view.as_deref().map_or(self.storage.original(), |derived| &derived.view)
    }

    #[inline]
    pub(crate) fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    /// Another view of its storage, in any dtype.
    pub(crate) fn reinterpret(&self, layout: Layout, dtype: DType) -> Result<Self> {
        let length = (self.storage.bytes() / dtype.size()) as i64;
        let batch = self.batch().to_vec();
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
        Ok(Self {
            storage: self.storage.clone(),
            view: Some(Arc::new(Derived { view: View { layout, dtype }, batch })),
        })
    }

    /// Another view of its storage.
    pub(crate) fn with_layout(&self, layout: Layout) -> Result<Self> {
        self.reinterpret(layout, self.dtype())
    }

    /// The bytes from its first element to its last. It has elements.
    #[inline]
    pub(crate) fn byte_span(&self) -> Range<usize> {
        let span = self.layout().span();
        span.start as usize * self.dtype().size()..span.end as usize * self.dtype().size()
    }

    /// Whether writing it replaces all that its storage holds.
    pub(crate) fn fills_storage(&self) -> bool {
        self.layout().is_dense() && self.byte_span().len() == self.storage.bytes()
    }

    /// How its elements relate to another tensor's.
    #[inline]
    pub(crate) fn overlap(&self, other: &Self) -> Overlap {
        if !self.shares_storage(other) {
            Overlap::Apart
        } else if self.dtype().size() == other.dtype().size() {
            self.layout().overlap(other.layout())
        } else {
            Overlap::Possible
        }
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
