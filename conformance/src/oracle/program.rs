//! Runs a program on estimates.

use std::iter::zip;

use opdock_driver::reference::arithmetic::{literal, operation};
use opdock_plugin::program::{Instruction, Opcode, Program};
use opdock_plugin::{Group, Operand, Reduction, Type};

use super::fold::Fold;
use super::memory::Buffer;
use super::rules::rounds;
use super::{Estimate, Freedom, Interval, Rules};
use crate::case::positions;

/// The elements that are evaluated together.
const BATCH: usize = 512;

pub(super) fn run(program: &Program, group: &Group<'_, Buffer>, mut rules: Rules) {
    let rounding = |at: &&Instruction| at.ty.is_float() && rounds(at.opcode);
    if rules.freedom == Freedom::Formula
        && program.instructions().iter().filter(rounding).count() < 2
    {
        rules.freedom = Freedom::None;
    }
    let (shape, fusable) = (group.shape(), feeds_sums(program));
    let kept = &shape[..shape.len() - group.reduced_rank()];
    let walk =
        |operand: Operand<'_, Buffer>, shape| positions(operand.offset, shape, operand.strides);
    let inputs: Vec<_> = (0..program.inputs().len()).map(|i| walk(group.input(i), shape)).collect();
    let outputs: Vec<_> =
        (0..program.outputs().len()).map(|i| walk(group.output(i), kept)).collect();
    let mut folds: Vec<Option<Fold>> = program.outputs().iter().map(|_| None).collect();

    // For each instruction, its value at each element of the batch, or its one value.
    let mut values: Vec<Vec<Estimate>> = Vec::new();
    for start in (0..group.numel()).step_by(BATCH) {
        let batch = start..group.numel().min(start + BATCH);
        values.truncate(program.prologue_count());
        for (id, &instruction) in program.instructions().iter().enumerate().skip(values.len()) {
            let Instruction { opcode, ty, immediate, .. } = instruction;
            let count = if id < program.prologue_count() { 1 } else { batch.len() };
            let fixed = |bits| {
                let value = Estimate::exact(ty, literal(ty, bits));
                vec![flushed(value, ty, rules)]
            };
            values.push(match opcode {
                Opcode::Scalar => fixed(group.integer(immediate as usize) as u64),
                Opcode::Constant => fixed(immediate),
                Opcode::Input => {
                    let at = inputs[immediate as usize][start..][..count].iter().copied();
                    let dtype = program.inputs()[immediate as usize].dtype;
                    match group.input(immediate as usize).buffer {
                        Some(buffer) => buffer.load(dtype, at, rules),
                        None => at.map(|position| Estimate::exact(ty, position as u64)).collect(),
                    }
                }
                _ => evaluate(program, instruction, &values, count, rules, fusable[id]),
            });
        }
        for (index, (output, fold)) in zip(program.outputs(), &mut folds).enumerate() {
            let computed = values[output.value as usize].iter().copied().cycle();
            let finished = zip(batch.clone(), computed).filter_map(|(element, value)| {
                let Some(reduction) = output.reduction else { return Some((element, value)) };
                let ty = output.dtype.loads_as();
                fold.get_or_insert_with(|| Fold::new(reduction, ty, rules)).push(value);
                let whole = fold.take_if(|fold| fold.count() == group.reduced_numel())?;
                Some((element / whole.count(), whole.result()))
            });
            if let Some(buffer) = group.output(index).buffer {
                let placed = finished.map(|(element, value)| (outputs[index][element], value));
                buffer.store(output.dtype, placed, rules);
            }
        }
    }
}

/// For each instruction, whether an addition or a sum depends on it other than through a barrier.
fn feeds_sums(program: &Program) -> Vec<bool> {
    let mut feeds = vec![false; program.instructions().len()];
    for output in program.outputs() {
        feeds[output.value as usize] |= output.reduction == Some(Reduction::Sum);
    }
    for (id, instruction) in program.instructions().iter().enumerate().rev() {
        let passes_on = feeds[id] && instruction.opcode != Opcode::Barrier;
        if passes_on || matches!(instruction.opcode, Opcode::Add | Opcode::Sub) {
            instruction.operands().iter().for_each(|&operand| feeds[operand as usize] = true);
        }
    }
    feeds
}

pub(super) fn flushed(value: Estimate, ty: Type, rules: Rules) -> Estimate {
    match ty.is_float() {
        true => Estimate { allowed: rules.flushed(value.allowed, ty.dtype()), ..value },
        false => value,
    }
}

fn evaluate(
    program: &Program,
    instruction: Instruction,
    values: &[Vec<Estimate>],
    count: usize,
    rules: Rules,
    fusable: bool,
) -> Vec<Estimate> {
    let (Instruction { opcode, ty, .. }, ids) = (instruction, instruction.operands());
    let (reference, from) = (operation(program, instruction), program.type_of(ids[0]));
    let columns = [0, 1, 2].map(|slot| &values[*ids.get(slot).unwrap_or(&ids[0]) as usize]);
    let squares = opcode == Opcode::Mul && ids[0] == ids[1];
    let must_round = opcode == Opcode::Mul && rules.never_contracts;
    let element = |index: usize| {
        let [a, b, c] = columns.map(|column| column[index.min(column.len() - 1)]);
        let word = reference([a.word, b.word, c.word]);
        match opcode {
            Opcode::Select => {
                let (chosen, other) = if a.word != 0 { (b, c) } else { (c, b) };
                if a.is_exact() { chosen } else { chosen.or(other, ty) }
            }
            Opcode::Narrow => instruction.narrow_dtype().map_or(a, |dtype| a.stored(dtype)),
            Opcode::Barrier => a.stored(ty.dtype()),
            Opcode::Cast => flushed(cast(a, from, ty, word), ty, rules),
            Opcode::Bitcast if from == ty => a,
            Opcode::Bitcast => {
                // A NaN's bits are free.
                let a = a.stored(from.dtype());
                let value = flushed(Estimate::exact(ty, word), ty, rules);
                if a.is_exact() && !a.allowed.nan { value } else { value.unconstrained() }
            }
            _ if !from.is_float() => {
                let decides = |operand: Estimate| {
                    let absorbing = match opcode {
                        Opcode::And | Opcode::Mul => operand.word == 0,
                        _ => opcode == Opcode::Or && ty == Type::Bool && operand.word == 1,
                    };
                    absorbing && operand.is_exact()
                };
                Estimate::integer(word, a.is_exact() && b.is_exact() || decides(a) || decides(b))
            }
            _ if opcode.is_comparison() => {
                let [x, y] = [a, b].map(|operand| operand.allowed.rounded(from.dtype()));
                let itself = ids[0] == ids[1] && !x.nan;
                Estimate::integer(word, itself || is_decided(opcode, x, y))
            }
            _ => {
                let mut operands = [a.allowed, b.allowed];
                if squares {
                    operands = [rules.apply(Opcode::Abs, ty.dtype(), operands, false); 2];
                }
                let allowed = rules.apply(opcode, ty.dtype(), operands, fusable && !must_round);
                let result = Estimate { word, allowed };
                if must_round { result.stored(ty.dtype()) } else { result }
            }
        }
    };
    (0..count).map(element).collect()
}

/// Whether a comparison has one result for all its operands.
fn is_decided(opcode: Opcode, a: Interval, b: Interval) -> bool {
    if !a.has_numbers() || !b.has_numbers() {
        return true;
    }
    // A NaN gives what the numbers do if they never meet the condition, which for `ne` is `eq`.
    let (always, never) = match opcode {
        Opcode::Lt => (a.high < b.low, a.low >= b.high),
        Opcode::Le => (a.high <= b.low, a.low > b.high),
        _ => (a.low == b.high && a.high == b.low, a.high < b.low || b.high < a.low),
    };
    never || (always && !a.nan && !b.nan)
}

fn cast(a: Estimate, from: Type, to: Type, word: u64) -> Estimate {
    if !from.is_float() {
        return match (a.is_exact(), from) {
            (true, _) => Estimate::exact(to, word),
            (false, Type::Bool) if to.is_float() => {
                Estimate { word, allowed: Interval::between(0.0, 1.0) }
            }
            (false, _) => Estimate { word, allowed: Interval::ANY },
        };
    }
    let values = a.allowed.rounded(from.dtype());
    if to.is_float() {
        // A compiler may drop a conversion that changes nothing, and then fuse across it.
        return Estimate {
            word,
            allowed: if from == to { a.allowed } else { values.rounded(to.dtype()) },
        };
    } else if to == Type::Bool {
        return Estimate::integer(word, is_decided(Opcode::Ne, values, Interval::ZEROS));
    }
    let bits = 8 * to.size() as i32;
    let range = if to.is_unsigned() {
        0.0..2_f64.powi(bits)
    } else {
        -(2_f64.powi(bits - 1))..2_f64.powi(bits - 1)
    };
    let whole = values.low.trunc();
    Estimate::integer(word, !values.nan && whole == values.high.trunc() && range.contains(&whole))
}
