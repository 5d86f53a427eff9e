//! Waiting for a device, and its events. One that was never recorded is null, and complete.

use opdock::Event;
use pyo3::exceptions::PyValueError;

use crate::error::{Status, raise, reported};
use crate::interface::Out;
use crate::runtime;

pub(crate) extern "C" fn synchronize(index: i32) -> Status {
    reported(|| Ok(runtime::device(index)?.synchronize().map_err(raise)?))
}

pub(crate) extern "C" fn record(index: i32, timed: bool, event: Out<'_, Box<Event>>) -> Status {
    reported(|| {
        let device = runtime::device(index)?;
        let recorded = if timed { device.record_timed_event() } else { device.record_event() };
        event.write(Box::new(recorded.map_err(raise)?));
        Ok(())
    })
}

pub(crate) extern "C" fn wait(event: Option<&Event>) -> Status {
    reported(|| {
        runtime::check_process()?;
        Ok(event.map_or(Ok(()), Event::wait).map_err(raise)?)
    })
}

pub(crate) extern "C" fn query(event: Option<&Event>, complete: Out<'_, bool>) -> Status {
    reported(|| {
        runtime::check_process()?;
        complete.write(event.map_or(Ok(true), Event::is_complete).map_err(raise)?);
        Ok(())
    })
}

pub(crate) extern "C" fn elapsed(
    start: Option<&Event>,
    end: Option<&Event>,
    seconds: Out<'_, f64>,
) -> Status {
    reported(|| {
        runtime::check_process()?;
        let unrecorded = || PyValueError::new_err("both events must be recorded first");
        let (start, end) = start.zip(end).ok_or_else(unrecorded)?;
        seconds.write(end.elapsed_since(start).map_err(raise)?.as_secs_f64());
        Ok(())
    })
}

pub(crate) extern "C" fn forget(event: Option<Box<Event>>) {
    if runtime::is_forked() {
        std::mem::forget(event);
    }
}
