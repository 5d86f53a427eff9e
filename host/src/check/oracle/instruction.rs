//! The estimates of one instruction, from those of its operands.

use opdock_driver::reference::arithmetic::{operation, total};
use opdock_plugin::Type;
use opdock_plugin::program::{Instruction, Opcode, Program};

use super::{Estimate, Interval, Rules};

/// The value of a reduce instruction. Like any other, it may be rounded or keep extra precision.
pub(super) fn reduced(Estimate { word, allowed }: Estimate, ty: Type, rules: Rules) -> Estimate {
    let allowed = if ty.is_float() { allowed.hull(allowed.rounded(ty.dtype())) } else { allowed };
    flushed(Estimate { word: total(ty, word), allowed }, ty, rules)
}

pub(super) fn flushed(value: Estimate, ty: Type, rules: Rules) -> Estimate {
    match ty.is_float() {
        true => Estimate { allowed: rules.flushed(value.allowed, ty.dtype()), ..value },
        false => value,
    }
}

pub(super) fn evaluate(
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
            Opcode::Narrow => instruction.narrow_dtype().map_or(a, |dtype| rules.stored(a, dtype)),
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
