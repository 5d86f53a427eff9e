//! Memory of the host that a device copies to and from while the host goes on.

use std::alloc::{Layout, alloc, dealloc};
use std::ptr::NonNull;
use std::sync::Arc;

use opdock_abi::OPDOCK_PINNED_ALIGNMENT;

use crate::{Error, Result};

/// Runtimes lock whole pages.
const PAGE: usize = 4096;

/// What [`allocate_pinned`](crate::PinnedMemory::allocate_pinned) gives the host.
pub struct PinnedBlock {
    /// Valid for `bytes` until `_owner` is dropped.
    address: NonNull<u8>,
    bytes: usize,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the memory is tied to no thread, and is never lent as a reference.
unsafe impl Send for PinnedBlock {}
// SAFETY: as above; the queue's order keeps the host's accesses and the driver's apart.
unsafe impl Sync for PinnedBlock {}

/// Frees what [`PinnedBlock::new`] allocated.
struct Pages(NonNull<u8>, Layout);

// SAFETY: it only frees, which any thread may do.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and its block is gone.
        unsafe { dealloc(self.0.as_ptr(), self.1) };
    }
}

impl PinnedBlock {
    /// Ordinary memory from the start of a page, for a device that can reach any.
    pub fn new(bytes: usize) -> Result<Self> {
        let exhausted = || Error::out_of_memory(format_args!("cannot allocate {bytes} bytes"));
        let layout = Layout::from_size_align(bytes.max(1), PAGE).map_err(|_| exhausted())?;
        // SAFETY: the size is not 0.
        let address = NonNull::new(unsafe { alloc(layout) }).ok_or_else(exhausted)?;
        Ok(Self { address, bytes, _owner: Box::new(Pages(address, layout)) })
    }

    /// Memory from the vendor's runtime, which dropping `owner` gives back.
    ///
    /// # Safety
    /// Until then, that many bytes at `address` can be read and written from any thread, and
    /// belong to this block alone.
    pub unsafe fn from_raw(
        address: NonNull<u8>,
        bytes: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self { address, bytes, _owner: Box::new(owner) }
    }

    /// Its address, for a host that asked for that many bytes.
    pub(crate) fn checked_address(&self, bytes: usize) -> Result<*mut u8> {
        let (address, own) = (self.address, self.bytes);
        if own < bytes || !address.addr().get().is_multiple_of(OPDOCK_PINNED_ALIGNMENT) {
            let cause = format!("a block of {own} bytes at {address:p} is too small or misaligned");
            return Err(Error::failed(cause));
        }
        Ok(address.as_ptr())
    }
}

/// The host's end of one queued copy. It keeps its block alive, so it can wait in a queue.
///
/// Use it only at the copy's place in the queue. At any other time the bytes are the host's.
#[derive(Clone)]
pub struct PinnedRange {
    block: Arc<PinnedBlock>,
    /// Both lie within the block.
    offset: usize,
    bytes: usize,
}

impl PinnedRange {
    pub(crate) fn new(block: &Arc<PinnedBlock>, offset: usize, bytes: usize) -> Result<Self> {
        if offset.checked_add(bytes).is_none_or(|end| end > block.bytes) {
            return Err(Error::failed("the range is not within its pinned block"));
        }
        Ok(Self { block: block.clone(), offset, bytes })
    }

    /// Its length, which is not 0.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its first byte, for the vendor's runtime.
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.address.as_ptr().wrapping_add(self.offset)
    }

    /// Reads all of it.
    ///
    /// # Panics
    /// If `target` has another length.
    pub fn read(&self, target: &mut [u8]) {
        assert_eq!(target.len(), self.bytes, "a pinned range is read whole");
        // SAFETY: the range is in a live block, into which no slice of the driver's points.
        unsafe { self.as_ptr().copy_to_nonoverlapping(target.as_mut_ptr(), self.bytes) };
    }

    /// Writes all of it.
    ///
    /// # Panics
    /// If `source` has another length.
    pub fn write(&self, source: &[u8]) {
        assert_eq!(source.len(), self.bytes, "a pinned range is written whole");
        // SAFETY: the range is in a live block, into which no slice of the driver's points.
        unsafe { self.as_ptr().copy_from_nonoverlapping(source.as_ptr(), self.bytes) };
    }
}
