//! A complete opdock driver for any device with a C-like kernel language.
//!
//! Implement [`Backend`], which moves memory and compiles and launches source text, and [`Gpu`]
//! is a driver with programs, the five core kernels, `core::matmul_add`, attention and `nms`:
//!
//! ```text
//! export_driver!("name", Gpu<MyBackend>: Synchronize + DeviceCopy + Timing + Kernels + Programs);
//! ```
//!
//! At debug level, the log has a line for each kernel that it `enqueued`, `compiled` or `loaded` from
//! disk, for each buffer that it `freed`, and for each time that it `waited`. Those words come first.
//!
#![doc = include_str!("dialect.md")]

mod backend;
mod cache;
mod driver;
mod events;
mod geometry;
mod kernels;
mod memory;
mod operation;
mod program;
mod queue;
mod source;
mod submission;

pub use backend::{Argument, Backend, Capabilities, Matrices};
pub use driver::Gpu;
pub use events::Asynchronous;
pub use memory::Buffer;
pub use program::Prepared;
