//! Shares the batches among workers, and keeps the score.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use opdock::DType;
use opdock::certificate::{Certificate, Claim, Level, MEMORY};
use opdock::internal::testing;
use parking_lot::Mutex;

use crate::case::{PROGRAMS, ROW_PROGRAMS};
use crate::description::{Declared, Description};
use crate::generate::{self, Batch, Callee};
use crate::judge::is_decisive;
use crate::memory::{self, Check, Scenario};
use crate::opcodes::Opcodes;
use crate::oracle::REDUCED_PRECISION;
use crate::report::{Failure, Report};
use crate::shrink::{self, Failed};
use crate::trial::{self, FaultKind, Trial, Verdict};
use crate::worker::{Reply, Request, Routes, Worker};
use crate::{Suite, saved};

/// The draws that a case gets to be valid and to have something to check.
const ATTEMPTS: usize = 6;
/// A batch stops after this many crashes, each of which costs a new process.
const CRASHES: usize = 3;

/// A kernel's name, and a dtype. A group of slots, such as the memory functions, has none.
type Key = (String, Option<DType>);

enum Task<'a> {
    Scenarios(Key, Vec<Scenario>),
    Batch(Batch<'a>),
    Routes,
}

struct Run<'a> {
    suite: &'a Suite,
    driver: &'a Description,
    score: Mutex<Score>,
    /// Held from finding that a claim has no failure until its first is saved and counted.
    saving: Mutex<()>,
    stopped: AtomicBool,
    progress: ProgressBar,
}

#[derive(Default)]
struct Score {
    claims: BTreeMap<Key, Claim>,
    failures: Vec<Failure>,
    /// Why the driver last declined each claim.
    declines: BTreeMap<Key, String>,
    opcodes: Opcodes,
    hung: BTreeSet<String>,
    routes: Option<Routes>,
}

pub(crate) fn run(suite: &Suite) -> Result<Report> {
    let mut first = Worker::new(&suite.access);
    let driver = &first.restart()?;
    let wanted = |kernel: &str, dtype: Option<DType>| {
        let name = dtype.map_or(kernel.to_owned(), |dtype| format!("{kernel}/{dtype}"));
        suite.filter.as_ref().is_none_or(|filter| filter.is_match(&name))
    };
    let (mut tasks, mut score) = (Vec::new(), Score::default());
    let slots = [MEMORY].into_iter().chain(driver.abilities.iter().map(String::as_str));
    for name in slots.filter(|name| wanted(name, None)) {
        let scenarios =
            memory::scenarios(name, suite.seed, suite.thorough, |bytes| driver.can_hold(bytes));
        tasks.push(Task::Scenarios((name.into(), None), scenarios));
        score.claims.insert((name.into(), None), claim(name, None, None));
    }
    let known = |declared: &&Declared| {
        [PROGRAMS, ROW_PROGRAMS].contains(&&*declared.name)
            || testing::operator_of(&declared.name).is_some()
    };
    for declared in driver.declared().filter(known) {
        for dtype in declared
            .dtypes
            .iter()
            .map(|&dtype| Some(dtype))
            .filter(|&dtype| wanted(&declared.name, dtype))
        {
            score.claims.insert(
                (declared.name.clone(), dtype),
                claim(&declared.name, dtype, Some(declared)),
            );
        }
    }
    if score.claims.is_empty() {
        bail!("the filter matches nothing that the driver claims");
    }
    let (bytes, size) = ((PROGRAMS.into(), Some(DType::U8)), (1 << 32) + 70_001);
    if suite.thorough && score.claims.contains_key(&bytes) && driver.can_hold(size) {
        tasks.push(Task::Scenarios(
            bytes,
            vec![Scenario { check: Check::Count, seed: 0, size, steps: 0 }],
        ));
    }
    let mut batches = generate::batches(driver, suite.seed, suite.thorough);
    batches.retain(|batch| {
        batch.dtypes.iter().any(|&dtype| wanted(&batch.declared.name, Some(dtype)))
    });
    let cases = batches.iter().map(|batch| batch.len().div_ceil(suite.every) as u64).sum();
    tasks.extend(batches.into_iter().map(Task::Batch));
    let computes = score.claims.keys().any(|key| key.1.is_some());
    tasks.extend((suite.filter.is_none() && computes).then_some(Task::Routes));

    let progress = if suite.progress { ProgressBar::new(cases) } else { ProgressBar::hidden() };
    progress.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?);
    let run = Run {
        suite,
        driver,
        score: Mutex::new(score),
        saving: Mutex::default(),
        stopped: false.into(),
        progress,
    };
    let (next, jobs) = (AtomicUsize::new(0), if suite.access.in_process { 1 } else { suite.jobs });
    let outcome = std::thread::scope(|scope| {
        let work = |worker| {
            run.work(worker, &tasks, &next)
                .inspect_err(|_| run.stopped.store(true, Ordering::Relaxed))
        };
        let others: Vec<_> =
            (1..jobs).map(|_| scope.spawn(move || work(Worker::new(&suite.access)))).collect();
        let own = work(first);
        others
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .chain([own])
            .collect::<Result<()>>()
    });
    run.progress.finish_and_clear();
    outcome?;
    Ok(run.report(
        driver
            .declared()
            .filter(|declared| !known(declared))
            .map(|declared| declared.name.clone())
            .collect(),
    ))
}

fn claim(kernel: &str, dtype: Option<DType>, declared: Option<&Declared>) -> Claim {
    let mut claim = Claim::default();
    (claim.kernel, claim.dtype) = (kernel.to_owned(), dtype.map(|dtype| dtype.to_string()));
    if let Some(declared) = declared {
        (claim.variants, claim.reduced_precision) =
            (declared.variants.clone(), declared.reduced_precision);
    }
    claim
}

/// The claims that answer for a failed program. Each wide dtype has programs of its own to fail
/// in, so a narrow one beside it takes the blame alone.
fn blamed(kernel: &str, mut dtypes: Vec<DType>) -> Vec<Key> {
    if dtypes.iter().any(|dtype| dtype.is_narrow()) {
        dtypes.retain(|dtype| dtype.is_narrow());
    }
    dtypes.into_iter().map(|dtype| (kernel.to_owned(), Some(dtype))).collect()
}

impl Run<'_> {
    fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    fn work(&self, mut worker: Worker<'_>, tasks: &[Task<'_>], next: &AtomicUsize) -> Result<()> {
        while let Some(task) =
            tasks.get(next.fetch_add(1, Ordering::Relaxed)).filter(|_| !self.is_stopped())
        {
            match task {
                Task::Scenarios(key, scenarios) => self.scenarios(&mut worker, key, scenarios)?,
                Task::Batch(batch) => self.batch(&mut worker, batch)?,
                Task::Routes => match worker.ask(&Request::Routes)? {
                    Reply::Routes(routes) => self.score.lock().routes = Some(routes),
                    _ => log::warn!("the routes of the operators could not be listed"),
                },
            }
        }
        if let Some(reason) = worker.close() {
            self.fail(
                &[(MEMORY.into(), None)],
                Some(&format!("while the device was closed, {reason}")),
            );
        }
        Ok(())
    }

    fn scenarios(&self, worker: &mut Worker<'_>, key: &Key, scenarios: &[Scenario]) -> Result<()> {
        let keys = std::slice::from_ref(key);
        self.progress.set_message(key.0.clone());
        for &scenario in scenarios.iter().take_while(|_| !self.is_stopped()) {
            let Some(fault) = self.count(keys, trial::check(worker, scenario)?) else { continue };
            let (scenario, fault) = shrink::scenario(worker, scenario, fault)?;
            self.fail(keys, Some(&fault.message));
            let saved = saved::scenario(scenario, &fault.message);
            self.score.lock().failures.push(self.suite.save(
                self.driver,
                &key.0,
                key.1.as_slice(),
                &fault.message,
                &saved,
            )?);
            break;
        }
        Ok(())
    }

    fn batch(&self, worker: &mut Worker<'_>, batch: &Batch<'_>) -> Result<()> {
        let kernel = &batch.declared.name;
        let keys: Vec<Key> =
            batch.dtypes.iter().map(|&dtype| (kernel.clone(), Some(dtype))).collect();
        self.progress.set_message(kernel.escape_debug().to_string());
        let (mut at_fault, mut crashes, mut declined) = (None, 0, false);
        for index in (0..batch.len()).step_by(self.suite.every).take_while(|_| !self.is_stopped()) {
            self.progress.inc(1);
            if self.score.lock().hung.contains(kernel) {
                self.each(&keys, |claim| {
                    _ = claim.fault.get_or_insert_with(|| "cases were left out after a hang".into())
                });
                continue;
            }
            let draw = |attempt| {
                Trial::new(batch.draw(index, attempt)?, self.driver)
                    .inspect_err(|error| log::debug!("{kernel} {index}: {error:#}"))
                    .ok()
            };
            let mut trials = (0..ATTEMPTS).filter_map(draw).take_while(|_| crashes < CRASHES);
            let Some(trial) = trials.find(|trial| is_decisive(&trial.case, &trial.expectation))
            else {
                continue;
            };
            for variant in 0..batch.declared.variant_count() {
                let verdict = match trial.run(worker, variant)? {
                    Verdict::Passed(_) if !batch.measures_accuracy() => {
                        Verdict::Passed(Default::default())
                    }
                    verdict => verdict,
                };
                // Only a host of ABI 1.0 makes such a call, so it earns the kernel nothing.
                if trial.unmet.is_some() && !matches!(verdict, Verdict::Failed(_)) {
                    continue;
                }
                declined |= index == 0 && matches!(verdict, Verdict::Declined(_));
                if let Callee::Program(program) = &batch.callee {
                    let taken = !matches!(verdict, Verdict::Declined(_));
                    self.score.lock().opcodes.note(program, taken);
                }
                let Some(fault) = self.count(&keys, verdict) else { continue };
                crashes += usize::from(fault.kind == FaultKind::Crash);
                if fault.kind == FaultKind::Hang {
                    self.score.lock().hung.insert(kernel.clone());
                }
                match &at_fault {
                    None => {
                        at_fault = Some(self.explain(
                            worker,
                            batch,
                            index,
                            Failed { trial, variant, fault },
                        )?)
                    }
                    Some(keys) => self.fail(keys, None),
                }
                break;
            }
        }
        // One instruction that the driver declines must not hide those that were packed with it.
        for part in if declined { batch.parts() } else { Vec::new() } {
            self.progress.inc_length(part.len().div_ceil(self.suite.every) as u64);
            self.batch(worker, &part)?;
        }
        Ok(())
    }

    /// Shrinks and saves a batch's first failure, unless its claims have one already, and gives them.
    fn explain(
        &self,
        worker: &mut Worker<'_>,
        batch: &Batch<'_>,
        index: usize,
        failed: Failed,
    ) -> Result<Vec<Key>> {
        let (kernel, variants) = (&batch.declared.name, &batch.declared.variants);
        let explained = |keys: &[Key]| {
            let score = self.score.lock();
            keys.iter().all(|key| score.claims.get(key).is_some_and(|claim| claim.failed > 0))
        };
        let keys = blamed(kernel, batch.dtypes.clone());
        if explained(&keys) {
            self.fail(&keys, None);
            return Ok(keys);
        }
        self.progress.set_message(format!("{}: shrinking a failure", kernel.escape_debug()));
        let failed = shrink::case(worker, self.driver, (batch, index), failed)?;
        let mut dtypes = batch.dtypes.clone();
        dtypes.retain(|dtype| failed.trial.case.dtypes().contains(dtype));
        let keys = blamed(kernel, dtypes);
        let variant = variants.get(failed.variant as usize).filter(|_| variants.len() > 1);
        let message = variant.map_or(String::new(), |name| format!("in variant {name}, "))
            + &failed.fault.message;
        // Another worker may be shrinking a failure that goes to the same file.
        let _saving = self.saving.lock();
        if !explained(&keys) {
            let dtypes: Vec<DType> = keys.iter().filter_map(|key| key.1).collect();
            let failure =
                self.suite.save(self.driver, kernel, &dtypes, &message, &saved::case(&failed))?;
            self.score.lock().failures.push(failure);
        }
        self.fail(&keys, Some(&message));
        Ok(keys)
    }

    fn each(&self, keys: &[Key], mut update: impl FnMut(&mut Claim)) {
        let claims = &mut self.score.lock().claims;
        keys.iter().for_each(|key| claims.get_mut(key).into_iter().for_each(&mut update));
    }

    /// Counts a verdict, unless it is a fault.
    fn count(&self, keys: &[Key], verdict: Verdict) -> Option<trial::Fault> {
        match verdict {
            Verdict::Passed(accuracy) => self.each(keys, |claim| {
                claim.passed += 1;
                // Of a program with several dtypes, nobody can say which one the error is in.
                if keys.len() == 1 {
                    claim.worst_ulps = claim.worst_ulps.max(accuracy.ulps);
                    claim.worst_share = claim.worst_share.max(accuracy.share);
                }
            }),
            Verdict::Declined(reason) => {
                self.each(keys, |claim| claim.declined += 1);
                self.score
                    .lock()
                    .declines
                    .extend(keys.iter().map(|key| (key.clone(), reason.clone())));
            }
            Verdict::Failed(fault) => return Some(fault),
        }
        None
    }

    /// A failure counts even if the filter leaves its claim out.
    fn fail(&self, keys: &[Key], message: Option<&str>) {
        let claims = &mut self.score.lock().claims;
        for key in keys {
            let claim = claims.entry(key.clone()).or_insert_with(|| claim(&key.0, key.1, None));
            if claim.failed == 0 {
                claim.fault = message.map(str::to_owned);
            }
            claim.failed += 1;
        }
        self.stopped.fetch_or(self.suite.fail_fast, Ordering::Relaxed);
    }

    fn report(self, untested: Vec<String>) -> Report {
        let (stopped, suite, driver) = (self.is_stopped(), self.suite, self.driver);
        let Score { mut claims, mut failures, declines, opcodes, routes, .. } =
            self.score.into_inner();
        claims.retain(|_, claim| !stopped || claim.passed + claim.failed > 0);
        for (key, claim) in claims.iter_mut().filter(|(_, claim)| claim.passed == 0) {
            claim.fault.get_or_insert_with(|| match declines.get(key) {
                Some(reason) => format!("it declined every case: {reason}"),
                None => "no case fits: the host never calls it with this dtype, within its limits"
                    .into(),
            });
        }
        // A sample of the cases may hold none that the driver takes.
        for (ty, opcode) in opcodes.always_declined().filter(|_| !stopped && suite.every == 1) {
            if let Some(claim) = claims.get_mut(&(PROGRAMS.into(), Some(ty.dtype()))) {
                let fault =
                    format!("it lists {opcode}, but declined every program with it on {ty}");
                claim.fault.get_or_insert(fault);
            }
        }
        failures.sort_by(|a, b| a.file.cmp(&b.file));
        let mut certificate = Certificate::new(driver.subject.clone());
        certificate.suite = env!("CARGO_PKG_VERSION").into();
        (certificate.seed, certificate.thorough, certificate.every) =
            (suite.seed, suite.thorough, suite.every);
        certificate.options.clone_from(&suite.access.target.options);
        certificate.whole = !stopped && suite.filter.is_none();
        (certificate.claims, certificate.untested) = (claims.into_values().collect(), untested);
        let reduced = certificate.claims.iter().any(|claim| claim.reduced_precision);
        certificate.reduced_precision = reduced.then(|| REDUCED_PRECISION.into());
        let stays = |routes: &Routes| {
            routes.iter().flat_map(|row| row.1.iter().flatten()).all(|route| route != "host")
                && !driver.has_calls_that_never_fit
        };
        certificate.level = (certificate.whole && certificate.claims.iter().all(Claim::holds))
            .then(|| match certificate.claims.iter().all(|claim| claim.dtype.is_none()) {
                true => Level::Memory,
                _ if routes.as_ref().is_some_and(stays) => Level::Complete,
                _ => Level::Partial,
            });
        Report {
            certificate,
            failures,
            routes: routes.unwrap_or_default(),
            dtypes: driver.dtypes.clone(),
        }
    }
}
