//! Operators whose own definition takes a batch.

use super::{BatchedCall, unless_batched};
use crate::ops::table::Definition;
use crate::ops::value::map_tensors;
use crate::ops::{Args, OutputMeta, router};
use crate::{Result, Value};

/// For a definition that only makes views, programs and calls of other operators, all of which take
/// batched tensors. One that schedules launches itself would see just the first example.
pub(in crate::ops) fn defined(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let BatchedCall { operator, args, metas, .. } = call;
    let Definition::Planned(meta_fn) = operator.definition else {
        return Ok(None);
    };
    // What has written an argument cannot start again.
    let mutates = operator.mutated(args.values).next().is_some();
    if mutates || operator.draws(args.values) || metas.iter().any(OutputMeta::has_empty_tensor) {
        return Ok(None);
    }
    let run = |values: &[Value]| {
        let (check, definition) = meta_fn(Args { values, ..args })?.into_parts();
        if let Some(check) = check.filter(|_| args.device.settings().checks_indices()) {
            router::unnoted(check)?;
        }
        definition()
    };
    operator.scoped(args.device, || {
        if let Some(results) = unless_batched(run(args.values))? {
            return Ok(Some(results));
        }
        // It may have written a batched argument into a copy of another.
        let levels = crate::ops::vmap::levels(call.tensors())?;
        let repeated = map_tensors(args.values, |it| it.reveal_all(&levels)?.hide_all(&levels))?;
        unless_batched(run(&repeated))
    })
}
