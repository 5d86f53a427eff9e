//! The `_foreach_` forms of pointwise operators: the same list, of whole batches.

use crate::ops::foreach::{List, at_entry};
use crate::ops::pointwise::Revealed;
use crate::ops::router;
use crate::{Result, Value};

#[cold]
pub(in crate::ops) fn call(list: &List<'_>, count: usize) -> Result<Vec<Value>> {
    let (mut terms, mut columns) = (list.terms(), vec![Vec::new(); list.columns.len()]);
    let (mut calls, mut outputs, mut results) = (Vec::new(), Vec::new(), Vec::new());
    for index in 0..count {
        list.load(index, &mut terms);
        let entry = Revealed::new(list.entry, &terms, list.in_place).map_err(at_entry(index))?;
        for (column, operand) in columns.iter_mut().zip(entry.operands) {
            column.extend(operand);
        }
        calls.push(entry.checked);
        outputs.push(Value::Tensor(entry.output));
        results.push(entry.result);
    }
    let columns = columns.into_iter().zip(list.columns);
    let columns: Vec<Value> = columns
        .map(
            |(tensors, &numbers)| if tensors.is_empty() { numbers.clone() } else { tensors.into() },
        )
        .collect();
    let revealed = List { columns: &columns.iter().collect::<Vec<_>>(), ..*list };
    router::guard_writes(outputs.iter().flat_map(Value::tensors), || {
        revealed.run(&calls, &outputs)
    })?;
    Ok(if list.in_place { Vec::new() } else { vec![results.into()] })
}
