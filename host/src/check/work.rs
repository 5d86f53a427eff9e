//! How much work a call is, for a driver and for the oracle.

use super::case::{Call, View};

/// The names of the two factors, if the operator is a matrix product.
pub fn factors(op: &str) -> Option<[&'static str; 2]> {
    Some(match op {
        "core::matmul" | "core::matmul_add" => ["a", "b"],
        "mm" | "bmm" | "_int_mm" | "_weight_int8pack_mm" | "_weight_int4pack_mm" | "w4a8_mm" => {
            ["self", "mat2"]
        }
        "matmul" => ["self", "other"],
        "addmm" => ["mat1", "mat2"],
        "addmv" => ["mat", "vec"],
        "baddbmm" => ["batch1", "batch2"],
        "linear" => ["input", "weight"],
        _ => return None,
    })
}

fn numel(view: &View) -> f64 {
    view.numel() as f64
}

fn last(view: &View) -> Option<f64> {
    view.shape.last().map(|&extent| extent as f64)
}

/// The scores that attention computes, once for each pass over them.
fn scores(call: &Call) -> Option<f64> {
    let (query, key) = (call.tensor("query")?, call.tensor("key")?);
    let all = numel(query) / last(query)? * *key.shape.iter().nth_back(1)? as f64;
    let share = if call.plain("is_causal").is_some_and(|it| it == true) { 0.6 } else { 1.0 };
    Some(all * share * if call.tensor("grad_output").is_some() { 2.5 } else { 1.0 })
}

/// The multiply-adds of a matrix product, a convolution or attention.
pub fn products(call: &Call) -> Option<f64> {
    let Call::Kernel { op, .. } = call else { return None };
    if let Some([left, _]) = factors(op) {
        return Some(numel(call.writes().first()?) * last(call.tensor(left)?)?);
    } else if let Some(scores) = scores(call) {
        return Some(scores * (last(call.tensor("key")?)? + last(call.tensor("value")?)?));
    }
    let (weight, writes) = (call.tensor("weight")?, call.writes());
    let windows = match call.plain("transposed")?.as_bool()? {
        true => call.tensor("input")?,
        false => call.tensor("grad_output").or(writes.first().copied())?,
    };
    let results = writes.iter().filter(|view| view.shape.len() > 1).count();
    Some(numel(windows) * numel(weight) / weight.shape[0] as f64 * results as f64)
}

/// The elements that a call's operands hold.
pub fn elements(call: &Call) -> f64 {
    call.views().iter().map(|view| view.distinct() as f64).sum()
}

/// About how long the oracle takes over a call, on one core.
pub fn oracle_seconds(call: &Call) -> f64 {
    let elements: f64 = call.views().into_iter().map(numel).sum();
    let drops = call.plain("dropout_p").is_some_and(|it| it.as_f64() > Some(0.0));
    let each_score = if drops { 3000.0 } else { 700.0 };
    let each_product = if call.plain("transposed").is_some() { 8.0 } else { 1.5 };
    let nanoseconds = match (call, products(call)) {
        (Call::Launch { program, groups }, _) => {
            let points: f64 = groups.iter().map(|it| it.shape.iter().product::<i64>() as f64).sum();
            40.0 * elements + 30.0 * points * program.instructions().len() as f64
        }
        (_, Some(products)) => {
            60.0 * elements + each_product * products + each_score * scores(call).unwrap_or(0.0)
        }
        _ => 150.0 * elements,
    };
    nanoseconds * 1e-9
}
