//! The host's side of a call to a driver: the call record, and the services that it leads to.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use opdock_base::layout::Layout;
use opdock_base::{Error, Result};
use opdock_plugin::abi::{self, OpdockCall, OpdockStatus};
use opdock_plugin::{DType, Properties};

use crate::buffer::{Buffer, raw_tensor};

pub(crate) static SERVICES: abi::OpdockServices =
    abi::OpdockServices { size: size_of::<abi::OpdockServices>(), log, declare, scratch, output };

/// Calls a slot of a table, in the caller's `unsafe` block. One that the plugin lacks declines.
macro_rules! call_slot {
    ($table:expr, $slot:ident($($argument:expr),*)) => {
        match $table.$slot {
            Some(slot) => slot($($argument),*),
            None => opdock_plugin::abi::OPDOCK_STATUS_DECLINED,
        }
    };
}
pub(crate) use call_slot;

/// A buffer that a driver has asked for. The call keeps it alive until the driver returns.
pub type Lease = Arc<dyn AsRef<Buffer>>;

/// Gives a driver the memory that it asks for during a launch.
pub trait Allocator {
    /// A temporary of at least that many bytes.
    fn scratch(&mut self, bytes: usize) -> Result<Lease>;

    /// The kernel's output with that index, whose size depends on the data, and its dtype.
    fn output(&mut self, index: usize, layout: &Layout) -> Result<(Lease, DType)>;
}

/// A status other than OK, and the driver's words.
pub(crate) struct Refusal {
    pub(crate) status: OpdockStatus,
    pub(crate) message: String,
}

/// What the services use and collect during one call.
#[derive(Default)]
pub(crate) struct Exchange<'a> {
    /// Set for the calls that may ask for memory.
    pub(crate) allocator: Option<&'a mut dyn Allocator>,
    collected: Option<Box<Collected>>,
}

/// Few calls use a service, so this is allocated by the first that does.
#[derive(Default)]
struct Collected {
    declared: Vec<(abi::OpdockSubject, Properties)>,
    /// Each with the extents and strides that the driver was pointed to.
    leases: Vec<(Lease, Option<Box<Layout>>)>,
    failure: Option<Error>,
}

impl<'a> Exchange<'a> {
    #[inline]
    pub(crate) fn new(allocator: Option<&'a mut dyn Allocator>) -> Self {
        Self { allocator, collected: None }
    }

    /// Why a service failed, if one did.
    pub(crate) fn failure(self) -> Option<Error> {
        self.collected?.failure
    }

    /// Serves a request for memory, and gives the status for the driver.
    fn serve(
        &mut self,
        request: impl FnOnce(&mut dyn Allocator) -> Result<(Lease, Option<Box<Layout>>)>,
    ) -> OpdockStatus {
        let Some(allocator) = self.allocator.as_deref_mut() else {
            return abi::OPDOCK_STATUS_FAILED;
        };
        let collected = self.collected.get_or_insert_default();
        match request(allocator).map(|lease| collected.leases.push(lease)) {
            Ok(()) => abi::OPDOCK_STATUS_OK,
            Err(error) => match collected.failure.insert(error) {
                Error::OutOfMemory { .. } => abi::OPDOCK_STATUS_OUT_OF_MEMORY,
                Error::DeviceLost { .. } => abi::OPDOCK_STATUS_DEVICE_LOST,
                _ => abi::OPDOCK_STATUS_FAILED,
            },
        }
    }
}

/// A call record, which can serve one call after another.
pub(crate) struct Record(pub(crate) OpdockCall);

// SAFETY: between calls its pointers are the static services and a stale one that nobody follows.
unsafe impl Send for Record {}

impl Default for Record {
    fn default() -> Self {
        Self(OpdockCall {
            services: &SERVICES,
            host: std::ptr::null_mut(),
            submission: 0,
            failed_submission: 0,
            variant: 0,
            message: [0; abi::OPDOCK_MESSAGE_CAPACITY],
        })
    }
}

impl Record {
    /// Runs a slot with this record, which leads to `exchange` until the slot returns.
    #[inline]
    pub(crate) fn call(
        &mut self,
        exchange: &mut Exchange<'_>,
        slot: impl FnOnce(*mut OpdockCall) -> OpdockStatus,
    ) -> std::result::Result<(), Refusal> {
        self.0.host = std::ptr::from_mut(exchange).cast();
        (self.0.failed_submission, self.0.message[0]) = (0, 0);
        match slot(&mut self.0) {
            abi::OPDOCK_STATUS_OK => Ok(()),
            status => Err(Refusal { status, message: self.message() }),
        }
    }

    #[cold]
    fn message(&self) -> String {
        let bytes: Vec<u8> =
            self.0.message.iter().map(|&c| c as u8).take_while(|&c| c != 0).collect();
        if bytes.is_empty() {
            "the driver gave no reason".into()
        } else {
            String::from_utf8_lossy(&bytes).into()
        }
    }
}

/// Runs a slot with a record of its own.
pub(crate) fn run(
    slot: impl FnOnce(*mut OpdockCall) -> OpdockStatus,
) -> std::result::Result<(), Refusal> {
    Record::default().call(&mut Exchange::default(), slot)
}

/// As [`run`], and gives what the slot declared about `subject`.
pub(crate) fn ask(
    subject: abi::OpdockSubject,
    slot: impl FnOnce(*mut OpdockCall) -> OpdockStatus,
) -> std::result::Result<Vec<Properties>, Refusal> {
    let mut exchange = Exchange::default();
    Record::default().call(&mut exchange, slot)?;
    let declared = exchange.collected.unwrap_or_default().declared.into_iter();
    Ok(declared.filter(|declared| declared.0 == subject).map(|declared| declared.1).collect())
}

/// # Safety
/// `call` is the record of a slot that is running on this thread.
unsafe fn exchange<'a>(call: *mut OpdockCall) -> &'a mut Exchange<'a> {
    // SAFETY: `Record::call` lent the exchange to the record, and the slot has not returned.
    unsafe { &mut *(*call).host.cast() }
}

unsafe extern "C" fn log(level: abi::OpdockLogLevel, line: *const c_char) {
    let level = match level {
        abi::OPDOCK_LOG_ERROR => log::Level::Error,
        abi::OPDOCK_LOG_WARN => log::Level::Warn,
        abi::OPDOCK_LOG_INFO => log::Level::Info,
        _ => log::Level::Debug,
    };
    if !line.is_null() {
        // SAFETY: the ABI has the driver pass a NUL-terminated line.
        let line = unsafe { CStr::from_ptr(line) };
        log::log!(target: "opdock::driver", level, "{}", line.to_string_lossy());
    }
}

unsafe extern "C" fn declare(
    call: *mut OpdockCall,
    subject: abi::OpdockSubject,
    properties: *const abi::OpdockProperty,
    count: usize,
) {
    // SAFETY: the ABI has the driver pass its running call, and `count` properties.
    let (exchange, properties) =
        unsafe { (exchange(call), Properties::from_raw(properties, count)) };
    exchange.collected.get_or_insert_default().declared.push((subject, properties));
}

unsafe extern "C" fn scratch(
    call: *mut OpdockCall,
    bytes: u64,
    buffer: *mut abi::OpdockBuffer,
) -> OpdockStatus {
    // SAFETY: the ABI has the driver pass its running call.
    unsafe { exchange(call) }.serve(|allocator| {
        let lease = allocator.scratch(bytes.clamp(1, i64::MAX as u64 / 16) as usize)?;
        // SAFETY: the ABI has the driver pass a place for the handle.
        unsafe { buffer.write((*lease).as_ref().raw()) };
        Ok((lease, None))
    })
}

unsafe extern "C" fn output(
    call: *mut OpdockCall,
    index: usize,
    shape: *const i64,
    rank: u32,
    raw: *mut abi::OpdockTensor,
) -> OpdockStatus {
    // SAFETY: the ABI has the driver pass its running call, and `rank` extents.
    let (exchange, shape) = unsafe {
        let shape = if rank == 0 { &[] } else { std::slice::from_raw_parts(shape, rank as usize) };
        (exchange(call), shape)
    };
    exchange.serve(|allocator| {
        let layout = Box::new(Layout::contiguous(shape)?);
        let (lease, dtype) = allocator.output(index, &layout)?;
        let buffer =
            if layout.numel() == 0 { std::ptr::null_mut() } else { (*lease).as_ref().raw() };
        // SAFETY: the ABI has the driver pass a place for the tensor.
        unsafe { raw.write(raw_tensor(buffer, &layout, dtype)) };
        Ok((lease, Some(layout)))
    })
}
