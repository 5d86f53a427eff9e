//! The `conformance` command.

use std::io::{self, ErrorKind, Write};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use opdock_base::Destination;
use opdock_conformance::{Replay, Report, Suite};

/// Certifies an opdock driver. Exits 0 if it passes, 1 if it does not, and 2 if the suite could not run.
#[derive(Parser)]
#[command(name = "conformance", version)]
struct Cli {
    /// The plugin [default: the built-in CPU driver]
    #[arg(value_name = "PLUGIN.so")]
    plugin: Option<PathBuf>,
    /// The device [default: the driver's first]
    #[arg(long, value_name = "NAME[:INDEX]")]
    device: Option<String>,
    /// A setting of the driver's own, which the certificate records
    #[arg(long = "option", value_name = "DRIVER.NAME=VALUE")]
    options: Vec<String>,
    /// The definitions and samples of the vendor's own operators
    #[arg(long, value_name = "FILE.json")]
    operators: Vec<PathBuf>,
    /// Decides every case
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Runs only the claims that match: `memory`, `events` and the like, and KERNEL/DTYPE such as `program/f32`
    #[arg(long, value_name = "REGEX")]
    filter: Option<String>,
    /// Adds the slow cases, and those that need over 4 GiB
    #[arg(long)]
    thorough: bool,
    /// Runs one case in N, for a slow device. Such a run certifies nothing
    #[arg(long, value_name = "N", default_value = "1")]
    every: NonZeroUsize,
    /// Stops at the first failure
    #[arg(long)]
    fail_fast: bool,
    /// The child processes that run at once [default: one for each core, up to 4]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// How long one case may take, compiling included, before it is a hang
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    timeout: NonZeroU64,
    /// Writes the certificate
    #[arg(long, value_name = "FILE.json")]
    report: Option<PathBuf>,
    /// Writes JUnit XML
    #[arg(long, value_name = "FILE.xml")]
    junit: Option<PathBuf>,
    /// Writes a page with the results, the errors and the routes
    #[arg(long, value_name = "FILE.html")]
    html: Option<PathBuf>,
    /// Where failing cases are saved
    #[arg(long, value_name = "FOLDER", default_value = "conformance-failures")]
    failures: PathBuf,
    /// Runs one saved case
    #[arg(long, value_name = "FILE.json", conflicts_with_all = ["report", "junit", "html", "filter"])]
    replay: Option<PathBuf>,
    /// Runs the driver in this process, for a debugger
    #[arg(long)]
    in_process: bool,
}

impl Cli {
    fn suite(&self) -> Result<Suite> {
        let mut suite = (self.plugin.as_ref().map_or_else(Suite::built_in, Suite::plugin))
            .seed(self.seed)
            .every(self.every.get())
            .timeout(Duration::from_secs(self.timeout.get()))
            .failures(&self.failures)
            .progress();
        suite = self.operators.iter().fold(suite, Suite::operators);
        if let Some(device) = &self.device {
            suite = suite.device(device);
        }
        for option in &self.options {
            let pair = option.split_once('=');
            let (key, value) =
                pair.with_context(|| format!("the option {option:?} has no =VALUE"))?;
            suite = suite.option(key, value)?;
        }
        if let Some(pattern) = &self.filter {
            suite = suite.filter(pattern)?;
        }
        if let Some(jobs) = self.jobs {
            suite = suite.jobs(jobs.get());
        }
        let switches = [
            (self.thorough, Suite::thorough as fn(Suite) -> Suite),
            (self.fail_fast, Suite::fail_fast),
            (self.in_process, Suite::in_process),
        ];
        Ok(switches.iter().filter(|switch| switch.0).fold(suite, |suite, switch| switch.1(suite)))
    }

    /// Whether the driver passed. The exit code says that even if nobody reads the output.
    fn run(&self) -> Result<bool> {
        if let Some(file) = &self.replay {
            let replay = self.suite()?.replay(file)?;
            _ = writeln!(io::stdout(), "{replay}");
            return Ok(replay == Replay::Passed);
        }
        let files = [
            (&self.report, Report::to_json as fn(&Report) -> String),
            (&self.junit, Report::to_junit),
            (&self.html, Report::to_html),
        ];
        let unwritable = |path: &Path| format!("cannot write {}", path.display());
        // A mistyped folder should not cost a whole run.
        let mut opened = Vec::new();
        for (path, render) in files {
            let Some(path) = path else { continue };
            opened.push((path, Destination::open(path).with_context(|| unwritable(path))?, render));
        }
        let report = self.suite()?.run()?;
        _ = writeln!(io::stdout(), "{report}");
        // One file that cannot be written should not cost the others.
        let mut errors = Vec::new();
        for (path, destination, render) in opened {
            match destination.write(render(&report)) {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                    errors.push(format!("{}: {error}", unwritable(path)));
                }
                _ => {}
            }
        }
        ensure!(errors.is_empty(), "{}", errors.join("; "));
        Ok(report.passed())
    }
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"))
        .format_timestamp(None)
        .init();
    match Cli::parse().run() {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::from(2)
        }
    }
}
