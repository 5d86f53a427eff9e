//! Tensors whose elements all come from one distribution.

use opdock_base::layout::{Dims, Layout};

use super::distribution::Distribution;
use super::philox::Bits;
use crate::ops::batching::leading;
use crate::ops::definitions::memory::{plan_like, plan_new};
use crate::ops::device::RandomStream;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::value::read;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "uniform_(Tensor(a!) self, float from=0., float to=1., *, Generator? generator=None) -> Tensor(a!)",
            |args| {
                let (target, from, to): (&Tensor, _, _) = args.unpack()?;
                plan_overwrite(args, Distribution::uniform(from, to, target.dtype())?)
            },
            |s| Ok(values![sample_target(s)?, s.real(-4.0..1.0), s.real(1.0..4.0)]),
            Bound::Exact,
        )
        .means("Overwrites self with uniform random numbers in the given range.")
        .batched(&[leading::first])
        .random();
    table
        .define(
            "random_(Tensor(a!) self, *, Generator? generator=None) -> Tensor(a!)",
            |args| plan_integers(args, 0, None),
            |s| Ok(values![sample_target(s)?]),
            Bound::Exact,
        )
        .means("Overwrites self with uniform random integers.")
        .batched(&[leading::first])
        .random();
    table
        .define(
            "random_.from(Tensor(a!) self, int from, int? to, *, Generator? generator=None) -> Tensor(a!)",
            |args| plan_integers(args, read(args.values, 1)?, read(args.values, 2)?),
            |s| Ok(values![sample_target(s)?, s.int(-1..=1), s.maybe(|s| Ok(sample_end(s)))?]),
            Bound::Exact,
        )
        .batched(&[leading::first])
        .random();
    table
        .define(
            "random_.to(Tensor(a!) self, int to, *, Generator? generator=None) -> Tensor(a!)",
            |args| plan_integers(args, 0, read(args.values, 1)?),
            |s| Ok(values![sample_target(s)?, sample_end(s)]),
            Bound::Exact,
        )
        .batched(&[leading::first])
        .random();
    table
        .define(
            "bernoulli_.float(Tensor(a!) self, float p=0.5, *, Generator? generator=None) -> Tensor(a!)",
            |args| plan_overwrite(args, Distribution::bernoulli(read(args.values, 1)?)?),
            |s| Ok(values![sample_target(s)?, s.real(0.0..1.0)]),
            Bound::Exact,
        )
        .batched(&[leading::first])
        .random();
    table
        .define(
            "rand(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            |args| plan_sized(args, DType::F32, unit_uniform),
            |s| Ok(values![&s.shape(0..=4)[..], s.dtype]),
            Bound::Exact,
        )
        .means("Makes a tensor of uniform random numbers from 0 up to 1.")
        .random();
    table
        .define(
            "rand_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor",
            |args| plan_alike(args, unit_uniform),
            |s| Ok(values![sample_target(s)?]),
            Bound::Exact,
        )
        .means("Makes uniform random numbers from 0 up to 1, in the shape of self.")
        .batched(&[leading::first])
        .random();
    table
        .define(
            "randint(SymInt high, SymInt[] size, *, ScalarType? dtype=long, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            |args| {
                let high = read(args.values, 0)?;
                plan_sized(args.skip(1), DType::I64, |dtype| Distribution::integers(0, high, dtype))
            },
            |s| Ok(values![sample_end(s), &s.shape(0..=4)[..], s.dtype]),
            Bound::Exact,
        )
        .means("Makes a tensor of uniform random integers from low up to but not including high.")
        .random();
    table
        .define(
            "randint.low(SymInt low, SymInt high, SymInt[] size, *, ScalarType? dtype=long, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            |args| {
                let (low, high) = args.unpack()?;
                plan_sized(args.skip(2), DType::I64, |dtype| {
                    Distribution::integers(low, high, dtype)
                })
            },
            |s| Ok(values![s.int(-1..=1), sample_end(s), &s.shape(0..=4)[..], s.dtype]),
            Bound::Exact,
        )
        .random();
    table
        .define(
            "normal_(Tensor(a!) self, float mean=0., float std=1., *, Generator? generator=None) -> Tensor(a!)",
            |args| {
                let (target, mean, deviation): (&Tensor, _, _) = args.unpack()?;
                plan_overwrite(args, Distribution::normal(mean, deviation, target.dtype())?)
            },
            |s| Ok(values![sample_target(s)?, s.real(-4.0..4.0), s.real(0.0..4.0)]),
            Bound::Propagated,
        )
        .means("Overwrites self with normal random numbers of that mean and standard deviation.")
        .batched(&[leading::first])
        .random();
    table
        .define(
            "exponential_(Tensor(a!) self, float lambd=1., *, Generator? generator=None) -> Tensor(a!)",
            |args| {
                let (target, rate): (&Tensor, _) = args.unpack()?;
                plan_overwrite(args, Distribution::exponential(rate, target.dtype())?)
            },
            |s| Ok(values![sample_target(s)?, s.real(0.1..4.0)]),
            Bound::Propagated,
        )
        .means("Overwrites self with exponential random numbers of rate lambd.")
        .batched(&[leading::first])
        .random();
    table
        .define(
            "randn(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            |args| plan_sized(args, DType::F32, standard_normal),
            |s| Ok(values![&s.shape(0..=4)[..], s.dtype]),
            Bound::Propagated,
        )
        .means("Makes a tensor of standard normal random numbers.")
        .random();
    table
        .define(
            "randn_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor",
            |args| plan_alike(args, standard_normal),
            |s| Ok(values![sample_target(s)?]),
            Bound::Propagated,
        )
        .means("Makes standard normal random numbers in the shape of self.")
        .batched(&[leading::first])
        .random();
}

fn unit_uniform(dtype: DType) -> Result<Distribution> {
    Distribution::uniform(0.0, 1.0, dtype)
}

fn standard_normal(dtype: DType) -> Result<Distribution> {
    Distribution::normal(0.0, 1.0, dtype)
}

fn fill(target: &Tensor, distribution: Distribution, stream: RandomStream) -> Result<()> {
    let program = Builder::new(target.device());
    let bits = Bits::new(&program, stream, target.shape());
    program.store(&[(distribution.draw(bits, target.dtype()), target)])
}

fn plan_overwrite(args: Args<'_>, distribution: Distribution) -> Result<Plan<'_>> {
    let (target,): (&Tensor,) = args.unpack()?;
    target.check_writable("self")?;
    let overwrite = move || fill(target, distribution, args.stream).map(|()| target.clone());
    Ok(Plan::new([OutputMeta::Argument(0)], overwrite).stepwise())
}

fn plan_integers(args: Args<'_>, from: i64, to: Option<i64>) -> Result<Plan<'_>> {
    let (target,): (&Tensor,) = args.unpack()?;
    plan_overwrite(args, Distribution::integers(from, to, target.dtype())?)
}

/// `args` starts at the argument `size`.
fn plan_sized(
    args: Args<'_>,
    default: DType,
    distribution: impl FnOnce(DType) -> Result<Distribution>,
) -> Result<Plan<'_>> {
    let (shape, dtype): (Dims, Option<DType>) = args.unpack()?;
    let dtype = dtype.unwrap_or(default);
    let (layout, distribution) = (Layout::contiguous(&shape)?, distribution(dtype)?);
    Ok(plan_new(args.device, layout, dtype, move |target| fill(target, distribution, args.stream)))
}

fn plan_alike(args: Args<'_>, distribution: fn(DType) -> Result<Distribution>) -> Result<Plan<'_>> {
    let (template, dtype, (), device, (), format): (&Tensor, Option<DType>, _, _, _, _) =
        args.unpack()?;
    let distribution = distribution(dtype.unwrap_or(template.dtype()))?;
    plan_like(template, dtype, device, format, move |target| {
        fill(target, distribution, args.stream)
    })
}

pub(super) fn sample_target(s: &mut Sampler<'_>) -> Result<Tensor> {
    let shape = s.shape(0..=4);
    s.tensor(&shape)
}

/// The end of a range of integers.
fn sample_end(s: &mut Sampler<'_>) -> i64 {
    match (s.dtype, s.flag()) {
        (DType::Bool, _) => 2,
        (DType::I64, true) => s.int(2..=i64::MAX),
        _ => s.int(2..=128),
    }
}
