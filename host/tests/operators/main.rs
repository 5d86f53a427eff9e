//! The operators that are defined as composites over the core.

mod attention;
mod calls;
mod dense;
mod detection;
mod footprints;
mod indexing;
mod nn;
mod products;
mod pytorch;
mod random;
mod sparse;
#[allow(dead_code, reason = "these tests need only some of it")]
#[path = "../host/support.rs"]
mod support;
mod windows;
