//! The greatest and least elements, and where they are. NaN beats every number, and of several
//! equal elements the first counts.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::Reduction::{self, Max, Min};

use super::reduce::{Span, sample_dim, sample_dims, sample_whole};
use crate::ops::batching::{along, defined};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Bound, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "max(Tensor self) -> Tensor",
            |args| plan_values(Span::whole(args)?, Max),
            sample_whole,
            Bound::Exact,
        )
        .means("Gives the largest element.")
        .batched(&[defined]);
    table
        .define(
            "min(Tensor self) -> Tensor",
            |args| plan_values(Span::whole(args)?, Min),
            sample_whole,
            Bound::Exact,
        )
        .means("Gives the smallest element.")
        .batched(&[defined]);
    table
        .define(
            "amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
            |args| plan_values(Span::along(args)?, Max),
            sample_dims,
            Bound::Exact,
        )
        .means("Gives the largest elements over the given dimensions.")
        .batched(&[along::dims, defined]);
    table
        .define(
            "amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
            |args| plan_values(Span::along(args)?, Min),
            sample_dims,
            Bound::Exact,
        )
        .means("Gives the smallest elements over the given dimensions.")
        .batched(&[along::dims, defined]);
    table
        .define(
            "argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
            |args| plan_indices(Span::along(args)?, Max),
            sample_optional_dim,
            Bound::Exact,
        )
        .means("Gives the index of the largest element, along dim or in the flattened tensor.")
        .batched(&[along::dims, defined]);
    table
        .define(
            "argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
            |args| plan_indices(Span::along(args)?, Min),
            sample_optional_dim,
            Bound::Exact,
        )
        .means("Gives the index of the smallest element, along dim or in the flattened tensor.")
        .batched(&[along::dims, defined]);
    table
        .define(
            "max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
            |args| plan_both(Span::along(args)?, Max),
            sample_dim,
            Bound::Exact,
        )
        .means("Gives the largest elements along dim, and their indices.")
        .batched(&[along::dims]);
    table
        .define(
            "min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
            |args| plan_both(Span::along(args)?, Min),
            sample_dim,
            Bound::Exact,
        )
        .means("Gives the smallest elements along dim, and their indices.")
        .batched(&[along::dims]);
}

fn check_candidates(span: &Span<'_>) -> Result<()> {
    ensure!(span.count() > 0, "self ({:?}) is empty along a reduced dim", span.tensor);
    Ok(())
}

fn plan_values(span: Span<'_>, reduction: Reduction) -> Result<Plan<'_>> {
    check_candidates(&span)?;
    let dtype = span.tensor.dtype();
    Ok(Plan::new([span.meta(dtype)?], move || span.reduce(reduction, dtype, |x| x)))
}

fn plan_indices(span: Span<'_>, reduction: Reduction) -> Result<Plan<'_>> {
    check_candidates(&span)?;
    DTypes::NUMBERS.check(span.tensor.dtype(), "self")?;
    Ok(Plan::new([span.meta(DType::I64)?], move || Ok(locate(&span, reduction)?.1)))
}

fn plan_both(span: Span<'_>, reduction: Reduction) -> Result<Plan<'_>> {
    check_candidates(&span)?;
    let metas = [span.meta(span.tensor.dtype())?, span.meta(DType::I64)?];
    Ok(Plan::new(metas, move || locate(&span, reduction)))
}

/// The extreme values, and the first row-major index of each among the elements that it beat.
fn locate(span: &Span<'_>, reduction: Reduction) -> Result<(Tensor, Tensor)> {
    let &Span { tensor, ref dims, keepdim } = span;
    let program = Builder::new(tensor.device());
    let x = program.load(tensor);
    let best = program.reduce(reduction, x, dims, true, tensor.dtype())?;

    let (mut strides, mut count) = (Dims::from_elem(0, tensor.rank()), 1);
    for &dim in dims.iter().rev() {
        strides[dim as usize] = count;
        count *= tensor.shape()[dim as usize];
    }
    let equal = x.eq(program.load(&best));
    let found = if tensor.dtype().is_float() { equal | x.is_nan() } else { equal };
    let index = found.select(program.position(tensor.shape(), &strides, 0), count);
    let indices = program.reduce(Min, index, dims, keepdim, DType::I64)?;
    Ok((best.view(indices.shape())?, indices))
}

fn sample_optional_dim(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?, s.maybe(|s| Ok(s.dim(shape.len())))?, s.flag()])
}
