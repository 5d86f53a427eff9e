//! What each operator cost, for whom it ran, and which kernels would make it cheaper.
//!
//! ```
//! use opdock::{DType, Runtime, Tensor};
//!
//! let runtime = Runtime::new();
//! let device = runtime.device("reference")?;
//!
//! runtime.start_profile()?;
//! Tensor::ones(&device, &[4, 4], DType::F32)?.softmax(1)?;
//! let profile = runtime.stop_profile()?;
//!
//! println!("{profile}");
//! let softmax = profile.rows.iter().find(|row| row.operator == "_softmax").unwrap();
//! assert_eq!((softmax.calls, softmax.host_trips), (1, 0));
//! # Ok::<(), opdock::Error>(())
//! ```
//!
//! While it records, the host waits for each launch, so that its time goes to the right operator.

mod activity;
mod advice;
mod event;
mod file;
mod needs;
mod recording;
mod report;
mod samples;
mod stack;
mod switch;
mod table;
#[cfg(test)]
mod tests;

pub use advice::Advice;
pub(crate) use event::{Event, Kind};
pub(crate) use needs::lacking;
pub use report::{Fallback, Profile, Row};
pub(crate) use samples::DryRun;
