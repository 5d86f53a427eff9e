//! Keeps the calls that each thread has open, and charges its work to the innermost.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use opdock_driver::{Claims, Device};
use opdock_exec::observer::{Activity, Observer, Scope};

use super::activity::account;
use super::needs::Usage;
use super::recording::{Place, Recording, Tally};
use super::{Event, Kind, Row};
use crate::Route;
use crate::ops::router::CallObserver;

/// A call, a fused launch or a trip that has not ended.
pub(super) struct Open {
    /// Its row; for a trip, that of its operator.
    place: Place,
    /// The kernel with which a driver could take its operator over.
    kernel: Option<&'static str>,
    event: Event,
    began: Instant,
    /// The time of fused launches that ran meanwhile, which is their own.
    lent: Duration,
    costs: Row,
    /// For a trip: what its device claims, and what the host has launched in its place.
    trip: Option<(Arc<Claims>, Usage)>,
}

impl Open {
    fn new(place: Place, kernel: Option<&'static str>, event: Event) -> Self {
        let (began, lent, costs) = (Instant::now(), Duration::ZERO, Row::default());
        Self { place, kernel, event, began, lent, costs, trip: None }
    }
}

/// How many of the open events a new one lies within. A fused launch lies within none.
fn depth(stack: &[Open]) -> usize {
    stack.len() - stack.iter().rposition(|open| open.event.kind == Kind::Merged).unwrap_or(0)
}

impl Recording {
    /// Lends the tally, and this thread's open events.
    fn with_stack<T>(&self, act: impl FnOnce(&mut Tally, &mut Vec<Open>) -> T) -> T {
        let (mut tally, thread) = (self.tally(), thread::current().id());
        let mut stack = tally.stacks.remove(&thread).unwrap_or_default();
        let result = act(&mut tally, &mut stack);
        if !stack.is_empty() {
            tally.stacks.insert(thread, stack);
        }
        result
    }

    /// Ends the innermost open event. If it is a call, it has taken that route or else failed.
    fn close(&self, route: Option<Route>) {
        self.with_stack(|tally, stack| {
            let Open { place, kernel, mut event, began, lent, mut costs, trip } =
                stack.pop().expect("an event is open");
            let (elapsed, is_fused) = (began.elapsed(), event.kind == Kind::Merged);
            let time = elapsed.saturating_sub(lent);
            if let Some((_, usage)) = &trip {
                (costs.host_trips, costs.host_time) = (1, time);
                tally.count_trip(place, kernel, &event, usage, time);
            } else {
                let fused = if costs.host_trips > 0 { Route::Host } else { Route::Program };
                event.args.route = if is_fused { Some(fused) } else { route };
                tally.count_call(place, event.args.route, time, &costs);
            }
            if is_fused {
                stack.iter_mut().for_each(|open| open.lent += elapsed);
            } else if let Some(caller) = stack.last_mut() {
                caller.costs.absorb(&costs);
            }
            tally.push(event, if is_fused { 0 } else { depth(stack) }, began, elapsed);
        });
    }
}

impl Observer for Recording {
    /// With no open event, the activity is a row itself.
    fn record(&self, device: &Device, on_host_route: bool, began: Instant, activity: Activity<'_>) {
        let time = began.elapsed();
        self.with_stack(|tally, stack| match (on_host_route, stack.last_mut(), activity) {
            (true, Some(open), Activity::Prepare) => open.costs.compile_time += time,
            (
                true,
                Some(Open { trip: Some((claims, usage)), .. }),
                Activity::Launch { work, .. },
            ) => {
                usage.add(claims, work);
            }
            (true, ..) => {}
            (false, innermost, activity) => {
                let (name, event, costs) = account(activity, device.name(), time);
                match innermost {
                    Some(open) => open.costs.absorb(&costs),
                    None => {
                        let place = tally.place(Place::Top, device.name(), name, &[]);
                        tally.count_call(place, None, time, &costs);
                    }
                }
                tally.push(event, depth(stack), began, time);
            }
        });
    }

    fn enter(&self, device: &Device, scope: Scope<'_>) {
        self.with_stack(|tally, stack| match scope {
            Scope::Fused(operators) => {
                let place = tally.place(Place::Top, device.name(), "merged", operators);
                let mut event = Event::new("merged", Kind::Merged, device.name());
                event.args.merged = operators.iter().map(|&name| name.into()).collect();
                stack.push(Open::new(place, None, event));
            }
            Scope::Trip(reason) => {
                let mut event = Event::new("host route", Kind::Host, device.name());
                event.args.reason = Some(reason.to_string());
                let (place, kernel) =
                    stack.last().map_or((Place::Top, None), |it| (it.place, it.kernel));
                let trip = Some((device.claims().clone(), Usage::default()));
                stack.push(Open { trip, ..Open::new(place, kernel, event) });
            }
        });
    }

    fn leave(&self) {
        self.close(None);
    }
}

impl CallObserver for Recording {
    fn enter_call(&self, device: &str, name: &'static str, kernel: Option<&'static str>) {
        self.with_stack(|tally, stack| {
            let caller = stack.last().map_or(Place::Top, |open| open.place);
            let place = tally.place(caller, device, name, &[]);
            stack.push(Open::new(place, kernel, Event::new(name, Kind::Operator, device)));
        });
    }

    fn leave_call(&self, route: Option<Route>) {
        self.close(route);
    }

    fn note_loop(&self) {
        self.with_stack(|_, stack| stack.last_mut().map(|open| open.costs.looped += 1));
    }

    fn note_closure(&self) {
        self.with_stack(|_, stack| {
            if let Some(Open { trip: Some((_, usage)), .. }) = stack.last_mut() {
                usage.closure = true;
            }
        });
    }
}
