//! opdock's tuned CPU driver: programs in SIMD tiles and the core kernels, on a pool of threads.
//!
//! A host links [`DRIVER`]; the `opdock-cpu` package exports the same table as a plugin.

mod arena;
mod buffer;
mod device;
mod gemm;
mod kernels;
mod math;
mod number;
mod pool;
mod program;
mod simd;

use opdock_plugin::{Table, driver_table};

/// The table of the driver whose device is named `cpu`.
pub const DRIVER: Table = driver_table!("cpu", device::Cpu: DeviceCopy + Timing + Kernels + Programs + Events + FreeMemory);
