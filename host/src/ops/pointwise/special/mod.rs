//! Special functions, as expressions.
//!
//! A program has no loop and no branch. So each function evaluates every method that some argument
//! needs, to a length that suffices for the type, and then selects. None needs f64 for f32.

mod bessel;
mod chebyshev;
mod coefficients;
pub(in crate::ops) mod gamma;
mod incomplete_gamma;
mod normal;
pub(in crate::ops) mod series;

use crate::ops::Table;

pub(super) fn define(table: &mut Table) {
    gamma::define(table);
    incomplete_gamma::define(table);
    normal::define(table);
    bessel::define(table);
    chebyshev::define(table);
}
