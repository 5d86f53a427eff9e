//! Factorizations of batches of matrices, and what they solve.
//!
//! The algorithms work on stacks `[B, rows, columns]` of f32 or f64. They leave most arithmetic to
//! matrix products, take a few launches for each column, and read nothing back but a failure.

mod cholesky;
mod eigh;
mod householder;
mod lu;
mod pivoting;
mod qr;
mod samples;
mod solve;
mod stacks;
mod triangular;
mod tridiagonal;

use crate::ops::Table;

pub(super) fn define(table: &mut Table) {
    triangular::define(table);
    cholesky::define(table);
    lu::define(table);
    solve::define(table);
    qr::define(table);
    eigh::define(table);
}
