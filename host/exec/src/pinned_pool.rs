//! Keeps pinned blocks for reuse. Pinning is slow, and freeing a block waits for its copies.

use std::collections::VecDeque;

use opdock_base::{Error, Result};
use opdock_driver::{Device, Pinned};
use parking_lot::Mutex;

use crate::pool::size_class;

/// The system cannot page these bytes out, so few are kept.
const MOST_BYTES: usize = 256 << 20;
/// A search may ask the driver about each block.
const MOST_BLOCKS: usize = 256;

/// The unused blocks of one device. Copies may still be running on them.
pub(crate) struct PinnedPool {
    limit: usize,
    /// The oldest first.
    unused: Mutex<VecDeque<Pinned>>,
}

impl PinnedPool {
    pub(crate) fn new(limit: Option<usize>) -> Self {
        Self { limit: limit.unwrap_or(MOST_BYTES).min(MOST_BYTES), unused: Mutex::default() }
    }

    /// A block of at least `bytes`, which is not 0, that no copy uses.
    pub(crate) fn take(&self, device: &Device, bytes: usize) -> Result<Pinned> {
        let (length, mut unused) = (size_class(bytes), self.unused.lock());
        let suits = |block: &Pinned| block.length() == length && block.is_idle().unwrap_or(false);
        if let Some(block) = unused.iter().position(suits).and_then(|index| unused.remove(index)) {
            return Ok(block);
        }
        drop(unused);
        match device.allocate_pinned(length) {
            Err(Error::OutOfMemory { .. }) => {
                self.empty();
                device.allocate_pinned(bytes)
            }
            allocated => allocated,
        }
    }

    pub(crate) fn give(&self, block: Pinned) {
        if block.length() > self.limit {
            return;
        }
        let (mut unused, mut evicted) = (self.unused.lock(), Vec::new());
        unused.push_back(block);
        let bytes = |blocks: &VecDeque<Pinned>| blocks.iter().map(Pinned::length).sum::<usize>();
        while unused.len() > MOST_BLOCKS || bytes(&unused) > self.limit {
            evicted.push(unused.pop_front());
        }
        // Freeing may wait, so the lock goes first.
        drop((unused, evicted));
    }

    pub(crate) fn empty(&self) {
        let blocks = std::mem::take(&mut *self.unused.lock());
        drop(blocks);
    }
}
