//! Decides, before anything launches, whether a definition runs on its device or on the host.
//!
//! A driver with the whole core runs every definition. For any other, the definition itself says
//! what it needs: it is run on a stand-in, which declares what the driver does and holds no data.

use std::collections::hash_map::Entry;

use opdock_base::layout::Layout;
use opdock_base::promote::DTypes;
use opdock_base::{Decline, Result};
use rustc_hash::FxHashMap;

use super::{Route, caller, host};
use crate::ops::definitions::core;
use crate::ops::device::Purpose;
use crate::ops::value::map_tensors;
use crate::ops::{Args, MetaFn, OutputMeta};
use crate::{DType, Device, Tensor, Value};

/// The host has faster kernels for whole operators than for their parts. So parts make trips of
/// their own only if the whole call would move this many times their bytes, as when `embedding`
/// reads a few rows of a large table.
const WHOLE_CALL_ADVANTAGE: usize = 4;

/// Why a valid call with these results should take the host route as a whole, if it should.
#[inline]
pub(crate) fn reason_to_leave(
    meta_fn: MetaFn,
    args: Args<'_>,
    metas: &[OutputMeta],
) -> Result<Option<Decline>> {
    let dtypes = core::dtypes_on(args.device);
    let is_covered = |dtype| dtypes.contains(dtype);
    let stays = dtypes == DTypes::ALL
        || args.device.purpose() != Purpose::Application
        || (args.values.iter().flat_map(Value::tensors).map(Tensor::dtype))
            .chain(metas.iter().filter_map(OutputMeta::dtype))
            .all(is_covered);
    if stays { Ok(None) } else { dry_run(meta_fn, args, metas) }
}

#[inline(never)]
fn dry_run(meta_fn: MetaFn, args: Args<'_>, metas: &[OutputMeta]) -> Result<Option<Decline>> {
    let allowance = match args.device.queue().executor().is_strict() {
        true => 0,
        false => host::bytes_moved(args.values, metas) / WHOLE_CALL_ADVANTAGE,
    };
    let device = &*args.device.stand_in()?;
    let values = &without_data(args.values, device)?;
    let plan = meta_fn(Args { device, values, ..args })?;
    let checks_indices = args.device.settings().checks_indices();
    // Every read gives zeros here, so an error says nothing about the real call.
    let run = || {
        let (check, definition) = plan.into_parts();
        _ = check.filter(|_| checks_indices).map(|check| check());
        _ = definition();
    };
    Ok(Route::apart(|| device.queue().executor().estimate(allowance, run)).0)
}

/// The same values on a stand-in, where their tensors share storages as they do now.
fn without_data(values: &[Value], stand_in: &Device) -> Result<Vec<Value>> {
    let mut storages = FxHashMap::default();
    let mut values = map_tensors(values, |tensor| {
        let storage = tensor.storage();
        if let Entry::Vacant(entry) = storages.entry(storage.id()) {
            let layout = Layout::contiguous(&[storage.bytes() as i64])?;
            entry.insert(stand_in.queue().allocate(&caller(), layout, DType::U8)?);
        }
        let view = storages[&storage.id()].reinterpret(tensor.layout().clone(), tensor.dtype());
        Ok(Tensor::from_view(stand_in, view))
    })?;
    host::replace_devices(&mut values, stand_in);
    Ok(values)
}
