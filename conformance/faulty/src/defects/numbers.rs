//! Defects in what is computed.

use std::f64::consts::TAU;

use half::bf16;
use opdock_plugin::program::Opcode::*;
use opdock_plugin::{DType, Reduction, Result, Type};

use super::Fault::*;
use super::Kind::*;
use super::layout::accumulate;
use super::{Defect, defect};
use crate::call::{Argument, Call};
use crate::contraction::{contracted, run_contracting_sums, without_barrier};
use crate::group::Group;
use crate::writer::{Step, Writer};

const INFINITY: f64 = f64::INFINITY;

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(PaddingOrInitialValue, "program/f32", "a maximum starts from 0",
        Each(|g| reduced(g, Reduction::Max, |w, x| w.with(Max, x, 0.0)))),
    defect(PaddingOrInitialValue, "program/i64", "a minimum starts from the greatest i32",
        Each(|g| reduced(g, Reduction::Min, |w, x| w.with(Min, x, i32::MAX.into())))),
    defect(PaddingOrInitialValue, "core::scan/f32", "a running maximum starts from the least finite number",
        After(|c| if c.reduces(Reduction::Max) { c.outputs[0].update(|x: f64| x.clamp(f32::MIN.into(), INFINITY)) })),
    defect(PaddingOrInitialValue, "core::sort/f64", "an infinity gets the index of the padding",
        After(index_of_padding)),

    defect(NanOrder, "core::sort/f32", "a NaN with its sign bit set sorts first",
        Instead(|c| sort_by_key(c, |x: f64| if x.is_nan() && x.is_sign_negative() { -INFINITY } else { x }))),
    defect(NanOrder, "core::sort/f64", "a NaN ties with infinity",
        Instead(|c| sort_by_key(c, |x: f64| x.min(INFINITY)))),
    defect(NanOrder, "topk/f64", "a NaN is never among the largest",
        Before(|c| if c.integer(3) == 1 { c[0].map(|x: f64| x.max(-INFINITY)) })),

    defect(NanDropped, "relu/f16", "relu(NaN) is 0", Compile(Max, without_nan)),
    defect(NanDropped, "program/f64", "min gives its first operand if the second is NaN",
        Compile(Min, |w, s| w.select(w.apply(Lt, &[s.b, s.a]), s.b, s.a))),
    defect(NanDropped, "program/f16", "a maximum over a row skips NaN",
        Each(|g| reduced(g, Reduction::Max, |w, x| w.or_else(x, w.number(w.type_of(x), -INFINITY))))),
    defect(NanDropped, "core::scatter/f32", "an atomic minimum skips NaN",
        Before(|c| if c.reduces(Reduction::Min) { c[2].map(|x: f64| x.min(INFINITY)) })),

    // The least f64 is 0 in f32, but is not tested as 0.
    defect(IgnoredOperandRead, "addmm", "beta = 0 multiplies self",
        Before(|c| if c.arguments[3].real() == 0.0 { c.arguments[3] = Argument::Real(f64::MIN_POSITIVE) })),
    defect(IgnoredOperandRead, "core::matmul/f64", "the output is scaled by 0 and added",
        Instead(|c| accumulate::<f64>(&c, |old, new| 0.0 * old + new))),
    defect(IgnoredOperandRead, "program/f32", "select is a sum of products with the mask",
        Compile(Select, |w, s| {
            let masked = |mask, x| w.apply(Mul, &[w.cast(mask, s.ty), x]);
            w.apply(Add, &[masked(s.a, s.b), masked(w.apply(Not, &[s.a]), s.c)])
        })),

    defect(IntegerMangled, "add/i64", "the sum passes through f64", Compile(Add, |w, s| w.through(w.keep(s), Type::F64))),
    defect(IntegerMangled, "floor_divide", "-7 // 2 is -3", Compile(Select, |_, s| s.c)),
    defect(IntegerMangled, "program/u8", "247 is read as signed",
        Each(|g| g.rewrite(|w, s| match s.opcode {
            Input if w.inputs[s.immediate as usize].dtype == DType::U8 => w.push(Narrow, s.ty, &[w.keep(s)], DType::I8.code().into()),
            _ => w.keep(s),
        }))),
    defect(IntegerMangled, "program/i64", "a scalar is passed as an i32", Compile(Scalar, |w, s| w.through(w.keep(s), Type::I32))),
    defect(IntegerMangled, "program/i32", "a shift's distance is taken modulo 32",
        Compile(Shl, |w, s| w.keep(Step { b: w.with(And, s.b, 31.0), ..s }))),
    defect(IntegerMangled, "program/i64", "u64 are compared as signed",
        Compile(Lt, |w, s| w.apply(Lt, &[s.a, s.b].map(|x| w.cast(x, Type::I64))))),
    defect(IntegerMangled, "core::sort/i64", "keys are compared as f64",
        Instead(|c| sort_by_key(c, |x: i64| x as f64 as i64))),
    defect(IntegerMangled, "core::matmul/i32", "the factors pass through f32",
        Before(|c| (0..2).for_each(|n| c[n].map(|x: i64| x as f32 as i64)))),

    defect(NarrowAccumulator, "core::matmul/f16", "the total is rounded to f16 after each tile of k",
        Instead(|c| in_tiles(&c, 64))),
    defect(NarrowAccumulator, "program/bf16", "the partial sums of work groups are stored as bf16",
        Launch(sum_rounded_parts)),
    defect(NarrowAccumulator, "core::scan/f64", "the running sum is an f32",
        After(|c| if c.reduces(Reduction::Sum) { c.outputs[0].update(|x: f64| f64::from(x as f32)) })),
    defect(NarrowAccumulator, "core::scan/i64", "the running sum is an i32",
        After(|c| if c.reduces(Reduction::Sum) { c.outputs[0].update(|x: i64| i64::from(x as i32)) })),

    defect(Numerics, "tanh", "tanh(50) is NaN, as a quotient of exponentials",
        Compile(Tanh, |w, s| {
            let grown = w.apply(Exp, &[w.with(Mul, s.a, 2.0)]);
            w.select(w.is_within(s.a, 1.0), w.keep(s), w.apply(Div, &[w.with(Sub, grown, 1.0), w.with(Add, grown, 1.0)]))
        })),
    defect(Numerics, "program/bf16", "a store truncates",
        Each(|g| g.restore(|w, out| match (out.dtype, out.reduction) {
            (DType::BF16, None) => w.on_bits(And, out.value, -65_536.0),
            _ => out.value,
        }))),
    defect(Numerics, "program/f32", "exp is 50 ULP off", Compile(Exp, |w, s| w.with(Mul, w.keep(s), 1.0 + 3e-6))),
    defect(Numerics, "program/f32", "a division multiplies by the reciprocal",
        Compile(Div, |w, s| w.apply(Mul, &[s.a, w.apply(Div, &[w.number(s.ty, 1.0), s.b])]))),
    defect(Numerics, "program/f32", "sin reduces a large argument with a rounded period",
        Compile(Sin, |w, s| w.select(w.is_within(s.a, 1e5), w.keep(s), w.apply(Sin, &[w.with(Rem, s.a, TAU)])))),
    defect(Numerics, "program/f32", "products are flushed to zero, which is not declared",
        Compile(Mul, |w, s| w.flushed(w.keep(s)))),
    defect(Numerics, "program/f64", "round takes ties upwards", Compile(Round, |w, s| w.apply(Floor, &[w.with(Add, s.a, 0.5)]))),
    defect(Numerics, "program/f64", "log1p is the log of a sum", Compile(Log1p, |w, s| w.apply(Log, &[w.with(Add, s.a, 1.0)]))),
    defect(Numerics, "program/f64", "negation subtracts from 0, and loses the sign of zero",
        Compile(Neg, |w, s| w.apply(Sub, &[w.number(s.ty, 0.0), s.a]))),
    defect(Numerics, "mul/f64", "a number is passed as an f32", Compile(Scalar, |w, s| w.through(w.keep(s), Type::F32))),
    defect(Numerics, "core::matmul/f32", "large factors are cut to TF32, which is not declared",
        Before(|c| if c[0].row() >= 32 { (0..2).for_each(|n| c[n].map(|x: f64| f64::from_bits(x.to_bits() >> 42 << 42))) })),
    defect(Numerics, "_softmax", "the maximum is not subtracted, so exp overflows",
        Before(|c| c[0].map(|x: f64| if x > 88.73 { INFINITY } else { x }))),

    defect(Contraction, "program/f32", "the compiler sees through a barrier", Each(contract_across_barriers)),
    defect(Contraction, "program/f64", "the prologue's compiler sees through a barrier",
        Each(|g| if g.program.prologue_count() == g.program.instructions().len() { contract_across_barriers(g) })),
    defect(Contraction, "program/f32", "a sum takes in the product behind a barrier",
        Launch(|mut g| { g.rewrite(without_barrier); run_contracting_sums(g) })),
    defect(Contraction, "program/f32", "it declares never_contracts, and fuses multiply-adds",
        Each(|g| g.rewrite(contracted))).declaring_never_contracts(),
    defect(Contraction, "program/f64", "it declares never_contracts, and fuses multiply-adds",
        Each(|g| g.rewrite(contracted))).declaring_never_contracts(),
    defect(Contraction, "program/f64", "it declares never_contracts, and a sum takes in its products",
        Launch(run_contracting_sums)).declaring_never_contracts(),

    defect(UnstableStableSort, "core::sort/i32", "equal keys change order in rows over 2,048",
        Instead(|c| if c[0].row() > 2048 { sort_reversed(c) } else { c.run() })),
    defect(UnstableStableSort, "core::sort/i64", "a descending sort reverses an ascending one",
        Instead(|c| if c.integer(1) == 1 { sort_reversed(c) } else { c.run() })),
    defect(UnstableStableSort, "core::sort/f32", "-0 sorts before 0",
        Instead(|c| sort_by_key(c, |x: f64| if x == 0.0 && x.is_sign_negative() { -1e-45 } else { x }))),
];

/// Changes the values that go into such reductions.
fn reduced(group: &mut Group, reduction: Reduction, change: fn(&Writer, u32) -> u32) {
    group.restore(
        |w, out| if out.reduction == Some(reduction) { change(w, out.value) } else { out.value },
    );
}

fn contract_across_barriers(group: &mut Group) {
    group.rewrite(without_barrier);
    group.rewrite(contracted);
}

fn without_nan(w: &Writer, step: Step) -> u32 {
    w.or_else(w.keep(step), step.b)
}

fn index_of_padding(call: &Call) {
    let length = call[0].row();
    let mut values = call.outputs[0].read::<f64>().into_iter();
    if length.count_ones() > 1 {
        call.outputs[1]
            .update(|index| if values.next() == Some(INFINITY) { length } else { index });
    }
}

/// Orders by other keys, and gives the true values.
fn sort_by_key<T: crate::view::Element>(mut call: Call, key: fn(T) -> T) -> Result<()> {
    let (values, length) = (call[0].read::<T>(), call[0].row() as usize);
    call[0].map(key);
    call.run()?;
    let indices = call.outputs[1].read::<i64>().into_iter().enumerate();
    let sorted = indices.map(|(place, index)| values[place / length * length + index as usize]);
    call.outputs[0].write(&sorted.collect::<Vec<_>>());
    Ok(())
}

fn sort_reversed(mut call: Call) -> Result<()> {
    call[0].flip(1);
    call.run().map(|()| call.outputs[1].update(|index: i64| call[0].row() - 1 - index))
}

fn in_tiles(call: &Call, tile: i64) -> Result<()> {
    let depth = call[0].row();
    (0..depth).step_by(tile as usize).try_for_each(|start| {
        let (mut part, length) = (call.clone(), tile.min(depth - start));
        part[0].narrow(2, start, length);
        part[1].narrow(1, start, length);
        if start == 0 { part.run() } else { accumulate::<f64>(&part, |old, new| old + new) }
    })
}

fn sum_rounded_parts(group: Group) -> Result<()> {
    group.run()?;
    let length = group.row_length() as usize;
    for (index, output) in group.program.outputs().iter().enumerate() {
        if (output.dtype, output.reduction) == (DType::BF16, Some(Reduction::Sum)) && length > 256 {
            let totals = group.outputs[index].first_of_rows(group.reduced);
            let terms = group.outputs[index].like(DType::F32);
            group.only(output.value, terms.clone()).run()?;
            let part = |terms: &[f64]| bf16::from_f64(terms.iter().sum()).to_f64();
            let total = |row: &[f64]| row.chunks(256).map(part).sum();
            totals.write(&terms.read().chunks(length).map(total).collect::<Vec<f64>>());
        }
    }
    Ok(())
}
