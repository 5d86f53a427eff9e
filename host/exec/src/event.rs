//! Points in a device's work, also where the driver has no events.

use std::time::{Duration, Instant};

use opdock_base::{Result, invalid, or_declined};
use opdock_driver::{Ability, Waited};

use crate::executor::Executor;

/// Complete once all the work that was launched before it has ended.
pub struct Event(Point);

enum Point {
    Queued(opdock_driver::Event),
    /// The host has waited for that work. If the event is timed, this is when the wait ended.
    Reached(Option<Instant>),
}

impl Event {
    /// Whether it is complete. It does not wait.
    pub fn query(&self) -> Result<bool> {
        if let Point::Queued(event) = &self.0 { event.query() } else { Ok(true) }
    }

    /// Waits for two timed events of one device, and gives the time from `start` to this one.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        match (&start.0, &self.0) {
            (Point::Queued(start), Point::Queued(end)) => end.elapsed_since(start),
            (Point::Reached(Some(start)), Point::Reached(Some(end))) => end
                .checked_duration_since(*start)
                .ok_or_else(|| invalid!("the start was recorded after the end")),
            _ => Err(invalid!("an event was not recorded with its time, or not by the same clock")),
        }
    }
}

impl Executor {
    /// Marks the end of the work so far. If the driver cannot, this waits for that work.
    pub fn record_event(&self, timed: bool) -> Result<Event> {
        let mut locked = self.submitter.lock();
        if self.device().claims().has(Ability::Events)
            && let Ok(event) = or_declined(locked.record_event(timed))?
        {
            return Ok(Event(Point::Queued(event)));
        }
        locked.settle()?;
        Ok(Event(Point::Reached(timed.then(Instant::now))))
    }

    /// Waits for one of its events, and gives a failure that nobody has been told of yet. Other
    /// threads may use the device meanwhile.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        match &event.0 {
            Point::Queued(event) => self.reach(event)?,
            Point::Reached(_) => self.device().check_alive()?,
        }
        self.submitter.lock().state.failures.report().map_or(Ok(()), Err)
    }

    /// Waits for an event. Whoever locks the device afterwards finds every failure before the event
    /// in the record.
    pub(crate) fn reach(&self, event: &opdock_driver::Event) -> Result<()> {
        match event.wait()? {
            Waited::Clean => Ok(()),
            Waited::Failed => self.submitter.lock().settle(),
        }
    }
}
