//! Compares an operator under vmap with the loop that defines it, for opcheck and the tests.

use super::{Randomness, vmap_list_with};
use crate::ops::value::map_tensors;
use crate::{DType, Device, Operator, Result, Scalar, Tensor, Value};

/// One way to batch a call.
#[derive(Debug)]
pub(crate) struct Trial {
    /// For each level, outermost first: its size, and whether each tensor of the call has it.
    pub(crate) levels: Vec<(i64, Vec<bool>)>,
    /// Of every input and output, modulo its rank.
    pub(crate) axis: i64,
}

/// Its results, and then the tensors that it mutates.
pub(crate) fn effects(
    operator: &'static Operator,
    device: &Device,
    values: &[Value],
) -> Result<Vec<Tensor>> {
    let results = operator.call(device, values.to_vec(), &[])?;
    Ok(results.iter().flat_map(Value::tensors).chain(operator.mutated(values)).cloned().collect())
}

impl Trial {
    /// For each tensor of a call, whether it is mutated or is one of those `chosen` by index.
    pub(crate) fn mask(
        operator: &Operator,
        values: &[Value],
        chosen: impl Fn(usize) -> bool,
    ) -> Vec<bool> {
        let arguments = operator.schema.arguments.iter().zip(values);
        let mutated =
            arguments.flat_map(|(argument, value)| value.tensors().map(|_| argument.mutated));
        mutated.enumerate().map(|(index, mutated)| mutated || chosen(index)).collect()
    }

    /// The [`effects`] of the loop, and those of vmap, on batches that are made from `values`.
    pub(crate) fn run(
        &self,
        operator: &'static Operator,
        device: &Device,
        values: &[Value],
    ) -> Result<[Result<Vec<Tensor>>; 2]> {
        let mut batches: Vec<Tensor> = values.iter().flat_map(Value::tensors).cloned().collect();
        for (size, mask) in self.levels.iter().rev() {
            for (batch, _) in batches.iter_mut().zip(mask).filter(|(_, batched)| **batched) {
                *batch = self.stack(&variants(batch, *size)?)?;
            }
        }
        let call = |tensors: Vec<Tensor>| {
            let mut tensors = tensors.into_iter();
            let values = map_tensors(values, |same| Ok(tensors.next().unwrap_or(same.clone())))?;
            effects(operator, device, &values)
        };
        let copies = batches.iter().map(Tensor::duplicate).collect::<Result<_>>()?;
        Ok([self.looped(0, copies, &call), self.mapped(0, batches, &call)])
    }

    fn axis_in(&self, rank: usize) -> i64 {
        self.axis % rank as i64
    }

    fn stack(&self, parts: &[Tensor]) -> Result<Tensor> {
        Tensor::stack(parts, self.axis_in(parts[0].rank() + 1))
    }

    fn looped(
        &self,
        depth: usize,
        tensors: Vec<Tensor>,
        call: &Example<'_>,
    ) -> Result<Vec<Tensor>> {
        let Some((size, mask)) = self.levels.get(depth) else { return call(tensors) };
        let example = |index| {
            let parts = tensors.iter().zip(mask).map(|(tensor, &batched)| match batched {
                true => tensor.select(self.axis_in(tensor.rank()), index),
                false => Ok(tensor.clone()),
            });
            self.looped(depth + 1, parts.collect::<Result<_>>()?, call)
        };
        let examples = (0..*size).map(example).collect::<Result<Vec<_>>>()?;
        let column = |at: usize| examples.iter().map(|row| row[at].clone()).collect::<Vec<_>>();
        (0..examples[0].len()).map(|at| Tensor::stack(&column(at), self.out_axis())).collect()
    }

    fn mapped(
        &self,
        depth: usize,
        tensors: Vec<Tensor>,
        call: &Example<'_>,
    ) -> Result<Vec<Tensor>> {
        let Some((_, mask)) = self.levels.get(depth) else { return call(tensors) };
        let inputs = tensors.iter().zip(mask);
        let inputs =
            inputs.map(|(tensor, &batched)| (tensor, batched.then(|| self.axis_in(tensor.rank()))));
        let inputs: Vec<_> = inputs.collect();
        vmap_list_with(Randomness::Different, &inputs, &[self.out_axis()], |tensors| {
            self.mapped(depth + 1, tensors, call)
        })
    }

    /// The first or the last, which a tensor of any rank has.
    fn out_axis(&self) -> i64 {
        -(self.axis % 2)
    }
}

type Example<'a> = dyn Fn(Vec<Tensor>) -> Result<Vec<Tensor>> + 'a;

/// Tensors that differ from one another, yet are likely to be valid where this one is: its elements
/// are rotated, and floats shrunk a little.
fn variants(tensor: &Tensor, count: i64) -> Result<Vec<Tensor>> {
    let mut elements = tensor.to_scalars()?;
    let variant = |_| {
        let variant =
            Tensor::from_scalars(tensor.device(), &elements, tensor.shape(), tensor.dtype());
        let step = elements.len().min(1);
        elements.rotate_left(step);
        for element in &mut elements {
            if let Scalar::Float(real) = element {
                *real *= 0.875;
            }
        }
        variant
    };
    (0..count).map(variant).collect()
}

/// The first way in which tensors differ from those expected, beyond rounding unless `exact`.
pub(crate) fn difference(
    got: &[Tensor],
    expected: &[Tensor],
    exact: bool,
) -> Result<Option<String>> {
    if got.len() != expected.len() {
        return Ok(Some(format!("there are {} tensors, not {}", got.len(), expected.len())));
    }
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        if (got.shape(), got.dtype()) != (expected.shape(), expected.dtype()) {
            return Ok(Some(format!("tensor {index} is {got:?}, not {expected:?}")));
        }
        let tolerance = match got.dtype() {
            DType::F64 if !exact => 1e-10,
            DType::F32 if !exact => 1e-5,
            DType::F16 if !exact => 4e-3,
            DType::BF16 if !exact => 3e-2,
            _ => 0.0,
        };
        let (got, expected) = (got.to_scalars()?, expected.to_scalars()?);
        // A sum that cancels is as inexact as its terms, for which the typical element stands.
        let sizes = expected.iter().map(|number| number.to_f64().abs());
        let typical = sizes.filter(|size| size.is_finite()).sum::<f64>() / expected.len() as f64;
        let agree = |(a, b): (&Scalar, &Scalar)| match (*a, *b) {
            (Scalar::Float(a), Scalar::Float(b)) => {
                let near = b.is_finite() && (a - b).abs() <= tolerance * (b.abs() + typical);
                a == b || near || (a.is_nan() && b.is_nan())
            }
            (a, b) => a.to_i64() == b.to_i64(),
        };
        if let Some(at) = got.iter().zip(&expected).position(|pair| !agree(pair)) {
            let (got, expected) = (got[at], expected[at]);
            return Ok(Some(format!("element {at} of tensor {index} is {got}, not {expected}")));
        }
    }
    Ok(None)
}
