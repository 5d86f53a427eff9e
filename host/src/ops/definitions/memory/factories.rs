//! New tensors of one value.

use opdock_base::layout::{Dims, Layout};

use super::{plan_like, plan_new, sample_any};
use crate::ops::batching::leading;
use crate::ops::sample::{Samples, values};
use crate::ops::{Args, Bound, Plan, Sampler, Table};
use crate::{DType, Device, Result, Scalar, Tensor, Value};

const OPTIONS: &str =
    "*, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None";

pub(super) fn define(table: &mut Table) {
    let sized: Samples = |s| Ok(values![sample_size(s), s.dtype]);
    let like: Samples = |s| Ok(values![sample_any(s)?]);
    table
        .define(
            schema("full", "SymInt[] size, Scalar fill_value"),
            plan_full,
            |s| Ok(values![sample_size(s), s.number(), s.dtype]),
            Bound::Exact,
        )
        .means("Makes a tensor with fill_value in every element.");
    table
        .define(schema("zeros", "SymInt[] size"), |args| plan_sized(args, 0.0), sized, Bound::Exact)
        .means("Makes a tensor of zeros.");
    table
        .define(schema("ones", "SymInt[] size"), |args| plan_sized(args, 1.0), sized, Bound::Exact)
        .means("Makes a tensor of ones.");
    table
        .define(
            schema("scalar_tensor", "Scalar s"),
            plan_scalar,
            |s| Ok(values![s.number(), s.dtype]),
            Bound::Exact,
        )
        .means("Makes a 0-dimensional tensor that holds the number s.");
    table
        .define(
            schema("full_like", "Tensor self, Scalar fill_value"),
            |args| plan_full_like(args, 2, args.skip(1).unpack::<(_,)>()?.0),
            |s| Ok(values![sample_any(s)?, s.number()]),
            Bound::Exact,
        )
        .means("Makes a tensor with the shape of self and fill_value in every element.")
        .batched(&[leading::first]);
    table
        .define(
            schema("zeros_like", "Tensor self"),
            |args| plan_full_like(args, 1, 0.into()),
            like,
            Bound::Exact,
        )
        .means("Makes a tensor of zeros with the shape of self.")
        .batched(&[leading::first]);
    table
        .define(
            schema("ones_like", "Tensor self"),
            |args| plan_full_like(args, 1, 1.into()),
            like,
            Bound::Exact,
        )
        .means("Makes a tensor of ones with the shape of self.")
        .batched(&[leading::first]);
}

/// A factory's schema, which ends in the options that all of them take.
fn schema(name: &str, arguments: &str) -> &'static str {
    let format = if name.ends_with("_like") { ", MemoryFormat? memory_format=None" } else { "" };
    format!("{name}({arguments}, {OPTIONS}{format}) -> Tensor").leak()
}

fn plan_filled<'a>(
    device: &'a Device,
    shape: &[i64],
    value: Scalar,
    dtype: DType,
) -> Result<Plan<'a>> {
    value.check_fits(dtype, "the value")?;
    Ok(plan_new(device, Layout::contiguous(shape)?, dtype, move |tensor| tensor.fill_(value)))
}

fn plan_full(args: Args<'_>) -> Result<Plan<'_>> {
    let (shape, value, dtype): (Dims, Scalar, Option<DType>) = args.unpack()?;
    plan_filled(args.device, &shape, value, dtype.unwrap_or(value.default_dtype()))
}

fn plan_sized(args: Args<'_>, value: f64) -> Result<Plan<'_>> {
    let (shape, dtype): (Dims, Option<DType>) = args.unpack()?;
    plan_filled(args.device, &shape, value.into(), dtype.unwrap_or(DType::F32))
}

fn plan_scalar(args: Args<'_>) -> Result<Plan<'_>> {
    let (value, dtype): (Scalar, Option<DType>) = args.unpack()?;
    let dtype = dtype.unwrap_or(DType::F32);
    // ATen lets this one factory overflow a narrow float to infinity.
    plan_filled(
        args.device,
        &[],
        if dtype.is_float() && dtype.is_narrow() { value.stored_as(dtype) } else { value },
        dtype,
    )
}

/// `options` is the index of the argument `dtype`.
fn plan_full_like(args: Args<'_>, options: usize, value: Scalar) -> Result<Plan<'_>> {
    let (template,): (&Tensor,) = args.unpack()?;
    let (dtype, (), device, (), format): (Option<DType>, _, _, _, _) =
        args.skip(options).unpack()?;
    value.check_fits(dtype.unwrap_or(template.dtype()), "fill_value")?;
    plan_like(template, dtype, device, format, move |tensor| tensor.fill_(value))
}

fn sample_size(s: &mut Sampler<'_>) -> Value {
    s.shape(0..=4).into_iter().collect()
}
