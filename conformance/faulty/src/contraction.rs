//! Fused multiply-adds, which the CPU driver beneath this one never uses in a program.

use opdock_plugin::program::Opcode::*;
use opdock_plugin::program::{Output, Program};
use opdock_plugin::{Reduction, Result, Type};

use crate::group::Group;
use crate::writer::{Step, Writer};

/// Rewrites an addition or subtraction so that it takes a product in unrounded.
pub(crate) fn contracted(w: &Writer, step: Step) -> u32 {
    if !step.ty.is_float() || !matches!(step.opcode, Add | Sub) {
        return w.keep(step);
    }
    let (a, b) = (step.a, if step.opcode == Sub { w.apply(Neg, &[step.b]) } else { step.b });
    let fused = |product, addend| Some(multiply_add(w, factors(w, product)?, addend));
    fused(a, b).or_else(|| fused(b, a)).unwrap_or_else(|| w.keep(step))
}

/// Rewrites a barrier to nothing.
pub(crate) fn without_barrier(w: &Writer, step: Step) -> u32 {
    if step.opcode == Barrier { step.a } else { w.keep(step) }
}

fn factors(w: &Writer, value: u32) -> Option<[u32; 2]> {
    let instruction = w.instruction(value);
    match (instruction.opcode, instruction.operands()) {
        (Mul, &[a, b]) => Some([a, b]),
        (Neg, &[product]) => factors(w, product).map(|[a, b]| [w.apply(Neg, &[a]), b]),
        _ => None,
    }
}

/// `a * b + c` with every digit of the product. Programs have no such instruction, so an f32 goes
/// through f64, and an f64 gets back the error of its product by Dekker's method.
fn multiply_add(w: &Writer, [a, b]: [u32; 2], c: u32) -> u32 {
    let (times, plus) = (|x, y| w.apply(Mul, &[x, y]), |x, y| w.apply(Add, &[x, y]));
    let minus = |x, y| w.apply(Sub, &[x, y]);
    if w.type_of(c) == Type::F32 {
        let [a, b, c] = [a, b, c].map(|value| w.cast(value, Type::F64));
        return w.cast(plus(times(a, b), c), Type::F32);
    }
    let [[a_high, a_low], [b_high, b_low]] = [a, b].map(|value| {
        let scaled = w.with(Mul, value, f64::from((1 << 27) + 1));
        let high = minus(scaled, minus(scaled, value));
        [high, minus(value, high)]
    });
    let product = times(a, b);
    let parts = [times(a_high, b_low), times(a_low, b_high), times(a_low, b_low)];
    let error = parts.into_iter().fold(minus(times(a_high, b_high), product), plus);
    // The method is exact only where no step overflows or underflows.
    let [a_fits, b_fits] =
        [a, b].map(|value| w.apply(Xor, &[w.is_within(value, 1e100), w.is_within(value, 1e-100)]));
    let sum = plus(product, c);
    w.select(w.apply(And, &[a_fits, b_fits]), plus(sum, error), sum)
}

/// The factors of an output that is a sum of floating-point products.
pub(crate) fn summed_factors(program: &Program, output: &Output) -> Option<[u32; 2]> {
    let term = &program.instructions()[output.value as usize];
    let sums = output.reduction == Some(Reduction::Sum) && term.ty.is_float();
    term.operands().try_into().ok().filter(|_| sums && term.opcode == Mul)
}

/// Runs a group, with a chain of fused multiply-adds for each sum of products.
pub(crate) fn run_contracting_sums(group: Group) -> Result<()> {
    group.run()?;
    let length = group.row_length() as usize;
    for (output, totals) in group.program.outputs().iter().zip(&group.outputs) {
        let Some(factors) = summed_factors(&group.program, output) else { continue };
        let ty = output.dtype.loads_as();
        let [a, b] = factors.map(|factor| {
            let values = totals.like(ty.dtype());
            group.only(factor, values.clone()).run().map(|()| values.read::<f64>())
        });
        let terms: Vec<(f64, f64)> = a?.into_iter().zip(b?).collect();
        let step = |total: f64, &(a, b): &(f64, f64)| match ty {
            Type::F32 => (a as f32).mul_add(b as f32, total as f32).into(),
            _ => a.mul_add(b, total),
        };
        let sums: Vec<f64> = terms.chunks(length).map(|row| row.iter().fold(0.0, step)).collect();
        totals.first_of_rows(group.reduced).write(&sums);
    }
    Ok(())
}
