//! vmap against loop and stack, on the samples of every operator.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::ops::table::Definition;
use crate::ops::vmap::trial::{Trial, difference};
use crate::ops::{Bound, Operator, Sampler};
use crate::{DType, Runtime, Tensor, Value};

/// More seeds can be had with `OPDOCK_TEST_SEEDS`.
fn seeds() -> u64 {
    std::env::var("OPDOCK_TEST_SEEDS").map_or(1, |count| count.parse().unwrap())
}

fn has_rule(operator: &Operator) -> bool {
    match operator.definition {
        Definition::Planned(_) | Definition::InPlace(_) => !operator.batching.is_empty(),
        // Those forms read their numbers from a tensor.
        Definition::Foreach(_) => {
            !operator.schema.arguments.iter().any(|it| it.name == "scalars" && it.ty == "Tensor")
        }
        _ => true,
    }
}

/// The calls that a rule leaves to the loop.
fn may_loop(operator: &Operator, values: &[Value]) -> bool {
    let is_mask = |index: &Tensor| matches!(index.dtype(), DType::Bool | DType::U8);
    let masked = || values[1].tensors().any(is_mask);
    match operator.name() {
        "native_batch_norm" => operator.mutated(values).next().is_some(),
        "index.Tensor" => masked(),
        "index_put" | "index_put_" => {
            masked() || !values[1].items().is_sorted_by_key(|it| it.as_tensor().is_none())
        }
        _ => false,
    }
}

/// Each axis in turn and then two levels, with all tensors batched first and then a random few.
fn trials(operator: &Operator, values: &[Value], s: &mut Sampler<'_>) -> Vec<Trial> {
    let tensors: Vec<&Tensor> = values.iter().flat_map(Value::tensors).collect();
    let rank = tensors.iter().map(|tensor| tensor.rank() as i64).max().unwrap_or(0);
    let last = tensors.len() as i64 - 1;
    let nested_axis = s.int(0..=rank + 1);
    let mut some = || {
        let (bits, one) = (s.int(0..=i64::MAX) & s.int(0..=i64::MAX), s.int(0..=last) as usize);
        Trial::mask(operator, values, |index| index == one || bits >> (index % 63) & 1 == 1)
    };
    let mut trials = vec![Trial { levels: vec![(2, vec![true; tensors.len()])], axis: 0 }];
    trials.extend((1..=rank).map(|axis| Trial { levels: vec![(2, some())], axis }));
    trials.push(Trial { levels: vec![(2, some()), (3, some())], axis: nested_axis });
    trials
}

/// Whether the loop succeeded, or else how vmap differs from it.
fn check(
    runtime: &Runtime,
    operator: &'static Operator,
    values: &[Value],
    trial: &Trial,
) -> Result<bool, String> {
    let device = values.iter().flat_map(Value::tensors).next().unwrap().device();
    let planned = matches!(operator.definition, Definition::Planned(_) | Definition::InPlace(_));
    let watched = planned && has_rule(operator) && !may_loop(operator, values);
    if watched {
        runtime.start_profile().unwrap();
    }
    let run = catch_unwind(AssertUnwindSafe(|| trial.run(operator, device, values).unwrap()));
    let rows = if watched { runtime.stop_profile().unwrap().rows } else { Vec::new() };
    let (expected, got) = match run.map_err(|_| "it panicked")? {
        [Ok(expected), Ok(got)] => (expected, got),
        [Err(_), Err(_)] => return Ok(false),
        [Ok(_), Err(error)] => return Err(format!("only vmap fails: {error}")),
        [Err(error), Ok(_)] => return Err(format!("only the loop fails: {error}")),
    };
    if rows.iter().any(|row| row.looped > 0) && got.iter().all(|tensor| tensor.numel() > 0) {
        return Err("it ran as a loop".into());
    } else if operator.draws(values) {
        let kinds = |all: &[Tensor]| {
            all.iter().map(|it| (it.dtype(), it.shape().to_vec())).collect::<Vec<_>>()
        };
        return if kinds(&got) == kinds(&expected) {
            Ok(true)
        } else {
            Err("the shapes differ".into())
        };
    }
    let exact = operator.bound() != Bound::Sums;
    difference(&got, &expected, exact && (!planned || operator.bound() == Bound::Exact))
        .unwrap()
        .map_or(Ok(true), Err)
}

fn equals_loop_and_stack(chosen: fn(&Operator) -> bool, draws: u64) {
    let runtime = Runtime::new();
    runtime.set_strict(true);
    let device = runtime.device(if cfg!(feature = "cpu") { "cpu" } else { "reference" }).unwrap();
    let (mut faults, mut operators, mut compared) = (Vec::new(), 0, 0);
    for (index, operator) in Operator::all().enumerate().filter(|(_, operator)| chosen(operator)) {
        let (mut valid, earlier) = (0, faults.len());
        let dtypes =
            [DType::F32, DType::I32, DType::F16, DType::F64, DType::Bool].into_iter().cycle();
        for (draw, dtype) in dtypes.enumerate().take(40 * seeds() as usize) {
            let mut s = Sampler::new(&device, dtype, (index as u64) << 32 | draw as u64);
            s.size = 12;
            let values = operator.sample(&mut s).unwrap();
            if valid == draws * seeds() || values.iter().flat_map(Value::tensors).next().is_none() {
                break;
            }
            let mut passed = 0;
            for trial in trials(operator, &values, &mut s) {
                match check(&runtime, operator, &values, &trial) {
                    Ok(false) if passed == 0 => break,
                    Ok(ran) => passed += u64::from(ran),
                    Err(fault) => faults
                        .push(format!("{}: {fault}, in {trial:?} of {values:?}", operator.name())),
                }
            }
            (valid, compared) = (valid + u64::from(passed > 0), compared + passed);
        }
        faults.truncate(earlier + 1);
        operators += u64::from(valid > 0);
        if valid == 0 && has_rule(operator) {
            faults.push(format!("{} has no valid sample", operator.name()));
        }
    }
    println!("{compared} comparisons of {operators} operators");
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// There are many of these, and they share one rule.
fn is_pointwise(operator: &Operator) -> bool {
    matches!(operator.definition, Definition::Pointwise(_) | Definition::Foreach(_))
}

#[test]
fn every_pointwise_form_equals_loop_and_stack() {
    equals_loop_and_stack(is_pointwise, 1);
}

#[test]
fn every_other_rule_equals_loop_and_stack_without_looping() {
    equals_loop_and_stack(|operator| !is_pointwise(operator) && has_rule(operator), 3);
}

#[test]
fn so_does_an_operator_without_a_rule() {
    equals_loop_and_stack(|operator| !is_pointwise(operator) && !has_rule(operator), 1);
}
