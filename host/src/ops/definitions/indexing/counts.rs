//! Histograms, and `repeat_interleave`, which undoes one.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction, Type};

use super::lines::{add_slices, flat, histogram, running_histogram, single};
use super::selection::INDEX_DTYPES;
use crate::ops::definitions::core;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Scalar, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let bincount = "bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor";
    table.define(bincount, plan_bincount, sample_bincount, Bound::Sums).means(
        "Counts how often each integer from 0 up occurs, or sums the weights of its occurrences.",
    );
    let histc = "histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor";
    table
        .define(histc, plan_histc, sample_histc, Bound::Exact)
        .means("Counts the elements in equal bins from min to max, or over their own range if those are equal.");
    let repeat = "repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor";
    table
        .define(repeat, plan_repeat, sample_repeat, Bound::Exact)
        .means("Gives each index of repeats as many times as the element there says.");
}

/// The least and the greatest element, read back.
fn extremes(tensor: &Tensor) -> Result<[Scalar; 2]> {
    let both = Tensor::stack(&[tensor.amin(&[], false)?, tensor.amax(&[], false)?], 0)?.peek()?;
    Ok([both[0], both[1]])
}

fn plan_bincount(args: Args<'_>) -> Result<Plan<'_>> {
    let (bins, weights, minlength): (&Tensor, Option<&Tensor>, i64) = args.unpack()?;
    DTypes::INTEGERS.check(bins.dtype(), "self")?;
    ensure!(bins.rank() == 1, "self ({bins:?}) must have rank 1");
    ensure!(minlength >= 0, "minlength must not be negative, but is {minlength}");
    ensure!(
        weights.is_none_or(|weights| weights.shape() == bins.shape()),
        "weights must have the shape of self ({bins:?})"
    );
    let weights = weights.filter(|weights| weights.numel() > 0);
    let dtype = match weights.map(Tensor::dtype) {
        None => DType::I64,
        Some(DType::F32) => DType::F32,
        Some(_) => DType::F64,
    };
    Ok(Plan::new([OutputMeta::Dynamic { dtype, rank: 1 }], move || {
        let [least, greatest] =
            if bins.numel() > 0 { extremes(bins)?.map(Scalar::to_i64) } else { [0, -1] };
        ensure!(least >= 0, "self holds {least}, which is negative");
        let (bins, length) =
            (bins.to_dtype(DType::I64)?, minlength.max(greatest.saturating_add(1)));
        let Some(weights) = weights else { return histogram(&bins, length) };
        let sums = Tensor::zeros(args.device, &[length], dtype)?;
        add_slices(&sums, 0, &bins, weights).map(|()| sums)
    }))
}

/// It takes the dtypes that PyTorch's accelerators do: mixtures of experts count integers with it.
fn plan_histc(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensor, bins, min, max): (&Tensor, i64, Scalar, Scalar) = args.unpack()?;
    let dtype = tensor.dtype();
    DTypes(DTypes::INTEGERS.0 | DTypes::of(&[DType::F32, DType::F64]).0).check(dtype, "self")?;
    ensure!(bins > 0, "bins must be positive, but is {bins}");
    let computed = if dtype.is_float() { dtype } else { DType::I64 };
    let given = [min, max].map(|end| end.stored_as(computed));
    let is_point = |[low, high]: [Scalar; 2]| low == high;
    Ok(Plan::new([OutputMeta::new(&[bins], dtype)?], move || {
        let from_data = is_point(given) && tensor.numel() > 0;
        let ends = if from_data { extremes(tensor)? } else { given };
        let (p, margin) = (Builder::new(args.device), i64::from(is_point(ends)));
        let [low, high] = ends.map(Scalar::to_f64);
        let most = if dtype.is_float() { f64::MAX } else { i64::MAX as f64 };
        ensure!(
            low <= high && (high - low + 2.0) * (bins as f64) < most,
            "the range from {low} to {high} cannot be cut into {bins} bins"
        );
        let [low, high] = ends.map(|end| p.number(end, computed.loads_as()));
        let (x, low, high) = (p.load(tensor), low - margin, high + margin);
        let bin = ((x - low) * bins / (high - low)).cast(Type::I64).min(bins - 1);
        histogram(&p.map((x.ge(low) & x.le(high)).select(bin, -1), DType::I64)?, bins)
    }))
}

fn plan_repeat(args: Args<'_>) -> Result<Plan<'_>> {
    let (repeats, size): (&Tensor, Option<i64>) = args.unpack()?;
    let dtype = repeats.dtype();
    INDEX_DTYPES.check(dtype, "repeats")?;
    ensure!(repeats.rank() == 1, "repeats ({repeats:?}) must have rank 1");
    let meta = size.map_or(Ok(OutputMeta::Dynamic { dtype, rank: 1 }), |size| {
        OutputMeta::new(&[size], dtype)
    })?;
    let total = move || Ok(repeats.sum(&[], false)?.peek()?[0].to_i64());
    let plan = Plan::new([meta], move || {
        let ends = core::scan(&single(&repeats.to_dtype(DType::I64)?)?, Reduction::Sum)?;
        running_histogram(&flat(&ends)?, size.map_or_else(total, Ok)?)
    });
    Ok(plan.checking(move || {
        // With this limit, their sum does not overflow.
        check_range(repeats, "repeats", 0..i64::MAX / repeats.numel().max(1), None)?;
        let Some(size) = size else { return Ok(()) };
        let total = total()?;
        ensure!(size == total, "output_size is {size}, but repeats sum to {total}");
        Ok(())
    }))
}

fn sample_bincount(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, weighted) = (s.shape(1..=1), s.dtype.is_float());
    let bins = s.tensor_of(&shape, if weighted { DType::I64 } else { s.dtype }, 0.0..9.0)?;
    Ok(values![bins, weighted.then(|| s.tensor(&shape)).transpose()?, s.int(0..=12)])
}

/// The width of a bin is a power of two, so that no rounding decides a count.
fn sample_histc(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, min) = (s.shape(0..=3), s.int(-4..=0));
    let tensor = s.filled(&shape, s.dtype, |s| s.int(-6..=10).into())?;
    Ok(values![tensor, s.pick(&[1, 2, 4, 16]), min, min + 8])
}

fn sample_repeat(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, mut total) = (s.shape(1..=1), 0);
    let repeats = s.filled(&shape, s.dtype, |s| {
        let count = s.int(0..=3);
        total += count;
        count.into()
    })?;
    Ok(values![repeats, s.flag().then_some(total)])
}
