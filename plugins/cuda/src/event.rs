//! Points in the stream, and the time between them.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult};
use opdock_plugin::Result;

use crate::status::{self, cuda, too_late};
use crate::stream::Stream;

pub(crate) struct Event {
    raw: CUevent,
    stream: Arc<Stream>,
}

// SAFETY: an event serves any thread that enters its context.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// Marks the end of the work that is queued now.
    pub(crate) fn record(stream: &Arc<Stream>, timed: bool) -> Result<Self> {
        use CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        let (_entered, mut raw) = (stream.enter()?, ptr::null_mut());
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { cuda!(cuEventCreate(&mut raw, flags as u32)) }?;
        let event = Self { raw, stream: stream.clone() };
        // SAFETY: the event and the stream are alive, and of one context.
        unsafe { cuda!(cuEventRecord(raw, stream.raw())) }.map(|()| event)
    }

    pub(crate) fn is_complete(&self) -> Result<bool> {
        let _entered = self.stream.enter()?;
        // SAFETY: the event is alive, and its context is current.
        match unsafe { sys::cuEventQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => {
                self.stream.keep_failure(status::check("cuEventQuery", status)).map(|()| true)
            }
        }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let _entered = self.stream.enter()?;
        // SAFETY: the event is alive, and its context is current.
        self.stream.keep_failure(unsafe { cuda!(cuEventSynchronize(self.raw)) })
    }

    /// Both are timed, and complete.
    pub(crate) fn since(&self, start: &Self) -> Result<Duration> {
        // `cudarc` binds only the successor, which drivers before CUDA 12.8 lack.
        const NAME: &str = "cuEventElapsedTime";
        type Elapsed = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
        let (_entered, mut milliseconds) = (self.stream.enter()?, 0.0);
        // SAFETY: that is the function's signature, and both events are alive.
        status::check(NAME, unsafe {
            sys::culib().get::<Elapsed>(NAME)?(&mut milliseconds, start.raw, self.raw)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use. CUDA keeps an event that is still queued.
        self.stream.release(|| unsafe { cuda!(cuEventDestroy_v2(self.raw)) });
    }
}

/// A timed event on either side of a command.
pub(crate) struct Span {
    pub(crate) start: Event,
    pub(crate) end: Event,
}

impl Span {
    pub(crate) fn around(stream: &Arc<Stream>, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let start = Event::record(stream, true)?;
        queue()?;
        Ok(Self { start, end: Event::record(stream, true).map_err(too_late)? })
    }
}
