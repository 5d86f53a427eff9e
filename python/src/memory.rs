//! New tensors, and bytes to and from the CPU. These work in any dtype, the host's or not.

use std::slice;

use opdock::internal::framework;
use opdock::{DType, MAX_RANK, MemoryFormat, Tensor};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;

use crate::dlpack::{self, Description};
use crate::error::{OutOfMemoryError, raise};
use crate::torch::{Torch, device_index};
use crate::{handles, runtime};

type Object<'py> = Bound<'py, PyAny>;

/// The kernel of `empty.memory_format`.
#[pyfunction]
#[pyo3(signature = (size, *, dtype=None, layout=None, device, pin_memory=None, memory_format=None))]
pub(crate) fn empty<'py>(
    size: Vec<i64>,
    dtype: Option<&Object<'py>>,
    layout: Option<&Object<'py>>,
    device: &Object<'py>,
    pin_memory: Option<bool>,
    memory_format: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let torch = Torch::get()?;
    let format = memory_format.and_then(|format| torch.format(format));
    let strides = framework::strides(&size, format.unwrap_or(MemoryFormat::Contiguous));
    empty_strided(size, strides.map_err(raise)?, dtype, layout, device, pin_memory)
}

/// The kernel of `empty_strided`.
#[pyfunction]
#[pyo3(signature = (size, stride, *, dtype=None, layout=None, device, pin_memory=None))]
pub(crate) fn empty_strided<'py>(
    size: Vec<i64>,
    stride: Vec<i64>,
    dtype: Option<&Object<'py>>,
    layout: Option<&Object<'py>>,
    device: &Object<'py>,
    pin_memory: Option<bool>,
) -> PyResult<Object<'py>> {
    let (py, torch) = (device.py(), Torch::get()?);
    let refuse = |reason: String| Err(PyRuntimeError::new_err(reason));
    if pin_memory == Some(true) || layout.is_some_and(|layout| !layout.is(&torch.strided)) {
        return refuse("a tensor on opdock is strided, and is not pinned".into());
    } else if size.len() != stride.len() || size.len() > MAX_RANK {
        return refuse(format!("{size:?} and {stride:?} need one rank, of at most {MAX_RANK}"));
    }
    let data_type = match dtype {
        Some(dtype) => (torch.data_type(dtype))
            .ok_or_else(|| PyTypeError::new_err(format!("opdock cannot hold {dtype}")))?,
        None => torch.default_data_type(py)?,
    };
    let mut described = Description {
        data: std::ptr::null_mut(),
        device_type: dlpack::EXTENSION,
        device_index: device_index(device)?,
        data_type,
        shape: &size,
        strides: &stride,
    };
    let target = runtime::device(described.device_index)?;
    let storage = match (described.span(), data_type.dtype()) {
        (None, _) => return refuse(format!("{size:?} or {stride:?} is negative or overflows")),
        (Some(bytes @ handles::MAX_BYTES..), _) => {
            let limit = handles::MAX_BYTES;
            let reason = format!("{bytes} bytes asked for, but a storage has under {limit}");
            return Err(OutOfMemoryError::new_err(reason));
        }
        (_, Some(dtype)) => framework::allocate(target, &size, &stride, dtype),
        (Some(bytes), None) => Tensor::empty(target, &[bytes as i64], DType::U8),
    };
    described.data = handles::hold(&storage.map_err(raise)?)?;
    torch.exchange.import(py, &described)
}

/// The bytes from the first element to the last of two tensors that are laid out alike: on the
/// device, and as an address on the CPU. `None` if they have no elements.
fn spans(on_device: &Object<'_>, on_cpu: &Object<'_>) -> PyResult<Option<(Tensor, *mut u8)>> {
    runtime::check_process()?;
    let torch = Torch::get()?;
    let span = |tensor: &Object<'_>, device_type| {
        torch.exchange.describe(tensor, |own| {
            let stored = own.device_type == device_type && !own.data.is_null();
            own.span().filter(|&bytes| bytes == 0 || stored).map(|bytes| (own.data, bytes))
        })
    };
    match (span(on_device, dlpack::EXTENSION)?, span(on_cpu, dlpack::CPU)?) {
        (Some((_, 0)), Some((_, 0))) => Ok(None),
        (Some((handle, length)), Some((address, own))) if length == own => {
            Ok(Some((handles::bytes(handle, length)?, address)))
        }
        _ => Err(PyRuntimeError::new_err("a transfer needs equal spans on opdock and the CPU")),
    }
}

/// Overwrites the span of a device tensor, gaps included.
#[pyfunction]
pub(crate) fn upload(target: &Object<'_>, source: &Object<'_>) -> PyResult<()> {
    let Some((span, address)) = spans(target, source)? else { return Ok(()) };
    // SAFETY: these bytes lie within `source`, which the caller holds.
    let bytes = unsafe { slice::from_raw_parts(address, span.numel() as usize) };
    target.py().detach(|| framework::upload(&span, bytes)).map_err(raise)
}

/// Overwrites the span of a CPU tensor, gaps included.
#[pyfunction]
pub(crate) fn download(target: &Object<'_>, source: &Object<'_>) -> PyResult<()> {
    let Some((span, address)) = spans(source, target)? else { return Ok(()) };
    // SAFETY: these bytes lie within `target`, which the caller holds and gives up for writing.
    let bytes = unsafe { slice::from_raw_parts_mut(address, span.numel() as usize) };
    target.py().detach(|| framework::download(&span, bytes)).map_err(raise)
}
