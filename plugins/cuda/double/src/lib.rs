//! One library that stands in for `libcuda`, `libnvrtc` and `libcublas`, or any of them that is
//! linked to it. Its numbers and signatures are those of NVIDIA's headers, and not `cudarc`'s.
//!
//! It is as unforgiving as the documentation allows. Queued work runs only when its stream is waited
//! for, and reads host memory only then. `cuMemFree` waits for nothing. A handle is valid only while its
//! context is current. Releasing a context that still holds anything aborts the process.
//!
//! | Variable | Default | Meaning |
//! | --- | --- | --- |
//! | `CUDA_DOUBLE_GPUS` | `90` | Each GPU's architecture, separated by spaces. Those below 80 have no memory pool. |
//! | `CUDA_DOUBLE_DRIVER` | `13` | The major release of the driver. |
//! | `CUDA_DOUBLE_TOOLKIT` | `13` | The major release of NVRTC and cuBLAS. |
//! | `CUDA_DOUBLE_CACHE` | none | The folder for what g++ compiles. |

/// Exports functions that count their calls, and whose bodies give a [`Status`](gpu::Status).
macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case, unused_unsafe, clippy::redundant_closure_call)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            *$crate::CALLS.lock().entry(stringify!($name)).or_default() += 1;
            // SAFETY: the caller keeps the contract that NVIDIA's header gives this function.
            let status: $crate::gpu::Status = (|| unsafe { $body })();
            status.err().unwrap_or(0)
        }
    )*};
}

mod cublas;
mod driver;
mod gpu;
mod grid;
mod module;
mod nvrtc;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};

use parking_lot::Mutex;

static CALLS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());

fn setting(name: &str, default: &str) -> String {
    std::env::var(format!("CUDA_DOUBLE_{name}")).unwrap_or(default.into())
}

fn major_release(of: &str) -> i32 {
    setting(of, "13").parse().expect("a release is a number")
}

// What tests steer and observe it with.
export! {
    fn double_count_calls(function: *const c_char, count: *mut usize) {
        let function = CStr::from_ptr(function).to_string_lossy();
        *count = CALLS.lock().get(&*function).copied().unwrap_or(0);
        Ok(())
    }

    fn double_fail_next_cublas_start() {
        cublas::FAILS_TO_START.store(true, std::sync::atomic::Ordering::Relaxed);
        Ok(())
    }

    fn double_fail_next_work(status: u32) {
        gpu::GPUS.lock()[0].next_failure = Some(status);
        Ok(())
    }
}
