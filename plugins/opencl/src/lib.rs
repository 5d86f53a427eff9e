//! The `opencl` device: [`opdock_gpu`] on any implementation of OpenCL 1.2 or later.

mod backend;
mod devices;
mod events;
mod loader;
mod status;

use opdock_gpu::Gpu;

opdock_plugin::export_driver!(
    "opencl",
    Gpu<backend::OpenCl>: Synchronize + DeviceCopy + Timing + Kernels + Programs + Events + PinnedMemory
);
