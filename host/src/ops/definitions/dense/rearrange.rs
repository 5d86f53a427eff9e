//! Operators that choose each element by its coordinates: flips and triangles.

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout, axes};

use super::reduce::sample_subset;
use crate::ops::batching::{along, defined, leading};
use crate::ops::definitions::core::gather;
use crate::ops::definitions::nn::blocks::{Block, INDEX_COST, blocks, is_large_index};
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define("flip(Tensor self, int[] dims) -> Tensor", plan_flip, sample_flip, Bound::Exact)
        .means("Reverses the order of the elements along the given dimensions.")
        .batched(&[along::dims, defined]);
    let tril = "tril(Tensor self, SymInt diagonal=0) -> Tensor";
    table
        .define(tril, |args| plan_triangle(args, true), sample_triangle, Bound::Exact)
        .means("Keeps the lower triangle of each matrix, up to that diagonal, and zeroes the rest.")
        .batched(&[leading::first])
        .with_in_place();
    let triu = "triu(Tensor self, SymInt diagonal=0) -> Tensor";
    table
        .define(triu, |args| plan_triangle(args, false), sample_triangle, Bound::Exact)
        .means("Keeps the upper triangle of each matrix, from that diagonal, and zeroes the rest.")
        .batched(&[leading::first])
        .with_in_place();
}

/// A new tensor with elements in the dense `layout`. Along each of the `moved` dimensions,
/// `origin` maps a coordinate to the source's; along the others it stays.
pub(super) fn remap(
    source: &Tensor,
    layout: Layout,
    moved: &[usize],
    origin: impl Fn(usize, Expr<'_>) -> Expr<'_>,
) -> Result<Tensor> {
    let mut order: Dims = (0..layout.rank() as i64).collect();
    order.sort_by_key(|&dim| -layout.strides()[dim as usize]);
    let is_moved = |dim: &i64| moved.contains(&(*dim as usize));
    let (Some(first), Some(last)) =
        (order.iter().position(is_moved), order.iter().rposition(is_moved))
    else {
        return Ok(source.clone());
    };
    // Only the dimensions from the outermost moved one to the innermost need an index.
    let (source, indexed) = (source.permute(&order)?, &order[first..=last]);
    let plane = Layout::contiguous(&source.shape()[first..=last])?;
    let shape: Dims = indexed.iter().map(|&dim| layout.shape()[dim as usize]).collect();
    let source = source.reshape(&[source.shape()[..first].iter().product(), plane.numel(), -1])?;
    let (outer, inner) = (source.size(0)?, source.size(2)?);

    let read = |block: &Block| {
        let (program, shape) = (Builder::new(source.device()), block.shape());
        let strides = || indexed.iter().zip(plane.strides());
        let still: Dims =
            strides().map(|(dim, &stride)| if is_moved(dim) { 0 } else { stride }).collect();
        let start = block.0.iter().zip(&still).map(|(range, stride)| range.start * stride).sum();
        let mut index = program.position(&shape, &still, start);
        for (at, (&dim, &stride)) in strides().enumerate().filter(|(_, (dim, _))| is_moved(dim)) {
            let unit: Dims = (0..shape.len()).map(|other| i64::from(other == at)).collect();
            let coordinate = program.position(&shape, &unit, block.0[at].start);
            index = index + origin(dim as usize, coordinate) * stride;
        }
        let index = program.map(index, DType::I64)?.view(&[-1, 1])?;
        gather(&source, &index.expand(&[outer, -1, inner])?)
    };
    if !is_large_index(source.device(), shape.iter().product(), layout.numel(), source.dtype()) {
        return read(&Block(shape.iter().map(|&extent| 0..extent).collect()))?.with_layout(layout);
    }
    let folded = [&[outer], &shape[..], &[inner]].concat();
    let result = Tensor::empty(source.device(), &folded, source.dtype())?;
    for block in blocks(source.device(), &shape, INDEX_COST + outer * inner) {
        let part = block.of(&result, 1..)?;
        part.copy_(&read(&block)?.view(part.shape())?)?;
    }
    result.with_layout(layout)
}

fn plan_flip(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensor, dims): (&Tensor, Dims) = args.unpack()?;
    let (shape, mut moved) = (tensor.shape(), axes(&dims, tensor.rank())?);
    moved.retain(|&dim| shape.get(dim) > Some(&1));
    Ok(Plan::new([OutputMeta::like(tensor, tensor.dtype())?], move || {
        let layout = tensor.layout().like(MemoryFormat::Preserve)?;
        remap(tensor, layout, &moved, |dim, coordinate| shape[dim] - 1 - coordinate)
    }))
}

fn plan_triangle(args: Args<'_>, lower: bool) -> Result<Plan<'_>> {
    let (tensor, diagonal): (&Tensor, i64) = args.unpack()?;
    ensure!(tensor.rank() >= 2, "self ({tensor:?}) must have rank 2 or more");
    Ok(Plan::new([OutputMeta::new(tensor.shape(), tensor.dtype())?], move || {
        let program = Builder::new(args.device);
        let own = program.position(&tensor.shape()[tensor.rank() - 2..], &[-1, 1], 0);
        let (x, kept) =
            (program.load(tensor), if lower { own.le(diagonal) } else { own.ge(diagonal) });
        let triangle = Tensor::empty(args.device, tensor.shape(), tensor.dtype())?;
        program.store(&[(kept.select(x, x.like(0)), &triangle)]).map(|()| triangle)
    }))
}

fn sample_flip(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?, sample_subset(s, shape.len())])
}

fn sample_triangle(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(2..=4);
    Ok(values![s.tensor(&shape)?, s.int(-shape[shape.len() - 2]..=shape[shape.len() - 1])])
}
