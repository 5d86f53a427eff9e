//! A driver with exactly the six core kernels, on which every operator stays on the device.
//!
//! | Kernel | File |
//! | --- | --- |
//! | programs | [`program`], with [`instruction`] and [`reduction`] |
//! | `core::matmul`, and the optional `core::matmul_add` | [`matmul`] |
//! | `core::gather`, `core::scatter` | [`indexing`] |
//! | `core::scan` | [`scan`] |
//! | `core::sort` | [`sort`] |
//!
//! It is written to be read and copied: one thread, safe code, and each type computed in its own
//! precision. The host has validated every operand, so nothing here checks a shape.

mod element;
mod indexing;
mod instruction;
mod matmul;
mod memory;
mod positions;
mod program;
mod reduction;
mod scan;
mod sort;

use opdock_plugin::program::{Opcode, Program};
use opdock_plugin::{
    Context, DType, DeviceInfo, Driver, Error, Groups, Kernel, KernelCall, KernelInfo, Kernels,
    Options, ProgramInfo, Programs, Result, export_driver,
};

use memory::Memory;
use program::Prepared;

export_driver!("core", Core: Kernels + Programs);

type Call<'a> = KernelCall<'a, Memory>;

struct Core;

impl Driver for Core {
    type Buffer = Memory;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("the six core kernels, on one host thread").is_cpu()])
    }

    fn open(_index: usize, _options: &Options) -> Result<Self> {
        Ok(Self)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        Memory::allocate(bytes)
    }

    fn upload(&self, buffer: &Memory, offset: usize, source: &[u8]) -> Result<()> {
        buffer.access(|bytes| bytes[offset..][..source.len()].copy_from_slice(source))
    }

    fn download(&self, buffer: &Memory, offset: usize, target: &mut [u8]) -> Result<()> {
        buffer.access(|bytes| target.copy_from_slice(&bytes[offset..][..target.len()]))
    }
}

impl Kernels for Core {
    fn kernels(&self) -> Vec<Kernel<Self>> {
        use DType::{BF16, F16, F32, F64, I32, I64};
        let kernel = |name: &str, dtypes: &[DType], run: fn(&Call<'_>) -> Result<()>| {
            Kernel::new(KernelInfo::new(name, dtypes).strided(), move |_, call| run(call))
        };
        let wide = &[I32, I64, F32, F64];
        vec![
            kernel("core::matmul", &[I32, I64, F16, BF16, F32, F64], matmul::matmul),
            kernel("core::matmul_add", &[F16, BF16, F32, F64], matmul::matmul_add),
            kernel("core::gather", DType::ALL, indexing::gather),
            kernel("core::scatter", DType::ALL, indexing::scatter),
            kernel("core::scan", wide, scan::scan),
            kernel("core::sort", wide, sort::sort),
        ]
    }
}

impl Programs for Core {
    type Prepared = Prepared;

    fn programs(&self) -> ProgramInfo {
        ProgramInfo::new(Opcode::ALL).reductions().never_contracts().max_row(program::MAX_ROW)
    }

    fn prepare(&self, program: &Program) -> Result<Prepared> {
        program::prepare(program)
    }

    fn launch(
        &self,
        program: &Prepared,
        groups: Groups<'_, Memory>,
        _context: &Context<'_, Memory>,
    ) -> Result<()> {
        // Once something may have been written, it is too late to decline.
        groups.iter().try_for_each(|group| program::run(program, &group)).map_err(Error::failed)
    }
}

/// The answer to a code that a later release of the SDK adds.
fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::declined(format!("{what} is not supported"))
}
