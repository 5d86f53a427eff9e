//! The `cuda` device: [`opdock_gpu`] on NVIDIA's driver, with kernels that NVRTC compiles.
//!
//! It builds without a CUDA toolkit, and opens NVIDIA's libraries when it is first asked for devices.

mod backend;
mod blas;
mod compiler;
mod devices;
mod event;
mod installation;
mod kernel;
mod libraries;
mod memory;
mod staging;
mod status;
mod stream;

use opdock_gpu::Gpu;

opdock_plugin::export_driver!(
    "cuda",
    Gpu<backend::Cuda>: Synchronize + DeviceCopy + Timing + Kernels + Programs + Events + PinnedMemory + FreeMemory
);
