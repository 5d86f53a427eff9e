//! Pointwise operators: one expression each, from which every form is derived.

mod activations;
mod apply;
mod arithmetic;
mod batched;
mod entry;
mod functions;
mod kernel;
mod logic;
mod sample;
mod signature;
pub(super) mod special;

pub(super) use apply::{Checked, call};
pub(crate) use apply::{Term, apply, apply_};
pub(super) use batched::Revealed;
pub(crate) use entry::Entry;
pub(super) use entry::{MAX_SLOTS, Role, Typing};
pub(super) use sample::sample;
pub(super) use signature::Signature;

pub(super) fn define(table: &mut super::Table) {
    arithmetic::define(table);
    functions::define(table);
    logic::define(table);
    activations::define(table);
    special::define(table);
}
