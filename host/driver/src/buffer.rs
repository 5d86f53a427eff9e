//! A driver's memory.

use std::sync::Arc;

use opdock_base::layout::Layout;
use opdock_plugin::DType;
use opdock_plugin::abi::{OpdockBuffer, OpdockTensor};

/// What frees a buffer: the open device that allocated it.
pub(crate) trait Owner: Send + Sync {
    /// # Safety
    /// `raw` came from this device's `allocate`, and is not used again.
    unsafe fn free(&self, raw: OpdockBuffer);
}

/// One allocation, which is freed when this is dropped. It keeps its device open.
pub struct Buffer {
    raw: OpdockBuffer,
    bytes: usize,
    owner: Arc<dyn Owner>,
}

// SAFETY: the handle is opaque to the host, and the ABI ties it to no thread.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    /// `raw` is a new buffer of `owner`, of at least that many bytes.
    pub(crate) unsafe fn new(raw: OpdockBuffer, bytes: usize, owner: Arc<dyn Owner>) -> Self {
        Self { raw, bytes, owner }
    }

    /// Its size.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(crate) fn raw(&self) -> OpdockBuffer {
        self.raw
    }

    /// Its handle, for work on `device` that reaches up to byte `end`.
    #[inline]
    pub(crate) fn checked(&self, device: &impl Owner, end: usize) -> OpdockBuffer {
        let owned = std::ptr::addr_eq(Arc::as_ptr(&self.owner), device);
        assert!(owned && end <= self.bytes, "an operand lies within a buffer of its device");
        self.raw
    }
}

/// So that a shared buffer is a [`Lease`](crate::Lease).
impl AsRef<Self> for Buffer {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer is its owner's, and ends here.
        unsafe { self.owner.free(self.raw) };
    }
}

/// A strided view of a buffer, as an operand of a launch.
pub trait Strided {
    /// Where its elements lie in the buffer.
    fn layout(&self) -> &Layout;

    /// What its elements are.
    fn dtype(&self) -> DType;

    /// Its memory. Only a launch asks for it.
    fn buffer(&self) -> &Buffer;
}

/// The handle of a view that has elements, for a launch on `device`.
#[inline(always)]
pub(crate) fn raw_buffer(view: &impl Strided, device: &impl Owner) -> OpdockBuffer {
    view.buffer().checked(device, view.layout().span().end as usize * view.dtype().size())
}

/// A tensor in the ABI's form, which points into `layout`.
pub(crate) fn raw_tensor(buffer: OpdockBuffer, layout: &Layout, dtype: DType) -> OpdockTensor {
    OpdockTensor {
        buffer,
        dtype: dtype.code(),
        rank: layout.rank() as u32,
        offset: layout.offset(),
        shape: layout.shape().as_ptr(),
        strides: layout.strides().as_ptr(),
    }
}
