//! Cuts work into blocks, so that its temporaries stay small however large its tensors are.

use std::ops::Range;

use opdock_base::layout::Dims;

use crate::{DType, Device, Result, Tensor};

/// The least and the most bytes of scratch for a device that does not ask for a size. Much beyond
/// the most, a launch costs nothing beside a block's work on any GPU.
const SCRATCH_BYTES: [usize; 2] = [16 << 20, 1 << 30];

/// Between those bounds, the scratch is one part in this many of the device's memory.
const MEMORY_PARTS: usize = 128;

/// A range along each of several dimensions.
pub(in crate::ops) struct Block(pub(in crate::ops) Vec<Range<i64>>);

/// About the most elements, of four bytes each, in one block's temporaries. A CPU asks for what
/// stays in its cache. A GPU is served best by few launches, and so by what its memory can spare.
pub(in crate::ops) fn scratch(device: &Device) -> i64 {
    let (info, [least, most]) = (device.info(), SCRATCH_BYTES);
    let share = (info.memory.unwrap_or(0) / MEMORY_PARTS).clamp(least, most);
    let bytes = info.block_bytes.unwrap_or(share);
    (info.max_allocation.map_or(bytes, |largest| bytes.min(largest / 2)) / 4) as i64
}

/// Blocks that cover `shape` in row-major order, where a position needs `cost` elements of
/// [`scratch`].
pub(in crate::ops) fn blocks(
    device: &Device,
    shape: &[i64],
    cost: i64,
) -> impl Iterator<Item = Block> + use<> {
    let shape = shape.to_vec();
    let mut room = (scratch(device) / cost.max(1)).max(1);
    let mut cuts = vec![(0, 0); shape.len()];
    for (cut, &extent) in cuts.iter_mut().zip(&shape).rev() {
        let length = divide_up(extent, divide_up(extent, room).max(1));
        *cut = (divide_up(extent, length.max(1)), length);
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
pub(in crate::ops) fn is_large_index(
    device: &Device,
    count: i64,
    elements: i64,
    dtype: DType,
) -> bool {
    let (bytes, result_bytes) =
        (count.saturating_mul(8), elements.saturating_mul(dtype.size() as i64));
    count > scratch(device) / INDEX_COST && bytes > result_bytes / 4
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
