//! Defects in where elements are read and written.

use opdock_plugin::program::InputKind::{Tensor, Uniform};
use opdock_plugin::{Reduction, Result};

use super::Fault::*;
use super::Kind::*;
use super::{Defect, defect, lose};
use crate::call::Call;
use crate::group::Group;
use crate::view::View;

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(StridedWriteLost, "addcdiv/f32", "a staged output is not copied back",
        Each(|g| lose_if_strided(&mut g.outputs[0]))),
    defect(StridedWriteLost, "program/f16", "a permuted output is written in row-major order",
        Each(|g| g.outputs.iter_mut().filter(|out| out.is_dense()).for_each(View::ignore_strides))),
    defect(StridedWriteLost, "core::scatter/i16", "a staged target is not copied back",
        Before(|c| lose_if_strided(&mut c[0]))),
    defect(StridedWriteLost, "_foreach_add_.List/f64", "only the first entry is copied back",
        List(|all| all[1..].iter_mut().for_each(|g| lose_if_strided(&mut g.outputs[0])))),

    defect(StridedInputReadAsDense, "convolution", "the weight's strides are ignored",
        Before(|c| if c[1].is_dense() { c[1].ignore_strides() })),
    defect(StridedInputReadAsDense, "addcdiv/f64", "the divisor's strides are ignored",
        Each(|g| g.inputs.iter_mut().skip(2).for_each(View::ignore_strides))),
    defect(StridedInputReadAsDense, "core::gather/i16", "the index's strides are ignored",
        Before(|c| c[1].ignore_strides())),
    defect(StridedInputReadAsDense, "core::matmul/f64", "the leading dimension of a is taken to be k",
        Before(|c| if c[0].strides[2] == 1 { c[0].strides[1] = c[0].strides[1].min(c[0].row()) })),
    defect(StridedInputReadAsDense, "core::matmul/f32", "a b that is shared by the batch is stepped through",
        Before(|c| if c[1].strides[0] == 0 { c[1].strides[0] = c[1].shape[1] * c[1].row() })),

    defect(OffsetIgnored, "mul/i32", "the second operand is read from element 0",
        Each(|g| g.inputs.iter_mut().skip(1).for_each(|view| view.offset = 0))),
    defect(OffsetIgnored, "program/f64", "a uniform input is read from element 0",
        Each(|g| g.inputs_of(Uniform).for_each(|view| view.offset = 0))),
    defect(OffsetIgnored, "core::scan/i64", "the output is written from element 0",
        Before(|c| c.outputs[0].offset = 0)),
    defect(OffsetIgnored, "program/bf16", "a load of pairs rounds an odd offset down",
        Each(|g| if g.is_flat() && g.row() >= 32 { g.inputs_of(Tensor).for_each(|view| view.offset &= !1) })),

    defect(WriteOutsideTheView, "fill/bool", "the address is rounded down to a word",
        Each(|g| { let (early, n) = (g.outputs[0].offset % 4, g.outputs[0].numel()); g.keep_flat(-early, n + early) })),
    defect(WriteOutsideTheView, "fill/f32", "a fill with zero clears the gaps between rows too",
        Each(|g| if g.scalars[0] == 0 { g.outputs[0] = span(&g.outputs[0]) })),
    defect(WriteOutsideTheView, "program/i8", "the last vector is stored whole",
        Each(|g| g.keep_flat(0, (g.outputs[0].numel() + 15) / 16 * 16))),
    defect(WriteOutsideTheView, "core::gather/u8", "the output is padded with zeros to a word",
        After(|c| { let n = c.outputs[0].numel(); if n % 4 > 0 { c.outputs[0].range(n, 4 - n % 4).update(|_| 0) } })),

    defect(InputModified, "core::sort/f32", "the keys of long rows are its scratch space",
        After(|c| if c[0].row() > 512 && c[0].is_contiguous() { c[0].copy_from(&c.outputs[0]) })),
    defect(InputModified, "core::scatter/f64", "an index out of range is replaced with -1 in place",
        After(|c| c[1].update(|at: i64| if at < c[0].shape[1] { at } else { -1 }))),
    defect(InputModified, "_foreach_add_.List/f32", "the other list is scaled in place",
        Launch(|g| g.run().map(|()| g.inputs[1].update(|x: f64| x * f64::from_bits(g.scalars[0] as u64))))),

    defect(OutputLeftUnwritten, "core::gather/f32", "an index out of range relies on fresh memory being zero",
        Instead(gather_without_zeros)),
    defect(OutputLeftUnwritten, "core::matmul/i32", "a split k adds into an output that was not cleared",
        Instead(|c| if c[0].row() > 256 { accumulate::<i64>(&c, i64::wrapping_add) } else { c.run() })),
    defect(OutputLeftUnwritten, "program/i64", "a reduction of one element is skipped",
        List(|all| all.retain(|g| g.reduced == 0 || g.shape().iter().rev().take(g.reduced).any(|&n| n > 1)))),
    defect(OutputLeftUnwritten, "core::sort/i32", "rows of one key get no indices",
        Before(|c| if c[0].row() == 1 { lose(&mut c.outputs[1]) })),

    defect(NoBoundsCheck, "core::scatter/f32", "an index equal to the extent writes into the neighbour",
        Before(|c| if !c.reduces(Reduction::Product) { c[0].shape[1] += 1 })),
    defect(NoBoundsCheck, "core::gather/f16", "a negative index counts from the end",
        Before(|c| { let n = c[0].shape[1]; c[1].map(|at: i64| if at < 0 { at + n } else { at }) })),

    defect(Aliasing, "add/f32", "in place, the last vector overlaps the one before",
        Launch(overlap_last_vector)),
    defect(Aliasing, "program/f32", "each output is stored before the next one's inputs are read",
        Launch(|g| match g.reduced {
            0 => g.program.outputs().iter().zip(&g.outputs).try_for_each(|(out, view)| g.only(out.value, view.clone()).run()),
            _ => g.run(),
        })),
    defect(Aliasing, "mul/f64", "the first operand is copied to the output, which may be the second",
        Each(|g| if g.inputs.len() == 2 && g.inputs[1].is(&g.outputs[0]) { g.inputs[1] = g.inputs[0].clone() })),
];

fn lose_if_strided(view: &mut View) {
    if !view.is_contiguous() {
        lose(view);
    }
}

/// All from its first element to its last.
fn span(view: &View) -> View {
    let steps = view.shape.iter().zip(&view.strides).map(|(extent, stride)| (extent - 1) * stride);
    view.range(0, steps.sum::<i64>() + 1)
}

fn gather_without_zeros(call: Call) -> Result<()> {
    let mut earlier = call.outputs[0].read::<f64>().into_iter().zip(call[1].read::<i64>());
    call.run()?;
    call.outputs[0].update(|new| match earlier.next() {
        Some((old, index)) if !(0..call[0].shape[1]).contains(&index) => old,
        _ => new,
    });
    Ok(())
}

/// Combines a call's result with what its output held.
pub(super) fn accumulate<T: crate::view::Element>(call: &Call, add: fn(T, T) -> T) -> Result<()> {
    let mut earlier = call.outputs[0].read().into_iter();
    call.run()?;
    call.outputs[0].update(|new| earlier.next().map_or(new, |old| add(old, new)));
    Ok(())
}

fn overlap_last_vector(mut group: Group) -> Result<()> {
    let length = group.outputs[0].numel();
    if group.is_flat() && length > 8 && length % 8 > 0 {
        let mut body = group.clone();
        body.keep_flat(0, length / 8 * 8);
        body.run()?;
        group.keep_flat(length - 8, 8);
    }
    group.run()
}
