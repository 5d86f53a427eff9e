//! Runs `conformance` on every device of the faulty driver, and checks each verdict.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use opdock_faulty::{BASE, Defect, LEGAL, TILED, UNDECLARED, defects};
use rayon::iter::{ParallelBridge, ParallelIterator};
use serde_json::Value;

/// Shows that the suite passes the four sound devices, and fails each defect in its own kernel.
#[derive(Parser)]
struct Cli {
    /// The indices of the devices [default: all]
    devices: Vec<usize>,
    /// The suite's seed [default: its own]
    #[arg(long)]
    seed: Option<u64>,
    /// The suite [default: the one beside this program]
    #[arg(long, value_name = "PATH")]
    conformance: Option<PathBuf>,
}

impl Cli {
    /// The certificate of a run on one device, and what the suite printed.
    fn run(&self, device: usize, options: &[&str]) -> Result<(Value, String)> {
        let (own, folder) = (std::env::current_exe()?, tempfile::tempdir()?);
        let suite = self.conformance.clone().unwrap_or_else(|| own.with_file_name("conformance"));
        let report = folder.path().join("certificate.json");
        let output = Command::new(&suite)
            .arg(own.with_file_name("libopdock_faulty.so"))
            .args(["--device", &format!("faulty:{device}"), "--jobs", "1"])
            .args(self.seed.map(|seed| format!("--seed={seed}")))
            .args(options)
            .args(["--failures".as_ref(), folder.path(), "--report".as_ref(), &report])
            .output()
            .with_context(|| format!("cannot run {}", suite.display()))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(matches!(output.status.code(), Some(0 | 1)), "the suite did not run: {errors}");
        // Such a failure would be this crate's mistake, and not the defect.
        ensure!(!errors.contains("panicked"), "{errors}");
        let certificate = serde_json::from_slice(&std::fs::read(report)?)?;
        Ok((certificate, String::from_utf8_lossy(&output.stdout).into()))
    }

    fn passes(&self, device: usize) -> Result<String> {
        let (certificate, printed) = self.run(device, &[])?;
        let level = certificate["level"].as_str().context(printed)?;
        let wanted = if [BASE, TILED].contains(&device) { "complete" } else { "partial" };
        ensure!(
            level == wanted,
            "it is {level}, and should be {wanted}: {}",
            certificate["shortfalls"]
        );
        Ok(format!("certified: {level}"))
    }

    /// A filter changes no case, so this is the part of the default run that can see the defect.
    fn catches(&self, device: usize, defect: &Defect) -> Result<String> {
        let filter = format!("^{}(/|$)", defect.claim);
        let mut options = vec!["--fail-fast", "--filter", &filter];
        options.extend(defect.needs_thorough.then_some("--thorough"));
        let hangs = defect.name.contains("hangs");
        options.extend(hangs.then_some("--timeout=5"));
        let (certificate, _) = self.run(device, &options)?;
        let claims = certificate["claims"].as_array().context("the certificate has no claims")?;
        let mut failed = claims.iter().filter_map(|claim| Some((claim, claim["fault"].as_str()?)));
        match failed.next() {
            Some((claim, fault)) if claim["kernel"] == defect.kernel() => Ok(fault.into()),
            Some((claim, fault)) => bail!("{} took the blame: {fault}", claim["kernel"]),
            None => bail!("the suite missed it"),
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let all = [(LEGAL, None), (BASE, None), (TILED, None), (UNDECLARED, None)].into_iter();
    let mut chosen: Vec<_> = all.chain(defects().map(|(index, own)| (index, Some(own)))).collect();
    if let Some(unknown) = cli.devices.iter().find(|&&index| index >= chosen.len()) {
        _ = writeln!(io::stderr(), "error: there is no device {unknown}");
        return ExitCode::from(2);
    }
    chosen.retain(|(index, _)| cli.devices.is_empty() || cli.devices.contains(index));
    let is_wrong = |&&(device, defect): &&(usize, Option<&Defect>)| {
        let start = Instant::now();
        let outcome = defect.map_or_else(|| cli.passes(device), |own| cli.catches(device, own));
        let (seconds, name) = (start.elapsed().as_secs_f64(), defect.map(Defect::to_string));
        let name =
            format!("faulty:{device} ({seconds:.1} s) {}", name.as_deref().unwrap_or("no defect"));
        _ = match &outcome {
            Ok(verdict) => writeln!(io::stdout(), "ok    {name}\n          {verdict}"),
            Err(error) => writeln!(io::stdout(), "WRONG {name}\n          {error:#}"),
        };
        outcome.is_err()
    };
    let wrong = chosen.iter().par_bridge().filter(is_wrong).count();
    _ = writeln!(
        io::stdout(),
        "the suite judged {} of {} devices rightly",
        chosen.len() - wrong,
        chosen.len()
    );
    ExitCode::from(u8::from(wrong > 0))
}
