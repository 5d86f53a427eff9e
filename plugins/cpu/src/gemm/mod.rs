//! Matrix products, for the kernels that need them.
//!
//! [`Gemms::multiply_batch`] shares products among the pool's threads. A kernel with tasks of its
//! own takes a [`Gemm`] in each, which multiplies on one thread, and which also lets it pack the
//! right factor itself or use it more than once.

mod copy;
mod matrix;
mod parallel;
mod quantized;
mod routines;
mod serial;
mod tall;
#[cfg(test)]
mod tests;
mod thin;
mod tile;
mod vector;
mod w4a8;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::{Mutex, MutexGuard, TryLockError};

pub(crate) use matrix::{Matrix, Panels, Product};
use opdock_plugin::Result;
pub(crate) use quantized::QuantizedProduct;
use routines::Routines;
pub(crate) use routines::Sum;

use crate::arena::Arena;
use crate::buffer::{Buffer, Shared};
use crate::simd::Simd;

/// The bytes of a thread's working memory. It is one huge page, so its lines spread evenly over the
/// cache, and it costs nothing until a thread first multiplies.
const WORKSPACE: usize = 2 << 20;
/// The bytes of a factor that is packed for all threads.
const SHARED_PANELS: usize = 2 * WORKSPACE;

/// The working memory of a device's products.
pub(crate) struct Gemms {
    simd: Simd,
    workspaces: Vec<Workspace>,
    shared_panels: Mutex<Shared<u8>>,
    _memory: Buffer,
}

/// On a cache line of its own, since each thread locks one.
#[repr(align(64))]
struct Workspace(Mutex<Shared<u8>>);

impl Gemms {
    pub(crate) fn new(simd: Simd, threads: usize) -> Result<Self> {
        let memory = Buffer::new(
            &Arena::default(),
            (threads + 1).saturating_mul(WORKSPACE) + SHARED_PANELS,
        )?;
        let first = memory.start().wrapping_add(memory.start().align_offset(WORKSPACE));
        let part = |index| Mutex::new(Shared::new(first.wrapping_add(index * WORKSPACE)));
        let workspaces = (0..threads).map(part).map(Workspace).collect();
        Ok(Self { simd, workspaces, shared_panels: part(threads), _memory: memory })
    }

    /// A multiplier with sums of type `T`. There is one for each thread, so hold one at a time.
    pub(crate) fn get<T: Sum>(&self) -> Gemm<'_, T> {
        thread_local! {
            /// The workspace that this thread had last, which is likely to be in its cache.
            static LAST: Cell<usize> = const { Cell::new(0) };
        }
        let (count, last) = (self.workspaces.len(), LAST.get());
        let try_lock = |index: usize| match self.workspaces[index].0.try_lock() {
            Ok(guard) => Some((index, guard)),
            Err(TryLockError::Poisoned(poisoned)) => Some((index, poisoned.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        };
        // One is always free, though it may be a different one by the time it is reached.
        let mut indices = (last..count).chain((0..count).cycle());
        let (index, workspace) = indices.find_map(try_lock).expect("a pool has a thread");
        LAST.set(index);
        Gemm { routines: T::routines(self.simd), workspace, sums: PhantomData }
    }
}

/// Multiplies on one thread, with sums of type `T`.
pub(crate) struct Gemm<'a, T> {
    routines: &'static Routines,
    workspace: MutexGuard<'a, Shared<u8>>,
    sums: PhantomData<T>,
}

impl<T: Sum> Gemm<'_, T> {
    /// The columns of a panel.
    pub(crate) fn width(&self) -> usize {
        self.routines.width()
    }

    /// The elements that a right factor takes when it is packed.
    pub(crate) fn packed_len(&self, [depth, columns]: [usize; 2]) -> usize {
        depth * columns.next_multiple_of(self.width())
    }

    /// A right factor that `memory` holds as `[panel][depth][width]`. It is fastest if aligned to a
    /// cache line. The columns that fill up the last panel may hold anything.
    pub(crate) fn panels(&self, memory: &[T], shape: [usize; 2]) -> Panels {
        Panels::packed(memory[..self.packed_len(shape)].as_ptr(), shape, self.width())
    }

    /// # Safety
    /// `b` could be a factor of a valid [`Product`].
    pub(crate) unsafe fn pack(&self, b: Matrix, memory: &mut [T]) -> Panels {
        let (memory, width) = (&mut memory[..self.packed_len(b.shape)], self.width());
        if !b.shape[1].is_multiple_of(self.routines.lanes) {
            // What an earlier product left there might be subnormal, and so slow to multiply.
            memory[b.shape[0] * (b.shape[1] / width * width)..].fill(T::default());
        }
        let panels = Panels::packed(memory.as_mut_ptr(), b.shape, width);
        // SAFETY: the caller's promise, and the panels fill the memory.
        unsafe { (self.routines.format(b.dtype).widen)(&panels, &b) };
        self.panels(memory, b.shape)
    }

    /// Copies between matrices of one shape, with any strides.
    ///
    /// # Safety
    /// They could be the `out` and a factor of a valid [`Product`], and at least one holds `T`.
    pub(crate) unsafe fn copy(&self, to: Matrix, from: Matrix) {
        let (to, from) = if to.has_dense_rows() { (to, from) } else { (to.t(), from.t()) };
        let copier = match to.dtype == T::DTYPE {
            true => self.routines.format(from.dtype).widen,
            false => self.routines.format(to.dtype).narrow,
        };
        // SAFETY: the caller's promise.
        unsafe { copier(&Panels::in_place(to, to.shape[1]), &from) }
    }
}
