//! One call to a driver, with what surrounds each: buffers for its operands, a second try when
//! memory runs out, the record of failure, and the counters.

mod programs;
mod timing;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use opdock_base::layout::Layout;
use opdock_base::{Attempt, Error, Result, Stop, invalid};
use opdock_driver::{Allocator, Claim, Device, Event, Lease, Stream, Strided};
use opdock_plugin::DType;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashSet;

pub(crate) use programs::{Runnable, lru};

use crate::caller::Caller;
use crate::checker::Work;
use crate::counters::Counters;
use crate::failure::Failures;
use crate::observer::Launch;
use crate::pinned_pool::PinnedPool;
use crate::pool::Pool;
use crate::settings::Settings;
use crate::storage::{KernelOperands, Storage, View};
use crate::tape::{Entry, Recorder};

/// The way to one open device's driver.
pub(crate) struct Submitter {
    pub(crate) pool: Arc<Pool>,
    pub(crate) pinned: PinnedPool,
    pub(crate) settings: Arc<Settings>,
    pub(crate) recorder: Recorder,
    /// The device runs the host route of another.
    on_host_route: bool,
    state: Mutex<State>,
}

pub(crate) struct State {
    stream: Stream,
    programs: programs::Cache,
    pub(crate) failures: Failures,
    pub(crate) counters: Counters,
    /// The operators whose first trip to the host has been logged.
    pub(crate) warned: FxHashSet<&'static str>,
}

/// The device's lock, which holds other threads' work back. Every view that it is given is on that
/// device, and has elements.
pub(crate) struct Locked<'a> {
    submitter: &'a Submitter,
    pub(crate) state: MutexGuard<'a, State>,
}

/// An output of a kernel whose size depends on the data, so that the kernel asks for it.
pub struct SizedOutput {
    /// Its place among the kernel's outputs.
    pub index: usize,
    /// What its elements are.
    pub dtype: DType,
    /// What the kernel asked for, if it did.
    pub view: Option<View>,
}

impl Submitter {
    pub(crate) fn new(
        pool: Pool,
        stream: Stream,
        settings: Arc<Settings>,
        on_host_route: bool,
    ) -> Self {
        let (programs, failures, counters, warned) = Default::default();
        let state = Mutex::new(State { stream, programs, failures, counters, warned });
        let (pinned, recorder) = (PinnedPool::new(settings.pool_limit), Recorder::default());
        Self { pool: Arc::new(pool), pinned, settings, recorder, on_host_route, state }
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        self.pool.device()
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked { submitter: self, state: self.state.lock() }
    }

    /// Runs a launch, by way of the checker if there is one.
    #[inline(always)]
    fn checked(
        &self,
        work: (Work<'_, '_>, u32),
        stream: &mut Stream,
        mut launch: impl FnMut(&mut Stream) -> Attempt,
    ) -> Attempt {
        match &self.settings.checker {
            Some(checker) if !self.on_host_route => {
                checker.launch(self.device(), work, stream, &mut launch)
            }
            _ => launch(stream),
        }
    }
}

impl Locked<'_> {
    /// Copies between two spans that are equally long, and do not overlap.
    pub(crate) fn copy(&mut self, caller: &Caller<'_>, source: &View, target: &View) -> Attempt {
        let (from, to) = (source.byte_span(), target.byte_span());
        let (reads, writes) = ([source].into_iter(), [target].into_iter());
        let entry = || Entry::Copy(source.clone(), target.clone());
        self.launched(Launch::Copy, entry, |locked| {
            locked.submit(caller, reads, writes, &mut [], |stream, _| {
                stream.copy((target.buffer(), to.start), (source.buffer(), from.start), from.len())
            })
        })
    }

    /// Runs one variant of a named kernel on these very operands.
    pub(crate) fn run_kernel(
        &mut self,
        caller: &Caller<'_>,
        (claim, variant): (&Claim, u32),
        operands: &KernelOperands<'_>,
        sized: &mut [SizedOutput],
    ) -> Attempt {
        let dtype =
            operands.reads().chain(operands.writes()).next().map_or(DType::F32, View::dtype);
        let (submitter, work) = (self.submitter, (Work::Kernel(claim, operands), variant));
        if !sized.is_empty() {
            submitter.recorder.spoil("the size of a result depends on the data");
        }
        let entry = || Entry::kernel(claim, operands);
        self.launched(Launch::Kernel(&claim.info.name, dtype), entry, |locked| {
            locked.submit(
                caller,
                operands.reads(),
                operands.writes(),
                sized,
                |stream, allocator| {
                    submitter.checked(work, stream, |stream| {
                        stream.run_kernel((claim.index, variant), operands, allocator)
                    })
                },
            )
        })
    }

    /// Waits for queued work, and gives an error that nobody has been told of yet.
    pub(crate) fn synchronize(&mut self) -> Result<()> {
        self.settle()?;
        self.state.failures.report().map_or(Ok(()), Err)
    }

    pub(crate) fn busy_time(&mut self) -> Result<Option<Duration>> {
        self.state.stream.busy_time()
    }

    pub(crate) fn record_event(&mut self, timed: bool) -> Attempt<Event> {
        self.state.stream.record_event(timed)
    }

    /// Makes room in the record of failure for one more submission.
    #[inline]
    fn make_room(&mut self) -> Result<()> {
        if self.state.failures.is_full() { self.settle() } else { Ok(()) }
    }

    /// Waits for queued work, and poisons what its failures have left undefined.
    pub(crate) fn settle(&mut self) -> Result<()> {
        let State { stream, failures, .. } = &mut *self.state;
        let name = self.submitter.device().name();
        // Each submission fails once at most, so a driver that goes on has failed them all.
        for remaining in (0..=failures.in_flight()).rev() {
            let Some(late) = stream.synchronize()? else { break };
            let submission = late.submission.filter(|_| remaining > 0);
            failures.fail(submission, |work| Error::driver(name, work, late.message.clone()));
        }
        failures.settle();
        Ok(())
    }

    /// Runs a slot that writes, and keeps track of what depends on it.
    #[inline(always)]
    fn submit<'v>(
        &mut self,
        caller: &Caller<'_>,
        reads: impl Iterator<Item = &'v View> + Clone,
        writes: impl Iterator<Item = &'v View> + Clone,
        sized: &mut [SizedOutput],
        mut slot: impl FnMut(&mut Stream, &mut dyn Allocator) -> Attempt,
    ) -> Attempt {
        self.make_room()?;
        let is_ready = |view: &View| view.storage().is_ready();
        let were_ready = reads.clone().all(is_ready) && writes.clone().all(is_ready);
        if !were_ready {
            self.make_ready(caller, reads.clone(), writes.clone())?;
        }
        let mut memory = LaunchMemory { pool: &self.submitter.pool, sized };
        let done = self.retried(caller, |stream| {
            memory.sized.iter_mut().for_each(|output| output.view = None);
            slot(stream, &mut memory)
        });
        let State { stream, failures, .. } = &mut *self.state;
        match &done {
            Ok(()) => {
                // Pending work was counted when it was called.
                if caller.deferred.is_none() {
                    writes.clone().for_each(|view| view.count_write(caller.id));
                }
                if !were_ready {
                    let marked = writes.clone().filter(|view| view.storage().is_marked());
                    marked.for_each(|view| failures.overwrite(view));
                }
                if self.submitter.device().is_asynchronous() {
                    let late = sized.iter().flat_map(|output| &output.view);
                    let writes = writes.map(|view| view as &View).chain(late);
                    let reads = reads.map(|view| view as &View);
                    let with_elements = writes.filter(|view| view.numel() > 0);
                    failures.submit(stream.submissions(), caller, reads, with_elements);
                }
            }
            Err(Stop::Failed(cause @ Error::Driver { .. })) => {
                writes.for_each(|view| failures.poison(view.storage(), cause));
            }
            Err(_) => {}
        }
        done
    }

    /// Refuses operands that an earlier failure has marked, and gives a buffer to all that lack one,
    /// or else to none of them.
    #[inline(never)]
    pub(crate) fn make_ready<'v>(
        &mut self,
        caller: &Caller<'_>,
        reads: impl Iterator<Item = &'v View>,
        writes: impl Iterator<Item = &'v View>,
    ) -> Result<()> {
        let (mut seen, mut lacking) = (FxHashSet::default(), Vec::new());
        for (view, write) in reads.map(|view| (view, false)).chain(writes.map(|view| (view, true)))
        {
            let (storage, failures) = (view.storage(), &mut self.state.failures);
            if storage.is_marked()
                && let Some(cause) = failures.obstacle(storage, write).cloned()
            {
                let running = caller.deferred.is_none();
                return Err(if running { failures.refuse(cause) } else { Error::unwritten(cause) });
            } else if !storage.is_allocated() && seen.insert(storage.id()) {
                lacking.push(storage);
            }
        }
        let (pool, mut buffers) = (&self.submitter.pool, Vec::with_capacity(lacking.len()));
        let take = |storage: &&Arc<Storage>| pool.take(storage.bytes()).map(|it| buffers.push(it));
        if let Err(error) = lacking.iter().try_for_each(take) {
            buffers.into_iter().for_each(|buffer| pool.give(buffer));
            return Err(self.reported(caller, error));
        }
        lacking.into_iter().zip(buffers).for_each(|(storage, buffer)| storage.fill(buffer));
        Ok(())
    }

    /// Runs a slot, and once more with the pool emptied if it ran out of memory.
    #[inline(always)]
    fn retried<T>(
        &mut self,
        caller: &Caller<'_>,
        mut slot: impl FnMut(&mut Stream) -> Attempt<T>,
    ) -> Attempt<T> {
        let mut is_last_try = false;
        loop {
            match slot(&mut self.state.stream) {
                Err(Stop::Failed(Error::OutOfMemory { .. })) if !is_last_try => {
                    self.submitter.pool.empty();
                    is_last_try = true;
                }
                done => return done.map_err(|stop| self.stopped(caller, stop)),
            }
        }
    }

    #[cold]
    fn stopped(&mut self, caller: &Caller<'_>, stop: Stop) -> Stop {
        match stop {
            Stop::Declined(decline) => {
                log::debug!("{} in {}: {decline}", self.submitter.device(), caller.operator);
                self.state.counters.declined += 1;
                decline.into()
            }
            Stop::Failed(mut error) => {
                if let Error::Driver { work, .. } = &mut error {
                    *work = caller.operator;
                }
                self.reported(caller, self.submitter.pool.with_usage(error)).into()
            }
        }
    }

    /// The error for `caller`. Running out of memory is reported once, however often it happened.
    pub(crate) fn reported(&mut self, caller: &Caller<'_>, error: Error) -> Error {
        if caller.deferred.is_none() { self.state.failures.join_exhaustion(error) } else { error }
    }
}

/// Serves a driver's requests for memory during one launch.
struct LaunchMemory<'a> {
    pool: &'a Arc<Pool>,
    sized: &'a mut [SizedOutput],
}

impl Allocator for LaunchMemory<'_> {
    fn scratch(&mut self, bytes: usize) -> Result<Lease> {
        let view = View::new(self.pool, Layout::contiguous(&[bytes as i64])?, DType::U8, false)?;
        Ok(view.storage().clone())
    }

    fn output(&mut self, index: usize, layout: &Layout) -> Result<(Lease, DType)> {
        let output = self.sized.iter_mut().find(|output| output.index == index);
        let output = output.ok_or_else(|| invalid!("the host has allocated output {index}"))?;
        let view = output.view.insert(View::new(self.pool, layout.clone(), output.dtype, false)?);
        Ok((view.storage().clone(), output.dtype))
    }
}
