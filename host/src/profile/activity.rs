//! Accounts for what a device reports to the profiler.

use std::time::Duration;

use opdock_driver::PROGRAMS;
use opdock_exec::observer::{Activity, Launch};

use super::event::microseconds;
use super::{Event, Kind, Row};

/// The name of a row for an activity that took that long, its event and its costs.
pub(super) fn account(
    activity: Activity<'_>,
    device: &str,
    time: Duration,
) -> (&'static str, Event, Row) {
    let transfer = |name, bytes: usize, costs| {
        let mut event = Event::new(name, Kind::Transfer, device);
        event.args.bytes = Some(bytes as u64);
        (name, event, costs)
    };
    let none = Row::default();
    match activity {
        Activity::Upload(bytes) => {
            transfer("upload", bytes, Row { bytes_uploaded: bytes as u64, ..none })
        }
        Activity::Download(bytes) => {
            transfer("download", bytes, Row { bytes_downloaded: bytes as u64, ..none })
        }
        Activity::Prepare => {
            let event = Event::new("prepare", Kind::Compile, device);
            ("prepare", event, Row { compile_time: time, ..none })
        }
        Activity::Launch { work, device_time, compile_time } => {
            let mut event = Event::new("device copy", Kind::Launch, device);
            match work {
                Launch::Program(program) => {
                    (event.name, event.program) = (PROGRAMS.into(), Some(program.clone()));
                }
                Launch::Kernel(name, dtype) => {
                    (event.name, event.dtype) = (name.to_owned().into(), Some(dtype));
                }
                Launch::Copy => {}
            }
            event.args.device_us = Some(microseconds(device_time));
            ("launch", event, Row { launches: 1, device_time, compile_time, ..none })
        }
    }
}
