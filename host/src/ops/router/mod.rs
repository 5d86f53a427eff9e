//! Takes each call down the first route that applies: native, program, composite or host.
//!
//! A call is offered to the driver's [`native`] kernel. If there is none, a [`dry_run`] decides,
//! before anything launches, whether its definition runs on the device or the whole call on the
//! [`host`]. A definition that has begun runs to its end: it [`launch`]es programs and calls other
//! operators, and whatever the driver then refuses takes the next route on its own.

mod context;
pub(crate) mod dry_run;
mod guard;
pub(crate) mod host;
mod launch;
pub(crate) mod native;
mod route;

pub(crate) use context::{
    CallObserver, caller, in_operator, in_user_function, note, open_levels, scoped, single_step,
    unnoted, with_open_levels,
};
pub(crate) use guard::guard_writes;
pub(crate) use launch::{Launches, check_overlaps, launch};
pub(crate) use opdock_exec::{Group, Operand};
pub use route::Route;
