//! Running sums, products and extremes along one dimension.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::draw;
use super::lines::along;
use crate::ops::batching::along;
use crate::ops::definitions::core;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_scan(args, |lines| core::scan(lines, Reduction::Sum)),
            sample_sum,
            Bound::Sums,
        )
        .means("Gives the running sum along dim.")
        .batched(&[along::dims])
        .with_own_in_place(|args| plan_in_place(args, |x, dim| call!("cumsum", x, dim, x.dtype())));
    table
        .define(
            "cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_scan(args, |lines| core::scan(lines, Reduction::Product)),
            sample_product,
            Bound::Sums,
        )
        .means("Gives the running product along dim.")
        .batched(&[along::dims])
        .with_own_in_place(|args| {
            plan_in_place(args, |x, dim| call!("cumprod", x, dim, x.dtype()))
        });
    table
        .define(
            "exclusive_cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_scan(args, exclusive_sum),
            sample_sum,
            Bound::Sums,
        )
        .means("Gives the sum of the elements before each one along dim, starting with zero.")
        .batched(&[along::dims]);
    table
        .define(
            "cummax(Tensor self, int dim) -> (Tensor values, Tensor indices)",
            |args| plan_extremes(args, Reduction::Max),
            sample_extremes,
            Bound::Exact,
        )
        .means("Gives the running maximum along dim, and the index of each.")
        .batched(&[along::dims]);
    table
        .define(
            "cummin(Tensor self, int dim) -> (Tensor values, Tensor indices)",
            |args| plan_extremes(args, Reduction::Min),
            sample_extremes,
            Bound::Exact,
        )
        .means("Gives the running minimum along dim, and the index of each.")
        .batched(&[along::dims]);
    table
        .define(
            "_logcumsumexp(Tensor self, int dim) -> Tensor",
            plan_logarithmic,
            sample_extremes,
            Bound::Sums,
        )
        .means(
            "Gives the logarithm of the running sum of exponentials along dim, without overflow.",
        )
        .batched(&[along::dims]);
}

/// ATen takes bool only where there is nothing to combine.
fn check_dtype(source: &Tensor, dtype: DType, name: &str) -> Result<()> {
    if source.rank() == 0 || source.numel() == 0 {
        Ok(())
    } else {
        DTypes::NUMBERS.check(dtype, name)
    }
}

fn plan_scan(args: Args<'_>, scan: fn(&Tensor) -> Result<Tensor>) -> Result<Plan<'_>> {
    let (source, dim, dtype): (&Tensor, i64, Option<DType>) = args.unpack()?;
    let dim = source.axis(dim)?;
    let dtype =
        dtype.unwrap_or(if source.dtype().is_float() { source.dtype() } else { DType::I64 });
    check_dtype(source, dtype, "dtype")?;
    Ok(Plan::new([OutputMeta::new(source.shape(), dtype)?], move || {
        scan(&along(source, dim)?.to_dtype(dtype)?)?.view(source.shape())
    }))
}

/// In place, the result has the dtype of `self` even if that is a narrow integer.
fn plan_in_place(args: Args<'_>, scan: fn(&Tensor, i64) -> Result<Tensor>) -> Result<Plan<'_>> {
    let (target, dim, dtype): (&Tensor, i64, Option<DType>) = args.unpack()?;
    target.axis(dim)?;
    target.check_writable("self")?;
    check_dtype(target, target.dtype(), "self")?;
    ensure!(
        dtype.is_none_or(|dtype| dtype == target.dtype()),
        "dtype must be that of self ({target:?})"
    );
    Ok(Plan::new([OutputMeta::Argument(0)], move || {
        let result = scan(target, dim)?;
        target.copy_(&result).map(|()| target.clone())
    }))
}

/// Scans the lines shifted by one. Subtracting each element from an inclusive sum would let it, if
/// huge or infinite, spoil the sum of those before it.
fn exclusive_sum(lines: &Tensor) -> Result<Tensor> {
    let shifted = Tensor::empty(lines.device(), lines.shape(), core::wide(lines.dtype()))?;
    shifted.select(1, 0)?.zero_()?;
    shifted.slice(1, 1, i64::MAX, 1)?.copy_(&lines.slice(1, 0, -1, 1)?)?;
    core::scan(&shifted, Reduction::Sum)
}

fn plan_extremes(args: Args<'_>, extreme: Reduction) -> Result<Plan<'_>> {
    let (source, dim): (&Tensor, i64) = args.unpack()?;
    let (dim, shape) = (source.axis(dim)?, source.shape());
    Ok(Plan::new(
        [OutputMeta::new(shape, source.dtype())?, OutputMeta::new(shape, DType::I64)?],
        move || {
            let (program, lines) = (Builder::new(source.device()), along(source, dim)?);
            let (x, so_far) = (program.load(&lines), program.load(&core::scan(&lines, extreme)?));
            let record =
                (x.eq(so_far) | x.is_nan()).select(program.coordinate(lines.shape(), 1), 0);
            let indices = core::scan(&program.map(record, DType::I64)?, Reduction::Max)?;
            // The scanned values may have either zero in place of the other.
            Ok((core::gather(&lines, &indices)?.view(shape)?, indices.view(shape)?))
        },
    ))
}

/// No one shift keeps all of a line's exponentials in range. So each pass doubles the run that an
/// element has summed, in logarithms.
fn plan_logarithmic(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, dim): (&Tensor, i64) = args.unpack()?;
    DTypes::FLOATS.check(source.dtype(), "self")?;
    let dim = source.axis(dim)?;
    Ok(Plan::new([OutputMeta::new(source.shape(), source.dtype())?], move || {
        // A sum is `exp(greatest) * (1 + excess)`, so that a large logarithm is rounded only once.
        let (mut greatest, wide) = (along(source, dim)?, core::wide(source.dtype()));
        let blank = |like: &Tensor| Tensor::empty(args.device, like.shape(), wide);
        let mut excess = Tensor::zeros(args.device, greatest.shape(), wide)?;
        let length = greatest.size(1)?;
        for run in (0..).map(|power| 1 << power).take_while(|&run| run < length) {
            let (p, next) = (Builder::new(args.device), [blank(&greatest)?, blank(&excess)?]);
            let part = |tensor: &Tensor, start| tensor.narrow(1, start, length - run);
            next[0].narrow(1, 0, run)?.copy_(&greatest.narrow(1, 0, run)?)?;
            next[1].narrow(1, 0, run)?.copy_(&excess.narrow(1, 0, run)?)?;
            let (a, b) = (p.load(&part(&greatest, 0)?), p.load(&part(&greatest, run)?));
            let (of_a, of_b) = (p.load(&part(&excess, 0)?), p.load(&part(&excess, run)?));
            // Equal infinities have no difference.
            let ratio = (-a.eq(b).select(0, (a - b).abs())).exp();
            let (upper, lower) = (a.lt(b).select(of_b, of_a), a.lt(b).select(of_a, of_b));
            let sum = upper + (lower + 1) * ratio;
            p.store(&[(a.max(b), &part(&next[0], run)?), (sum, &part(&next[1], run)?)])?;
            [greatest, excess] = next;
        }
        let p = Builder::new(args.device);
        p.map(p.load(&greatest) + p.load(&excess).log1p(), source.dtype())?.reshape(source.shape())
    }))
}

fn sample_sum(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dim, _) = draw::shape_and_dim(s, 0..=4);
    Ok(values![s.tensor(&shape)?, dim, s.pick(&[None, None, Some(s.dtype), Some(DType::F32)])])
}

fn sample_product(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dim, _) = draw::shape_and_dim(s, 0..=4);
    Ok(values![core::near_one(s, &shape)?, dim, s.pick(&[None, Some(s.dtype)])])
}

fn sample_extremes(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dim, _) = draw::shape_and_dim(s, 0..=4);
    Ok(values![draw::with_ties(s, &shape)?, dim])
}
