//! Tensors made of whole others: concatenation, tiling, and a copy with one part replaced.

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout, axis};
use opdock_base::promote::promote;
use opdock_plugin::program::InputKind;
use smallvec::{SmallVec, smallvec};

use crate::ops::batching::{along, leading};
use crate::ops::foreach::list_length;
use crate::ops::program::{Graph, Store};
use crate::ops::router::{Group, Launches};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define("cat(Tensor[] tensors, int dim=0) -> Tensor", plan_cat, sample_cat, Bound::Exact)
        .means("Joins tensors along a dimension that they have.")
        .batched(&[along::dims]);
    table
        .define(
            "stack(Tensor[] tensors, int dim=0) -> Tensor",
            plan_stack,
            sample_stack,
            Bound::Exact,
        )
        .means("Joins tensors of one shape along a new dimension.")
        .batched(&[along::stack]);
    table
        .define(
            "repeat(Tensor self, SymInt[] repeats) -> Tensor",
            plan_repeat,
            sample_repeat,
            Bound::Exact,
        )
        .means("Tiles self the given number of times along each dimension.")
        .batched(&[leading::repeat]);
    table
        .define(
            "select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor",
            |args| {
                let (dim, index) = args.skip(2).unpack()?;
                plan_replaced(args, move |layout| layout.select(dim, index))
            },
            sample_select,
            Bound::Exact,
        )
        .means("Gives self with src in place of one position along dim.")
        .batched(&[along::select_scatter]);
    table
        .define(
            "slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor",
            |args| {
                let (dim, start, end, step): (_, Option<_>, Option<_>, _) =
                    args.skip(2).unpack()?;
                let (start, end) = (start.unwrap_or(0), end.unwrap_or(i64::MAX));
                plan_replaced(args, move |layout| layout.slice(dim, start, end, step))
            },
            sample_slice,
            Bound::Exact,
        )
        .means("Gives self with src in place of a slice along dim.")
        .batched(&[along::dims]);
}

fn common_dtype(tensors: &[&Tensor]) -> Result<DType> {
    list_length([("tensors", tensors.len())])?;
    Ok(tensors.iter().map(|tensor| tensor.dtype()).fold(DType::Bool, promote))
}

/// The result has its channels last if all the parts do.
fn joined_layout<'a>(shape: &[i64], parts: impl IntoIterator<Item = &'a Layout>) -> Result<Layout> {
    let formats = parts.into_iter().map(Layout::suggested_format);
    let agreed = formats.reduce(|a, b| if a == b { a } else { MemoryFormat::Contiguous });
    Layout::in_format(shape, agreed.unwrap_or(MemoryFormat::Contiguous))
}

fn plan_cat(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensors, dim): (Vec<&Tensor>, i64) = args.unpack()?;
    let dtype = common_dtype(&tensors)?;
    // For its history's sake, ATen lets the shape [0] stand beside any other.
    let parts = || tensors.iter().copied().enumerate().filter(|(_, part)| part.shape() != [0]);
    let Some((_, first)) = parts().next() else {
        return Ok(Plan::new([OutputMeta::new(&[0], dtype)?], move || {
            Tensor::empty(args.device, &[0], dtype)
        }));
    };
    ensure!(first.rank() > 0, "tensors holds {first:?}, which has no dim to join along");
    let (along, mut shape) = (first.axis(dim)?, Dims::from_slice(first.shape()));
    shape[along] = 0;
    for (index, part) in parts() {
        let fits = |at: usize| at == along || part.shape()[at] == shape[at];
        ensure!(
            part.rank() == shape.len() && (0..shape.len()).all(fits),
            "entry {index} of tensors ({part:?}) cannot join {first:?} along dim {dim}"
        );
        shape[along] = shape[along].saturating_add(part.shape()[along]);
    }
    let layout = joined_layout(&shape, tensors.iter().map(|tensor| tensor.layout()))?;
    Ok(Plan::new([OutputMeta::Tensor { layout: layout.clone(), dtype }], move || {
        let joined = Tensor::allocate(args.device, layout, dtype)?;
        let mut end = 0;
        let slots = tensors.into_iter().filter(|part| part.numel() > 0).map(|part| {
            let length = part.shape()[along];
            end += length;
            Ok((part, joined.narrow(dim, end - length, length)?))
        });
        fill_slots(&slots.collect::<Result<Vec<_>>>()?).map(|()| joined)
    }))
}

fn plan_stack(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensors, dim): (Vec<&Tensor>, i64) = args.unpack()?;
    let (dtype, first) = (common_dtype(&tensors)?, tensors[0]);
    for (index, part) in tensors.iter().enumerate() {
        ensure!(
            part.shape() == first.shape(),
            "entry {index} of tensors ({part:?}) differs in shape from the first ({first:?})"
        );
    }
    let layout = stacked_layout(&tensors, axis(dim, first.rank() + 1)?)?;
    Ok(Plan::new([OutputMeta::Tensor { layout: layout.clone(), dtype }], move || {
        let joined = Tensor::allocate(args.device, layout, dtype)?;
        let slots =
            tensors.into_iter().zip(0..).map(|(part, at)| Ok((part, joined.select(dim, at)?)));
        fill_slots(&slots.collect::<Result<Vec<_>>>()?).map(|()| joined)
    }))
}

/// ATen joins the parts along their own dimension `along` and splits that. Only a new last
/// dimension is added to each part first.
fn stacked_layout(parts: &[&Tensor], along: usize) -> Result<Layout> {
    let (mut shape, count) = (Dims::from_slice(parts[0].shape()), parts.len() as i64);
    shape.insert(along, count);
    if along == parts[0].rank() {
        let parts = parts.iter().map(|part| part.layout().unsqueeze(-1));
        return joined_layout(&shape, &parts.collect::<Result<Vec<_>>>()?);
    }
    let mut unsplit = Dims::from_slice(parts[0].shape());
    unsplit[along] = unsplit[along].saturating_mul(count);
    let joined = joined_layout(&unsplit, parts.iter().map(|part| part.layout()))?;
    let mut strides = Dims::from_slice(joined.strides());
    strides.insert(along, strides[along].saturating_mul(shape[along + 1].max(1)));
    Layout::new(&shape, &strides, 0)
}

/// Copies each part to its slot of a new tensor, in one launch for each dtype among the parts.
/// `_foreach_copy_` could not tell that slots which interleave are apart, and would go one by one.
pub(in crate::ops) fn fill_slots(slots: &[(&Tensor, Tensor)]) -> Result<()> {
    let mut copies = SmallVec::<[_; 1]>::new();
    for (part, slot) in slots {
        if copies.iter().all(|(dtype, _)| *dtype != part.dtype()) {
            let graph = Graph::default();
            let store = Store::new(graph.input(InputKind::Tensor, part.dtype()), slot.dtype());
            copies.push((part.dtype(), graph.finish(&[store])?.program));
        }
    }
    let mut launches = Launches::new(slots.len());
    for (dtype, program) in &copies {
        for (part, slot) in slots.iter().filter(|(part, _)| part.dtype() == *dtype) {
            let operands = smallvec![(*part).into(), slot.into()];
            launches.push(slot.device(), program, Group::new(slot.shape(), operands, smallvec![]));
        }
    }
    launches.run()
}

fn plan_repeat(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensor, repeats): (&Tensor, Dims) = args.unpack()?;
    ensure!(
        repeats.len() >= tensor.rank() && repeats.iter().all(|&times| times >= 0),
        "repeats {repeats:?} must hold a count for each dim of self ({tensor:?})"
    );
    let mut tile = Dims::from_elem(1, repeats.len() - tensor.rank());
    tile.extend_from_slice(tensor.shape());
    let shape: Dims = tile.iter().zip(&repeats).map(|(a, &b)| a.saturating_mul(b)).collect();
    Ok(Plan::new([OutputMeta::new(&shape, tensor.dtype())?], move || {
        // Each step at least doubles the size, so all of them cost at most twice the last.
        let mut tiled = tensor.clone();
        for (dim, &times) in repeats.iter().enumerate().rev().filter(|&(_, &times)| times > 1) {
            let blocks = tiled.reshape(&[tile[..dim].iter().product(), 1, -1])?;
            tiled = blocks.expand(&[-1, times, -1])?.contiguous()?;
        }
        tiled.reshape(&shape)
    }))
}

/// A copy of `self` with `src` in the view that `part` chooses.
fn plan_replaced<'a>(
    args: Args<'a>,
    part: impl Fn(&Layout) -> Result<Layout> + 'a,
) -> Result<Plan<'a>> {
    let (tensor, source): (&Tensor, &Tensor) = args.unpack()?;
    let slot = part(tensor.layout())?;
    ensure!(
        slot.shape() == source.shape(),
        "src ({source:?}) must have the shape {:?} of the part that it replaces",
        slot.shape()
    );
    Ok(Plan::new([OutputMeta::like(tensor, tensor.dtype())?], move || {
        let copy = tensor.duplicate()?;
        copy.with_layout(part(copy.layout())?)?.copy_(source).map(|()| copy)
    }))
}

fn sample_cat(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let mut shape = s.shape(1..=4);
    let dim = s.dim(shape.len());
    let along = axis(dim, shape.len())?;
    let longest = shape[along];
    let parts = (0..s.int(1..=4)).map(|_| {
        shape[along] = s.int(1..=longest);
        s.tensor(&shape)
    });
    Ok(values![parts.collect::<Result<Value>>()?, dim])
}

fn sample_stack(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=3);
    let parts = (0..s.int(1..=4)).map(|_| s.tensor(&shape)).collect::<Result<Value>>()?;
    Ok(values![parts, s.dim(shape.len() + 1)])
}

fn sample_repeat(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=3);
    let rank = shape.len() as i64 + s.int(0..=1);
    let repeats: Value = (0..rank).map(|_| s.pick(&[1, 1, 2, 3])).collect();
    Ok(values![s.tensor(&shape)?, repeats])
}

fn sample_select(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let mut shape = s.shape(1..=4);
    let (tensor, dim) = (s.tensor(&shape)?, s.dim(shape.len()));
    let extent = shape.remove(tensor.axis(dim)?);
    Ok(values![tensor, s.tensor(&shape)?, dim, s.int(-extent..=extent - 1)])
}

fn sample_slice(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let (tensor, dim, step) = (s.tensor(&shape)?, s.dim(shape.len()), s.int(1..=3));
    let extent = tensor.size(dim)?;
    let start = s.int(0..=extent - 1);
    let end = s.maybe(|s| Ok(s.int(start + 1..=extent + 1)))?;
    let source = s.tensor(tensor.slice(dim, start, end.unwrap_or(extent), step)?.shape())?;
    Ok(values![tensor, source, dim, start, end, step])
}
