//! NVRTC and cuBLAS. A machine may have several releases of each, and `cudarc` would call the first
//! that it finds, so these are the functions of the first that suits the driver.

use std::ffi::{c_char, c_int, c_void};
use std::ops::RangeInclusive;

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t,
    cublasStatus_t, cudaDataType, cudaStream_t, libraryPropertyType,
};
use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use libloading::Library;

use crate::installation::Version;

/// Defines a struct of a library's functions, which all give the same type.
macro_rules! library {
    ($name:ident, $stem:literal, $status:ty { $($function:ident($($parameter:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $name {
            $(pub(crate) $function: unsafe extern "C" fn($($parameter),*) -> $status,)*
        }

        impl $name {
            /// The first installed release whose major number is among those, with its version. Else
            /// the version of the first that is installed, if one is.
            pub(crate) fn find(majors: RangeInclusive<i32>) -> Result<(Self, Version), Option<Version>> {
                let mut unsuited = None;
                for name in cudarc::get_lib_name_candidates($stem) {
                    // SAFETY: it is NVIDIA's library, with the signatures of NVIDIA's header. It is
                    // never closed.
                    let open = || unsafe {
                        let library = std::mem::ManuallyDrop::new(Library::new(&name).ok()?);
                        Some(Self { $($function: *library.get(stringify!($function)).ok()?,)* })
                    };
                    let Some(functions) = open() else { continue };
                    let version = functions.version();
                    if majors.contains(&version.major) {
                        return Ok((functions, version));
                    }
                    log::info!("{name} is of release {version}, which does not suit the driver");
                    unsuited.get_or_insert(version);
                }
                Err(unsuited)
            }
        }
    };
}

library!(Nvrtc, "nvrtc", nvrtcResult {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const c_void, *const c_void);
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcGetPTXSize(nvrtcProgram, *mut usize);
    nvrtcGetPTX(nvrtcProgram, *mut c_char);
});

library!(Cublas, "cublas", cublasStatus_t {
    cublasGetProperty(libraryPropertyType, *mut c_int);
    cublasCreate_v2(*mut cublasHandle_t);
    cublasDestroy_v2(cublasHandle_t);
    cublasSetStream_v2(cublasHandle_t, cudaStream_t);
    cublasSetMathMode(cublasHandle_t, cublasMath_t);
    cublasGemmStridedBatchedEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
        *const c_void, cudaDataType, c_int, i64, *const c_void, cudaDataType, c_int, i64,
        *const c_void, *mut c_void, cudaDataType, c_int, i64, c_int, cublasComputeType_t,
        cublasGemmAlgo_t
    );
});

impl Nvrtc {
    fn version(&self) -> Version {
        let mut version = Version::default();
        // SAFETY: the pointers are to a local.
        unsafe { (self.nvrtcVersion)(&mut version.major, &mut version.minor) };
        version
    }
}

impl Cublas {
    fn version(&self) -> Version {
        let mut version = Version::default();
        // SAFETY: the pointers are to a local.
        unsafe {
            (self.cublasGetProperty)(libraryPropertyType::MAJOR_VERSION, &mut version.major);
            (self.cublasGetProperty)(libraryPropertyType::MINOR_VERSION, &mut version.minor);
        }
        version
    }
}
