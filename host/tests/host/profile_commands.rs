//! `OPDOCK_PROFILE`, the saved profile, `opdock advise` and `opdock explain`.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Output};

use opdock::profile::Profile;
use opdock::{DType, Operator};
use serde_json::{Value as Json, json};

use crate::command::{FILL, opdock};
use crate::profile::{profiled, workload};
use crate::support::{device, example};

#[track_caller]
fn says(command: &mut Command, code: i32, words: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let text = String::from_utf8(if code == 0 { stdout } else { stderr }).unwrap();
    assert_eq!(status.code(), Some(code), "{text}");
    assert!(words.iter().all(|word| text.contains(word)) && !text.contains('\x1b'), "{text}");
}

fn advise(file: &Path) -> Command {
    opdock(&["advise", file.to_str().unwrap()])
}

fn saved(name: &str, file: &Path) -> Json {
    profiled(name, workload).save(file).unwrap();
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

#[test]
fn the_variable_saves_a_profile_and_prints_its_table() {
    let folder = tempfile::tempdir().unwrap();
    let (calls, file) = (folder.path().join("calls"), folder.path().join("profile.json"));
    fs::write(&calls, FILL).unwrap();
    let mut command = opdock(&["call"]);
    let output = command.env("OPDOCK_PROFILE", &file).stdin(File::open(calls).unwrap()).output();
    let profile = Profile::read(&file).unwrap();
    assert!(profile.rows.iter().any(|row| row.operator == "fill_.Scalar"), "{profile}");
    assert_eq!(String::from_utf8(output.unwrap().stderr).unwrap(), format!("{profile}\n"));
    says(advise(&file).env("OPDOCK_PROFILE", &file), 0, &["cpu:0: no host time"]);

    let nowhere = folder.path().join("absent/profile.json");
    says(opdock(&["call"]).env("OPDOCK_PROFILE", nowhere), 1, &["cannot write", "absent"]);
}

#[test]
fn the_saved_file_is_a_trace_whose_slices_nest() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let trace = saved("core", file.path());
    let events = trace["traceEvents"].as_array().unwrap();
    let span = |event: &Json| {
        let [start, length] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3).round());
        (start, start + length)
    };
    for (a, b) in events.iter().flat_map(|a| events.iter().map(move |b| (span(a), span(b)))) {
        assert!(!(a.0 < b.0 && b.0 < a.1 && a.1 < b.1), "{a:?} and {b:?} cross");
    }
    assert!(events.iter().all(|event| event["ph"] == "X" && event["tid"] == 1));
    let named = |name: &str| events.iter().find(|event| event["name"] == name).expect(name);
    let (outer, inner) = (span(named("convolution")), span(named("core::matmul")));
    assert!(outer.0 < inner.0 && inner.1 < outer.1);
    assert_eq!(named("convolution")["args"], json!({"device": "core:0", "route": "composite"}));

    Profile::read(&file).unwrap().save(&file).unwrap();
    assert_eq!(serde_json::from_slice::<Json>(&fs::read(&file).unwrap()).unwrap(), trace);
}

#[test]
fn advice_is_the_same_however_the_file_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let trace = saved("minimal", file.path());
    says(&mut advise(file.path()), 0, &["minimal:0", "1. program", "core::sort", "convolution"]);
    let clean = advise(file.path()).output().unwrap();
    fs::write(&file, format!("\u{feff}\n{trace:#}\n\n").replace('\n', "\r\n")).unwrap();
    assert_eq!(advise(file.path()).output().unwrap(), clean);
    let listed: Json =
        serde_json::from_slice(&advise(file.path()).arg("--json").output().unwrap().stdout)
            .unwrap();
    assert_eq!(listed["advice"][0]["kernel"], "program");
}

#[test]
fn a_bad_profile_is_refused_with_its_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let trace = saved("minimal", file.path());
    let changed = |pointer: &str, value: Json| {
        let mut trace = trace.clone();
        *trace.pointer_mut(pointer).unwrap() = value;
        trace.to_string()
    };
    for (text, code, cause) in [
        (String::new(), 1, "not an opdock profile"),
        (trace.to_string()[..500].into(), 1, "EOF"),
        ("[".repeat(10_000), 1, "not an opdock profile"),
        (r#"{"traceEvents": []}"#.into(), 1, "opdock"),
        (r#"{"opdock": {"version": 2, "rows": 0}}"#.into(), 1, "version 2"),
        (changed("/opdock/fallbacks/0/time_ns", json!(-1)), 1, "-1"),
        (changed("/opdock/fallbacks/0/needs/0", json!("fft")), 1, "\"fft\", which is no core"),
        (changed("/opdock/fallbacks/0/time_ns", json!(u64::MAX)), 0, "100%"),
        (changed("/opdock/fallbacks/0/trips", json!(u64::MAX)), 0, "trips"),
        (changed("/opdock/fallbacks/0/operator", json!("a\x1b[2Jb")), 0, "a [2Jb"),
        (changed("/opdock/fallbacks/0/needs", json!([])), 0, "lack no core kernel"),
    ] {
        fs::write(&file, text).unwrap();
        says(&mut advise(file.path()), code, &[cause]);
    }
    fs::File::create(&file).unwrap().set_len(1 << 30).unwrap();
    says(&mut advise(file.path()), 1, &["over 256 MiB"]);
    says(&mut advise(Path::new("absent.json")), 1, &["absent.json"]);
}

#[test]
fn explain_gives_the_meaning_the_route_its_reason_and_the_expansion() {
    let explain = |name: &str, driver: &str| {
        opdock(&["explain", name, "--plugin", example(driver).to_str().unwrap()])
    };
    let fill = ["Sets every element", "overwrites self", "in f32: program", "fill_.Tensor"];
    says(&mut explain("fill_", "core"), 0, &fill);
    says(&mut explain("aten::mul.Tensor", "kernels"), 0, &["in f32: native", "launch mul"]);
    let linear = ["in f32: composite", "no kernel linear", "core::matmul_add (native)"];
    says(&mut explain("linear", "core"), 0, &linear);
    let host = ["in f32: host", "keep it there: program, core::matmul.", "core::matmul (native)"];
    says(&mut explain("linear", "minimal"), 0, &host);
    says(&mut explain("acme::horner", "custom"), 0, &["custom operator", "in f32: native"]);

    says(&mut explain("softmax", "core"), 1, &["no operator", "_softmax"]);
    says(&mut explain("add.List", "core"), 1, &["add.Tensor"]);
    says(&mut explain("", "core"), 1, &["opdock ops"]);
    says(explain("gelu", "core").args(["--dtype", "bool"]), 1, &["gelu", "bool"]);
    says(explain("gelu", "core").args(["--dtype", "f8"]), 2, &["bf16"]);
    says(&mut opdock(&["explain", "gelu", "--device", "abacus"]), 1, &["abacus"]);
}

#[test]
fn explain_gives_the_route_that_ops_lists() {
    let device = device("kernels");
    let operators = || Operator::all().step_by(11);
    for (operator, routes) in operators().zip(device.routes(operators(), &[DType::F32]).unwrap()) {
        let text = device.explain(operator, None).unwrap();
        if let Some(route) = routes[0] {
            assert!(text.contains(&format!("in f32: {route}\n")), "{text}");
        }
    }
}
