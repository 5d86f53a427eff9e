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

#[inline(always)]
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
    let (dtype, must_round) = (ty.dtype(), rules.never_contracts);
    // Each kind of instruction has a loop of its own, in which its opcode is a constant.
    macro_rules! each {
        (|$operands:pat_param, $word:pat_param| $estimate:expr) => {{
            let mut results = Vec::with_capacity(count);
            for index in 0..count {
                let at = |column: &Vec<Estimate>| column[index.min(column.len() - 1)];
                let all = [at(columns[0]), at(columns[1]), at(columns[2])];
                let ($operands, $word) = (all, reference([all[0].word, all[1].word, all[2].word]));
                results.push($estimate);
            }
            results
        }};
    }
    macro_rules! arithmetic {
        ($opcode:expr) => {
            each!(|[a, b, _], word| {
                let allowed = rules.apply($opcode, dtype, [a.allowed, b.allowed], fusable);
                Estimate { word, allowed }
            })
        };
    }
    match opcode {
        Opcode::Select => each!(|[a, b, c], _| {
            let (chosen, other) = if a.word != 0 { (b, c) } else { (c, b) };
            if a.is_exact() { chosen } else { chosen.or(other, ty) }
        }),
        Opcode::Narrow => {
            let narrow = instruction.narrow_dtype().expect("the program was checked");
            each!(|[a, ..], _| rules.stored(a, narrow))
        }
        Opcode::Barrier => each!(|[a, ..], _| a.stored(dtype)),
        Opcode::Cast => each!(|[a, ..], word| flushed(cast(a, from, ty, word), ty, rules)),
        Opcode::Bitcast if from == ty => each!(|[a, ..], _| a),
        Opcode::Bitcast => each!(|[a, ..], word| {
            // A NaN's bits are free.
            let a = a.stored(from.dtype());
            let value = flushed(Estimate::exact(ty, word), ty, rules);
            if a.is_exact() && !a.allowed.has_nan() { value } else { value.unconstrained() }
        }),
        _ if !from.is_float() => {
            let decides = |operand: Estimate| {
                let absorbing = match opcode {
                    Opcode::And | Opcode::Mul => operand.word == 0,
                    _ => opcode == Opcode::Or && ty == Type::Bool && operand.word == 1,
                };
                absorbing && operand.is_exact()
            };
            each!(|[a, b, _], word| {
                Estimate::integer(word, a.is_exact() && b.is_exact() || decides(a) || decides(b))
            })
        }
        _ if opcode.is_comparison() => each!(|[a, b, _], word| {
            let [x, y] = [a, b].map(|operand| operand.allowed.rounded(from.dtype()));
            Estimate::integer(word, (ids[0] == ids[1] && !x.has_nan()) || is_decided(opcode, x, y))
        }),
        Opcode::Mul => each!(|[a, b, _], word| {
            let mut operands = [a.allowed, b.allowed];
            if ids[0] == ids[1] {
                operands = [rules.apply(Opcode::Abs, dtype, operands, false); 2];
            }
            let allowed = rules.apply(Opcode::Mul, dtype, operands, fusable && !must_round);
            let result = Estimate { word, allowed };
            if must_round { result.stored(dtype) } else { result }
        }),
        Opcode::Add => arithmetic!(Opcode::Add),
        Opcode::Sub => arithmetic!(Opcode::Sub),
        Opcode::Div => arithmetic!(Opcode::Div),
        Opcode::Exp => arithmetic!(Opcode::Exp),
        _ => arithmetic!(opcode),
    }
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
    never || (always && !a.has_nan() && !b.has_nan())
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
    Estimate::integer(
        word,
        !values.has_nan() && whole == values.high.trunc() && range.contains(&whole),
    )
}
