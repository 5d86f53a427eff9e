//! A program that is only a softmax, run one whole row at a time.
//!
//! Its three passes have little work each, so interpreting them takes a fifth longer than this.

use opdock_plugin::program::{InputKind, Opcode, Program};
use opdock_plugin::{DType, Reduction};

use super::machine::address;
use super::routine::BLOCK;
use super::{Group, Portion};
use crate::math::exp_of_negative;
use crate::number::fold;
use crate::simd::Level;

/// Shorter rows are faster in tiles, and longer ones would leave the first-level cache.
const LENGTHS: std::ops::RangeInclusive<usize> = 8 * BLOCK..=4096;

/// Writes the softmax of `source`, times `numerator`, to `target`.
///
/// # Safety
/// The machine has the instruction set that it was made for.
pub(super) type Softmax = unsafe fn(target: &mut [f32], source: &[f32], numerator: f32);

/// The routine, if the program stores `exp(x - max(x)) * (scalar / sum)` of its one input, in f32.
pub(super) fn recognize<L: Level>(_: L, program: &Program) -> Option<Softmax> {
    let ([input], [output]) = (program.inputs(), program.outputs()) else { return None };
    let is_plain = (input.kind, input.dtype) == (InputKind::Tensor, DType::F32)
        && (output.reduction, output.dtype) == (None, DType::F32);
    let instruction = |value: u32| &program.instructions()[value as usize];
    let operands = |value, opcode| {
        Some(instruction(value)).filter(|it| it.opcode == opcode).map(|it| it.operands())
    };
    let reduces = |value, reduction, term| {
        (instruction(value).reduction(), instruction(value).operands())
            == (Some(reduction), &[term])
    };
    let &[weight, reciprocal] = operands(output.value, Opcode::Mul)? else { return None };
    let &[numerator, total] = operands(reciprocal, Opcode::Div)? else { return None };
    let &[x, greatest] = operands(operands(weight, Opcode::Exp)?[0], Opcode::Sub)? else {
        return None;
    };
    operands(x, Opcode::Input).and(operands(numerator, Opcode::Scalar))?;
    let is_softmax = instruction(numerator).immediate == 0
        && reduces(greatest, Reduction::Max, x)
        && reduces(total, Reduction::Sum, weight);
    (is_plain && is_softmax).then_some(row::<L>)
}

/// Runs a portion, if the group is rows of a fitting length that are dense. Else it does nothing.
pub(super) fn run(softmax: Softmax, group: &Group<'_>, portion: &Portion) -> Option<()> {
    let (input, output) = (group.input(0), group.output(0));
    let (&[rows, length], &[from, 1], &[to, 1]) = (group.shape(), input.strides, output.strides)
    else {
        return None;
    };
    let (length, is_apart) = (length as usize, !std::ptr::eq(input.buffer?, output.buffer?));
    (group.reduced_rank() == 1 && LENGTHS.contains(&length) && is_apart).then_some(())?;
    let numerator = group.real(0) as f32;
    for row in portion.of(rows as usize).map(|row| row as i64) {
        let source = address(&input, input.offset + row * from, size_of::<f32>())?.cast();
        let target = address(&output, output.offset + row * to, size_of::<f32>())?.cast();
        // SAFETY: each row lies in its own buffer, and no other task has it. The code, and so the
        // routine, was made for this machine.
        unsafe {
            let source = std::slice::from_raw_parts(source, length);
            softmax(std::slice::from_raw_parts_mut(target, length), source, numerator);
        }
    }
    Some(())
}

/// # Safety
/// As for a [`Softmax`].
unsafe fn row<L: Level>(target: &mut [f32], source: &[f32], numerator: f32) {
    // SAFETY: the caller's promise.
    unsafe { L::assume() }.compile(
        #[inline(always)]
        || {
            // It may pass over a NaN, which spoils the sum in any case.
            let greatest = fold(source, |a, b| if a > b { a } else { b });
            for (weight, x) in target.iter_mut().zip(source) {
                *weight = exp_of_negative::<L>(x - greatest);
            }
            let reciprocal = numerator / fold(target, |a, b| a + b);
            target.iter_mut().for_each(|weight| *weight *= reciprocal);
        },
    );
}
