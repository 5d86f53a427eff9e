//! `sort`, `argsort` and `topk`. All are stable.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::draw;
use super::lines::resized;
use crate::ops::batching::along;
use crate::ops::definitions::core;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)",
            |args| {
                plan_sort(args, 1, |keys, dim, descending| {
                    call!("sort.stable", keys, true, dim, descending)
                })
            },
            |s| sample_sort(s, false),
            Bound::Exact,
        )
        .means("Sorts along dim, and gives the indices that the values came from.")
        .batched(&[along::dims]);
    table
        .define(
            "sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> \
             (Tensor values, Tensor indices)",
            |args| plan_sort(args, 2, sort),
            |s| sample_sort(s, true),
            Bound::Exact,
        )
        .batched(&[along::dims]);
    table
        .define(
            "argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor",
            |args| plan_argsort(args, 1),
            |s| sample_sort(s, false),
            Bound::Exact,
        )
        .means("Gives the indices that would sort self along dim.")
        .batched(&[along::dims]);
    table
        .define(
            "argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor",
            |args| plan_argsort(args, 2),
            |s| sample_sort(s, true),
            Bound::Exact,
        )
        .batched(&[along::dims]);
    table
        .define(
            "topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> \
             (Tensor values, Tensor indices)",
            plan_topk,
            sample_topk,
            Bound::Exact,
        )
        .means("Gives the k largest or smallest elements along dim, and their indices.")
        .batched(&[along::dims]);
}

type Sort = fn(&Tensor, i64, bool) -> Result<(Tensor, Tensor)>;

fn sort(keys: &Tensor, dim: i64, descending: bool) -> Result<(Tensor, Tensor)> {
    let rows = keys.transpose(dim, -1)?;
    let (values, indices) = core::sort(&rows.reshape(&[-1, keys.size(dim)?])?, descending)?;
    let restored = |sorted: Tensor| sorted.view(rows.shape())?.transpose(dim, -1);
    Ok((restored(values)?, restored(indices)?))
}

/// `self`, `dim` and `descending`, where `dim` is the argument with that index.
fn sort_arguments(args: Args<'_>, dim_index: usize) -> Result<(&Tensor, i64, bool)> {
    let ((keys,), (dim, descending)): ((&Tensor,), _) =
        (args.unpack()?, args.skip(dim_index).unpack()?);
    keys.axis(dim).map(|_| (keys, dim, descending))
}

fn plan_sort(args: Args<'_>, dim_index: usize, sort: Sort) -> Result<Plan<'_>> {
    let (keys, dim, descending) = sort_arguments(args, dim_index)?;
    let metas = [OutputMeta::like(keys, keys.dtype())?, OutputMeta::like(keys, DType::I64)?];
    Ok(Plan::new(metas, move || sort(keys, dim, descending)))
}

fn plan_argsort(args: Args<'_>, dim_index: usize) -> Result<Plan<'_>> {
    let (keys, dim, descending) = sort_arguments(args, dim_index)?;
    Ok(Plan::new([OutputMeta::like(keys, DType::I64)?], move || {
        call!("sort.stable", keys, true, dim, descending).map(|((), indices): ((), Tensor)| indices)
    }))
}

fn plan_topk(args: Args<'_>) -> Result<Plan<'_>> {
    let (keys, k, dim, largest, sorted): (&Tensor, i64, i64, bool, bool) = args.unpack()?;
    let (length, dtype) = (keys.size(dim)?, keys.dtype());
    DTypes::NUMBERS.check(dtype, "self")?;
    ensure!(
        (0..=length).contains(&k),
        "k is {k}, but dim {dim} of self ({keys:?}) has {length} elements"
    );
    let shape = resized(keys.shape(), keys.axis(dim)?, k);
    Ok(Plan::new(
        [OutputMeta::new(&shape, dtype)?, OutputMeta::new(&shape, DType::I64)?],
        move || {
            if core::wide(dtype) != dtype {
                // A sort would widen them too, and a driver's selection may take the wide dtype.
                return call!("topk", &keys.to_dtype(core::wide(dtype))?, k, dim, largest, sorted);
            }
            let (values, indices) = sort(keys, dim, largest)?;
            let best = |all: Tensor| all.as_strided(&shape, all.strides(), all.offset());
            Ok((best(values)?, best(indices)?))
        },
    ))
}

fn sample_sort(s: &mut Sampler<'_>, takes_stable: bool) -> Result<Vec<Value>> {
    let (shape, dim, _) = draw::shape_and_dim(s, 0..=4);
    let keys = draw::with_ties(s, &shape)?;
    Ok(if takes_stable { values![keys, true, dim, s.flag()] } else { values![keys, dim, s.flag()] })
}

fn sample_topk(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (keys, dim) = draw::without_ties(s)?;
    let length = keys.size(dim)?;
    let most = s.pick(&[length.min(8), length]);
    Ok(values![keys, s.int(1..=most), dim, s.flag()])
}
