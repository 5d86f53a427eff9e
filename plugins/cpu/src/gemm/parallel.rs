//! Shares a batch of products among the pool's threads, by matrices and then by blocks of them.

use super::matrix::Product;
use super::serial::Method;
use super::tile::HEIGHT;
use super::{Gemms, Sum};
use crate::pool::{Pool, Work, share};

impl Gemms {
    /// Computes `product` of each index below `count`.
    ///
    /// # Safety
    /// The products are valid side by side, and not empty. They differ only in where they lie.
    pub(crate) unsafe fn multiply_batch<T: Sum>(
        &self,
        pool: &Pool,
        count: usize,
        product: impl Fn(usize) -> Product + Sync,
    ) {
        let (first, method) = product(0).arranged();
        let ([rows, columns], depth) = (first.out.shape, first.a.shape[1]);
        // With few rows or columns, the time goes into reading the operands.
        let each = (rows * columns * 5 + (rows + columns) * 25) * size_of::<T>();
        let work = Work::picoseconds(count, depth.saturating_mul(each).saturating_add(50_000));
        if count == 1 && method == Method::Tiles && self.is_tall::<T>(pool, &first) {
            // SAFETY: the caller's promise.
            return unsafe { self.multiply_tall::<T>(pool, first, work) };
        }
        let grains =
            [HEIGHT, if method == Method::Tiles { T::routines(self.simd).width() } else { 64 }];
        let [down, across] = match pool.large_tasks(work, 1) {
            1 => [1, 1],
            threads => {
                let widest = match method {
                    Method::Tiles => self.get::<T>().tile_block(&first)[1],
                    _ => columns,
                };
                let sides = [0, 1].map(|axis| first.out.shape[axis].div_ceil(grains[axis]));
                cuts(count, threads, sides, columns.div_ceil(widest), method)
            }
        };
        pool.split(count * down * across, work, |blocks| {
            let mut gemm = self.get::<T>();
            for block in blocks {
                let (mut whole, _) = product(block / (down * across)).arranged();
                if down * across > 1 {
                    let part = |axis: usize, parts, part| {
                        let (extent, grain) = (whole.out.shape[axis], grains[axis]);
                        let grains = share(extent.div_ceil(grain), parts, part);
                        grains.start * grain..extent.min(grains.end * grain)
                    };
                    let (row, column) = (block / across % down, block % across);
                    whole = whole.block(part(0, down, row), part(1, across, column));
                }
                // SAFETY: the caller's promise, and each block has its own part of an output.
                unsafe { gemm.multiply_by(whole, method) };
            }
        });
    }
}

/// Into how many parts to cut the rows and the columns, which have that many grains, so that the
/// threads end together. One thread would cut the columns into `blocks` anyway, which is free.
fn cuts(
    count: usize,
    threads: usize,
    sides: [usize; 2],
    blocks: usize,
    method: Method,
) -> [usize; 2] {
    let is_even = |tasks: usize| tasks.next_multiple_of(threads) - tasks <= tasks / 16;
    let mut cuts = [1, blocks];
    while !is_even(count * cuts[0] * cuts[1]) {
        // Each cut of the rows packs `b` once more, and each cut of the columns reads `a` once more.
        let is_tall = method == Method::Tiles && sides[0] * cuts[1] > 8 * sides[1] * cuts[0];
        let axes = if is_tall { [0, 1] } else { [1, 0] };
        let Some(axis) = axes.into_iter().find(|&axis| cuts[axis] < sides[axis]) else { break };
        cuts[axis] += 1;
    }
    cuts
}
