//! The GPUs, and what each can do.

use std::ffi::CStr;

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::*;
use opdock_gpu::Capabilities;
use opdock_plugin::{DeviceInfo, Error, Result};

use crate::compiler::Compiler;
use crate::installation::{Installation, Version};
use crate::kernel::INLINE_WORDS;
use crate::status::cuda;

const DIALECT: &str = include_str!("dialect.cu");

pub(crate) struct Device {
    pub(crate) handle: CUdevice,
    pub(crate) memory: usize,
    /// It has the allocator that works in a stream's order.
    pub(crate) has_pool: bool,
    name: String,
    capability: Version,
    multiprocessors: usize,
    pub(crate) installation: &'static Installation,
}

impl Device {
    /// Asks the driver, and makes no context: that takes time, and memory on the GPU.
    pub(crate) fn get(index: usize) -> Result<Self> {
        let installation = Installation::get()?;
        if index >= installation.gpus {
            return Err(Error::failed(format!(
                "there is no GPU {index}, of {}",
                installation.gpus
            )));
        }
        let (mut handle, mut memory, mut name) = (0, 0, [0_u8; 256]);
        // SAFETY: the driver has started, and each pointer is to a local of the size that it writes.
        unsafe {
            cuda!(cuDeviceGet(&mut handle, index as i32))?;
            cuda!(cuDeviceTotalMem_v2(&mut memory, handle))?;
            cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, handle))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { cuda!(cuDeviceGetAttribute(&mut value, which, handle)) }.map(|()| value)
        };
        Ok(Self {
            handle,
            memory,
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into(),
            capability: Version {
                major: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                minor: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            },
            has_pool: attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            installation,
        })
    }

    pub(crate) fn info(&self) -> DeviceInfo {
        let Installation { driver, nvrtc, .. } = self.installation;
        let nvrtc =
            nvrtc.as_ref().map_or(String::new(), |(_, version)| format!(", NVRTC {version}"));
        let description = format!("{}, compute capability {}", self.name, self.capability);
        let mut info = DeviceInfo::new(description)
            .runtime_version(format!("CUDA {driver}{nvrtc}"))
            .memory(self.memory)
            .max_allocation(self.memory);
        info.unavailable = self.compiler().err().map(|error| error.to_string());
        info
    }

    pub(crate) fn compiler(&self) -> Result<Compiler> {
        Compiler::new(self.installation, self.capability)
    }

    pub(crate) fn capabilities(&self, compiler: &Compiler) -> Capabilities {
        let dialect = format!("#define INLINE_WORDS {INLINE_WORDS}\n{DIALECT}");
        let mut device = Capabilities::new(compiler.identity(), dialect);
        device.compute_units = self.multiprocessors;
        device.max_threads = 1024;
        device.shared_bytes = 48 << 10;
        device.compiles_concurrently = true;
        device.matmul_library = self.installation.cublas().map(|_| "cublas".into());
        device.matmul_library_adds = device.matmul_library.is_some();
        device
    }
}
