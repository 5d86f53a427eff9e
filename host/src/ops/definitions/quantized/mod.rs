//! Products with integers of 8 and 4 bits, and the rounding that prepares a model for them.

mod fake;
pub(crate) mod int4;
mod products;

use crate::ops::Table;

pub(super) fn define(table: &mut Table) {
    products::define(table);
    int4::define(table);
    fake::define(table);
}
