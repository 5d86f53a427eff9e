//! Times a device's work for its observer.

use std::time::{Duration, Instant};

use opdock_base::Attempt;

use super::Locked;
use crate::observer::{Activity, Launch};
use crate::tape::Entry;

/// A driver that queues its work may compile in any launch, and does not say so. It has, if the
/// launch took this much longer than the device did.
const STALL: Duration = Duration::from_millis(10);

impl Locked<'_> {
    /// Runs an activity that has ended when it returns.
    #[inline]
    pub(super) fn timed<T>(
        &mut self,
        activity: Activity<'_>,
        run: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let began = self.submitter.settings.observer.is_on().then(Instant::now);
        let result = run(self);
        if let Some(began) = began {
            self.tell(began, activity);
        }
        result
    }

    /// Runs, counts and records a launch. While it is observed, the device is idle before and after.
    #[inline(always)]
    pub(super) fn launched(
        &mut self,
        work: Launch<'_>,
        entry: impl FnOnce() -> Entry,
        launch: impl FnOnce(&mut Self) -> Attempt,
    ) -> Attempt {
        let start = self.submitter.settings.observer.is_on().then(|| (self.idle(), Instant::now()));
        launch(self)?;
        self.state.counters.launches += 1;
        self.submitter.recorder.note(&self.submitter.pool, entry);
        if let Some((busy, began)) = start {
            self.time_launch(work, busy, began);
        }
        Ok(())
    }

    /// Waits for the launch that the driver has just taken, before which it had been `busy` so long.
    #[cold]
    fn time_launch(&mut self, work: Launch<'_>, busy: Option<Duration>, began: Instant) {
        let submitting = began.elapsed();
        let busy = self.idle().zip(busy).map(|(after, before)| after.saturating_sub(before));
        let elapsed = began.elapsed();
        let outside = busy.map_or(submitting, |busy| elapsed.saturating_sub(busy));
        let stalled = self.submitter.device().is_asynchronous() && outside > STALL;
        let compile_time = if stalled { outside } else { Duration::ZERO };
        let device_time = busy.unwrap_or(elapsed - compile_time);
        self.tell(began, Activity::Launch { work, device_time, compile_time });
    }

    #[cold]
    fn tell(&self, began: Instant, activity: Activity<'_>) {
        if let Some(observer) = self.submitter.settings.observer.get() {
            observer.record(self.submitter.device(), self.submitter.on_host_route, began, activity);
        }
    }

    /// Waits for queued work, and reads the driver's clock if it keeps one. A failure is left for
    /// the call that would have met it without the observer.
    #[cold]
    fn idle(&mut self) -> Option<Duration> {
        if self.state.failures.in_flight() > 0 {
            self.settle().ok()?;
        }
        self.submitter.settings.options.profiling.then(|| self.busy_time().ok())??
    }
}
