//! The reference device: the six core kernels in plain scalar Rust, and the oracle for every other
//! driver. It shares no arithmetic with any of them.
//!
//! Integers are exact. An f32 is held and summed in f64, so that the oracle adds next to no error
//! of its own; [`instruction`] says where it is rounded all the same.

mod buffer;
mod instruction;
mod kernels;
mod passes;
mod program;
#[cfg(test)]
mod tests;
mod walk;
mod word;

use opdock_plugin::program::{Opcode, Program};
use opdock_plugin::{
    Context, DeviceInfo, Driver, Groups, Kernel, Kernels, Options, ProgramInfo, Programs, Result,
    Table, driver_table,
};

use buffer::Buffer;
pub use passes::{Pass, Passes};
pub use program::prologue;

/// The arithmetic of single values, on which the conformance suite builds its error analysis.
pub mod arithmetic {
    pub use super::buffer::{decode, encode};
    pub use super::instruction::{literal, on_floats, operation, total};
    pub use super::word::{combine, identity, sort_order};
}

/// The name of its device.
pub const NAME: &str = "reference";
/// Its table, to link into a program.
pub const DRIVER: Table = driver_table!("reference", Reference: Kernels + Programs);

struct Reference;

impl Driver for Reference {
    type Buffer = Buffer;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("the core kernels in scalar Rust, computed in f64").is_cpu()])
    }

    fn open(_index: usize, _options: &Options) -> Result<Self> {
        Ok(Self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::zeroed(bytes)
    }

    fn upload(&self, buffer: &Buffer, offset: usize, source: &[u8]) -> Result<()> {
        buffer.upload(offset, source);
        Ok(())
    }

    fn download(&self, buffer: &Buffer, offset: usize, target: &mut [u8]) -> Result<()> {
        buffer.download(offset, target);
        Ok(())
    }
}

impl Kernels for Reference {
    fn kernels(&self) -> Vec<Kernel<Self>> {
        kernels::all()
    }
}

impl Programs for Reference {
    type Prepared = Passes;

    fn programs(&self) -> ProgramInfo {
        ProgramInfo::new(Opcode::ALL).reductions().max_row(usize::MAX)
    }

    fn prepare(&self, program: &Program) -> Result<Passes> {
        Ok(Passes::new(program))
    }

    fn launch(
        &self,
        passes: &Passes,
        groups: Groups<'_, Buffer>,
        _context: &Context<'_, Buffer>,
    ) -> Result<()> {
        groups.iter().try_for_each(|group| program::run(passes, &group))
    }
}
