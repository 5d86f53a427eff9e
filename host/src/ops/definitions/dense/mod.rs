//! Reductions, matrix products, distances, and operators that arrange elements anew.

mod contraction;
mod distance;
mod extrema;
mod join;
mod pad;
mod pad_backward;
mod product;
mod range;
mod rearrange;
mod reduce;
mod roll;

pub(super) use self::join::fill_slots;
use crate::ops::Table;

pub(super) fn define(table: &mut Table) {
    reduce::define(table);
    extrema::define(table);
    product::define(table);
    distance::define(table);
    range::define(table);
    join::define(table);
    rearrange::define(table);
    pad::define(table);
    contraction::define(table);
    roll::define(table);
    pad_backward::define(table);
}
