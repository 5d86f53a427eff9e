//! What accompanies every call: its status, its message and the host's services.

use std::ffi::{c_char, c_void};

use abi_stable::StableAbi;

use crate::{OpdockBuffer, OpdockProperty, OpdockSubject, OpdockTensor};

/// How a call ended. The host reads an unknown status as `OPDOCK_STATUS_FAILED`.
pub type OpdockStatus = u32;
/// Done, or queued.
pub const OPDOCK_STATUS_OK: OpdockStatus = 0;
/// Nothing was written, and the host takes the next route. It is the answer to any code or tag
/// that the driver does not know. The seven required slots cannot decline.
pub const OPDOCK_STATUS_DECLINED: OpdockStatus = 1;
/// Nothing was written. The host empties its pool and tries once more.
pub const OPDOCK_STATUS_OUT_OF_MEMORY: OpdockStatus = 2;
/// The call failed, and what it should have written is undefined.
pub const OPDOCK_STATUS_FAILED: OpdockStatus = 3;
/// From `synchronize`: the queued work that `failed_submission` names has failed. From
/// `wait_event`: `synchronize` has such a failure to report.
pub const OPDOCK_STATUS_DEFERRED_FAILURE: OpdockStatus = 4;
/// Every buffer's content is gone, and no copy touches a pinned block any more. `close` and the
/// slots that give something back must still work, and the device may be opened again.
pub const OPDOCK_STATUS_DEVICE_LOST: OpdockStatus = 5;

/// The size of `OpdockCall.message`.
pub const OPDOCK_MESSAGE_CAPACITY: usize = 512;

/// The last argument of every slot. The host owns it, and it lives until the slot returns.
#[repr(C)]
#[derive(StableAbi)]
pub struct OpdockCall {
    /// The same table that the entry was given.
    // Checked on its own, since it grows.
    #[sabi(unsafe_opaque_field)]
    pub services: *const OpdockServices,
    /// The host's own state.
    pub host: *mut c_void,
    /// Names the work of an `upload`, `copy`, `run_kernel`, `launch_program`, `upload_pinned` or
    /// `download_pinned`. It is above 0, and rises from call to call on a device.
    pub submission: u64,
    /// Set with `OPDOCK_STATUS_DEFERRED_FAILURE`. Left at 0, it fails all the work since the last
    /// `synchronize` that succeeded.
    pub failed_submission: u64,
    /// Which of its declared variants a kernel or a program runs.
    pub variant: u32,
    /// With any status but OK, the driver writes the cause here: UTF-8, NUL-terminated.
    pub message: [c_char; OPDOCK_MESSAGE_CAPACITY],
}

/// How much a log line matters.
pub type OpdockLogLevel = u32;
/// Something failed.
pub const OPDOCK_LOG_ERROR: OpdockLogLevel = 1;
/// Something needs the user's attention.
pub const OPDOCK_LOG_WARN: OpdockLogLevel = 2;
/// Progress.
pub const OPDOCK_LOG_INFO: OpdockLogLevel = 3;
/// Detail for the driver's author.
pub const OPDOCK_LOG_DEBUG: OpdockLogLevel = 4;

/// What the host does for a plugin. It lives as long as the process, and no entry is null.
///
/// The table grows at its end: use a later entry only if `size` covers it. A service that takes
/// a call must be used on the thread of that call, before it returns.
#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = OpdockServicesRef, prefix_fields = OpdockServicesPrefix)))]
pub struct OpdockServices {
    /// `sizeof(OpdockServices)` as the host was built.
    pub size: usize,
    /// Logs a NUL-terminated line, from any thread.
    pub log: unsafe extern "C" fn(level: OpdockLogLevel, line: *const c_char),
    /// Describes one subject, from a slot that says it declares them. The host copies what it
    /// keeps.
    pub declare: unsafe extern "C" fn(
        call: *mut OpdockCall,
        subject: OpdockSubject,
        properties: *const OpdockProperty,
        count: usize,
    ),
    /// Lends a buffer with undefined content to the work of this `run_kernel` or
    /// `launch_program`. The host takes it back, and may call `allocate` and `free` meanwhile. On
    /// any status but OK, return that status; so ask before writing anything.
    pub scratch: unsafe extern "C" fn(
        call: *mut OpdockCall,
        bytes: u64,
        buffer: *mut OpdockBuffer,
    ) -> OpdockStatus,
    /// Allocates output `index` of this `run_kernel`, one that arrived absent because its size
    /// depends on the data. It is contiguous at offset 0, and `tensor` is valid until the call
    /// returns; its buffer is null if it has no elements. Statuses are as for `scratch`.
    #[sabi(last_prefix_field)]
    pub output: unsafe extern "C" fn(
        call: *mut OpdockCall,
        index: usize,
        shape: *const i64,
        rank: u32,
        tensor: *mut OpdockTensor,
    ) -> OpdockStatus,
}
