use opdock::DType::{Bool, F32};
use opdock::{Device, Value};

use crate::{call, drawn, each_variant, small};

/// The queries, the keys, the features, and whether it is causal or else has a mask and dropout.
type Case = (i64, i64, i64, bool);

const CASES: [Case; 3] = [(1, 1, 1, true), (9, 66, 3, false), (65, 65, 2, true)];

/// Two heads of queries share one of keys, and are views of `[batch, length, heads, features]`.
fn arguments(device: &Device, (queries, keys, features, is_causal): Case) -> Vec<Value> {
    let query = small(device, &[1, queries, 2, features], F32).transpose(1, 2).unwrap();
    let [key, value] = [features, 2].map(|width| small(device, &[1, 1, keys, width], F32));
    let mask = (!is_causal).then(|| drawn(device, &[1, 1, 1, keys], Bool, &[true, true, false]));
    let (mask, dropout) =
        (mask.map_or(Value::None, Value::from), if is_causal { 0.0 } else { 0.25 });
    let options = [dropout.into(), is_causal.into(), 0.25.into(), 7.into(), 3.into()];
    [query.into(), key.into(), value.into(), mask].into_iter().chain(options).collect()
}

#[test]
#[ignore = "needs OpenCL"]
fn attention_crosses_its_squares() {
    each_variant("_attention", |pair| {
        for case in CASES {
            pair.check_close(case, |device| call(device, "_attention", &arguments(device, case)));
        }
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn its_gradients_do_too() {
    each_variant("_attention_backward", |pair| {
        for case in CASES {
            let forward = call(&pair.reference, "_attention", &arguments(&pair.reference, case));
            let forward = forward.unwrap();
            pair.check_close(case, |device| {
                let mut all = arguments(device, case);
                for result in &forward {
                    all.push(result.to_device(device)?.into());
                }
                all.push(small(device, forward[0].shape(), F32).into());
                all.push([true, true, true, false].into());
                call(device, "_attention_backward", &all)
            });
        }
    });
}
