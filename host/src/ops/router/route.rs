//! The ways in which a call can run.

use std::fmt;

use opdock_exec::Served;
use serde::{Deserialize, Serialize};

/// How a call ran, from the fastest way to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Route {
    /// It had no element to compute.
    View,
    /// As the driver's kernel of that name.
    Native,
    /// As a program.
    Program,
    /// As calls of other operators or kernels, all on the device.
    Composite,
    /// On the host, after a download.
    Host,
}

impl Route {
    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::View => "view",
            Self::Native => "native",
            Self::Program => "program",
            Self::Composite => "composite",
            Self::Host => "host",
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl From<Served> for Route {
    #[inline]
    fn from(served: Served) -> Self {
        match served {
            Served::Kernel => Self::Native,
            Served::Program => Self::Program,
            Served::Lowered => Self::Composite,
            Served::Host => Self::Host,
        }
    }
}
