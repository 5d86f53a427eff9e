//! The record of a conformance run.
//!
//! A certificate is a test record and no signature: anyone can write one.

use std::collections::BTreeMap;
use std::path::Path;

use opdock_base::promote::DTypes;
use opdock_driver::{Ability, PROGRAMS, ROW_PROGRAMS};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::ops::device::Allowed;
use crate::{DType, Device, Error, Result};

/// The version of the format. Version 1 has no date, shortfalls or largest sizes.
const VERSION: u64 = 2;

/// The name that stands for the memory functions among the kernels.
pub const MEMORY: &str = "memory";

/// What `conformance --report` writes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Certificate {
    /// The version of this format.
    pub version: u64,
    /// The version of the suite.
    pub suite: String,
    /// The day of the run in UTC, as `2026-12-31`.
    #[serde(default)]
    pub date: Option<String>,
    /// Decides every case.
    pub seed: u64,
    /// The slow and the huge cases ran too.
    pub thorough: bool,
    /// One case in this many ran. Unless that is all, it vouches for no kernel.
    pub every: usize,
    /// No filter or early stop left a claim out.
    pub whole: bool,
    /// What was tested.
    pub subject: Subject,
    /// The vendor's options that the device was opened with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, String>,
    /// The level that it reached, if every case ran and nothing failed.
    pub level: Option<Level>,
    /// Why the level is [`Partial`](Level::Partial), in words.
    #[serde(default)]
    pub shortfalls: Vec<String>,
    /// The bounds of the claims that declare reduced precision, if any does.
    pub reduced_precision: Option<String>,
    /// The memory functions, each optional group of slots, and each kernel and dtype.
    pub claims: Vec<Claim>,
    /// The driver's kernels for custom operators, and for those that this release does not know.
    pub untested: Vec<String>,
}

/// A driver, and one of its devices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Subject {
    /// The driver's name.
    pub driver: String,
    /// The driver's version.
    pub driver_version: String,
    /// Of the plugin's file, in hexadecimal. A linked driver has none.
    pub sha256: Option<String>,
    /// The device's index.
    pub index: usize,
    /// The hardware's identity.
    pub description: String,
    /// The version of the software beneath the driver.
    pub runtime_version: String,
}

/// How much of its work a certified driver does itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Level {
    /// None: every operator is right by the host route.
    Memory,
    /// Some.
    Partial,
    /// Nothing takes the host route, in the dtypes that the device declares.
    Complete,
}

/// The cases of one kernel in one dtype. A case counts once for each variant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claim {
    /// A kernel's name, `program`, `row_program`, or [`MEMORY`].
    pub kernel: String,
    /// A dtype's name. The memory functions have none, nor have `events`, `pinned_memory` and
    /// `free_memory`.
    pub dtype: Option<String>,
    /// The variants that the driver declares.
    pub variants: Vec<String>,
    /// It was held to the looser bounds.
    pub reduced_precision: bool,
    /// Cases with the right result.
    pub passed: u64,
    /// Cases with a wrong result, an error, a crash or a hang.
    pub failed: u64,
    /// Cases that the driver declined, or had too little memory for.
    pub declined: u64,
    /// The largest distance of a passed result from the reference's, in units in the last place.
    pub worst_ulps: f64,
    /// The largest share of its bound that a passed result used, from 0 to 1.
    pub worst_share: f64,
    /// The first operands of the largest case that passed, in words.
    #[serde(default)]
    pub largest: Option<String>,
    /// Why it is not certified, if it is not.
    pub fault: Option<String>,
}

impl Claim {
    /// Whether the host may rely on it.
    pub fn holds(&self) -> bool {
        self.passed > 0 && self.failed == 0 && self.fault.is_none()
    }
}

impl std::fmt::Display for Level {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Subject {
    /// The identity of an open device. It reads the plugin's file.
    pub fn of(device: &Device) -> Result<Self> {
        Self::of_driver(device.driver())
    }

    pub(crate) fn of_driver(device: &opdock_driver::Device) -> Result<Self> {
        let plugin = device.plugin();
        Ok(Self {
            driver: plugin.name().to_owned(),
            driver_version: plugin.version().to_string(),
            sha256: plugin.path().map(sha256).transpose()?,
            index: device.index(),
            description: device.info().description.clone(),
            runtime_version: device.info().runtime_version.clone(),
        })
    }
}

pub(crate) fn sha256(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| Error::load(path, error))?;
    Ok(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect())
}

impl Certificate {
    /// A certificate of this version, with no claims yet.
    pub fn new(subject: Subject) -> Self {
        Self { version: VERSION, subject, ..Self::default() }
    }

    /// Reads a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let malformed = |error| Error::load(path, format_args!("it is not a certificate: {error}"));
        let text = std::fs::read_to_string(path).map_err(|error| Error::load(path, error))?;
        let json: serde_json::Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(malformed)?;
        match json["version"].as_u64() {
            Some(version) if version > VERSION => Err(Error::load(
                path,
                format_args!("it has version {version}, and this release reads up to {VERSION}"),
            )),
            _ => {
                let read: Self = serde_json::from_value(json).map_err(malformed)?;
                // Version 1 gave a sampled run a level.
                Ok(Self { level: read.level.filter(|_| read.every <= 1), ..read })
            }
        }
    }

    /// Refuses a plugin's file, with that SHA-256, that it does not vouch for on any hardware.
    pub(crate) fn check_file(&self, path: &Path, sha256: &str) -> Result<()> {
        let reason = if self.subject.sha256.as_deref() != Some(sha256) {
            "its SHA-256 is not the one in the certificate".into()
        } else if !self.whole {
            "its certificate is of a run that left claims out".into()
        } else if let every @ 2.. = self.every {
            format!(
                "its certificate is of a run of one case in {every}, which vouches for no kernel"
            )
        } else if !self.holds(MEMORY, None) {
            "its memory functions failed certification".into()
        } else {
            return Ok(());
        };
        Err(Error::load(path, reason))
    }

    fn holds(&self, kernel: &str, dtype: Option<DType>) -> bool {
        self.claim(kernel, dtype).is_some_and(Claim::holds)
    }

    fn claim(&self, kernel: &str, dtype: Option<DType>) -> Option<&Claim> {
        let dtype = dtype.map(DType::name);
        self.claims.iter().find(|claim| claim.kernel == kernel && claim.dtype.as_deref() == dtype)
    }

    /// For each kernel, the dtypes in which it passed.
    pub(crate) fn allowed(&self) -> Allowed {
        let passed = |kernel: &str| {
            let dtypes = DTypes::ALL.iter().filter(|&dtype| self.holds(kernel, Some(dtype)));
            DTypes::of(&dtypes.collect::<Vec<_>>())
        };
        let kernels = self.claims.iter().map(|claim| &claim.kernel);
        let mut allowed: Allowed = kernels.map(|kernel| (kernel.clone(), passed(kernel))).collect();
        allowed.retain(|name, _| Ability::named(name).is_none() || self.holds(name, None));
        // A program may compute in any type, whatever it loads and stores.
        let failed = |dtype| self.claim(PROGRAMS, Some(dtype)).is_some_and(|claim| !claim.holds());
        if DTypes::ALL.iter().any(|dtype| !dtype.is_narrow() && failed(dtype)) {
            allowed.remove(PROGRAMS);
        }
        // Row programs run in every dtype or in none, and in none if the suite did not test them.
        let mut rows = self.claims.iter().filter(|claim| claim.kernel == ROW_PROGRAMS);
        if allowed.remove(ROW_PROGRAMS).is_some() && rows.all(Claim::holds) {
            allowed.insert(ROW_PROGRAMS.into(), DTypes::ALL);
        }
        allowed
    }
}
