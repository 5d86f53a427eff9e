//! Keeps the score of a run, and makes a certificate of it.

use std::collections::{BTreeMap, BTreeSet};

use opdock::DType;
use opdock::certificate::{Certificate, Claim, Level};
use opdock_plugin::program::Opcode;

use crate::Suite;
use crate::case::PROGRAMS;
use crate::description::{Declared, Description};
use crate::generate::{Batch, Callee};
use crate::memory::{Check, Scenario};
use crate::opcodes::Opcodes;
use crate::oracle::REDUCED_PRECISION;
use crate::report::{Failure, Report};
use crate::trial::{Fault, FaultKind, Trial, Verdict};
use crate::worker::Routes;

/// A kernel's name, and a dtype. A group of slots, such as the memory functions, has none.
pub(crate) type Key = (String, Option<DType>);

#[derive(Default)]
pub(crate) struct Score {
    pub(crate) claims: BTreeMap<Key, Claim>,
    pub(crate) failures: Vec<Failure>,
    pub(crate) routes: Option<Routes>,
    /// Why the driver last declined each claim.
    declines: BTreeMap<Key, String>,
    /// The work of the largest case that each claim has passed.
    largest: BTreeMap<Key, f64>,
    /// For each core kernel that has declined a call of a model's size, the first such call.
    declined_ordinary: BTreeMap<String, String>,
    opcodes: Opcodes,
    hung: BTreeSet<String>,
}

/// Whether a device without the callee cannot be complete. A driver may decline the barrier.
fn is_of_the_core(batch: &Batch<'_>) -> bool {
    match &batch.callee {
        Callee::Kernel(operator, _) => {
            operator.name().starts_with("core::") && operator.name() != "core::matmul_add"
        }
        Callee::Defined(..) => false,
        Callee::Program(program) => {
            !program.is_row_program()
                && program.instructions().iter().all(|at| at.opcode != Opcode::Barrier)
        }
    }
}

impl Score {
    /// Adds a claim with no cases yet.
    pub(crate) fn expect(&mut self, key: Key, declared: Option<&Declared>) -> &mut Claim {
        self.claims.entry(key).or_insert_with_key(|(kernel, dtype)| {
            let mut claim = Claim::default();
            (claim.kernel, claim.dtype) = (kernel.clone(), dtype.map(|dtype| dtype.to_string()));
            if let Some(declared) = declared {
                (claim.variants, claim.reduced_precision) =
                    (declared.variants.clone(), declared.reduced_precision);
            }
            claim
        })
    }

    fn each(&mut self, keys: &[Key], mut update: impl FnMut(&mut Claim)) {
        keys.iter().for_each(|key| self.claims.get_mut(key).into_iter().for_each(&mut update));
    }

    pub(crate) fn have_failed(&self, keys: &[Key]) -> bool {
        keys.iter().all(|key| self.claims.get(key).is_some_and(|claim| claim.failed > 0))
    }

    /// Whether a case of these claims is not worth its time: after a hang of their kernel, which
    /// fails them, or if it is large and they have failed already.
    pub(crate) fn leaves_out(&mut self, keys: &[Key], is_large: bool) -> bool {
        let has_hung = keys.iter().any(|key| self.hung.contains(&key.0));
        if has_hung {
            self.each(keys, |claim| {
                _ = claim.fault.get_or_insert_with(|| "cases were left out after a hang".into())
            });
        }
        has_hung || (is_large && self.have_failed(keys))
    }

    /// Counts a verdict, unless it is a fault. `size` is its case's work, and that in words.
    fn count(
        &mut self,
        keys: &[Key],
        verdict: Verdict,
        size: (f64, impl Fn() -> String),
    ) -> Option<Fault> {
        match verdict {
            Verdict::Passed(accuracy) => {
                for key in keys {
                    let Some(claim) = self.claims.get_mut(key) else { continue };
                    claim.passed += 1;
                    claim.worst_ulps = claim.worst_ulps.max(accuracy.ulps);
                    claim.worst_share = claim.worst_share.max(accuracy.share);
                    let largest = self.largest.entry(key.clone()).or_default();
                    if size.0 > *largest {
                        (*largest, claim.largest) = (size.0, Some(size.1()));
                    }
                }
            }
            Verdict::Declined(reason) | Verdict::Exhausted(reason) => {
                self.each(keys, |claim| claim.declined += 1);
                self.declines.extend(keys.iter().map(|key| (key.clone(), reason.clone())));
            }
            Verdict::Failed(fault) => return Some(fault),
        }
        None
    }

    pub(crate) fn count_scenario(
        &mut self,
        key: &Key,
        scenario: Scenario,
        verdict: Verdict,
    ) -> Option<Fault> {
        let transfers = matches!(scenario.check, Check::Sequence | Check::Long | Check::Pinned);
        let bytes = if transfers { scenario.size } else { 0 };
        self.count(
            std::slice::from_ref(key),
            verdict,
            (bytes as f64, || format!("a transfer of {bytes} bytes")),
        )
    }

    pub(crate) fn count_case(
        &mut self,
        keys: &[Key],
        (batch, trial): (&Batch<'_>, &Trial),
        mut verdict: Verdict,
    ) -> Option<Fault> {
        let kernel = &batch.declared.name;
        match &mut verdict {
            Verdict::Passed(accuracy) if !batch.measures_accuracy() => {
                *accuracy = Default::default()
            }
            Verdict::Declined(reason) if trial.case.large.is_some() && is_of_the_core(batch) => {
                let words = || format!("{kernel} declined {}: {reason}", trial.operands());
                self.declined_ordinary.entry(kernel.clone()).or_insert_with(words);
            }
            Verdict::Failed(Fault { kind: FaultKind::Hang, .. }) => {
                _ = self.hung.insert(kernel.clone())
            }
            _ => {}
        }
        if let Callee::Program(program) = &batch.callee {
            self.opcodes
                .note(program, !matches!(verdict, Verdict::Declined(_) | Verdict::Exhausted(_)));
        }
        self.count(keys, verdict, (trial.work(), || trial.operands()))
    }

    /// A failure counts even if the filter leaves its claim out.
    pub(crate) fn fail(&mut self, keys: &[Key], message: Option<&str>) {
        for key in keys {
            let claim = self.expect(key.clone(), None);
            if claim.failed == 0 {
                claim.fault = message.map(str::to_owned);
            }
            claim.failed += 1;
        }
    }

    /// Why a driver that computes is not complete.
    fn shortfalls(&self, driver: &Description) -> Vec<String> {
        let on_host = self
            .routes
            .iter()
            .flatten()
            .filter(|row| row.1.iter().flatten().any(|it| it == "host"));
        let routes = match on_host.count() {
            _ if self.routes.is_none() => {
                Some("the routes of the operators could not be listed".into())
            }
            0 => None,
            count => Some(format!(
                "{count} operators take the host route, the CPU fallback, in some dtype"
            )),
        };
        let unfit = driver
            .has_calls_that_never_fit
            .then(|| "some calls cannot be fitted to a core kernel's constraints".into());
        routes.into_iter().chain(unfit).chain(self.declined_ordinary.values().cloned()).collect()
    }

    /// `stopped` tells that the run ended early.
    pub(crate) fn report(
        mut self,
        suite: &Suite,
        driver: &Description,
        stopped: bool,
        untested: Vec<String>,
    ) -> Report {
        self.claims.retain(|_, claim| !stopped || claim.passed + claim.failed > 0);
        for (key, claim) in self.claims.iter_mut().filter(|(_, claim)| claim.passed == 0) {
            claim.fault.get_or_insert_with(|| match self.declines.get(key) {
                Some(reason) => format!("it declined every case: {reason}"),
                None => "no case fits: the host never calls it with this dtype, within its limits"
                    .into(),
            });
        }
        // A sample of the cases may hold none that the driver takes.
        for (ty, opcode) in self.opcodes.always_declined().filter(|_| !stopped && suite.every == 1)
        {
            if let Some(claim) = self.claims.get_mut(&(PROGRAMS.into(), Some(ty.dtype()))) {
                let fault =
                    format!("it lists {opcode}, but declined every program with it on {ty}");
                claim.fault.get_or_insert(fault);
            }
        }
        self.failures.sort_by(|a, b| a.file.cmp(&b.file));
        let shortfalls = self.shortfalls(driver);
        let mut certificate = Certificate::new(driver.subject.clone());
        certificate.suite = env!("CARGO_PKG_VERSION").into();
        certificate.date = Some(jiff::Timestamp::now().strftime("%F").to_string());
        (certificate.seed, certificate.thorough, certificate.every) =
            (suite.seed, suite.thorough, suite.every);
        certificate.options.clone_from(&suite.access.target.options);
        certificate.whole = !stopped && suite.filter.is_none();
        (certificate.claims, certificate.untested) =
            (self.claims.into_values().collect(), untested);
        let reduced = certificate.claims.iter().any(|claim| claim.reduced_precision);
        certificate.reduced_precision = reduced.then(|| REDUCED_PRECISION.into());
        if certificate.whole && suite.every == 1 && certificate.claims.iter().all(Claim::holds) {
            (certificate.level, certificate.shortfalls) =
                match certificate.claims.iter().any(|it| it.dtype.is_some()) {
                    false => (Some(Level::Memory), Vec::new()),
                    true if shortfalls.is_empty() => (Some(Level::Complete), shortfalls),
                    true => (Some(Level::Partial), shortfalls),
                };
        }
        let (failures, routes) = (self.failures, self.routes.unwrap_or_default());
        Report { certificate, failures, routes, dtypes: driver.dtypes.clone() }
    }
}
