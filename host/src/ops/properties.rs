//! Seeded calls of every operator, sound and corrupted, in random layouts.
//!
//! The dispatcher panics if a definition's results differ from its meta function's plan, so a call that
//! returns shows that the meta function agrees with it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use opdock_base::layout::Dims;

use super::{Operator, Sampler};
use crate::{DType, Device, Error, Result, Runtime, Scalar, Tensor, Value};

/// More seeds can be had with `OPDOCK_TEST_SEEDS`.
fn seeds() -> u64 {
    std::env::var("OPDOCK_TEST_SEEDS").map_or(2, |count| count.parse().unwrap())
}

/// The same elements with permuted and stretched strides, at an offset.
fn relaid(tensor: &Tensor, s: &mut Sampler<'_>) -> Result<Tensor> {
    let mut order: Vec<usize> = (0..tensor.rank()).collect();
    s.shuffle(&mut order);
    let (mut strides, mut length, offset) =
        (Dims::from_elem(0, order.len()), s.int(1..=2), s.int(0..=3));
    for dim in order {
        strides[dim] = length;
        length *= tensor.shape()[dim].max(1);
    }
    let view = Tensor::zeros(s.device, &[offset + length], tensor.dtype())?.as_strided(
        tensor.shape(),
        &strides,
        offset,
    )?;
    view.copy_(tensor).map(|()| view)
}

/// A value of the same type that its operator may not expect.
fn corrupted(value: &Value, s: &mut Sampler<'_>) -> Result<Value> {
    Ok(match value {
        Value::Number(Scalar::Bool(flag)) => (!flag).into(),
        Value::Number(Scalar::Int(integer)) => {
            s.pick(&[0, -1, -7, 2, 19, integer.wrapping_add(1), 1 << 45, i64::MAX, i64::MIN]).into()
        }
        Value::Number(_) => s.pick(&[0.0, -1.0, 1e-300, 1e300, f64::NAN, f64::INFINITY]).into(),
        Value::Text(_) => "nonsense".into(),
        Value::DType(_) => s.pick(DType::ALL).into(),
        Value::Tensor(tensor) => {
            let (mut shape, mut dtype) = (Dims::from_slice(tensor.shape()), tensor.dtype());
            let dim = s.int(0..=shape.len().max(1) as i64 - 1) as usize;
            match s.int(0..=5) {
                0 => dtype = s.pick(DType::ALL),
                1 => shape.insert(dim, s.int(0..=2)),
                2 => shape.clear(),
                3 if !shape.is_empty() => _ = shape.remove(dim),
                4 if !shape.is_empty() => shape[dim] = s.pick(&[0, 1, shape[dim] + 1]),
                _ => {}
            }
            s.tensor_of(&shape, dtype, -40.0..40.0)?.into()
        }
        Value::List(items) if !items.is_empty() => {
            let (mut items, index) = (items.clone(), s.int(0..=items.len() as i64 - 1) as usize);
            match s.int(0..=4) {
                0 => items.truncate(index),
                1 => items.push(items[index].clone()),
                _ => items[index] = corrupted(&items[index], s)?,
            }
            Value::List(items)
        }
        other => other.clone(),
    })
}

fn contents(values: &[Value]) -> Vec<Vec<u8>> {
    values.iter().flat_map(Value::tensors).map(|tensor| tensor.to_bytes().unwrap()).collect()
}

/// Whether the call succeeded, or else what is wrong with how it failed.
fn check(
    operator: &'static Operator,
    device: &Device,
    arguments: &[Value],
) -> std::result::Result<bool, String> {
    let before = contents(arguments);
    let fault = match catch_unwind(AssertUnwindSafe(|| {
        operator.call(device, arguments.to_vec(), &[])
    })) {
        Ok(Ok(_))
            if operator.mutated(arguments).next().is_some() || contents(arguments) == before =>
        {
            return Ok(true);
        }
        Ok(Ok(_)) => "changed an input".into(),
        Ok(Err(_)) if contents(arguments) != before => "failed, and changed an argument".into(),
        Ok(Err(Error::Invalid { operator: blamed, .. })) if blamed == operator.name() => {
            return Ok(false);
        }
        Ok(Err(Error::OutOfMemory { .. })) => return Ok(false),
        Ok(Err(error)) => format!("failed with: {error}"),
        Err(_) => "panicked".into(),
    };
    Err(format!("{} {fault}, given {arguments:?}", operator.name()))
}

#[test]
fn every_call_gives_what_was_planned_or_is_refused() {
    let runtime = Runtime::new();
    runtime.set_strict(true);
    let device = runtime.device(if cfg!(feature = "cpu") { "cpu" } else { "reference" }).unwrap();
    let mut faults = Vec::new();
    for (index, operator) in Operator::all().enumerate() {
        // The many derived forms share one path, so they need fewer draws than the rest.
        let draws = seeds() * if operator.samples.is_some() { 4 } else { 1 };
        let (mut succeeded, earlier) = (false, faults.len());
        for (draw, &dtype) in (0..draws).flat_map(|_| DType::ALL).enumerate() {
            let mut s = Sampler::new(&device, dtype, (index as u64) << 32 | draw as u64);
            (s.size, s.special) = (s.pick(&[16, 40]), s.flag());
            let sample = operator.sample(&mut s).unwrap();
            let mut arguments: Vec<Value> = sample
                .iter()
                .map(|value| value.map_tensors(&mut |tensor| relaid(tensor, &mut s)).unwrap())
                .collect();
            let mut outcomes = vec![check(operator, &device, &arguments)];
            succeeded |= outcomes[0] == Ok(true);
            for _ in 0..2 {
                let slot = s.int(0..=arguments.len() as i64 - 1) as usize;
                arguments[slot] = corrupted(&arguments[slot], &mut s).unwrap();
                outcomes.push(check(operator, &device, &arguments));
            }
            faults.extend(outcomes.into_iter().filter_map(|outcome| outcome.err()));
        }
        faults.truncate(earlier + 2);
        faults.extend((!succeeded).then(|| format!("{} has no valid sample", operator.name())));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn every_operator_gives_the_same_shapes_on_meta() {
    let device =
        Runtime::new().device(if cfg!(feature = "cpu") { "cpu" } else { "reference" }).unwrap();
    let layouts = |results: Vec<Value>| -> Vec<_> {
        let tensors = results.iter().flat_map(Value::tensors);
        tensors.map(|tensor| (tensor.dtype(), tensor.layout().clone())).collect()
    };
    let mut faults = Vec::new();
    for (operator, dtype) in Operator::all().flat_map(|it| [(it, DType::F32), (it, DType::I32)]) {
        let real = operator.sample(&mut Sampler::new(&device, dtype, 0)).unwrap();
        let meta = device.meta().unwrap();
        let hollow = real.iter().map(|value| {
            value
                .map_tensors(&mut |tensor| {
                    Tensor::allocate(meta, tensor.layout().clone(), tensor.dtype())
                })
                .unwrap()
        });
        let planned = operator.call(meta, hollow.collect(), &[]).map(layouts);
        match (operator.call(&device, real, &[]).map(layouts), planned) {
            (Ok(real), Ok(planned)) if real == planned => {}
            (_, Err(error)) if error.to_string().contains("depends on the data") => {}
            (Err(_), Err(_)) => {}
            (real, planned) => {
                faults.push(format!("{}: {real:?}, on meta {planned:?}", operator.name()))
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
