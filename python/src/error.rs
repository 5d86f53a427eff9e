//! The host's errors as Python exceptions, and how they get past C++.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use opdock::Error;
use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::panic::PanicException;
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

/// Why a call did not run in the host.
pub(crate) enum Stop {
    /// It is beyond what opdock computes with, such as a complex tensor. Nothing has changed.
    Unsupported(String),
    /// The operator's entry holds it for the caller's mistake. Nothing has changed.
    Invalid(String),
    /// Anything else, which no other route may hide.
    Failed(PyErr),
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Failed(error)
    }
}

/// After any but `Done`, C++ calls Python, which calls [`take_refusal`].
#[repr(i32)]
pub(crate) enum Status {
    Done,
    Refused,
    Failed,
}

thread_local! {
    static LATEST: Cell<Option<Stop>> = const { Cell::new(None) };
}

/// Runs the body of a function of the interface, and keeps what stopped it.
#[inline]
pub(crate) fn reported(body: impl FnOnce() -> Result<(), Stop>) -> Status {
    let stop = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Done,
        Ok(Err(stop)) => stop,
        Err(_) => PanicException::new_err("opdock panicked; its message is above").into(),
    };
    let status = if matches!(stop, Stop::Failed(_)) { Status::Failed } else { Status::Refused };
    LATEST.set(Some(stop));
    status
}

/// Raises this thread's latest failure. Of a refusal, it gives the reason, and whether that makes
/// the call invalid and not just unsupported.
#[pyfunction]
pub(crate) fn take_refusal() -> PyResult<(String, bool)> {
    match LATEST.take() {
        Some(Stop::Unsupported(reason)) => Ok((reason, false)),
        Some(Stop::Invalid(reason)) => Ok((reason, true)),
        Some(Stop::Failed(error)) => Err(error),
        None => Err(PyRuntimeError::new_err("the host has refused no call")),
    }
}
