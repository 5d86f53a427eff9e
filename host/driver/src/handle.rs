//! The driver's handle of an open device, which everything that was made on the device holds.

use std::sync::OnceLock;

use opdock_base::{Error, Result};
use opdock_plugin::Options;
use opdock_plugin::abi::{self, OpdockCall, OpdockPlugin, OpdockStatus};
use parking_lot::Mutex;

use crate::buffer::Owner;
use crate::services::{Refusal, call_slot, run};

/// Closes the device when it is dropped.
pub(crate) struct Handle {
    pub(crate) table: OpdockPlugin,
    pub(crate) raw: abi::OpdockDevice,
    pub(crate) name: String,
    lost: OnceLock<String>,
    /// Programs that nobody holds. Releasing one must wait until no other slot is running.
    pub(crate) retired: Mutex<Vec<abi::OpdockPrepared>>,
}

// SAFETY: the ABI ties no handle to a thread.
unsafe impl Send for Handle {}
// SAFETY: a slot that may not run at any time is called only while the device is being opened or
// closed, or through the `&mut` of its one stream.
unsafe impl Sync for Handle {}

impl Handle {
    pub(crate) fn open(
        table: OpdockPlugin,
        index: usize,
        name: &str,
        options: &Options,
    ) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        let opened = options.to_properties().with_raw(|options| {
            let (index, count) = (index as u32, options.len());
            // SAFETY: the index is one that the driver listed, and the options are live.
            run(|call| unsafe {
                call_slot!(table, open(index, options.as_ptr(), count, &mut raw, call))
            })
        });
        opened.map_err(|refusal| Error::no_device(name, refusal.message))?;
        Ok(Self { table, raw, name: name.into(), lost: OnceLock::new(), retired: Mutex::default() })
    }

    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |message| Err(self.lose(message.clone())))
    }

    #[cold]
    fn lose(&self, message: String) -> Error {
        Error::device_lost(&self.name, self.lost.get_or_init(|| message).clone())
    }

    /// The error for a refusal of that work. A lost device is remembered.
    #[cold]
    pub(crate) fn error(&self, work: &'static str, Refusal { status, message }: Refusal) -> Error {
        match status {
            abi::OPDOCK_STATUS_DEVICE_LOST => self.lose(message),
            abi::OPDOCK_STATUS_OUT_OF_MEMORY => Error::out_of_memory(&self.name, 0, message),
            _ => Error::driver(&self.name, work, message),
        }
    }

    /// Runs a slot that gives something back, whose failure nobody can act on.
    pub(crate) fn give_back(
        &self,
        work: &'static str,
        slot: impl FnOnce(*mut OpdockCall) -> OpdockStatus,
    ) {
        if let Err(refusal) = run(slot) {
            log::warn!("{}", self.error(work, refusal));
        }
    }

    /// # Safety
    /// No other slot of the device is running, but for those that may run at any time.
    pub(crate) unsafe fn release_retired(&self) {
        let retired = std::mem::take(&mut *self.retired.lock());
        for program in retired {
            // SAFETY: the program is this device's and has no holder; the rest is the caller's promise.
            self.give_back("release_program", |call| unsafe {
                call_slot!(self.table, release_program(self.raw, program, call))
            });
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the stream and all that was made on the device hold this value, so none is left.
        unsafe {
            self.release_retired();
            self.give_back("close", |call| call_slot!(self.table, close(self.raw, call)));
        }
    }
}

impl Owner for Handle {
    unsafe fn free(&self, raw: abi::OpdockBuffer) {
        // SAFETY: the caller's promise; this slot may run at any time.
        self.give_back("free", |call| unsafe { call_slot!(self.table, free(self.raw, raw, call)) });
    }
}
