//! The host's way to write a file, for the package's own reports.

use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

/// Gives a file these contents, or leaves it as it was.
#[pyfunction]
pub(crate) fn replace_file(path: PathBuf, contents: &[u8]) -> PyResult<()> {
    opdock_base::replace_file(&path, contents)
        .map_err(|error| PyOSError::new_err(format!("cannot write {}: {error}", path.display())))
}
