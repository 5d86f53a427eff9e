//! Load tensor-device plugins, and run every operator on them.
//!
//! A [`Runtime`] loads plugins and opens their [`Device`]s. Whatever a driver lacks takes another
//! [`Route`], so every operator gives the right answer on every device.
//!
//! ```
//! use opdock::{Runtime, Tensor, foreach};
//!
//! let runtime = Runtime::new();
//! // runtime.load("libvendor.so")?;
//! let device = runtime.device("reference")?;
//!
//! let a = Tensor::from_slice(&device, &[1.0_f32, 2.0, 3.0], &[3])?;
//! let params = [a.add(&a)?, a.mul(10)?];
//! foreach::mul_(&params, 0.5)?;
//! assert_eq!(params[1].to_vec::<f32>()?, [5.0, 10.0, 15.0]);
//!
//! // Any operator, by its ATen name.
//! let results = device.call("clamp", &[a.into(), 1.5.into(), 2.5.into()])?;
//! assert_eq!(results[0].as_tensor().unwrap().to_vec::<f32>()?, [1.5, 2.0, 2.5]);
//! # Ok::<(), opdock::Error>(())
//! ```
//!
//! To follow a call downwards, read `ops::tensor`, `ops::dispatch` and `ops::router`, and then the
//! crates `opdock-exec` and `opdock-driver`.

#![forbid(unsafe_code)]

pub mod certificate;
pub mod check;
mod explain;
#[doc(hidden)]
pub mod internal;
mod ops;
pub mod optim;
pub mod profile;
pub mod quantized;
mod runtime;
pub mod safetensors;
pub mod tuning;
pub mod wire;

pub use half::{bf16, f16};
pub use opdock_base::element::Element;
pub use opdock_base::layout::MemoryFormat;
pub use opdock_base::{Error, MAX_RANK, Result, Scalar};
pub use opdock_exec::Counters;
pub use opdock_plugin::{DType, DeviceInfo, KernelInfo, ProgramInfo};
pub use ops::device::{Device, Event, Plugin};
pub use ops::replay::Replay;
pub use ops::router::Route;
pub use ops::tensor::{Operand, PinnedBuffer, Subscript, Subscripts, Tensor};
pub use ops::value::Value;
pub use ops::vmap::{Randomness, vmap, vmap_list, vmap_list_with, vmap_with};
pub use ops::{Bound, Operator, custom, lists as foreach, program};
pub use runtime::{Certificates, Choice, Runtime, RuntimeBuilder};

#[cfg(doctest)]
#[doc = concat!(include_str!("../../docs/custom.md"), include_str!("../../docs/vmap.md"))]
#[doc = concat!(include_str!("../../docs/fusion.md"), include_str!("../../docs/host.md"))]
#[doc = include_str!("../../docs/applications.md")]
struct Manual;
