//! The `_foreach_` forms of pointwise operators. Each means the loop over its entries, in order.

use opdock_base::layout::Dims;
use opdock_base::{ensure, invalid, or_declined};
use smallvec::SmallVec;

use super::pointwise::{Checked, Entry, Role, Term};
use super::schema::{Argument, Kind, Schema};
use super::table::Definition;
use super::{Args, Bound, Operator, OutputMeta, Sampler, Table, batching};
use crate::ops::router::{self, Launches, Route, native};
use crate::ops::vmap;
use crate::{Result, Tensor, Value};

/// ATen's names for the arguments of an operator's `_foreach_` forms.
#[derive(Clone, Copy)]
pub(super) struct Naming {
    /// The lists of tensors, where they differ from the operands' own names.
    pub(super) lists: &'static [&'static str],
    /// The last operand as one number, and as a list of them.
    pub(super) number: &'static str,
    pub(super) numbers: &'static str,
    /// There is also a form in which `self` is a number.
    pub(super) number_first: bool,
}

impl Naming {
    pub(super) const DEFAULT: Self =
        Self { lists: &[], number: "scalar", numbers: "scalars", number_first: false };
}

/// Enters the forms that follow from an operator's arguments. Its last operand, or else a scale
/// factor named `value` after several, can be given in four ways.
pub(super) fn define(table: &mut Table, entry: &'static Entry) {
    let (arguments, naming) = (&entry.schema.arguments, entry.foreach);
    let tensors = arguments.iter().take_while(|argument| argument.kind == Kind::Tensor).count();
    let has_self = table.custom || arguments[0].name == "self";
    if !has_self || arguments[..tensors].iter().any(Argument::is_optional) {
        return;
    }
    let listed = |slot: usize| {
        arguments[slot].retyped(naming.lists.get(slot).unwrap_or(&arguments[slot].name), "Tensor[]")
    };
    let lists = |count: usize| (0..count).map(listed);
    let rest = || arguments[tensors..].iter().cloned();
    let required = || rest().filter(|argument| argument.default().is_none());
    let (last, mut forms): (_, Vec<(&str, Vec<Argument>)>) = (&arguments[tensors - 1], Vec::new());
    if let ([value], 3..) = (&arguments[tensors..], tensors) {
        forms.push((".Scalar", lists(tensors).chain([value.positional()]).collect()));
        for (overload, ty) in [(".ScalarList", "Scalar[]"), (".Tensor", "Tensor")] {
            forms.push((
                overload,
                lists(tensors).chain([value.positional().retyped(naming.numbers, ty)]).collect(),
            ));
        }
    } else if tensors == 1 || entry.roles[..tensors] != vec![Role::Operand; tensors] {
        forms.push(("", lists(tensors).chain(rest()).collect()));
    } else {
        forms.push((".List", lists(tensors).chain(rest()).collect()));
        forms.push((
            ".Scalar",
            lists(tensors - 1)
                .chain([last.retyped(naming.number, "Scalar")])
                .chain(required())
                .collect(),
        ));
        forms.push((
            ".ScalarList",
            lists(tensors - 1)
                .chain([last.retyped(naming.numbers, "Scalar[]")])
                .chain(required())
                .collect(),
        ));
        forms.push((".Tensor", lists(tensors - 1).chain([last.clone()]).chain(rest()).collect()));
        if naming.number_first {
            forms.push((
                ".ScalarAndTensor",
                vec![arguments[0].retyped("self", "Scalar"), listed(1)],
            ));
        }
    }
    for (overload, arguments) in forms {
        let base = entry.schema.split_name().0;
        let (namespace, base) = base.split_at(base.rfind(':').map_or(0, |colon| colon + 1));
        let name = &*format!("{namespace}_foreach_{base}{overload}").leak();
        let schema = Schema { name, arguments, returns: "Tensor[]" };
        let in_place = schema.arguments[0].list.map(|_| schema.in_place(None));
        for schema in [schema].into_iter().chain(in_place) {
            let kernel = table.add_kernel(schema.name);
            table.insert(schema, Definition::Foreach(entry), kernel, None, Bound::Propagated);
        }
    }
}

/// The common length of a call's lists, none of which is empty.
pub(super) fn list_length<'a>(lists: impl IntoIterator<Item = (&'a str, usize)>) -> Result<usize> {
    let mut lists = lists.into_iter();
    let (first, length) = lists.next().unwrap_or(("self", 0));
    ensure!(length > 0, "{first} is an empty list");
    for (name, own) in lists {
        ensure!(own == length, "{name} has {own} entries, but {first} has {length}");
    }
    Ok(length)
}

/// Says which entry of a list is at fault.
pub(super) fn at_entry(index: usize) -> impl Fn(crate::Error) -> crate::Error {
    move |error| match error {
        crate::Error::Invalid { reason, .. } => invalid!("entry {index}: {reason}"),
        other => other,
    }
}

pub(super) fn call(
    operator: &'static Operator,
    entry: &Entry,
    args: Args<'_>,
) -> Result<Vec<Value>> {
    let mut read_numbers = None;
    for ((argument, value), role) in
        operator.schema.arguments.iter().zip(args.values).zip(&entry.roles)
    {
        if let Value::Tensor(tensor) = value {
            let rank = usize::from(*role == Role::Parameter);
            ensure!(tensor.rank() == rank, "{} ({tensor:?}) must have rank {rank}", argument.name);
            let read = || match tensor.device().is_meta() {
                true => Ok(vec![
                    1.into();
                    tensor.numel().min(args.values[0].items().len() as i64 + 1)
                        as usize
                ]),
                false => tensor.peek(),
            };
            read_numbers = (rank == 1).then(read).transpose()?.map(Value::from);
        }
    }
    let mut columns: SmallVec<[&Value; 4]> = args.values.iter().collect();
    if let (Some(numbers), Some(last)) = (&read_numbers, columns.last_mut()) {
        *last = numbers;
    }
    let lists = operator
        .schema
        .arguments
        .iter()
        .zip(&columns)
        .filter(|(_, column)| matches!(column, Value::List(_)));
    let count = list_length(lists.map(|(argument, list)| (argument.name, list.items().len())))?;
    let list = List { entry, columns: &columns, in_place: operator.is_in_place() };
    if vmap::is_batched(args.values) {
        return batching::foreach(&list, count);
    }

    let (mut calls, mut results) = (Vec::with_capacity(count), Vec::new());
    let mut terms = list.terms();
    for index in 0..count {
        list.load(index, &mut terms);
        let checked = match terms[0].tensor().filter(|_| list.in_place) {
            Some(target) => Checked::in_place(entry, target, &terms),
            None => Checked::out_of_place(entry, &terms).map(|(checked, output)| {
                results.push(Value::Tensor(output));
                checked
            }),
        };
        calls.push(checked.map_err(at_entry(index))?);
    }

    let outputs = if list.in_place { args.values[0].items() } else { &results };
    let natively = router::guard_writes(operator.mutated(args.values), || {
        match list.run_native(operator, args, &calls, outputs)? {
            None => list.run(&calls, outputs).map(|()| None),
            results => Ok(results),
        }
    })?;
    Ok(natively
        .unwrap_or_else(|| if list.in_place { Vec::new() } else { vec![Value::List(results)] }))
}

/// The arguments of a call, each a list or the same for every entry.
pub(super) struct List<'a> {
    pub(super) entry: &'a Entry,
    pub(super) columns: &'a [&'a Value],
    pub(super) in_place: bool,
}

type Terms<'a> = SmallVec<[Term<'a>; 4]>;

impl<'a> List<'a> {
    /// The arguments that every entry shares.
    pub(super) fn terms(&self) -> Terms<'a> {
        self.columns.iter().map(|&column| column.into()).collect()
    }

    /// Completes them for one entry.
    #[inline]
    pub(super) fn load(&self, index: usize, terms: &mut Terms<'a>) {
        for (term, column) in terms.iter_mut().zip(self.columns) {
            if let Value::List(items) = column {
                *term = (&items[index]).into();
            }
        }
    }

    /// With the driver's kernel for the whole list, which gets only tensors of one dtype and, in
    /// each entry, of one shape.
    fn run_native(
        &self,
        operator: &Operator,
        args: Args<'_>,
        calls: &[Checked],
        outputs: &[Value],
    ) -> Result<Option<Vec<Value>>> {
        let dtype = calls[0].signature.result;
        let Some(claim) = args.device.claim(operator.kernel).filter(|claim| claim.takes(dtype))
        else {
            return Ok(None);
        };
        let outputs = outputs.iter().flat_map(Value::tensors);
        let lists = self.columns.iter().filter(|column| matches!(column, Value::List(_)));
        let alike = lists
            .flat_map(|list| list.tensors().zip(outputs.clone()))
            .all(|(input, output)| input.shape() == output.shape());
        let mut tensors = args.values.iter().flat_map(Value::tensors).chain(outputs.clone());
        if !alike
            || !tensors.all(|tensor| tensor.dtype() == dtype)
            || calls.iter().any(|call| call.signature.result != dtype)
        {
            return Ok(None);
        }
        let planned =
            outputs.map(|output| OutputMeta::Tensor { layout: output.layout().clone(), dtype });
        let metas =
            if self.in_place { Vec::new() } else { vec![OutputMeta::List(planned.collect())] };
        let results =
            native::run((args.device, claim), operator, self.in_place, args.values, &metas);
        let results = or_declined(results)?.ok();
        let conform = |results: Vec<Value>| {
            metas
                .iter()
                .zip(results)
                .map(|(meta, result)| meta.conform(result, &|_| false))
                .collect()
        };
        results.map(|results| router::unnoted(|| conform(results))).transpose()
    }

    pub(super) fn run(&self, calls: &[Checked], outputs: &[Value]) -> Result<()> {
        let entries = || calls.iter().zip(outputs.iter().filter_map(Value::as_tensor)).enumerate();
        let (mut terms, mut one_by_one, caller) = (self.terms(), false, &router::caller());
        for (_, (call, output)) in entries() {
            let executor = output.device().queue().executor();
            let only_kernel = call.claim(self.entry, output).is_some()
                && or_declined(executor.check_runs(caller, &call.signature.program))?.is_err();
            one_by_one |= call.irregular || only_kernel;
        }
        if one_by_one {
            for (_, (call, output)) in entries().filter(|(_, (_, output))| output.numel() > 0) {
                let (executor, program) = (output.device().flush(), &call.signature.program);
                if call.claim(self.entry, output).is_none() {
                    executor.prepare(caller, program)?;
                }
            }
            router::note(Route::Composite);
            return entries().try_for_each(|(index, (call, output))| {
                self.load(index, &mut terms);
                call.run(self.entry, &terms, output)
            });
        }
        let mut launches = Launches::new(calls.len());
        for (index, (call, output)) in entries().filter(|(_, (_, output))| output.numel() > 0) {
            self.load(index, &mut terms);
            let list = launches.on(output.device());
            if self.in_place {
                list.updates(call.may_alias);
            }
            call.bind(
                self.entry,
                &terms,
                output,
                list.push(&call.signature.program, output.shape()),
            );
        }
        launches.run()
    }
}

/// The shapes of a sample list. In a long one the first two are long, and any later may be empty.
pub(super) fn sample_shapes(s: &mut Sampler<'_>) -> Vec<Dims> {
    let (count, long) = (s.int(1..=4), s.long);
    let shape = |index| match index {
        0 | 1 if long => s.shape(1..=3),
        1.. if s.int(0..=7) == 0 => Dims::from_slice(&[0]),
        _ => s.shape(0..=3),
    };
    (0..count).map(shape).collect()
}

pub(super) fn sample(
    operator: &Operator,
    entry: &Entry,
    s: &mut Sampler<'_>,
) -> Result<Vec<Value>> {
    let shapes = sample_shapes(s);
    let arguments = operator.schema.arguments.iter().enumerate().map(|(slot, argument)| {
        match (argument.list, argument.kind) {
            (Some(_), kind) => {
                shapes.iter().map(|shape| entry.sample(slot, kind, shape, s)).collect()
            }
            (None, Kind::Tensor) if entry.roles[slot] == Role::Parameter => {
                s.tensor_in(&[shapes.len() as i64], -4.0..4.0).map(Tensor::into)
            }
            (None, kind) => entry.sample(slot, kind, &[], s),
        }
    });
    arguments.collect()
}
