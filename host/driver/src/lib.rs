//! Loads opdock plugins and calls them safely. All the host's `unsafe` is in this crate.
//!
//! A [`Plugin`] opens a [`Device`], which says what its driver [`Claims`] and allocates
//! [`Buffer`]s. All work on them goes through the device's one [`Stream`]. Nothing here is staged,
//! pooled, deferred or rerouted, so a driver sees exactly the calls that are made.

mod ability;
mod arguments;
mod buffer;
mod claims;
mod device;
mod event;
mod groups;
mod handle;
pub mod idle;
mod library;
mod pinned;
mod plugin;
pub mod reference;
mod services;
mod stream;
pub mod variants;

pub use ability::Ability;
pub use arguments::{Argument, KernelOperands};
pub use buffer::{Buffer, Strided};
pub use claims::{Claim, Claims, PROGRAMS, ProgramClaim, ROW_PROGRAMS};
pub use device::Device;
pub use event::{Event, Waited};
pub use groups::{Group, Operand};
pub use pinned::Pinned;
pub use plugin::Plugin;
pub use services::{Allocator, Lease};
pub use stream::{LateFailure, Prepared, Stream};
