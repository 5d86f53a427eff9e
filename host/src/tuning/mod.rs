//! Chooses among a driver's variants by timing them, and keeps the choice.
//!
//! A kernel is a black box here, so generated, hand-written and library kernels are tuned alike.
//! A runtime with a [cache folder](crate::RuntimeBuilder::cache_folder) applies what was saved for
//! a device when it opens that device.

pub(crate) mod choices;
mod measure;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use opdock_base::{invalid, replace_file};
use opdock_driver::variants::{CLASSES, class};
use opdock_plugin::Options;
use serde::{Deserialize, Serialize};

use crate::{Device, Error, Result};

/// The version of the stored format.
const VERSION: u64 = 1;

/// The variants that beat the defaults on one device, with one version of its driver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tuning {
    version: u64,
    device: Identity,
    /// One for each kernel and size class that was timed.
    pub choices: Vec<Choice>,
}

/// The variant of one kernel for one size class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Choice {
    /// A kernel's name; for programs, `program` or `program/reduction`.
    pub kernel: String,
    /// The least elements of a call in the class, which ends where the next begins.
    pub from_elements: u64,
    /// The variant's name.
    pub variant: String,
    /// The default's time over this variant's, as the geometric mean of the calls timed.
    pub speedup: f64,
}

/// What a timing holds for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Identity {
    driver: String,
    driver_version: String,
    description: String,
    runtime_version: String,
}

impl Identity {
    fn of(device: &opdock_driver::Device) -> Self {
        Self {
            driver: device.plugin().name().into(),
            driver_version: device.plugin().version().to_string(),
            description: device.info().description.clone(),
            runtime_version: device.info().runtime_version.clone(),
        }
    }
}

/// Where a device's tuning is kept, if its runtime has a cache folder.
fn path(device: &opdock_driver::Device, options: &Options) -> Option<PathBuf> {
    let name = format!("{}-{}.json", device.plugin().name(), device.index());
    Some(options.cache_folder.as_ref()?.join("tuning").join(name))
}

impl Tuning {
    /// Times each variant of each kernel of `device`, and applies the result. `progress` sees each
    /// choice as it is made. The device should be otherwise idle.
    pub fn measure(device: &Device, mut progress: impl FnMut(&Choice)) -> Result<Self> {
        let mut choices = Vec::new();
        for tunable in
            choices::tunables(device.claims()).filter(|tunable| tunable.variants.len() > 1)
        {
            for class in 0..CLASSES.len() {
                choices.extend(measure::choose(device, &tunable, class)?.inspect(&mut progress));
            }
        }
        Ok(Self { version: VERSION, device: Identity::of(device.driver()), choices })
    }

    /// Keeps it in the cache folder of the device's runtime, and gives the file's path.
    pub fn save(&self, device: &Device) -> Result<PathBuf> {
        let path = path(device.driver(), &device.settings().exec.options)
            .ok_or_else(|| invalid!("the runtime has no cache folder to keep a tuning in"))?;
        self.write(&path).map_err(|error| invalid!("cannot write {}: {error}", path.display()))?;
        Ok(path)
    }

    fn write(&self, path: &Path) -> std::io::Result<()> {
        std::fs::create_dir_all(path.with_file_name(""))?;
        replace_file(path, serde_json::to_string_pretty(self)? + "\n")
    }

    /// The tuning that was saved for this device and driver version, if there is one.
    fn saved(device: &opdock_driver::Device, options: &Options) -> Result<Option<Self>> {
        let Some(path) = path(device, options) else { return Ok(None) };
        let unreadable = |reason: String| Error::load(&path, reason);
        let text = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|error| unreadable(error.to_string()))?,
        };
        let tuning: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| unreadable(error.to_string()))?;
        if tuning.version > VERSION {
            return Err(unreadable(format!(
                "it has version {}, and this release reads up to {VERSION}",
                tuning.version
            )));
        }
        Ok(Some(tuning).filter(|tuning| tuning.device == Identity::of(device)))
    }

    /// Applies what was saved. The defaults are always right, so a bad file costs only a warning.
    pub(crate) fn restore(device: &opdock_driver::Device, options: &Options) {
        let saved = Self::saved(device, options)
            .inspect_err(|error| log::warn!("{device} stays untuned: {error}"));
        for choice in saved.into_iter().flatten().flat_map(|tuning| tuning.choices) {
            if let Err(error) = choice.apply(device) {
                log::warn!("a choice in the tuning of {device} is ignored: {error}");
            }
        }
    }
}

impl Choice {
    fn apply(&self, device: &opdock_driver::Device) -> Result<()> {
        let Self { kernel, variant, .. } = self;
        let tunable = choices::tunables(device.claims()).find(|tunable| tunable.name == kernel);
        let tunable = tunable.ok_or_else(|| invalid!("the driver has no kernel {kernel:?}"))?;
        let known = tunable.variants;
        let index = known.iter().position(|name| name == variant);
        let index = index
            .ok_or_else(|| invalid!("{kernel} has the variants {known:?}, not {variant:?}"))?;
        tunable.choices.set(class(self.from_elements), index);
        Ok(())
    }
}
