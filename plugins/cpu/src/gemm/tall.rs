//! Products whose `b` is small beside `a`, as a few tokens are beside a layer's weights.
//!
//! `b` is packed once for all threads, so a task can be a few rows. Then a thread that is held up
//! delays the others by little, and a task's sums stay in the cache until they are stored.

use std::ops::Range;
use std::sync::PoisonError;

use super::matrix::{Matrix, Panels, Product};
use super::{Gemms, SHARED_PANELS, Sum};
use crate::buffer::{LINE, Shared};
use crate::pool::{Pool, Work};

/// The rows of `a` in a task: whole strips, and whole cache lines of a transposed output.
pub(super) const TASK_ROWS: usize = 48;

/// Piece `index` of `0..extent`, in pieces of `size`.
pub(super) fn piece(extent: usize, size: usize, index: usize) -> Range<usize> {
    index * size..extent.min((index + 1) * size)
}

impl Gemms {
    /// The most columns of that depth that the shared memory holds.
    fn shared_columns<T: Sum>(&self, depth: usize) -> usize {
        let width = T::routines(self.simd).width();
        SHARED_PANELS / size_of::<T>() / depth / width * width
    }

    pub(super) fn is_tall<T: Sum>(&self, pool: &Pool, product: &Product) -> bool {
        let ([rows, columns], depth) = (product.out.shape, product.a.shape[1]);
        rows >= (2 * columns).max(2 * TASK_ROWS * pool.threads())
            && columns <= self.shared_columns::<T>(depth)
    }

    /// Packs `b`, and lends the panels to `multiply`, for any thread.
    ///
    /// # Safety
    /// `b` could be a factor of a valid [`Product`], and is not empty.
    pub(super) unsafe fn with_panels<T: Sum>(
        &self,
        pool: &Pool,
        b: Matrix,
        multiply: impl FnOnce(Panels),
    ) {
        let ([depth, columns], width) = (b.shape, T::routines(self.simd).width());
        let lock = self.shared_panels.lock().unwrap_or_else(PoisonError::into_inner);
        let mut spare = Vec::new();
        let memory = Shared::new(if columns <= self.shared_columns::<T>(depth) {
            lock.at(0).cast::<T>()
        } else {
            spare.resize(depth * columns.next_multiple_of(width) + LINE, T::default());
            spare.as_mut_ptr().wrapping_add(spare.as_ptr().align_offset(LINE))
        });
        pool.split(columns.div_ceil(width), Work::picoseconds(depth * columns, 300), |panels| {
            let own = panels.start * width..panels.end * width;
            let part = b.columns(own.start..own.end.min(columns));
            // SAFETY: the caller's promise, the memory is this call's, and each task has its own panels.
            unsafe { self.get().pack(part, memory.slice_mut(own.start * depth..own.end * depth)) };
        });
        multiply(Panels::packed(memory.at(0), b.shape, width));
    }

    /// # Safety
    /// The product is valid, [tall](Self::is_tall) and not empty.
    pub(super) unsafe fn multiply_tall<T: Sum>(&self, pool: &Pool, product: Product, work: Work) {
        let ([rows, columns], [_, width]) =
            (product.out.shape, self.get::<T>().tile_block(&product));
        let (down, across) = (rows.div_ceil(TASK_ROWS), columns.div_ceil(width));
        let multiply = |panels: Panels| {
            // Neighbouring tasks have the same panels, which so stay in one thread's cache.
            pool.split(down * across, work, |blocks| {
                let mut gemm = self.get::<T>();
                for block in blocks {
                    let columns = piece(columns, width, block / down);
                    let Product { a, addend, out, .. } =
                        product.block(piece(rows, TASK_ROWS, block % down), columns.clone());
                    // SAFETY: the caller's promise, and each block has its own part of the output.
                    unsafe { gemm.multiply_packed(a, panels.columns(columns), addend, out) };
                }
            });
        };
        // SAFETY: the caller's promise.
        unsafe { self.with_panels::<T>(pool, product.b, multiply) }
    }
}
