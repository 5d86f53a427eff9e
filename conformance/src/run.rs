//! Shares the batches among workers, and runs them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use opdock::DType;
use opdock::certificate::MEMORY;
use opdock::internal::testing;
use parking_lot::Mutex;

use crate::case::{PROGRAMS, ROW_PROGRAMS};
use crate::description::{Declared, Description};
use crate::generate::{self, Batch, Callee, Depth};
use crate::judge::is_decisive;
use crate::memory::{self, Check, Scenario};
use crate::report::Report;
use crate::score::{Key, Score};
use crate::shrink::{self, Failed};
use crate::trial::{self, FaultKind, Trial, Verdict};
use crate::worker::{Reply, Request, Worker};
use crate::{Suite, constraints, saved};

/// The draws that a case gets to be valid and to have something to check.
const ATTEMPTS: usize = 6;
/// A batch stops after this many crashes, each of which costs a new process.
const CRASHES: usize = 3;

/// The sides of the tiles that a kernel is tried on if it declines most cases, and the cases that it
/// must take of one side.
const TILES: [i64; 6] = [8, 16, 32, 64, 128, 256];
const PROBES: usize = 8;

/// What a driver did with the cases of one batch.
#[derive(Default)]
struct Counts {
    taken: usize,
    declined: usize,
    first_declined: bool,
}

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

pub(crate) fn run(suite: &Suite) -> Result<Report> {
    let mut first = Worker::new(&suite.access);
    let driver = &suite.describe(&mut first)?;
    let wanted = |kernel: &str, dtype: Option<DType>| {
        let name = dtype.map_or(kernel.to_owned(), |dtype| format!("{kernel}/{dtype}"));
        suite.filter.as_ref().is_none_or(|filter| filter.is_match(&name))
    };
    let depth = Depth { thorough: suite.thorough, every: suite.every };
    let (mut tasks, mut score) = (Vec::new(), Score::default());
    let slots = [MEMORY].into_iter().chain(driver.abilities.iter().map(String::as_str));
    for name in slots.filter(|name| wanted(name, None)) {
        let scenarios = memory::scenarios(name, suite.seed, depth, |bytes| driver.can_hold(bytes));
        tasks.push(Task::Scenarios((name.into(), None), scenarios));
        score.expect((name.into(), None), None);
    }
    let known = |declared: &&Declared| {
        [PROGRAMS, ROW_PROGRAMS].contains(&&*declared.name)
            || testing::operator_of(&declared.name).is_some()
            || driver.defined(&declared.name).is_some()
    };
    for declared in driver.declared().filter(known) {
        for dtype in declared
            .dtypes
            .iter()
            .map(|&dtype| Some(dtype))
            .filter(|&dtype| wanted(&declared.name, dtype))
        {
            score.expect((declared.name.clone(), dtype), Some(declared));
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
    let mut batches = generate::batches(driver, suite.seed, depth);
    batches.iter().try_for_each(Batch::check_samples)?;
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
    let untested = driver.declared().filter(|it| !known(it)).map(|it| it.name.clone()).collect();
    let stopped = run.is_stopped();
    Ok(run.score.into_inner().report(suite, driver, stopped, untested))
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
            let began = Instant::now();
            let verdict = trial::check(worker, scenario)?;
            log::trace!("{key:?} {:?}: done in {:.1?}", scenario.check, began.elapsed());
            let Some(fault) = self.score.lock().count_scenario(key, scenario, verdict) else {
                continue;
            };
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
        let Counts { taken, declined, first_declined } = self.cases(worker, batch)?;
        // One instruction that the driver declines must not hide those that were packed with it.
        for part in
            if first_declined && batch.plan(0).is_none() { batch.parts() } else { Vec::new() }
        {
            self.progress.inc_length(part.len().div_ceil(self.suite.every) as u64);
            self.batch(worker, &part)?;
        }
        if declined > taken
            && batch.declared.constraints.is_empty()
            && let Some(tiled) = self.find_tiles(worker, batch)?
        {
            self.progress.inc_length(batch.len().div_ceil(self.suite.every) as u64);
            self.cases(worker, &batch.declaring(&tiled))?;
        }
        Ok(())
    }

    /// The constraints that a kernel keeps to without declaring them, if it takes only whole tiles.
    fn find_tiles(&self, worker: &mut Worker<'_>, batch: &Batch<'_>) -> Result<Option<Declared>> {
        let Callee::Kernel(operator, _) = batch.callee else { return Ok(None) };
        for side in TILES {
            let constraints = constraints::of_tiles(operator, side);
            let declared = Declared { constraints, ..batch.declared.clone() };
            let tiled = batch.declaring(&declared);
            let (mut tried, mut taken) = (0, 0);
            for trial in (1..tiled.len()).filter_map(|index| self.draw(&tiled, index)).take(PROBES)
            {
                tried += 1;
                taken += usize::from(!matches!(trial.run(worker, 0)?, Verdict::Declined(_)));
                if taken < tried {
                    break;
                }
            }
            if tried > 0 && taken == tried {
                return Ok(Some(declared));
            }
        }
        Ok(None)
    }

    fn draw(&self, batch: &Batch<'_>, index: usize) -> Option<Trial> {
        let draw = |attempt| {
            let trial = Trial::new(batch.draw(index, attempt)?, self.driver);
            trial
                .inspect_err(|error| log::debug!("{} {index}: {error:#}", batch.declared.name))
                .ok()
        };
        (0..ATTEMPTS).filter_map(draw).find(|trial| is_decisive(&trial.case, &trial.expectation))
    }

    fn cases(&self, worker: &mut Worker<'_>, batch: &Batch<'_>) -> Result<Counts> {
        let kernel = &batch.declared.name;
        let keys = Vec::from_iter(batch.dtypes.iter().map(|&dtype| (kernel.clone(), Some(dtype))));
        self.progress.set_message(kernel.escape_debug().to_string());
        let (mut at_fault, mut crashes, mut counts) = (None::<Vec<Key>>, 0, Counts::default());
        for index in (0..batch.len()).step_by(self.suite.every).take_while(|_| !self.is_stopped()) {
            self.progress.inc(1);
            let (is_large, began) = (batch.plan(index).is_some(), Instant::now());
            if self.score.lock().leaves_out(&keys, is_large) || crashes >= CRASHES {
                continue;
            }
            let Some(trial) = self.draw(batch, index) else { continue };
            let drawn = began.elapsed();
            for variant in 0..batch.declared.variant_count() {
                let verdict = trial.run(worker, variant)?;
                // Only a host of ABI 1.0 makes such a call, so it earns the kernel nothing.
                if trial.unmet.is_some() && !matches!(verdict, Verdict::Failed(_)) {
                    continue;
                }
                let is_declined = matches!(verdict, Verdict::Declined(_));
                *if is_declined { &mut counts.declined } else { &mut counts.taken } += 1;
                counts.first_declined |= index == 0 && is_declined;
                let fault = self.score.lock().count_case(&keys, (batch, &trial), verdict);
                let Some(fault) = fault else { continue };
                crashes += usize::from(fault.kind == FaultKind::Crash);
                match &at_fault {
                    Some(keys) => self.fail(keys, None),
                    None => {
                        at_fault = Some(self.explain(
                            worker,
                            batch,
                            index,
                            Failed { trial, variant, fault },
                        )?)
                    }
                }
                break;
            }
            log::trace!("{keys:?} {index}: drawn in {drawn:.1?}, done in {:.1?}", began.elapsed());
        }
        Ok(counts)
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
        let explained = |keys: &[Key]| self.score.lock().have_failed(keys);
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

    fn fail(&self, keys: &[Key], message: Option<&str>) {
        self.score.lock().fail(keys, message);
        self.stopped.fetch_or(self.suite.fail_fast, Ordering::Relaxed);
    }
}
