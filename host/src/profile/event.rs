//! The slices of a trace, in Chrome's Trace Event Format.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use opdock_base::program::Traced;
use serde::{Deserialize, Serialize};

use crate::{DType, Route};

/// A "complete" event. Its times are in microseconds.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) name: Cow<'static, str>,
    #[serde(rename = "cat")]
    pub(crate) kind: Kind,
    ph: char,
    pub(super) ts: f64,
    pub(super) dur: f64,
    pid: u32,
    pub(super) tid: usize,
    pub(crate) args: Details,
    /// How many events it lies within.
    #[serde(skip)]
    pub(crate) depth: usize,
    /// What a launch ran, if that was a program.
    #[serde(skip)]
    pub(crate) program: Option<Traced>,
    /// What a launch computed in, if it was of a named kernel.
    #[serde(skip)]
    pub(super) dtype: Option<DType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Operator,
    Merged,
    Host,
    Launch,
    Transfer,
    Compile,
}

/// What a viewer shows beside a slice.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub(super) device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) route: Option<Route>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) device_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) merged: Vec<Cow<'static, str>>,
}

impl Event {
    /// An event that the recording has yet to place in time and on a thread.
    pub(super) fn new(name: impl Into<Cow<'static, str>>, kind: Kind, device: &str) -> Self {
        Self {
            name: name.into(),
            kind,
            ph: 'X',
            ts: 0.0,
            dur: 0.0,
            pid: 1,
            tid: 0,
            args: Details { device: device.into(), ..Details::default() },
            depth: 0,
            program: None,
            dtype: None,
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} at {} µs", self.kind, self.name, self.ts)
    }
}

pub(super) fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
