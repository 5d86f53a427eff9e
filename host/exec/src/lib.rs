//! The opdock host's execution core: memory, pending work, fusion and launches. It knows programs
//! and named kernels, but no operator.
//!
//! Each module uses only those below it:
//!
//! | Module | Does |
//! | --- | --- |
//! | `queue` | Takes a device's work, and decides what stays pending. |
//! | `schedule` | Runs the pending work within a budget of memory, and records what could not run. |
//! | `fusion` | Plans which pending steps become one program. It launches nothing. |
//! | `graph` | The pending steps, their dependencies, and which of their results anyone can see. |
//! | `pinned`, `event` | Copies that do not wait, and points in a device's work to wait for. |
//! | `executor` | Runs a program or a kernel now, by the first route that applies. It cannot defer. |
//! | `submit` | Makes one call to the driver under the device's lock, with its bookkeeping. |
//! | `tape` | A step's launches, kept to be replayed. |
//! | `failure` | The record of work that failed or did not run. |
//! | `storage`, `pool`, `pinned_pool` | Memory. |

#![forbid(unsafe_code)]

mod caller;
mod checker;
mod counters;
mod event;
mod executor;
mod failure;
mod fit;
mod fusion;
mod graph;
mod list;
pub mod observer;
mod pinned;
mod pinned_pool;
mod pool;
mod queue;
mod schedule;
mod settings;
mod storage;
mod submit;
mod tape;

pub use caller::Caller;
pub use checker::{Checker, Work};
pub use counters::Counters;
pub use event::Event;
pub use executor::{
    Executor, PointwiseArgument, PointwiseCall, Served, Trip, indexed_bytes, stays_on_device,
};
pub use list::List;
pub use pinned::HostBuffer;
pub use queue::Queue;
pub use settings::Settings;
pub use storage::{Argument, Group, KernelOperands, Operand, Storage, View};
pub use submit::SizedOutput;
pub use tape::{Obstacle, Tape};
