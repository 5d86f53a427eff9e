//! How a validation layer gets at a device's launches.

use opdock_base::Attempt;
use opdock_driver::{Claim, Device, Stream};
use opdock_plugin::program::Program;

use crate::storage::{Group, KernelOperands};

/// One launch as the driver is given it. Every operand has its buffer.
#[derive(Clone, Copy)]
pub enum Work<'a, 'g> {
    /// A named kernel.
    Kernel(&'a Claim, &'a KernelOperands<'a>),
    /// A program, over those groups.
    Program(&'a Program, &'a [Group<'g>]),
}

/// Stands between the host and a driver, under the device's lock.
pub trait Checker: Send + Sync {
    /// Calls `launch`, which runs that variant of the work. Before and after, it may read the
    /// operands through `stream`.
    fn launch(
        &self,
        device: &Device,
        work: (Work<'_, '_>, u32),
        stream: &mut Stream,
        launch: &mut dyn FnMut(&mut Stream) -> Attempt,
    ) -> Attempt;
}
