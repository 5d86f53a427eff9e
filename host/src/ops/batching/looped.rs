//! Loop and stack: what vmap means, and what it does where no rule applies.

use opdock_base::{ensure, invalid};

use crate::ops::value::map_tensors;
use crate::ops::vmap::{Level, Randomness};
use crate::ops::{Args, Operator, router};
use crate::{Result, Tensor, Value};

/// Calls the operator for each example of one level.
pub(super) fn call(
    operator: &'static Operator,
    Args { device, values, .. }: Args<'_>,
    level: &Level,
) -> Result<Vec<Value>> {
    let first_stream = *device.settings().random.lock();
    let example = |index| {
        if level.randomness() == Randomness::Same {
            *device.settings().random.lock() = first_stream;
        }
        let arguments = map_tensors(values, |tensor| match tensor.has_level(level) {
            true => tensor.reveal(level)?.select(0, index),
            false => Ok(tensor.clone()),
        });
        let close = |open: &mut Vec<Level>| open.retain(|other| other != level);
        router::with_open_levels(close, || operator.call(device, arguments?, &[]))
    };
    operator.scoped(device, || {
        device.settings().observer.get().inspect(|observer| observer.note_loop());
        undone_on_failure(operator, values, || {
            let examples = (0..level.size()).map(example).collect::<Result<Vec<_>>>()?;
            let rows: Vec<&[Value]> = examples.iter().map(Vec::as_slice).collect();
            stack(&rows, level, &operator.mutated(values).collect::<Vec<_>>())
        })
    })
}

/// Runs an update in many steps, and if one fails puts back what the call mutates.
pub(crate) fn undone_on_failure<T>(
    operator: &Operator,
    values: &[Value],
    update: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let saved = operator.mutated(values).map(Tensor::duplicate).collect::<Result<Vec<_>>>()?;
    update().or_else(|error| {
        operator.mutated(values).zip(&saved).try_for_each(|(target, saved)| target.copy_(saved))?;
        Err(error)
    })
}

/// Joins the examples' results. One that is a mutated argument stays that.
fn stack(rows: &[&[Value]], level: &Level, mutated: &[&Tensor]) -> Result<Vec<Value>> {
    let count = rows[0].len();
    ensure!(rows.iter().all(|row| row.len() == count), "its lists differ in length over the batch");
    let column = |at: usize| match &rows[0][at] {
        Value::List(_) => {
            let lists: Vec<&[Value]> = rows.iter().map(|row| row[at].items()).collect();
            stack(&lists, level, mutated).map(Value::List)
        }
        Value::Tensor(first) => {
            if let Some(&target) = mutated.iter().find(|target| target.shares_storage(first)) {
                return Ok(target.into());
            }
            let parts: Vec<Tensor> =
                rows.iter().flat_map(|row| row[at].tensors()).cloned().collect();
            if let Some(other) = parts.iter().find(|part| part.shape() != first.shape()) {
                let (first, other) = (first.shape(), other.shape());
                return Err(invalid!(
                    "the size of a result varies over the batch: {first:?}, {other:?}"
                ));
            }
            Tensor::stack(&parts, 0)?.hide(level, 0).map(Value::Tensor)
        }
        other => Ok(other.clone()),
    };
    (0..count).map(column).collect()
}
