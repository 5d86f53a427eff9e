//! Storages, and their bytes to and from the CPU. These work in any dtype, the host's or not.

use std::{ptr, slice};

use opdock::internal::framework;
use opdock::{DType, Device, Tensor};
use pyo3::prelude::*;

use crate::error::{OutOfMemoryError, Status, raise, reported};
use crate::interface::{Memory, Out};
use crate::{handles, pinned, runtime};

pub(crate) extern "C" fn allocate(index: i32, bytes: usize, handle: Out<'_, usize>) -> Status {
    reported(|| {
        if bytes >= handles::MAX_BYTES {
            let limit = handles::MAX_BYTES;
            let reason = format!("{bytes} bytes asked for, but a storage has under {limit}");
            return Err(OutOfMemoryError::new_err(reason).into());
        }
        let storage = Tensor::empty(runtime::device(index)?, &[bytes as i64], DType::U8);
        handle.write(handles::hold(&storage.map_err(raise)?, false)?);
        Ok(())
    })
}

/// Both are on one device.
pub(crate) extern "C" fn copy(target: usize, source: usize, bytes: usize) -> Status {
    reported(|| {
        runtime::check_process()?;
        if bytes > 0 {
            let (target, source) = (handles::bytes(target, bytes)?, handles::bytes(source, bytes)?);
            target.copy_(&source).map_err(raise)?;
        }
        Ok(())
    })
}

/// A device that does not tell its size counts as the largest storage.
pub(crate) fn total(device: &Device) -> usize {
    device.info().memory.unwrap_or(handles::MAX_BYTES)
}

pub(crate) extern "C" fn measure(index: i32, memory: Out<'_, Memory>) -> Status {
    reported(|| {
        let device = runtime::device(index)?;
        let (counters, total) = (device.counters(), total(device));
        let (in_use, pooled) = (counters.bytes_in_use, counters.bytes_pooled);
        let free = device.free_memory().map_err(raise)?;
        let free = free.unwrap_or(total.saturating_sub(in_use + pooled));
        let [in_use, peak, pooled, free, total] =
            [in_use, counters.peak_bytes_in_use, pooled, free, total].map(|bytes| bytes as u64);
        memory.write(Memory { in_use, peak, pooled, free, total });
        Ok(())
    })
}

pub(crate) extern "C" fn reset_peak(index: i32) -> Status {
    reported(|| Ok(runtime::device(index).map(framework::reset_peak)?))
}

pub(crate) extern "C" fn empty_pools() -> Status {
    reported(|| {
        runtime::check_process()?;
        runtime::opened().for_each(Device::empty_pool);
        Ok(())
    })
}

/// Overwrites that many bytes from a handle on with those at an address, which the caller holds.
/// Without `wait`, bytes that are pinned may be read after it returns.
#[pyfunction]
pub(crate) fn upload(
    py: Python<'_>,
    handle: usize,
    address: usize,
    length: usize,
    wait: bool,
) -> PyResult<()> {
    runtime::check_process()?;
    let target = handles::bytes(handle, length)?;
    let copied = py.detach(|| match pinned::containing(address).filter(|_| !wait) {
        Some((buffer, offset)) => target.copy_from_pinned(&mut buffer.lock(), offset),
        None => {
            // SAFETY: these bytes lie within a CPU tensor that the caller holds.
            let bytes =
                unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), length) };
            framework::upload(&target, bytes)
        }
    });
    copied.map_err(raise)
}

/// Overwrites that many bytes at an address, which the caller holds, with those from a handle on.
#[pyfunction]
pub(crate) fn download(
    py: Python<'_>,
    handle: usize,
    address: usize,
    length: usize,
) -> PyResult<()> {
    runtime::check_process()?;
    let source = handles::bytes(handle, length)?;
    let copied = py.detach(|| {
        // An upload may still be reading them.
        if let Some((buffer, _)) = pinned::containing(address) {
            buffer.lock().as_mut_slice::<u8>()?;
        }
        // SAFETY: these bytes lie within a CPU tensor that the caller holds and gives up for writing.
        let bytes =
            unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), length) };
        framework::download(&source, bytes)
    });
    copied.map_err(raise)
}
