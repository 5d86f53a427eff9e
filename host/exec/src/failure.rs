//! The one record of work that went wrong after its call had returned, and of what it left behind.
//!
//! Work that a driver began and failed may have written anything, so its outputs are *poisoned*:
//! reading one is an error until it is overwritten. Work that never ran, for lack of memory say,
//! has written nothing. Its new tensors are poisoned too, but a tensor that it should have updated
//! is only *stale*: using it fails until the error has been reported, and then it reads as it was.

use std::sync::{Arc, Weak};

use opdock_base::Error;
use rustc_hash::FxHashMap;

use crate::caller::Caller;
use crate::list::distinct;
use crate::storage::{Storage, View};

/// The device is synchronized before more submissions than this are in flight.
const MOST_IN_FLIGHT: usize = 4096;

/// Weak references keep a storage's identity, but not its memory.
#[derive(Default)]
pub(crate) struct Failures {
    /// The submissions that may yet fail, oldest first.
    in_flight: Vec<Submitted>,
    marks: FxHashMap<usize, (Weak<Storage>, Mark)>,
    /// The first failure of the driver that nobody has been told of.
    failed: Option<Error>,
    /// The work that did not run, and that nobody has been told of.
    skipped: Option<Skipped>,
}

enum Mark {
    Poisoned(Error),
    Stale,
}

struct Submitted {
    submission: u64,
    operator: &'static str,
    deferred: Option<Arc<[&'static str]>>,
    reads: Vec<Weak<Storage>>,
    /// Each with whether all of it is replaced.
    writes: Vec<(Weak<Storage>, bool)>,
    failure: Option<Error>,
}

struct Skipped {
    cause: Error,
    /// For each operator: the first tensor that it did not write, in words, and how many more.
    operators: Vec<(&'static str, String, usize)>,
}

/// Whether work that ends in this error has left its outputs as they were.
fn writes_nothing(cause: &Error) -> bool {
    matches!(cause, Error::OutOfMemory { .. } | Error::Strict { .. })
}

impl Skipped {
    fn descriptions(&self) -> impl Iterator<Item = String> {
        self.operators.iter().map(|(operator, first, more)| match more {
            0 => format!("{operator} on {first}"),
            _ => format!("{operator} on {first} and {more} more"),
        })
    }

    fn into_error(self) -> Error {
        match self.cause {
            Error::OutOfMemory { .. } => self.cause.clone().skipping(self.descriptions()),
            cause => cause.deferred(&Vec::from_iter(self.operators.iter().map(|it| it.0))),
        }
    }
}

impl Failures {
    /// Why work cannot read, or with `write` cannot write, this storage. It reports nothing.
    pub(crate) fn obstacle(&self, storage: &Storage, write: bool) -> Option<&Error> {
        match &self.marks.get(&storage.id())?.1 {
            Mark::Poisoned(cause) => (!write).then_some(cause),
            Mark::Stale => self.skipped.as_ref().map(|skipped| &skipped.cause),
        }
    }

    /// The error for a running call that has met an [`obstacle`](Self::obstacle).
    pub(crate) fn refuse(&mut self, obstacle: Error) -> Error {
        let unreported = writes_nothing(&obstacle).then(|| self.take_skipped()).flatten();
        unreported.map_or_else(|| Error::unwritten(obstacle), Skipped::into_error)
    }

    /// A running call's own lack of memory also reports the pending work that lacked it.
    pub(crate) fn join_exhaustion(&mut self, error: Error) -> Error {
        let is_exhaustion = |error: &Error| matches!(error, Error::OutOfMemory { .. });
        match &self.skipped {
            Some(skipped) if is_exhaustion(&error) && is_exhaustion(&skipped.cause) => {
                error.skipping(self.take_skipped().iter().flat_map(Skipped::descriptions))
            }
            _ => error,
        }
    }

    /// One error that nobody has been told of, which now counts as reported.
    #[inline]
    pub(crate) fn report(&mut self) -> Option<Error> {
        let Some(mut failed) = self.failed.take() else {
            return self.take_skipped().map(Skipped::into_error);
        };
        // The work that did not run because of this failure is part of it.
        if self.skipped.as_ref().is_some_and(|skipped| !writes_nothing(&skipped.cause))
            && let Error::Deferred { operators, .. } = &mut failed
        {
            let skipped = self.take_skipped().into_iter().flat_map(|skipped| skipped.operators);
            *operators = distinct(operators.iter().copied().chain(skipped.map(|it| it.0)));
        }
        Some(failed)
    }

    #[inline]
    fn take_skipped(&mut self) -> Option<Skipped> {
        let skipped = self.skipped.take()?;
        for (_, (storage, _)) in self.marks.extract_if(|_, (_, mark)| matches!(mark, Mark::Stale)) {
            storage.upgrade().inspect(|storage| storage.set_marked(false));
        }
        Some(skipped)
    }

    /// Notes why pending work has stopped, and gives the cause for all that it leaves undone.
    pub(crate) fn note(&mut self, error: Error, operators: &[&'static str]) -> Error {
        match error {
            Error::Unwritten { cause, .. } => *cause,
            _ if writes_nothing(&error) => error,
            _ => {
                let error = error.deferred(operators);
                self.failed.get_or_insert_with(|| error.clone());
                error
            }
        }
    }

    /// Notes that a call which has returned will never begin to write `output`, because of `cause`.
    /// The report names it if it is `held` by anyone.
    pub(crate) fn abandon(
        &mut self,
        caller: &Caller<'_>,
        output: &View,
        held: bool,
        cause: &Error,
    ) {
        let storage = output.storage();
        let is_result = storage.is_result_of(caller.id);
        if is_result {
            self.poison(storage, cause);
        } else if !storage.is_marked() {
            self.mark(storage, Mark::Stale);
        }
        let empty = || Skipped { cause: cause.clone(), operators: Vec::new() };
        let operators = &mut self.skipped.get_or_insert_with(empty).operators;
        match operators.iter_mut().find(|known| known.0 == caller.operator) {
            _ if !held => {}
            Some((_, _, more)) => *more += 1,
            None => {
                let article = if is_result { "a new " } else { "" };
                let tensor = format!("{article}{} {:?}", output.dtype(), output.shape());
                operators.push((caller.operator, tensor, 0));
            }
        }
    }

    /// Makes reading a storage an error, since `cause` has left its contents undefined.
    pub(crate) fn poison(&mut self, storage: &Arc<Storage>, cause: &Error) {
        self.mark(storage, Mark::Poisoned(cause.clone()));
    }

    fn mark(&mut self, storage: &Arc<Storage>, mark: Mark) {
        if self.marks.len() == self.marks.capacity() {
            self.marks.retain(|_, (storage, _)| storage.strong_count() > 0);
        }
        storage.set_marked(true);
        self.marks.insert(storage.id(), (Arc::downgrade(storage), mark));
    }

    /// Notes a write to a poisoned storage, which cures it if nothing of the old contents is left.
    #[cold]
    pub(crate) fn overwrite(&mut self, view: &View) {
        if view.fills_storage() {
            view.storage().set_marked(false);
            self.marks.remove(&view.storage().id());
        }
    }

    /// How many submissions may yet fail.
    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.in_flight() >= MOST_IN_FLIGHT
    }

    /// Notes work that the driver has queued.
    pub(crate) fn submit<'a>(
        &mut self,
        submission: u64,
        caller: &Caller<'_>,
        reads: impl Iterator<Item = &'a View>,
        writes: impl Iterator<Item = &'a View>,
    ) {
        let weak = |view: &View| Arc::downgrade(view.storage());
        self.in_flight.push(Submitted {
            submission,
            operator: caller.operator,
            deferred: caller.deferred.cloned(),
            reads: reads.map(weak).collect(),
            writes: writes.map(|view| (weak(view), view.fills_storage())).collect(),
            failure: None,
        });
    }

    /// Notes that the latest submission, if it is in flight, also reads one view and updates another.
    pub(crate) fn extend_latest(&mut self, read: Option<&View>, updated: Option<&View>) {
        if let Some(latest) = self.in_flight.last_mut() {
            latest.reads.extend(read.map(|view| Arc::downgrade(view.storage())));
            latest.writes.extend(updated.map(|view| (Arc::downgrade(view.storage()), false)));
        }
    }

    /// Notes that a submission has failed: all of them, if it is none that is in flight.
    pub(crate) fn fail(&mut self, submission: Option<u64>, error: impl Fn(&'static str) -> Error) {
        let find = |number| self.in_flight.binary_search_by_key(&number, |it| it.submission).ok();
        let failed = match submission.and_then(find) {
            Some(index) => &mut self.in_flight[index..=index],
            None => &mut self.in_flight[..],
        };
        let error = match failed {
            [Submitted { operator, deferred: Some(operators), .. }] => {
                error(operator).deferred(operators)
            }
            [Submitted { operator, .. }] => error(operator),
            _ => error("queued work"),
        };
        for entry in failed {
            entry.failure.get_or_insert_with(|| error.clone());
        }
        self.failed.get_or_insert(error);
    }

    /// Once all the work is done, poisons what failed work wrote and what was computed from that.
    pub(crate) fn settle(&mut self) {
        let mut poisoned: FxHashMap<usize, (Weak<Storage>, Error)> = FxHashMap::default();
        let id = |storage: &Weak<Storage>| storage.as_ptr().addr();
        for entry in self.in_flight.drain(..) {
            let inherited = || entry.reads.iter().find_map(|read| poisoned.get(&id(read)));
            let cause = entry.failure.or_else(|| inherited().map(|(_, cause)| cause.clone()));
            for (storage, whole) in entry.writes {
                match &cause {
                    Some(cause) => drop(poisoned.insert(id(&storage), (storage, cause.clone()))),
                    None if whole => drop(poisoned.remove(&id(&storage))),
                    None => {}
                }
            }
        }
        for (storage, cause) in poisoned.into_values() {
            storage.upgrade().inspect(|storage| self.poison(storage, &cause));
        }
    }
}
