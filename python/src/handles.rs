//! What PyTorch takes for a device tensor's address: a slot, and the byte offset that it adds.
//!
//! A slot holds the only reference to its storage between calls, so the host sees a temporary die
//! when PyTorch does.

use opdock::internal::framework;
use opdock::{DType, Tensor};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use slab::Slab;

use crate::error::{OutOfMemoryError, raise};
use crate::runtime;

const OFFSET_BITS: u32 = 40;
/// Handles lie above every address that a process maps, so none is ever taken for memory.
const TAG: usize = 1 << 62;
const SLOTS: usize = TAG >> OFFSET_BITS;
pub(crate) const MAX_BYTES: usize = 1 << OFFSET_BITS;

static STORAGES: Mutex<Slab<Tensor>> = Mutex::new(Slab::new());

fn slot(handle: usize) -> usize {
    (handle ^ TAG) >> OFFSET_BITS
}

/// The handle of a tensor's first element.
#[inline]
pub(crate) fn hold(tensor: &Tensor) -> PyResult<usize> {
    let mut storages = STORAGES.lock();
    if storages.len() == SLOTS {
        return Err(OutOfMemoryError::new_err(format!("opdock holds at most {SLOTS} storages")));
    }
    let offset = tensor.offset() as usize * tensor.dtype().size();
    let slot = storages.insert(tensor.clone());
    Ok(TAG | slot << OFFSET_BITS | offset)
}

pub(crate) extern "C" fn release(handle: usize) {
    if runtime::is_forked() {
        return;
    }
    let tensor = STORAGES.lock().try_remove(slot(handle));
    // Giving a buffer back may wait for a driver, which must not hold up other look-ups.
    drop(tensor);
}

/// The host's view of a device tensor.
#[inline]
pub(crate) fn view(
    handle: usize,
    shape: &[i64],
    strides: &[i64],
    dtype: DType,
) -> PyResult<Tensor> {
    let offset = handle % MAX_BYTES;
    let storages = STORAGES.lock();
    let base = storages.get(slot(handle)).filter(|_| offset.is_multiple_of(dtype.size()));
    let base = base.ok_or_else(|| PyRuntimeError::new_err("a tensor has no storage in opdock"))?;
    framework::view(base, shape, strides, (offset / dtype.size()) as i64, dtype).map_err(raise)
}

/// That many bytes from a device tensor's first element on.
pub(crate) fn bytes(handle: usize, length: usize) -> PyResult<Tensor> {
    view(handle, &[length as i64], &[1], DType::U8)
}
