//! The limit on the size of a result.

use opdock_base::ensure;

use super::memory;
use super::read::Call;
use crate::{Device, Result, Tensor, Value};

/// The most elements in one result: a tensor, or all the tensors of a list.
const MAX_ELEMENTS: i64 = 1 << 26;

/// Refuses a call whose results would be over the limit, by a dry run on the device `meta`.
pub(super) fn check_ahead(call: &Call<'_>, device: &Device, storages: &[Tensor]) -> Result<()> {
    let meta = device.meta()?;
    let storages = storages.iter().map(|own| Tensor::empty(meta, own.shape(), own.dtype()));
    let storages = storages.collect::<Result<Vec<_>>>()?;
    // The real run reports a mistake, in words that name the real device.
    let Ok((operator, arguments)) = call.arguments(meta, &storages) else { return Ok(()) };
    memory::check_parts(operator, &arguments)?;
    match operator.call(meta, Vec::new(), &arguments) {
        Ok(results) => check_results(&results),
        // The results' sizes may depend on the data, and then the arguments' have to stand for them.
        Err(_) => arguments.iter().try_for_each(|(name, value)| check(name, value)),
    }
}

pub(super) fn check_results(results: &[Value]) -> Result<()> {
    results.iter().try_for_each(|result| check("the result", result))
}

fn check(name: &str, value: &Value) -> Result<()> {
    let elements = value.tensors().map(Tensor::numel).fold(0, i64::saturating_add);
    ensure!(
        elements <= MAX_ELEMENTS,
        "{name} has {elements} elements, which is over the limit of {MAX_ELEMENTS}"
    );
    Ok(())
}
