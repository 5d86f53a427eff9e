//! Searches for the minimum of a rugged function with particle swarms, on any device.
//!
//! The [`fitness`] is a custom operator for one point. The [`search`] maps it over a population,
//! and maps that over several runs, so a generation of all runs takes the launches of one.

mod fitness;
mod search;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use opdock::custom::opcheck;
use opdock::{Runtime, Tensor};

use crate::search::Swarms;

/// Minimizes Rastrigin's function, whose least value is 0, with particle swarms.
#[derive(Parser)]
struct Options {
    /// A plugin to load
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    /// The device [default: the plugin's, else cpu]
    #[arg(long, value_name = "NAME[:INDEX]")]
    device: Option<String>,
    /// Fails rather than run any operator on the host
    #[arg(long)]
    strict: bool,
    /// The independent swarms
    #[arg(long, default_value_t = 4, value_parser = value_parser!(i64).range(1..))]
    runs: i64,
    /// The particles of each
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(i64).range(1..))]
    population: i64,
    /// The coordinates of a particle
    #[arg(long, default_value_t = 4, value_parser = value_parser!(i64).range(1..))]
    dimensions: i64,
    /// The steps that each swarm takes
    #[arg(long, default_value_t = 200)]
    generations: u32,
    /// Decides the random numbers
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Also times the fitness of one population, mapped and as a loop
    #[arg(long)]
    compare: bool,
}

fn main() -> Result<()> {
    env_logger::init_from_env(env_logger::Env::default().default_filter_or("warn"));
    let options @ Options { runs, population, dimensions, generations, .. } = &Options::parse();
    let runtime = Runtime::builder().profile_from_env()?.check_from_env()?.build();
    runtime.set_strict(options.strict);
    runtime.set_seed(options.seed);
    runtime.define(fitness::definition())?;
    let plugin = options.plugin.as_ref().map(|path| runtime.load(path)).transpose()?;
    let default = plugin.as_ref().map_or("cpu", |plugin| plugin.name());
    let device = runtime.device(options.device.as_deref().unwrap_or(default))?;

    let swarms = Swarms::new(&device, *runs, *population, *dimensions)?;
    let first = swarms.positions.select(0, 0)?.duplicate()?;
    let point = first.select(0, 0)?;
    let report = opcheck(&device, fitness::NAME, &[point.into(), fitness::RIPPLE.into()])?;
    ensure!(report.passed(), "the fitness is faulty on {device}:\n{report}");

    let (mut out, before) = (io::stdout(), device.counters().launches);
    writeln!(out, "{runs} swarms of {population} in {dimensions} dimensions, on {device}")?;
    for generation in 1..=*generations {
        swarms.step()?;
        if generation == 1 {
            writeln!(out, "launches in a generation: {}", device.counters().launches - before)?;
        }
        if generation == 1 || generation % 50 == 0 || generation == *generations {
            let records: Vec<_> =
                swarms.records()?.iter().map(|best| format!("{best:8.2e}")).collect();
            writeln!(out, "generation {generation:>4}  best {}", records.join(" "))?;
        }
    }
    if options.compare {
        let [looped, mapped] = [looped, search::evaluate].map(|evaluate| time(evaluate, &first));
        let (looped, mapped) = (looped?, mapped?);
        let ratio = looped.div_duration_f64(mapped);
        writeln!(
            out,
            "fitness of {population}: loop {looped:.1?}, vmap {mapped:.1?}, {ratio:.0}x"
        )?;
    }
    Ok(())
}

/// What [`search::evaluate`] gives, with a call for each particle.
fn looped(positions: &Tensor) -> opdock::Result<Tensor> {
    let scores = (0..positions.size(0)?).map(|index| fitness::of(&positions.select(0, index)?));
    Tensor::stack(&scores.collect::<opdock::Result<Vec<_>>>()?, 0)
}

/// The median of several evaluations, each until the device has finished.
fn time(evaluate: fn(&Tensor) -> opdock::Result<Tensor>, positions: &Tensor) -> Result<Duration> {
    const REPEATS: usize = 21;
    let mut times = Vec::new();
    for _ in 0..REPEATS {
        let start = Instant::now();
        evaluate(positions)?.device().synchronize()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[REPEATS / 2])
}
