//! Choosing the best of the devices that are loaded.

use std::cmp::Reverse;
use std::fmt;

use opdock_driver::{PROGRAMS, reference};

use crate::{DType, Device, Error, Plugin, Result, Runtime};

/// The device that [`Runtime::best_device`] chose, and why. It prints as a few lines for a log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The best device, as [`Runtime::device`] gives it.
    pub device: Device,
    /// What it has to offer, in words.
    pub reason: String,
    /// Every other device and plugin file, each with the reason why it was not chosen.
    pub passed_over: Vec<(String, String)>,
}

/// What devices are compared by, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Merits {
    runs_models: bool,
    is_accelerator: bool,
    is_trusted: bool,
    kernels: usize,
    memory: usize,
}

impl Merits {
    fn of(device: &Device) -> Self {
        let (claims, plugin) = (device.claims(), device.plugin());
        let has_core =
            |&dtype: &DType| [PROGRAMS, "core::matmul"].iter().all(|it| claims.offers(it, dtype));
        let is_enabled =
            |name: &&String| DType::ALL.iter().any(|&dtype| claims.offers(name, dtype));
        Self {
            runs_models: [DType::F32, DType::BF16, DType::F16].iter().any(has_core),
            is_accelerator: !device.info().is_cpu,
            is_trusted: plugin.path().is_none() || plugin.has_certificate_for(device.info()),
            kernels: device.kernels().map(|it| &it.name).filter(is_enabled).count(),
            memory: device.info().memory.unwrap_or(0),
        }
    }

    /// Each in words.
    fn phrases(self) -> [String; 5] {
        let either = |flag, yes: &str, no: &str| if flag { yes } else { no }.to_owned();
        [
            either(
                self.runs_models,
                "runs whole models itself",
                "leaves programs or matrix products to the CPU",
            ),
            either(self.is_accelerator, "is an accelerator", "computes on the host's processor"),
            either(self.is_trusted, "is certified or built in", "has no certificate"),
            format!(
                "has {} named kernel{}",
                self.kernels,
                if self.kernels == 1 { "" } else { "s" }
            ),
            format!("declares {} MiB of memory", self.memory >> 20),
        ]
    }

    /// The first thing in which it falls short of the best.
    fn shortfall(self, best: Self, name: &str) -> String {
        match self.phrases().into_iter().zip(best.phrases()).find(|(own, other)| own != other) {
            Some((own, other)) => format!("it {own}, and {name} {other}"),
            None => format!("it is level with {name}, which comes first by name"),
        }
    }
}

impl Runtime {
    /// The best device of all the drivers that it has, `reference` apart.
    ///
    /// It opens each device to see what it offers. The first of these that tells two apart decides:
    ///
    /// 1. It runs programs and matrix products itself, in a float dtype, after any certificate.
    /// 2. It is an accelerator: its driver does not declare [`is_cpu`](crate::DeviceInfo::is_cpu).
    /// 3. It has a certificate, or is linked into the application.
    /// 4. It has more named kernels.
    /// 5. It has more memory.
    /// 6. Its driver's name comes first, and then its index.
    pub fn best_device(&self) -> Result<Choice> {
        let mut plugins = self.plugins();
        if plugins.len() > 1 {
            plugins.retain(|plugin| plugin.name() != reference::NAME);
        }
        self.best_device_of(&plugins)
    }

    /// As [`best_device`](Self::best_device), among the devices of those plugins alone, such as the
    /// ones that [`load_folder`](Self::load_folder) gave. If none can be used, the error says why not.
    pub fn best_device_of(&self, plugins: &[Plugin]) -> Result<Choice> {
        let (mut ranked, mut unusable) = (Vec::new(), self.skipped());
        let mut serving = self.plugins();
        serving.retain(|own| plugins.iter().any(|it| it.name() == own.name()));
        for plugin in &serving {
            let count = plugin.devices().and_then(|devices| match devices.len() {
                0 => Err(Error::no_device(plugin.name(), "the driver found no device")),
                count => Ok(count),
            });
            for index in 0..count.map_err(|error| unusable.push(error)).unwrap_or(0) {
                match self.open(plugin, index) {
                    Ok(device) => ranked.push((Reverse(Merits::of(&device)), plugin.name(), index)),
                    Err(error) => unusable.push(error),
                }
            }
        }
        ranked.sort();
        let unusable = unusable.into_iter().map(|error| match error {
            Error::NoDevice { name, reason, .. } => (name, reason),
            Error::Load { path, reason, .. } => (path.display().to_string(), reason),
            other => ("a device".into(), other.to_string()),
        });
        let Some((&(Reverse(best), driver, index), others)) = ranked.split_first() else {
            let reasons: String =
                unusable.map(|(name, why)| format!("\n  {name}: {why}")).collect();
            let reasons = if reasons.is_empty() { ", since no plugin was found" } else { &reasons };
            return Err(Error::no_device(
                "best",
                format_args!("there is no usable driver{reasons}"),
            ));
        };
        let device = self.device(&format!("{driver}:{index}"))?;
        let others = others.iter().map(|(Reverse(merits), driver, index)| {
            (format!("{driver}:{index}"), merits.shortfall(best, device.name()))
        });
        let [models, kind, trust, kernels, _] = best.phrases();
        let passed_over = others.chain(unusable).collect();
        Ok(Choice {
            device,
            reason: format!("it {models}, {kind}, {trust}, and {kernels}"),
            passed_over,
        })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}): {}", self.device, self.device.info().description, self.reason)?;
        self.passed_over.iter().try_for_each(|(name, why)| write!(f, "\n  not {name}: {why}"))
    }
}
