//! Points in a device's queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opdock_base::{Result, ensure};
use opdock_plugin::abi::{self, OpdockEvent};

use crate::handle::Handle;
use crate::services::{call_slot, run};

/// Complete once the work that was queued before it has ended. Any thread may use it at any time.
pub struct Event {
    raw: OpdockEvent,
    handle: Arc<Handle>,
    /// Its place among its device's timed events, if it is one.
    timed: Option<u64>,
    /// The driver has said that it is complete.
    seen_complete: AtomicBool,
}

// SAFETY: the handle is opaque to the host, and its slots may run at any time on any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

/// What a wait has found out about the work before an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waited {
    /// None of it has a failure that [`synchronize`](crate::Stream::synchronize) has yet to report.
    Clean,
    /// Some of it may have.
    Failed,
}

impl Event {
    /// # Safety
    /// `raw` is a new event of that device, and `timed` is as the field says.
    pub(crate) unsafe fn new(raw: OpdockEvent, handle: Arc<Handle>, timed: Option<u64>) -> Self {
        Self { raw, handle, timed, seen_complete: false.into() }
    }

    /// Asks the driver whether it is complete, and does not wait.
    pub fn query(&self) -> Result<bool> {
        let (handle, mut complete) = (&self.handle, 0);
        handle.check_alive()?;
        // SAFETY: the event is alive and this device's.
        run(|call| unsafe {
            call_slot!(handle.table, query_event(handle.raw, self.raw, &mut complete, call))
        })
        .map_err(|refusal| handle.error("query_event", refusal))?;
        self.seen_complete.fetch_or(complete != 0, Ordering::AcqRel);
        Ok(complete != 0)
    }

    /// Has the driver wait until it is complete.
    pub fn wait(&self) -> Result<Waited> {
        let handle = &self.handle;
        handle.check_alive()?;
        // SAFETY: the event is alive and this device's.
        let waited =
            run(|call| unsafe { call_slot!(handle.table, wait_event(handle.raw, self.raw, call)) });
        let waited = match waited {
            Ok(()) => Waited::Clean,
            Err(refusal) if refusal.status == abi::OPDOCK_STATUS_DEFERRED_FAILURE => Waited::Failed,
            Err(refusal) => return Err(handle.error("wait_event", refusal)),
        };
        self.seen_complete.store(true, Ordering::Release);
        Ok(waited)
    }

    /// Waits, unless it is known to be complete.
    pub(crate) fn finish(&self) -> Result<()> {
        if self.seen_complete.load(Ordering::Acquire) { Ok(()) } else { self.wait().map(drop) }
    }

    /// Waits for two timed events, and gives the time from `start` to this one.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let (handle, mut nanoseconds) = (&self.handle, 0);
        ensure!(Arc::ptr_eq(handle, &start.handle), "the events are of two devices");
        ensure!(start.timed.and(self.timed).is_some(), "an event was not recorded with its time");
        ensure!(start.timed <= self.timed, "the start was recorded after the end");
        start.finish().and_then(|()| self.finish()).and_then(|()| handle.check_alive())?;
        // SAFETY: both are this device's, timed, complete and in order.
        run(|call| unsafe {
            let (device, start, end) = (handle.raw, start.raw, self.raw);
            call_slot!(handle.table, elapsed_time(device, start, end, &mut nanoseconds, call))
        })
        .map_err(|refusal| handle.error("elapsed_time", refusal))?;
        Ok(Duration::from_nanos(nanoseconds))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let handle = &self.handle;
        // SAFETY: the event is this device's, and ends here.
        handle.give_back("release_event", |call| unsafe {
            call_slot!(handle.table, release_event(handle.raw, self.raw, call))
        });
    }
}
