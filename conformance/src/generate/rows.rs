//! The row programs that a driver with `max_row` is given.
//!
//! Most are exact on small integers, so that one lost element shows in a row of any length. The
//! others are those that models run.

use fastrand::Rng;
use opdock_plugin::Reduction::{self, Max, Min, Sum};
use opdock_plugin::program::InputKind::{Position, Row, Tensor};
use opdock_plugin::program::Opcode::{self, Add, Div, Eq, Exp, Le, Mul, Select, Sqrt, Sub};
use opdock_plugin::program::Program;
use opdock_plugin::{DType, Type};

use super::Effort;
use super::contraction::{Promise, unit_products};
use super::programs::{Extras, arbitrary};
use super::sketch::Sketch;
use crate::description::{Declared, Limits};

/// The longest row of a default run and of a thorough one, if the driver takes it.
const LONGEST_ROWS: [usize; 2] = [1 << 17, 1 << 21];

/// Writes the instructions and outputs of a program on one dtype.
type Form = fn(&mut Sketch<'_>, DType);

pub(super) fn all(
    limits: &Limits,
    declared: &Declared,
    seed: u64,
    thorough: bool,
) -> Vec<(Program, Effort)> {
    let written = |write: &dyn Fn(&mut Sketch<'_>)| {
        let mut sketch = Sketch::new(limits);
        write(&mut sketch);
        sketch.finish().map_or_else(|| sketch.packed(usize::MAX), |whole| vec![whole])
    };
    let longest = declared.max_row.map(|most| most.min(LONGEST_ROWS[usize::from(thorough)]) as i64);
    let mut programs = Vec::new();
    let mut add = |new: Vec<Program>, sweep, slow| {
        for program in new.into_iter().filter(Program::is_row_program) {
            let operands = if slow { program.inputs().len() + program.outputs().len() } else { 0 };
            let longest_row = longest.filter(|_| slow);
            let effort = Effort {
                sweep,
                operands,
                slow,
                huge: false,
                tiled: false,
                longest_row,
                large: false,
            };
            programs.push((program, effort));
        }
    };
    for &dtype in &declared.dtypes {
        let mut run = |forms: &[Form], sweep, slow| {
            forms.iter().for_each(|form| add(written(&|sketch| form(sketch, dtype)), sweep, slow));
        };
        run(&[every_reduction], 39, false);
        if dtype == DType::Bool {
            continue;
        }
        run(&[centered], 26, true);
        if !dtype.is_narrow() {
            run(&[three_passes, same_along_the_row, first_maximum], 26, false);
        }
        if dtype.is_float() {
            run(&[softmax, masked_softmax, layer_norm, layer_norm_gradient], 13, false);
        }
    }
    for promise in Promise::all(limits) {
        for &ty in limits.types.iter().filter(|ty| ty.is_float()) {
            add(written(&|sketch| rounded_sum(sketch, ty, promise)), 26, false);
        }
    }
    let (random, has_barrier) =
        (&mut Rng::with_seed(seed), limits.opcodes.contains(&Opcode::Barrier));
    for turn in 0..if thorough { 100 } else { 18 } {
        let extras = Extras { barriers: has_barrier && turn % 3 == 0, rows: true };
        let attempt = |_| arbitrary(limits, random, 1 + turn % 4, 3 + turn % 18, extras);
        add(
            (0..200).filter_map(attempt).find(Program::is_row_program).into_iter().collect(),
            7,
            false,
        );
    }
    programs
}

/// Every reduction in one pass, each an output for its row.
fn every_reduction(sketch: &mut Sketch<'_>, dtype: DType) {
    let (x, counted) =
        (sketch.load(Tensor, dtype), if dtype == DType::Bool { DType::I32 } else { dtype });
    let x = sketch.cast(x, counted.loads_as());
    for &reduction in Reduction::ALL {
        let total = sketch.reduce(reduction, x);
        sketch.store_as(total, counted, None);
    }
}

/// `x - max(x) + offset` and `sum(x)`: an input and an output of each kind.
fn centered(sketch: &mut Sketch<'_>, dtype: DType) {
    let (x, offset) = (sketch.load(Tensor, dtype), sketch.load(Row, dtype));
    let (greatest, sum) = (sketch.reduce(Max, x), sketch.reduce(Sum, x));
    let below = sketch.apply(Sub, &[x, greatest]);
    let moved = sketch.apply(Add, &[below, offset]);
    sketch.store_as(moved, dtype, None);
    sketch.store_as(sum, dtype, None);
}

/// Three reductions, each of which needs the one before. The first output is known after one pass,
/// but may be an input that the later passes read. The last may be the row input.
fn three_passes(sketch: &mut Sketch<'_>, dtype: DType) {
    let (x, running) = (sketch.load(Tensor, dtype), sketch.load(Row, dtype));
    let mut minus = |reduction, value| {
        let total = sketch.reduce(reduction, value);
        (total, sketch.apply(Sub, &[x, total]))
    };
    let (_, early) = minus(Min, x);
    let (_, middle) = minus(Sum, early);
    let (greatest, late) = minus(Max, middle);
    let [late, updated] = [late, greatest].map(|value| sketch.apply(Add, &[value, running]));
    [early, late, updated].into_iter().for_each(|value| sketch.store_as(value, dtype, None));
}

/// Sums of a scalar, of a row input and of a reduction, which count each element of the row. An
/// output that is the same for the whole group is stored for each row.
fn same_along_the_row(sketch: &mut Sketch<'_>, dtype: DType) {
    let (x, per_row) = (sketch.load(Tensor, dtype), sketch.load(Row, dtype));
    let (scalar, greatest) = (sketch.scalar(dtype.loads_as()), sketch.reduce(Max, x));
    for value in [scalar, per_row, greatest] {
        let sum = sketch.reduce(Sum, value);
        sketch.store_as(sum, dtype, None);
    }
    sketch.store_as(scalar, dtype, None);
}

/// The least position at which a row has its maximum: reductions of two types.
fn first_maximum(sketch: &mut Sketch<'_>, dtype: DType) {
    let (x, position) = (sketch.load(Tensor, dtype), sketch.load(Position, DType::I64));
    let (greatest, nowhere) = (sketch.reduce(Max, x), sketch.constant(Type::I64, i64::MAX as u64));
    let is_greatest = sketch.apply(Eq, &[x, greatest]);
    let candidate = sketch.apply(Select, &[is_greatest, position, nowhere]);
    let first = sketch.reduce(Min, candidate);
    sketch.store_as(first, DType::I64, None);
}

fn softmax(sketch: &mut Sketch<'_>, dtype: DType) {
    let x = sketch.load(Tensor, dtype);
    store_softmax(sketch, x, dtype);
}

/// As in attention, a mask of bools and a causal one hide some of each row, or all of it.
fn masked_softmax(sketch: &mut Sketch<'_>, dtype: DType) {
    let (x, mask) = (sketch.load(Tensor, dtype), sketch.load(Tensor, DType::Bool));
    let (ahead, last) = (sketch.load(Position, DType::I64), sketch.scalar(Type::I64));
    let hidden = sketch.constant(dtype.loads_as(), f64::NEG_INFINITY.to_bits());
    let is_past = sketch.apply(Le, &[ahead, last]);
    let is_seen = sketch.apply(Opcode::Or, &[mask, is_past]);
    let masked = sketch.apply(Select, &[is_seen, x, hidden]);
    store_softmax(sketch, masked, dtype);
}

fn store_softmax(sketch: &mut Sketch<'_>, x: u32, dtype: DType) {
    let greatest = sketch.reduce(Max, x);
    let below = sketch.apply(Sub, &[x, greatest]);
    let weight = sketch.apply(Exp, &[below]);
    let sum = sketch.reduce(Sum, weight);
    let share = sketch.apply(Div, &[weight, sum]);
    sketch.store_as(share, dtype, None);
}

/// With a weight, and the statistics as outputs of the wide type.
fn layer_norm(sketch: &mut Sketch<'_>, dtype: DType) {
    let (ty, [x, weight]) = (dtype.loads_as(), [(); 2].map(|()| sketch.load(Tensor, dtype)));
    let [one, epsilon] = [1.0, 0.125].map(|real: f64| sketch.constant(ty, real.to_bits()));
    let count = sketch.reduce(Sum, one);
    let mean_of = |sketch: &mut Sketch<'_>, value| {
        let sum = sketch.reduce(Sum, value);
        sketch.apply(Div, &[sum, count])
    };
    let mean = mean_of(sketch, x);
    let centered = sketch.apply(Sub, &[x, mean]);
    let square = sketch.apply(Mul, &[centered, centered]);
    let variance = mean_of(sketch, square);
    let padded = sketch.apply(Add, &[variance, epsilon]);
    let deviation = sketch.apply(Sqrt, &[padded]);
    let normalized = sketch.apply(Div, &[centered, deviation]);
    let scaled = sketch.apply(Mul, &[normalized, weight]);
    sketch.store_as(scaled, dtype, None);
    [mean, deviation].into_iter().for_each(|statistic| sketch.store(statistic));
}

/// Two sums in one pass, over values that need a row input of the wide type.
fn layer_norm_gradient(sketch: &mut Sketch<'_>, dtype: DType) {
    let [gradient, x] = [(); 2].map(|()| sketch.load(Tensor, dtype));
    let mean = sketch.operand(Row, dtype.loads_as());
    let centered = sketch.apply(Sub, &[x, mean]);
    let product = sketch.apply(Mul, &[gradient, centered]);
    let [shift, slope] = [gradient, product].map(|value| sketch.reduce(Sum, value));
    let along = sketch.apply(Mul, &[centered, slope]);
    let shifted = sketch.apply(Sub, &[gradient, shift]);
    let result = sketch.apply(Sub, &[shifted, along]);
    sketch.store_as(result, dtype, None);
}

/// A sum of products that must be rounded first.
fn rounded_sum(sketch: &mut Sketch<'_>, ty: Type, promise: Promise) {
    let term = unit_products(sketch, ty, promise);
    let sum = sketch.reduce(Sum, term);
    sketch.store(sum);
}
