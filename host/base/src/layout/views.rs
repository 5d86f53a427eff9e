//! The layouts of views.

use super::{Dims, Layout, axes, axis, count};
use crate::Result;
use crate::{ensure, invalid};

impl Layout {
    /// A dimension of a tensor that must have one.
    fn existing_axis(&self, dim: i64) -> Result<usize> {
        ensure!(self.rank() > 0, "self is 0-dimensional, and has no dim {dim}");
        axis(dim, self.rank())
    }

    pub fn permute(&self, dims: &[i64]) -> Result<Self> {
        ensure!(dims.len() == self.rank(), "dims {dims:?} do not permute shape {:?}", self.shape);
        let order = axes(dims, self.rank())?.into_iter();
        Self::from_dims(order.map(|dim| (self.shape[dim], self.strides[dim])), self.offset)
    }

    pub fn transpose(&self, dim0: i64, dim1: i64) -> Result<Self> {
        let (dim0, dim1) = (axis(dim0, self.rank())?, axis(dim1, self.rank())?);
        let swapped = |dim| {
            if dim == dim0 {
                dim1
            } else if dim == dim1 {
                dim0
            } else {
                dim
            }
        };
        self.permute(&(0..self.rank()).map(|dim| swapped(dim) as i64).collect::<Dims>())
    }

    /// Every `step`th element of `start..end`, where both clamp and may count from the end.
    pub fn slice(&self, dim: i64, start: i64, end: i64, step: i64) -> Result<Self> {
        let dim = self.existing_axis(dim)?;
        ensure!(step > 0, "step {step} is not positive");
        let (extent, stride) = (self.shape[dim], self.strides[dim]);
        let clamped = |index: i64| if index < 0 { index + extent } else { index }.clamp(0, extent);
        let (start, end) = (clamped(start), clamped(end));
        let (mut shape, mut strides) = (self.shape.clone(), self.strides.clone());
        shape[dim] = if end > start { (end - start - 1) / step + 1 } else { 0 };
        // A step that overflows leaves one element at most, whose stride says nothing.
        strides[dim] =
            stride.checked_mul(step).filter(|&stride| stride < i64::MAX / 32).unwrap_or(stride);
        Self::new(&shape, &strides, self.offset + start * stride)
    }

    pub fn narrow(&self, dim: i64, start: i64, length: i64) -> Result<Self> {
        let extent = self.shape[self.existing_axis(dim)?];
        let first = if start < 0 { start + extent } else { start };
        ensure!(
            (0..=extent).contains(&first) && (0..=extent - first).contains(&length),
            "{length} elements from {start} do not fit dim {dim} of shape {:?}",
            self.shape
        );
        self.slice(dim, first, first + length, 1)
    }

    pub fn select(&self, dim: i64, index: i64) -> Result<Self> {
        let dim = self.existing_axis(dim)?;
        let extent = self.shape[dim];
        ensure!(
            (-extent..extent).contains(&index),
            "index {index} is out of range for dim {dim} of shape {:?}",
            self.shape
        );
        self.without(&[dim], self.offset + index.rem_euclid(extent) * self.strides[dim], None)
    }

    /// Drops those of `dims` whose extent is 1.
    pub fn squeeze(&self, dims: &[i64]) -> Result<Self> {
        let mut dims = axes(dims, self.rank())?;
        dims.retain(|&dim| self.shape.get(dim) == Some(&1));
        self.without(&dims, self.offset, None)
    }

    fn without(&self, dims: &[usize], offset: i64, appended: Option<(i64, i64)>) -> Result<Self> {
        let kept = self.dims().enumerate().filter(|(dim, _)| !dims.contains(dim));
        Self::from_dims(kept.map(|(_, kept)| kept).chain(appended), offset)
    }

    pub fn unsqueeze(&self, dim: i64) -> Result<Self> {
        let dim = axis(dim, self.rank() + 1)?;
        let stride = self.dims().nth(dim).map_or(1, |(extent, stride)| extent * stride);
        let dims = self.dims().take(dim).chain([(1, stride)]).chain(self.dims().skip(dim));
        Self::from_dims(dims, self.offset)
    }

    /// Broadcasts to `shape`, in which -1 keeps an extent.
    pub fn expand(&self, shape: &[i64]) -> Result<Self> {
        let mismatch = || invalid!("shape {:?} does not expand to {shape:?}", self.shape);
        let added = shape.len().checked_sub(self.rank()).ok_or_else(mismatch)?;
        count(&shape.iter().map(|&extent| extent.max(0)).collect::<Dims>())?;
        let mut dims = vec![(0, 0); shape.len()];
        for (dim, &wanted) in shape.iter().enumerate().rev() {
            let outside = dims.get(dim + 1).map_or(0, |(extent, stride)| extent * stride);
            dims[dim] = match dim.checked_sub(added).map(|own| (self.shape[own], self.strides[own]))
            {
                Some((extent, stride)) if wanted == extent || wanted == -1 => (extent, stride),
                None if wanted == 1 => (1, outside),
                Some((1, _)) | None if wanted >= 0 => (wanted, 0),
                _ => return Err(mismatch()),
            };
        }
        Self::from_dims(dims, self.offset)
    }

    pub fn diagonal(&self, offset: i64, dim1: i64, dim2: i64) -> Result<Self> {
        let (rows, columns) = (self.existing_axis(dim1)?, self.existing_axis(dim2)?);
        ensure!(rows != columns, "dim1 and dim2 are both {rows}");
        let (shifted, other) = if offset < 0 { (rows, columns) } else { (columns, rows) };
        let shift = offset.saturating_abs();
        let length = (self.shape[shifted] - shift).clamp(0, self.shape[other]);
        let start = if length > 0 { shift * self.strides[shifted] } else { 0 };
        let diagonal = (length, self.strides[rows] + self.strides[columns]);
        self.without(&[rows, columns], self.offset + start, Some(diagonal))
    }

    /// Windows of `size` elements, `step` apart, along a new last dimension.
    pub fn unfold(&self, dim: i64, size: i64, step: i64) -> Result<Self> {
        let dim = axis(dim, self.rank())?;
        let (extent, stride) = self.dims().nth(dim).unwrap_or((1, 1));
        ensure!((0..=extent).contains(&size), "size {size} does not fit an extent of {extent}");
        ensure!(step > 0, "step {step} is not positive");
        let windows = ((extent - size) / step + 1, stride * step.min(extent.max(1)));
        let dims = self.dims().enumerate().map(|(at, kept)| if at == dim { windows } else { kept });
        Self::from_dims(dims.chain([(size, stride)]), self.offset)
    }

    /// `shape` with its -1 resolved, if it has as many elements as this.
    pub fn resolve(&self, shape: &[i64]) -> Result<Dims> {
        let mut resolved = Dims::from_slice(shape);
        if let Some(unknown) = shape.iter().position(|&extent| extent == -1) {
            resolved[unknown] = 1;
            let known = count(&resolved).ok().filter(|&known| known > 0);
            resolved[unknown] = self.numel
                / known.ok_or_else(|| invalid!("the -1 in shape {shape:?} cannot be resolved"))?;
        }
        ensure!(
            count(&resolved)? == self.numel,
            "shape {shape:?} does not hold the {} elements of shape {:?}",
            self.numel,
            self.shape
        );
        Ok(resolved)
    }

    /// The same elements in a resolved shape, unless the strides cannot express it.
    pub fn view(&self, shape: &[i64]) -> Result<Option<Self>> {
        if self.contiguous {
            return Ok(Some(Self { offset: self.offset, ..Self::contiguous(shape)? }));
        }
        // Runs of dimensions that step evenly can be cut anew, but no new dimension may span two.
        let mut runs: Vec<(i64, i64)> = Vec::new();
        for (extent, stride) in self.dims().rev().filter(|&(extent, _)| extent != 1) {
            match runs.last_mut() {
                Some((length, step)) if *length * *step == stride => *length *= extent,
                _ => runs.push((extent, stride)),
            }
        }
        let mut runs = runs.into_iter();
        let (mut left, mut stride) = runs.next().unwrap_or((1, 1));
        let mut strides = Dims::from_elem(0, shape.len());
        for (dim, &extent) in shape.iter().enumerate().rev() {
            if left == 1 && extent != 1 {
                (left, stride) = runs.next().unwrap_or((1, stride));
            }
            if left % extent != 0 {
                return Ok(None);
            }
            strides[dim] = stride;
            (left, stride) = (left / extent, stride * extent);
        }
        Self::new(shape, &strides, self.offset).map(Some)
    }
}
