//! The operator table. Each operator is defined once, and its other forms are derived.
//!
//! A [pointwise](pointwise::Entry) operator is an expression. Any other is among the
//! [`definitions`], as a meta function ([`MetaFn`]) that
//! validates a call and returns its [`Plan`]: the shapes of the results, and how to compute them
//! from programs and other operators.
//!
//! Definitions are written with the methods of [`tensor`], and those call operators. So tensors,
//! devices, the [`router`], custom operators and vmap belong to this layer too.

mod batching;
pub mod custom;
pub(crate) mod definitions;
pub(crate) mod device;
mod dispatch;
mod foreach;
pub(crate) mod forms;
pub mod lists;
mod meaning;
mod plan;
pub(crate) mod pointwise;
pub mod program;
#[cfg(test)]
mod properties;
pub(crate) mod replay;
pub(crate) mod router;
mod sample;
pub(crate) mod schema;
mod shorthands;
pub(crate) mod spelling;
pub(crate) mod symbols;
mod table;
pub(crate) mod tensor;
pub(crate) mod value;
pub(crate) mod vmap;

pub(crate) use batching::{undone_on_failure, unless_batched};
pub(crate) use dispatch::{call, call_on, dispatch, op};
pub(crate) use plan::{Args, Body, MetaFn, OutputMeta, Plan};
pub use sample::Bound;
pub(crate) use sample::Sampler;
pub use table::Operator;
pub(crate) use table::{Kernel, Table, table};
