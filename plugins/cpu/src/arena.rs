//! Memory for large buffers, on huge pages where there are any.
//!
//! Blocks are cut from a larger mapping one after another, so that neighbours share a huge page. A
//! model's weights are often smaller than one. Each block is unmapped alone, so none holds on to the
//! memory of another.

use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::buffer::LINE;

/// A mapping is a multiple of this, so that Linux, from 6.7 on, aligns it to a huge page.
const HUGE_PAGE: usize = 2 << 20;
const LEAST_MAPPING: usize = 8 * HUGE_PAGE;

#[derive(Default)]
pub(crate) struct Arena(Mutex<State>);

#[derive(Default)]
struct State {
    /// The end of the latest mapping.
    unused: Pages,
    blocks: usize,
}

/// Zeros, aligned to a cache line.
pub(crate) struct Block {
    pub(crate) start: NonNull<u8>,
    _pages: Pages,
}

/// Whole pages, which it owns.
#[derive(Default)]
struct Pages {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: nothing else refers to the pages.
unsafe impl Send for Pages {}

impl Arena {
    pub(crate) fn take(&self, bytes: usize) -> Option<Block> {
        let State { unused, blocks } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Tensors that are walked in step would fight over cache sets if all began on a page.
        let stagger = *blocks * 17 % 64 * LINE;
        let length = bytes.checked_add(stagger)?.checked_next_multiple_of(page_size())?;
        if unused.bytes < length {
            *unused = Pages::map(length.max(LEAST_MAPPING).checked_next_multiple_of(HUGE_PAGE)?)?;
        }
        *blocks += 1;
        let pages = unused.split_off_first(length);
        Some(Block { start: NonNull::new(pages.start.wrapping_add(stagger))?, _pages: pages })
    }
}

impl Pages {
    fn map(bytes: usize) -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system chooses the address, so the mapping replaces nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
        let start = start.ok()?;
        // A kernel without huge pages refuses the advice, which costs only speed.
        // SAFETY: this advice leaves the contents as they are.
        #[cfg(target_os = "linux")]
        let _ = unsafe { mm::madvise(start, bytes, mm::Advice::LinuxHugepage) };
        Some(Self { start: start.cast(), bytes })
    }

    fn split_off_first(&mut self, bytes: usize) -> Self {
        let first = Self { start: self.start, bytes };
        (self.start, self.bytes) = (self.start.wrapping_add(bytes), self.bytes - bytes);
        first
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // It fails only past the system's limit on mappings, and then the pages stay.
            // SAFETY: they are mapped, and nothing refers to them any more.
            let _ = unsafe { mm::munmap(self.start.cast(), self.bytes) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_contents_while_its_neighbours_come_and_go() {
        let (arena, mut kept) = (Arena::default(), Vec::new());
        for (mark, bytes) in (1..60_u8).zip([1, 4096, 700_001, 3 * HUGE_PAGE].into_iter().cycle()) {
            let block = arena.take(bytes).unwrap();
            // SAFETY: the block has that many bytes, and lives as long as the slice is kept.
            let content = unsafe { std::slice::from_raw_parts_mut(block.start.as_ptr(), bytes) };
            assert!(content.iter().all(|&byte| byte == 0));
            content.fill(mark);
            kept.extend((mark % 3 != 0).then_some((mark, content, block)));
        }
        drop(arena);
        assert!(kept.iter().all(|(mark, content, _)| content.iter().all(|byte| byte == mark)));
    }
}
