//! Reductions, matrix products and concatenation as methods.

use opdock_base::invalid;

use crate::ops::{call, call_on};
use crate::{DType, Device, Result, Scalar, Tensor};

impl Tensor {
    /// The numbers from `start` up to but without `end`, `step` apart.
    pub fn arange<T: Into<Scalar>>(
        device: &Device,
        start: T,
        end: T,
        step: T,
        dtype: DType,
    ) -> Result<Self> {
        call_on!(device, "arange.start_step", start.into(), end.into(), step.into(), dtype)
    }

    /// The tensors joined along one of their dimensions.
    pub fn cat(tensors: &[Self], dim: i64) -> Result<Self> {
        call_on!(device_of(tensors, "cat")?, "cat", tensors, dim)
    }

    /// Tensors of one shape joined along a new dimension.
    pub fn stack(tensors: &[Self], dim: i64) -> Result<Self> {
        call_on!(device_of(tensors, "stack")?, "stack", tensors, dim)
    }

    /// The sum along `dims`, or along all if there are none. Integers and bools sum as i64.
    pub fn sum(&self, dims: &[i64], keepdim: bool) -> Result<Self> {
        call!("sum.dim_IntList", self, dims, keepdim)
    }

    /// The mean along `dims`, or along all if there are none.
    pub fn mean(&self, dims: &[i64], keepdim: bool) -> Result<Self> {
        call!("mean.dim", self, dims, keepdim)
    }

    /// The variance along `dims`, or along all if there are none. The sum of squares is divided by
    /// the count less `correction`, which PyTorch sets to 1 by default.
    pub fn var(&self, dims: &[i64], correction: i64, keepdim: bool) -> Result<Self> {
        call!("var.correction", self, dims, correction, keepdim)
    }

    /// The greatest element along `dims`, or along all if there are none. NaN is the greatest.
    pub fn amax(&self, dims: &[i64], keepdim: bool) -> Result<Self> {
        call!("amax", self, dims, keepdim)
    }

    /// The least element along `dims`, or along all if there are none. NaN is the least.
    pub fn amin(&self, dims: &[i64], keepdim: bool) -> Result<Self> {
        call!("amin", self, dims, keepdim)
    }

    /// The index of the first greatest element along `dim`.
    pub fn argmax(&self, dim: i64, keepdim: bool) -> Result<Self> {
        call!("argmax", self, dim, keepdim)
    }

    /// The index of the first least element along `dim`.
    pub fn argmin(&self, dim: i64, keepdim: bool) -> Result<Self> {
        call!("argmin", self, dim, keepdim)
    }

    /// The matrix product over the last two dimensions; the others broadcast. A vector counts as a
    /// row on the left and as a column on the right, and the result lacks that dimension.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        call!("matmul", self, other)
    }

    /// `self` times the transpose of `weight`, plus `bias`.
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        call!("linear", self, weight, bias)
    }
}

fn device_of<'a>(tensors: &'a [Tensor], operator: &'static str) -> Result<&'a Device> {
    let empty = || invalid!("tensors is an empty list").in_operator(operator);
    tensors.first().map(Tensor::device).ok_or_else(empty)
}
