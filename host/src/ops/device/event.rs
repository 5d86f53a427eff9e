//! Events, which order and time a device's work.

use std::fmt;
use std::time::Duration;

use opdock_base::ensure;

use crate::{Device, Result};

/// A point in a device's work. It is complete once all the calls before it have ended.
///
/// If the driver has no events, recording one waits for those calls, and reads the host's clock.
pub struct Event {
    device: Device,
    point: opdock_exec::Event,
}

impl Device {
    /// Marks the end of the calls so far, on all threads. Pending work is launched first.
    pub fn record_event(&self) -> Result<Event> {
        self.record(false)
    }

    /// As [`record_event`](Self::record_event), for an event that also notes when the device
    /// reached it. That costs more on some devices.
    pub fn record_timed_event(&self) -> Result<Event> {
        self.record(true)
    }

    fn record(&self, timed: bool) -> Result<Event> {
        Ok(Event { device: self.for_tensor(), point: self.flush().record_event(timed)? })
    }
}

impl Event {
    /// The device that recorded it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the work before it has ended, in success or failure. It does not wait.
    pub fn is_complete(&self) -> Result<bool> {
        self.point.query()
    }

    /// Waits for the work before it, and not for later work. Like [`Device::synchronize`], it gives
    /// a failure that has not been reported yet.
    pub fn wait(&self) -> Result<()> {
        self.device.queue().executor().wait_for(&self.point)
    }

    /// The time from an earlier event to this one, idle time included. It waits for both, which
    /// must be [timed](Device::record_timed_event).
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        ensure!(self.device == start.device, "{start:?} and {self:?} are of two open devices");
        self.point.elapsed_since(&start.point)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an event on {}", self.device)
    }
}
