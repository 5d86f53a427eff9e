//! What the devices of one runtime share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use opdock_base::Result;
use opdock_driver::{Device, Stream};
use opdock_plugin::Options;

use crate::checker::Checker;
use crate::observer::{Observer, Switch};

/// How work is run. The flags may change at any time.
pub struct Settings {
    /// What drivers are opened with.
    pub options: Options,
    /// The most bytes of unused buffers that a device keeps, if not the default.
    pub pool_limit: Option<usize>,
    /// The host route is an error.
    pub strict: AtomicBool,
    /// No work stays pending.
    pub eager: AtomicBool,
    /// Hears of launches and transfers.
    pub observer: Switch<dyn Observer>,
    /// Runs the launches of every device but those of the host route.
    pub checker: Option<Arc<dyn Checker>>,
    /// Opens a device in the host's memory that runs every program, for one device's host route.
    pub open_host: fn(&Options) -> Result<(Device, Stream)>,
}

impl Settings {
    /// The defaults.
    pub fn new(open_host: fn(&Options) -> Result<(Device, Stream)>) -> Self {
        let (options, pool_limit, strict, eager, observer, checker) = Default::default();
        Self { options, pool_limit, strict, eager, observer, checker, open_host }
    }
}
