//! The lowest layer of the opdock host: numbers, layouts, programs, errors and the writing of
//! files. It knows no device.
//!
//! Applications use the crate `opdock`, which exports the parts of this one that are stable.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "what `opdock` exports is documented, and the rest is internal")]

mod decline;
pub mod element;
mod error;
mod file;
pub mod layout;
pub mod program;
pub mod promote;
mod scalar;

pub use decline::{Attempt, Decline, Stop, or_declined};
pub use error::{Error, Result, zeroed};
pub use file::{Destination, replace_file};
pub use scalar::Scalar;

/// The most dimensions that a tensor has.
pub const MAX_RANK: usize = opdock_plugin::abi::OPDOCK_MAX_RANK as usize;
