//! The OpenCL functions that `ocl` links against, forwarded to a library that is opened at run time.

use std::error::Error as _;
use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use libloading::os::unix::Library;
use ocl::ffi;
use opdock_plugin::{Error, Result};

static LIBRARY: LazyLock<std::result::Result<Library, String>> = LazyLock::new(|| {
    // Tools such as `oclgrind` preload their own OpenCL, and expect it to be used.
    let process = Library::this();
    // SAFETY: the symbol is not called.
    if unsafe { process.get::<Handle>(c"clGetPlatformIDs") }.is_ok() {
        return Ok(process);
    }
    // SAFETY: this is the system's OpenCL loader, and it is never unloaded.
    unsafe { Library::new("libOpenCL.so.1") }
        .map_err(|error| error.source().map_or(error.to_string(), ToString::to_string))
});

/// Every other use of OpenCL comes after this has succeeded.
pub(crate) fn library() -> Result<&'static Library> {
    LIBRARY.as_ref().map_err(|cause| {
        Error::failed(format_args!(
            "OpenCL is not installed ({cause}). Install your GPU vendor's OpenCL driver, or \
             pocl-opencl-icd to run on the CPU"
        ))
    })
}

/// Any handle, or any pointer that is only passed on.
type Handle = *mut c_void;

/// What a function returns.
trait Outcome: Sized {
    /// If the library lacks the function.
    const MISSING: Self;

    /// As `ocl` can take it from that function.
    fn known(self, _function: &str) -> Self {
        self
    }
}

impl Outcome for i32 {
    const MISSING: Self = ffi::CL_INVALID_OPERATION;

    /// `ocl` panics on a vendor's own status, and aborts the process if a release fails.
    fn known(self, function: &str) -> Self {
        /// NVIDIA's status after an illegal address, from which a context does not recover.
        const ILLEGAL_ADDRESS: i32 = -9999;
        let is_release = function.starts_with("clRelease");
        let is_standard = matches!(self, -19..=-1 | -68..=-30 | ffi::CL_PLATFORM_NOT_FOUND_KHR);
        if self == ffi::CL_SUCCESS || is_standard && !is_release {
            return self;
        }
        log::warn!("{function} gave the status {self}");
        match self {
            _ if is_release => ffi::CL_SUCCESS,
            ILLEGAL_ADDRESS => ffi::CL_DEVICE_NOT_AVAILABLE,
            _ => ffi::CL_INVALID_OPERATION,
        }
    }
}

impl Outcome for Handle {
    const MISSING: Self = std::ptr::null_mut();
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),* $(; $status:ident)?) -> $result:ty;)*) => {$(
        // The plugin exports its entry, and must not pass for an OpenCL library itself.
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type,)* $($status: *mut i32)?) -> $result {
            type Function = unsafe extern "C" fn($($type,)* $($status: *mut i32)?) -> $result;
            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
                // SAFETY: OpenCL gives the function this signature, and the library stays loaded.
                unsafe { library().ok()?.get(stringify!($name)).ok().map(|symbol| *symbol) }
            });
            // SAFETY: the caller keeps the contract of the function that it named.
            unsafe {
                let result = FUNCTION.map_or(Outcome::MISSING, |it| it($($argument,)* $($status)?));
                $(if let Some(status) = $status.as_mut() {
                    *status = status.known(stringify!($name));
                })?
                result.known(stringify!($name))
            }
        }
    )*};
}

macro_rules! forward_queries {
    ($($name:ident)*) => {
        forward!($($name(of: Handle, key: u32, size: usize, value: Handle, used: Handle) -> i32;)*);
    };
}

macro_rules! forward_on_handle {
    ($($name:ident)*) => {
        forward!($($name(handle: Handle) -> i32;)*);
    };
}

forward_queries! {
    clGetPlatformInfo clGetDeviceInfo clGetContextInfo clGetProgramInfo clGetKernelInfo
    clGetEventInfo clGetEventProfilingInfo clGetCommandQueueInfo
}

forward_on_handle! {
    clFlush clFinish clReleaseContext clReleaseCommandQueue clReleaseMemObject clReleaseProgram
    clReleaseKernel clReleaseEvent clRetainContext clRetainProgram clRetainCommandQueue
}

forward! {
    clGetPlatformIDs(capacity: u32, platforms: Handle, count: Handle) -> i32;
    clGetDeviceIDs(platform: Handle, kind: u64, capacity: u32, ids: Handle, count: Handle) -> i32;
    clCreateContext(
        properties: Handle, count: u32, devices: Handle, notify: Handle, data: Handle;
        status
    ) -> Handle;
    clCreateCommandQueue(context: Handle, device: Handle, flags: u64; status) -> Handle;
    clCreateBuffer(
        context: Handle, flags: u64, bytes: usize, content: Handle; status
    ) -> Handle;
    clCreateProgramWithSource(
        context: Handle, count: u32, texts: Handle, lengths: Handle; status
    ) -> Handle;
    clCreateProgramWithBinary(
        context: Handle, count: u32, devices: Handle, lengths: Handle, binaries: Handle,
        statuses: Handle; status
    ) -> Handle;
    clBuildProgram(
        program: Handle, count: u32, devices: Handle, options: *const c_char, notify: Handle,
        data: Handle
    ) -> i32;
    clGetProgramBuildInfo(
        program: Handle, device: Handle, key: u32, size: usize, value: Handle, used: Handle
    ) -> i32;
    clCreateKernel(program: Handle, name: *const c_char; status) -> Handle;
    clGetKernelWorkGroupInfo(
        kernel: Handle, device: Handle, key: u32, size: usize, value: Handle, used: Handle
    ) -> i32;
    clWaitForEvents(count: u32, events: Handle) -> i32;
    clEnqueueMarkerWithWaitList(queue: Handle, waits: u32, events: Handle, event: Handle) -> i32;
    clEnqueueMapBuffer(
        queue: Handle, buffer: Handle, blocking: u32, flags: u64, offset: usize, bytes: usize,
        waits: u32, events: Handle, event: Handle; status
    ) -> Handle;
    clEnqueueUnmapMemObject(
        queue: Handle, buffer: Handle, address: Handle, waits: u32, events: Handle, event: Handle
    ) -> i32;
    clSetKernelArg(kernel: Handle, index: u32, bytes: usize, value: Handle) -> i32;
    clEnqueueNDRangeKernel(
        queue: Handle, kernel: Handle, rank: u32, origin: Handle, global: Handle, local: Handle,
        waits: u32, events: Handle, event: Handle
    ) -> i32;
    clEnqueueReadBuffer(
        queue: Handle, buffer: Handle, blocking: u32, offset: usize, bytes: usize, target: Handle,
        waits: u32, events: Handle, event: Handle
    ) -> i32;
    clEnqueueWriteBuffer(
        queue: Handle, buffer: Handle, blocking: u32, offset: usize, bytes: usize, source: Handle,
        waits: u32, events: Handle, event: Handle
    ) -> i32;
    clEnqueueCopyBuffer(
        queue: Handle, source: Handle, target: Handle, source_offset: usize, target_offset: usize,
        bytes: usize, waits: u32, events: Handle, event: Handle
    ) -> i32;
}
