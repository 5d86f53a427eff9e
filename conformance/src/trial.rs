//! One case on one variant, from the request to the verdict.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, Result};
use opdock::check::work;
use opdock_plugin::Constraint;

use crate::case::{Case, Observation};
use crate::constraints;
use crate::description::Description;
use crate::judge::{Accuracy, judge};
use crate::memory::Scenario;
use crate::oracle::{self, Expectation};
use crate::worker::{Reply, Request, Worker};

/// For each so much [work](Trial::work), a case gets the timeout once more. A slow kernel is no hang.
const WORK_IN_A_TIMEOUT: f64 = 1e9;

pub(crate) enum Verdict {
    Passed(Accuracy),
    Declined(String),
    /// The device has too little memory for it.
    Exhausted(String),
    Failed(Fault),
}

pub(crate) struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) message: String,
    pub(crate) observation: Option<Observation>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FaultKind {
    Wrong,
    Error,
    Crash,
    Hang,
}

/// A valid case, and what it should leave behind.
pub(crate) struct Trial {
    pub(crate) case: Case,
    pub(crate) expectation: Expectation,
    /// A constraint of its kernel that it does not meet. The driver should then decline.
    pub(crate) unmet: Option<Constraint>,
}

impl Trial {
    pub(crate) fn new(case: Case, driver: &Description) -> Result<Self> {
        let call = case.calls.last().context("it has no call")?;
        let definition =
            driver.defined(call.kernel()).map(|it| |device: &_, values: &_| it.run(device, values));
        let expectation =
            oracle::expect(&case, driver.rules(call), definition.as_ref().map(|it| it as _))?;
        let unmet = constraints::unmet(&case, driver);
        Ok(Self { expectation, unmet, case })
    }

    pub(crate) fn run(&self, worker: &mut Worker<'_>, variant: u32) -> Result<Verdict> {
        let extra = worker.timeout().as_secs_f64() * self.work() / WORK_IN_A_TIMEOUT;
        let extra = Duration::try_from_secs_f64(extra).unwrap_or(Duration::MAX);
        let reply =
            worker.ask_patiently(&Request::Run(Cow::Borrowed(&self.case), variant), extra)?;
        let mut verdict =
            verdict(reply, |observation| judge(&self.case, &self.expectation, observation));
        if let Verdict::Failed(Fault { message, .. }) = &mut verdict {
            if let Some(large) = &self.case.large {
                let again =
                    large.rewrite.map_or("", |_| ", run again after its inputs were rewritten");
                *message = format!("in {}{again}: {message}", self.operands());
            }
            if let Some(unmet) = self.unmet {
                *message += &format!("; it needs {unmet}, so it should have declined this call");
            }
        }
        Ok(verdict)
    }

    /// Its multiply-adds and the elements of its operands, in one number to compare cases by.
    pub(crate) fn work(&self) -> f64 {
        let own = |call| work::products(call).unwrap_or(0.0) + 10.0 * work::elements(call);
        self.case.given().iter().map(own).sum()
    }

    /// The dtypes and shapes of its first operands.
    pub(crate) fn operands(&self) -> String {
        self.case.given()[0].describe(&self.case.storages)
    }
}

pub(crate) fn check(worker: &mut Worker<'_>, scenario: Scenario) -> Result<Verdict> {
    Ok(verdict(worker.ask(&Request::Check(scenario))?, |_| Ok(Accuracy::default())))
}

fn verdict(reply: Reply, judge: impl Fn(&Observation) -> Result<Accuracy, String>) -> Verdict {
    let failed = |kind, message, observation| Verdict::Failed(Fault { kind, message, observation });
    match reply {
        Reply::Done(observations) => {
            let mut worst = Accuracy::default();
            for observation in observations {
                match judge(&observation) {
                    Ok(Accuracy { ulps, share }) => {
                        worst =
                            Accuracy { ulps: ulps.max(worst.ulps), share: share.max(worst.share) };
                    }
                    Err(message) => return failed(FaultKind::Wrong, message, Some(observation)),
                }
            }
            Verdict::Passed(worst)
        }
        Reply::Declined(reason) => Verdict::Declined(reason),
        Reply::Exhausted(reason) => Verdict::Exhausted(reason),
        Reply::Failed(reason) => failed(FaultKind::Error, reason, None),
        Reply::Lost { reason, hung } => {
            failed(if hung { FaultKind::Hang } else { FaultKind::Crash }, reason, None)
        }
        _ => failed(FaultKind::Error, "the child process is out of step".into(), None),
    }
}

impl Verdict {
    pub(crate) fn fault(self) -> Option<Fault> {
        if let Self::Failed(fault) = self { Some(fault) } else { None }
    }
}
