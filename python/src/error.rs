//! The host's errors as Python exceptions.

use opdock::Error;
use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::prelude::*;

pyo3::create_exception!(
    opdock,
    StrictError,
    PyRuntimeError,
    "A call needs the host route, which strict mode refuses."
);
pyo3::create_exception!(
    opdock,
    DeviceError,
    PyRuntimeError,
    "A device failed or is lost, or a tensor holds no result because of that."
);
pyo3::import_exception!(torch, OutOfMemoryError);

#[cold]
pub(crate) fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        _ if is_out_of_memory(&error) => OutOfMemoryError::new_err(message),
        _ if error.kind() == "device" => DeviceError::new_err(message),
        Error::Strict { .. } => StrictError::new_err(message),
        Error::Load { .. } => PyOSError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

fn is_out_of_memory(error: &Error) -> bool {
    match error {
        Error::Unwritten { cause, .. } => is_out_of_memory(cause),
        _ => error.kind() == "memory",
    }
}
