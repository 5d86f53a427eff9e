//! The device with a matrix unit: it has only the core kernels, and multiplies only whole tiles.

use opdock_plugin::{Constraint, DeviceInfo, KernelInfo, Options, Result};

/// The depth that its accumulators take.
const DEEPEST: i64 = 4096;

pub(crate) fn device() -> DeviceInfo {
    DeviceInfo::new("no defect, and products of whole tiles only")
}

/// The side of a tile: 64, or the option `faulty.tile`.
pub(crate) fn tile(options: &Options) -> Result<i64> {
    Ok(options.parse::<std::num::NonZeroU8>("faulty.tile")?.map_or(64, |side| side.get().into()))
}

pub(crate) fn kernel(info: KernelInfo, tile: i64) -> Option<KernelInfo> {
    let constraints = [
        Constraint::on(0, 1).multiple_of(tile),
        Constraint::on(0, 2).multiple_of(tile).at_most(DEEPEST),
        Constraint::on(1, 2).multiple_of(tile),
    ];
    match &*info.name {
        name if name.starts_with("core::matmul") => Some(info.constraints(&constraints)),
        name => name.starts_with("core::").then_some(info),
    }
}
