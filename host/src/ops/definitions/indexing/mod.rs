//! The operators whose data decides which elements move: gathers, scatters, scans, sorts and searches.
//!
//! Each stays on a device that has the core, and reads back only sizes and flags.

mod advanced;
mod buckets;
mod counts;
pub(super) mod draw;
mod gather;
pub(super) mod lines;
pub(super) mod masks;
mod order;
mod positions;
mod scan;
mod scatter;
mod search;
pub(super) mod selection;
mod sort;
mod unique;
pub(super) mod update;

use crate::ops::Table;

pub(super) fn define(table: &mut Table) {
    gather::define(table);
    scatter::define(table);
    advanced::define(table);
    masks::define(table);
    scan::define(table);
    sort::define(table);
    unique::define(table);
    search::define(table);
    buckets::define(table);
    order::define(table);
    counts::define(table);
    positions::define(table);
}
