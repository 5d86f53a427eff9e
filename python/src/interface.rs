//! The C table that `opdock/runtime.cpp` calls. The two ship together, so it has no version.
//!
//! Every function may be called on any thread, attached to Python or not.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use opdock::Event;
use opdock::internal::framework;
use pyo3::prelude::*;

use crate::error::{Status, reported};
use crate::kernel::{self, Binding};
use crate::{events, handles, memory, pinned, runtime};

/// The index that stands for the device `meta`.
pub(crate) const META: i32 = -1;

/// What an [`Item`] is, and which of its fields count.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
#[expect(dead_code, reason = "C++ makes the arguments")]
pub(crate) enum Tag {
    None,
    /// A number has its bits in `word`.
    Bool,
    Int,
    Real,
    /// `length` bytes at `items`.
    Text,
    Device,
    /// `word` is the handle of its first element, `length` its rank, and `items` its shape.
    Tensor,
    /// `length` items at `items`.
    List,
    /// `word` is its seed, and `length` the number of this call.
    Generator,
    /// A result that is the argument at position `word`.
    Argument,
    /// Something that the host cannot take, with the reason as its text.
    Foreign,
}

/// An argument or a result. What it points to lives until the call that it is passed to returns.
#[repr(C)]
pub(crate) struct Item {
    pub(crate) tag: Tag,
    pub(crate) device: i32,
    /// As PyTorch numbers them.
    pub(crate) dtype: i32,
    pub(crate) word: u64,
    pub(crate) length: u64,
    pub(crate) items: *const c_void,
    pub(crate) strides: *const i64,
}

impl Item {
    pub(crate) const fn new(tag: Tag, word: u64) -> Self {
        Self { tag, device: 0, dtype: 0, word, length: 0, items: ptr::null(), strides: ptr::null() }
    }
}

#[repr(C)]
pub(crate) struct Call {
    /// All those of the schema, in its order.
    pub(crate) arguments: *const Item,
    pub(crate) count: usize,
    /// The thread's current device.
    pub(crate) device: i32,
    pub(crate) float_is_default: bool,
    pub(crate) results: *mut c_void,
    /// Takes each result in turn, and with it the handles of its tensors.
    pub(crate) give: unsafe extern "C" fn(*mut c_void, &Item),
}

/// In bytes.
#[repr(C)]
pub(crate) struct Memory {
    pub(crate) in_use: u64,
    pub(crate) peak: u64,
    pub(crate) pooled: u64,
    pub(crate) free: u64,
    pub(crate) total: u64,
}

#[repr(C)]
struct RandomState {
    seed: u64,
    calls: u64,
}

pub(crate) type Out<'a, T> = &'a mut MaybeUninit<T>;

#[repr(C)]
struct Host {
    call: unsafe extern "C" fn(&Binding, &Call) -> Status,
    check_device: extern "C" fn(i32) -> Status,
    synchronize: extern "C" fn(i32) -> Status,
    allocate: extern "C" fn(i32, usize, Out<'_, usize>) -> Status,
    release: extern "C" fn(usize),
    copy: extern "C" fn(usize, usize, usize) -> Status,
    memory: extern "C" fn(i32, Out<'_, Memory>) -> Status,
    reset_peak: extern "C" fn(i32) -> Status,
    empty_pools: extern "C" fn() -> Status,
    pin: extern "C" fn(i32, usize, Out<'_, usize>) -> Status,
    unpin: extern "C" fn(usize),
    is_pinned: extern "C" fn(usize) -> bool,
    record: extern "C" fn(i32, bool, Out<'_, Box<Event>>) -> Status,
    wait: extern "C" fn(Option<&Event>) -> Status,
    query: extern "C" fn(Option<&Event>, Out<'_, bool>) -> Status,
    elapsed: extern "C" fn(Option<&Event>, Option<&Event>, Out<'_, f64>) -> Status,
    forget: extern "C" fn(Option<Box<Event>>),
    random_state: extern "C" fn(Out<'_, RandomState>) -> Status,
    set_random_state: extern "C" fn(RandomState) -> Status,
    max_devices: i32,
}

static HOST: Host = Host {
    call: kernel::call,
    check_device,
    synchronize: events::synchronize,
    allocate: memory::allocate,
    release: handles::release,
    copy: memory::copy,
    memory: memory::measure,
    reset_peak: memory::reset_peak,
    empty_pools: memory::empty_pools,
    pin: pinned::pin,
    unpin: pinned::unpin,
    is_pinned: pinned::is_pinned,
    record: events::record,
    wait: events::wait,
    query: events::query,
    elapsed: events::elapsed,
    forget: events::forget,
    random_state,
    set_random_state,
    max_devices: runtime::MAX_DEVICES as i32,
};

/// The address of the table.
#[pyfunction]
pub(crate) fn interface() -> usize {
    ptr::from_ref(&HOST).expose_provenance()
}

extern "C" fn check_device(index: i32) -> Status {
    reported(|| Ok(runtime::device(index).map(drop)?))
}

extern "C" fn random_state(state: Out<'_, RandomState>) -> Status {
    reported(|| {
        let (seed, calls) = framework::random_state(runtime::runtime()?);
        state.write(RandomState { seed, calls });
        Ok(())
    })
}

extern "C" fn set_random_state(RandomState { seed, calls }: RandomState) -> Status {
    reported(|| Ok(runtime::set_random_state(seed, calls)?))
}
