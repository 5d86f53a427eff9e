//! The driver, called through its table as a host would.

mod builder;
mod core_kernels;
mod host;
mod native_kernels;
mod programs;
mod reductions;
mod rounding;
mod rows;
