//! The options of a run.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use opdock::{DType, Runtime};
use opdock_plugin::Table;
use regex::Regex;

use crate::description::Description;
use crate::report::{Failure, Report, inert};
use crate::saved::Saved;
use crate::trial::{self, Trial, Verdict};
use crate::worker::{self, Access, Target, Worker};

/// The default folder for failing cases.
pub(crate) const FAILURES: &str = opdock::check::saved::FOLDER;
/// The variable that makes [`certify`](crate::certify) replay a file.
pub(crate) const REPLAY: &str = "OPDOCK_REPLAY";

/// A run of the suite on one device.
///
/// The driver runs in child processes, which are this same program: with the same arguments, or in
/// a test, with that test's name. A child does all that comes before [`run`](Self::run) once more,
/// and never returns from it. So a test can certify several plugins, but only one linked driver.
#[must_use]
pub struct Suite {
    pub(crate) access: Access,
    pub(crate) seed: u64,
    pub(crate) filter: Option<Regex>,
    pub(crate) thorough: bool,
    pub(crate) every: usize,
    pub(crate) fail_fast: bool,
    pub(crate) jobs: usize,
    pub(crate) progress: bool,
    failures: PathBuf,
    operators: Vec<PathBuf>,
    test: Option<String>,
}

/// Why the suite could not run. A driver's failure is no error, but part of the [`Report`].
#[derive(Debug)]
pub struct Error(anyhow::Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&inert(&format!("{:#}", self.0)))
    }
}

impl std::error::Error for Error {}

/// What came of a saved case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replay {
    /// The result is right.
    Passed,
    /// The driver declined it, for this reason.
    Declined(String),
    /// This is wrong.
    Failed(String),
}

impl fmt::Display for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => f.write_str("passed"),
            Self::Declined(reason) => write!(f, "declined: {}", inert(reason)),
            Self::Failed(fault) => write!(f, "FAILED: {}", inert(fault)),
        }
    }
}

impl Suite {
    fn new(target: Target, table: Option<Table>) -> Self {
        let test = worker::test_name();
        let arguments = match &test {
            Some(test) => {
                [test, "--exact", "--include-ignored", "--nocapture"].map(Into::into).into()
            }
            None => std::env::args_os().skip(1).collect(),
        };
        Self {
            access: Access {
                target,
                table,
                in_process: false,
                timeout: Duration::from_secs(120),
                arguments,
            },
            seed: 0,
            filter: None,
            thorough: false,
            every: 1,
            fail_fast: false,
            jobs: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)),
            progress: false,
            failures: FAILURES.into(),
            operators: Vec::new(),
            test,
        }
    }

    /// For the plugin in that file.
    pub fn plugin(path: impl Into<PathBuf>) -> Self {
        Self::new(Target { plugin: Some(path.into().into()), ..Target::default() }, None)
    }

    /// For a driver that is linked into this program.
    pub fn linked(driver: &Table) -> Self {
        // If the table is malformed, opening it says so.
        let name = Runtime::new().register(driver).map(|plugin| plugin.name().to_owned());
        Self::new(
            Target { linked: Some(name.unwrap_or_default()), ..Target::default() },
            Some(*driver),
        )
    }

    /// For the host's own CPU driver, or with [`device`](Self::device), for `reference`.
    pub fn built_in() -> Self {
        Self::new(Target::default(), None)
    }

    /// The device, as `NAME` or `NAME:INDEX`. By default, the driver's first.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.access.target.device = Some(name.into());
        self
    }

    /// Opens the device with a [setting of its vendor's own](opdock::RuntimeBuilder::option).
    pub fn option(mut self, key: &str, value: impl ToString) -> Result<Self, Error> {
        _ = Runtime::builder().option(key, "").map_err(|error| Error(error.into()))?;
        self.access.target.options.insert(key.into(), value.to_string());
        Ok(self)
    }

    /// Decides every case. By default, 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs only the claims that match: `memory`, `events` and the like, and `KERNEL/DTYPE` such as
    /// `program/f32`. Such a run certifies nothing.
    pub fn filter(self, pattern: &str) -> Result<Self, Error> {
        let filter = Regex::new(pattern).map_err(|error| Error(error.into()))?;
        Ok(Self { filter: Some(filter), ..self })
    }

    /// Adds the slow cases, and those that need over 4 GiB.
    pub fn thorough(self) -> Self {
        Self { thorough: true, ..self }
    }

    /// Runs one case in that many, and smaller ones, for a slow device. Such a run certifies nothing.
    pub fn every(self, cases: usize) -> Self {
        Self { every: cases.max(1), ..self }
    }

    /// Stops at the first failure.
    pub fn fail_fast(self) -> Self {
        Self { fail_fast: true, ..self }
    }

    /// The child processes that run at once. By default one for each core, up to four.
    pub fn jobs(self, count: usize) -> Self {
        Self { jobs: count.max(1), ..self }
    }

    /// How long one case may take, compiling included, before it is a hang. By default, 120 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.access.timeout = timeout.max(Duration::from_millis(1));
        self
    }

    /// Runs the driver in this process, for a debugger. A crash or a hang is then the suite's too.
    pub fn in_process(mut self) -> Self {
        self.access.in_process = true;
        self
    }

    /// Shows progress, if standard error is a terminal.
    pub fn progress(self) -> Self {
        Self { progress: true, ..self }
    }

    /// The folder for failing cases, made when the first fails. By default, `conformance-failures`.
    pub fn failures(self, folder: impl Into<PathBuf>) -> Self {
        Self { failures: folder.into(), ..self }
    }

    /// Adds a file with the definitions and samples of the vendor's own operators, so that their
    /// kernels are certified too.
    pub fn operators(mut self, file: impl Into<PathBuf>) -> Self {
        self.operators.push(file.into());
        self
    }

    /// Opens the device, and says what it declares.
    pub(crate) fn describe(&self, worker: &mut Worker<'_>) -> anyhow::Result<Description> {
        let files = self.operators.iter().map(|file| crate::defined::read(file));
        let defined = files.collect::<anyhow::Result<Vec<_>>>()?.into_iter().flatten().collect();
        worker.restart()?.with_defined(defined)
    }

    /// Runs the cases.
    pub fn run(&self) -> Result<Report, Error> {
        self.as_parent(|| crate::run::run(self))
    }

    /// Runs one saved case.
    pub fn replay(&self, file: impl AsRef<Path>) -> Result<Replay, Error> {
        let file = file.as_ref();
        self.as_parent(|| {
            let unusable = || format!("cannot replay {}", file.display());
            let text = std::fs::read_to_string(file).with_context(unusable)?;
            let (saved, mut worker) =
                (Saved::parse(&text).with_context(unusable)?, Worker::new(&self.access));
            let driver = self.describe(&mut worker)?;
            let verdict = match saved {
                Saved::Scenario(scenario) => trial::check(&mut worker, scenario)?,
                Saved::Case(case, variant) => {
                    for kernel in case.calls.iter().map(|call| call.kernel()) {
                        let claimed = driver
                            .declared()
                            .any(|own| own.name == kernel && variant < own.variant_count());
                        ensure!(claimed, "the driver does not claim variant {variant} of {kernel}");
                    }
                    Trial::new(*case, &driver).with_context(unusable)?.run(&mut worker, variant)?
                }
            };
            Ok(match verdict {
                Verdict::Passed(_) => Replay::Passed,
                Verdict::Declined(reason) | Verdict::Exhausted(reason) => Replay::Declined(reason),
                Verdict::Failed(fault) => Replay::Failed(fault.message),
            })
        })
    }

    fn as_parent<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> Result<T, Error> {
        let served = worker::serve_if_child(self.access.table.as_ref());
        served.and_then(|()| work()).map_err(Error)
    }

    /// Writes a failing case to its file. The verdict stands without it, so failing to is no error.
    pub(crate) fn save(
        &self,
        driver: &Description,
        kernel: &str,
        dtypes: &[DType],
        message: &str,
        case: &serde_json::Value,
    ) -> anyhow::Result<Failure> {
        let names = [driver.subject.driver.as_str(), kernel];
        let (file, written) = opdock::check::saved::write(&self.failures, names, dtypes, case);
        let replay = match written {
            Ok(()) => self.replay_command(&file)?,
            Err(error) => format!("# no replay: {error:#}"),
        };
        let (kernel, dtypes, message) = (kernel.to_owned(), dtypes.to_vec(), message.to_owned());
        Ok(Failure { kernel, dtypes, message, replay, file })
    }

    fn replay_command(&self, file: &Path) -> anyhow::Result<String> {
        let Target { plugin, linked, device, options } = &self.access.target;
        if linked.is_some() {
            let test = shlex::try_join(self.test.as_deref())?;
            return Ok(format!("{REPLAY}={} cargo test {test}", quoted(file.as_ref())?));
        }
        let program = std::env::args_os().next();
        let program = program.filter(|program| Path::new(program).ends_with("conformance"));
        let mut words: Vec<OsString> = vec![program.unwrap_or_else(|| "conformance".into())];
        words.extend(plugin.clone());
        words.extend(device.iter().flat_map(|device| ["--device".into(), device.into()]));
        words.extend(options.iter().map(|(key, value)| format!("--option={key}={value}").into()));
        words.extend(self.operators.iter().flat_map(|file| ["--operators".into(), file.into()]));
        words.extend(["--replay".into(), file.into()]);
        Ok(words.iter().map(|word| quoted(word)).collect::<anyhow::Result<Vec<_>>>()?.join(" "))
    }
}

/// A word as a shell reads it. Bytes that are not UTF-8 can only be shown as escapes.
fn quoted(word: &OsStr) -> anyhow::Result<String> {
    Ok(match word.to_str() {
        Some(text) => shlex::try_quote(text)?.into(),
        None => format!("$'{}'", word.as_encoded_bytes().escape_ascii()),
    })
}
