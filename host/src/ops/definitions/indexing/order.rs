//! Order statistics, which are read off a sort: `kthvalue` and `median`.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::draw;
use super::lines::{dimensioned, flat, resized};
use crate::ops::batching::{along, defined};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let kthvalue = "kthvalue(Tensor self, SymInt k, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)";
    table
        .define(kthvalue, plan_kthvalue, sample_kthvalue, Bound::Exact)
        .means("Gives the k-th smallest element along dim, counted from 1, and its index.")
        .batched(&[along::dims]);
    table
        .define("median(Tensor self) -> Tensor", plan_median, sample_median, Bound::Exact)
        .means(
            "Gives the middle element, or the lesser of the two in the middle, or NaN if any is.",
        )
        .batched(&[defined]);
}

fn plan_kthvalue(args: Args<'_>) -> Result<Plan<'_>> {
    let (keys, k, dim, keepdim): (&Tensor, i64, i64, bool) = args.unpack()?;
    let (length, axis) = (keys.size(dim)?, keys.axis(dim)?);
    DTypes::NUMBERS.check(keys.dtype(), "self")?;
    ensure!(
        (1..=length).contains(&k),
        "k is {k}, but dim {dim} of self ({keys:?}) has {length} elements"
    );
    let mut shape = resized(keys.shape(), axis, 1);
    if !keepdim && keys.rank() > 0 {
        shape.remove(axis);
    }
    Ok(Plan::new(
        [OutputMeta::new(&shape, keys.dtype())?, OutputMeta::new(&shape, DType::I64)?],
        move || {
            let (values, indices) = dimensioned(keys)?.sort(dim, false)?;
            let chosen = |sorted: Tensor| sorted.select(dim, k - 1)?.reshape(&shape);
            Ok((chosen(values)?, chosen(indices)?))
        },
    ))
}

fn plan_median(args: Args<'_>) -> Result<Plan<'_>> {
    let (keys,): (&Tensor,) = args.unpack()?;
    let (count, dtype) = (keys.numel(), keys.dtype());
    DTypes::NUMBERS.check(dtype, "self")?;
    ensure!(count > 0 || dtype.is_float(), "self ({keys:?}) is empty, and has no median");
    Ok(Plan::new([OutputMeta::new(&[], dtype)?], move || {
        if count == 0 {
            return Tensor::full(args.device, &[], f64::NAN, dtype);
        }
        // NaN sorts last.
        let (sorted, _) = flat(keys)?.sort(0, false)?;
        let last = sorted.select(0, -1)?;
        last.isnan()?.choose(&last, &sorted.select(0, (count - 1) / 2)?)
    }))
}

fn sample_kthvalue(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (keys, dim) = draw::without_ties(s)?;
    Ok(values![&keys, s.int(1..=keys.size(dim)?), dim, s.flag()])
}

fn sample_median(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=3);
    Ok(values![draw::with_ties(s, &shape)?])
}
