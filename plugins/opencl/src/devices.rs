//! Finds the devices of every platform, and what each can do.

use ocl::core::{self, DeviceId, DeviceType, PlatformId, PlatformInfo};
use ocl::ffi;
use opdock_gpu::Capabilities;
use opdock_plugin::{DType, DeviceInfo, Error, Result, Type};
use parking_lot::Mutex;

use crate::loader;
use crate::status::convert;

const DIALECT: &str = include_str!("dialect.cl");
const REMEDY: &str =
    "Install your GPU vendor's OpenCL driver, or pocl-opencl-icd to run on the CPU";

pub(crate) struct Device {
    pub(crate) platform: PlatformId,
    pub(crate) id: DeviceId,
}

/// GPUs first, so that `opencl:0` is one wherever there is one.
pub(crate) fn all() -> Result<Vec<Device>> {
    // Some implementations are not thread-safe while they start.
    static DISCOVERY: Mutex<()> = Mutex::new(());
    let _alone = DISCOVERY.lock();
    loader::library()?;
    // Without a platform, `ocl` would retry for ten seconds.
    let mut count = 0;
    // SAFETY: it is asked only for the count, and `count` is there to be written.
    unsafe { ffi::clGetPlatformIDs(0, std::ptr::null_mut(), &mut count) };
    if count == 0 {
        return Err(Error::failed(format_args!("OpenCL has no platform. {REMEDY}")));
    }
    let mut devices = Vec::new();
    for platform in core::get_platform_ids().map_err(convert)? {
        // A platform whose hardware is absent answers with an error.
        let ids = core::get_device_ids(platform, Some(DeviceType::ALL), None).unwrap_or_default();
        devices.extend(ids.into_iter().map(|id| Device { platform, id }));
    }
    if devices.is_empty() {
        return Err(Error::failed(format_args!("no OpenCL platform has a device. {REMEDY}")));
    }
    devices.sort_by_key(|device| device.number(ffi::CL_DEVICE_TYPE) & ffi::CL_DEVICE_TYPE_GPU == 0);
    Ok(devices)
}

impl Device {
    pub(crate) fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new(self.text(ffi::CL_DEVICE_NAME))
            .runtime_version(format!(
                "{} {}",
                self.platform_name(),
                self.text(ffi::CL_DRIVER_VERSION)
            ))
            .memory(self.number(ffi::CL_DEVICE_GLOBAL_MEM_SIZE) as usize)
            .max_allocation(self.number(ffi::CL_DEVICE_MAX_MEM_ALLOC_SIZE) as usize);
        let f64 = self.has("cl_khr_fp64");
        info.dtypes.retain(|&dtype| f64 || dtype != DType::F64);
        info.compute_types.retain(|&ty| f64 || ty != Type::F64);
        info.flushes_subnormals = !self.f32_has(ffi::CL_FP_DENORM);
        info.is_cpu = self.number(ffi::CL_DEVICE_TYPE) & ffi::CL_DEVICE_TYPE_CPU != 0;
        info.unavailable = self.obstacle().map(Into::into);
        info
    }

    /// Why the kernels cannot run on it.
    pub(crate) fn obstacle(&self) -> Option<&'static str> {
        let language = self.text(ffi::CL_DEVICE_OPENCL_C_VERSION);
        if self.number(ffi::CL_DEVICE_AVAILABLE) == 0 {
            Some("its driver says that it is not available")
        } else if self.number(ffi::CL_DEVICE_COMPILER_AVAILABLE) == 0 {
            Some("it has no OpenCL C compiler")
        } else if !language.starts_with("OpenCL C ") || language.as_str() < "OpenCL C 1.2" {
            Some("it lacks OpenCL C 1.2, which a newer driver may have")
        } else if self.text(ffi::CL_DEVICE_PROFILE) != "FULL_PROFILE" && !self.has("cles_khr_int64")
        {
            Some("it has no 64-bit integers")
        } else if (self.number(ffi::CL_DEVICE_ENDIAN_LITTLE) != 0) != cfg!(target_endian = "little")
        {
            Some("its byte order is not this machine's")
        } else if self.platform_name() == "rusticl" && self.driver_release() < 23 {
            Some("Rusticl before Mesa 23 cannot run the kernels. Mesa 25 can")
        } else {
            None
        }
    }

    pub(crate) fn build_options(&self) -> String {
        let language = if self.shuffles() { "3.0" } else { "1.2" };
        let exact = self.divides_exactly().then_some(" -cl-fp32-correctly-rounded-divide-sqrt");
        format!("-cl-std=CL{language} -w{}", exact.unwrap_or_default())
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        let keys = [ffi::CL_DEVICE_NAME, ffi::CL_DEVICE_VERSION, ffi::CL_DRIVER_VERSION];
        let identity = format!("{:?} {:?}", keys.map(|key| self.text(key)), self.build_options());
        let atomics_64 = self.has("cl_khr_int64_base_atomics");
        let dialect = format!(
            "#define HAS_ATOMICS_64 {}\n#define DIVIDES_EXACTLY {}\n#define SHUFFLES {}\n{DIALECT}",
            u8::from(atomics_64),
            u8::from(self.divides_exactly()),
            u8::from(self.shuffles()),
        );
        let mut device = Capabilities::new(identity, dialect);
        device.compute_units = self.number(ffi::CL_DEVICE_MAX_COMPUTE_UNITS) as usize;
        device.max_threads = self.number(ffi::CL_DEVICE_MAX_WORK_GROUP_SIZE) as usize;
        let kind = self.number(ffi::CL_DEVICE_TYPE) & !ffi::CL_DEVICE_TYPE_DEFAULT;
        device.prefers_serial = kind == ffi::CL_DEVICE_TYPE_CPU;
        device.f64 = self.has("cl_khr_fp64");
        device.atomics_64 = atomics_64;
        device.shared_bytes = (self.number(ffi::CL_DEVICE_LOCAL_MEM_SIZE) as usize).max(16 << 10);
        // Oclgrind's simulator is not made for a second thread.
        device.compiles_concurrently = self.platform_name() != "Oclgrind";
        // Oclgrind could not see a stray access that stays within a slab.
        if self.platform_name() == "Oclgrind" {
            device.slab_bytes = 0;
        }
        device
    }

    /// Whether the threads of a sub-group can trade values.
    fn shuffles(&self) -> bool {
        self.has("cl_khr_subgroup_shuffle")
            && self.text(ffi::CL_DEVICE_VERSION).starts_with("OpenCL 3")
    }

    fn driver_release(&self) -> u32 {
        let version = self.text(ffi::CL_DRIVER_VERSION);
        version.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(u32::MAX)
    }

    fn divides_exactly(&self) -> bool {
        self.f32_has(ffi::CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)
    }

    fn f32_has(&self, feature: u64) -> bool {
        self.number(ffi::CL_DEVICE_SINGLE_FP_CONFIG) & feature != 0
    }

    fn has(&self, extension: &str) -> bool {
        self.text(ffi::CL_DEVICE_EXTENSIONS).split_whitespace().any(|name| name == extension)
    }

    fn platform_name(&self) -> String {
        let name = core::get_platform_info(self.platform, PlatformInfo::Name);
        name.map(String::from).unwrap_or_default()
    }

    /// Empty if the device does not answer.
    fn text(&self, key: ffi::cl_device_info) -> String {
        let bytes = core::get_device_info_raw(self.id, key).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim_end_matches('\0').trim().to_owned()
    }

    /// Zero if the device does not answer.
    fn number(&self, key: ffi::cl_device_info) -> u64 {
        let bytes = core::get_device_info_raw(self.id, key).unwrap_or_default();
        match <[u8; 4]>::try_from(bytes.as_slice()) {
            Ok(narrow) => u32::from_ne_bytes(narrow).into(),
            Err(_) => bytes.try_into().map_or(0, u64::from_ne_bytes),
        }
    }
}
