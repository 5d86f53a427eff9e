//! The devices with a matrix unit: they have only the core kernels, and multiply only whole tiles.

use opdock_plugin::{Constraint, DeviceInfo, Error, KernelInfo, Options, Result};

use crate::call::Call;

/// The depth that its accumulators take.
const DEEPEST: i64 = 4096;

pub(crate) fn device() -> DeviceInfo {
    DeviceInfo::new("no defect, and products of whole tiles only")
}

pub(crate) fn undeclared() -> DeviceInfo {
    DeviceInfo::new("no defect, and it declines products that are not of whole tiles")
}

/// The side of a tile: 64, or the option `faulty.tile`.
pub(crate) fn tile(options: &Options) -> Result<i64> {
    Ok(options.parse::<std::num::NonZeroU8>("faulty.tile")?.map_or(64, |side| side.get().into()))
}

/// The kernel, if it is of the core, with that tile declared.
pub(crate) fn kernel(info: KernelInfo, tile: Option<i64>) -> Option<KernelInfo> {
    match tile.filter(|_| info.name.starts_with("core::matmul")) {
        Some(tile) => Some(info.constraints(&[
            Constraint::on(0, 1).multiple_of(tile),
            Constraint::on(0, 2).multiple_of(tile).at_most(DEEPEST),
            Constraint::on(1, 2).multiple_of(tile),
        ])),
        None => info.name.starts_with("core::").then_some(info),
    }
}

/// Declines a product that is not of whole tiles.
pub(crate) fn admit(call: &Call, tile: i64) -> Result<()> {
    let is_whole = [call[0].shape[1], call[0].row(), call[1].row()].iter().all(|it| it % tile == 0);
    if is_whole { Ok(()) } else { Err(Error::declined("it multiplies only whole tiles")) }
}
