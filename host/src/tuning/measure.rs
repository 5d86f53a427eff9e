//! Times the variants of one kernel in one size class.

use std::time::{Duration, Instant};

use opdock_driver::PROGRAMS;
use opdock_driver::variants::{CLASSES, class};

use super::Choice;
use super::choices::{REDUCTIONS, Tunable};
use crate::ops::Sampler;
use crate::{DType, Device, Operator, Result, Route, Value};

/// A variant must beat the default by this much on average, since timings are noisy.
const WORTHWHILE: f64 = 1.05;
/// And it may be slower than the default on no call, beyond that noise.
const TOLERATED: f64 = 0.97;
/// A variant this far behind on one call is not timed again.
const HOPELESS: f64 = 0.5;
/// The variants take turns this often, so that a disturbance does not hit one alone.
const ROUNDS: usize = 5;
const SAMPLE: Duration = Duration::from_millis(2);
const CALLS: usize = 6;
const DRAWS: u64 = 60;

/// One call to time.
struct Workload {
    operator: &'static Operator,
    arguments: Vec<Value>,
}

impl Workload {
    /// The seconds for one of `repeats` calls in a row.
    fn time(&self, device: &Device, repeats: u32) -> Result<f64> {
        let start = Instant::now();
        for _ in 0..repeats {
            // Work whose results nobody holds would never run.
            let _results = self.operator.call(device, self.arguments.clone(), &[])?;
            device.flush();
        }
        device.synchronize().map(|()| start.elapsed().as_secs_f64() / f64::from(repeats))
    }
}

/// Calls of several shapes in a class, drawn from the samples of the operators that the kernel serves.
fn workloads(device: &Device, kernel: &str, size_class: usize) -> Result<Vec<Workload>> {
    let operators: Vec<&Operator> = match kernel {
        PROGRAMS => ["add.Tensor", "gelu", "_fused_adamw_"]
            .into_iter()
            .map(Operator::named)
            .collect::<Result<_>>()?,
        REDUCTIONS => ["sum", "sum.dim_IntList", "amax"]
            .into_iter()
            .map(Operator::named)
            .collect::<Result<_>>()?,
        _ => Operator::of_kernel(kernel).into_iter().collect(),
    };
    let dtypes = device
        .kernels()
        .find(|info| info.name == kernel)
        .map_or(&device.info().dtypes, |info| &info.dtypes);
    let Some(&dtype) = dtypes.iter().find(|&&dtype| dtype == DType::F32).or(dtypes.first()) else {
        return Ok(Vec::new());
    };
    let size = CLASSES.get(size_class + 1).copied().unwrap_or(2 * CLASSES[size_class]) as i64;

    let mut found = Vec::new();
    for seed in 0..DRAWS {
        let Some(&operator) =
            operators.get(found.len() % operators.len().max(1)).filter(|_| found.len() < CALLS)
        else {
            break;
        };
        let mut sampler = Sampler::new(device, dtype, seed);
        sampler.size = size;
        let arguments = operator.sample(&mut sampler)?;
        let workload = Workload { operator, arguments };
        let stays = || matches!(Route::of(|| workload.time(device, 1)), (Ok(_), route) if route != Route::Host);
        if class(Value::most_elements(&workload.arguments) as u64) == size_class && stays() {
            found.push(workload);
        }
    }
    Ok(found)
}

/// Applies and returns the best variant, unless no sample falls in the class.
pub(super) fn choose(
    device: &Device,
    tunable: &Tunable<'_>,
    class: usize,
) -> Result<Option<Choice>> {
    tunable.choices.set(class, 0);
    let workloads = workloads(device, tunable.name, class)?;
    // For each variant that is still in the running, its speedup on each workload.
    let mut running: Vec<(usize, Vec<f64>)> =
        (0..tunable.variants.len()).map(|variant| (variant, Vec::new())).collect();
    let timed = workloads
        .iter()
        .try_for_each(|workload| race(device, tunable, class, workload, &mut running));
    let mean = |speedups: &[f64]| {
        (speedups.iter().map(|speedup| speedup.ln()).sum::<f64>() / speedups.len() as f64).exp()
    };
    let means = running.iter().map(|(variant, speedups)| (*variant, mean(speedups)));
    let best = means
        .filter(|&(_, speedup)| timed.is_ok() && speedup >= WORTHWHILE)
        .max_by(|a, b| a.1.total_cmp(&b.1));
    let (variant, speedup) = best.unwrap_or((0, 1.0));
    tunable.choices.set(class, variant);
    timed?;
    let (kernel, variant) = (tunable.name.to_owned(), tunable.variants[variant].clone());
    Ok((!workloads.is_empty()).then_some(Choice {
        kernel,
        from_elements: CLASSES[class],
        variant,
        speedup,
    }))
}

/// Times the running variants on one workload, and drops those that are slower than the default.
fn race(
    device: &Device,
    tunable: &Tunable<'_>,
    class: usize,
    workload: &Workload,
    running: &mut Vec<(usize, Vec<f64>)>,
) -> Result<()> {
    let mut best = vec![f64::INFINITY; running.len()];
    for round in 0..=ROUNDS {
        for (place, (variant, _)) in running.iter().enumerate() {
            if running.len() == 1 || (round > 1 && best[0] / best[place] < HOPELESS) {
                continue;
            }
            tunable.choices.set(class, *variant);
            // The first round compiles, and finds how many calls make a sample.
            let repeats = (SAMPLE.as_secs_f64() / best[place]).clamp(1.0, 1000.0) as u32;
            if round == 0 {
                workload.time(device, 1)?;
            }
            best[place] = best[place].min(workload.time(device, repeats)?);
        }
    }
    let mut speedups = best.iter().map(|seconds| best[0] / seconds);
    running.retain_mut(|(variant, found)| {
        found.extend(speedups.next());
        *variant == 0 || found.last().is_some_and(|&speedup| speedup >= TOLERATED)
    });
    Ok(())
}
