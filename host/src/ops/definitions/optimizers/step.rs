//! What all fused optimizers share: their lists, loss scaling, and one launch.

use opdock_base::ensure;
use opdock_base::program::{Compiled, Expr, Graph, Store};
use opdock_base::promote::DTypes;
use opdock_plugin::DType;
use opdock_plugin::program::InputKind;
use smallvec::SmallVec;

use crate::ops::foreach::{at_entry, list_length, sample_shapes};
use crate::ops::router::{Launches, check_overlaps};
use crate::ops::value::read;
use crate::ops::{Args, Plan, Sampler};
use crate::{Result, Scalar, Tensor, Value};

/// One element, before the step.
pub(super) struct Before<'g> {
    pub(super) param: Expr<'g>,
    /// Unscaled, and negated if the step maximizes.
    pub(super) grad: Expr<'g>,
    /// Those that are in use.
    pub(super) states: Vec<Expr<'g>>,
    /// The number of this step, from 1.
    pub(super) count: Expr<'g>,
    pub(super) rate: Expr<'g>,
}

/// One element, after the step.
pub(super) struct After<'g> {
    pub(super) param: Expr<'g>,
    pub(super) states: Vec<Expr<'g>>,
}

/// The tensors of a call, in the order in which its programs declare their inputs.
struct Operands<'a> {
    /// The parameters, the gradients, and the states in use.
    lists: Vec<(&'static str, &'a [Value])>,
    counts: Option<&'a [Value]>,
    rate: &'a Value,
    grad_scale: Option<&'a Tensor>,
    found_inf: Option<&'a Tensor>,
}

type Entry<'a> = SmallVec<[&'a Tensor; 9]>;

/// Plans a call whose arguments are the parameters, the gradients, each of `states` (a name, and
/// whether it is in use), the step counts if it `counts`, and lastly the two of loss scaling.
pub(super) fn plan<'a>(
    args: Args<'a>,
    states: &[(&'static str, bool)],
    counts: bool,
    rate: &'a Value,
    maximize: bool,
    update: impl for<'g> Fn(&Before<'g>) -> After<'g>,
) -> Result<Plan<'a>> {
    let mut lists = vec![("self", args.values[0].items()), ("grads", args.values[1].items())];
    for (&(name, used), list) in states.iter().zip(&args.values[2..]) {
        ensure!(
            used || list.items().is_empty(),
            "{name} must be empty, since this step has no use for it"
        );
        lists.extend(used.then_some((name, list.items())));
    }
    let last = args.values.len() - 1;
    let counts = counts.then(|| args.values[2 + states.len()].items());
    let operands = Operands {
        lists,
        counts,
        rate,
        grad_scale: read(args.values, last - 1)?,
        found_inf: read(args.values, last)?,
    };
    let lengths =
        operands.lists.iter().copied().chain(counts.map(|counts| ("state_steps", counts)));
    let length = list_length(lengths.map(|(name, list)| (name, list.len())))?;

    // Entries whose parameter and count have the same dtypes share a program.
    let mut programs: Vec<([DType; 2], Compiled)> = Vec::new();
    let mut entries = Vec::with_capacity(length);
    for index in 0..length {
        let entry = operands.entry(index).map_err(at_entry(index))?;
        let key = [
            entry[0].dtype(),
            entry[if counts.is_some() { operands.lists.len() } else { 0 }].dtype(),
        ];
        let known = programs.iter().position(|(known, _)| *known == key);
        if known.is_none() {
            programs.push((key, operands.trace(&entry, maximize, &update)?));
        }
        let program = known.unwrap_or(programs.len() - 1);
        let compiled = &programs[program].1;
        let written = operands.written().map(|list| entry[list]);
        let read = compiled.inputs.iter().map(|&input| entry[input]);
        let may_alias = check_overlaps(read, written).map_err(at_entry(index))?;
        entries.push((entry, program, may_alias));
    }
    Ok(Plan::new([], move || {
        let mut launches = Launches::new(length);
        for (entry, program, may_alias) in entries.iter().filter(|it| it.0[0].numel() > 0) {
            let compiled = &programs[*program].1;
            let list = launches.on(entry[0].device()).updates(*may_alias);
            let group = list.push(&compiled.program, entry[0].shape());
            let places = compiled.inputs.iter().copied().chain(operands.written());
            group.operands.reserve_exact(entry.len() + operands.lists.len());
            group.operands.extend(places.map(|place| entry[place].into()));
            group.scalars.extend_from_slice(&compiled.scalars);
        }
        launches.run()
    }))
}

impl<'a> Operands<'a> {
    /// The lists that a step writes. Unscaled gradients are written back, as in ATen.
    fn written(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.lists.len()).filter(|&list| list != 1 || self.grad_scale.is_some())
    }

    fn entry(&self, index: usize) -> Result<Entry<'a>> {
        let mut entry: Entry<'a> =
            self.lists.iter().flat_map(|(_, list)| list[index].as_tensor()).collect();
        let param = entry[0];
        DTypes::FLOATS.check(param.dtype(), "self")?;
        for (tensor, (name, _)) in entry.iter().zip(&self.lists).skip(1) {
            let alike = tensor.device() == param.device()
                && tensor.dtype() == param.dtype()
                && tensor.shape().iter().eq(param.shape());
            ensure!(alike, "{name} ({tensor:?}) differs from self ({param:?})");
        }
        let count = self.counts.and_then(|counts| counts[index].as_tensor());
        let singles = [
            ("state_steps", count),
            ("lr", self.rate.as_tensor()),
            ("grad_scale", self.grad_scale),
            ("found_inf", self.found_inf),
        ];
        for (name, single) in singles {
            if let Some(single) = single {
                let fits = single.numel() == 1 && single.device() == param.device();
                ensure!(fits, "{name} ({single:?}) must be one element on {}", param.device());
                entry.push(single);
            }
        }
        Ok(entry)
    }

    fn trace(
        &self,
        entry: &Entry<'_>,
        maximize: bool,
        update: impl for<'g> Fn(&Before<'g>) -> After<'g>,
    ) -> Result<Compiled> {
        let (graph, dtype) = (Graph::default(), entry[0].dtype());
        let ty = dtype.loads_as();
        let old: Vec<Expr<'_>> =
            self.lists.iter().map(|_| graph.input(InputKind::Tensor, dtype)).collect();
        let mut singles = entry[old.len()..]
            .iter()
            .map(|single| graph.input(InputKind::Uniform, single.dtype()).cast(ty));
        let mut single = |present: bool| present.then(|| singles.next()).flatten();
        let count =
            single(self.counts.is_some()).unwrap_or_else(|| graph.constant(Scalar::Int(1), ty));
        let rate = match self.rate {
            Value::Number(rate) => graph.scalar(*rate, ty),
            _ => single(true).unwrap_or(count),
        };
        let unscaled = single(self.grad_scale.is_some()).map_or(old[1], |scale| old[1] / scale);
        let skipped = single(self.found_inf.is_some()).map(|found| found.eq(1));

        let grad = if maximize { unscaled * -1.0 } else { unscaled };
        let After { param, states } =
            update(&Before { param: old[0], grad, states: old[2..].to_vec(), count, rate });
        let new: Vec<Expr<'_>> = [param, unscaled].into_iter().chain(states).collect();
        let kept =
            |list: usize| skipped.map_or(new[list], |skipped| skipped.select(old[list], new[list]));
        graph.finish(&self.written().map(|list| Store::new(kept(list), dtype)).collect::<Vec<_>>())
    }
}

/// A sample call, of which `options` draws the part between the lists and loss scaling.
pub(super) fn sample(
    s: &mut Sampler<'_>,
    states: &[bool],
    counts: bool,
    tensor_rate: bool,
    options: impl FnOnce(&mut Sampler<'_>, Value) -> Vec<Value>,
) -> Result<Vec<Value>> {
    let shapes = sample_shapes(s);
    let mut arguments = Vec::new();
    let ranges = [Some(-4.0..4.0), Some(-4.0..4.0)]
        .into_iter()
        .chain(states.iter().map(|used| used.then_some(0.1..4.0)));
    for range in ranges {
        let list =
            range.iter().flat_map(|range| shapes.iter().map(move |shape| (shape, range.clone())));
        arguments
            .push(list.map(|(shape, range)| s.tensor_in(shape, range)).collect::<Result<Value>>()?);
    }
    if counts {
        arguments.push(
            shapes
                .iter()
                .map(|_| s.filled(&[], DType::F32, |s| s.int(1..=40).into()))
                .collect::<Result<Value>>()?,
        );
    }
    let rate = if tensor_rate {
        s.tensor_of(&[], DType::F32, 0.01..0.5)?.into()
    } else {
        s.real(0.01..0.5).into()
    };
    arguments.extend(options(s, rate));
    arguments.push(s.maybe(|s| s.tensor_of(&[], DType::F32, 0.5..8.0))?.into());
    arguments.push(s.maybe(|s| s.filled(&[], DType::F32, |s| s.flag().into()))?.into());
    Ok(arguments)
}
