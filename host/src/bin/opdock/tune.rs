//! `opdock tune`.

use std::io::{self, Write};

use anyhow::Result;
use opdock::Device;
use opdock::tuning::{Choice, Tuning};

use crate::streams::Output;

pub(crate) fn run(device: &Device, json: bool, out: &mut Output) -> Result<()> {
    let print = |Choice { kernel, from_elements, variant, speedup, .. }: &Choice| {
        let variant = variant.escape_debug().to_string();
        let class = format!("{kernel:<20} from {from_elements:>7} elements");
        _ = writeln!(io::stderr(), "{class}: {variant:<24} {speedup:.2}x");
    };
    let tuning = Tuning::measure(device, print)?;
    let path = tuning.save(device)?;
    match json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&tuning)?)?,
        false if tuning.choices.is_empty() => writeln!(out, "{device} declares no variants")?,
        false => writeln!(out, "Saved in {}", path.display())?,
    }
    Ok(())
}
