//! Describes a real launch as calls of a case.

use opdock_exec::{Group, KernelOperands, Work};
use opdock_plugin::program::{InputKind, Opcode, Program};

use super::case::{self, Argument, Call, Code, Operand, View, kept_shape, number, per_row_outputs};
use crate::internal::testing::{self, Use, plain};
use crate::{DType, Operator, Value};

/// Of a list or a launch with many entries, this many are checked at a time.
const ENTRIES: usize = 3;

/// A call, each of whose views has the index of its real one for a storage.
pub(super) struct Captured {
    pub(super) call: Call,
    pub(super) views: Vec<opdock_exec::View>,
}

/// One call for each entry that is to be checked, of which `turn` chooses some. There is none for a
/// kernel without a definition, or one that sizes its own results.
pub(super) fn calls(work: Work<'_, '_>, turn: u64) -> Vec<Captured> {
    let chosen = |count: usize| {
        let some = [0, count.max(1) - 1].into_iter();
        let mut random = fastrand::Rng::with_seed(turn);
        let others = std::iter::repeat_with(move || random.usize(..count.max(1)));
        std::collections::BTreeSet::from_iter(some.chain(others).take(ENTRIES))
    };
    match work {
        Work::Program(program, groups) => {
            chosen(groups.len()).into_iter().map(|at| launch(program, &groups[at])).collect()
        }
        Work::Kernel(claim, operands) => {
            let Some(operator) = testing::operator_of(&claim.info.name) else { return Vec::new() };
            let is_entrywise = operator.schema().contains("[] self");
            let lengths = operands.arguments.iter().map(|it| it.tensors().count());
            match lengths.max().filter(|_| is_entrywise) {
                Some(count) => {
                    let entry = |at| kernel(operator, operands, Some((at, count)));
                    chosen(count).into_iter().filter_map(entry).collect()
                }
                None => kernel(operator, operands, None).into_iter().collect(),
            }
        }
    }
}

#[derive(Default)]
struct Views(Vec<opdock_exec::View>);

impl Views {
    /// `real`, broadcast to that shape. An output that is an input gets the same storage.
    fn add(&mut self, real: &opdock_exec::View, shape: &[i64]) -> View {
        let is_same = |it: &opdock_exec::View| {
            it.shares_storage(real) && (it.layout(), it.dtype()) == (real.layout(), real.dtype())
        };
        let storage = self.0.iter().position(|it| is_same(it) && it.shape() == shape);
        let storage = storage.unwrap_or_else(|| {
            self.0.push(real.clone());
            self.0.len() - 1
        });
        let strides = (0..shape.len()).map(|dim| real.layout().broadcast_stride(shape.len(), dim));
        View { storage, offset: 0, shape: shape.to_vec(), strides: strides.collect() }
    }

    fn argument(
        &mut self,
        given: &opdock_exec::Argument<'_>,
        entry: Option<(usize, usize)>,
    ) -> Argument {
        use opdock_driver::Argument as Given;
        let kept = |length: usize| match entry {
            Some((index, count)) if count == length => index..index + 1,
            _ => 0..length,
        };
        match given {
            Given::Absent => Argument::Plain(plain::write(&Value::None)),
            Given::Number(number) => Argument::Plain(plain::write(&(*number).into())),
            Given::Text(text) => Argument::Plain(text.as_ref().into()),
            Given::Integers(all) => Argument::Plain(all[kept(all.len())].into()),
            Given::Tensor(view) => Argument::Tensor(self.add(view, view.shape())),
            Given::List(all) => Argument::List(
                all[kept(all.len())].iter().map(|it| self.argument(it, None)).collect(),
            ),
        }
    }
}

/// With `entry`, only that index of the lists that have that length.
fn kernel(
    operator: &Operator,
    operands: &KernelOperands<'_>,
    entry: Option<(usize, usize)>,
) -> Option<Captured> {
    let (form, mut views) = (testing::form(operator), Views::default());
    let mut args = std::collections::BTreeMap::new();
    for (parameter, given) in form.given().zip(&operands.arguments) {
        let argument = match views.argument(given, entry) {
            Argument::Plain(json) => Argument::Plain(parameter.in_call_format(json)),
            other => other,
        };
        args.insert(parameter.name.to_owned(), argument);
    }
    let mut outputs = Vec::from_iter(operands.outputs.iter().map(|it| views.argument(it, entry)));
    for parameter in &form.parameters {
        // What a kernel is not given stands for its output, or is a flag that changes nothing.
        let stand_in = if parameter.usage == Use::Template {
            outputs.first()?.clone()
        } else {
            Argument::Plain(false.into())
        };
        args.entry(parameter.name.to_owned()).or_insert(stand_in);
    }
    if outputs.is_empty() && !operator.schema().ends_with("-> ()") {
        outputs.push(Argument::Plain(plain::write(&Value::None)));
    }
    let call = Call::Kernel { op: operator.name().to_owned(), args, outputs };
    (!call.writes().is_empty()).then_some(Captured { call, views: views.0 })
}

fn launch(program: &Program, group: &Group<'_>) -> Captured {
    // A case's groups have a dimension at least.
    let shape = if group.shape.is_empty() { vec![1] } else { group.shape.to_vec() };
    let (kept, mut views) = (kept_shape(&shape, group.reduced), Views::default());
    let inputs = program.inputs().iter().map(|input| match input.kind {
        InputKind::Uniform => &[][..],
        InputKind::Row => &kept,
        _ => &shape,
    });
    let outputs =
        per_row_outputs(program).into_iter().map(|it| if it { &kept[..] } else { &shape });
    let operands = inputs.chain(outputs).zip(&group.operands).map(|(own, operand)| {
        let (layout, rank) = (operand.layout(), own.len());
        let strides = || (0..rank).map(|dim| layout.broadcast_stride(rank, dim)).collect();
        match operand.view() {
            Some(view) => Operand::Tensor(views.add(view, own)),
            None => Operand::Position { position: layout.offset(), strides: strides() },
        }
    });
    let operands = operands.collect();
    let mut scalars = vec![0.into(); program.scalar_count()];
    for read in program.instructions().iter().filter(|at| at.opcode == Opcode::Scalar) {
        let (index, wide) =
            (read.immediate as usize, if read.ty.is_float() { DType::F64 } else { DType::I64 });
        scalars[index] = plain::write_element(number(wide, group.scalars[index]), wide);
    }
    let groups =
        vec![case::Group { shape: shape.clone(), reduced: group.reduced, operands, scalars }];
    Captured { call: Call::Launch { program: Code(program.clone()), groups }, views: views.0 }
}
