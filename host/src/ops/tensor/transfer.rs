//! Moving elements between the host's memory and devices.

use opdock_base::element::{self, Element};
use opdock_base::layout::Layout;
use opdock_base::{ensure, zeroed};
use opdock_plugin::DType;

use crate::ops::router::caller;
use crate::{Device, MemoryFormat, Result, Scalar, Tensor};

impl Tensor {
    /// A contiguous tensor of `data`, which is in row-major order.
    pub fn from_slice<T: Element>(device: &Device, data: &[T], shape: &[i64]) -> Result<Self> {
        Self::from_bytes(device, bytemuck::cast_slice(data), shape, T::DTYPE)
    }

    /// A contiguous tensor of numbers, each converted to `dtype`.
    pub fn from_scalars(
        device: &Device,
        numbers: &[Scalar],
        shape: &[i64],
        dtype: DType,
    ) -> Result<Self> {
        let mut bytes = Vec::with_capacity(numbers.len() * dtype.size());
        numbers.iter().for_each(|&number| element::encode(dtype, number, &mut bytes));
        Self::from_bytes(device, &bytes, shape, dtype)
    }

    /// A contiguous tensor of elements in row-major order and the machine's byte order.
    pub fn from_bytes(device: &Device, bytes: &[u8], shape: &[i64], dtype: DType) -> Result<Self> {
        let layout = Layout::contiguous(shape)?;
        let needed = layout.numel() as usize * dtype.size();
        ensure!(
            bytes.len() == needed,
            "{dtype} {shape:?} needs {needed} bytes, not {}",
            bytes.len()
        );
        ensure!(
            dtype != DType::Bool || bytes.iter().all(|&byte| byte < 2),
            "a bool must be 0 or 1"
        );
        let tensor = Self::allocate(device, layout, dtype)?;
        if needed > 0 {
            device.queue().upload_new(&caller(), tensor.as_view(), bytes)?;
        }
        Ok(tensor)
    }

    /// Its elements in row-major order. `T` must be its dtype. It waits for queued work.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(self.dtype() == T::DTYPE, "{self:?} cannot be read as {}", T::DTYPE);
        let mut bits = zeroed(self.numel() as usize)?;
        self.read_into(bytemuck::cast_slice_mut(&mut bits))?;
        Ok(T::from_bits(bits))
    }

    /// Its elements in row-major order, whatever its dtype.
    pub fn to_scalars(&self) -> Result<Vec<Scalar>> {
        let bytes = self.to_bytes()?;
        Ok(bytes
            .chunks_exact(self.dtype().size())
            .map(|bytes| element::decode(self.dtype(), bytes))
            .collect())
    }

    /// Its elements in row-major order and the machine's byte order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.numel() as usize * self.dtype().size())?;
        self.read_into(&mut bytes)?;
        Ok(bytes)
    }

    /// Its one element.
    pub fn item(&self) -> Result<Scalar> {
        ensure!(self.numel() == 1, "{self:?} is not a single element");
        Ok(self.to_scalars()?[0])
    }

    /// Reads a few sizes, flags or step counts for an operator. Strict mode allows and counts it.
    pub(crate) fn peek(&self) -> Result<Vec<Scalar>> {
        self.check_has_data()?;
        self.device().flush().peek(&caller(), self.as_view())
    }

    /// This tensor if it is on `device`, else a copy there with the same order of dimensions.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device() == device {
            return Ok(self.clone());
        } else if self.is_batched() {
            return self
                .whole_batch()?
                .to_device(device)?
                .hide_all(&crate::ops::vmap::levels([self])?);
        }
        let moved =
            Self::allocate(device, self.layout().like(MemoryFormat::Preserve)?, self.dtype())?;
        if self.numel() > 0 {
            let mut order: Vec<i64> = (0..self.rank() as i64).collect();
            order.sort_by_key(|&dim| -moved.strides()[dim as usize]);
            let bytes = self.permute(&order)?.to_bytes()?;
            device.queue().upload_new(&caller(), moved.as_view(), &bytes)?;
        }
        Ok(moved)
    }

    fn read_into(&self, target: &mut [u8]) -> Result<()> {
        self.check_has_data()?;
        self.device().flush().read(&caller(), self.as_view(), target)
    }

    pub(super) fn check_has_data(&self) -> Result<()> {
        ensure!(
            !self.device().is_meta() || self.numel() == 0,
            "a tensor on meta has no data to read"
        );
        self.check_readable()
    }
}
