//! Write an opdock driver in safe Rust.
//!
//! Implement [`Driver`], which is memory alone, and every operator is right on the device. Then
//! add [`Kernels`] or [`Programs`] to keep work there, and name them in [`export_driver!`].
//!
//! ```
//! use std::sync::Mutex;
//! use opdock_plugin::{DeviceInfo, Driver, Options, Result, export_driver};
//!
//! struct Ram;
//!
//! impl Driver for Ram {
//!     type Buffer = Mutex<Vec<u8>>;
//!
//!     fn devices() -> Result<Vec<DeviceInfo>> {
//!         Ok(vec![DeviceInfo::new("main memory").max_allocation(1 << 30)])
//!     }
//!     fn open(_index: usize, _options: &Options) -> Result<Self> {
//!         Ok(Ram)
//!     }
//!     fn allocate(&self, bytes: usize) -> Result<Self::Buffer> {
//!         Ok(Mutex::new(vec![0; bytes]))
//!     }
//!     fn upload(&self, buffer: &Self::Buffer, offset: usize, source: &[u8]) -> Result<()> {
//!         buffer.lock()?[offset..][..source.len()].copy_from_slice(source);
//!         Ok(())
//!     }
//!     fn download(&self, buffer: &Self::Buffer, offset: usize, target: &mut [u8]) -> Result<()> {
//!         target.copy_from_slice(&buffer.lock()?[offset..][..target.len()]);
//!         Ok(())
//!     }
//! }
//!
//! export_driver!("ram", Ram);
//! ```
//!
//! [`abi`] is the specification: it says what each call, instruction and core kernel must do.

mod codes;
mod constraint;
mod context;
mod driver;
mod error;
mod export;
mod group;
mod info;
mod kernel;
mod logger;
mod operator;
mod pinned;
pub mod program;
mod property;
mod slots;
mod types;
mod value;

pub use constraint::{Constraint, Extents};
pub use context::Context;
pub use driver::{
    DeviceCopy, Driver, Events, FreeMemory, Kernels, Operators, PinnedMemory, Programs,
    Synchronize, Timing,
};
pub use error::{Error, Result};
pub use export::Table;
pub use group::{Group, Groups, Operand};
pub use info::{DeviceInfo, KernelInfo, Options, OutputInfo, ProgramInfo};
pub use kernel::{Kernel, KernelCall};
pub use opdock_abi as abi;
pub use operator::Operator;
pub use pinned::{PinnedBlock, PinnedRange};
#[doc(hidden)]
pub use property::Properties;
pub use types::{DType, Reduction, Type};
pub use value::{List, Tensor, Value};

/// The text of `include/opdock.h`, the same ABI for drivers in C.
pub const C_HEADER: &str = include_str!("../include/opdock.h");

/// This crate's source, which `opdock new` copies into a project.
#[cfg(feature = "sources")]
#[doc(hidden)]
pub static SOURCES: include_dir::Dir<'_> = include_dir::include_dir!("$CARGO_MANIFEST_DIR/src");
