//! Which of NVIDIA's libraries this machine has. `cudarc` panics on a call into one that is missing,
//! so every call comes after an answer from here.

use std::fmt;
use std::sync::{LazyLock, OnceLock};

use cudarc::driver;
use cudarc::driver::sys::CUresult;
use opdock_plugin::{Error, Result};

use crate::libraries::{Cublas, Nvrtc};
use crate::status::{self, cuda};

const OLDEST_MAJOR: i32 = 12;
const GET_A_DRIVER: &str = "Install NVIDIA's driver, release 525 or later";

/// A release of CUDA, or a compute capability.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Version {
    pub(crate) major: i32,
    pub(crate) minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A working driver, and the libraries that go with it.
pub(crate) struct Installation {
    /// The newest CUDA that the driver supports.
    pub(crate) driver: Version,
    pub(crate) gpus: usize,
    /// With its version, or else what to do about it.
    pub(crate) nvrtc: std::result::Result<(Nvrtc, Version), String>,
    cublas: OnceLock<Option<Cublas>>,
}

impl Installation {
    pub(crate) fn get() -> Result<&'static Self> {
        static FOUND: LazyLock<Result<Installation>> = LazyLock::new(Installation::find);
        FOUND.as_ref().map_err(Error::failed)
    }

    fn find() -> Result<Self> {
        // SAFETY: the library is NVIDIA's, whose initializers may run on any thread.
        if !unsafe { driver::sys::is_culib_present() } {
            return Err(Error::failed(format_args!(
                "libcuda.so.1 was not found. {GET_A_DRIVER}; a container also needs `--gpus all`"
            )));
        }
        let (mut version, mut gpus) = (0, 0);
        // SAFETY: the library is there, and each pointer is to a local.
        unsafe {
            match driver::sys::cuInit(0) {
                CUresult::CUDA_ERROR_NO_DEVICE => {}
                CUresult::CUDA_ERROR_STUB_LIBRARY => {
                    return Err(Error::failed(format_args!(
                        "libcuda is the toolkit's stub. {GET_A_DRIVER}, and take the `stubs` \
                         folder out of LD_LIBRARY_PATH"
                    )));
                }
                started => {
                    status::check("cuInit", started).map_err(|error| {
                        Error::failed(format_args!("{error}. See whether `nvidia-smi` works"))
                    })?;
                    cuda!(cuDriverGetVersion(&mut version))?;
                    cuda!(cuDeviceGetCount(&mut gpus))?;
                }
            }
        }
        if gpus == 0 {
            return Err(Error::failed(
                "NVIDIA's driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            ));
        }
        let driver = Version { major: version / 1000, minor: version % 1000 / 10 };
        if driver.major < OLDEST_MAJOR {
            return Err(Error::failed(format_args!(
                "the driver supports only CUDA {driver}. {GET_A_DRIVER}"
            )));
        }
        Ok(Self { driver, gpus: gpus as usize, nvrtc: find_nvrtc(driver), cublas: OnceLock::new() })
    }

    /// A cuBLAS that the driver can run. It is large, so only `open` asks.
    pub(crate) fn cublas(&self) -> Option<&Cublas> {
        let find = || {
            let found = Cublas::find(OLDEST_MAJOR..=self.driver.major);
            let missing =
                |_: &_| log::info!("no cuBLAS suits CUDA {}, so matmul runs on tiles", self.driver);
            Some(found.inspect_err(missing).ok()?.0)
        };
        self.cublas.get_or_init(find).as_ref()
    }
}

fn find_nvrtc(driver: Version) -> std::result::Result<(Nvrtc, Version), String> {
    let remedy = how_to_get_nvrtc(driver.major);
    // A driver runs the machine code of any minor release of its own major one, and of older ones.
    Nvrtc::find(OLDEST_MAJOR..=driver.major).map_err(|found| match found {
        Some(version) => {
            format!("NVRTC {version} does not suit a driver for CUDA {driver}. {remedy}")
        }
        None => format!("NVRTC, which compiles the kernels, was not found. {remedy}"),
    })
}

pub(crate) fn how_to_get_nvrtc(major: i32) -> String {
    let (wheel, folder) = match major {
        12 => ("nvidia-cuda-nvrtc-cu12", "cuda_nvrtc"),
        _ => ("nvidia-cuda-nvrtc", "cu13"),
    };
    format!(
        "Run `pip install {wheel}` and add site-packages/nvidia/{folder}/lib to LD_LIBRARY_PATH"
    )
}
