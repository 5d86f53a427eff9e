//! Calls that have a batched tensor among their arguments.
//!
//! A view needs no rule, and pointwise operators share one. Any other call is validated as one
//! example's, and then offered to the rules in its operator's entry. A rule takes only the
//! innermost level, and the calls that it makes take the others. What no rule takes is a loop.

pub(super) mod along;
mod composite;
pub(super) mod leading;
mod lists;
mod looped;
pub(super) mod products;
mod random;
#[cfg(test)]
mod tests;

pub(super) use composite::defined;
pub(super) use lists::call as foreach;
pub(crate) use looped::undone_on_failure;
pub(super) use random::call as draw;

use opdock_base::layout::Layout;

use super::table::Definition;
use super::{Args, Operator, OutputMeta, Plan};
use crate::ops::vmap::{self, Level};
use crate::{DType, Error, Result, Tensor, Value, custom};

/// A valid call, and the innermost level of its tensors.
#[derive(Clone, Copy)]
pub(super) struct BatchedCall<'a> {
    operator: &'static Operator,
    args: Args<'a>,
    level: &'a Level,
    /// Of one example.
    metas: &'a [OutputMeta],
}

/// Gives the results, in any strides and perhaps a wider dtype, or declines having written nothing.
pub(super) type BatchingRule = fn(BatchedCall<'_>) -> Result<Option<Vec<Value>>>;

#[cold]
pub(super) fn call(operator: &'static Operator, args: Args<'_>) -> Result<Vec<Value>> {
    let route = || {
        let levels = vmap::levels(args.values.iter().flat_map(Value::tensors))?;
        let ruled = match operator.definition {
            Definition::View(_) | Definition::Pointwise(_) => Some(operator.run(args)?),
            Definition::Foreach(_) => unless_batched(operator.run(args))?,
            Definition::Custom => {
                operator.scoped(args.device, || custom::batched(operator, args, &levels))?
            }
            Definition::Planned(meta_fn) | Definition::InPlace(meta_fn) => {
                operator.check_arguments(args)?;
                operator.mutated(args.values).try_for_each(|target| target.check_holds(&levels))?;
                by_rule(operator, args, meta_fn(args)?, &levels)?
            }
        };
        if let Some(results) = ruled {
            return Ok(results);
        }
        operator.mutated(args.values).try_for_each(|target| target.check_holds(&levels))?;
        looped::call(operator, args, levels.last().expect("some tensor is batched"))
    };
    route().map_err(|error| error.in_operator(operator.name()))
}

/// There is none if code that is written for one example did what a batch cannot.
pub(crate) fn unless_batched<T>(result: Result<T>) -> Result<Option<T>> {
    if matches!(result, Err(Error::Batched { .. })) { Ok(None) } else { result.map(Some) }
}

fn by_rule(
    operator: &'static Operator,
    args: Args<'_>,
    plan: Plan<'_>,
    levels: &[Level],
) -> Result<Option<Vec<Value>>> {
    let (metas, device) = (&plan.metas[..], plan.device.unwrap_or(args.device));
    let Some(level) = levels.last().filter(|_| !metas.iter().any(OutputMeta::is_dynamic)) else {
        return Ok(None);
    };
    let call = BatchedCall { operator, args, level, metas };
    let on_meta = device.is_meta() && args.device.is_meta();
    for rule in if on_meta { &[without_data as BatchingRule] } else { operator.batching } {
        if let Some(results) = rule(call)? {
            let conformed =
                metas.iter().zip(results).map(|(meta, it)| call.conform(meta, it, levels));
            return conformed.collect::<Result<_>>().map(Some);
        }
    }
    Ok(None)
}

/// The one rule of the device `meta`, where a loop would only waste time.
fn without_data(BatchedCall { args, metas, .. }: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let results = metas.iter().map(|meta| meta.without_data(args.device, args.values));
    results.collect::<Result<_>>().map(Some)
}

impl<'a> BatchedCall<'a> {
    fn tensors(self) -> impl Iterator<Item = &'a Tensor> {
        self.args.values.iter().flat_map(Value::tensors)
    }

    /// The index of the argument with one of those names.
    fn slot(self, names: &[&str]) -> Option<usize> {
        self.operator.schema.arguments.iter().position(|argument| names.contains(&argument.name))
    }

    /// Its arguments with each tensor replaced, given the name of the argument that holds it.
    fn arguments(self, map: impl Fn(&str, &Tensor) -> Result<Tensor>) -> Result<Vec<Value>> {
        let arguments = self.operator.schema.arguments.iter().zip(self.args.values);
        arguments.map(|(it, value)| value.map_tensors(&mut |tensor| map(it.name, tensor))).collect()
    }

    /// Calls the operator on arguments without the level, such that each result and mutated
    /// argument holds its examples one after another.
    fn run(self, values: Vec<Value>) -> Result<Option<Vec<Value>>> {
        let results = self.operator.call(self.args.device, values.clone(), &[])?;
        let mutated = self.operator.mutated(self.args.values).zip(self.operator.mutated(&values));
        for (target, given) in mutated.filter(|(target, given)| !target.shares_storage(given)) {
            target.copy_(&self.split(given, target.shape())?)?;
        }
        let results = self.metas.iter().zip(results).map(|(meta, result)| match (meta, &result) {
            (OutputMeta::Tensor { layout, .. }, Value::Tensor(tensor)) if !self.is_in_place() => {
                self.split(tensor, layout.shape()).map(Value::Tensor)
            }
            _ => Ok(result),
        });
        results.collect::<Result<_>>().map(Some)
    }

    /// The examples of that shape that a tensor holds one after another.
    fn split(self, tensor: &Tensor, shape: &[i64]) -> Result<Tensor> {
        tensor.reshape(&[&[self.level.size()], shape].concat())?.hide(self.level, 0)
    }

    /// Whether its one result is its first argument, though its rule plans a new tensor.
    fn is_in_place(self) -> bool {
        matches!(self.operator.definition, Definition::InPlace(_))
    }

    /// Makes a rule's result what one example's call promises.
    fn conform(self, meta: &OutputMeta, result: Value, levels: &[Level]) -> Result<Value> {
        match (meta, result) {
            _ if self.is_in_place() => Ok(self.args.values[0].clone()),
            (&OutputMeta::Argument(index), _) => Ok(self.args.values[index].clone()),
            (OutputMeta::Tensor { layout, dtype }, Value::Tensor(tensor)) => {
                self.conform_tensor(tensor, layout, *dtype, levels).map(Value::Tensor)
            }
            (OutputMeta::List(metas), Value::List(items)) => metas
                .iter()
                .zip(items)
                .map(|(meta, item)| self.conform(meta, item, levels))
                .collect(),
            _ => Ok(Value::None),
        }
    }

    fn conform_tensor(
        self,
        tensor: Tensor,
        layout: &Layout,
        dtype: DType,
        levels: &[Level],
    ) -> Result<Tensor> {
        assert_eq!(tensor.shape(), layout.shape(), "{:?} gives what it plans", self.operator);
        let mut strides = tensor.shape().iter().zip(tensor.strides().iter().zip(layout.strides()));
        if tensor.dtype() == dtype
            && strides.all(|(&extent, (own, planned))| extent == 1 || own == planned)
            && tensor.levels().eq(levels)
            && !tensor.whole_batch()?.layout().overlaps_itself()
            && !self.tensors().any(|argument| argument.shares_storage(&tensor))
        {
            return Ok(tensor);
        }
        let copy = Tensor::allocate_batch(tensor.device(), layout.clone(), dtype, levels)?;
        copy.copy_(&tensor).map(|()| copy)
    }
}
