//! Random flags that depend on a tensor, or decide about one: `bernoulli` and dropout.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::{Reduction, Type};

use super::distribution::{Distribution, succeeds};
use super::fill::sample_target;
use super::philox::Bits;
use crate::ops::batching::leading;
use crate::ops::device::RandomStream;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let new = "bernoulli(Tensor self, *, Generator? generator=None) -> Tensor";
    table
        .define(new, plan_bernoulli, sample_bernoulli, Bound::Exact)
        .means("Draws 1 for each element with the probability given for it, and else 0.")
        .batched(&[leading::first])
        .random();
    let in_place =
        "bernoulli_.Tensor(Tensor(a!) self, Tensor p, *, Generator? generator=None) -> Tensor(a!)";
    table
        .define(in_place, plan_bernoulli_in_place, sample_bernoulli_in_place, Bound::Exact)
        .random();
    let dropout = "native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)";
    table
        .define(dropout, plan_dropout, sample_dropout, Bound::Exact)
        .means(
            "Zeroes each element with probability p and scales the others by 1 / (1 - p). It also \
             gives the mask.",
        )
        .batched(&[leading::first])
        .random();
}

fn check_probabilities(p: &Tensor, name: &str) -> Result<()> {
    let program = Builder::new(p.device());
    let (x, dims) = (program.load(p), Vec::from_iter(0..p.rank() as i64));
    let valid = program.reduce(Reduction::Min, x.ge(0) & x.le(1), &dims, false, DType::Bool)?;
    ensure!(valid.peek()?[0].to_bool(), "{name} ({p:?}) holds a value that is not between 0 and 1");
    Ok(())
}

fn flip_coins(target: &Tensor, p: &Tensor, stream: RandomStream) -> Result<()> {
    let program = Builder::new(target.device());
    let bits = Bits::new(&program, stream, target.shape());
    program.store(&[(succeeds(bits, program.load(p)), target)])
}

fn plan_bernoulli(args: Args<'_>) -> Result<Plan<'_>> {
    let (p,): (&Tensor,) = args.unpack()?;
    DTypes::FLOATS.check(p.dtype(), "self")?;
    let plan = Plan::new([OutputMeta::new(p.shape(), p.dtype())?], move || {
        let flags = p.empty_like(p.dtype(), MemoryFormat::Contiguous)?;
        flip_coins(&flags, p, args.stream).map(|()| flags)
    });
    Ok(plan.checking(|| check_probabilities(p, "self")))
}

fn plan_bernoulli_in_place(args: Args<'_>) -> Result<Plan<'_>> {
    let (target, p): (&Tensor, &Tensor) = args.unpack()?;
    DTypes::FLOATS.check(p.dtype(), "p")?;
    ensure!(
        p.layout().expand(target.shape()).is_ok(),
        "p ({p:?}) does not broadcast to self ({target:?})"
    );
    target.check_writable("self")?;
    target.check_apart(p, "p")?;
    let plan = Plan::new([OutputMeta::Argument(0)], move || {
        flip_coins(target, p, args.stream).map(|()| target.clone())
    });
    Ok(plan.stepwise().checking(|| check_probabilities(p, "p")))
}

/// What dropout multiplies the element with that row-major index by, and whether it keeps it.
pub(in crate::ops) fn dropout_factor(
    index: Expr<'_>,
    stream: RandomStream,
    p: f64,
    ty: Type,
) -> Result<(Expr<'_>, Expr<'_>)> {
    let kept = !Distribution::bernoulli(p)?.draw(Bits::at(index, stream), DType::Bool);
    Ok((kept.select(kept.cast(ty).like((1.0 - p).recip()), 0), kept))
}

fn plan_dropout(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, p, train): (&Tensor, f64, Option<bool>) = args.unpack()?;
    let metas = [OutputMeta::like(input, input.dtype())?, OutputMeta::like(input, DType::Bool)?];
    if train == Some(false) {
        return Ok(Plan::new(metas, move || {
            let mask = input.empty_like(DType::Bool, MemoryFormat::Preserve)?;
            mask.fill_(true).map(|()| (input, mask))
        }));
    }
    DTypes::FLOATS.check(input.dtype(), "input")?;
    Distribution::bernoulli(p)?;
    Ok(Plan::new(metas, move || {
        let program = Builder::new(args.device);
        let x = program.load(input);
        let (factor, kept) = dropout_factor(program.index(input.shape()), args.stream, p, x.ty())?;
        // A product and not a choice, since in ATen a dropped NaN stays NaN.
        let scaled = x * factor;
        let [output, mask] = program.map_many([(scaled, input.dtype()), (kept, DType::Bool)])?;
        Ok((output, mask))
    }))
}

fn sample_bernoulli(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor_in(&shape, 0.0..1.0)?])
}

fn sample_bernoulli_in_place(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let target = sample_target(s)?;
    let dropped = s.int(0..=target.rank() as i64) as usize;
    Ok(values![&target, s.tensor_of(&target.shape()[dropped..], DType::F32, 0.0..1.0)?])
}

fn sample_dropout(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let train = s.pick(&[Some(true), Some(true), None, Some(false)]);
    Ok(values![sample_target(s)?, s.pick(&[0.0, 0.1, 0.5, 0.9, 1.0]), train])
}
