//! The everyday data-dependent operators as methods. `docs/data-dependent.md` has the details.

use crate::ops::call;
use crate::{Result, Tensor};

impl Tensor {
    /// A tensor shaped like `index`, each element of which replaces its own coordinate along `dim`.
    pub fn gather(&self, dim: i64, index: &Self) -> Result<Self> {
        call!("gather", self, dim, index)
    }

    /// The slices along `dim` at a vector of indices.
    pub fn index_select(&self, dim: i64, index: &Self) -> Result<Self> {
        call!("index_select", self, dim, index)
    }

    /// Writes `src` to the elements that [`gather`](Self::gather) would read. Any one of several
    /// duplicates wins.
    pub fn scatter_(&self, dim: i64, index: &Self, src: &Self) -> Result<()> {
        call!("scatter_.src", self, dim, index, src)
    }

    /// Adds `src` to the elements that [`gather`](Self::gather) would read, duplicates included.
    pub fn scatter_add_(&self, dim: i64, index: &Self, src: &Self) -> Result<()> {
        call!("scatter_add_", self, dim, index, src)
    }

    /// A vector of the elements where `mask` is true.
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        call!("masked_select", self, mask)
    }

    /// A row of coordinates for each element that is not zero.
    pub fn nonzero(&self) -> Result<Self> {
        call!("nonzero", self)
    }

    /// The running sums along `dim`, in i64 unless it holds floats.
    pub fn cumsum(&self, dim: i64) -> Result<Self> {
        call!("cumsum", self, dim)
    }

    /// The values in stable order along `dim`, and the indices that they had. NaN is the greatest.
    pub fn sort(&self, dim: i64, descending: bool) -> Result<(Self, Self)> {
        call!("sort.stable", self, true, dim, descending)
    }

    /// The `k` greatest values along `dim`, greatest first, and their indices.
    pub fn topk(&self, k: i64, dim: i64) -> Result<(Self, Self)> {
        call!("topk", self, k, dim)
    }
}
