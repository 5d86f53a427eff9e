//! From source text to an image that one GPU loads, with NVRTC.

use std::ffi::{CStr, CString, c_char};
use std::{fmt, ptr};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use opdock_plugin::{Error, Result};

use crate::installation::{Installation, Version, how_to_get_nvrtc};
use crate::libraries::Nvrtc;

/// The first that lets a kernel take the address of a parameter, as the dialect's `TABLE` does.
const OLDEST_ARCHITECTURE: i32 = 70;

/// The dialect forbids contraction. NVRTC's defaults keep subnormals, and round `/` and `sqrt` right.
const OPTIONS: [&CStr; 2] = [c"--fmad=false", c"--disable-warnings"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    /// Machine code. It loads at once, even if the driver is of an older minor release than NVRTC.
    Cubin(i32),
    /// For a GPU that is newer than NVRTC. The driver finishes the compilation.
    Ptx(i32),
}

impl Target {
    fn choose(architecture: i32, supported: &[i32]) -> Option<Self> {
        let nearest = supported.iter().copied().filter(|&known| known <= architecture).max()?;
        Some(if nearest == architecture { Self::Cubin(nearest) } else { Self::Ptx(nearest) })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cubin(architecture) => write!(f, "sm_{architecture}"),
            Self::Ptx(architecture) => write!(f, "compute_{architecture}"),
        }
    }
}

pub(crate) struct Compiler {
    nvrtc: &'static Nvrtc,
    version: Version,
    target: Target,
}

impl Compiler {
    /// The compiler for a compute capability, or why there is none.
    pub(crate) fn new(installation: &'static Installation, capability: Version) -> Result<Self> {
        let architecture = 10 * capability.major + capability.minor;
        if architecture < OLDEST_ARCHITECTURE {
            let cause = format!("its compute capability is {capability}, and the kernels need 7.0");
            return Err(Error::failed(cause));
        }
        let &(ref nvrtc, version) = installation.nvrtc.as_ref().map_err(Error::failed)?;
        let target =
            Target::choose(architecture, &supported_architectures(nvrtc)?).ok_or_else(|| {
                Error::failed(format_args!(
                    "NVRTC {version} has dropped compute capability {capability}. {}, then link \
                 libnvrtc.so to it there",
                    how_to_get_nvrtc(12)
                ))
            })?;
        Ok(Self { nvrtc, version, target })
    }

    /// All that an image depends on beside its source.
    pub(crate) fn identity(&self) -> String {
        format!("NVRTC {} {} {OPTIONS:?}", self.version, self.target)
    }

    pub(crate) fn compile(&self, entry: &str, source: &str) -> Result<Vec<u8>> {
        let (source, name) = (CString::new(source)?, CString::new(format!("{entry}.cu"))?);
        let (nvrtc, mut raw, none) = (self.nvrtc, ptr::null_mut(), ptr::null());
        // SAFETY: both texts end in a NUL, and there are no headers.
        unsafe {
            (nvrtc.nvrtcCreateProgram)(&mut raw, source.as_ptr(), name.as_ptr(), 0, none, none)
        }
        .result()?;
        let program = Program(raw, nvrtc);
        let architecture = CString::new(format!("--gpu-architecture={}", self.target))?;
        let options = [OPTIONS[0], OPTIONS[1], &architecture].map(CStr::as_ptr);
        // SAFETY: the program is alive, and each option ends in a NUL.
        let status =
            unsafe { (nvrtc.nvrtcCompileProgram)(raw, options.len() as i32, options.as_ptr()) };
        if status != nvrtcResult::NVRTC_SUCCESS {
            let log = program.read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches(['\0', '\n']);
            return Err(Error::failed(format_args!("NVRTC gave {status:?} for {entry}: {log}")));
        }
        match self.target {
            Target::Cubin(_) => program.read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            // The size counts the NUL, which the driver needs.
            Target::Ptx(_) => program.read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
        }
    }
}

fn supported_architectures(nvrtc: &Nvrtc) -> Result<Vec<i32>> {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { (nvrtc.nvrtcGetNumSupportedArchs)(&mut count) }.result()?;
    let mut architectures = vec![0; count as usize];
    // SAFETY: there is room for as many as it has just counted.
    unsafe { (nvrtc.nvrtcGetSupportedArchs)(architectures.as_mut_ptr()) }.result()?;
    Ok(architectures)
}

struct Program(nvrtcProgram, &'static Nvrtc);

impl Program {
    /// One of its results, given the pair of functions that measure and copy it.
    fn read(
        &self,
        measure: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        copy: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is alive, and the pointer is to a local.
        unsafe { measure(self.0, &mut size) }.result()?;
        let mut bytes = vec![0_u8; size];
        // SAFETY: there is room for as much as was measured.
        unsafe { copy(self.0, bytes.as_mut_ptr().cast()) }.result()?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use. It fails only for a handle that is not valid.
        unsafe { (self.1.nvrtcDestroyProgram)(&mut self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_nvrtc_does_not_know_gets_the_ptx_of_the_nearest_older_one() {
        let chosen = [70, 75, 87, 90, 120].map(|gpu| Target::choose(gpu, &[75, 80, 86, 89, 90]));
        let names = chosen.map(|target| target.map_or("none".into(), |target| target.to_string()));
        assert_eq!(names, ["none", "sm_75", "compute_86", "sm_90", "compute_90"]);
    }
}
