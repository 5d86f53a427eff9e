//! Regrouping, splitting, repeating and padding as methods.

use opdock_base::{ensure, invalid};

use crate::ops::call;
use crate::{Result, Scalar, Tensor};

impl Tensor {
    /// With the dimensions from `start_dim` to `end_dim`, both included, joined into one.
    ///
    /// ```
    /// # use opdock::{DType, Runtime, Tensor};
    /// # let device = Runtime::new().device("reference")?;
    /// let x = Tensor::zeros(&device, &[2, 3, 4], DType::F32)?.flatten(1, -1)?;
    /// assert_eq!(x.unflatten(1, &[-1, 6])?.shape(), [2, 2, 6]);
    /// assert_eq!(x.chunk(3, -1)?[0].repeat_interleave(2, 0)?.shape(), [4, 4]);
    /// # Ok::<(), opdock::Error>(())
    /// ```
    pub fn flatten(&self, start_dim: i64, end_dim: i64) -> Result<Self> {
        named("flatten", || {
            let (first, last) = (self.axis(start_dim)?, self.axis(end_dim)?);
            ensure!(first <= last, "start_dim ({start_dim}) comes after end_dim ({end_dim})");
            let mut shape = self.padded_to(1)?.shape().to_vec();
            let joined = shape.drain(first..=last).product();
            shape.insert(first, joined);
            self.reshape(&shape)
        })
    }

    /// A view with one dimension split into several, of which one extent may be -1.
    pub fn unflatten(&self, dim: i64, sizes: &[i64]) -> Result<Self> {
        named("unflatten", || {
            let (axis, extent) = (self.axis(dim)?, self.size(dim)?);
            let sizes = opdock_base::layout::Layout::contiguous(&[extent])?.resolve(sizes);
            let misfit = |_| invalid!("dim {dim} of {self:?} cannot be split into those sizes");
            let mut shape = self.padded_to(1)?.shape().to_vec();
            shape.splice(axis..=axis, sizes.map_err(misfit)?);
            self.view(&shape)
        })
    }

    /// Views of `size` elements each along `dim`. The last may be shorter.
    pub fn split(&self, size: i64, dim: i64) -> Result<Vec<Self>> {
        call!("split.Tensor", self, size, dim)
    }

    /// Views with those extents along `dim`, which must add up to its own.
    pub fn split_with_sizes(&self, sizes: &[i64], dim: i64) -> Result<Vec<Self>> {
        call!("split_with_sizes", self, sizes, dim)
    }

    /// At most `chunks` views of one size along `dim`. The last may be shorter.
    pub fn chunk(&self, chunks: i64, dim: i64) -> Result<Vec<Self>> {
        named("chunk", || {
            ensure!(chunks > 0, "chunks is {chunks}, but must be positive");
            self.split(self.size(dim)?.unsigned_abs().div_ceil(chunks as u64) as i64, dim)
        })
    }

    /// A view of each index along `dim`, without that dimension.
    pub fn unbind(&self, dim: i64) -> Result<Vec<Self>> {
        named("unbind", || (0..self.size(dim)?).map(|index| self.select(dim, index)).collect())
    }

    /// Tiled that many times along each dimension: `[a, b]` twice is `[a, b, a, b]`.
    pub fn repeat(&self, repeats: &[i64]) -> Result<Self> {
        call!("repeat", self, repeats)
    }

    /// With each index along `dim` repeated in place: `[a, b]` twice is `[a, a, b, b]`.
    pub fn repeat_interleave(&self, repeats: i64, dim: i64) -> Result<Self> {
        named("repeat_interleave", || {
            ensure!(repeats >= 0, "repeats is {repeats}, but must not be negative");
            let axis = self.axis(dim)? as i64;
            let spread = self.padded_to(1)?.unsqueeze(axis + 1)?;
            let mut shape = spread.shape().to_vec();
            shape[axis as usize + 1] = repeats;
            let copy =
                spread.expand(&shape)?.converted(self.dtype(), crate::MemoryFormat::Contiguous);
            copy?.flatten(axis, axis + 1)
        })
    }

    /// With zeros below a diagonal of its last two dimensions. The main one is 0, and 1 is above it.
    pub fn triu(&self, diagonal: i64) -> Result<Self> {
        call!("triu", self, diagonal)
    }

    /// With zeros above a diagonal, which counts as in [`triu`](Self::triu).
    pub fn tril(&self, diagonal: i64) -> Result<Self> {
        call!("tril", self, diagonal)
    }

    /// In reverse order along `dims`.
    pub fn flip(&self, dims: &[i64]) -> Result<Self> {
        call!("flip", self, dims)
    }

    /// Shifted along `dims`. What leaves at one end comes back at the other.
    pub fn roll(&self, shifts: &[i64], dims: &[i64]) -> Result<Self> {
        call!("roll", self, shifts, dims)
    }

    /// With `value` around it. `widths` has a pair, before and after, for each dimension from the last.
    pub fn pad(&self, widths: &[i64], value: impl Into<Scalar>) -> Result<Self> {
        call!("constant_pad_nd", self, widths, value.into())
    }
}

/// Blames the operator that the caller used for the errors of its parts.
pub(super) fn named<T>(operator: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    body().map_err(|error| error.in_operator(operator))
}
