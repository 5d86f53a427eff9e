//! Evenly spaced numbers.

use opdock_base::ensure;
use opdock_base::layout::Layout;
use opdock_base::promote::DTypes;

use crate::ops::definitions::memory::plan_new;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::value::read;
use crate::ops::{Args, Bound, Plan, Sampler, Table};
use crate::{DType, Result, Scalar, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "arange(Scalar end, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            |args| plan_range(args.skip(1), [0.into(), read(args.values, 0)?, 1.into()]),
            |s| Ok(values![s.int(0..=s.size), s.dtype]),
            Bound::Propagated,
        )
        .means("Makes a vector of evenly spaced numbers, from start up to but not including end.");
    table.define(
        "arange.start(Scalar start, Scalar end, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |args| plan_range(args.skip(2), [read(args.values, 0)?, read(args.values, 1)?, 1.into()]),
        |s| Ok(values![s.number(), s.int(4..=s.size.max(4)), s.dtype]),
        Bound::Propagated,
    );
    table.define(
        "arange.start_step(Scalar start, Scalar end, Scalar step=1, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |args| plan_range(args.skip(3), args.unpack::<(_, _, _)>()?.into()),
        sample_stepped,
        Bound::Propagated,
    );
}

/// `options` starts at the argument `dtype`.
fn plan_range(options: Args<'_>, numbers: [Scalar; 3]) -> Result<Plan<'_>> {
    let integral = numbers.iter().all(|number| !matches!(number, Scalar::Float(_)));
    let asked: Option<DType> = read(options.values, 0)?;
    let dtype = asked.unwrap_or(if integral { DType::I64 } else { DType::F32 });
    DTypes::NUMBERS.check(dtype, "dtype")?;
    let length = length(numbers, integral)?;
    let [start, _, step] = numbers;
    Ok(plan_new(options.device, Layout::contiguous(&[length])?, dtype, move |target| {
        let program = Builder::new(target.device());
        let value = if dtype.is_float() {
            // Counting from the element nearest to zero leaves nothing to cancel, so f32 is enough.
            let (start, step) = (start.to_f64(), step.to_f64());
            let origin = ((-start / step).round() as i64).clamp(0, length);
            let steps = program.position(&[length], &[1], -origin).cast(dtype.loads_as());
            steps * step + (start + origin as f64 * step)
        } else {
            program.index(&[length]) * step.to_i64() + start.to_i64()
        };
        program.store(&[(value, target)])
    }))
}

/// The number of steps, which saturates.
fn length(numbers: [Scalar; 3], integral: bool) -> Result<i64> {
    let [start, end, step] = numbers;
    ensure!(step.to_f64().abs() > 0.0, "step is {step}, so there is no progress");
    ensure!(
        start.to_f64().is_finite() && end.to_f64().is_finite(),
        "start ({start}) and end ({end}) must be finite"
    );
    let forward = step.to_f64() > 0.0;
    let (reachable, length) = if integral {
        let [start, end, step] = numbers.map(|number| i128::from(number.to_i64()));
        let length = start.abs_diff(end).div_ceil(step.unsigned_abs());
        (start == end || (start < end) == forward, length.try_into().unwrap_or(i64::MAX))
    } else {
        let [start, end, step] = numbers.map(Scalar::to_f64);
        (start == end || (start < end) == forward, ((end - start) / step).ceil() as i64)
    };
    ensure!(reachable, "step {step} leads from start {start} away from end {end}");
    Ok(length)
}

fn sample_stepped(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (start, step) = (s.number(), s.pick(&[1.0, 3.0, -2.0]));
    let step = if s.dtype.is_float() { step * s.real(0.01..0.2) } else { step };
    let end = start.to_f64() + step * (s.int(0..=s.size) as f64 + 0.5);
    Ok(values![start, end, step, s.dtype])
}
