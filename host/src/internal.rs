//! What opdock's other crates need of the host.
//!
//! **This module is outside the compatibility promise.** It changes in any release.

pub mod framework;
pub mod testing;

pub use crate::ops::spelling::without_overload;
