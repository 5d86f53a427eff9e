//! Memory on the GPU, and page-locked memory on the host.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use opdock_plugin::abi::OPDOCK_STATUS_OUT_OF_MEMORY;
use opdock_plugin::{Error, Result};

use crate::status::cuda;
use crate::stream::Stream;

/// One allocation on the GPU.
pub(crate) struct Memory {
    address: CUdeviceptr,
    bytes: usize,
    /// It is made and freed in the stream's order, so neither waits.
    is_ordered: bool,
    stream: Arc<Stream>,
}

impl Memory {
    pub(crate) fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let (_entered, mut address, is_ordered) = (stream.enter()?, 0, stream.has_pool());
        // SAFETY: the context is current, the stream is alive, and the pointer is to a local.
        let mut allocate = || unsafe {
            match is_ordered {
                true => cuda!(cuMemAllocAsync(&mut address, bytes, stream.raw())),
                false => cuda!(cuMemAlloc_v2(&mut address, bytes)),
            }
        };
        match allocate() {
            // What was freed may still be waiting for its turn.
            Err(error) if is_ordered && error.status() == OPDOCK_STATUS_OUT_OF_MEMORY => {
                stream.wait().and_then(|()| allocate())
            }
            allocated => allocated,
        }?;
        Ok(Self { address, bytes, is_ordered, stream: stream.clone() })
    }

    pub(crate) fn at(&self, offset: usize) -> CUdeviceptr {
        self.address + offset as u64
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (address, stream) = (self.address, &self.stream);
        // SAFETY: this is the allocation's last use by the host, and it follows the stream's.
        unsafe {
            match self.is_ordered {
                true => stream.release(|| cuda!(cuMemFreeAsync(address, stream.raw()))),
                false => stream.release_when_idle(|| cuda!(cuMemFree_v2(address))),
            }
        }
    }
}

/// Page-locked memory. No queued copy may use it when it is dropped.
pub(crate) struct Locked {
    pub(crate) address: NonNull<u8>,
    stream: Arc<Stream>,
}

// SAFETY: it only owns the memory, which belongs to no thread.
unsafe impl Send for Locked {}
// SAFETY: as above.
unsafe impl Sync for Locked {}

impl Locked {
    pub(crate) fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let (_entered, mut address) = (stream.enter()?, ptr::null_mut());
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { cuda!(cuMemAllocHost_v2(&mut address, bytes)) }?;
        let address =
            NonNull::new(address.cast()).ok_or_else(|| Error::failed("CUDA locked nothing"))?;
        Ok(Self { address, stream: stream.clone() })
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: this is the memory's last use.
        self.stream.release(|| unsafe { cuda!(cuMemFreeHost(self.address.as_ptr().cast())) });
    }
}
