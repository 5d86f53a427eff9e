//! A loaded plugin, with the operators that it brings and what its certificates allow.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

use opdock_base::promote::DTypes;
use opdock_base::{Result, invalid};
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

#[derive(Default)]
struct Trust {
    /// What each certificate allows, with the index of its device, the latest last.
    certified: Vec<(usize, Allowed)>,
    /// The devices that are open, by index.
    open: Vec<(usize, Weak<Claims>)>,
}

impl Trust {
    /// Switches off all that a device's certificate does not allow. A device without one takes the
    /// latest of the others, since the same code runs on all.
    fn apply(&self, index: usize, claims: &Claims) {
        let own = self.certified.iter().rfind(|certified| certified.0 == index);
        let Some((_, allowed)) = own.or(self.certified.last()) else { return };
        for name in Ability::ALL.map(Ability::name).iter().filter(|&&it| !allowed.contains_key(it))
        {
            claims.disable(name, DTypes::ALL);
        }
        let kernels = claims.kernels().iter().map(|claim| &*claim.info.name);
        for name in kernels.chain([PROGRAMS, ROW_PROGRAMS]) {
            claims.disable(name, DTypes(!allowed.get(name).map_or(0, |dtypes| dtypes.0)));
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

    /// Holds all its devices to a certificate for the one with that index, those that are open too.
    pub(crate) fn certify(&self, index: usize, allowed: Allowed) {
        let mut trust = self.0.trust.lock();
        trust.certified.retain(|certified| certified.0 != index);
        trust.certified.push((index, allowed));
        for (index, claims) in &trust.open {
            claims.upgrade().inspect(|claims| trust.apply(*index, claims));
        }
    }

    pub(crate) fn has_certificate(&self) -> bool {
        !self.0.trust.lock().certified.is_empty()
    }

    /// Holds a device that has just been opened to its certificates, now and later.
    pub(super) fn admit(&self, device: &opdock_driver::Device) {
        let mut trust = self.0.trust.lock();
        trust.apply(device.index(), device.claims());
        trust.open.retain(|(_, claims)| claims.strong_count() > 0);
        trust.open.push((device.index(), Arc::downgrade(device.claims())));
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
