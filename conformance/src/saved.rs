//! The files of failures: cases with their data, large cases as a seed, and scenarios.

use anyhow::{Context, Result, ensure};
use opdock::DType;
use opdock::certificate::MEMORY;
use opdock::check::saved::{self, VERSION, merged};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::case::{Call, Case, Code, Large};
use crate::generate::{Outline, drawn};
use crate::memory::Scenario;
use crate::names::Name;
use crate::repeat::lengthened;
use crate::shrink::Failed;

pub(crate) enum Saved {
    Case(Box<Case>, u32),
    Scenario(Scenario),
}

pub(crate) fn scenario(scenario: Scenario, message: &str) -> Json {
    merged(json!({"version": VERSION, "op": MEMORY, "fault": message}), json!(scenario))
}

pub(crate) fn case(Failed { trial, variant, fault }: &Failed) -> Json {
    let Some(Large { call, rewrite, seed: Some(seed) }) = &trial.case.large else {
        let found = fault.observation.as_ref();
        return saved::case(&trial.case, (*variant, &fault.message), &trial.expectation, found);
    };
    let dtypes = Vec::from_iter(trial.case.storages.iter().map(|storage| Name(storage.dtype)));
    let rest = json!({"dtypes": dtypes, "seed": seed, "rewrite": rewrite});
    merged(saved::head(call, *variant, &fault.message), rest)
}

/// The large case that a file gives by its seed.
fn redrawn(call: Call, json: &Json) -> Result<Case> {
    let dtypes = Vec::<Name<DType>>::deserialize(&json["dtypes"])?.into_iter().map(|it| it.0);
    let outline = Outline { call, dtypes: dtypes.collect() };
    outline.check()?;
    let mut case =
        drawn(outline, u64::deserialize(&json["seed"])?).context("its data cannot be drawn")?;
    case.large.as_mut().expect("it is drawn large").rewrite =
        Option::deserialize(&json["rewrite"])?;
    Ok(case)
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
        let call = Call::deserialize(&json).ok().context(
            "it has no kernel call with `args` and `outputs`, and no program with `groups`",
        )?;
        let variant = Option::deserialize(&json["variant"])?.unwrap_or(0);
        if !json["dtypes"].is_null() {
            return Ok(Self::Case(redrawn(call, &json)?.into(), variant));
        }
        let mut case = Case::deserialize(&json)?;
        case.calls = Option::deserialize(&json["before"])?.unwrap_or_default();
        case.calls.push(call);
        if let Some(tiles @ 1..) = Option::deserialize(&json["tiles"])? {
            case.large = lengthened(&case, tiles);
        }
        Ok(Self::Case(case.into(), variant))
    }
}
