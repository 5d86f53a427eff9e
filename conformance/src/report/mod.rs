//! What came of a run, as text, JSON, JUnit XML and HTML.

mod html;
mod junit;

use std::fmt;
use std::path::PathBuf;

use opdock::DType;
use opdock::certificate::{Certificate, Claim, Level};

use crate::worker::Routes;

/// What came of a run. It displays as the summary that the command prints.
pub struct Report {
    pub(crate) certificate: Certificate,
    pub(crate) failures: Vec<Failure>,
    pub(crate) routes: Routes,
    /// Those of the device, which are the columns of `routes`.
    pub(crate) dtypes: Vec<DType>,
}

/// A failing case, shrunk and saved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// A kernel's name, `program`, `row_program` or `memory`.
    pub kernel: String,
    /// The dtypes in which it counts against the kernel.
    pub dtypes: Vec<DType>,
    /// What is wrong.
    pub message: String,
    /// The case, with the expected and the actual values.
    pub file: PathBuf,
    /// The shell command that runs it again.
    pub replay: String,
}

/// A plugin's words, with nothing in them that a terminal would act on.
pub(crate) fn inert(text: &str) -> String {
    text.chars()
        .flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] })
        .collect()
}

/// As `--filter` sees it.
fn name(claim: &Claim) -> String {
    claim.dtype.as_ref().map_or(claim.kernel.clone(), |dtype| format!("{}/{dtype}", claim.kernel))
}

impl Report {
    /// Whether every claim that ran holds. Only a whole run also has a level in its certificate.
    pub fn passed(&self) -> bool {
        self.certificate.claims.iter().all(Claim::holds)
    }

    /// The record of the run.
    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// A case for each claim that has a failed one.
    pub fn failures(&self) -> &[Failure] {
        &self.failures
    }

    /// The certificate, as a file holds it.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!(self.certificate))
    }

    fn failure_of(&self, claim: &Claim) -> Option<&Failure> {
        self.failures.iter().find(|failure| {
            let named = |name| failure.dtypes.iter().any(|dtype| dtype.name() == name);
            failure.kernel == claim.kernel && claim.dtype.as_deref().is_none_or(named)
        })
    }

    fn by_kernel(&self) -> impl Iterator<Item = &[Claim]> {
        self.certificate.claims.chunk_by(|a, b| a.kernel == b.kernel)
    }

    /// What the verdict means for someone who has to rely on the driver.
    fn meaning(&self) -> &'static str {
        match self.certificate.level {
            Some(Level::Complete) => {
                "The driver gave the right answer in every test, at the sizes of real models too, and the device does all of a model's work itself."
            }
            Some(Level::Partial) => {
                "The driver gave the right answer in every test. It leaves some work to the computer's CPU, which is right too, but slower."
            }
            Some(_) => {
                "The device stores data correctly. All computing is done for it by the computer's CPU, which is right but slow."
            }
            None if self.passed() => {
                "Nothing that was tested went wrong, but some tests were left out. Do not rely on this report."
            }
            None => {
                "The driver gave wrong answers, or did not do what it declares. The failures are listed below."
            }
        }
    }

    fn verdict(&self) -> String {
        let claims = &self.certificate.claims;
        match (self.certificate.level, claims.iter().filter(|claim| !claim.holds()).count()) {
            (Some(level), _) => format!("certified: {level}"),
            (None, 0) if self.certificate.every > 1 => {
                format!(
                    "passed, but one case in {} ran, which certifies nothing",
                    self.certificate.every
                )
            }
            (None, 0) => "passed, but the run left claims out and certifies nothing".into(),
            (None, failed) => format!("not certified: {failed} of {} claims failed", claims.len()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Certificate { subject, seed, date, claims, untested, shortfalls, .. } =
            &self.certificate;
        let (driver, version) = (&subject.driver, &subject.driver_version);
        writeln!(
            f,
            "{driver}:{} {version}, {}, seed {seed}, {}",
            subject.index,
            inert(&subject.description),
            date.as_deref().unwrap_or_default(),
        )?;
        let width = claims.iter().map(|claim| claim.kernel.len()).max().unwrap_or(0).max(6);
        writeln!(f, "\n{:width$}  passed  failed  declined  worst ULP  dtypes", "kernel")?;
        for claims in self.by_kernel() {
            let total = |count: fn(&Claim) -> u64| claims.iter().map(count).sum::<u64>();
            let [passed, failed, declined] =
                [total(|c| c.passed), total(|c| c.failed), total(|c| c.declined)];
            let worst = claims.iter().map(|claim| claim.worst_ulps).fold(0.0, f64::max);
            let dtypes: Vec<&str> =
                claims.iter().filter_map(|claim| claim.dtype.as_deref()).collect();
            let precision = if claims[0].reduced_precision { " (reduced precision)" } else { "" };
            let counts = format!("{passed:6}  {failed:6}  {declined:8}  {worst:9.1}");
            let row =
                format!("{:width$}  {counts}  {}{precision}", claims[0].kernel, dtypes.join(" "));
            writeln!(f, "{}", row.trim_end())?;
        }
        writeln!(f, "\n{:width$}  largest call that passed", "kernel")?;
        for claims in self.by_kernel() {
            let usual = claims.iter().find(|claim| claim.dtype.as_deref() == Some("f32"));
            if let Some(largest) = &usual.unwrap_or(&claims[0]).largest {
                writeln!(f, "{:width$}  {largest}", claims[0].kernel)?;
            }
        }
        for shortfall in shortfalls {
            writeln!(f, "\nnot complete: {}", inert(shortfall))?;
        }
        for kernel in untested {
            let why = match opdock::internal::testing::is_custom_name(kernel) {
                true => "is a custom operator: give its definition with --operators",
                false => "names no operator of this release",
            };
            writeln!(f, "\nuntested: {} {why}", inert(kernel))?;
        }
        for claim in claims.iter().filter(|claim| !claim.holds()) {
            writeln!(
                f,
                "\nFAILED {}: {}",
                name(claim),
                inert(claim.fault.as_deref().unwrap_or("a case failed"))
            )?;
            self.failure_of(claim)
                .map_or(Ok(()), |failure| writeln!(f, "    {}", failure.replay))?;
        }
        write!(f, "\n{}", self.verdict())
    }
}
