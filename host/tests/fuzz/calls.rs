//! Any line gets one well-formed reply, and spoils no later call.

use fastrand::Rng;
use opdock::{Device, Runtime, wire};
use serde::de::IgnoredAny;
use serde_json::{Value as Json, json};

use crate::{cases, damaged, naming, pick};

const TOKENS: &[&str] = &[
    "{", "}", "[", "]", ",", ":", "\"", "\\", "\\ud800", "-", "e999", ".", "null", "\u{feff}", "\r",
];

/// Between them, every kind of argument.
fn sound_calls() -> Vec<Json> {
    let storages = json!([
        {"dtype": "f32", "data": [1, -2.5, "nan", "inf", 0, 6]},
        {"dtype": "i64", "data": [1, 0]},
    ]);
    let x = json!({"storage": 0, "offset": 0, "shape": [2, 3], "strides": [3, 1]});
    let index = json!({"storage": 1, "shape": [2], "strides": [1]});
    let calls = [
        ("clone", json!({"self": x, "memory_format": {"memory_format": "contiguous"}})),
        ("fill_.Scalar", json!({"self": x, "value": {"float": "-inf"}})),
        ("div.Tensor_mode", json!({"self": x, "other": 2, "rounding_mode": "floor"})),
        (
            "sum.dim_IntList",
            json!({"self": x, "dim": [1], "keepdim": true, "dtype": {"dtype": "f64"}}),
        ),
        ("cat", json!({"tensors": [x, x], "dim": -1})),
        ("index.Tensor", json!({"self": x, "indices": [null, index]})),
        ("split.Tensor", json!({"self": x, "split_size": 1})),
        ("expand", json!({"self": index, "size": [3, 2]})),
        ("nonzero", json!({"self": x})),
    ];
    calls
        .map(|(op, args)| json!({"version": 1, "op": op, "storages": storages, "args": args}))
        .into()
}

/// Sizes are tiny or over the format's limit, so that no case takes long.
fn odd_value(rng: &mut Rng) -> Json {
    match rng.u8(..8) {
        0..4 => pick(rng, &[0, 1, 2, -1, 7, 1 << 31, 1 << 32, 1 << 62, i64::MAX, i64::MIN]).into(),
        4 => pick(rng, &[0.5, -0.0, 1e300, 5e-324]).into(),
        5 => pick(rng, &["", "-nan", "bool", "u8", "i8", "f16", "bf16", "channels_last"]).into(),
        6 => vec![odd_value(rng); pick(rng, &[0, 1, 2, 17])].into(),
        _ => pick(
            rng,
            &[json!(null), json!(true), json!(u64::MAX), json!({}), json!({"storage": 0})],
        ),
    }
}

/// Replaces, removes or repeats one value, most often a deep one.
fn mutate(rng: &mut Rng, json: &mut Json) {
    match (json, rng.u8(..16)) {
        (Json::Array(items), action @ 1..) if !items.is_empty() => {
            let index = rng.usize(..items.len());
            match action {
                1 => _ = items.remove(index),
                2 => items.push(items[index].clone()),
                _ => mutate(rng, &mut items[index]),
            }
        }
        (Json::Object(fields), action @ 1..) if !fields.is_empty() => {
            let key = pick(rng, &Vec::from_iter(fields.keys().cloned()));
            match action {
                1 => _ = fields.remove(&key),
                _ => mutate(rng, &mut fields[&key]),
            }
        }
        (json, _) => *json = odd_value(rng),
    }
}

fn replies(device: &Device, input: &[u8]) -> Vec<Json> {
    let mut output = Vec::new();
    wire::serve(device, input, &mut output).unwrap();
    let output = String::from_utf8(output).unwrap();
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn any_line_gets_one_reply_and_the_next_its_own() {
    let (runtime, sound) = (Runtime::new(), sound_calls());
    let devices = ["reference", "cpu"].map(|name| runtime.device(name).unwrap());
    for call in &sound {
        assert_eq!(replies(&devices[0], call.to_string().as_bytes())[0]["error"], Json::Null);
    }
    let next = b"\n{\"op\": \"ones\", \"args\": {\"size\": [1]}}";
    let (count, mut answered) = (cases(2000), 0);
    for seed in 0..count {
        let rng = &mut Rng::with_seed(seed);
        let (device, mut call) = (pick(rng, &devices), pick(rng, &sound));
        for _ in 0..rng.usize(1..=3) {
            let part = pick(rng, &["", "/storages", "/args", "/args", "/args"]);
            call.pointer_mut(part).into_iter().for_each(|part| mutate(rng, part));
        }
        let mut line = match rng.u8(..3) {
            0 => damaged(rng, &call.to_string(), TOKENS),
            _ => call.to_string().into(),
        };
        line.retain(|&byte| byte != b'\n');
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if text.is_empty() {
            continue;
        }
        answered += naming(seed, &line, || {
            let replies = replies(&device, &[&line[..], next].concat());
            let [reply, next] = &replies[..] else { panic!("{replies:?}") };
            assert_eq!(next["results"][0]["data"], json!([1.0]));
            assert!(reply["storages"].is_array());
            match reply["kind"].as_str() {
                Some(kind) => assert!(kind != "device" && reply["results"].is_null(), "{reply}"),
                None => assert!(serde_json::from_slice::<IgnoredAny>(text).is_ok(), "{reply}"),
            }
            u64::from(reply["results"].is_array())
        });
    }
    assert!(answered > count / 50, "only {answered} of {count} calls got past the parser");
}
