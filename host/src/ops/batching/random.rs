//! Random operators under vmap, as each open call of vmap has chosen.

use opdock_base::layout::Dims;
use opdock_base::{Error, Result};

use super::looped;
use crate::ops::router::with_open_levels;
use crate::ops::value::{map_tensors, read};
use crate::ops::vmap::{self, Level, Randomness};
use crate::ops::{Args, Operator};
use crate::{Tensor, Value};

/// Runs a call that draws random numbers within the `open` levels.
///
/// Left alone, a call draws for each example of the levels that its tensors have, and once for all
/// examples of the others. This deals with one level at which that is not what was chosen, and the
/// calls that it makes deal with the rest.
#[cold]
pub(in crate::ops) fn call(
    operator: &'static Operator,
    args: Args<'_>,
    open: &[Level],
) -> Result<Vec<Value>> {
    let Args { device, values, .. } = args;
    let own = vmap::levels(values.iter().flat_map(Value::tensors))?;
    if open.iter().any(|level| level.randomness() == Randomness::Error && !own.contains(level)) {
        return Err(Error::batched(format!(
            "{} would give every example the same random numbers; choose a Randomness with vmap_with",
            operator.name()
        )));
    }
    let is_unmet = |level: &&Level| own.contains(level) == (level.randomness() == Randomness::Same);
    let Some(level) = open.iter().rfind(is_unmet) else {
        return with_open_levels(Vec::clear, || operator.call(device, values.to_vec(), &[]));
    };
    let size = operator.schema.arguments.iter().position(|argument| argument.name == "size");
    let has_tensors = values.iter().flat_map(Value::tensors).next().is_some();
    match (level.randomness(), size) {
        (Randomness::Different, _) if has_tensors => {
            operator
                .mutated(values)
                .try_for_each(|it| it.check_holds(std::slice::from_ref(level)))?;
            let repeat = |tensor: &Tensor| tensor.reveal(level)?.hide(level, 0);
            operator.call(device, map_tensors(values, repeat)?, &[])
        }
        (Randomness::Different, Some(size)) => {
            let (mut values, shape) = (values.to_vec(), read::<Dims>(values, size)?);
            values[size] = [level.size()].into_iter().chain(shape).collect();
            let close = |open: &mut Vec<Level>| open.retain(|other| other != level);
            let results = with_open_levels(close, || operator.call(device, values, &[]))?;
            map_tensors(&results, |result| result.hide(level, 0))
        }
        _ => looped::call(operator, args, level),
    }
}
