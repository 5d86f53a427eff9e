//! The call format's limits, and the memory that `opdock call` takes within them.

use std::io::{Seek, Write};
use std::process::Command;

use opdock::{Device, Runtime, wire};
use serde_json::{Value as Json, json};

use crate::command::FILL;

const LIMIT: i64 = 1 << 26;

fn cpu() -> Device {
    Runtime::new().device("cpu").unwrap()
}

fn reply(device: &Device, line: &str) -> String {
    let mut output = Vec::new();
    wire::serve(device, line.as_bytes(), &mut output).unwrap();
    String::from_utf8(output).unwrap()
}

fn view(shape: &[i64], strides: &[i64]) -> Json {
    json!({"storage": 0, "shape": shape, "strides": strides})
}

fn on_one_float(op: &str, args: Json) -> String {
    json!({"op": op, "storages": [{"dtype": "f32", "data": [1]}], "args": args}).to_string()
}

/// A call of `clone` on a storage of one element.
fn cloning(dtype: &str, element: &str) -> String {
    let (storage, view) = (format!(r#"{{"dtype":"{dtype}","data":[{element}]}}"#), view(&[], &[]));
    format!(r#"{{"op":"clone","storages":[{storage}],"args":{{"self":{view}}}}}"#)
}

/// The replies of the command to `line` and then to a small call, with that much memory.
fn replies_within(mib: usize, line: &str) -> Vec<String> {
    let mut input = tempfile::tempfile().unwrap();
    writeln!(input, "{line}\n{FILL}").unwrap();
    input.rewind().unwrap();
    let script = format!("ulimit -d {} && exec \"$0\" call --device reference", mib << 10);
    let mut command = Command::new("sh");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_opdock")]).stdin(input);
    let output = command.env_remove("OPDOCK_PLUGIN_PATH").env_remove("OPDOCK_PROFILE").output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn keys_come_in_any_order_and_a_reply_has_one_spelling() {
    let line = r#"{"args": {"split_size": 2, "self": {"strides": [1], "shape": [3], "storage": 1}},
        "storages": [{"data": [], "dtype": "bool"}, {"data": [0.1, "-inf", 3], "dtype": "f32"}],
        "op": "split.Tensor"}"#;
    let expected = concat!(
        r#"{"results":[[{"dtype":"f32","shape":[2],"data":[0.1,"-inf"],"storage":1},"#,
        r#"{"dtype":"f32","shape":[1],"data":[3.0],"storage":1}]],"#,
        r#""storages":[[],[0.1,"-inf",3.0]],"route":"view"}"#,
        "\n"
    );
    assert_eq!(reply(&cpu(), &line.replace('\n', "")), expected);
    let failure = r#"{"error":"clone: self is missing","kind":"invalid","storages":[[true]]}"#;
    let line = r#"{"op":"clone","storages":[{"dtype":"bool","data":[1]}]}"#;
    assert_eq!(reply(&cpu(), line).trim_end(), failure);
}

#[test]
fn an_element_must_fit_its_dtype() {
    let device = cpu();
    let edges = [
        ("bool", "1", "2"),
        ("u8", "0", "-1"),
        ("i32", "2147483647.0", "2147483648"),
        ("i64", "9223372036854775807", "9223372036854775808"),
        ("i64", "-9223372036854775808", "-9223372036854775809"),
        ("i64", "1e18", "9.223372036854775807e18"),
        ("f16", "65504", "65520"),
        ("bf16", "\"inf\"", "3.4e38"),
        ("f32", "-3.4028235e38", "-3.5e38"),
    ];
    for (dtype, inside, outside) in edges {
        assert!(reply(&device, &cloning(dtype, inside)).contains("results"), "{inside}");
        let refusal = reply(&device, &cloning(dtype, outside));
        assert!(refusal.contains(&format!("is not an element of {dtype}")), "{refusal}");
    }
}

#[test]
fn a_call_past_the_limit_is_refused_before_it_is_computed() {
    let (half, whole) = (view(&[LIMIT / 2 + 1], &[0]), view(&[LIMIT + 1], &[0]));
    let calls = [
        ("ones", json!({"size": [LIMIT + 1]})),
        ("expand", json!({"self": view(&[1], &[1]), "size": [1_i64 << 40]})),
        ("_foreach_neg", json!({"self": [half, half]})),
        ("split.Tensor", json!({"self": whole, "split_size": LIMIT / 4})),
        ("nonzero", json!({"self": whole})),
    ];
    let device = cpu();
    for (op, args) in calls {
        let reply: Json = serde_json::from_str(&reply(&device, &on_one_float(op, args))).unwrap();
        assert!(reply["error"].as_str().unwrap().contains("over the limit"), "{reply}");
        assert_eq!((&reply["kind"], &reply["storages"]), (&json!("invalid"), &json!([[1.0]])));
    }
    assert_eq!(device.counters().launches, 0);
    assert!(device.counters().peak_bytes_in_use < 1 << 10);
}

#[test]
fn the_dry_run_draws_no_random_numbers() {
    let drawn = reply(&cpu(), r#"{"op": "randperm", "args": {"n": 9}}"#);
    let expected = opdock::Tensor::randperm(&cpu(), 9).unwrap().to_vec::<i64>().unwrap();
    assert!(drawn.contains(&json!(expected).to_string()), "{drawn}");
}

#[test]
fn a_million_elements_take_a_few_mib() {
    let (count, data) = (1 << 20, vec!["7"; 1 << 20].join(","));
    let whole = view(&[count], &[1]).to_string();
    let line = cloning("u8", &data).replace(&view(&[], &[]).to_string(), &whole);
    let replies = replies_within(24, &line.replace("clone", "alias"));
    assert_eq!(replies[0].matches(&data).count(), 2);
}

#[test]
fn a_line_that_does_not_fit_gets_a_memory_error_and_the_next_an_answer() {
    let many = |item: &str, count| vec![item; count].join(",");
    let lines = [
        " ".repeat(32 << 20),
        cloning("f64", &many("1", 3 << 20)),
        cloning("f64", &format!("[{}]", many("1", 1 << 19))),
        json!({"op": "\u{7f}".repeat(4 << 20)}).to_string(),
        format!(r#"{{"op":"ones","args":{{"size":[{}]}}}}"#, many("1", 1 << 20)),
        format!(r#"{{"op":"ones","storages":[{}]}}"#, many(r#"{"dtype":"u8","data":[]}"#, 1 << 17)),
        json!({"op": "ones", "args": {"size": [LIMIT]}}).to_string(),
        on_one_float("alias", json!({"self": view(&[LIMIT], &[0])})),
        on_one_float("split.Tensor", json!({"self": view(&[1 << 18], &[0]), "split_size": 1})),
    ];
    for line in lines {
        let replies = replies_within(24, &line);
        assert!(replies[0].contains(r#""kind":"memory""#), "{:.99}: {:.200}", line, replies[0]);
        assert!(replies[1].contains("results"));
    }
}
