//! An open device: what it declares, and its memory.

use std::fmt;
use std::sync::Arc;

use opdock_base::{Error, Result};
use opdock_plugin::abi::{self, OpdockCall, OpdockStatus};
use opdock_plugin::{Constraint, DeviceInfo, KernelInfo, Options, ProgramInfo};

use crate::buffer::Buffer;
use crate::claims::Claims;
use crate::handle::Handle;
use crate::pinned::Pinned;
use crate::plugin::Plugin;
use crate::services::{ask, call_slot, run};
use crate::stream::Stream;

/// The part of an open device that any thread may use at any time.
pub struct Device {
    pub(crate) handle: Arc<Handle>,
    pub(crate) plugin: Plugin,
    pub(crate) index: usize,
    pub(crate) info: DeviceInfo,
    pub(crate) claims: Arc<Claims>,
}

impl Device {
    /// Opens a plugin's device anew. It closes with the last of these two and of what they made.
    pub fn open(plugin: &Plugin, index: usize, options: &Options) -> Result<(Self, Stream)> {
        let name = &format!("{}:{index}", plugin.name());
        let devices = plugin.devices()?;
        let missing = Error::no_device(name, format!("the driver has {} device(s)", devices.len()));
        let info = devices.into_iter().nth(index).ok_or(missing)?;
        if let Some(reason) = info.unavailable {
            return Err(Error::no_device(name, reason));
        }
        let handle = Arc::new(Handle::open(*plugin.table(), index, name, options)?);
        let (kernels, programs) = declarations(&handle)?;
        let claims =
            Claims::new(&info, kernels, programs).map(|it| it.with_abilities_of(&handle.table));
        let claims = Arc::new(claims.map_err(|reason| Error::no_device(name, reason))?);
        let stream = Stream::new(handle.clone());
        Ok((Self { handle, plugin: plugin.clone(), index, info, claims }, stream))
    }

    /// `NAME:INDEX`.
    pub fn name(&self) -> &str {
        &self.handle.name
    }

    /// Its driver.
    pub fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    /// Its index among the driver's devices.
    pub fn index(&self) -> usize {
        self.index
    }

    /// What the driver declares about it.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The kernels and programs that the driver declares.
    #[inline]
    pub fn claims(&self) -> &Arc<Claims> {
        &self.claims
    }

    /// Whether the driver has the slot `copy`.
    pub fn copies(&self) -> bool {
        self.handle.table.copy.is_some()
    }

    /// Whether work may still be running, and may yet fail, when its call returns.
    #[inline]
    pub fn is_asynchronous(&self) -> bool {
        self.handle.table.synchronize.is_some()
    }

    /// An error once the driver has reported it lost.
    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        self.handle.check_alive()
    }

    /// A buffer of `bytes`, which is not 0, with unspecified contents.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let (handle, mut raw) = (&self.handle, std::ptr::null_mut());
        handle.check_alive()?;
        // SAFETY: the device is open, and this slot may run at any time.
        let slot = |call| unsafe {
            call_slot!(handle.table, allocate(handle.raw, bytes as u64, &mut raw, call))
        };
        run(slot).map_err(|refusal| match refusal.status {
            abi::OPDOCK_STATUS_OUT_OF_MEMORY => {
                Error::out_of_memory(self.name(), bytes, refusal.message)
            }
            _ => handle.error("allocate", refusal),
        })?;
        if raw.is_null() {
            return Err(Error::driver(self.name(), "allocate", "it gave a null handle".into()));
        }
        // SAFETY: the driver has just allocated it, with that size.
        Ok(unsafe { Buffer::new(raw, bytes, handle.clone()) })
    }

    /// A block of `bytes` zeros, which is not 0. The driver must have pinned memory.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<Pinned> {
        Pinned::allocate(&self.handle, bytes)
    }

    /// The bytes that are free on the device, if the driver tells.
    pub fn free_memory(&self) -> Result<Option<u64>> {
        let (handle, mut bytes) = (&self.handle, 0);
        handle.check_alive()?;
        // SAFETY: the device is open, and this slot may run at any time.
        let slot =
            |call| unsafe { call_slot!(handle.table, free_memory(handle.raw, &mut bytes, call)) };
        match run(slot) {
            Ok(()) => Ok(Some(bytes)),
            Err(refusal) if refusal.status == abi::OPDOCK_STATUS_DECLINED => Ok(None),
            Err(refusal) => Err(handle.error("free_memory", refusal)),
        }
    }
}

/// The kernels and programs of a device that nobody else has yet.
pub(crate) fn declarations(handle: &Handle) -> Result<(Vec<KernelInfo>, Option<ProgramInfo>)> {
    type Slot = unsafe extern "C" fn(abi::OpdockDevice, *mut OpdockCall) -> OpdockStatus;
    let declared = |slot: Option<Slot>, subject| match slot {
        // SAFETY: the device is open, and has no stream yet.
        Some(slot) => ask(subject, |call| unsafe { slot(handle.raw, call) })
            .map_err(|refusal| Error::no_device(&handle.name, refusal.message)),
        None => Ok(Vec::new()),
    };
    let kernels = declared(handle.table.list_kernels, abi::OPDOCK_SUBJECT_KERNEL)?;
    let programs = declared(handle.table.describe_programs, abi::OPDOCK_SUBJECT_PROGRAMS)?;
    let kernel = |properties| {
        let kernel = KernelInfo::from_properties(properties);
        let malformed = |cause| format!("kernel {:?}: {cause}", kernel.name);
        Constraint::declared_in(properties)
            .map_err(|cause| Error::no_device(&handle.name, malformed(cause)))?;
        Ok(kernel)
    };
    let kernels = kernels.iter().map(kernel).collect::<Result<_>>()?;
    Ok((kernels, programs.first().map(ProgramInfo::from_properties)))
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
