//! The `opdock` command.

mod advise;
mod bench;
mod devices;
mod explain;
mod new;
mod ops;
mod streams;
mod tune;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Parser, Subcommand};
use opdock::certificate::Certificate;
use opdock::{DType, Device, Error, Runtime, RuntimeBuilder};
use regex::Regex;

/// Inspects, calls and times tensor devices. Plugins also load from OPDOCK_PLUGIN_PATH, and
/// OPDOCK_PROFILE names a file to save a profile in.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Command {
    /// Lists the devices, and why any plugin or device is unavailable
    Devices {
        /// Prints JSON
        #[arg(long)]
        json: bool,
    },
    /// Lists the route of each operator and dtype on a device
    Ops {
        /// Keeps the operators whose names match
        pattern: Option<Regex>,
        /// Prints JSON
        #[arg(long)]
        json: bool,
    },
    /// Says what an operator means, which route it takes and why, and what it expands into
    Explain {
        /// Its name, with or without an overload
        operator: String,
        /// The dtype of the call [default: f32, if the operator takes it]
        #[arg(long, value_parser = explain::parse_dtype)]
        dtype: Option<DType>,
    },
    /// Ranks the kernels that a driver should implement next, by the host time in a profile
    Advise {
        /// A file that OPDOCK_PROFILE or Profile::save wrote
        profile: PathBuf,
        /// Prints JSON
        #[arg(long)]
        json: bool,
    },
    /// Answers one operator call for each line of JSON on standard input
    Call,
    /// Times workloads on a device
    Bench {
        /// Keeps the workloads whose names match
        pattern: Option<Regex>,
        /// Prints JSON: the median seconds of each workload
        #[arg(long)]
        json: bool,
    },
    /// Times the variants of a device's kernels, and saves the fastest in the cache folder
    Tune {
        /// Prints JSON
        #[arg(long)]
        json: bool,
    },
    /// Writes a driver project that builds and certifies as it is
    New {
        /// The folder to create, whose name is the device's
        name: PathBuf,
        /// The driver's language
        #[arg(long, value_enum, default_value = "rust")]
        lang: new::Language,
    },
}

#[derive(Args)]
struct Target {
    /// A plugin, or a folder of them, to load
    #[arg(long = "plugin", value_name = "PATH", global = true)]
    plugins: Vec<PathBuf>,
    /// The device [default: that of the one plugin given, else cpu]
    #[arg(long, value_name = "NAME[:INDEX]", global = true)]
    device: Option<String>,
    /// The certificate of the one plugin given: opens its device, without the kernels that failed
    #[arg(
        long,
        value_name = "FILE",
        global = true,
        requires = "plugins",
        conflicts_with = "device"
    )]
    certificate: Option<PathBuf>,
    /// A setting of a driver's own, such as cpu.threads=1
    #[arg(long = "option", value_name = "DRIVER.NAME=VALUE", global = true)]
    options: Vec<String>,
    /// Compares launches with the reference, and fails at a wrong one: a sample of them, or all
    #[arg(long, value_name = "sample|all", global = true, num_args = 0..=1, require_equals = true, default_missing_value = "sample")]
    check: Option<opdock::check::Check>,
    /// Makes the host route an error
    #[arg(long, global = true)]
    strict: bool,
    /// Launches each call at once, and fuses none
    #[arg(long, global = true)]
    no_fusion: bool,
    /// Where compiled kernels and tunings are kept [default: opdock in the user's cache folder]
    #[arg(long, value_name = "FOLDER", env = "OPDOCK_CACHE", global = true)]
    cache: Option<PathBuf>,
}

/// The plugins at one path.
type Loaded = opdock::Result<Vec<opdock::Plugin>>;

impl Target {
    fn runtime(&self, mut builder: RuntimeBuilder) -> Result<Runtime> {
        // The builder has opened the profile's file by now, which may be `/dev/stdout`.
        streams::divert_output()?;
        for option in &self.options {
            let pair = option.split_once('=');
            let (key, value) =
                pair.with_context(|| format!("the option {option:?} has no =VALUE"))?;
            builder = builder.option(key, value)?;
        }
        let cache = self.cache.clone().or_else(|| Some(dirs::cache_dir()?.join("opdock")));
        let runtime = cache.into_iter().fold(builder, RuntimeBuilder::cache_folder).build();
        runtime.set_strict(self.strict);
        runtime.set_fusion(!self.no_fusion);
        Ok(runtime)
    }

    /// Refuses an option that no loaded driver would read, which is most likely a typing error.
    fn check_options(&self, runtime: &Runtime) -> Result<()> {
        for (driver, _) in self.options.iter().filter_map(|option| option.split_once('.')) {
            let is_loaded = runtime.plugins().iter().any(|plugin| plugin.name() == driver);
            ensure!(is_loaded, "an option is for the driver {driver:?}, which is not loaded");
        }
        Ok(())
    }

    /// A runtime with the plugins loaded, and what came of each path.
    fn load(&self, builder: RuntimeBuilder) -> Result<(Runtime, Vec<Loaded>)> {
        let runtime = self.runtime(builder)?;
        runtime.load_from_env();
        let load = |path: &PathBuf| {
            if !path.is_dir() {
                return runtime.load(path).map(|plugin| vec![plugin]);
            }
            let plugins = Some(runtime.load_folder(path)?).filter(|plugins| !plugins.is_empty());
            plugins.ok_or_else(|| Error::load(path, "the folder has no usable plugin"))
        };
        let loaded = self.plugins.iter().map(load).collect();
        Ok((runtime, loaded))
    }

    fn open(&self) -> Result<Device> {
        let builder = Runtime::builder().profile_from_env()?.check_from_env()?;
        let builder = self.check.iter().cloned().fold(builder, RuntimeBuilder::check);
        if let Some(certificate) = &self.certificate {
            let [plugin] = &self.plugins[..] else { bail!("a certificate is for one plugin") };
            let runtime = self.runtime(builder)?;
            let device = runtime.load_certified(plugin, &Certificate::read(certificate)?)?;
            return self.check_options(&runtime).map(|()| device);
        }
        let (runtime, loaded) = self.load(builder)?;
        let plugins = loaded.into_iter().collect::<opdock::Result<Vec<_>>>()?.concat();
        self.check_options(&runtime)?;
        let only = if let [plugin] = &plugins[..] { plugin.name() } else { "cpu" };
        Ok(runtime.device(self.device.as_deref().unwrap_or(only))?)
    }
}

fn run(Cli { command, target }: Cli) -> Result<()> {
    let matching = |pattern: Option<Regex>| {
        move |name: &str| pattern.as_ref().is_none_or(|pattern| pattern.is_match(name))
    };
    let out = &mut streams::output()?;
    match command {
        Command::Devices { json } => devices::list(&target, json, out),
        Command::Ops { pattern, json } => ops::list(&target.open()?, matching(pattern), json, out),
        Command::Explain { operator, dtype } => {
            explain::run(&target.open()?, &operator, dtype, out)
        }
        Command::Advise { profile, json } => advise::run(&profile, json, out),
        Command::Call => {
            let calls = streams::take_input()?;
            Ok(opdock::wire::serve(&target.open()?, calls, out.get_mut())?)
        }
        Command::Bench { pattern, json } => {
            bench::run(&target.open()?, matching(pattern), json, out)
        }
        Command::Tune { json } => tune::run(&target.open()?, json, out),
        Command::New { name, lang } => new::create(&name, lang, out),
    }
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"))
        .format_timestamp(None)
        .init();
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has seen enough.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
