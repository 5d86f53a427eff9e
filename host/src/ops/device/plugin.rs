//! A loaded plugin, with the operators that it brings and what its certificates allow.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

use opdock_base::promote::DTypes;
use opdock_base::{Error, Result, invalid};
use opdock_driver::{Ability, Claims, PROGRAMS, ROW_PROGRAMS};
use opdock_plugin::{DeviceInfo, OutputInfo};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use semver::Version;

use crate::ops::router::native;
use crate::ops::{OutputMeta, custom, symbols};
use crate::{Operator, Value};

/// A driver that a [`Runtime`](crate::Runtime) can open devices of. It is never unloaded.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    driver: opdock_driver::Plugin,
    operators: Vec<&'static Operator>,
    trust: Mutex<Trust>,
}

/// For each kernel, and for [`PROGRAMS`] and [`ROW_PROGRAMS`], the dtypes in which it may run.
pub(crate) type Allowed = FxHashMap<String, DTypes>;

/// What a certificate's results hold for: a kind of device, and the software beneath its driver.
#[derive(Clone, PartialEq)]
pub(crate) struct Hardware {
    pub(crate) description: String,
    pub(crate) runtime_version: String,
}

impl Hardware {
    pub(crate) fn of(info: &DeviceInfo) -> Self {
        Self {
            description: info.description.clone(),
            runtime_version: info.runtime_version.clone(),
        }
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} with runtime {:?}", self.description, self.runtime_version)
    }
}

#[derive(Default)]
struct Trust {
    /// What each certificate allows.
    certified: Vec<(Hardware, Allowed)>,
    /// A device that none of them is for does not open.
    is_exclusive: bool,
    open: Vec<(Hardware, Weak<Claims>)>,
}

impl Trust {
    fn covers(&self, hardware: &Hardware) -> bool {
        self.certified.iter().any(|(certified, _)| certified == hardware)
    }

    /// Switches off all that any of a device's certificates does not allow. A device without one is
    /// held to all the others, since the same code runs on it.
    fn apply(&self, hardware: &Hardware, claims: &Claims) {
        let applies = |certified| certified == hardware || !self.covers(hardware);
        for (_, allowed) in self.certified.iter().filter(|it| applies(&it.0)) {
            for name in
                Ability::ALL.map(Ability::name).iter().filter(|&&it| !allowed.contains_key(it))
            {
                claims.disable(name, DTypes::ALL);
            }
            let kernels = claims.kernels().iter().map(|claim| &*claim.info.name);
            for name in kernels.chain([PROGRAMS, ROW_PROGRAMS]) {
                claims.disable(name, DTypes(!allowed.get(name).map_or(0, |dtypes| dtypes.0)));
            }
        }
    }
}

impl Plugin {
    pub(crate) fn new(driver: opdock_driver::Plugin) -> Result<Self> {
        let mut operators: Vec<&Operator> = Vec::new();
        for schema in driver.schemas()? {
            let operator = custom::parse(&schema).and_then(symbols::operator);
            let operator = operator.map_err(|error| driver.unusable(error))?;
            let name = operator.name();
            if operators.iter().any(|earlier| earlier.name() == name) {
                return Err(driver.unusable(format!("it declares the operator {name} twice")));
            }
            operators.push(operator);
        }
        Ok(Self(Arc::new(Loaded { driver, operators, trust: Mutex::default() })))
    }

    /// The name of its devices.
    pub fn name(&self) -> &str {
        self.0.driver.name()
    }

    /// The driver's own version.
    pub fn version(&self) -> &Version {
        self.0.driver.version()
    }

    /// The file that it came from, unless it is linked into this program.
    pub fn path(&self) -> Option<&Path> {
        self.0.driver.path()
    }

    /// Its devices, by index, or why there can be none.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.0.driver.devices()
    }

    /// The operators that it brings. Once it is loaded they are [called](crate::Device::call) by
    /// name like any other, and a call on the device [`meta`](crate::Device::meta) runs just the
    /// shape rule.
    pub fn operators(&self) -> &[&'static Operator] {
        &self.0.operators
    }

    pub(crate) fn driver(&self) -> &opdock_driver::Plugin {
        &self.0.driver
    }

    /// Adds a certificate, which holds for the devices that are opened from now on.
    pub(crate) fn certify(&self, hardware: Hardware, allowed: Allowed) {
        let (mut trust, new) = (self.0.trust.lock(), (hardware, allowed));
        if !trust.certified.contains(&new) {
            trust.certified.push(new);
        }
    }

    /// Applies its certificates to the devices that are open. If they are `exclusive`, no device
    /// opens from now on that none of them is for.
    pub(crate) fn enforce_certificates(&self, exclusive: bool) {
        let mut trust = self.0.trust.lock();
        trust.is_exclusive |= exclusive;
        for (hardware, claims) in &trust.open {
            claims.upgrade().inspect(|claims| trust.apply(hardware, claims));
        }
    }

    pub(crate) fn has_certificate_for(&self, device: &DeviceInfo) -> bool {
        self.0.trust.lock().covers(&Hardware::of(device))
    }

    /// Holds a device that has just been opened to its certificates, now and later.
    pub(super) fn admit(&self, device: &opdock_driver::Device) -> Result<()> {
        let (mut trust, hardware) = (self.0.trust.lock(), Hardware::of(device.info()));
        if trust.is_exclusive && !trust.covers(&hardware) {
            let reason =
                format_args!("it is {hardware}, and no certificate of its plugin is for that");
            return Err(Error::no_device(device.name(), reason));
        }
        trust.apply(&hardware, device.claims());
        trust.open.retain(|(_, claims)| claims.strong_count() > 0);
        trust.open.push((hardware, Arc::downgrade(device.claims())));
        Ok(())
    }

    /// Runs the shape rule of the operator with that index.
    pub(crate) fn infer_outputs(&self, index: usize, values: &[Value]) -> Result<Vec<OutputMeta>> {
        let arguments = native::arguments(self.operators()[index], values);
        let meta = |OutputInfo { dtype, shape, .. }| {
            let dtype = dtype.ok_or_else(|| invalid!("its shape rule gave no dtype"))?;
            match shape.contains(&-1) {
                true => Ok(OutputMeta::Dynamic { dtype, rank: shape.len() }),
                false => OutputMeta::new(&shape, dtype),
            }
        };
        self.0.driver.infer_outputs(index, &arguments)?.into_iter().map(meta).collect()
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.driver.fmt(f)
    }
}
