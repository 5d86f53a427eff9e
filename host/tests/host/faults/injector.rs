//! A driver that goes wrong at one of its calls.

use std::cell::RefCell;

use opdock::{Device, Runtime};
use opdock_plugin::Table;
use opdock_plugin::abi::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Decline,
    OutOfMemoryOnce,
    /// Every call runs out of memory from then on.
    OutOfMemory,
    /// Every allocation does.
    Full,
    Failure,
    Deferred,
    DeferredUnnamed,
    Lost,
}

/// What a slot may answer besides OK.
#[derive(Clone, Copy)]
struct May {
    decline: bool,
    defer: bool,
    allocate: bool,
}

struct Injector {
    inner: OpdockPlugin,
    fault: Fault,
    /// The calls that pass before the fault.
    countdown: Option<usize>,
    unreported: Vec<u64>,
    has_struck: bool,
    lost: bool,
}

thread_local! {
    static INJECTOR: RefCell<Option<Injector>> = const { RefCell::new(None) };
}

fn with_injector<T>(act: impl FnOnce(&mut Injector) -> T) -> T {
    INJECTOR.with_borrow_mut(|injector| act(injector.as_mut().unwrap()))
}

impl Injector {
    /// The status to answer with in place of the work, if this is the call that goes wrong.
    fn intercept(&mut self, may: May, submission: u64) -> Option<OpdockStatus> {
        let applies = match self.fault {
            Fault::Decline => may.decline,
            Fault::Deferred | Fault::DeferredUnnamed => may.defer,
            Fault::Full => may.allocate,
            _ => true,
        };
        if self.lost {
            return Some(OPDOCK_STATUS_DEVICE_LOST);
        }
        let remaining = self.countdown.filter(|_| applies)?;
        self.countdown = remaining.checked_sub(1);
        self.has_struck |= remaining == 0;
        self.countdown.is_none().then(|| match self.fault {
            Fault::Decline => OPDOCK_STATUS_DECLINED,
            Fault::OutOfMemoryOnce => OPDOCK_STATUS_OUT_OF_MEMORY,
            Fault::OutOfMemory | Fault::Full => {
                self.countdown = Some(0);
                OPDOCK_STATUS_OUT_OF_MEMORY
            }
            Fault::Failure => OPDOCK_STATUS_FAILED,
            Fault::Deferred | Fault::DeferredUnnamed => {
                self.unreported.push(if self.fault == Fault::Deferred { submission } else { 0 });
                OPDOCK_STATUS_OK
            }
            Fault::Lost => {
                self.lost = true;
                OPDOCK_STATUS_DEVICE_LOST
            }
        })
    }
}

/// `inner` with the injector before each slot that can fail, and a queue that reports late.
fn wrap(inner: OpdockPlugin) -> Table {
    let mut table = inner;
    macro_rules! intercept {
        ($($slot:ident($($argument:ident: $type:ty),*) $decline:literal $defer:literal;)*) => {$(
            unsafe extern "C" fn $slot($($argument: $type,)* call: *mut OpdockCall) -> OpdockStatus {
                // SAFETY: the host's arguments go on, unchanged, to the slot that they are meant for.
                unsafe {
                    let may = May { decline: $decline, defer: $defer, allocate: stringify!($slot) == "allocate" };
                    let (status, inner) = with_injector(|injector| (injector.intercept(may, (*call).submission), injector.inner));
                    status.unwrap_or_else(|| inner.$slot.unwrap()($($argument,)* call))
                }
            }
            if inner.$slot.is_some() {
                table.$slot = Some($slot);
            }
        )*};
    }
    intercept! {
        allocate(device: OpdockDevice, bytes: u64, buffer: *mut OpdockBuffer) false false;
        upload(device: OpdockDevice, buffer: OpdockBuffer, offset: u64, source: *const u8, bytes: usize) false true;
        download(device: OpdockDevice, buffer: OpdockBuffer, offset: u64, target: *mut u8, bytes: usize) false false;
        copy(device: OpdockDevice, to: OpdockBuffer, to_offset: u64, from: OpdockBuffer, from_offset: u64, bytes: u64) true true;
        run_kernel(device: OpdockDevice, kernel: usize, operands: *const OpdockKernelOperands) true true;
        prepare_program(device: OpdockDevice, program: *const OpdockProgram, prepared: *mut OpdockPrepared) true false;
        launch_program(device: OpdockDevice, prepared: OpdockPrepared, groups: *const OpdockGroup, count: usize) true true;
    }
    unsafe extern "C" fn synchronize(_: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus {
        with_injector(|injector| injector.unreported.pop()).map_or(OPDOCK_STATUS_OK, |submission| {
            // SAFETY: the call is live.
            unsafe { (*call).failed_submission = submission };
            OPDOCK_STATUS_DEFERRED_FAILURE
        })
    }
    table.name = c"injected".as_ptr();
    table.synchronize = Some(synchronize);
    // SAFETY: every slot forwards to a driver that keeps the contract, or answers as it allows.
    unsafe { Table::from_raw(table) }
}

/// The device has no pool, so that every allocation reaches the driver.
pub(super) fn injected(inner: &Table, fault: Fault) -> (Runtime, Device) {
    let inner = *inner.raw();
    INJECTOR.set(Some(Injector {
        inner,
        fault,
        countdown: None,
        unreported: Vec::new(),
        has_struck: false,
        lost: false,
    }));
    let runtime = Runtime::builder().pool_limit(0).build();
    runtime.register(&wrap(inner)).unwrap();
    let device = runtime.device("injected").unwrap();
    (runtime, device)
}

/// Lets the fault strike after that many calls.
pub(super) fn arm(position: usize) {
    with_injector(|injector| (injector.countdown, injector.has_struck) = (Some(position), false));
}

/// Ends the fault, unless it has lost the device, and tells whether it has struck.
pub(super) fn disarm() -> bool {
    with_injector(|injector| (injector.countdown = None, injector.has_struck).1)
}

pub(super) fn bring_back() {
    with_injector(|injector| injector.lost = false);
}
