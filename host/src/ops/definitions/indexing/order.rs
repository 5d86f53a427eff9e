//! Order statistics, which are read off a sort: `kthvalue` and the medians.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::draw;
use super::lines::{along, dimensioned, flat, resized, single};
use crate::ops::batching::{along, defined};
use crate::ops::definitions::core::gather;
use crate::ops::program::{Builder, Reduction};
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
    table
        .define(
            "median.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
            |args| plan_medians(args, false),
            sample_medians,
            Bound::Exact,
        )
        .means("Gives the median along dim, or the first NaN, and its index.")
        .batched(&[along::dims]);
    table
        .define("nanmedian(Tensor self) -> Tensor", plan_nanmedian, sample_median, Bound::Exact)
        .means("Gives the median of the elements that are not NaN, or NaN if there are none.")
        .batched(&[defined]);
    table
        .define(
            "nanmedian.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
            |args| plan_medians(args, true),
            sample_medians,
            Bound::Exact,
        )
        .means("Gives the median along dim of the elements that are not NaN, and its index.")
        .batched(&[along::dims]);
}

fn reduced_shape(keys: &Tensor, dim: i64, keepdim: bool) -> Result<Dims> {
    let axis = keys.axis(dim)?;
    let mut shape = resized(keys.shape(), axis, 1);
    if !keepdim && keys.rank() > 0 {
        shape.remove(axis);
    }
    Ok(shape)
}

fn plan_kthvalue(args: Args<'_>) -> Result<Plan<'_>> {
    let (keys, k, dim, keepdim): (&Tensor, i64, i64, bool) = args.unpack()?;
    let length = keys.size(dim)?;
    DTypes::NUMBERS.check(keys.dtype(), "self")?;
    ensure!(
        (1..=length).contains(&k),
        "k is {k}, but dim {dim} of self ({keys:?}) has {length} elements"
    );
    let shape = reduced_shape(keys, dim, keepdim)?;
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

fn plan_nanmedian(args: Args<'_>) -> Result<Plan<'_>> {
    let (keys,): (&Tensor,) = args.unpack()?;
    if keys.numel() == 0 || !keys.dtype().is_float() {
        return plan_median(args);
    }
    Ok(Plan::new([OutputMeta::new(&[], keys.dtype())?], move || {
        medians(&single(keys)?, true)?.0.view(&[])
    }))
}

fn plan_medians(args: Args<'_>, skips_nan: bool) -> Result<Plan<'_>> {
    let (keys, dim, keepdim): (&Tensor, i64, bool) = args.unpack()?;
    DTypes::NUMBERS.check(keys.dtype(), "self")?;
    ensure!(keys.size(dim)? > 0, "dim {dim} of self ({keys:?}) is empty, and has no median");
    let shape = reduced_shape(keys, dim, keepdim)?;
    Ok(Plan::new(
        [OutputMeta::new(&shape, keys.dtype())?, OutputMeta::new(&shape, DType::I64)?],
        move || {
            let (values, indices) = medians(&along(keys, keys.axis(dim)?)?, skips_nan)?;
            Ok((values.reshape(&shape)?, indices.reshape(&shape)?))
        },
    ))
}

/// The median of each line of `[O, N, I]`, and its index.
fn medians(lines: &Tensor, skips_nan: bool) -> Result<(Tensor, Tensor)> {
    let (p, length) = (Builder::new(lines.device()), lines.size(1)?);
    // NaN sorts last, and the first of several comes first.
    let numbers =
        p.load(&p.reduce(Reduction::Sum, !p.load(lines).is_nan(), &[1], true, DType::I64)?);
    let middle = (numbers - 1).max(0) >> 1;
    let place = if skips_nan { middle } else { numbers.lt(length).select(numbers, middle) };
    let indices = gather(&lines.sort(1, false)?.1, &p.map(place, DType::I64)?)?;
    Ok((gather(lines, &indices)?, indices))
}

fn sample_medians(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (keys, dim) = draw::without_ties(s)?;
    Ok(values![keys, dim, s.flag()])
}

fn sample_kthvalue(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (keys, dim) = draw::without_ties(s)?;
    Ok(values![&keys, s.int(1..=keys.size(dim)?), dim, s.flag()])
}

fn sample_median(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=3);
    Ok(values![draw::with_ties(s, &shape)?])
}
