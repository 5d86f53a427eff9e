//! Custom operators under vmap.

use opdock_base::layout::{Dims, axis};
use opdock_base::{ensure, invalid};

use super::Function;
use super::call::{caught, check_planned, detached};
use super::catalog::{Body, Definition};
use super::function::Erased;
use crate::ops::value::map_tensors;
use crate::ops::vmap::Level;
use crate::ops::{Args, router, undone_on_failure, unless_batched};
use crate::{Error, Operator, Result, Tensor, Value};

type Hook = dyn Fn(BatchedInput) -> Result<Tensor> + Send + Sync;

/// An implementation for a whole batch, which has the operator's arguments and results with batch
/// axes added. By default each tensor gets a leading axis for each level, the outermost first, of
/// size 1 where it is not batched.
#[must_use]
pub struct Batched {
    pub(super) body: Body,
    pub(super) fake: Option<Erased>,
    pub(super) out_axes: Option<Vec<Option<i64>>>,
    pub(super) max_depth: usize,
    prepare: Box<Hook>,
}

/// One tensor of a call, for a hook that [prepares](Batched::prepare) it.
#[non_exhaustive]
pub struct BatchedInput {
    /// The name of the argument that it is, or that lists it.
    pub argument: &'static str,
    /// With its batch axis, if it has one.
    pub tensor: Tensor,
    /// Where the batch axis is, which follows the order of the dimensions in memory.
    pub axis: Option<usize>,
    /// The size of the batch.
    pub size: i64,
}

impl BatchedInput {
    /// What the default hook gives: its batch axis moved to the front, or else one of size 1 there.
    pub fn leading(self) -> Result<Tensor> {
        self.axis.map_or_else(|| self.tensor.unsqueeze(0), |axis| self.tensor.move_dim(axis, 0))
    }

    fn new(argument: &'static str, tensor: &Tensor, level: &Level) -> Result<Self> {
        let (mut tensor, mut axis) = (tensor.clone(), None);
        if tensor.has_level(level) {
            let front = tensor.reveal(level)?;
            let outer = tensor.strides().iter().take_while(|&&stride| stride > front.strides()[0]);
            let place = *axis.insert(outer.count());
            tensor = front.move_dim(0, place)?;
        }
        Ok(Self { argument, tensor, axis, size: level.size() })
    }
}

impl Batched {
    fn new(function: Erased, on_host: bool) -> Self {
        let (body, prepare) = (Body { function, on_host }, Box::new(BatchedInput::leading));
        Self { body, fake: None, out_axes: None, max_depth: 1, prepare }
    }

    /// As [`CustomOp::composite`](super::CustomOp::composite).
    pub fn composite<T>(function: impl Function<T>) -> Self {
        Self::new(function.erase(), false)
    }

    /// As [`CustomOp::closure`](super::CustomOp::closure).
    pub fn closure<T>(function: impl Function<T>) -> Self {
        Self::new(function.erase(), true)
    }

    /// Its own [fake function](super::CustomOp::fake), which it must have.
    pub fn fake<T>(self, function: impl Function<T>) -> Self {
        Self { fake: Some(function.erase()), ..self }
    }

    /// For each result of the schema, its batch axis, or `None` if it is the same for every example.
    /// By default, 0. The axes of nested levels stand together there, the outermost first.
    pub fn out_axes(self, axes: &[Option<i64>]) -> Self {
        Self { out_axes: Some(axes.to_vec()), ..self }
    }

    /// The most levels of vmap that it takes at once; by default 1. A call with more is an error.
    pub fn max_depth(self, levels: usize) -> Self {
        Self { max_depth: levels, ..self }
    }

    /// Makes each tensor what the implementation expects. It is called once for each level, the
    /// innermost first. For a mutated argument it must return a view.
    pub fn prepare(
        self,
        hook: impl Fn(BatchedInput) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { prepare: Box::new(hook), ..self }
    }

    fn prepared(
        &self,
        operator: &Operator,
        values: &[Value],
        levels: &[Level],
    ) -> Result<Vec<Value>> {
        let arguments = operator.schema.arguments.iter().zip(values).map(|(argument, value)| {
            value.map_tensors(&mut |given| {
                let tensor = levels.iter().rev().try_fold(given.clone(), |tensor, level| {
                    caught(|| (self.prepare)(BatchedInput::new(argument.name, &tensor, level)?))
                })?;
                ensure!(
                    !argument.mutated || tensor.shares_storage(given),
                    "its hook copied {}, which it mutates",
                    argument.name
                );
                tensor.check_readable().map(|()| tensor)
            })
        });
        arguments.collect()
    }

    fn run(
        &self,
        definition: &Definition,
        operator: &Operator,
        args: Args<'_>,
        levels: &[Level],
    ) -> Result<Vec<Value>> {
        let (depth, most) = (levels.len(), self.max_depth);
        ensure!(
            depth <= most,
            "vmap is nested {depth} deep, and its batched implementation takes {most}"
        );
        let args = Args { values: &self.prepared(operator, args.values, levels)?, ..args };
        operator
            .mutated(args.values)
            .try_for_each(|tensor| tensor.check_writable("an argument"))?;
        let fake = self.fake.as_ref().ok_or_else(|| invalid!("it has no batched fake function"))?;
        let metas = definition.with_unknown_sizes(fake.fake(operator, args)?);
        let results = if args.device.is_meta() {
            metas.iter().map(|meta| meta.without_data(args.device, args.values)).collect()
        } else {
            router::guard_writes(operator.mutated(args.values), || {
                // It has the batch axes before it, and so draws for each example.
                let close = |open: &mut Vec<Level>| open.retain(|level| !levels.contains(level));
                let run = || definition.run_body(&self.body, operator, args);
                detached(router::with_open_levels(close, run)?, args.values)
            })
        }?;
        check_planned(&metas, &results)?;
        let results = results.iter().enumerate().map(|(index, result)| {
            match self.out_axes.as_ref().map_or(Some(0), |axes| axes[index]) {
                Some(axis) => result.map_tensors(&mut |tensor| hidden(tensor, axis, levels)),
                None => Ok(result.clone()),
            }
        });
        results.collect()
    }
}

/// Hides the batch axes of a result. One of size 1 came from unbatched inputs, and is dropped.
fn hidden(result: &Tensor, out_axis: i64, levels: &[Level]) -> Result<Tensor> {
    let sizes: Dims = levels.iter().map(Level::size).collect();
    let misfit =
        || invalid!("its batched result ({result:?}) has no batch of {sizes:?} at axis {out_axis}");
    let rank = result.rank().checked_sub(levels.len()).ok_or_else(misfit)?;
    let dim = axis(out_axis, rank + 1).map_err(|_| misfit())? as i64;
    levels.iter().try_fold(result.clone(), |tensor, level| match tensor.size(dim)? {
        size if size == level.size() => tensor.hide(level, dim),
        1 => tensor.select(dim, 0),
        _ => Err(misfit()),
    })
}

/// By its batched implementation, or else by its composite, which may work on batched tensors as it
/// is. With neither, there is no result and nothing is written.
pub(crate) fn call(
    operator: &'static Operator,
    args: Args<'_>,
    levels: &[Level],
) -> Result<Option<Vec<Value>>> {
    let definition = args.device.catalog().definition(operator)?;
    operator.check_arguments(args)?;
    operator.mutated(args.values).try_for_each(|target| target.check_holds(levels))?;
    let metas = definition.fake.as_ref().map(|_| definition.metas(operator, args)).transpose()?;
    let results = match (&definition.batched, &definition.body) {
        _ if definition.check_device(args.device).is_err() => return Ok(None),
        (Some(batched), _) => batched.run(&definition, operator, args, levels)?,
        _ if args.device.is_meta() && metas.is_some() => {
            let one =
                metas.iter().flatten().map(|meta| meta.without_data(args.device, args.values));
            map_tensors(&one.collect::<Result<Vec<_>>>()?, |one| {
                Tensor::allocate_batch(args.device, one.layout().clone(), one.dtype(), levels)
            })?
        }
        (None, Some(Body { function, on_host: false })) => {
            let run = || function.invoke(operator, args, "the implementation");
            let results = match undone_on_failure(operator, args.values, run) {
                // The driver's kernel for one example keeps it on the device.
                Err(Error::Strict { .. }) if args.device.claim(operator.kernel).is_some() => None,
                results => unless_batched(results)?,
            };
            let Some(results) = results else { return Ok(None) };
            detached(results, args.values)?
        }
        _ => return Ok(None),
    };
    metas.map_or(Ok(()), |metas| check_planned(&metas, &results)).map(|()| Some(results))
}
