//! Products with 8-bit integers, and the rounding that prepares a model for them.

mod fake;
mod products;

use crate::ops::Table;

pub(super) fn define(table: &mut Table) {
    products::define(table);
    fake::define(table);
}
