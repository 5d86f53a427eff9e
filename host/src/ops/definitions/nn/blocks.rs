//! Cuts work into blocks, so that its temporaries stay small however large its tensors are.

use std::ops::Range;

use opdock_base::layout::Dims;

use crate::{DType, Result, Tensor};

/// About the most elements in one block's temporaries. It keeps a GPU busy for much longer than a
/// launch takes, and stays in a CPU's last cache.
const SCRATCH: i64 = 1 << 22;

/// A range along each of several dimensions.
pub(in crate::ops) struct Block(pub(in crate::ops) Vec<Range<i64>>);

/// Blocks that cover `shape` in row-major order, where a position needs `cost` elements of scratch.
pub(in crate::ops) fn blocks(shape: &[i64], cost: i64) -> impl Iterator<Item = Block> + use<> {
    let shape = shape.to_vec();
    let mut room = (SCRATCH / cost.max(1)).max(1);
    let mut cuts = vec![(0, 0); shape.len()];
    for (cut, &extent) in cuts.iter_mut().zip(&shape).rev() {
        let parts = divide_up(extent, room);
        *cut = (parts, divide_up(extent, parts.max(1)));
        room = (room / extent.max(1)).max(1);
    }
    (0..cuts.iter().map(|&(parts, _)| parts).product()).map(move |mut index: i64| {
        let mut ranges = vec![0..0; shape.len()];
        for (dim, &(parts, length)) in cuts.iter().enumerate().rev() {
            let start = index % parts * length;
            ranges[dim] = start..shape[dim].min(start + length);
            index /= parts;
        }
        Block(ranges)
    })
}

/// The cost of a position in the [`blocks`] of a gather: an index is as large as 8 narrow elements.
pub(in crate::ops) const INDEX_COST: i64 = 8;

/// Whether an index of `count` elements is too large to make at once, for a result of that size.
pub(in crate::ops) fn is_large_index(count: i64, elements: i64, dtype: DType) -> bool {
    let (bytes, result_bytes) =
        (count.saturating_mul(8), elements.saturating_mul(dtype.size() as i64));
    count > SCRATCH / INDEX_COST && bytes > result_bytes / 4
}

/// The quotient rounded up, of a number that is not negative and a positive one.
pub(super) fn divide_up(dividend: i64, divisor: i64) -> i64 {
    dividend.unsigned_abs().div_ceil(divisor.unsigned_abs()) as i64
}

impl Block {
    pub(in crate::ops) fn shape(&self) -> Dims {
        self.0.iter().map(|range| range.end - range.start).collect()
    }

    /// The part of `tensor` that it covers, with its ranges along `dims`, as far as those go.
    pub(in crate::ops) fn of(
        &self,
        tensor: &Tensor,
        dims: impl IntoIterator<Item = i64>,
    ) -> Result<Tensor> {
        let mut ranges = dims.into_iter().zip(&self.0);
        ranges.try_fold(tensor.clone(), |part, (dim, range)| {
            part.narrow(dim, range.start, range.end - range.start)
        })
    }

    /// Its part of images `[N, C, ...]`, where it ranges over all dimensions but the channels.
    pub(super) fn of_images(&self, images: &Tensor) -> Result<Tensor> {
        self.of(images, [0].into_iter().chain(2..))
    }
}
