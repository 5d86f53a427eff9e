//! The validation layer, which compares a sample of a real run's launches with the reference.
//!
//! ```
//! use opdock::check::Check;
//! use opdock::{DType, Runtime, Tensor};
//!
//! let runtime = Runtime::builder().check(Check::sample()).build();
//! let x = Tensor::ones(&runtime.device("cpu")?, &[64, 64], DType::F32)?;
//! // A wrong kernel would make this an error that names it.
//! assert_eq!(x.matmul(&x)?.to_vec::<f32>()?, [64.0; 64 * 64]);
//! # Ok::<(), opdock::Error>(())
//! ```
//!
//! The hidden modules say what is right, for this layer and for the conformance suite.

#[doc(hidden)]
pub mod axes;
mod capture;
#[doc(hidden)]
pub mod case;
#[doc(hidden)]
pub mod judge;
mod layer;
#[doc(hidden)]
pub mod names;
#[doc(hidden)]
pub mod oracle;
#[doc(hidden)]
pub mod saved;
#[doc(hidden)]
pub mod work;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use opdock_base::invalid;

use crate::{Error, Result, RuntimeBuilder};

/// The variable that [`RuntimeBuilder::check_from_env`] reads.
const VARIABLE: &str = "OPDOCK_CHECK";

/// Which launches to check, and where to save one that is wrong.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check {
    every_launch: bool,
    failures: PathBuf,
}

impl Check {
    /// Of the launches of one kernel on similar shapes, the first, second, fourth, eighth and so on.
    pub fn sample() -> Self {
        Self { every_launch: false, failures: saved::FOLDER.into() }
    }

    /// Every launch.
    pub fn all() -> Self {
        Self { every_launch: true, ..Self::sample() }
    }

    /// The folder for wrong launches, made when the first is found. By default,
    /// `conformance-failures`.
    pub fn failures(self, folder: impl Into<PathBuf>) -> Self {
        Self { failures: folder.into(), ..self }
    }
}

impl FromStr for Check {
    type Err = Error;

    /// `sample` or `1`, or `all`.
    fn from_str(text: &str) -> Result<Self> {
        match text {
            "1" | "sample" => Ok(Self::sample()),
            "all" => Ok(Self::all()),
            _ => Err(invalid!("{text:?} is no way to check: say sample (or 1), or all")),
        }
    }
}

impl RuntimeBuilder {
    /// Compares launches with the reference, within the bounds of `conformance`. A wrong one fails
    /// with an [`Error::Driver`] that names its kernel, and a file that `conformance --replay` takes.
    pub fn check(mut self, check: Check) -> Self {
        self.exec.checker = Some(Arc::new(layer::Layer::new(check)));
        self
    }

    /// [Checks](Self::check) launches if `OPDOCK_CHECK` is `1`, `sample` or `all`, and not if it is
    /// `0`, empty or absent.
    pub fn check_from_env(self) -> Result<Self> {
        match std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().trim() {
            "" | "0" => Ok(self),
            text => {
                text.parse().map(|it| self.check(it)).map_err(|it| invalid!("{VARIABLE}: {it}"))
            }
        }
    }
}
