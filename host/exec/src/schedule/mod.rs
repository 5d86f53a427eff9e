//! Runs a graph of pending work, so that nothing but the time tells that it was deferred.
//!
//! It takes as many calls at a time as the [`budget`] allows, and runs them fused. If a fused launch
//! cannot run, the rest of those calls run one by one, just as they would have without deferral.
//! A call that still fails goes into the record of failure, and so do those that depend on it.

mod budget;

use std::ops::Range;
use std::sync::Arc;

use opdock_base::program::Traced;
use opdock_base::{Error, Result, Stop, or_declined};
use smallvec::SmallVec;

use self::budget::Budget;
use crate::caller::Caller;
use crate::executor::Executor;
use crate::fusion::{Batch, Planner, Target};
use crate::graph::{Graph, Liveness, Use};
use crate::list::distinct;
use crate::observer::Scope;
use crate::storage::{Group, View};

/// Runs every step whose results anyone can see. Errors go to the executor's record of failure.
pub(crate) fn run(graph: &mut Graph, planner: &mut Planner, executor: &Executor) {
    let liveness = Liveness::new(graph);
    let budget = Budget::new(graph, &liveness, &executor.submitter.pool);
    liveness.release_unused(graph);

    let count = graph.calls.len();
    let mut run = Run { graph, liveness, executor };
    let (mut first, mut length) = (0, count);
    while first < count {
        let (calls, batches) = run.plan_within(&budget, planner, first..count.min(first + length));
        batches.iter().all(|batch| run.launch_fused(batch));
        calls.clone().for_each(|call| run.launch_call(call));
        (first, length) = (calls.end, calls.len() * 2);
    }
}

struct Run<'a> {
    graph: &'a mut Graph,
    liveness: Liveness,
    executor: &'a Executor,
}

impl Run<'_> {
    /// As many of the first of those calls as the budget admits, to within an eighth, with their
    /// fused launches. One call is always admitted, and has none.
    fn plan_within(
        &self,
        budget: &Budget<'_>,
        planner: &mut Planner,
        calls: Range<usize>,
    ) -> (Range<usize>, Vec<Batch>) {
        let (mut admitted, mut launches) = (calls.start..calls.start + 1, Vec::new());
        let (mut tried, mut refused) = (calls.clone(), calls.end + 1);
        while refused - admitted.end > (admitted.len() / 8).max(1) {
            let batches = self.plan(planner, &tried);
            if budget.admits(self.graph, &self.liveness, &batches) {
                (admitted, launches) = (tried, batches);
            } else {
                refused = tried.end;
            }
            tried = calls.start..admitted.end.midpoint(refused);
        }
        (admitted, launches)
    }

    /// The fused launches of those calls. There are none if the driver fails to prepare them.
    fn plan(&self, planner: &mut Planner, calls: &Range<usize>) -> Vec<Batch> {
        let Some(claim) = self.executor.device().claims().programs() else { return Vec::new() };
        let operators = Arc::from([]);
        let takes = |program: &Traced| {
            let prepared = || self.executor.check_runs(&Caller::deferred(&operators), program);
            Ok(claim.takes_whole(program) && or_declined(prepared())?.is_ok())
        };
        let max_row = claim.info.max_row.map_or(0, |most| most.try_into().unwrap_or(i64::MAX));
        let target = Target { contracts: !claim.info.never_contracts, max_row, takes: &takes };
        let batches = planner.plan(self.graph, &self.liveness, self.graph.steps_of(calls), &target);
        batches.unwrap_or_else(|error| {
            let callers = self.graph.calls[calls.clone()].iter().map(|call| call.caller.operator);
            let operators = distinct(callers);
            self.executor.submitter.lock().state.failures.note(error, &operators);
            Vec::new()
        })
    }

    /// Whether it has run. If not, the steps that have not are still due.
    fn launch_fused(&mut self, batch: &Batch) -> bool {
        let (executor, caller) = (self.executor, &Caller::deferred(&batch.operators));
        let _scope =
            executor.settings().observer.enter(executor.device(), Scope::Fused(&batch.operators));
        for part in batch.parts.iter() {
            let launch =
                |groups: &[Group<'_>]| executor.launch_whole(caller, &part.program, groups);
            match batch.with_groups(self.graph, part, launch) {
                Ok(()) => batch.steps(part).for_each(|step| self.liveness.finish(self.graph, step)),
                // If the launch had begun, it has poisoned its outputs, so no step can run again.
                Err(Stop::Failed(error @ Error::Driver { .. })) => {
                    self.abandon(batch.steps(part), error, &batch.operators);
                    return false;
                }
                Err(_) => return false,
            }
        }
        true
    }

    /// Runs the steps of one call that are still due, unfused.
    fn launch_call(&mut self, call: usize) {
        let steps = self.graph.calls[call].steps.clone();
        let mut due: Vec<u32> = steps.filter(|&step| self.liveness.is_due(step)).collect();
        if due.is_empty() {
            return;
        }
        let (executor, operators) =
            (self.executor, Arc::from([self.graph.calls[call].caller.operator]));
        let _scope =
            executor.settings().observer.enter(executor.device(), Scope::Fused(&operators));
        if let Err(error) = self.launch_steps(&Caller::deferred(&operators), &mut due) {
            self.abandon(due.into_iter(), error, &operators);
        }
    }

    fn launch_steps(&mut self, caller: &Caller<'_>, steps: &mut [u32]) -> Result<()> {
        let graph = &*self.graph;
        let program_of = |&step: &u32| graph.step(step).program;
        steps.sort_by_key(program_of);
        let counts =
            Vec::from_iter(steps.chunk_by(|a, b| program_of(a) == program_of(b)).map(<[_]>::len));
        if counts.len() > 1 {
            // A list whose memory does not fit is not begun, as it would not have been at its call.
            let all = || steps.iter().map(|&step| graph.step(step));
            let reads = all().flat_map(|step| views(graph, graph.inputs(step)));
            let writes = all().flat_map(|step| views(graph, graph.outputs(step)));
            self.executor.submitter.lock().make_ready(caller, reads, writes)?;
        }
        let mut rest = &*steps;
        for count in counts {
            let own;
            (own, rest) = rest.split_at(count);
            let program = &self.graph.program(self.graph.step(own[0])).clone();
            let launched = self.executor.launch_whole(caller, program, &groups(self.graph, own));
            let is_declined = or_declined(launched)?.is_err();
            for &step in own {
                // On the other routes, one step at a time keeps it known which of them have run.
                if is_declined {
                    self.executor.launch(caller, program, &groups(self.graph, &[step]))?;
                }
                self.liveness.finish(self.graph, step);
            }
        }
        Ok(())
    }

    /// Gives up those of `steps` that are due.
    #[cold]
    fn abandon(
        &mut self,
        steps: impl Iterator<Item = u32>,
        error: Error,
        operators: &[&'static str],
    ) {
        let mut locked = self.executor.submitter.lock();
        let failures = &mut locked.state.failures;
        let cause = failures.note(error, operators);
        for index in steps {
            if !self.liveness.is_due(index) {
                continue;
            }
            let step = self.graph.step(index);
            for slot in self.graph.outputs(step).iter().map(|output| self.graph.slot(output.place))
            {
                if let (Some(view), Some(storage)) = (slot.view(), slot.storage) {
                    let held = self.liveness.is_held(storage);
                    failures.abandon(self.graph.caller(step), view, held, &cause);
                }
            }
            self.liveness.finish(self.graph, index);
        }
    }
}

fn views<'g>(graph: &'g Graph, operands: &'g [Use]) -> impl Iterator<Item = &'g View> {
    operands.iter().filter_map(|operand| graph.slot(operand.place).view())
}

/// The operands of steps that run unfused.
fn groups<'g>(graph: &'g Graph, steps: &[u32]) -> Vec<Group<'g>> {
    let mut groups = Vec::with_capacity(steps.len());
    for step in steps.iter().map(|&step| graph.step(step)) {
        let group =
            groups.push_mut(Group::new(graph.shape(step), SmallVec::new(), SmallVec::new()));
        group.reduced = step.reduced;
        graph.scalars(step).iter().for_each(|&scalar| group.scalars.push(scalar));
        graph
            .operands(step)
            .iter()
            .for_each(|it| group.operands.push(graph.slot(it.place).operand()));
    }
    groups
}
