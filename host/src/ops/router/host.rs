//! The host route for a whole call: one round trip, in which the operator runs on the host's device.

use std::slice;

use opdock_base::{Decline, Result};
use opdock_exec::{Trip, View, indexed_bytes};

use super::{Route, caller, note};
use crate::ops::value::{map_tensors, read};
use crate::ops::{Args, Operator, OutputMeta};
use crate::{Device, Tensor, Value};

/// How much of its first argument a call touches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Whole,
    /// Only the elements that its second argument names, as `core::gather` does.
    Indexed,
}

fn tensors(values: &[Value]) -> impl Iterator<Item = &Tensor> + Clone {
    values.iter().flat_map(Value::tensors)
}

/// About the bytes that a trip moves for these arguments and results.
pub(super) fn bytes_moved(values: &[Value], metas: &[OutputMeta]) -> usize {
    let arguments = tensors(values).filter(|tensor| tensor.numel() > 0);
    let arguments = arguments.map(|tensor| tensor.as_view().byte_span().len());
    arguments.chain(metas.iter().map(OutputMeta::bytes)).fold(0, usize::saturating_add)
}

/// Makes every `Device` argument name the device on which the call now runs.
pub(super) fn replace_devices(values: &mut [Value], device: &Device) {
    for value in values.iter_mut().filter(|value| matches!(value, Value::Device(_))) {
        *value = device.into();
    }
}

/// Runs a valid call of a built-in operator, whose results are `metas`.
pub(crate) fn call(
    operator: &'static Operator,
    args: Args<'_>,
    (metas, reach): (&[OutputMeta], Reach),
    reason: &Decline,
) -> Result<Vec<Value>> {
    let (Args { device, values, .. }, caller) = (args, &caller());
    let indexed = match reach {
        Reach::Whole => None,
        Reach::Indexed => {
            Some([read::<&Tensor>(values, 0)?, read(values, 1)?].map(Tensor::as_view))
        }
    };
    let others = &values[usize::from(indexed.is_some())..];
    let table_bytes = || indexed.map_or(0, |[table, index]| indexed_bytes(table, index));
    let bytes = || bytes_moved(others, metas).saturating_add(table_bytes());
    let Some(mut trip) = device.flush().leave(caller, reason, bytes)? else {
        return metas.iter().map(|meta| meta.without_data(device, values)).collect();
    };
    let images = mirror(&mut trip, args)?;
    tensors(others).try_for_each(|tensor| trip.fetch(tensor.as_view()))?;
    let rows = indexed.map(|[table, index]| trip.indexed(table, index)).transpose()?;
    rows.iter().flatten().try_for_each(|row| trip.fetch(row))?;

    let results = operator.run(Args { device: device.host()?, values: &images, ..args })?;
    // Results need memory, so they come before anything is written.
    let results = bring_back(&trip, &results, args, &images)?;
    for tensor in operator.mutated(values) {
        trip.write_back(rows.as_deref().unwrap_or(slice::from_ref(tensor.as_view())))?;
    }
    Ok(results)
}

/// Runs a user's code on copies of the arguments. If it succeeds, every copy that it has changed is
/// written back, as the change would have stood had it run on the device.
pub(crate) fn call_custom(
    args: Args<'_>,
    reason: &Decline,
    run: impl FnOnce(Args<'_>) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let (Args { device, values, .. }, caller) = (args, &caller());
    let trip = device.flush().leave(caller, reason, || usize::MAX)?;
    let mut trip = trip.expect("no stand-in allows a trip of that size");
    // The code may use the device itself.
    trip.end_turn();
    let images = mirror(&mut trip, args)?;
    tensors(values).try_for_each(|tensor| trip.fetch(tensor.as_view()))?;

    let writes = || tensors(&images).map(|image| image.storage().writes());
    let before: Vec<u64> = writes().collect();
    let results = run(Args { device: device.host()?, values: &images, ..args })?;
    device.flush();
    let results = bring_back(&trip, &results, args, &images)?;
    for (tensor, (before, after)) in tensors(values).zip(before.into_iter().zip(writes())) {
        if before != after {
            trip.write_back(slice::from_ref(tensor.as_view()))?;
        }
    }
    Ok(results)
}

/// The arguments as the host sees them, with nothing fetched yet.
fn mirror(trip: &mut Trip<'_>, Args { device, values, .. }: Args<'_>) -> Result<Vec<Value>> {
    note(Route::Host);
    let host = device.host()?;
    trip.mirror(tensors(values).map(Tensor::as_view))?;
    let image = |tensor: &Tensor| Ok(Tensor::from_view(host, trip.image(tensor.as_view())?));
    let mut images = map_tensors(values, image)?;
    replace_devices(&mut images, host);
    Ok(images)
}

/// Uploads the results. One that is the image of an argument is that argument again.
fn bring_back(
    trip: &Trip<'_>,
    results: &[Value],
    Args { device, values, .. }: Args<'_>,
    images: &[Value],
) -> Result<Vec<Value>> {
    map_tensors(results, |result| {
        let is_result =
            |image: &Tensor| image.shares_storage(result) && image.layout() == result.layout();
        if let Some((argument, _)) =
            tensors(values).zip(tensors(images)).find(|(_, it)| is_result(it))
        {
            return Ok(argument.clone());
        }
        let dense = if result.layout().is_dense() { result.clone() } else { result.duplicate()? };
        trip.upload_result(dense.as_view()).map(|view: View| Tensor::from_view(device, view))
    })
}
