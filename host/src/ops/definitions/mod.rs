//! The entries of all operators that are not pointwise, by family.

pub(super) mod core;
mod dense;
mod detection;
pub(crate) mod fitting;
mod indexing;
mod indices;
mod linalg;
mod matmul_add;
mod memory;
mod nn;
mod norm;
mod optimizers;
mod polygamma;
mod polynomials;
pub(crate) mod quantized;
mod random;
mod sparse;

use super::{Table, pointwise};

pub(super) fn define(table: &mut Table) {
    core::define(table);
    matmul_add::define(table);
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
    linalg::define(table);
    polygamma::define(table);
    polynomials::define(table);
    quantized::define(table);
}
