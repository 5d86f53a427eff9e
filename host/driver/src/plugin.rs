//! Loaded plugins, and the slots that need no open device.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use opdock_base::{Error, Result};
use opdock_plugin::abi::{self, OpdockPlugin};
use opdock_plugin::{DeviceInfo, Operator, OutputInfo, Table};
use semver::Version;

use crate::arguments::{Argument, Encoder};
use crate::buffer::Strided;
use crate::library::{self, Loaded};
use crate::services::{ask, call_slot};

/// A driver's code. It is never unloaded.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

impl Plugin {
    /// Loads a shared library, which is native code with this process's rights.
    pub fn load(path: &Path) -> Result<Self> {
        library::open(path).map(Arc::new).map(Self).map_err(|reason| Error::load(path, reason))
    }

    /// Takes a driver that is linked into this program.
    pub fn linked(table: &Table) -> Result<Self> {
        let loaded = library::adopt_linked(table);
        loaded.map(Arc::new).map(Self).map_err(|reason| Error::load("a linked driver", reason))
    }

    /// The name of its devices.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The driver's own version.
    pub fn version(&self) -> &Version {
        &self.0.version
    }

    /// The version of the ABI that it was built for.
    pub fn abi_version(&self) -> &Version {
        &self.0.abi_version
    }

    /// The file that it came from, unless it is linked into this program.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// Its devices, by index, or why there can be none.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        // SAFETY: the slot takes only the call.
        let slot = |call| unsafe { call_slot!(self.table(), list_devices(call)) };
        ask(abi::OPDOCK_SUBJECT_DEVICE, slot)
            .map(|devices| devices.iter().map(DeviceInfo::from_properties).collect())
            .map_err(|refusal| Error::no_device(self.name(), refusal.message))
    }

    /// The schemas of the operators that it brings.
    pub fn schemas(&self) -> Result<Vec<String>> {
        let Some(slot) = self.table().list_operators else { return Ok(Vec::new()) };
        // SAFETY: the slot takes only the call.
        let operators = ask(abi::OPDOCK_SUBJECT_OPERATOR, |call| unsafe { slot(call) });
        let operators = operators.map_err(|refusal| self.unusable(refusal.message))?;
        Ok(operators.iter().map(Operator::schema_of).collect())
    }

    /// What its operator with that index returns for these arguments. No buffer is read.
    pub fn infer_outputs<T: Strided>(
        &self,
        index: usize,
        arguments: &[Argument<'_, T>],
    ) -> Result<Vec<OutputInfo>> {
        let mut encoder = Encoder::new(|_: &T| std::ptr::null_mut());
        let raw = encoder.values(arguments);
        // SAFETY: the encoder owns all that the values point to, and the slot needs no device.
        let slot = |call| unsafe {
            call_slot!(self.table(), infer_outputs(index, raw.as_ptr(), raw.len(), call))
        };
        let outputs = ask(abi::OPDOCK_SUBJECT_OUTPUT, slot);
        let outputs = outputs.map_err(|refusal| Error::invalid(refusal.message))?;
        Ok(outputs.iter().map(OutputInfo::from_properties).collect())
    }

    /// The error for a plugin that loads, but that the host cannot use.
    pub fn unusable(&self, reason: impl ToString) -> Error {
        Error::load(self.path().unwrap_or(Path::new("a linked driver")), reason)
    }

    pub(crate) fn table(&self) -> &OpdockPlugin {
        &self.0.table
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name(), self.version())?;
        self.path().map_or(Ok(()), |path| write!(f, " ({})", path.display()))
    }
}
