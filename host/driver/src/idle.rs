//! Devices that take all work and do none: to compute shapes, or to find routes without running.

use std::sync::Arc;

use opdock_base::{Error, Result};
use opdock_plugin::program::{Opcode, Program};
use opdock_plugin::{
    self as sdk, Context, DeviceInfo, Groups, Kernel, KernelInfo, Options, ProgramInfo, Table,
    driver_table,
};

use crate::claims::Claims;
use crate::device::{Device, declarations};
use crate::handle::Handle;
use crate::plugin::Plugin;
use crate::stream::Stream;

/// The name of the device that [`meta`] opens.
pub const META: &str = "meta";

/// Far beyond any real device, yet small enough that the counters can add such tensors up.
const LARGEST_META_BYTES: usize = 1 << 48;

const SHAPES: Table = driver_table!("meta", Idle: Programs);
const PLAIN: Table = driver_table!("stand-in", Idle: Kernels + Programs);
const COPYING: Table = driver_table!("stand-in", Idle: Kernels + Programs + DeviceCopy);

/// A device that runs every program, and holds no data.
pub fn meta() -> Result<(Device, Stream)> {
    let info = DeviceInfo::new("shapes without data").max_allocation(LARGEST_META_BYTES);
    let programs = ProgramInfo::new(Opcode::ALL).reductions().max_row(usize::MAX);
    let claims = Claims::new(&info, Vec::new(), Some(programs));
    let claims = claims.map_err(|reason| Error::no_device(META, reason))?;
    open(&SHAPES, META, 0, info, Arc::new(claims))
}

/// A device with the name and the very claims of `real`, so that calls take the same routes on
/// both unless the real driver declines.
pub fn stand_in(real: &Device) -> Result<(Device, Stream)> {
    let table = if real.copies() { &COPYING } else { &PLAIN };
    open(table, real.name(), real.index(), real.info().clone(), real.claims().clone())
}

fn open(
    table: &Table,
    name: &str,
    index: usize,
    info: DeviceInfo,
    claims: Arc<Claims>,
) -> Result<(Device, Stream)> {
    let (plugin, kernels) = (Plugin::linked(table)?, claims.kernels().len());
    let handle = Arc::new(Handle::open(*plugin.table(), kernels, name, &Options::default())?);
    // The SDK builds a driver's table of kernels when they are first listed.
    declarations(&handle)?;
    let stream = Stream::new(handle.clone());
    Ok((Device { handle, plugin, index, info, claims }, stream))
}

/// Every buffer reads as zeros. The index that it is opened with is its number of kernels.
struct Idle {
    kernels: usize,
}

impl sdk::Driver for Idle {
    type Buffer = ();

    fn devices() -> sdk::Result<Vec<DeviceInfo>> {
        Ok(Vec::new())
    }

    fn open(kernels: usize, _: &Options) -> sdk::Result<Self> {
        Ok(Self { kernels })
    }

    fn allocate(&self, _: usize) -> sdk::Result<()> {
        Ok(())
    }

    fn upload(&self, (): &(), _: usize, _: &[u8]) -> sdk::Result<()> {
        Ok(())
    }

    fn download(&self, (): &(), _: usize, target: &mut [u8]) -> sdk::Result<()> {
        target.fill(0);
        Ok(())
    }
}

impl sdk::DeviceCopy for Idle {
    fn copy(
        &self,
        _: (&(), usize),
        _: (&(), usize),
        _: usize,
        _: &Context<'_, ()>,
    ) -> sdk::Result<()> {
        Ok(())
    }
}

impl sdk::Kernels for Idle {
    fn kernels(&self) -> Vec<Kernel<Self>> {
        (0..self.kernels).map(|_| Kernel::new(KernelInfo::default(), |_, _| Ok(()))).collect()
    }
}

impl sdk::Programs for Idle {
    type Prepared = ();

    fn programs(&self) -> ProgramInfo {
        ProgramInfo::default()
    }

    fn prepare(&self, _: &Program) -> sdk::Result<()> {
        Ok(())
    }

    fn launch(&self, (): &(), _: Groups<'_, ()>, _: &Context<'_, ()>) -> sdk::Result<()> {
        Ok(())
    }
}
