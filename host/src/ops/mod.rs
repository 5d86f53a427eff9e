//! The operator table. Each operator is defined once, and its other forms are derived.
//!
//! A [pointwise](pointwise::Entry) operator is an expression. Any other is a [`Rule`], which
//! validates a call and returns its [`Plan`]: the shapes of the results, and how to compute them
//! from programs and other operators.
//!
//! Definitions are written with the methods of [`tensor`], and those call operators. So tensors,
//! devices, the [`router`], custom operators and vmap belong to this layer too.

mod batching;
mod core;
pub mod custom;
mod dense;
mod detection;
pub(crate) mod device;
pub(crate) mod direct;
mod dispatch;
mod foreach;
mod indexing;
mod indices;
pub mod lists;
mod meaning;
mod memory;
mod nn;
mod norm;
mod optimizers;
mod plan;
pub(crate) mod pointwise;
pub mod program;
#[cfg(test)]
mod properties;
mod random;
pub(crate) mod router;
mod sample;
pub(crate) mod schema;
mod sparse;
pub(crate) mod symbols;
mod table;
pub(crate) mod tensor;
pub(crate) mod value;
pub(crate) mod vmap;

pub(crate) use batching::{undone_on_failure, unless_batched};
pub(crate) use dispatch::{call, call_on, dispatch, op};
pub(crate) use plan::{Args, Body, Plan, Rule, Spec};
pub use sample::Bound;
pub(crate) use sample::Sampler;
pub use table::Operator;
pub(crate) use table::{Kernel, Table, table};

fn define_all(table: &mut Table) {
    core::define(table);
    pointwise::define(table);
    memory::define(table);
    dense::define(table);
    indexing::define(table);
    detection::define(table);
    sparse::define(table);
    norm::define(table);
    nn::define(table);
    optimizers::define(table);
    random::define(table);
}
