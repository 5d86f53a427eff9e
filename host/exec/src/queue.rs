//! Takes a device's work, and decides what of it stays pending.

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use opdock_base::Result;
use opdock_base::layout::{Layout, Overlap};
use opdock_base::program::Traced;
use opdock_plugin::DType;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::caller::Caller;
use crate::counters::Counters;
use crate::executor::{Executor, Served};
use crate::fusion::{MOST_OUTPUTS, Planner};
use crate::graph::Graph;
use crate::list::{List, distinct};
use crate::schedule;
use crate::storage::{Group, View};

/// A call on one tensor with fewer elements costs less to launch than to defer, unless others wait.
const LEAST_ELEMENTS: i64 = 1 << 12;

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
        Self { pending: Mutex::default(), has_pending: false.into(), may_defer, executor }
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

    #[inline(never)]
    fn run(&self, Pending { graph, planner }: &mut Pending) {
        // Taken out, so that a panic cannot leave steps that have run to run again.
        let mut running = std::mem::take(graph);
        schedule::run(&mut running, planner, &self.executor);
        running.clear();
        *graph = running;
        self.has_pending.store(false, Ordering::Release);
    }

    #[inline]
    fn has_pending(&self) -> bool {
        self.has_pending.load(Ordering::Acquire)
    }

    /// Whether a program that writes that many elements is likely to stay pending.
    #[inline]
    fn would_defer(&self, elements: i64) -> bool {
        (elements >= LEAST_ELEMENTS || self.has_pending())
            && self.may_defer
            && !self.executor.settings().eager.load(Ordering::Relaxed)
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

    #[inline]
    fn new_view(
        &self,
        caller: &Caller<'_>,
        lazy: bool,
        layout: Layout,
        dtype: DType,
    ) -> Result<View> {
        let submitter = &self.executor.submitter;
        View::new(&submitter.pool, layout, dtype, lazy)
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
        } else if self.would_defer(group.numel()) && self.defer(caller, &[program], groups, true) {
            Ok(Served::Program)
        } else {
            self.flush().launch(caller, program, groups)
        }
    }

    /// Runs a list, now or later, in as few launches as its order allows.
    pub fn launch_list(&self, caller: &Caller<'_>, list: &List<'_, '_>) -> Result<Option<Served>> {
        let List { programs, groups, may_alias, is_ordered } = list;
        if let ([program], [group]) = (&programs[..], &groups[..]) {
            return self.launch(caller, program, group, *may_alias).map(Some);
        } else if groups.is_empty() {
            return Ok(None);
        } else if !may_alias
            && self.would_defer(i64::MAX)
            && self.defer(caller, programs, groups, *is_ordered)
        {
            return Ok(Some(Served::Program));
        }
        let (executor, mut served) = (self.flush(), None);
        self.prepare_list(caller, list)?;
        for run in self.independent_runs(caller, list) {
            let (programs, groups) = (&programs[run.clone()], &groups[run]);
            let kinds = distinct(programs.iter().copied());
            for &program in &kinds {
                served = served.max(Some(match groups {
                    [group] if *may_alias => self.launch_aliased(caller, program, group)?,
                    _ if kinds.len() == 1 => executor.launch(caller, program, groups)?,
                    _ => {
                        let own = groups.iter().zip(programs).filter(|(_, own)| **own == program);
                        let own: Vec<_> = own.map(|(group, _)| group.duplicate()).collect();
                        executor.launch(caller, program, &own)?
                    }
                }));
            }
        }
        Ok(served)
    }

    /// Does now all that could fail when part of a list is written, short of the launches: it checks
    /// the operands and gives them their buffers, prepares the programs, and asks strict mode.
    pub fn prepare_list(&self, caller: &Caller<'_>, list: &List<'_, '_>) -> Result<()> {
        let (executor, entries) = (self.flush(), || list.groups.iter().zip(&list.programs));
        if !views(&list.groups).all(|view| view.storage().is_ready()) {
            let reads = entries().flat_map(|(group, program)| group.reads(program));
            let writes = entries().flat_map(|(group, program)| group.writes(program));
            executor.submitter.lock().make_ready(caller, reads, writes)?;
        }
        let programs = distinct(list.programs.iter().copied());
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
        // The graph finds the dependencies, and forgets the steps before anyone else can see them.
        let mut pending = self.pending.lock();
        if self.has_pending() {
            self.run(&mut pending);
        }
        let graph = &mut pending.graph;
        let indices = program_indices(graph, &list.programs, |_| true).into_iter().flatten();
        graph.push(caller, indices.zip(&list.groups), true);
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
    fn defer(
        &self,
        caller: &Caller<'_>,
        programs: &[&Traced],
        groups: &[Group<'_>],
        is_ordered: bool,
    ) -> bool {
        let (executor, mut pending) = (&self.executor, self.pending.lock());
        // A list with several outputs is a fused optimizer, which has nothing left to gain.
        let most_outputs = if groups.len() > 1 { 1 } else { MOST_OUTPUTS };
        if programs
            .iter()
            .any(|program| program.reduces() || program.outputs().len() > most_outputs)
        {
            return false;
        } else if pending.graph.steps.len().max(pending.graph.slots.len()) >= MOST_PENDING {
            self.run(&mut pending);
        }
        if views(groups).any(|view| view.storage().is_marked())
            || executor.device().check_alive().is_err()
        {
            return false;
        }
        let runs_whole = |program: &Traced| {
            executor.device().claims().programs().is_some_and(|it| it.takes_whole(program))
                && !executor.submitter.lock().has_declined(program)
        };
        let graph = &mut pending.graph;
        let Some(indices) = program_indices(graph, programs, runs_whole) else { return false };
        graph.push(caller, indices.into_iter().zip(groups), is_ordered);
        for (group, program) in groups.iter().zip(programs) {
            group.writes(program).for_each(|output| output.storage().count_write(caller.id));
        }
        self.has_pending.store(true, Ordering::Release);
        true
    }

    /// Waits for all work, and gives one failure that nobody has been told of yet.
    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        self.flush().submitter.lock().synchronize()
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
        self.flush().submitter.pool.empty();
    }

    /// Lowers the peak of memory to what is in use now.
    pub fn reset_peak(&self) {
        self.flush().submitter.pool.reset_peak();
    }
}

#[inline]
fn views<'a>(groups: &[Group<'a>]) -> impl Iterator<Item = &'a View> {
    groups.iter().flat_map(|group| &group.operands).filter_map(|operand| operand.view())
}

/// The graph's index for each program, unless one that is new to it is not admissible.
fn program_indices(
    graph: &mut Graph,
    programs: &[&Traced],
    is_admissible: impl Fn(&Traced) -> bool,
) -> Option<SmallVec<[u32; 4]>> {
    let mut indices = SmallVec::with_capacity(programs.len());
    for run in programs.chunk_by(|a, b| a == b) {
        let index = graph.program_index(run[0], || is_admissible(run[0]))?;
        indices.extend(run.iter().map(|_| index));
    }
    Some(indices)
}
