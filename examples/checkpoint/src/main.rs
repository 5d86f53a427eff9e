//! Takes AdamW steps on a checkpoint's weights on every device, and checks them against the reference.

mod weights;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use opdock::optim::AdamW;
use opdock::{Device, Route, Runtime, Tensor, foreach};

const LEARNING_RATE: f64 = 1e-3;

/// Takes AdamW steps on a checkpoint's weights on every device, and checks them against the reference.
#[derive(Parser)]
struct Cli {
    /// A .safetensors file [default: a small generated one]
    checkpoint: Option<PathBuf>,
    /// The folder of plugins [default: the one that this program is in]
    #[arg(long, value_name = "FOLDER")]
    plugins: Option<PathBuf>,
    /// How many steps to take
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

/// What the steps on one device came to. The route, launches and time are those of the last.
struct Run {
    params: Vec<Tensor>,
    route: Route,
    launches: u64,
    time: Duration,
}

fn train(device: &Device, weights: &[Tensor], grads: &[Tensor], steps: u32) -> opdock::Result<Run> {
    let copied = |tensors: &[Tensor]| {
        tensors.iter().map(|tensor| tensor.to_device(device)).collect::<opdock::Result<Vec<_>>>()
    };
    let (params, grads) = (copied(weights)?, copied(grads)?);
    let mut optimizer = AdamW::new(&params)?;
    optimizer.learning_rate(LEARNING_RATE);
    (1..steps).try_for_each(|_| optimizer.step(&grads))?;
    device.synchronize()?;

    let (before, start) = (device.counters(), Instant::now());
    let (stepped, route) = Route::of(|| optimizer.step(&grads));
    stepped.and_then(|()| device.synchronize())?;
    Ok(Run {
        params,
        route,
        launches: device.counters().launches - before.launches,
        time: start.elapsed(),
    })
}

/// The largest difference, in units of f32's precision at the size of the weight or of a step.
fn worst_error(got: &[Tensor], expected: &[Tensor]) -> opdock::Result<f32> {
    let mut worst = 0.0_f32;
    for (got, expected) in got.iter().zip(expected) {
        for (a, b) in got.to_vec::<f32>()?.into_iter().zip(expected.to_vec::<f32>()?) {
            if a != b && !(a.is_nan() && b.is_nan()) {
                let error = (a - b).abs() / (f32::EPSILON * b.abs().max(LEARNING_RATE as f32));
                worst = if error.is_nan() { f32::INFINITY } else { worst.max(error) };
            }
        }
    }
    Ok(worst)
}

fn main() -> Result<()> {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"))
        .format_timestamp(None)
        .init();
    let Cli { checkpoint, plugins, steps } = Cli::parse();

    let runtime = Runtime::builder().profile_from_env()?.check_from_env()?.build();
    runtime.load_folder(
        plugins.map_or_else(|| std::env::current_exe().map(|path| path.with_file_name("")), Ok)?,
    )?;
    // The weights stay on a device of their own, so that every run starts from a copy.
    let store = Runtime::new().device("cpu")?;
    let file = match &checkpoint {
        Some(path) => {
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?
        }
        None => weights::generate()?,
    };
    let weights = weights::read(&store, &file)?;
    let elements: i64 = weights.iter().map(Tensor::numel).sum();
    let mut out = io::stdout();
    writeln!(out, "{} tensors, {elements} weights, {steps} AdamW steps\n", weights.len())?;

    // Any gradient that is far from 0 and differs from weight to weight will do.
    let grads = foreach::add(&foreach::tanh(&weights)?, 2.0)?;
    let expected = train(&runtime.device("reference")?, &weights, &grads, steps)?.params;
    // Each step rounds the weight twice, and its update a dozen times.
    let bound = 16.0 * steps as f32;

    writeln!(
        out,
        "{:<12} {:<10} {:>8} {:>12} {:>12}",
        "device", "route", "launches", "step", "error (ULP)"
    )?;
    let mut wrong = Vec::new();
    for plugin in runtime.plugins().iter().filter(|plugin| plugin.name() != "reference") {
        for index in 0..plugin.devices().map_or(1, |devices| devices.len()) {
            match runtime.open(plugin, index) {
                Ok(device) => {
                    let Run { params, route, launches, time } =
                        train(&device, &weights, &grads, steps)?;
                    let error = worst_error(&params, &expected)?;
                    writeln!(
                        out,
                        "{device:<12} {route:<10} {launches:>8} {time:>12.2?} {error:>12.1}"
                    )?;
                    wrong.extend((error > bound).then_some(device));
                }
                Err(error) => writeln!(out, "{error}")?,
            }
        }
    }
    ensure!(wrong.is_empty(), "{wrong:?} differ from the reference by more than {bound} ULP");
    Ok(())
}
