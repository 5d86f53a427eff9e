//! Where a tensor's elements lie in its storage.

mod infer;
mod overlap;
mod transfer;
mod views;

use std::ops::Range;

use smallvec::SmallVec;

pub use infer::MemoryFormat;
pub use infer::broadcast;
pub use overlap::Overlap;

use crate::{MAX_RANK, Result};
use crate::{ensure, invalid};

/// Extents, strides or dimensions.
pub type Dims = SmallVec<[i64; 4]>;

/// A shape, its strides and an offset, all in elements. No position in it overflows an i64.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    shape: Dims,
    strides: Dims,
    offset: i64,
    numel: i64,
    contiguous: bool,
}

impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        // `SmallVec::clone` copies one element at a time.
        Self {
            shape: Dims::from_slice(&self.shape),
            strides: Dims::from_slice(&self.strides),
            ..*self
        }
    }
}

impl Layout {
    /// The layout of a tensor, whose strides and offset are never negative.
    pub fn new(shape: &[i64], strides: &[i64], offset: i64) -> Result<Self> {
        ensure!(strides.iter().all(|&stride| stride >= 0), "the strides {strides:?} are negative");
        ensure!(offset >= 0, "the offset {offset} is negative");
        Self::affine(shape, strides, offset)
    }

    /// Any affine function of the coordinates.
    pub fn affine(shape: &[i64], strides: &[i64], offset: i64) -> Result<Self> {
        ensure!(shape.len() == strides.len(), "shape {shape:?} has the strides {strides:?}");
        let numel = count(shape)?;
        let reach = shape.iter().zip(strides).try_fold(
            offset.saturating_abs(),
            |reach, (extent, stride)| {
                reach.checked_add((*extent).max(1).checked_mul(stride.checked_abs()?)?)
            },
        );
        ensure!(reach.is_some(), "shape {shape:?} with strides {strides:?} overflows an i64");
        let contiguous = numel == 0 || is_packed(shape.iter().zip(strides).rev());
        let (shape, strides) = (Dims::from_slice(shape), Dims::from_slice(strides));
        Ok(Self { shape, strides, offset, numel, contiguous })
    }

    /// Row-major, from the start of a storage.
    #[inline]
    pub fn contiguous(shape: &[i64]) -> Result<Self> {
        if let [numel @ 0..=MOST_ELEMENTS] = *shape {
            let single = |value| Dims::from_buf_and_len([value; 4], 1);
            return Ok(Self {
                shape: single(numel),
                strides: single(1),
                offset: 0,
                numel,
                contiguous: true,
            });
        }
        let (numel, shape) = (count(shape)?, Dims::from_slice(shape));
        let mut strides = Dims::from_slice(&shape);
        let mut stride = 1;
        for entry in strides.iter_mut().rev() {
            stride *= std::mem::replace(entry, stride).max(1);
        }
        Ok(Self { shape, strides, offset: 0, numel, contiguous: true })
    }

    #[inline]
    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    #[inline]
    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    #[inline]
    pub fn offset(&self) -> i64 {
        self.offset
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    #[inline]
    pub fn numel(&self) -> i64 {
        self.numel
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.contiguous
    }

    /// Whether the elements fill a range of the storage, once each, in some order of dimensions.
    pub fn is_dense(&self) -> bool {
        self.contiguous
            || is_packed(self.by_rising_stride().iter().map(|(extent, stride)| (extent, stride)))
    }

    /// The positions from the first element to the last. The layout has elements.
    #[inline]
    pub fn span(&self) -> Range<i64> {
        let length = if self.contiguous {
            self.numel
        } else {
            1 + self.dims().map(|(extent, stride)| (extent - 1) * stride).sum::<i64>()
        };
        self.offset..self.offset + length
    }

    /// The stride along dimension `dim` of a shape of that rank, to which this one broadcasts.
    #[inline]
    pub fn broadcast_stride(&self, rank: usize, dim: usize) -> i64 {
        match (dim + self.rank()).checked_sub(rank) {
            Some(own) if self.shape[own] != 1 => self.strides[own],
            _ => 0,
        }
    }

    /// Each element's position, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = i64> {
        let mut coordinates = Dims::from_elem(0, self.rank());
        let mut position = self.offset;
        (0..self.numel).map(move |_| {
            let current = position;
            for (coordinate, (extent, stride)) in coordinates.iter_mut().zip(self.dims()).rev() {
                *coordinate += 1;
                position += stride;
                if *coordinate < extent {
                    break;
                }
                position -= std::mem::take(coordinate) * stride;
            }
            current
        })
    }

    /// Each dimension's extent and stride.
    fn dims(&self) -> impl DoubleEndedIterator<Item = (i64, i64)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    fn from_dims(dims: impl IntoIterator<Item = (i64, i64)>, offset: i64) -> Result<Self> {
        let (shape, strides): (Dims, Dims) = dims.into_iter().unzip();
        Self::new(&shape, &strides, offset)
    }

    /// The extents and strides of the dimensions that have more than one element.
    fn by_rising_stride(&self) -> SmallVec<[(i64, i64); 4]> {
        let mut dims: SmallVec<_> = self.dims().filter(|&(extent, _)| extent > 1).collect();
        dims.sort_unstable_by_key(|&(_, stride)| stride);
        dims
    }
}

/// Whether each stride, innermost first, is the number of elements inside it.
fn is_packed<'a>(dims: impl Iterator<Item = (&'a i64, &'a i64)>) -> bool {
    let mut inside = 1;
    dims.filter(|&(&extent, _)| extent != 1).all(|(extent, &stride)| {
        let packed = stride == inside;
        inside *= extent;
        packed
    })
}

/// So that their bytes fit an i64, in the widest dtype.
const MOST_ELEMENTS: i64 = i64::MAX / 16;

/// The number of elements of a valid shape.
#[inline]
pub fn count(shape: &[i64]) -> Result<i64> {
    ensure!(shape.len() <= MAX_RANK, "rank {} is over the limit of {MAX_RANK}", shape.len());
    let (mut product, mut empty) = (1_i64, false);
    for &extent in shape {
        ensure!(extent >= 0, "shape {shape:?} has a negative extent");
        empty |= extent == 0;
        // An empty tensor's strides must fit too.
        product = (product.checked_mul(extent.max(1)).filter(|&product| product <= MOST_ELEMENTS))
            .ok_or_else(|| invalid!("the size of shape {shape:?} overflows"))?;
    }
    Ok(if empty { 0 } else { product })
}

/// A dimension that may count from the end. Rank 0 accepts 0 and -1, as ATen does.
pub fn axis(dim: i64, rank: usize) -> Result<usize> {
    let bound = rank.max(1) as i64;
    ensure!((-bound..bound).contains(&dim), "dim {dim} is out of range for rank {rank}");
    Ok(dim.rem_euclid(bound) as usize)
}

/// Several different dimensions, in the order given.
pub fn axes(dims: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for &dim in dims {
        let axis = axis(dim, rank)?;
        ensure!(!found.contains(&axis), "dim {axis} appears twice in {dims:?}");
        found.push(axis);
    }
    Ok(found)
}
