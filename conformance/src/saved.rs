//! A failure as a file: one line in the call format, whose further keys say how to run it and what
//! came of it.

use anyhow::{Context, Result, ensure};
use opdock::certificate::MEMORY;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::case::{Block, Call, Case, Code, PROGRAMS};
use crate::memory::Scenario;
use crate::oracle::Expected;
use crate::shrink::Failed;

/// The version of the call format.
const VERSION: u64 = 1;

pub(crate) enum Saved {
    Case(Case, u32),
    Scenario(Scenario),
}

fn extended(mut object: Json, more: Json) -> Json {
    if let (Some(fields), Json::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

pub(crate) fn scenario(scenario: Scenario, message: &str) -> Json {
    extended(json!({"version": VERSION, "op": MEMORY, "fault": message}), json!(scenario))
}

/// The last call stands where the format has its one call.
pub(crate) fn case(Failed { trial, variant, fault }: &Failed) -> Json {
    let (case, expectation) = (&trial.case, &trial.expectation);
    let (last, before) = case.calls.split_last().expect("a trial has a call");
    let listing =
        if let Call::Launch { program, .. } = last { Some(program.to_string()) } else { None };
    let result = |block: &Block| json!({"dtype": block.elements.dtype.name(), "shape": block.shape, "data": block.elements.data()});
    let expected = json!({
        "storages": Json::from_iter(expectation.storages.iter().map(|expected| expected.values().data())),
        "results": Json::from_iter(expectation.sized.iter().flatten().map(|Expected { block, .. }| result(block))),
    });
    let actual = fault.observation.as_ref().map(|actual| json!({
        "storages": Json::from_iter(actual.storages.iter().map(|storage| storage.as_ref().map(|storage| storage.data()))),
        "results": Json::from_iter(actual.sized.iter().flatten().map(result)),
    }));
    let call =
        extended(json!({"version": VERSION, "op": PROGRAMS, "fault": fault.message}), json!(last));
    let mut saved = extended(
        call,
        json!({
            "listing": listing.as_ref().map(|text| text.lines().collect::<Vec<_>>()),
            "storages": case.storages,
            "before": (!before.is_empty()).then_some(before),
            "release": case.release.then_some(true),
            "threads": (case.threads > 0).then_some(case.threads),
            "tiles": (case.tiles > 0).then_some(case.tiles),
            "variant": variant,
            "expected": expected,
            "actual": actual,
        }),
    );
    if let Some(fields) = saved.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    saved
}

impl Saved {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let json: Json = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let version = json["version"].as_u64().unwrap_or(VERSION);
        ensure!(
            version <= VERSION,
            "it has version {version}, and this release reads up to {VERSION}"
        );
        if json["op"] == MEMORY {
            let scenario = Scenario::deserialize(&json)?;
            ensure!(scenario.size > 0, "its size is 0");
            return Ok(Self::Scenario(scenario));
        }
        // A call that fits neither form gives no cause, so a program is checked by itself first.
        Option::<Code>::deserialize(&json["program"])?;
        let mut case = Case::deserialize(&json)?;
        case.calls = Option::deserialize(&json["before"])?.unwrap_or_default();
        case.calls.push(Call::deserialize(&json).ok().context(
            "it has no kernel call with `args` and `outputs`, and no program with `groups`",
        )?);
        Ok(Self::Case(case, Option::deserialize(&json["variant"])?.unwrap_or(0)))
    }
}
