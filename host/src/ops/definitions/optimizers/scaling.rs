//! Loss scaling, which keeps small gradients within the range of f16.

use opdock_base::ensure;
use opdock_base::promote::DTypes;

use crate::ops::foreach::{at_entry, sample_shapes};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call_on};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_amp_foreach_non_finite_check_and_unscale_(Tensor(a!)[] self, Tensor(b!) found_inf, Tensor inv_scale) -> ()",
            plan_unscale,
            sample_unscale,
            Bound::Propagated,
        )
        .means("Multiplies a list of gradients by inv_scale, and sets found_inf to 1 if any was not finite.");
    table
        .define(
            "_amp_update_scale_(Tensor(a!) self, Tensor(b!) growth_tracker, Tensor found_inf, float scale_growth_factor, float scale_backoff_factor, int growth_interval) -> Tensor(a!)",
            plan_update,
            sample_update,
            Bound::Propagated,
        )
        .means("Shrinks a loss scale after an overflow, and grows it after growth_interval steps without one.");
}

/// A 0-dimensional view of a tensor that must be one element of `dtype`.
fn element(tensor: &Tensor, name: &str, dtype: DType) -> Result<Tensor> {
    ensure!(
        (tensor.numel(), tensor.dtype()) == (1, dtype),
        "{name} ({tensor:?}) must be one element of {dtype}"
    );
    tensor.view(&[])
}

fn plan_unscale(args: Args<'_>) -> Result<Plan<'_>> {
    let (mut grads, found, factor): (Vec<&Tensor>, &Tensor, &Tensor) = args.unpack()?;
    let found = element(found, "found_inf", DType::F32)?;
    let factor = element(factor, "inv_scale", DType::F32)?;
    for (index, grad) in grads.iter().enumerate() {
        let checked = DTypes::FLOATS.check(grad.dtype(), "self");
        checked.and_then(|()| grad.check_writable("self")).map_err(at_entry(index))?;
    }
    grads.retain(|grad| grad.numel() > 0);
    Ok(Plan::new([], move || {
        if grads.is_empty() {
            return Ok(());
        }
        let peaks: Vec<Tensor> =
            call_on!(args.device, "_foreach_norm.Scalar", &grads[..], f64::INFINITY)?;
        let p = Builder::new(args.device);
        let finite = p.load(&Tensor::stack(&peaks, 0)?.amax(&[], false)?).lt(f64::INFINITY);
        let flag = p.map(finite.select(p.load(&found), 1), DType::F32)?;
        let () = call_on!(args.device, "_foreach_mul_.Tensor", grads, factor)?;
        found.copy_(&flag)
    }))
}

fn plan_update(args: Args<'_>) -> Result<Plan<'_>> {
    let (target, tracker, found): (&Tensor, &Tensor, &Tensor) = args.unpack()?;
    let (growth, backoff, interval): (f64, f64, i64) = args.skip(3).unpack()?;
    let scale = element(target, "self", DType::F32)?;
    let tracker = element(tracker, "growth_tracker", DType::I32)?;
    let found = element(found, "found_inf", DType::F32)?;
    Ok(Plan::new([OutputMeta::Argument(0)], move || {
        let p = Builder::new(args.device);
        let (old, steps, overflowed) = (p.load(&scale), p.load(&tracker) + 1, p.load(&found).ne(0));
        let (due, grown) = (steps.eq(interval), old * growth);
        let kept = (due & grown.abs().lt(f64::INFINITY)).select(grown, old);
        p.store(&[
            (overflowed.select(old * backoff, kept), &scale),
            ((overflowed | due).select(0, steps), &tracker),
        ])?;
        Ok(target.clone())
    }))
}

fn sample_flag(s: &mut Sampler<'_>) -> Result<Tensor> {
    s.filled(&[1], DType::F32, |s| s.flag().into())
}

fn sample_unscale(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let grads = sample_shapes(s).iter().map(|shape| s.tensor(shape)).collect::<Result<Value>>()?;
    Ok(values![grads, sample_flag(s)?, s.tensor_of(&[], DType::F32, 0.1..2.0)?])
}

fn sample_update(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (scale, tracker) = (s.tensor_in(&[], 1.0..100.0)?, s.tensor_of(&[], DType::I32, 0.0..3.0)?);
    Ok(values![scale, tracker, sample_flag(s)?, 2.0, 0.5, 3])
}
