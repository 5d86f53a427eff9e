//! `gather` and `index_select`.

use opdock_base::ensure;
use opdock_plugin::DType;

use super::draw;
use super::lines::{dimensioned, resized};
use super::selection::{INDEX_DTYPES, Selection};
use crate::ops::batching::along;
use crate::ops::definitions::indices::check_range;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let gather = "gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor";
    table
        .define(gather, plan_gather, sample_gather, Bound::Exact)
        .means("Picks an element of self along dim for each element of index.")
        .batched(&[along::dims]);
    let index_select = "index_select(Tensor self, int dim, Tensor index) -> Tensor";
    table
        .define(index_select, plan_index_select, sample_index_select, Bound::Exact)
        .means("Picks whole slices of self along dim, by a vector of indices.")
        .batched(&[along::index_select]);
}

/// Refuses an index that has another rank than `tensor`, or is larger outside of `free_dim`. As in
/// ATen, any empty index will do.
pub(super) fn check_within(
    index: &Tensor,
    tensor: &Tensor,
    name: &str,
    free_dim: Option<usize>,
) -> Result<()> {
    if index.numel() == 0 {
        return Ok(());
    }
    INDEX_DTYPES.check(index.dtype(), "index")?;
    let (inner, outer) = (dimensioned(index)?, dimensioned(tensor)?);
    ensure!(
        inner.rank() == outer.rank(),
        "index ({index:?}) and {name} ({tensor:?}) differ in rank"
    );
    for (dim, (own, room)) in inner.shape().iter().zip(outer.shape()).enumerate() {
        ensure!(
            own <= room || Some(dim) == free_dim,
            "index ({index:?}) is larger than {name} ({tensor:?}) in dim {dim}"
        );
    }
    Ok(())
}

/// Refuses anything but one index or a vector of them.
pub(super) fn check_vector(index: &Tensor) -> Result<()> {
    ensure!(index.rank() <= 1, "index ({index:?}) must be a vector");
    INDEX_DTYPES.check(index.dtype(), "index")
}

fn plan_gather(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, dim, index): (&Tensor, i64, &Tensor) = args.unpack()?;
    let (extent, dim) = (source.size(dim)?, source.axis(dim)?);
    check_within(index, source, "self", Some(dim))?;
    let plan = Plan::new([OutputMeta::new(index.shape(), source.dtype())?], move || {
        Selection::along(source, dim, index)?.read()?.view(index.shape())
    });
    Ok(plan.checking(move || check_range(index, "index", 0..extent, None)))
}

fn plan_index_select(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, dim, index): (&Tensor, i64, &Tensor) = args.unpack()?;
    let (extent, dim) = (source.size(dim)?, source.axis(dim)?);
    check_vector(index)?;
    ensure!(
        source.rank() > 0 || index.numel() == 1,
        "self is 0-dimensional, so index ({index:?}) must have one element"
    );
    let shape = resized(source.shape(), dim, index.numel());
    let plan = Plan::new([OutputMeta::new(&shape, source.dtype())?], move || {
        Selection::slices(source, dim, index)?.read()?.view(&shape)
    });
    Ok(plan.checking(move || check_range(index, "index", 0..extent, None)))
}

fn sample_gather(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dim, axis) = draw::shape_and_dim(s, 1..=4);
    let count = s.int(1..=shape[axis] + 2);
    let picked = resized(&draw::within(s, &shape), axis, count);
    Ok(values![s.tensor(&shape)?, dim, draw::indices(s, &picked, 0..shape[axis])?])
}

fn sample_index_select(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dim, axis) = draw::shape_and_dim(s, 1..=4);
    let (count, dtype) = (s.int(1..=shape[axis] + 2), s.pick(&[DType::I64, DType::I32]));
    let index = s.tensor_of(&[count], dtype, 0.0..shape[axis] as f64)?;
    Ok(values![s.tensor(&shape)?, dim, index])
}
