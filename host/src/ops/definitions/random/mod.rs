//! Random numbers. An element's value depends only on the seed, the number of the call and the
//! element's row-major index, so neither the device nor the strides have a say in it.

mod choice;
mod distribution;
mod fill;
mod grid;
mod mask;
mod philox;
mod rejection;

use crate::ops::Table;

pub(super) use mask::dropout_factor;

pub(super) fn define(table: &mut Table) {
    fill::define(table);
    mask::define(table);
    choice::define(table);
    rejection::define(table);
}
