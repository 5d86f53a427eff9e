//! `opdock bench`.

mod optimizers;
mod workloads;

use std::hint::black_box;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use opdock::Device;
use serde_json::Map;

use crate::streams::Output;

/// One step of a workload, which ends by synchronizing with its results still alive.
type Step = Box<dyn FnMut() -> opdock::Result<()>>;

const SAMPLE_SECONDS: f64 = 0.02;
const SAMPLES: usize = 9;

fn step<T>(
    device: &Device,
    mut work: impl FnMut() -> opdock::Result<T> + 'static,
) -> opdock::Result<Step> {
    let device = device.clone();
    Ok(Box::new(move || {
        let results = work()?;
        device.synchronize()?;
        black_box(&results);
        Ok(())
    }))
}

fn median_seconds(mut step: Step) -> opdock::Result<f64> {
    let mut timed = |repeats: u32| {
        let start = Instant::now();
        (0..repeats)
            .try_for_each(|_| step())
            .map(|()| start.elapsed().as_secs_f64() / f64::from(repeats))
    };
    timed(2)?;
    let repeats = ((SAMPLE_SECONDS / timed(1)?) as u32).max(1);
    let mut samples = (0..SAMPLES).map(|_| timed(repeats)).collect::<opdock::Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLES / 2])
}

pub(crate) fn run(
    device: &Device,
    wanted: impl Fn(&str) -> bool,
    json: bool,
    out: &mut Output,
) -> Result<()> {
    let mut medians = Map::new();
    for (name, prepare) in workloads::all()?.into_iter().filter(|(name, _)| wanted(name)) {
        let seconds =
            prepare(device).and_then(median_seconds).with_context(|| format!("workload {name}"))?;
        device.empty_pool();
        if !json {
            writeln!(out, "{name:<28} {:>14.3} µs", seconds * 1e6)?;
        }
        medians.insert(name, seconds.into());
    }
    ensure!(!medians.is_empty(), "no workload matches the pattern");
    if json {
        writeln!(out, "{:#}", serde_json::Value::Object(medians))?;
    }
    Ok(())
}
