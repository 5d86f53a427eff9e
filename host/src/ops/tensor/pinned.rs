//! Copies between tensors and the host's memory that do not wait.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use opdock_base::{ensure, invalid};
use opdock_exec::HostBuffer;

use crate::ops::router::caller;
use crate::{DType, Device, Result, Tensor};

/// Memory of the host that one device copies to and from while the host goes on.
///
/// Reading or writing it waits for the copies that use it, so it is never seen half written. If a
/// copy into it failed, or copied a tensor that holds no result, the next access gives that error.
/// It may be dropped while a copy runs.
///
/// If the driver has no pinned memory this is plain memory, and each copy waits. So does a copy to
/// or from another device.
pub struct PinnedBuffer(HostBuffer);

impl PinnedBuffer {
    /// That many bytes, with unspecified content.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        HostBuffer::new(device.queue().executor(), bytes).map(Self)
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.0.length()
    }

    /// Whether the driver has pinned it, so that copies do not wait.
    pub fn is_pinned(&self) -> bool {
        self.0.is_pinned()
    }

    /// Whether its copies have ended, so that an access would not wait.
    pub fn is_ready(&self) -> Result<bool> {
        self.0.is_idle()
    }

    /// Its content, as numbers of any type. It waits for its copies.
    pub fn as_slice<T: Pod>(&self) -> Result<&[T]> {
        bytemuck::try_cast_slice(self.0.bytes()?).map_err(|_| not_of::<T>(self.bytes()))
    }

    /// As [`as_slice`](Self::as_slice), to write.
    pub fn as_mut_slice<T: Pod>(&mut self) -> Result<&mut [T]> {
        let bytes = self.bytes();
        bytemuck::try_cast_slice_mut(self.0.bytes_mut()?).map_err(|_| not_of::<T>(bytes))
    }

    /// The bytes from `offset` on that hold a tensor's elements.
    fn range_of(&self, tensor: &Tensor, offset: usize) -> Result<Range<usize>> {
        let needed = (tensor.numel() as usize).saturating_mul(tensor.dtype().size());
        let end = offset.checked_add(needed).filter(|&end| end <= self.bytes());
        let end = end.ok_or_else(|| {
            invalid!("{tensor:?} needs {needed} bytes from byte {offset} of {self:?}")
        })?;
        Ok(offset..end)
    }
}

fn not_of<T>(bytes: usize) -> crate::Error {
    invalid!("a pinned buffer of {bytes} bytes is no array of {}", std::any::type_name::<T>())
}

impl fmt::Debug for PinnedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a pinned buffer of {} bytes", self.bytes())
    }
}

impl Tensor {
    /// Queues a copy that overwrites its elements, in row-major order, with the bytes of `source`
    /// from `offset` on.
    pub fn copy_from_pinned(&self, source: &mut PinnedBuffer, offset: usize) -> Result<()> {
        let (range, device) = (source.range_of(self, offset)?, self.device());
        if range.is_empty() {
            return Ok(());
        } else if self.is_batched() || !self.is_contiguous() {
            let staged = Self::empty(device, self.shape(), self.dtype())?;
            return staged.copy_from_pinned(source, offset).and_then(|()| self.copy_(&staged));
        } else if self.dtype() == DType::Bool {
            let bytes = &source.0.bytes()?[range.clone()];
            ensure!(bytes.iter().all(|&byte| byte < 2), "a bool must be 0 or 1");
        }
        source.0.upload((device.flush(), &caller()), range, self.as_view())
    }

    /// Queues a copy of its elements, in row-major order, to the bytes of `target` from `offset` on.
    /// Later calls that change the tensor do not change what is copied.
    pub fn copy_to_pinned(&self, target: &mut PinnedBuffer, offset: usize) -> Result<()> {
        let range = target.range_of(self, offset)?;
        self.check_has_data()?;
        if range.is_empty() {
            return Ok(());
        }
        let source = self.contiguous()?;
        target.0.download((self.device().flush(), &caller()), source.as_view(), range)
    }
}
