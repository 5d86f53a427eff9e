//! The table that a plugin exports.

use std::ffi::{CStr, c_char, c_void};

use abi_stable::StableAbi;

use crate::{
    OpdockBuffer, OpdockCall, OpdockGroup, OpdockKernelOperands, OpdockProgram, OpdockProperty,
    OpdockServices, OpdockStatus, OpdockValue,
};

/// What `OpdockPlugin.abi_version` holds for this crate.
pub const ABI_VERSION: &CStr = versioned(concat!(env!("CARGO_PKG_VERSION"), "\0"));

const fn versioned(text: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(version) => version,
        Err(_) => panic!("a version holds no NUL"),
    }
}

/// The name of a plugin's one exported symbol.
pub const ENTRY_SYMBOL: &CStr = c"opdock_plugin";

/// The type of `opdock_plugin`. It may be called more than once, and returns a table that lives
/// as long as the process. Work that can fail belongs in `list_devices` or `open`.
pub type OpdockEntry = unsafe extern "C" fn(services: *const OpdockServices) -> *const OpdockPlugin;

/// A handle from `open`.
pub type OpdockDevice = *mut c_void;

/// A handle from `prepare_program`.
pub type OpdockPrepared = *mut c_void;

/// A handle from `record_event`.
pub type OpdockEvent = *mut c_void;

/// A handle from `allocate_pinned`. It may be the block's address.
pub type OpdockPinned = *mut c_void;

/// The address of a pinned block is a multiple of this many bytes.
pub const OPDOCK_PINNED_ALIGNMENT: usize = 64;

/// A driver. The slots from `list_devices` to `download` are required; any other may be null.
///
/// **Growth.** The table grows at its end, and a code never changes its meaning. A host reads as
/// much of the table as both sides know, so any 1.x plugin loads in any 1.x host.
///
/// **Ownership.** Every pointer that a slot is given belongs to the host and is valid until the
/// slot returns. Handles belong to the driver. Nothing may unwind out of a slot.
///
/// **Order.** An open device is one in-order queue. A driver with `synchronize` may return before
/// the work is done; one without has finished when it returns.
///
/// **Threads.** No handle is tied to a thread. `allocate` and `free` may be called at any time,
/// from several threads at once and from within a service. A slot marked "at any time" may also
/// run beside any other, itself included. The host calls a device's other slots one at a time.
/// Slots of different open devices, and those that take no device, may all run at once, and one
/// index may be open several times.
#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
#[sabi(kind(Prefix(prefix_ref = OpdockPluginRef, prefix_fields = OpdockPluginPrefix)))]
pub struct OpdockPlugin {
    /// `sizeof(OpdockPlugin)`.
    pub size: usize,
    /// `OPDOCK_ABI_VERSION`.
    pub abi_version: *const c_char,
    /// Names the driver's devices: `name:0`, `name:1`. ASCII letters, digits, `_` and `-`.
    pub name: *const c_char,
    /// The driver's semantic version. Of two plugins with one name, the host takes the newer.
    pub version: *const c_char,
    /// Null in C. The Rust SDK points it at its type layouts, for the host to check.
    pub rust_layout: *const c_void,

    /// Declares each device as an `OPDOCK_SUBJECT_DEVICE`. If there can be none, it fails with a
    /// message that says what is missing.
    pub list_devices: Option<unsafe extern "C" fn(call: *mut OpdockCall) -> OpdockStatus>,
    /// Opens the device with that index. For the options, see `OpdockProperty`.
    pub open: Option<
        unsafe extern "C" fn(
            index: u32,
            options: *const OpdockProperty,
            option_count: usize,
            device: *mut OpdockDevice,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Waits for queued work and closes the device. All that was made on it is already gone.
    pub close:
        Option<unsafe extern "C" fn(device: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus>,
    /// Makes a buffer of at least one byte, with undefined content, aligned as any of the
    /// device's kernels needs. A size that it cannot give is `OPDOCK_STATUS_OUT_OF_MEMORY`.
    pub allocate: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            bytes: u64,
            buffer: *mut OpdockBuffer,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Gives a buffer back. Queued work that uses it must still finish.
    pub free: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            buffer: OpdockBuffer,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Writes a non-empty byte range of a buffer. It has read `source` when it returns.
    pub upload: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            buffer: OpdockBuffer,
            offset: u64,
            source: *const u8,
            bytes: usize,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Waits for queued work, and reads a non-empty byte range of a buffer.
    #[sabi(last_prefix_field)]
    pub download: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            buffer: OpdockBuffer,
            offset: u64,
            target: *mut u8,
            bytes: usize,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,

    /// Waits for queued work. It reports each submission that failed once, one in each call, and
    /// the host calls again until it succeeds. Work that was queued behind a failure still runs.
    pub synchronize:
        Option<unsafe extern "C" fn(device: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus>,
    /// Copies between two byte ranges on the device, which do not overlap.
    pub copy: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            target: OpdockBuffer,
            target_offset: u64,
            source: OpdockBuffer,
            source_offset: u64,
            bytes: u64,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Waits for queued work, and gives the nanoseconds that the device has spent on kernels and
    /// programs since `open`. It may decline unless `open` had the option `profiling`.
    pub busy_time: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            nanoseconds: *mut u64,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,

    /// Declares each named kernel as an `OPDOCK_SUBJECT_KERNEL`. It needs `run_kernel`.
    pub list_kernels:
        Option<unsafe extern "C" fn(device: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus>,
    /// Runs the kernel with that index.
    pub run_kernel: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            kernel: usize,
            operands: *const OpdockKernelOperands,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,

    /// Declares one `OPDOCK_SUBJECT_PROGRAMS`. It needs the three slots that follow.
    pub describe_programs:
        Option<unsafe extern "C" fn(device: OpdockDevice, call: *mut OpdockCall) -> OpdockStatus>,
    /// Makes a program ready to launch. Compiling may wait until its first launch.
    pub prepare_program: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            program: *const OpdockProgram,
            prepared: *mut OpdockPrepared,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Runs a program over one or more groups.
    pub launch_program: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            prepared: OpdockPrepared,
            groups: *const OpdockGroup,
            group_count: usize,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Gives a prepared program back. Queued launches of it must still finish.
    pub release_program: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            prepared: OpdockPrepared,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,

    /// Declares each operator that the plugin brings as an `OPDOCK_SUBJECT_OPERATOR`. It needs
    /// `infer_outputs`. A kernel with the operator's name runs it.
    pub list_operators: Option<unsafe extern "C" fn(call: *mut OpdockCall) -> OpdockStatus>,
    /// The shape rule of the operator with that index: declares each tensor that the call returns
    /// as an `OPDOCK_SUBJECT_OUTPUT`, or fails with a message that says what is wrong with the
    /// call. The arguments are as in `OpdockKernelOperands` and have their schema's types, but a
    /// tensor may be empty, and its buffer means nothing. No device need be open.
    pub infer_outputs: Option<
        unsafe extern "C" fn(
            index: usize,
            arguments: *const OpdockValue,
            argument_count: usize,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,

    /// Gives the bytes that are free on the device now, after what every process holds: at most
    /// its `memory`. It may decline. At any time. This slot and all below came with ABI 1.1.
    pub free_memory: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            bytes: *mut u64,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,

    /// Makes an event, which is complete once all the work that is queued now has ended, in
    /// success or failure. It does not wait. Unless `timed` is 0, the event also notes when the
    /// device reached it; a driver that cannot may decline. It needs the four slots that follow.
    pub record_event: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            timed: u32,
            event: *mut OpdockEvent,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Sets `complete` to 1 if the event is, and else to 0. It does not wait, but it starts work
    /// that the driver holds back, so that polling ends. At any time.
    pub query_event: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            event: OpdockEvent,
            complete: *mut u32,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Waits until the event is complete. If work before it has failed and `synchronize` has yet
    /// to report that, it then gives `OPDOCK_STATUS_DEFERRED_FAILURE`, and `synchronize` still
    /// reports the failure. It may do so for later work too. At any time.
    pub wait_event: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            event: OpdockEvent,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Gives the time between two timed events that are complete, idle time included. `start` is
    /// `end`, or was recorded before it. At any time.
    pub elapsed_time: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            start: OpdockEvent,
            end: OpdockEvent,
            nanoseconds: *mut u64,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Gives an event back, which need not be complete. At any time.
    pub release_event: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            event: OpdockEvent,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,

    /// Makes a block of at least one byte of the host's memory, which the device can copy to and
    /// from while the host goes on. Its content is undefined, and the host reads and writes it at
    /// `address`, a multiple of `OPDOCK_PINNED_ALIGNMENT`. A size that it cannot give is
    /// `OPDOCK_STATUS_OUT_OF_MEMORY`. At any time. It needs events, and the three slots that
    /// follow, none of which can decline.
    pub allocate_pinned: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            bytes: usize,
            pinned: *mut OpdockPinned,
            address: *mut *mut u8,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Gives back a block that no queued copy uses. At any time.
    pub free_pinned: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            pinned: OpdockPinned,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Queues a copy of a non-empty byte range from a pinned block to a buffer, and does not wait.
    /// The copy reads the block at its place in the queue, so after any earlier download to it.
    /// The host does not write the range until a later event is complete.
    pub upload_pinned: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            target: OpdockBuffer,
            target_offset: u64,
            source: OpdockPinned,
            source_offset: usize,
            bytes: usize,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
    /// Queues a copy of a non-empty byte range from a buffer to a pinned block, and does not wait.
    /// The host does not touch the range until a later event is complete.
    pub download_pinned: Option<
        unsafe extern "C" fn(
            device: OpdockDevice,
            target: OpdockPinned,
            target_offset: usize,
            source: OpdockBuffer,
            source_offset: u64,
            bytes: usize,
            call: *mut OpdockCall,
        ) -> OpdockStatus,
    >,
}

// SAFETY: the table's pointers are to immutable data that lives as long as the process.
unsafe impl Send for OpdockPlugin {}
// SAFETY: as above.
unsafe impl Sync for OpdockPlugin {}
