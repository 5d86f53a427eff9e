//! Takes a device's work, and decides what of it stays pending.

use std::iter::repeat;
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use opdock_base::layout::{Layout, Overlap};
use opdock_base::program::Traced;
use opdock_base::{Result, or_declined};
use opdock_plugin::DType;
use parking_lot::{Mutex, MutexGuard};

use crate::caller::Caller;
use crate::counters::Counters;
use crate::executor::{Executor, Served};
use crate::fusion::{MOST_OUTPUTS, Planner};
use crate::graph::Graph;
use crate::list::{List, Stretch, distinct};
use crate::schedule;
use crate::storage::{Group, Operand, Storage, View};
use crate::tape::{Obstacle, Tape};

/// A call on one tensor with fewer elements costs less to launch than to defer, unless others wait,
/// or it is recorded and so launched many times.
const LEAST_ELEMENTS: i64 = 1 << 12;

/// Deferring an entry of a list costs about as much as fusion saves on this many elements. For the
/// first entries that is little in all, so they may be any size.
const ELEMENTS_PER_ENTRY: i64 = 1 << 10;
const FREE_ENTRIES: i64 = 256;

/// The most pending steps, and the most views in them. An optimizer's 30 calls on 4,000 tensors fit.
const MOST_PENDING: usize = 1 << 17;

/// An upload of up to this many bytes overtakes pending work, so that a number which is uploaded
/// amid an optimizer's step does not cut it in two. That work can keep 32 MiB of them alive.
const SMALL_UPLOAD_BYTES: usize = 256;

/// One device's work, which takes effect in the order in which it is given.
pub struct Queue {
    /// Locked before anything in the executor, and for as long as its work runs.
    pending: Mutex<Pending>,
    /// Whether any work is pending. It is cleared only once all of that has been launched.
    has_pending: AtomicBool,
    /// Pending work has run since a `synchronize` last found no failure to report.
    may_have_failed: AtomicBool,
    may_defer: bool,
    executor: Arc<Executor>,
}

#[derive(Default)]
struct Pending {
    graph: Graph,
    planner: Planner,
}

impl Queue {
    /// Unless it `may_defer`, it launches each call at once.
    pub fn new(executor: Arc<Executor>, may_defer: bool) -> Self {
        let may_defer = may_defer && executor.device().claims().programs().is_some();
        let (pending, has_pending, may_have_failed) = Default::default();
        Self { pending, has_pending, may_have_failed, may_defer, executor }
    }

    /// The executor, for work that does not depend on what is pending.
    #[inline]
    pub fn executor(&self) -> &Arc<Executor> {
        &self.executor
    }

    /// Launches all that is pending, and gives the executor for work that must come after it.
    /// A failure is kept for the first use of a tensor that it affects, or the next `synchronize`.
    #[inline]
    pub fn flush(&self) -> &Executor {
        if self.has_pending() {
            self.run(&mut self.pending.lock());
        }
        &self.executor
    }

    /// Launches all that is pending, and keeps other threads from adding more.
    fn lock_flushed(&self) -> MutexGuard<'_, Pending> {
        let mut pending = self.pending.lock();
        if self.has_pending() {
            self.run(&mut pending);
        }
        pending
    }

    #[inline(never)]
    fn run(&self, Pending { graph, planner }: &mut Pending) {
        // Taken out, so that a panic cannot leave steps that have run to run again.
        let mut running = std::mem::take(graph);
        schedule::run(&mut running, planner, &self.executor);
        running.clear();
        *graph = running;
        self.may_have_failed.store(true, Ordering::Release);
        self.has_pending.store(false, Ordering::Release);
    }

    #[inline]
    fn has_pending(&self) -> bool {
        self.has_pending.load(Ordering::Acquire)
    }

    /// Whether a program that writes that many elements is likely to stay pending.
    #[inline]
    fn would_defer(&self, elements: i64) -> bool {
        (elements >= LEAST_ELEMENTS
            || self.has_pending()
            || self.executor.submitter.recorder.is_on())
            && self.may_defer
            && !self.executor.settings().eager.load(Ordering::Relaxed)
    }

    /// An asynchronous device has dear launches, and deferral saves those whatever the sizes.
    fn would_defer_list(&self, groups: &[Group<'_>]) -> bool {
        let elements = groups.iter().map(Group::numel).fold(0, i64::saturating_add);
        let repays = self.executor.device().is_asynchronous()
            || elements >= (groups.len() as i64 - FREE_ENTRIES) * ELEMENTS_PER_ENTRY;
        self.would_defer(if repays { i64::MAX } else { 0 })
    }

    /// A new storage that just holds `layout`. While work is pending it gets its buffer only at its
    /// first use, by when that work has given back the buffers that only it holds.
    #[inline]
    pub fn allocate(&self, caller: &Caller<'_>, layout: Layout, dtype: DType) -> Result<View> {
        self.new_view(caller, self.has_pending(), layout, dtype)
    }

    /// As [`allocate`](Self::allocate), for a program to write. If that waits, so does the buffer.
    #[inline]
    pub fn allocate_result(
        &self,
        caller: &Caller<'_>,
        layout: Layout,
        dtype: DType,
    ) -> Result<View> {
        self.new_view(caller, self.would_defer(layout.numel()), layout, dtype)
    }

    #[inline(always)]
    fn new_view(
        &self,
        caller: &Caller<'_>,
        lazy: bool,
        layout: Layout,
        dtype: DType,
    ) -> Result<View> {
        let submitter = &self.executor.submitter;
        View::new(&submitter.pool, layout, dtype, lazy)
            .inspect(|view| view.storage().set_creator(caller.id))
            .map_err(|error| submitter.lock().reported(caller, error))
    }

    /// Writes the bytes of a view that has just been allocated.
    pub fn upload_new(&self, caller: &Caller<'_>, target: &View, bytes: &[u8]) -> Result<()> {
        let executor =
            if bytes.len() <= SMALL_UPLOAD_BYTES { &self.executor } else { self.flush() };
        executor.upload(caller, target, bytes)
    }

    /// Runs a program over one group that has elements, now or later. With `may_alias`, an input
    /// may share elements with an output that it is not.
    #[inline]
    pub fn launch(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        group: &Group<'_>,
        may_alias: bool,
    ) -> Result<Served> {
        let groups = slice::from_ref(group);
        if may_alias {
            self.launch_aliased(caller, program, group)
        } else if program.is_row_program() && !self.holds_rows(caller, program, group)? {
            self.launch_cut(caller, program, group)
        } else if self.would_defer(group.numel())
            && self.defer(caller, [(program, groups)].into_iter(), true)
        {
            Ok(Served::Program)
        } else {
            self.flush().launch(caller, program, groups)
        }
    }

    /// Whether the driver runs a row program over that group without a cut.
    fn holds_rows(&self, caller: &Caller<'_>, program: &Traced, group: &Group<'_>) -> Result<bool> {
        let claim = self.executor.device().claims().programs();
        Ok(claim.is_some_and(|claim| claim.holds_row(group.row_length()))
            && or_declined(self.executor.check_runs(caller, program))?.is_ok())
    }

    /// Cuts a row program before it waits, so that its first and last stages fuse with other work.
    fn launch_cut(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        group: &Group<'_>,
    ) -> Result<Served> {
        let (stages, mut served) = (self.executor.submitter.lock().cut(program)?, Served::Program);
        let allocate = |layout, dtype| self.allocate_result(caller, layout, dtype);
        stages.run(group, allocate, |program, staged| {
            served = served.max(self.launch(caller, program, staged, false)?);
            Ok(())
        })?;
        Ok(served)
    }

    /// Runs a list, now or later, in as few launches as its order allows.
    pub fn launch_list(&self, caller: &Caller<'_>, list: &List<'_, '_>) -> Result<Option<Served>> {
        let (all, may_alias) = (list.all_stretches(), list.may_alias);
        match (all.clone().next(), &list.groups[..]) {
            (None, _) => return Ok(None),
            // A list with several outputs is a fused optimizer, which has nothing left to gain, and
            // whose caller counts the step if the call succeeds.
            _ if may_alias || all.clone().any(|(program, _)| program.outputs().len() > 1) => {}
            (Some((program, _)), [group]) => {
                return self.launch(caller, program, group, false).map(Some);
            }
            _ if self.would_defer_list(&list.groups)
                && self.defer(caller, all, list.is_ordered) =>
            {
                return Ok(Some(Served::Program));
            }
            _ => {}
        }
        self.prepare_list(caller, list)?;
        let mut served = None;
        for run in self.independent_runs(caller, list) {
            let stretches = list.stretches(run);
            for program in distinct(stretches.clone().map(|(program, _)| program)) {
                let own =
                    stretches.clone().filter(|&(own, _)| own == program).map(|(_, groups)| groups);
                served = served.max(Some(match Vec::from_iter(own)[..] {
                    [[group]] if may_alias => self.launch_aliased(caller, program, group)?,
                    [groups] => self.executor.launch(caller, program, groups)?,
                    ref several => {
                        let groups = several.iter().copied().flatten().map(Group::duplicate);
                        self.executor.launch(caller, program, &Vec::from_iter(groups))?
                    }
                }));
            }
        }
        Ok(served)
    }

    /// Does now all that could fail when part of a list is written, short of the launches: it checks
    /// the operands and gives them their buffers, prepares the programs, and asks strict mode.
    pub fn prepare_list(&self, caller: &Caller<'_>, list: &List<'_, '_>) -> Result<()> {
        let (executor, all) = (self.flush(), list.all_stretches());
        if !all_storages(&list.groups, Storage::is_ready) {
            let entries =
                all.clone().flat_map(|(program, groups)| groups.iter().zip(repeat(program)));
            let reads = entries.clone().flat_map(|(group, program)| group.reads(program));
            let writes = entries.flat_map(|(group, program)| group.writes(program));
            executor.submitter.lock().make_ready(caller, reads, writes)?;
        }
        let programs = distinct(all.map(|(program, _)| program));
        programs.into_iter().try_for_each(|program| executor.prepare(caller, program))
    }

    /// Cuts a list into runs within which no group depends on another.
    fn independent_runs(&self, caller: &Caller<'_>, list: &List<'_, '_>) -> Vec<Range<usize>> {
        let all = 0..list.groups.len();
        if list.may_alias {
            return all.map(|index| index..index + 1).collect();
        } else if !list.is_ordered {
            return vec![all];
        }
        let mut pending = self.lock_flushed();
        if list.writes_apart() {
            return vec![all];
        }
        // The graph finds the dependencies, and forgets the steps before anyone else can see them.
        let graph = &mut pending.graph;
        graph.push(caller, list.all_stretches(), true);
        let runs =
            graph.calls.iter().map(|call| call.steps.start as usize..call.steps.end as usize);
        let runs = runs.collect();
        graph.clear();
        runs
    }

    /// Runs a group on copies of the inputs that may overlap an output.
    #[cold]
    fn launch_aliased(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        group: &Group<'_>,
    ) -> Result<Served> {
        let executor = self.flush();
        let overlaps = |input: &&View| {
            let mut overlaps = group.writes(program).map(|output| output.overlap(input));
            overlaps.any(|overlap| !matches!(overlap, Overlap::Apart | Overlap::Same))
        };
        let inputs = group.operands[..program.inputs().len()].iter();
        let copy = |input| executor.duplicate(caller, input);
        let copies = inputs.map(|input| input.view().filter(overlaps).map(copy).transpose());
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let mut group = group.duplicate();
        for (operand, copy) in group.operands.iter_mut().zip(&copies) {
            *operand = copy.as_ref().map_or(*operand, |(copy, _)| copy.into());
        }
        let served = executor.launch(caller, program, slice::from_ref(&group))?;
        Ok(copies.iter().flatten().fold(served, |served, copy| served.max(copy.1)))
    }

    /// Whether the groups are now pending. What is known to go wrong is left to the caller to
    /// launch, so that the call itself fails.
    #[inline(never)]
    fn defer<'l, 'a: 'l>(
        &self,
        caller: &Caller<'_>,
        stretches: impl Iterator<Item = Stretch<'l, 'a>> + Clone,
        is_ordered: bool,
    ) -> bool {
        let (executor, mut pending) = (&self.executor, self.pending.lock());
        if pending.graph.steps.len().max(pending.graph.slots.len()) >= MOST_PENDING {
            self.run(&mut pending);
        }
        let runs_whole = |program: &Traced| {
            program.outputs().len() <= MOST_OUTPUTS
                && executor.device().claims().programs().is_some_and(|it| it.takes_whole(program))
                && !executor.submitter.lock().has_declined(program)
        };
        let can_wait = |(program, groups): Stretch<'_, '_>| {
            // A reduction has nothing to gain in a list, or over rows of one element.
            (!program.has_rows() || matches!(groups, [group] if group.row_length() > 1))
                && (pending.graph.has_program(program) || runs_whole(program))
                && all_storages(groups, |storage| !storage.is_marked())
        };
        if !stretches.clone().all(can_wait) || executor.device().check_alive().is_err() {
            return false;
        }
        executor.submitter.recorder.note_pending();
        pending.graph.push(caller, stretches.clone(), is_ordered);
        for (program, groups) in stretches {
            for group in groups {
                group.writes(program).for_each(|output| output.count_write(caller.id));
            }
        }
        self.has_pending.store(true, Ordering::Release);
        true
    }

    /// Waits for all work, and gives one failure that nobody has been told of yet.
    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        let executor = self.flush();
        if !executor.device().is_asynchronous() && !self.may_have_failed.load(Ordering::Acquire) {
            return executor.device().check_alive();
        }
        let mut locked = executor.submitter.lock();
        locked.synchronize().inspect(|()| self.may_have_failed.store(false, Ordering::Release))
    }

    /// Runs `step` to its end, and also gives its launches, unless they cannot be repeated.
    pub fn record<T>(
        &self,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<(T, std::result::Result<Tape, Obstacle>)> {
        let (submitter, pending) = (&self.executor.submitter, self.lock_flushed());
        let running = submitter.recorder.start(&submitter.pool);
        drop(pending);
        let result = step()?;
        // Pending work that fails is missing from the tape.
        self.synchronize()?;
        Ok((result, running.and_then(|running| running.finish())))
    }

    /// What the device has done, with all that was pending.
    pub fn counters(&self) -> Counters {
        let submitter = &self.flush().submitter;
        let mut counters = submitter.lock().state.counters;
        submitter.pool.count(&mut counters);
        counters
    }

    /// Gives the unused buffers back to the driver, and to the host those of the host route.
    pub fn empty_pool(&self) {
        let submitter = &self.flush().submitter;
        submitter.pool.empty();
        submitter.pinned.empty();
    }

    /// Lowers the peak of memory to what is in use now.
    pub fn reset_peak(&self) {
        self.flush().submitter.pool.reset_peak();
    }
}

#[inline]
fn all_storages(groups: &[Group<'_>], holds: impl Fn(&Storage) -> bool) -> bool {
    let holds = |operand: &Operand<'_>| operand.view().is_none_or(|view| holds(view.storage()));
    groups.iter().all(|group| group.operands.iter().all(holds))
}
