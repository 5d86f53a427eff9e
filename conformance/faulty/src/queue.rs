//! A queue in which nothing starts until someone asks, which is the worst that a queue can do.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opdock_plugin::{Error, Result};
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Queue(Mutex<State>);

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    /// The first that has not been reported.
    failure: Option<Error>,
    busy: Duration,
}

enum Entry {
    Job(Box<dyn FnOnce() -> Result<()> + Send>),
    Event(Event),
}

/// Empty until the queue has reached it.
pub(crate) type Event = Arc<Mutex<Option<Reached>>>;

#[derive(Clone, Copy)]
pub(crate) struct Reached {
    pub(crate) at: Instant,
    /// The time that all jobs had taken by then.
    pub(crate) busy: Duration,
}

impl Queue {
    pub(crate) fn push(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        self.0.lock().entries.push_back(Entry::Job(Box::new(job)));
    }

    pub(crate) fn record(&self, event: &Event) {
        let mut state = self.0.lock();
        *event.lock() = None;
        state.entries.push_back(Entry::Event(event.clone()));
        // Work that bypasses an empty queue must not come before the event.
        if state.entries.len() == 1 {
            state.step();
        }
    }

    /// Runs at most that many entries, and none after the event. It tells whether that is reached.
    pub(crate) fn run_to(&self, event: &Event, most: usize) -> bool {
        let mut state = self.0.lock();
        for _ in 0..most {
            if event.lock().is_some() || !state.step() {
                break;
            }
        }
        event.lock().is_some()
    }

    /// The failure that [`finish`](Self::finish) will report, if one is known.
    pub(crate) fn failure(&self) -> Option<String> {
        self.0.lock().failure.as_ref().map(ToString::to_string)
    }

    /// Runs all of it.
    pub(crate) fn finish(&self) -> Result<()> {
        let mut state = self.0.lock();
        while state.step() {}
        state.failure.take().map_or(Ok(()), Err)
    }
}

impl State {
    /// Runs the oldest entry, and tells whether there was one.
    fn step(&mut self) -> bool {
        let start = Instant::now();
        match self.entries.pop_front() {
            Some(Entry::Job(job)) => {
                let failure = job().err();
                self.failure = self.failure.take().or(failure);
                self.busy += start.elapsed();
            }
            Some(Entry::Event(event)) => {
                *event.lock() = Some(Reached { at: start, busy: self.busy })
            }
            None => return false,
        }
        true
    }
}
