//! The commands in flight, and the failures that the host has not heard of yet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use opdock_plugin::abi::OPDOCK_STATUS_DEVICE_LOST;
use opdock_plugin::{Error, Result};
use parking_lot::Mutex;

use crate::Backend;
use crate::cache::Built;

/// With this many commands that have yet to end, the host waits. It bounds what they hold on to.
const MOST_IN_FLIGHT: usize = 4096;
/// With each so many more, it asks which have ended.
const POLLING_PERIOD: usize = 64;

struct InFlight<B: Backend> {
    submission: u64,
    command: B::Command,
    _kernel: Option<Arc<Built<B>>>,
}

struct State<B: Backend> {
    in_flight: VecDeque<InFlight<B>>,
    failures: VecDeque<(Option<u64>, Error)>,
    busy: Duration,
}

pub(crate) struct Queue<B: Backend>(Mutex<State<B>>);

impl<B: Backend> Queue<B> {
    pub(crate) fn new() -> Self {
        let (in_flight, failures, busy) = Default::default();
        Self(Mutex::new(State { in_flight, failures, busy }))
    }

    /// Records a command that was just queued, and keeps its kernel until it has run.
    pub(crate) fn push(
        &self,
        backend: &B,
        submission: u64,
        command: B::Command,
        kernel: Option<Arc<Built<B>>>,
    ) -> Result<()> {
        let mut state = self.0.lock();
        state.in_flight.push_back(InFlight { submission, command, _kernel: kernel });
        if state.in_flight.len().is_multiple_of(POLLING_PERIOD) {
            state.retire(backend, |command| backend.has_ended(command))?;
        }
        if state.in_flight.len() < MOST_IN_FLIGHT { Ok(()) } else { state.drain(backend) }
    }

    /// Fails if a command that has ended did, and leaves that for `synchronize` to report.
    pub(crate) fn check_ended(&self, backend: &B) -> Result<()> {
        let mut state = self.0.lock();
        state.retire(backend, |command| backend.has_ended(command))?;
        let failure = state.failures.front();
        failure.map_or(Ok(()), |(submission, cause)| Err(Error::deferred(*submission, cause)))
    }

    /// Waits, and reports the oldest failure that is still unreported.
    pub(crate) fn synchronize(&self, backend: &B) -> Result<()> {
        let mut state = self.0.lock();
        state.drain(backend)?;
        let failure = state.failures.pop_front();
        failure.map_or(Ok(()), |(submission, cause)| Err(Error::deferred(submission, cause)))
    }

    pub(crate) fn busy_time(&self, backend: &B) -> Result<Duration> {
        let mut state = self.0.lock();
        state.drain(backend).map(|()| state.busy)
    }
}

/// Only a lost device is an error for the call that meets it.
fn deferrable(error: Error) -> Result<Error> {
    if error.status() == OPDOCK_STATUS_DEVICE_LOST { Err(error) } else { Ok(error) }
}

impl<B: Backend> State<B> {
    /// Waits for every command, and files its outcome.
    fn drain(&mut self, backend: &B) -> Result<()> {
        log::debug!("waited for {} commands", self.in_flight.len());
        let finished = backend.finish().err().map(deferrable).transpose();
        let failure = finished.inspect_err(|_| self.in_flight.clear())?;
        let is_explained = self.retire(backend, |_| true)?;
        self.failures.extend(failure.filter(|_| !is_explained).map(|error| (None, error)));
        Ok(())
    }

    /// Files the outcomes of the oldest commands, as far as they have ended. It says if any failed.
    fn retire(&mut self, backend: &B, has_ended: impl Fn(&B::Command) -> bool) -> Result<bool> {
        let mut has_failed = false;
        while let Some(oldest) = self.in_flight.pop_front_if(|it| has_ended(&it.command)) {
            match backend.outcome(oldest.command) {
                Ok(time) => self.busy += time,
                Err(error) => {
                    let (submission, error) = (Some(oldest.submission), deferrable(error)?);
                    has_failed = true;
                    // A submission's commands are adjacent, and it is reported once.
                    if self.failures.back().is_none_or(|(last, _)| *last != submission) {
                        self.failures.push_back((submission, error));
                    }
                }
            }
        }
        Ok(has_failed)
    }
}
