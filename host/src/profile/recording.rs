//! The sums and the events of a running profile, in bounded memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::event::microseconds;
use super::file::ProfileFile;
use super::needs::{Definitions, Usage};
use super::stack::Open;
use super::{Event, Fallback, Profile, Row};
use crate::Route;

const MAX_ROWS: usize = 10_000;
const MAX_EVENTS: usize = 100_000;

/// Where a call is counted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Place {
    /// Nowhere: it stands for the application, as a caller.
    Top,
    Row(usize),
    /// Only in its callers, since the rows have run out.
    Dropped(&'static str),
}

pub(super) struct Recording(Mutex<Tally>);

pub(super) struct Tally {
    began: Instant,
    /// The file that the environment named, until the profile has been saved there.
    destination: Option<ProfileFile>,
    /// What each thread has open, the innermost last.
    pub(super) stacks: FxHashMap<ThreadId, Vec<Open>>,
    /// Each with its caller's place, which comes before it.
    rows: Vec<(Place, Row)>,
    /// By caller, operator and what was fused: a row for each device.
    index: FxHashMap<(Place, &'static str, Vec<&'static str>), Vec<usize>>,
    /// By device, operator and usage. The operators that exist limit them.
    trips: BTreeMap<(String, String, Usage), Fallback>,
    threads: FxHashMap<ThreadId, usize>,
    profile: Profile,
}

impl Recording {
    pub(super) fn new(destination: Option<ProfileFile>) -> Self {
        Self(Mutex::new(Tally {
            began: Instant::now(),
            destination,
            stacks: FxHashMap::default(),
            rows: Vec::new(),
            index: FxHashMap::default(),
            trips: BTreeMap::new(),
            threads: FxHashMap::default(),
            profile: Profile::default(),
        }))
    }

    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        self.0.lock()
    }

    /// The rows stay, since another thread may have a call open.
    pub(super) fn finish(&self) -> Profile {
        let mut tally = self.tally();
        let (rows, trips) = (tally.tree(), std::mem::take(&mut tally.trips));
        let (profile, destination) = (std::mem::take(&mut tally.profile), tally.destination.take());
        drop(tally);
        let profile = Profile { rows, fallbacks: fallbacks(trips), ..profile };
        match destination {
            Some(file) if profile.rows.is_empty() => {
                log::warn!("no operator was called, so {} is not written", file.path.display());
            }
            Some(file) => {
                // There is nowhere left to report a closed standard error.
                _ = io::stderr().write_all(format!("{profile}\n").as_bytes());
                _ = file.write(&profile).inspect_err(|error| log::error!("{error}"));
            }
            None => {}
        }
        profile
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.0.get_mut().destination.is_some() {
            self.finish();
        }
    }
}

impl Tally {
    pub(super) fn place(
        &mut self,
        caller: Place,
        device: &str,
        operator: &'static str,
        merged: &[&'static str],
    ) -> Place {
        let key = (caller, operator, merged.to_vec());
        let mut known = self.index.get(&key).into_iter().flatten();
        if let Some(&row) = known.find(|&&row| self.rows[row].1.device == device) {
            return Place::Row(row);
        } else if self.rows.len() == MAX_ROWS {
            return Place::Dropped(operator);
        }
        self.index.entry(key).or_default().push(self.rows.len());
        let merged = merged.iter().map(|&name| name.into()).collect();
        let row =
            Row { device: device.into(), operator: operator.into(), merged, ..Row::default() };
        self.rows.push((caller, row));
        Place::Row(self.rows.len() - 1)
    }

    pub(super) fn count_call(
        &mut self,
        place: Place,
        route: Option<Route>,
        time: Duration,
        costs: &Row,
    ) {
        let Place::Row(row) = place else {
            self.profile.dropped_calls += 1;
            return;
        };
        let row = &mut self.rows[row].1;
        if row.calls == 0 || !costs.compile_time.is_zero() {
            row.cold_calls += 1;
            row.cold_time += time;
        }
        if let Some(route) = route {
            *row.routes.entry(route).or_default() += 1;
        }
        row.calls += 1;
        row.time += time;
        row.absorb(costs);
    }

    pub(super) fn count_trip(
        &mut self,
        place: Place,
        kernel: Option<&str>,
        trip: &Event,
        usage: &Usage,
        time: Duration,
    ) {
        let operator = match place {
            Place::Top => "a transfer",
            Place::Row(row) => &self.rows[row].1.operator,
            Place::Dropped(operator) => operator,
        };
        let key = (trip.args.device.clone(), operator.into(), usage.clone());
        let fallback = self.trips.entry(key).or_insert_with(|| Fallback {
            device: trip.args.device.clone(),
            operator: operator.into(),
            kernel: kernel.map(Into::into),
            reason: trip.args.reason.clone().unwrap_or_default(),
            ..Fallback::default()
        });
        fallback.trips += 1;
        fallback.time += time;
    }

    /// Adds an event of this thread to the trace.
    pub(super) fn push(&mut self, mut event: Event, depth: usize, began: Instant, time: Duration) {
        if self.profile.events.len() == MAX_EVENTS {
            self.profile.dropped_events += 1;
            return;
        }
        let next = self.threads.len() + 1;
        event.tid = *self.threads.entry(thread::current().id()).or_insert(next);
        (event.ts, event.dur) = (microseconds(began - self.began), microseconds(time));
        event.depth = depth;
        self.profile.events.push(event);
    }

    /// The rows that have calls, each before those that ran for it.
    fn tree(&self) -> Vec<Row> {
        let mut order: Vec<usize> = (0..self.rows.len()).collect();
        order.sort_by_key(|&row| self.rows[row].1.time);
        let mut parts: FxHashMap<Place, Vec<usize>> = FxHashMap::default();
        order.into_iter().for_each(|row| parts.entry(self.rows[row].0).or_default().push(row));

        let below = |place, called_for: Vec<String>| {
            parts.get(&place).into_iter().flatten().map(move |&row| (row, called_for.clone()))
        };
        let (mut tree, mut pending) = (Vec::new(), Vec::from_iter(below(Place::Top, Vec::new())));
        while let Some((index, called_for)) = pending.pop() {
            let row = &self.rows[index].1;
            if row.calls > 0 {
                let path = called_for.iter().chain([&row.operator]).cloned().collect();
                pending.extend(below(Place::Row(index), path));
                tree.push(Row { called_for, ..row.clone() });
            }
        }
        tree
    }
}

/// Joins the trips that used different kernels on the host, but need the same core kernels.
fn fallbacks(trips: BTreeMap<(String, String, Usage), Fallback>) -> Vec<Fallback> {
    let (mut definitions, mut joined) = (Definitions::default(), BTreeMap::new());
    for ((device, operator, usage), fallback) in trips {
        let needs = usage.needs(&mut definitions);
        joined
            .entry((device, operator, needs))
            .and_modify(|all: &mut Fallback| {
                all.trips += fallback.trips;
                all.time += fallback.time;
            })
            .or_insert(Fallback { needs: needs.names().map(Into::into).collect(), ..fallback });
    }
    let mut fallbacks: Vec<Fallback> = joined.into_values().collect();
    fallbacks.sort_by_key(|fallback| Reverse(fallback.time));
    fallbacks
}
