//! Defects in row programs, and in the norms that a driver may claim in their place.

use opdock_plugin::program::InputKind;
use opdock_plugin::program::Opcode::{Max, Narrow, Reduce};
use opdock_plugin::{DType, Reduction, Result, Type};

use super::Fault::*;
use super::Kind::*;
use super::{Defect, defect};
use crate::call::Argument;
use crate::contraction::{run_contracting_sums, without_barrier};
use crate::group::Group;
use crate::rows::{Cut, MAX_ROW};
use crate::view::View;
use crate::writer::{Step, Writer};

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(StaleCache, "row_program/f32", "a maximum starts from that of the row before",
        Rows(|cut| cut.run_with(maximum_across_rows))),
    defect(StaleCache, "row_program/f64", "two sums in succession share their accumulator",
        Rows(shared_accumulator)),
    defect(PaddingOrInitialValue, "row_program/f32", "a maximum starts from 0",
        Compile(Reduce, |w, s| with_terms(w, s, Reduction::Max, |x| w.with(Max, x, 0.0)))),
    defect(NanDropped, "row_program/f16", "a maximum skips NaN",
        Compile(Reduce, |w, s| with_terms(w, s, Reduction::Max, |x| w.or_else(x, w.number(s.ty, f64::NEG_INFINITY))))),

    defect(TailOrVectorBody, "row_program/f32", "a reduction drops the last partial tile of a long row",
        Rows(|cut| cut.run_with(|g| { let n = g.row(); run_first(g, if n > 1024 { n / 1024 * 1024 } else { n }) }))),
    defect(TailOrVectorBody, "row_program/bf16", "a maximum misses the last element of a row over 4,096",
        Rows(|cut| cut.run_with(|g| { let n = g.row(); let lost = n > 4096 && g.reduction() == Some(Reduction::Max); run_first(g, n - i64::from(lost)) }))),
    defect(LaunchLimit, "row_program/i32", "a row of max_row elements has no room for its last",
        Each(|g| g.limit(g.shape().len() - 1, MAX_ROW - 1))),
    defect(LaunchLimit, "row_program/f64", "there is one work group for each row, up to 65,535",
        Each(|g| if g.reduced < g.shape().len() { g.limit(0, 65_535) })),
    defect(RankOrDimension, "row_program/i16", "only the last of several dimensions is reduced",
        Rows(|cut| cut.run_with(|mut g| { (1..g.reduced).for_each(|back| g.limit(g.shape().len() - 1 - back, 1)); g.run() }))),
    defect(TensorList, "row_program/f32", "the first group's rows set the length of all",
        List(|all| { let n = all[0].row(); all.iter_mut().for_each(|g| g.limit(g.shape().len() - 1, n)) })),

    defect(OutputLeftUnwritten, "row_program/f32", "an output for each row is written for the first row only",
        Rows(|mut cut| { cut.per_row.iter_mut().for_each(|g| g.limit(0, 1)); cut.run() })),
    defect(Aliasing, "row_program/f32", "outputs hold values between passes, though one may be an input",
        Rows(store_before_last_pass)),
    defect(Aliasing, "row_program/i64", "a row's own outputs are stored before its last pass reads a row input",
        Rows(|cut| cut.reductions.iter().chain(&cut.per_row).chain(&cut.per_element).try_for_each(Group::run))),
    defect(StridedInputReadAsDense, "row_program/f16", "a row input is indexed by the row's number",
        Each(|g| { let reduced = g.reduced; g.inputs_of(InputKind::Row).for_each(|view| index_by_row(view, reduced)) })),

    defect(NarrowAccumulator, "row_program/bf16", "a sum is kept in the dtype of the input",
        Compile(Reduce, |w, s| if s.ty == Type::F32 { w.push(Narrow, s.ty, &[w.keep(s)], DType::BF16.code().into()) } else { w.keep(s) })),
    defect(IntegerMangled, "row_program/i64", "lanes exchange 32 bits of a total",
        Compile(Reduce, |w, s| if s.ty == Type::I64 { w.through(w.keep(s), Type::I32) } else { w.keep(s) })),
    defect(Numerics, "row_program/i32", "a value of the prologue is hoisted out of its sum",
        Each(hoist_invariant_terms)),
    defect(Contraction, "row_program/f32", "a sum takes in the product behind a barrier",
        Rows(|cut| cut.run_with(|mut g| { g.rewrite(without_barrier); run_contracting_sums(g) }))),

    defect(Numerics, "_fused_rms_norm/f32", "an absent eps is 1e-6",
        Before(|c| if matches!(c.arguments[3], Argument::Absent) { c.arguments[3] = Argument::Real(1e-6) })),
    defect(NarrowAccumulator, "_fused_rms_norm/f16", "the reciprocal roots are kept in f16",
        After(|c| c.outputs[1].copy_from(&c.outputs[1].cast(DType::F16)))),
    defect(RankOrDimension, "rms_norm/bf16", "without a weight, only the last dimension is normalized",
        Before(|c| c.arguments[1] = Argument::Integers(vec![c[0].row()]))),
    defect(Numerics, "_fused_rms_norm_backward/f32", "the input's gradient leaves out the weight",
        Before(|c| c.arguments[4] = Argument::Absent)),
];

/// Changes the floats that go into such a reduction.
fn with_terms(w: &Writer, step: Step, reduction: Reduction, change: impl Fn(u32) -> u32) -> u32 {
    let chosen = step.immediate == u64::from(reduction.code()) && step.ty.is_float();
    w.keep(if chosen { Step { a: change(step.a), ..step } } else { step })
}

/// Runs a reduction over the first elements of its last dimension.
fn run_first(mut reduction: Group, elements: i64) -> Result<()> {
    reduction.limit(reduction.shape().len() - 1, elements);
    reduction.run()
}

fn maximum_across_rows(reduction: Group) -> Result<()> {
    reduction.run()?;
    let totals = reduction.outputs[0].first_of_rows(reduction.reduced);
    if reduction.reduction() == Some(Reduction::Max) && totals.dtype.is_float() {
        let mut before = f64::NEG_INFINITY;
        totals.update(|own: f64| {
            before = if before > own { before } else { own };
            before
        });
    }
    Ok(())
}

fn shared_accumulator(cut: Cut) -> Result<()> {
    let mut last_sum: Option<View> = None;
    cut.run_with(|reduction| {
        reduction.run()?;
        let totals = reduction.outputs[0].first_of_rows(reduction.reduced);
        let sum = (reduction.reduction() == Some(Reduction::Sum)).then_some(totals);
        if let (Some(earlier), Some(sum)) = (&last_sum, &sum) {
            earlier.copy_from(sum);
        }
        last_sum = sum;
        Ok(())
    })
}

fn store_before_last_pass(cut: Cut) -> Result<()> {
    if cut.reductions.len() > 1 {
        cut.reductions.iter().chain(&cut.per_element).try_for_each(Group::run)?;
    }
    cut.run()
}

fn index_by_row(view: &mut View, reduced: usize) {
    let mut dense = view.first_of_rows(reduced);
    if view.strides.iter().any(|&stride| stride != 0) {
        dense.ignore_strides();
        *view = dense.expanded(&view.shape);
    }
}

/// A sum of what the prologue has computed takes it once.
fn hoist_invariant_terms(group: &mut Group) {
    let prologue = group.program.prologue_count() as u32;
    group.rewrite(|w, step| match step.opcode == Reduce && step.a < prologue {
        true => w.keep(Step { immediate: Reduction::Max.code().into(), ..step }),
        false => w.keep(step),
    });
}
