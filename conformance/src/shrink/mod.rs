//! Makes a failing case as small as still fails in the same way.

mod steps;

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::case::Case;
use crate::description::Description;
use crate::generate::{Batch, Callee};
use crate::memory::{Check, Scenario};
use crate::trial::{self, Fault, FaultKind, Trial};
use crate::worker::Worker;

/// The time that one failure gets. A hang gets none, since each attempt would take a timeout.
const PATIENCE: Duration = Duration::from_secs(6);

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
    let (kind, variant, deadline) =
        (original.fault.kind, original.variant, Instant::now() + PATIENCE);
    if kind == FaultKind::Hang {
        return Ok(original);
    }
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
    let mut improved = true;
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

pub(crate) fn scenario(
    worker: &mut Worker<'_>,
    mut best: Scenario,
    mut fault: Fault,
) -> Result<(Scenario, Fault)> {
    let deadline = Instant::now() + PATIENCE;
    while fault.kind != FaultKind::Hang
        && matches!(best.check, Check::Sequence | Check::Pinned)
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
