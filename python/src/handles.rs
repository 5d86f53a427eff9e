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

struct Slot {
    tensor: Tensor,
    /// It is a call's main result, and nothing has used it.
    is_unread: bool,
}

static STORAGES: Mutex<Slab<Slot>> = Mutex::new(Slab::new());

fn slot(handle: usize) -> usize {
    (handle ^ TAG) >> OFFSET_BITS
}

/// The handle of a tensor's first element.
#[inline]
pub(crate) fn hold(tensor: &Tensor, is_main_result: bool) -> PyResult<usize> {
    let mut storages = STORAGES.lock();
    if storages.len() == SLOTS {
        return Err(OutOfMemoryError::new_err(format!("opdock holds at most {SLOTS} storages")));
    }
    let offset = tensor.offset() as usize * tensor.dtype().size();
    let slot = storages.insert(Slot { tensor: tensor.clone(), is_unread: is_main_result });
    Ok(TAG | slot << OFFSET_BITS | offset)
}

pub(crate) extern "C" fn release(handle: usize) {
    if runtime::is_forked() {
        return;
    }
    // Giving a buffer back may wait for a driver, which must not hold up other look-ups.
    let released = STORAGES.lock().try_remove(slot(handle));
    // A call whose result is thrown away is being timed. The host would leave it out.
    if let Some(Slot { tensor, is_unread: true }) = released {
        framework::launch_pending(tensor.device());
    }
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
    let mut storages = STORAGES.lock();
    let base = storages.get_mut(slot(handle)).filter(|_| offset.is_multiple_of(dtype.size()));
    let base = base.ok_or_else(|| PyRuntimeError::new_err("a tensor has no storage in opdock"))?;
    base.is_unread = false;
    framework::view(&base.tensor, shape, strides, (offset / dtype.size()) as i64, dtype)
        .map_err(raise)
}

/// That many bytes from a device tensor's first element on.
pub(crate) fn bytes(handle: usize, length: usize) -> PyResult<Tensor> {
    view(handle, &[length as i64], &[1], DType::U8)
}
