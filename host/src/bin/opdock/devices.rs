//! `opdock devices`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use opdock::{Device, Error, Plugin, Runtime};
use serde::Serialize;

use crate::Target;
use crate::streams::Output;

#[derive(Default, Serialize)]
struct Listing {
    devices: Vec<Available>,
    unavailable: Vec<Unavailable>,
}

#[derive(Serialize)]
struct Available {
    name: String,
    description: String,
    driver_version: String,
    runtime_version: String,
    path: Option<String>,
    memory: Option<usize>,
    free_memory: Option<usize>,
    dtypes: Vec<&'static str>,
    programs: bool,
    kernels: Vec<String>,
    /// Those that its plugin brings.
    operators: Vec<&'static str>,
}

#[derive(Serialize)]
struct Unavailable {
    /// A device, a driver or a file.
    name: String,
    reason: String,
}

impl From<&Device> for Available {
    fn from(device: &Device) -> Self {
        let (info, plugin) = (device.info(), device.plugin());
        Self {
            name: device.name().into(),
            description: info.description.clone(),
            driver_version: plugin.version().to_string(),
            runtime_version: info.runtime_version.clone(),
            path: plugin.path().map(|path| path.display().to_string()),
            memory: info.memory,
            free_memory: device.free_memory().ok().flatten(),
            dtypes: info.dtypes.iter().map(|dtype| dtype.name()).collect(),
            programs: device.programs().is_some(),
            kernels: device.kernels().map(|kernel| kernel.name.clone()).collect(),
            operators: plugin.operators().iter().map(|operator| operator.name()).collect(),
        }
    }
}

impl From<Error> for Unavailable {
    fn from(error: Error) -> Self {
        match error {
            Error::NoDevice { name, reason, .. } => Self { name, reason },
            Error::Load { path, reason, .. } => Self { name: path.display().to_string(), reason },
            other => Self { name: String::new(), reason: other.to_string() },
        }
    }
}

/// Each of a plugin's devices, opened to see that it can be and what it claims.
fn open_all(runtime: &Runtime, plugin: &Plugin) -> Vec<Result<Available, Unavailable>> {
    match plugin.devices().map(|devices| devices.len()) {
        Ok(0) => vec![Err(Unavailable {
            name: plugin.name().into(),
            reason: "the driver found no device".into(),
        })],
        Ok(count) => {
            (0..count).map(|index| Ok(Available::from(&runtime.open(plugin, index)?))).collect()
        }
        Err(error) => vec![Err(error.into())],
    }
}

pub(crate) fn list(target: &Target, json: bool, out: &mut Output) -> Result<()> {
    let (runtime, loaded) = target.load(opdock::Runtime::builder())?;
    let refused: Vec<Error> = loaded.into_iter().filter_map(Result::err).collect();
    let mut listing = Listing::default();
    listing.unavailable.extend(
        runtime.skipped().into_iter().chain(refused.iter().cloned()).map(Unavailable::from),
    );
    let found = match &target.device {
        Some(name) => vec![
            runtime.device(name).map(|device| Available::from(&device)).map_err(Unavailable::from),
        ],
        None => runtime.plugins().iter().flat_map(|plugin| open_all(&runtime, plugin)).collect(),
    };
    for device in found {
        match device {
            Ok(device) => listing.devices.push(device),
            Err(why) => listing.unavailable.push(why),
        }
    }
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(&listing)?)?
    } else {
        print(&listing, out)?
    }
    ensure!(refused.is_empty() && !listing.devices.is_empty(), "what was asked for is unavailable");
    target.check_options(&runtime)
}

fn print(listing: &Listing, out: &mut Output) -> io::Result<()> {
    // A plugin's text must not steer the terminal.
    let plain = |text: &str| text.replace(char::is_control, " ");
    for device in &listing.devices {
        let programs = if device.programs { "programs and " } else { "" };
        let origin = device.path.as_deref().unwrap_or("built in");
        writeln!(out, "{:<13} {}", device.name, plain(&device.description))?;
        writeln!(
            out,
            "{:<13} driver {} ({origin}): {programs}{} kernels",
            "",
            device.driver_version,
            device.kernels.len()
        )?;
    }
    listing
        .unavailable
        .iter()
        .try_for_each(|why| writeln!(out, "{:<13} unavailable: {}", why.name, plain(&why.reason)))
}
