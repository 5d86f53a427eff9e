//! Padding. A list holds the amounts before and after each of the last dimensions, the last
//! dimension first, and a negative amount crops.

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout};
use opdock_base::promote::DTypes;

use super::rearrange::remap;
use crate::ops::batching::leading;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Scalar, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    use Border::{Reflect, Replicate};
    table
        .define(
            "constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
            plan_constant,
            sample_constant,
            Bound::Exact,
        )
        .means("Pads the last dimensions with value, or crops them where pad is negative.")
        .batched(&[leading::first]);
    table
        .define(
            "reflection_pad1d(Tensor self, SymInt[2] padding) -> Tensor",
            |args| plan_border(args, 1, Reflect),
            |s| sample_border(s, 1),
            Bound::Exact,
        )
        .means(
            "Pads the spatial dimensions with the mirror image of the elements next to each edge.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "reflection_pad2d(Tensor self, SymInt[4] padding) -> Tensor",
            |args| plan_border(args, 2, Reflect),
            |s| sample_border(s, 2),
            Bound::Exact,
        )
        .means(
            "Pads the spatial dimensions with the mirror image of the elements next to each edge.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "reflection_pad3d(Tensor self, SymInt[6] padding) -> Tensor",
            |args| plan_border(args, 3, Reflect),
            |s| sample_border(s, 3),
            Bound::Exact,
        )
        .means(
            "Pads the spatial dimensions with the mirror image of the elements next to each edge.",
        )
        .batched(&[leading::folded]);
    table
        .define(
            "replication_pad1d(Tensor self, SymInt[2] padding) -> Tensor",
            |args| plan_border(args, 1, Replicate),
            |s| sample_border(s, 1),
            Bound::Exact,
        )
        .means("Pads the spatial dimensions by repeating the elements on each edge.")
        .batched(&[leading::folded]);
    table
        .define(
            "replication_pad2d(Tensor self, SymInt[4] padding) -> Tensor",
            |args| plan_border(args, 2, Replicate),
            |s| sample_border(s, 2),
            Bound::Exact,
        )
        .means("Pads the spatial dimensions by repeating the elements on each edge.")
        .batched(&[leading::folded]);
    table
        .define(
            "replication_pad3d(Tensor self, SymInt[6] padding) -> Tensor",
            |args| plan_border(args, 3, Replicate),
            |s| sample_border(s, 3),
            Bound::Exact,
        )
        .means("Pads the spatial dimensions by repeating the elements on each edge.")
        .batched(&[leading::folded]);
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Border {
    /// Mirrors about the outermost element.
    Reflect,
    /// Repeats the outermost element.
    Replicate,
}

/// Each padded dimension, with the amounts before and after it.
pub(super) fn sides(tensor: &Tensor, pad: &[i64]) -> impl Iterator<Item = (usize, i64, i64)> {
    (0..tensor.rank()).rev().zip(pad.chunks_exact(2)).map(|(dim, pair)| (dim, pair[0], pair[1]))
}

pub(super) fn padded_shape(tensor: &Tensor, pad: &[i64]) -> Dims {
    let mut shape = Dims::from_slice(tensor.shape());
    for (dim, before, after) in sides(tensor, pad) {
        shape[dim] = shape[dim].saturating_add(before.saturating_add(after));
    }
    shape
}

fn plan_constant(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensor, pad, value): (&Tensor, Dims, Scalar) = args.unpack()?;
    let dtype = tensor.dtype();
    ensure!(
        pad.len() % 2 == 0 && pad.len() / 2 <= tensor.rank(),
        "pad {pad:?} must hold two amounts for some dims of self ({tensor:?})"
    );
    let mut kept = tensor.clone();
    for (dim, before, after) in sides(tensor, &pad) {
        let length = (tensor.shape()[dim] + before.min(0)).saturating_add(after.min(0));
        ensure!(length >= 0, "pad {pad:?} crops more than self ({tensor:?}) has");
        kept = kept.narrow(dim as i64, -before.min(0), length)?;
    }
    if pad.iter().all(|&amount| amount <= 0) {
        return Ok(Plan::new([OutputMeta::like(&kept, dtype)?], || Ok(kept)));
    }
    value.check_fits(dtype, "value")?;
    let layout =
        Layout::in_format(&padded_shape(tensor, &pad), tensor.layout().suggested_format())?;
    Ok(Plan::new([OutputMeta::Tensor { layout: layout.clone(), dtype }], move || {
        let padded = Tensor::allocate(args.device, layout, dtype)?;
        padded.fill_(value)?;
        let interior = sides(tensor, &pad).try_fold(padded.clone(), |view, (dim, before, _)| {
            view.narrow(dim as i64, before.max(0), kept.shape()[dim])
        })?;
        interior.copy_(&kept).map(|()| padded)
    }))
}

pub(super) fn plan_border(args: Args<'_>, padded_rank: usize, border: Border) -> Result<Plan<'_>> {
    let (tensor, pad): (&Tensor, Dims) = args.unpack()?;
    let (rank, extents, dtype) = (tensor.rank(), tensor.shape(), tensor.dtype());
    DTypes::NUMBERS.check(dtype, "self")?;
    ensure!(pad.len() == 2 * padded_rank, "padding {pad:?} must hold {} amounts", 2 * padded_rank);
    let batched = rank == padded_rank + 2;
    ensure!(
        (batched || rank == padded_rank + 1) && !extents[usize::from(batched)..].contains(&0),
        "self ({tensor:?}) must have rank {} or {}, and be empty only in its batch",
        padded_rank + 1,
        padded_rank + 2
    );
    let shape = padded_shape(tensor, &pad);
    for (dim, before, after) in sides(tensor, &pad) {
        ensure!(
            border == Border::Replicate || before.max(after) < extents[dim],
            "padding {pad:?} must be less than the extents of self ({tensor:?})"
        );
        ensure!(shape[dim] > 0, "padding {pad:?} leaves nothing of self ({tensor:?})");
    }
    let layout = Layout::in_format(&shape, tensor.layout().suggested_format())?;
    Ok(Plan::new([OutputMeta::Tensor { layout: layout.clone(), dtype }], move || {
        let moved: Vec<usize> = (rank - padded_rank..rank).collect();
        remap(tensor, layout, &moved, |dim, coordinate| {
            let (unpadded, last) = (coordinate - pad[2 * (rank - 1 - dim)], extents[dim] - 1);
            match border {
                Border::Reflect => last - (last - unpadded.abs()).abs(),
                Border::Replicate => unpadded.max(0).min(last),
            }
        })
    }))
}

/// Amounts for the last `count` extents that suit every kind of padding.
fn sample_amounts(s: &mut Sampler<'_>, shape: &[i64], count: usize) -> Value {
    let extents = shape.iter().rev().take(count).flat_map(|&extent| [extent; 2]);
    extents.map(|extent| s.int(-((extent - 1) / 2).min(2)..=(extent - 1).min(3))).collect()
}

fn sample_constant(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let count = s.int(1..=shape.len() as i64) as usize;
    Ok(values![s.tensor(&shape)?, sample_amounts(s, &shape, count), s.number()])
}

pub(super) fn sample_border(s: &mut Sampler<'_>, padded_rank: i64) -> Result<Vec<Value>> {
    let shape = s.shape(padded_rank + 1..=padded_rank + 2);
    Ok(values![s.tensor(&shape)?, sample_amounts(s, &shape, padded_rank as usize)])
}
