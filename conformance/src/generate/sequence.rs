//! Cases of several calls.

use opdock::internal::testing::{self, Use};
use opdock_plugin::program::{Instruction, Opcode, Program};
use serde_json::Value as Json;

use super::Draw;
use crate::case::{Call, Case};
use crate::repeat::lengthened;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sequence {
    /// One call. If it works in place, it may come three times, each waiting for the last.
    Single,
    /// Two calls that a careless cache takes for one: they differ slightly in their numbers.
    Twins,
    /// Twins, whose inputs and programs are freed at once.
    Released,
    /// Twins, on several open devices at once.
    Threads,
    /// Two calls of a kernel on the same shapes, which differ in their layouts or else in an option.
    Siblings,
    /// One call, whose operands are repeated until it is longer than 65,535 work groups of 256.
    Tiled,
}

const THREADS: usize = 3;

impl Draw<'_> {
    pub(super) fn sequence(mut self, mut call: Call) -> Case {
        let sequence = self.style.sequence;
        if sequence == Sequence::Tiled {
            let length = call.writes().first().map_or(1, |view| view.numel());
            let case = Case { calls: vec![call], ..self.case };
            return Case { large: lengthened(&case, 65_535 * 256 / length as i64 + 2), ..case };
        } else if sequence == Sequence::Siblings {
            self.case.calls.push(call);
            return self.case;
        } else if sequence == Sequence::Single {
            let written: Vec<_> = call.writes().into_iter().cloned().collect();
            let launch = matches!(call, Call::Launch { .. });
            let in_place = launch
                && call.views_mut().iter().filter(|view| written.contains(view)).count()
                    > written.len();
            let times = if in_place && self.random.u8(..4) == 0 { 3 } else { 1 };
            return Case { calls: vec![call; times], ..self.case };
        }
        let (mut twin, count) = (call.clone(), self.case.storages.len());
        self.case.storages.extend_from_within(..);
        twin.views_mut().into_iter().for_each(|view| view.storage += count);
        let from_zero = self.random.bool();
        for (first, second) in numbers(&mut call).into_iter().zip(numbers(&mut twin)) {
            match (first.as_i64(), first.as_f64()) {
                (None, Some(_)) if from_zero => (*first, *second) = (0.0.into(), 1e-7.into()),
                (None, Some(real)) => *second = (real * (1.0 + 1.0 / 4096.0)).into(),

                (Some(integer), _) => *second = (integer ^ 1).into(),
                _ => {}
            }
        }
        if let Call::Launch { program, .. } = &mut twin {
            program.0 = with_other_constants(program);
        }
        Case {
            calls: vec![call, twin],
            release: sequence == Sequence::Released,
            threads: if sequence == Sequence::Threads { THREADS } else { 0 },
            ..self.case
        }
    }
}

/// The numbers that a call computes with.
fn numbers(call: &mut Call) -> Vec<&mut Json> {
    match call {
        Call::Launch { groups, .. } => {
            groups.iter_mut().flat_map(|group| &mut group.scalars).collect()
        }
        Call::Kernel { op, args, .. } => {
            let parameters = crate::case::operator(op)
                .map_or(Vec::new(), |operator| testing::form(operator).parameters);
            let counts = |name: &str| {
                parameters
                    .iter()
                    .any(|at| at.name == name && matches!(at.usage, Use::Number | Use::Operand))
            };
            let all = args.iter_mut().flat_map(|(name, argument)| {
                argument.plains_mut().into_iter().map(move |json| (name, json))
            });
            all.filter(|(name, json)| counts(name) || json.is_f64()).map(|(_, json)| json).collect()
        }
    }
}

fn with_other_constants(program: &Program) -> Program {
    let nudged = program.instructions().iter().map(|&at| {
        let immediate = match at.opcode {
            Opcode::Constant if at.ty.is_float() => {
                f64::from(f64::from_bits(at.immediate) as f32 * 1.0001 + 1e-7).to_bits()
            }
            Opcode::Constant => at.immediate ^ 1,
            _ => at.immediate,
        };
        Instruction::new(at.opcode, at.ty, at.operands(), immediate)
    });
    Program::new(
        nudged.collect(),
        program.inputs().to_vec(),
        program.outputs().to_vec(),
        program.scalar_count(),
    )
    .expect("other constants keep a program well-typed")
}
