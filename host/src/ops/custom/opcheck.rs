//! Tests a custom operator on one call.

use std::fmt;

use opdock_base::ensure;

use super::call::check_planned;
use super::catalog::Definition;
use crate::ops::Args;
use crate::ops::value::map_tensors;
use crate::ops::vmap::trial::{Trial, difference, effects};
use crate::{Device, Operator, Result, Route, Tensor, Value};

/// What came of one check.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It holds for this call.
    Passed,
    /// This is wrong.
    Failed(String),
    /// It could not be checked, for this reason.
    Skipped(String),
}

/// What [`opcheck`] found. It displays as a line for each check.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// The fake function gives the real results' shapes and dtypes.
    pub fake: Verdict,
    /// Neither the definition nor the kernel changes an argument that the schema does not mark.
    pub mutation: Verdict,
    /// No result is a view of an argument, or of another result.
    pub aliasing: Verdict,
    /// vmap gives what loop and stack does.
    pub batching: Verdict,
    /// The driver's kernel gives what the definition does on the host.
    pub kernel: Verdict,
}

impl Report {
    fn checks(&self) -> [(&'static str, &Verdict); 5] {
        let Self { fake, mutation, aliasing, batching, kernel } = self;
        [
            ("fake", fake),
            ("mutation", mutation),
            ("aliasing", aliasing),
            ("batching", batching),
            ("kernel", kernel),
        ]
    }

    /// Whether no check failed.
    pub fn passed(&self) -> bool {
        self.checks().iter().all(|(_, verdict)| !matches!(verdict, Verdict::Failed(_)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.checks().into_iter().try_for_each(|(check, verdict)| match verdict {
            Verdict::Passed => writeln!(f, "{check:<9} passed"),
            Verdict::Failed(fault) => writeln!(f, "{check:<9} FAILED: {fault}"),
            Verdict::Skipped(reason) => writeln!(f, "{check:<9} skipped: {reason}"),
        })
    }
}

/// Tests a custom operator on copies of these arguments, which are on `device`. It is an error if
/// the call itself fails. An operator that draws random numbers fails the comparisons.
pub fn opcheck(device: &Device, name: &str, arguments: &[Value]) -> Result<Report> {
    let operator = device.operator(name)?;
    let check = || {
        ensure!(operator.custom, "it is built in, and conformance tests those");
        ensure!(!device.is_meta(), "opcheck needs a device with data");
        let definition = &*device.catalog().definition(operator)?;
        let values = &operator.schema.bind(arguments.to_vec(), &[], false)?;
        let args = Args { device, values, stream: Default::default() };
        operator.check_arguments(args)?;
        Subject { operator, definition, args }.report()
    };
    check().map_err(|error| error.in_operator(operator.name()))
}

struct Subject<'a> {
    operator: &'static Operator,
    definition: &'a Definition,
    args: Args<'a>,
}

/// The arguments after a call, and its results as the implementation returned them.
struct Run {
    values: Vec<Value>,
    results: Vec<Value>,
}

fn verdict(fault: Result<Option<String>>) -> Verdict {
    fault.unwrap_or_else(|error| Some(error.to_string())).map_or(Verdict::Passed, Verdict::Failed)
}

fn skipped(reason: &str) -> Verdict {
    Verdict::Skipped(reason.into())
}

impl Subject<'_> {
    fn report(&self) -> Result<Report> {
        let Args { device, values, .. } = self.args;
        let defined = self.defined()?;
        let copies = self.copies(device)?;
        let (called, route) = Route::of(|| effects(self.operator, device, &copies));
        let called = if defined.is_some() { called } else { Ok(called?) };
        let after = defined.iter().map(|run| &run.values).chain([&copies]);
        let kernel = match (&defined, called) {
            (None, _) => skipped("it has no definition"),
            _ if device.claim(self.operator.kernel).is_none() => skipped("the driver has none"),
            (_, Err(error)) => Verdict::Failed(error.to_string()),
            _ if route != Route::Native => skipped("it does not take this call"),
            (Some(Run { values, results }), Ok(got)) => {
                let expected = results.iter().flat_map(Value::tensors);
                let expected = expected.chain(self.operator.mutated(values)).cloned();
                verdict(difference(&got, &expected.collect::<Vec<_>>(), false))
            }
        };
        let allocated = || skipped("the host allocates the results as the shape rule says");
        Ok(Report {
            fake: match defined.as_ref().filter(|_| self.definition.body.is_some()) {
                Some(run) => self.fake(run),
                None => allocated(),
            },
            mutation: verdict(
                after
                    .map(|after| self.changed(values, after))
                    .find_map(Result::transpose)
                    .transpose(),
            ),
            aliasing: defined.as_ref().map_or_else(allocated, |run| verdict(Ok(self.aliased(run)))),
            batching: self.batching(),
            kernel,
        })
    }

    fn copies(&self, device: &Device) -> Result<Vec<Value>> {
        map_tensors(self.args.values, |tensor| tensor.duplicate()?.to_device(device))
    }

    /// Runs the definition with nothing around it, on the host unless it is for other devices.
    fn defined(&self) -> Result<Option<Run>> {
        let host = self.args.device.host()?;
        let closure = self.definition.body.as_ref().is_some_and(|body| body.on_host);
        let device = if closure || self.definition.check_device(host).is_ok() {
            host
        } else {
            self.args.device
        };
        let values = self.copies(device)?;
        let args = Args { device, values: &values, ..self.args };
        let results = match &self.definition.body {
            Some(body) => body.function.invoke(self.operator, args, "the implementation")?,
            None if self.definition.owner().is_some() => return Ok(None),
            None => self.operator.call(device, values.clone(), &[])?,
        };
        Ok(Some(Run { values, results }))
    }

    fn fake(&self, run: &Run) -> Verdict {
        match self.definition.metas(self.operator, self.args) {
            Err(error) if self.definition.fake.is_none() => {
                Verdict::Skipped(format!("it has none, and its composite fails on meta: {error}"))
            }
            metas => {
                verdict(metas.and_then(|metas| check_planned(&metas, &run.results)).map(|()| None))
            }
        }
    }

    fn changed(&self, before: &[Value], after: &[Value]) -> Result<Option<String>> {
        let arguments = self.operator.schema.arguments.iter().zip(before.iter().zip(after));
        for (argument, (before, after)) in arguments.filter(|(argument, _)| !argument.mutated) {
            for (before, after) in before.tensors().zip(after.tensors()) {
                if before.to_bytes()? != after.to_bytes()? {
                    return Ok(Some(format!(
                        "it changes {}, which is not declared",
                        argument.name
                    )));
                }
            }
        }
        Ok(None)
    }

    fn aliased(&self, Run { values, results }: &Run) -> Option<String> {
        // Only the in-place form of a pointwise operator declares that it returns an argument.
        self.definition.body.as_ref()?;
        let results: Vec<&Tensor> = results.iter().flat_map(Value::tensors).collect();
        results.iter().enumerate().find_map(|(index, result)| {
            let holds = |value: &Value| value.tensors().any(|it| it.shares_storage(result));
            let argument =
                values.iter().position(holds).map(|at| self.operator.schema.arguments[at].name);
            let earlier = results[..index].iter().position(|it| it.shares_storage(result));
            let viewed = argument.map(String::from).or(earlier.map(|at| format!("result {at}")));
            viewed.map(|viewed| format!("result {index} is a view of {viewed}"))
        })
    }

    /// With all tensors batched, with each of the first few alone, and nested if it takes that.
    fn batching(&self) -> Verdict {
        const ALONE: usize = 8;
        let Args { device, values, .. } = self.args;
        let count = values.iter().flat_map(Value::tensors).count();
        if count == 0 {
            return skipped("it takes no tensor");
        }
        let all = || vec![true; count];
        let alone = |one| Trial::mask(self.operator, values, |index| index == one);
        let mut trials = vec![Trial { levels: vec![(3, all())], axis: 0 }];
        trials.extend(
            (0..count.min(ALONE)).map(|one| Trial { levels: vec![(3, alone(one))], axis: 1 }),
        );
        if self.definition.batched.as_ref().is_none_or(|batched| batched.max_depth > 1) {
            trials.push(Trial { levels: vec![(2, all()), (3, alone(0))], axis: 0 });
        }
        for trial in trials {
            let fault = match self
                .copies(device)
                .and_then(|copies| trial.run(self.operator, device, &copies))
            {
                Ok([Ok(expected), got]) => got.and_then(|got| difference(&got, &expected, false)),
                Ok([Err(error), _]) | Err(error) => {
                    return Verdict::Skipped(format!(
                        "the loop fails on a batch made of this call: {error}"
                    ));
                }
            };
            if let failed @ Verdict::Failed(_) = verdict(fault) {
                return failed;
            }
        }
        Verdict::Passed
    }
}
