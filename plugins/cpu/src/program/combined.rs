//! Routines that stand for several instructions, and so save their loads and stores.
//!
//! Each rounds wherever its instructions would. Which routine matches depends on the rest of the
//! program, and a value must not.

use opdock_plugin::program::{Opcode, Output, Program};
use opdock_plugin::{DType, Reduction, Type};

use super::routine::{Costed, cheap, dear, routine};
use crate::math::{erf_exponent, erf_from_exponent, exp, exp_of_negative};
use crate::number::{Number, from_bf16, to_bf16};
use crate::simd::Level;

/// A tree of instructions. Its leaves, from left to right, are its routine's sources.
pub(super) enum Pattern {
    Leaf,
    Node(Opcode, &'static [Pattern]),
}

macro_rules! pattern {
    (_) => { Pattern::Leaf };
    (($opcode:ident $($operand:tt)+)) => { Pattern::Node(Opcode::$opcode, &[$(pattern!($operand)),+]) };
}

/// A routine, and how many sources it has. Of several stages, each but the first has the result of
/// the one before as its first source.
pub(super) type Stage = (Costed, usize);

macro_rules! combinations {
    ($type:ty: $($pattern:tt $(=> $cost:ident |$($argument:ident),+| $body:expr)+,)*) => {
        vec![$((
            pattern!($pattern),
            vec![$(($cost(routine!(L, |$($argument: $type),+| $body)), [$(stringify!($argument)),+].len())),+],
        )),*]
    };
}

pub(super) type Combination = (Pattern, Vec<Stage>);

/// Those of u32: half a round of Philox, and the same where one of its words is constant.
pub(super) fn of_words<L: Level>() -> Vec<Combination> {
    combinations! { u32:
        (Xor (Xor (MulHigh _ _) (Mul _ _)) _)
            => cheap |a, b, c, d, e| mul_high(a, b) ^ c.wrapping_mul(d) ^ e,
        (Xor (Xor (MulHigh _ _) _) _) => cheap |a, b, c, d| mul_high(a, b) ^ c ^ d,
    }
}

#[inline(always)]
fn mul_high(a: u32, b: u32) -> u32 {
    ((u64::from(a) * u64::from(b)) >> 32) as u32
}

/// Those of f32. The larger patterns come first.
pub(super) fn of_floats<L: Level>() -> Vec<Combination> {
    combinations! { f32:
        (Mul (Add (Mul (Erf (Mul _ _)) _) _) _)
            => dear |a, b| erf_exponent::<L>(a * b)
            => dear |a, b, c, d| (erf_from_exponent::<L>(a) * b + c) * d,
        (Exp (Sub _ _)) => dear |a, b| exp::<L>(a - b),
        (Erf _) => dear |a| erf_exponent::<L>(a) => dear |a| erf_from_exponent::<L>(a),
        (Add (Mul (Mul (Sub _ _) _) _) _) => cheap |a, b, c, d, e| (a - b) * c * d + e,
        (Mul (Sub (Sub _ _) (Mul _ _)) _) => cheap |a, b, c, d, e| (a - b - c * d) * e,
        (Add (Mul _ _) (Mul (Mul _ _) _)) => cheap |a, b, c, d, e| a * b + c * d * e,
        (Add (Mul (Sqrt _) _) _) => dear |a, b, c| a.sqrt() * b + c,
        (Add (Div (Sqrt _) _) _) => dear |a, b, c| a.sqrt() / b + c,
        (Add (Mul (Div _ _) _) _) => dear |a, b, c, d| a / b * c + d,
        (Add (Div (Mul _ _) _) _) => dear |a, b, c, d| a * b / c + d,
        (Sub _ (Mul (Div _ _) _)) => dear |a, b, c, d| a - b / c * d,
        (Add (Mul (Sub _ _) _) _) => cheap |a, b, c, d| (a - b) * c + d,
        (Add (Mul _ _) (Mul _ _)) => cheap |a, b, c, d| a * b + c * d,
        (Add (Mul (Mul _ _) _) _) => cheap |a, b, c, d| a * b * c + d,
        (Add (Mul _ _) _) => cheap |a, b, c| a * b + c,
        (Sub (Mul _ _) _) => cheap |a, b, c| a * b - c,
        (Sub _ (Mul _ _)) => cheap |a, b, c| a - b * c,
        (Mul (Mul _ _) _) => cheap |a, b, c| a * b * c,
        (Mul (Sub _ _) _) => cheap |a, b, c| (a - b) * c,
        (Mul (Add _ _) _) => cheap |a, b, c| (a + b) * c,
        (Min (Max _ _) _) => cheap |a, b, c| a.greater(b).lesser(c),
    }
}

/// The routine and sources of `root`, if it is softmax's `exp(x - max(x))`, which cannot overflow.
pub(super) fn shifted_exp<L: Level>(program: &Program, root: u32) -> Option<(Costed, Vec<u32>)> {
    let leaves = leaves(&pattern!((Exp (Sub _ _))), program, root, &|_| true)?;
    let shift = &program.instructions()[leaves[1] as usize];
    let is_greatest = shift.reduction() == Some(Reduction::Max) && shift.operands() == [leaves[0]];
    let costed = dear(routine!(L, |a: f32, b: f32| exp_of_negative::<L>(a - b)));
    (is_greatest && shift.ty == Type::F32).then_some((costed, leaves))
}

/// For a bf16 output that is one operation on two bf16 inputs, as most of a model's are: the routine
/// that also widens and rounds, and those inputs.
pub(super) fn in_bf16<L: Level>(
    program: &Program,
    output: &Output,
) -> Option<(Costed, [usize; 2])> {
    let instruction = |value: u32| &program.instructions()[value as usize];
    let input = |value| {
        let (opcode, index) = (instruction(value).opcode, instruction(value).immediate as usize);
        (opcode == Opcode::Input && program.inputs()[index].dtype == DType::BF16).then_some(index)
    };
    let root = Some(instruction(output.value)).filter(|_| output.dtype == DType::BF16)?;
    let routine = match root.opcode {
        Opcode::Add => routine!(L, |a: u16, b: u16| to_bf16(from_bf16(a) + from_bf16(b))),
        Opcode::Sub => routine!(L, |a: u16, b: u16| to_bf16(from_bf16(a) - from_bf16(b))),
        Opcode::Mul => routine!(L, |a: u16, b: u16| to_bf16(from_bf16(a) * from_bf16(b))),
        _ => return None,
    };
    Some((cheap(routine), [input(root.operands()[0])?, input(root.operands()[1])?]))
}

/// The stages for the instruction `root` together with some of its operands, and the values
/// that they read. They take in only instructions that are `absorbable`.
pub(super) fn find<'a>(
    combinations: &'a [Combination],
    program: &Program,
    root: u32,
    absorbable: impl Fn(u32) -> bool,
) -> Option<(&'a [Stage], Vec<u32>)> {
    let allowed = |value| value == root || absorbable(value);
    (combinations.iter()).find_map(|(pattern, stages)| {
        Some((&stages[..], leaves(pattern, program, root, &allowed)?))
    })
}

fn leaves(
    pattern: &Pattern,
    program: &Program,
    value: u32,
    allowed: &dyn Fn(u32) -> bool,
) -> Option<Vec<u32>> {
    let Pattern::Node(opcode, branches) = pattern else { return Some(vec![value]) };
    let instruction = &program.instructions()[value as usize];
    if instruction.opcode != *opcode || !allowed(value) {
        return None;
    }
    let in_order = |operands: &[u32]| {
        let found = branches.iter().zip(operands).map(|(b, &o)| leaves(b, program, o, allowed));
        found.collect::<Option<Vec<_>>>().map(|found| found.concat())
    };
    in_order(instruction.operands()).or_else(|| match (opcode, instruction.operands()) {
        (Opcode::Add | Opcode::Mul | Opcode::Xor, &[a, b]) => in_order(&[b, a]),
        _ => None,
    })
}
