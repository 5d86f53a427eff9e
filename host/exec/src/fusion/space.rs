//! The one iteration space of steps whose shapes differ by reshapes and broadcasts.
//!
//! Such steps agree on each element's row-major index, so a dimension is named by its *weight*: what
//! one step along it adds to that index. The shape `[2, 3, 4]` has the weights 12, 4 and 1.

use std::ops::Range;

use opdock_base::layout::{Dims, Layout};
use opdock_base::{MAX_RANK, Result};
use smallvec::SmallVec;

use crate::graph::runs;

/// Some dimensions of a space, whatever shape it is given: from the weight of each stretch of them
/// to that of the next dimension outside it. Innermost first.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Axes(SmallVec<[Range<i64>; 2]>);

/// The weight of each dimension of several elements, innermost first, with its index and extent.
fn weighted(shape: &[i64]) -> impl Iterator<Item = (i64, usize, i64)> {
    let dims = shape.iter().enumerate().rev().filter(|(_, extent)| **extent > 1);
    dims.scan(1, |weight, (dim, &extent)| {
        Some((std::mem::replace(weight, *weight * extent), dim, extent))
    })
}

impl Axes {
    /// The dimensions of `shape` that have a bit in `mask`.
    pub(super) fn new(shape: &[i64], mask: u32) -> Self {
        let mut stretches = SmallVec::<[Range<i64>; 2]>::new();
        for (weight, _, extent) in weighted(shape).filter(|(_, dim, _)| mask >> dim & 1 == 1) {
            match stretches.last_mut() {
                Some(inner) if inner.end == weight => inner.end *= extent,
                _ => stretches.push(weight..weight * extent),
            }
        }
        Self(stretches)
    }

    /// The product of their extents.
    pub(super) fn numel(&self) -> i64 {
        self.0.iter().map(|stretch| stretch.end / stretch.start).product()
    }

    /// A bit for each dimension of `shape` that is among them, if those in `absent` are left out.
    pub(super) fn mask(&self, shape: &[i64], absent: u32) -> u32 {
        let (mut weight, mut mask) = (1, 0);
        for dim in (0..shape.len()).rev().filter(|dim| absent >> dim & 1 == 0) {
            mask |= u32::from(self.0.iter().any(|stretch| stretch.contains(&weight))) << dim;
            weight *= shape[dim];
        }
        mask
    }
}

/// A number of elements, and the dimensions that some operand's strides keep apart.
#[derive(Clone, Default)]
pub(super) struct Space {
    pub(super) numel: i64,
    /// The weights at which a dimension must begin, rising. Each divides the next, and `numel`.
    breaks: Dims,
}

impl Space {
    /// That of a shape whose dimensions merge with the next inner one, but for those in `breaks`.
    #[inline]
    pub(super) fn new(shape: &[i64], breaks: u32) -> Self {
        let mut space = Self { numel: shape.iter().product(), breaks: Dims::new() };
        if breaks != 0 {
            let apart = weighted(shape).filter(|(_, dim, _)| breaks >> dim & 1 == 1);
            space.breaks.extend(apart.map(|(weight, ..)| weight));
        }
        space
    }

    /// The space that serves both, if there is one: `[6, 4]` and `[4, 6]` have none.
    #[inline]
    pub(super) fn joined(&self, other: &Self) -> Option<Self> {
        match (self.numel == other.numel, other.breaks.is_empty()) {
            (true, true) => {
                Some(Self { numel: self.numel, breaks: Dims::from_slice(&self.breaks) })
            }
            (true, false) => {
                Self::checked(self.numel, self.breaks.iter().chain(&other.breaks).copied())
            }
            (false, _) => None,
        }
    }

    /// The larger space that broadcasts this one along `axes`.
    pub(super) fn broadcast(&self, axes: &Axes) -> Option<Self> {
        let moved = self.breaks.iter().map(|&weight| {
            axes.0.iter().fold(weight, |weight, stretch| match weight > stretch.start {
                true => weight * (stretch.end / stretch.start),
                false => weight,
            })
        });
        let added = axes.0.iter().flat_map(|stretch| [stretch.start, stretch.end]);
        Self::checked(self.numel * axes.numel(), moved.chain(added))
    }

    fn checked(numel: i64, weights: impl Iterator<Item = i64>) -> Option<Self> {
        let mut breaks: Dims = weights.filter(|&weight| weight != 1 && weight != numel).collect();
        breaks.sort_unstable();
        breaks.dedup();
        let outer = breaks.iter().skip(1).chain([&numel]);
        let nests = breaks.iter().zip(outer).all(|(inner, outer)| outer % inner == 0);
        (nests && breaks.len() < MAX_RANK).then_some(Self { numel, breaks })
    }

    /// Its shape of fewest dimensions.
    pub(super) fn shape(&self) -> Dims {
        let inner = self.breaks.iter().rev().chain(&[1]);
        let outer = [&self.numel].into_iter().chain(self.breaks.iter().rev());
        outer.zip(inner).map(|(outer, inner)| outer / inner).collect()
    }
}

/// An operand's layout in the shape of a space that its step is part of. It has extents of 1 along
/// the dimensions in `broadcast`.
pub(super) fn laid_out(layout: &Layout, shape: &[i64], broadcast: u32) -> Result<Layout> {
    let (mut extents, mut strides) =
        (Dims::from_elem(1, shape.len()), Dims::from_elem(0, shape.len()));
    let (mut runs, mut left, mut stride) = (runs(layout).into_iter(), 1, 0);
    for dim in (0..shape.len()).rev().filter(|dim| broadcast >> dim & 1 == 0) {
        if left == 1 {
            (left, stride) = runs.next().unwrap_or((1, 0));
        }
        (extents[dim], strides[dim]) = (shape[dim], stride);
        (left, stride) = (left / shape[dim], stride * shape[dim]);
    }
    Layout::affine(&extents, &strides, layout.offset())
}
