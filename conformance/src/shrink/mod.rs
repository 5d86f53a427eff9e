//! Makes a failing case as small as still fails in the same way.

mod steps;

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::case::Case;
use crate::description::Description;
use crate::generate::{Batch, Callee, Plan};
use crate::memory::{Check, Scenario};
use crate::trial::{self, Fault, FaultKind, Trial};
use crate::worker::Worker;

/// The time that one failure gets. A hang gets none, since each attempt would take a timeout.
const PATIENCE: Duration = Duration::from_secs(6);

/// The greatest [`weight`] of a case whose data are saved in place of a large call's seed.
const SHORT: usize = 50_000;

pub(crate) struct Failed {
    pub(crate) trial: Trial,
    pub(crate) variant: u32,
    pub(crate) fault: Fault,
}

/// Orders cases from the simplest.
fn weight(case: &mut Case) -> usize {
    let instructions = case.calls.iter().map(|call| match call {
        crate::case::Call::Launch { program, .. } => program.instructions().len(),
        _ => 0,
    });
    let structure = instructions.sum::<usize>() + case.threads + usize::from(case.release);
    let stored: usize = case
        .storages
        .iter()
        .map(|storage| storage.len() + usize::from(storage.gap.is_some()))
        .sum();
    let views = case.views_mut().map(|view| {
        let strided = view.strides != crate::case::row_major(&view.shape);
        4 * view.numel() + view.shape.len() + usize::from(strided) + usize::from(view.offset > 0)
    });
    structure + stored + views.sum::<usize>()
}

/// The case with that index in its batch has failed.
pub(crate) fn case(
    worker: &mut Worker<'_>,
    driver: &Description,
    (batch, index): (&Batch<'_>, usize),
    mut original: Failed,
) -> Result<Failed> {
    let (kind, variant) = (original.fault.kind, original.variant);
    if kind == FaultKind::Hang {
        return Ok(original);
    }
    if original.trial.case.large.is_some() {
        original = large(worker, driver, (batch, index), original)?;
    }
    let deadline = Instant::now() + PATIENCE;
    let mut attempt = |mut case: Case, lighter_than: usize| -> Result<Option<Failed>> {
        let unclaimed =
            matches!(batch.callee, Callee::Kernel(_, dtype) if !case.dtypes().contains(&dtype));
        if Instant::now() > deadline || unclaimed || weight(&mut case) >= lighter_than {
            return Ok(None);
        }
        let Ok(trial) = Trial::new(case, driver) else { return Ok(None) };
        let fault = trial.run(worker, variant)?.fault().filter(|fault| fault.kind == kind);
        Ok(fault.map(|fault| Failed { trial, variant, fault }))
    };

    // A new draw knows which shapes go together, which cutting this one down does not.
    let mut best = None;
    let limit = weight(&mut original.trial.case);
    for (length, turn) in
        [2, 3, 9, 33].into_iter().flat_map(|length| (0..4).map(move |turn| (length, turn)))
    {
        if let (None, Some(case)) = (&best, batch.draw_shorter(index, length, turn)) {
            best = attempt(case, limit)?;
        }
    }
    let mut improved = best.as_ref().unwrap_or(&original).trial.case.large.is_none();
    while std::mem::take(&mut improved) {
        for step in steps::ALL {
            let mut choice = 0;
            while Instant::now() < deadline {
                let current = &mut best.as_mut().unwrap_or(&mut original).trial.case;
                let mut case = current.clone();
                if step(&mut case, choice).is_none() {
                    break;
                }
                steps::stage(&mut case, batch.declared);
                steps::drop_unused_storages(&mut case);
                match attempt(case, weight(current))? {
                    Some(smaller) => (best, improved) = (Some(smaller), true),
                    None => choice += 1,
                }
            }
        }
    }

    // What the driver remembered of other cases will not be there in a replay.
    for candidate in best.iter_mut().chain([&mut original]) {
        worker.restart()?;
        for _ in 0..3 {
            if let Some(fault) = candidate.trial.run(worker, variant)?.fault() {
                let trial = Trial::new(candidate.trial.case.clone(), driver)?;
                return Ok(Failed { trial, variant, fault });
            }
        }
    }
    original.fault.message += "; alone it passes, so it depends on earlier calls or on timing";
    Ok(original)
}

/// Halves the extents of a large call. A fault that needs no repeats goes on as a plain case.
fn large(
    worker: &mut Worker<'_>,
    driver: &Description,
    (batch, index): (&Batch<'_>, usize),
    mut best: Failed,
) -> Result<Failed> {
    let (kind, variant, deadline) = (best.fault.kind, best.variant, Instant::now() + 2 * PATIENCE);
    let mut attempt = |case: Option<Case>| -> Result<Option<Failed>> {
        let trial = case.filter(|_| Instant::now() < deadline).map(|it| Trial::new(it, driver));
        let Some(Ok(trial)) = trial else { return Ok(None) };
        let fault = trial.run(worker, variant)?.fault().filter(|fault| fault.kind == kind);
        Ok(fault.map(|fault| Failed { trial, variant, fault }))
    };
    let settled = |plan: &Plan| plan.settled(&batch.callee, batch.declared);
    let (mut plan, mut choice) = (batch.plan(index).and_then(settled), 0);
    // A way that stops failing is not tried again.
    while let Some(simpler) = plan.as_ref().and_then(|plan| plan.simpler(choice)) {
        let simpler =
            settled(&simpler).filter(|it| plan.as_ref().is_some_and(|old| it.is_simpler_than(old)));
        match attempt(simpler.as_ref().and_then(|it| it.draw(&batch.callee, batch.declared)))? {
            Some(smaller) => (best, plan) = (smaller, simpler),
            None => choice += 1,
        }
    }
    let mut alone = Case { large: None, ..best.trial.case.clone() };
    let is_short = weight(&mut alone) < SHORT;
    steps::stage(&mut alone, batch.declared);
    Ok(attempt(is_short.then_some(alone))?.unwrap_or(best))
}

pub(crate) fn scenario(
    worker: &mut Worker<'_>,
    mut best: Scenario,
    mut fault: Fault,
) -> Result<(Scenario, Fault)> {
    let deadline = Instant::now() + PATIENCE;
    while fault.kind != FaultKind::Hang
        && matches!(best.check, Check::Sequence | Check::Pinned | Check::Long | Check::Many)
        && Instant::now() < deadline
    {
        let fewer = [best.steps / 2, best.steps * 7 / 8].map(|steps| Scenario { steps, ..best });
        let smaller = (best.size > 1).then_some(Scenario { size: best.size / 2, ..best });
        let mut failing = None;
        for scenario in fewer.into_iter().filter(|fewer| fewer.steps > 0).chain(smaller) {
            if failing.is_none() {
                failing = trial::check(worker, scenario)?.fault().map(|fault| (scenario, fault));
            }
        }
        let Some(failing) = failing else { break };
        (best, fault) = failing;
    }
    Ok((best, fault))
}
