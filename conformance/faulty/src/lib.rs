//! The proof of the conformance suite: a driver that is wrong in a different way on each device.
//!
//! | Device | What it is | The suite must |
//! | --- | --- | --- |
//! | `faulty:0` | the base: the CPU driver, and a few plain kernels | pass it |
//! | `faulty:1` | different from the base in every way that is allowed | pass it |
//! | `faulty:2` | the core kernels alone, with products of whole tiles of 64 | pass it |
//! | `faulty:3` | the same, but it declares no tiles and declines other products | pass it, as partial |
//! | `faulty:4` and on | the base with one of [`defects`] | fail it, and name the kernel |
//!
//! `opdock --plugin libopdock_faulty.so devices` lists them, and `prove-suite` runs them all.

mod abilities;
mod attention;
mod call;
mod contraction;
mod cpu;
mod defects;
mod device;
mod group;
mod kernels;
mod legal;
mod queue;
mod rms_norm;
mod rotary;
mod rows;
mod softmax;
mod tiled;
mod view;
mod writer;

pub use defects::{Defect, Kind, defects};

/// The index of the device that has no defect.
pub const BASE: usize = 0;
/// The index of the device that takes every liberty.
pub const LEGAL: usize = 1;
/// The index of the device that multiplies only whole tiles.
pub const TILED: usize = 2;
/// The index of the device that does so too, and does not declare it.
pub const UNDECLARED: usize = 3;

opdock_plugin::export_driver!(
    "faulty",
    device::Faulty: Synchronize + DeviceCopy + Kernels + Programs + Events + PinnedMemory + FreeMemory
);
