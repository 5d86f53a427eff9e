//! A failing case as a file: one line in the call format, whose further keys say how to run it and
//! what came of it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use opdock_driver::PROGRAMS;
use serde_json::{Value as Json, json};

use super::case::{Block, Call, Case, Observation};
use super::oracle::{Expectation, Expected};
use crate::DType;

/// The version of the call format.
pub const VERSION: u64 = 1;
/// The default folder for failing cases.
pub const FOLDER: &str = "conformance-failures";

/// The keys of both objects, but for those that are null.
pub fn merged(first: Json, second: Json) -> Json {
    let fields = [first, second].into_iter().filter_map(|it| serde_json::from_value(it).ok());
    let fields = fields.flat_map(|it: serde_json::Map<_, _>| it);
    fields.filter(|(_, value)| !value.is_null()).collect()
}

/// What every file begins with: the call, where the format has its one call.
pub fn head(call: &Call, variant: u32, fault: &str) -> Json {
    let listing =
        if let Call::Launch { program, .. } = call { Some(program.to_string()) } else { None };
    let listing = listing.as_ref().map(|text| Vec::from_iter(text.lines()));
    let head = json!({"version": VERSION, "op": PROGRAMS, "fault": fault, "variant": variant});
    merged(merged(head, json!(call)), json!({"listing": listing}))
}

/// A case with its data, and the values that it should give and gave.
pub fn case(
    case: &Case,
    (variant, fault): (u32, &str),
    expectation: &Expectation,
    actual: Option<&Observation>,
) -> Json {
    let (last, before) = case.calls.split_last().expect("a case has a call");
    let result = |block: &Block| json!({"dtype": block.elements.dtype.name(), "shape": block.shape, "data": block.elements.data()});
    let written = Vec::from_iter(case.writes().map(|view| view.storage));
    // The inputs of a large case are long, and a change in one is reported in words.
    let is_shown = |index: usize| case.large.is_none() || written.contains(&index);
    let expected = expectation.storages.iter().enumerate();
    let expected = json!({
        "storages": Json::from_iter(expected.map(|(at, it)| is_shown(at).then(|| it.values().data()))),
        "results": Json::from_iter(expectation.sized.iter().flatten().map(|Expected { block, .. }| result(block))),
    });
    let actual = actual.map(|actual| json!({
        "storages": Json::from_iter(actual.storages.iter().map(|it| it.as_ref().map(|it| it.data()))),
        "results": Json::from_iter(actual.sized.iter().flatten().map(result)),
    }));
    let rest = json!({
        "storages": case.storages,
        "before": (!before.is_empty()).then_some(before),
        "release": case.release.then_some(true),
        "threads": (case.threads > 0).then_some(case.threads),
        "large": case.large,
        "expected": expected,
        "actual": actual,
    });
    merged(head(last, variant, fault), rest)
}

/// Writes a case to the file of its driver, kernel and dtypes. It gives that file, and why it could
/// not be written.
pub fn write(
    folder: &Path,
    [driver, kernel]: [&str; 2],
    dtypes: &[DType],
    case: &Json,
) -> (PathBuf, Result<()>) {
    let name = [driver].into_iter().chain(kernel.split("::"));
    let name = Vec::from_iter(name.chain(dtypes.iter().map(|dtype| dtype.name())));
    let file = folder.join(name.join("-") + ".json");
    let written = std::fs::create_dir_all(folder)
        .and_then(|()| opdock_base::replace_file(&file, format!("{case}\n")));
    let written = written.with_context(|| format!("cannot write {}", file.display()));
    (file, written)
}
