//! Views, and the copies that change a tensor's layout or dtype.

use opdock_base::invalid;
use opdock_base::layout::Layout;
use opdock_plugin::DType;

use crate::{MemoryFormat, Result, Tensor};

impl Tensor {
    fn viewed(&self, operator: &'static str, layout: Result<Layout>) -> Result<Self> {
        layout
            .and_then(|layout| self.with_layout(layout))
            .map_err(|error| error.in_operator(operator))
    }

    /// Any view that lies within the storage.
    pub fn as_strided(&self, shape: &[i64], strides: &[i64], offset: i64) -> Result<Self> {
        self.viewed("as_strided", Layout::new(shape, strides, offset))
    }

    /// A view of the same elements in another shape, in which one extent may be -1.
    pub fn view(&self, shape: &[i64]) -> Result<Self> {
        let layout = self.layout().resolve(shape).and_then(|shape| self.layout().view(&shape));
        let impossible = || invalid!("no view of {self:?} has shape {shape:?}; use reshape");
        self.viewed("view", layout.and_then(|layout| layout.ok_or_else(impossible)))
    }

    /// As [`view`](Self::view), but a copy where the strides allow no view.
    pub fn reshape(&self, shape: &[i64]) -> Result<Self> {
        let shape = self.layout().resolve(shape).map_err(|error| error.in_operator("reshape"))?;
        match self.layout().view(&shape)? {
            Some(layout) => self.with_layout(layout),
            None => self.contiguous()?.view(&shape),
        }
    }

    /// A view with its dimensions in the order `dims`.
    pub fn permute(&self, dims: &[i64]) -> Result<Self> {
        self.viewed("permute", self.layout().permute(dims))
    }

    /// A view with one dimension moved, and the others in their order.
    pub(crate) fn move_dim(&self, from: usize, to: usize) -> Result<Self> {
        let mut order: Vec<i64> = (0..self.rank() as i64).collect();
        let moved = order.remove(from);
        order.insert(to, moved);
        self.permute(&order)
    }

    /// A view with two dimensions swapped.
    pub fn transpose(&self, dim0: i64, dim1: i64) -> Result<Self> {
        self.viewed("transpose", self.layout().transpose(dim0, dim1))
    }

    /// The transpose of a matrix. A lower rank stays as it is.
    pub fn t(&self) -> Result<Self> {
        if self.rank() > 2 {
            return Err(invalid!("self ({self:?}) has a rank over 2").in_operator("t"));
        }
        self.transpose(0, -1)
    }

    /// A view of every `step`th element of `start..end`. Both clamp, and may count from the end.
    pub fn slice(&self, dim: i64, start: i64, end: i64, step: i64) -> Result<Self> {
        self.viewed("slice", self.layout().slice(dim, start, end, step))
    }

    /// A view of `length` elements from `start`, all of which must exist.
    pub fn narrow(&self, dim: i64, start: i64, length: i64) -> Result<Self> {
        self.viewed("narrow", self.layout().narrow(dim, start, length))
    }

    /// A view of one index along a dimension, without that dimension.
    pub fn select(&self, dim: i64, index: i64) -> Result<Self> {
        self.viewed("select", self.layout().select(dim, index))
    }

    /// A view without those of `dims` whose extent is 1.
    pub fn squeeze(&self, dims: &[i64]) -> Result<Self> {
        self.viewed("squeeze", self.layout().squeeze(dims))
    }

    /// A view with a new dimension of extent 1.
    pub fn unsqueeze(&self, dim: i64) -> Result<Self> {
        self.viewed("unsqueeze", self.layout().unsqueeze(dim))
    }

    /// A view with leading dimensions of extent 1, up to that rank.
    pub(crate) fn padded_to(&self, rank: usize) -> Result<Self> {
        (self.rank()..rank).try_fold(self.clone(), |tensor, _| tensor.unsqueeze(0))
    }

    /// A view broadcast to `shape`, in which -1 keeps an extent.
    pub fn expand(&self, shape: &[i64]) -> Result<Self> {
        self.viewed("expand", self.layout().expand(shape))
    }

    /// A view of a diagonal of two dimensions, along a new last one.
    pub fn diagonal(&self, offset: i64, dim1: i64, dim2: i64) -> Result<Self> {
        self.viewed("diagonal", self.layout().diagonal(offset, dim1, dim2))
    }

    /// A view of windows of `size` elements, `step` apart, along a new last dimension.
    pub fn unfold(&self, dim: i64, size: i64, step: i64) -> Result<Self> {
        self.viewed("unfold", self.layout().unfold(dim, size, step))
    }

    /// A copy of its elements: ATen's `clone`.
    pub fn duplicate(&self) -> Result<Self> {
        self.converted(self.dtype(), MemoryFormat::Preserve)
    }

    /// This tensor if it is contiguous, else a copy that is.
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() {
            Ok(self.clone())
        } else {
            self.converted(self.dtype(), MemoryFormat::Contiguous)
        }
    }

    /// This tensor if it has that dtype, else a converted copy.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            Ok(self.clone())
        } else {
            self.converted(dtype, MemoryFormat::Preserve)
        }
    }

    /// A copy in that dtype and format.
    pub(crate) fn converted(&self, dtype: DType, format: MemoryFormat) -> Result<Self> {
        let copy = self.empty_like(dtype, format)?;
        copy.copy_(self)?;
        Ok(copy)
    }
}
