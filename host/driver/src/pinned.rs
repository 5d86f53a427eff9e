//! The host's memory that a device copies to and from while the host goes on.

use std::ops::Range;
use std::sync::Arc;

use opdock_base::{Error, Result};
use opdock_plugin::abi::{self, OPDOCK_PINNED_ALIGNMENT, OpdockPinned};

use crate::event::Event;
use crate::handle::Handle;
use crate::services::{call_slot, run};

/// One block. Lending its bytes and dropping it both wait for the copies that use it.
pub struct Pinned {
    raw: OpdockPinned,
    /// Valid and initialized for `length` bytes.
    address: *mut u8,
    length: usize,
    handle: Arc<Handle>,
    /// An event after the latest copy, or why none could be recorded. The block is then the
    /// device's for good.
    pub(crate) fence: Option<Result<Event>>,
}

// SAFETY: the ABI ties neither the handle nor the memory to a thread.
unsafe impl Send for Pinned {}
// SAFETY: as above, and queuing a copy takes `&mut`.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub(crate) fn allocate(handle: &Arc<Handle>, length: usize) -> Result<Self> {
        assert!(length > 0, "a pinned block has a byte at least");
        let (mut raw, mut address) = (std::ptr::null_mut(), std::ptr::null_mut());
        handle.check_alive()?;
        // SAFETY: the device is open, and this slot may run at any time.
        run(|call| unsafe {
            let device = handle.raw;
            call_slot!(handle.table, allocate_pinned(device, length, &mut raw, &mut address, call))
        })
        .map_err(|refusal| match refusal.status {
            abi::OPDOCK_STATUS_OUT_OF_MEMORY => {
                Error::out_of_memory("the host", length, format!("to pin: {}", refusal.message))
            }
            _ => handle.error("allocate_pinned", refusal),
        })?;
        let block = Self { raw, address, length, handle: handle.clone(), fence: None };
        if address.is_null() || !address.addr().is_multiple_of(OPDOCK_PINNED_ALIGNMENT) {
            let cause = format!("the address {address:p} is null or misaligned");
            return Err(Error::driver(&handle.name, "allocate_pinned", cause));
        }
        // SAFETY: the driver has just given that many bytes, which must be defined to be lent.
        unsafe { address.write_bytes(0, length) };
        Ok(block)
    }

    /// Its size in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// An event that is complete once the copies that use it have ended, if there were any.
    pub fn fence(&self) -> Result<Option<&Event>> {
        self.fence.as_ref().map(|fence| fence.as_ref().map_err(Error::clone)).transpose()
    }

    /// Whether no copy uses it. It does not wait.
    pub fn is_idle(&self) -> Result<bool> {
        self.fence()?.map_or(Ok(true), Event::query)
    }

    fn finish(&self) -> Result<()> {
        self.fence()?.map_or(Ok(()), Event::finish)
    }

    /// Its content, once its copies have ended.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.finish()?;
        // SAFETY: the field's invariant. No copy uses it, and none can start while it is lent.
        Ok(unsafe { std::slice::from_raw_parts(self.address, self.length) })
    }

    /// As [`bytes`](Self::bytes), to write.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.finish()?;
        // SAFETY: as in `bytes`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address, self.length) })
    }

    /// Its handle, for a copy of that range on `device`.
    pub(crate) fn checked(&self, device: &Arc<Handle>, range: &Range<usize>) -> OpdockPinned {
        let fits = !range.is_empty() && range.end <= self.length;
        assert!(Arc::ptr_eq(&self.handle, device) && fits, "a copy lies within a device's block");
        self.raw
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let handle = &self.handle;
        match self.finish() {
            // A lost device touches no block.
            Err(error) if handle.check_alive().is_ok() => {
                log::warn!("{} pinned bytes may be in use, and are kept: {error}", self.length);
                // A device closes only once all its blocks are gone.
                std::mem::forget(handle.clone());
            }
            // SAFETY: the block is this device's, no copy uses it, and it ends here.
            _ => handle.give_back("free_pinned", |call| unsafe {
                call_slot!(handle.table, free_pinned(handle.raw, self.raw, call))
            }),
        }
    }
}
