//! What the plugin makes of the libraries and GPUs that it finds.

use opdock::Runtime;

use crate::machine::{DOUBLE, Library, Machine, calls};
use crate::{gpu, runtime};

#[test]
fn it_loads_anywhere_and_says_what_is_missing() {
    let bare = Machine { nvrtc: Library::Missing, cublas: Library::Missing, ..DOUBLE };
    let table = [
        (Machine { cuda: Library::Missing, ..bare }, ["libcuda.so.1", "Install NVIDIA's driver"]),
        (Machine { gpus: "", ..bare }, ["no GPU", "CUDA_VISIBLE_DEVICES"]),
        (Machine { driver: "11", ..bare }, ["CUDA 11.0", "525 or later"]),
        (bare, ["NVRTC", "`pip install nvidia-cuda-nvrtc`"]),
        (Machine { driver: "12", ..bare }, ["NVRTC", "nvidia-cuda-nvrtc-cu12"]),
        (Machine { driver: "12", ..DOUBLE }, ["NVRTC 13.0 does not suit", "nvrtc-cu12"]),
        (Machine { gpus: "70", ..DOUBLE }, ["dropped compute capability 7.0", "nvrtc-cu12"]),
        (Machine { gpus: "61", toolkit: "12", ..DOUBLE }, ["is 6.1", "need 7.0"]),
    ];
    for (machine, cause_and_remedy) in table {
        machine.run(|| {
            let plugin = std::env::current_exe().unwrap().with_file_name("libopdock_cuda.so");
            let runtime = Runtime::new();
            assert_eq!(runtime.load(plugin).unwrap().name(), "cuda");
            let message = runtime.device("cuda").unwrap_err().to_string();
            assert!(cause_and_remedy.iter().all(|part| message.contains(part)), "{message}");
        });
    }
}

#[test]
fn it_takes_the_libraries_of_cuda_12_or_13() {
    let twelve = Library::Double("so.12");
    let older = Machine { nvrtc: twelve, cublas: twelve, toolkit: "12", ..DOUBLE };
    let table = [
        (DOUBLE, "CUDA 13.0, NVRTC 13.0", "cublas"),
        (Machine { nvrtc: Library::BehindAnOldOne, ..DOUBLE }, "CUDA 13.0, NVRTC 13.0", "cublas"),
        (older, "CUDA 13.0, NVRTC 12.0", "cublas"),
        (Machine { driver: "12", gpus: "70", ..older }, "CUDA 12.0, NVRTC 12.0", "cublas"),
        (Machine { cublas: Library::Missing, ..DOUBLE }, "CUDA 13.0, NVRTC 13.0", "tile64"),
    ];
    for (machine, versions, default_matmul) in table {
        machine.run(|| {
            let device = gpu();
            let matmul = device.kernels().find(|kernel| kernel.name == "core::matmul").unwrap();
            assert_eq!(device.info().runtime_version, versions);
            assert_eq!(matmul.variants[0], default_matmul);
        });
    }
}

#[test]
fn listing_makes_no_context_and_one_old_gpu_costs_no_other() {
    Machine { gpus: "80 61 90", ..DOUBLE }.run(|| {
        let runtime = runtime(Runtime::builder());
        let plugin = runtime.plugins().into_iter().find(|plugin| plugin.name() == "cuda").unwrap();
        let devices = plugin.devices().unwrap();
        let usable: Vec<_> = devices.iter().map(|device| device.unavailable.is_none()).collect();
        assert_eq!(usable, [true, false, true]);
        assert_eq!(devices[2].description, "Test double 2, compute capability 9.0");
        assert_eq!(calls(c"cuDevicePrimaryCtxRetain"), 0);
    });
}
