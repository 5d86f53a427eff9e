//! `opdock advise`.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use opdock::profile::{Advice, Fallback, Profile};
use serde_json::json;

use crate::streams::Output;

/// The most operators that are named for a core kernel.
const NAMED: usize = 3;
/// The most kernels of single operators that are listed for a device.
const LISTED: usize = 10;

pub(crate) fn run(path: &Path, json: bool, out: &mut Output) -> Result<()> {
    let profile = Profile::read(path)?;
    let (advice, mut out) = (profile.advice(), io::BufWriter::new(out));
    if json {
        writeln!(out, "{:#}", json!({"advice": advice, "fallbacks": profile.fallbacks}))?;
        return Ok(out.flush()?);
    }
    let rows = profile.rows.iter().map(|row| &row.device);
    let devices: std::collections::BTreeSet<_> =
        rows.chain(profile.fallbacks.iter().map(|fallback| &fallback.device)).collect();
    if devices.is_empty() {
        writeln!(out, "The profile holds no calls.")?;
    }
    for (index, device) in devices.into_iter().enumerate() {
        for line in
            (index > 0).then(String::new).into_iter().chain(report(&profile, &advice, device))
        {
            // The names come from a file, and must not steer the terminal.
            writeln!(out, "{}", line.replace(char::is_control, " "))?;
        }
    }
    Ok(out.flush()?)
}

fn report(profile: &Profile, advice: &[Advice], device: &str) -> Vec<String> {
    let rows = profile.rows.iter().filter(|row| row.device == device && row.called_for.is_empty());
    let total: Duration = rows.map(|row| row.time).sum();
    let fallbacks: Vec<&Fallback> =
        profile.fallbacks.iter().filter(|it| it.device == device).collect();
    if fallbacks.is_empty() {
        return vec![format!("{device}: no host time in {total:.1?} of calls.")];
    }
    let host: Duration = fallbacks.iter().map(|fallback| fallback.time).sum();
    let trips = fallbacks.iter().fold(0, |sum: u64, fallback| sum.saturating_add(fallback.trips));
    let share = |time: Duration| {
        let percent = 100.0 * time.div_duration_f64(host.max(Duration::from_nanos(1)));
        format!("{time:>9.1?} {percent:>3.0}%")
    };
    let mut lines = vec![format!(
        "{device}: {host:.1?} of host time in {total:.1?} of calls, on {trips} trips."
    )];

    let (core, single): (Vec<&Advice>, Vec<_>) =
        advice.iter().filter(|advice| advice.device == device).partition(|advice| advice.core);
    if !core.is_empty() {
        let title =
            format!("{:<22} {:>14} {:>14}  for", "Core kernels, in order", "unlocks", "removes");
        lines.extend([String::new(), title]);
    }
    for (rank, Advice { kernel, unlocks, removes, operators, .. }) in (1..).zip(core) {
        let mut named = operators[..operators.len().min(NAMED)].join(", ");
        if operators.len() > NAMED {
            named += &format!(" and {} more", operators.len() - NAMED);
        }
        lines.push(format!(
            "{rank:>3}. {kernel:<17} {} {}  {named}",
            share(*unlocks),
            share(*removes)
        ));
    }
    if !single.is_empty() {
        lines.extend([
            String::new(),
            format!("{:<37} {:>14}", "Kernels of single operators", "removes"),
        ]);
    }
    for Advice { kernel, removes, .. } in single.iter().take(LISTED) {
        lines.push(format!("     {kernel:<32} {}", share(*removes)));
    }
    if single.len() > LISTED {
        lines.push(format!("     and {} more, which --json lists", single.len() - LISTED));
    }

    let refused: Vec<_> = fallbacks.iter().filter(|fallback| fallback.needs.is_empty()).collect();
    if !refused.is_empty() {
        lines.extend([
            String::new(),
            "These lack no core kernel, and left the device anyway".into(),
        ]);
    }
    for Fallback { operator, time, reason, .. } in refused {
        lines.push(format!("     {operator:<32} {}  {reason}", share(*time)));
    }
    lines
}
