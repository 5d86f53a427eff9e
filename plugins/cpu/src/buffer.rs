//! Blocks of main memory.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use opdock_plugin::{Error, Result};

use crate::arena::{Arena, Block};

/// The bytes in a cache line, to which every buffer is aligned.
pub(crate) const LINE: usize = 64;
/// From this size on, a buffer comes from the arena.
const LARGE: usize = 128 << 10;

/// Zeroed when new, and only ever reached through raw pointers or short-lived slices: the host
/// runs one call at a time, and keeps what a call writes apart from all else that it touches.
pub(crate) struct Buffer {
    start: NonNull<u8>,
    layout: Layout,
    /// Owns the memory, unless it came from the allocator.
    block: Option<Block>,
}

// SAFETY: the buffer owns its memory, and each use of it is `unsafe` with a reason of its own.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) fn new(arena: &Arena, bytes: usize) -> Result<Self> {
        let buffer = Layout::from_size_align(bytes.max(1), LINE).ok().and_then(|layout| {
            if bytes < LARGE {
                return Self::allocate(layout);
            }
            let block = arena.take(bytes)?;
            Some(Self { start: block.start, layout, block: Some(block) })
        });
        buffer.ok_or_else(|| Error::out_of_memory(format_args!("cannot allocate {bytes} bytes")))
    }

    fn allocate(layout: Layout) -> Option<Self> {
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self { start, layout, block: None })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The start of a range of bytes, if all of it lies in the buffer.
    pub(crate) fn range(&self, offset: usize, bytes: usize) -> Result<*mut u8> {
        let size = self.layout.size();
        if offset.checked_add(bytes).is_none_or(|end| end > size) {
            return Err(Error::failed(format_args!(
                "{bytes} bytes at offset {offset} lie outside a buffer of {size}"
            )));
        }
        Ok(self.start().wrapping_add(offset))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.block.is_none() {
            // SAFETY: `allocate` got this pointer with this layout.
            unsafe { alloc::dealloc(self.start(), self.layout) }
        }
    }
}

/// A pointer that the tasks of one parallel region share, each for its own elements.
pub(crate) struct Shared<T>(*mut T);

// SAFETY: it is only an address; whoever dereferences it answers for the access.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

impl<T> Shared<T> {
    pub(crate) fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    #[inline(always)]
    pub(crate) fn at(self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }

    /// # Safety
    /// Those elements are valid, and nothing writes them while the slice lives.
    #[inline(always)]
    pub(crate) unsafe fn slice<'a>(self, range: Range<usize>) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.at(range.start), range.len()) }
    }

    /// # Safety
    /// Those elements are valid, and nothing else touches them while the slice lives.
    #[inline(always)]
    pub(crate) unsafe fn slice_mut<'a>(self, range: Range<usize>) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.at(range.start), range.len()) }
    }
}

/// Copies a row in pieces of constant size, the last of which may overlap the one before. For a
/// short row that is much faster than a call.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`, with at least one element.
#[inline(always)]
pub(crate) unsafe fn copy_row<T: Copy>(target: *mut T, source: *const T, count: usize) {
    // SAFETY: the caller's promise; every piece lies within `count`.
    let piece =
        |at: usize, n| unsafe { target.add(at).copy_from_nonoverlapping(source.add(at), n) };
    let both_ends = |n: usize| [0, count - n].into_iter().for_each(|at| piece(at, n));
    match count {
        0..2 => piece(0, 1),
        2..4 => both_ends(2),
        4..8 => both_ends(4),
        8..16 => both_ends(8),
        16..=32 => both_ends(16),
        _ => piece(0, count),
    }
}

#[cfg(test)]
mod tests {
    use opdock_plugin::abi::OPDOCK_STATUS_OUT_OF_MEMORY;

    use super::*;

    #[test]
    fn buffers_are_aligned_and_zeroed() {
        let arena = Arena::default();
        for bytes in [1, 63, 4097, LARGE - 1, LARGE, LARGE + 1, 5 << 20] {
            let buffer = Buffer::new(&arena, bytes).unwrap();
            assert_eq!(buffer.start().addr() % 64, 0);
            // SAFETY: the buffer has that many bytes, and nothing else uses it.
            let content = unsafe { std::slice::from_raw_parts(buffer.start(), bytes) };
            assert!(content.iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn an_impossible_size_is_out_of_memory() {
        for bytes in [usize::MAX, usize::MAX / 2, usize::MAX / 2 - 100] {
            assert_eq!(
                Buffer::new(&Arena::default(), bytes).err().unwrap().status(),
                OPDOCK_STATUS_OUT_OF_MEMORY
            );
        }
    }

    #[test]
    fn a_range_must_lie_in_the_buffer() {
        let buffer = Buffer::new(&Arena::default(), 10).unwrap();
        let fits = [(0, 10), (9, 1), (9, 2), (usize::MAX, 2)].map(|(at, n)| buffer.range(at, n));
        assert_eq!(fits.map(|range| range.is_ok()), [true, true, false, false]);
    }
}
