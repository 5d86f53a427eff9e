//! Operators whose own definition takes a batch.

use super::{Call, unless_batched};
use crate::ops::table::Definition;
use crate::ops::{Args, Spec};
use crate::value::map_tensors;
use crate::{Result, Value, router};

/// For a definition that only makes views, programs and calls of other operators, all of which take
/// batched tensors. One that schedules launches itself would see just the first example.
pub(in crate::ops) fn defined(call: Call<'_>) -> Result<Option<Vec<Value>>> {
    let Call { operator, args, specs, .. } = call;
    let Definition::Planned(rule) = operator.definition else {
        return Ok(None);
    };
    // What has written an argument cannot start again.
    let mutates = operator.mutated(args.values).next().is_some();
    if mutates || operator.draws(args.values) || specs.iter().any(Spec::has_empty_tensor) {
        return Ok(None);
    }
    let run = |values: &[Value]| {
        let (check, definition) = rule(Args { values, ..args })?.into_parts();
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
