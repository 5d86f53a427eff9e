//! The native route: a driver's kernel for a whole operator.

use std::borrow::Cow;

use opdock_base::{Attempt, Decline, Result};
use opdock_driver::Claim;
use opdock_exec::{Argument, KernelOperands, SizedOutput};

use super::{caller, note};
use crate::ops::value::FromValue;
use crate::ops::{Operator, OutputMeta};
use crate::{DType, Device, Tensor, Value};

/// A value as a kernel is given it. `is_integers` tells an `int[]` from other lists.
pub(crate) fn argument(value: &Value, is_integers: bool) -> Argument<'_> {
    match value {
        Value::None | Value::Device(_) => Argument::Absent,
        Value::Number(number) => Argument::Number(*number),
        Value::Text(text) => Argument::Text(Cow::Borrowed(text)),
        Value::DType(dtype) => Argument::Number(i64::from(dtype.code()).into()),
        Value::MemoryFormat(format) => Argument::Text(format.name().into()),
        Value::Tensor(tensor) => Argument::Tensor(tensor.as_view().clone()),
        Value::List(items) if is_integers => {
            Argument::Integers(items.iter().filter_map(i64::from_value).collect())
        }
        Value::List(items) => Argument::List(items.iter().map(|it| argument(it, false)).collect()),
    }
}

/// All the arguments of a call, as a kernel or a plugin's shape rule is given them.
pub(crate) fn arguments<'a>(operator: &Operator, values: &'a [Value]) -> Vec<Argument<'a>> {
    let declared = operator.schema.arguments.iter();
    declared
        .zip(values)
        .map(|(declared, value)| argument(value, declared.is_integer_list()))
        .collect()
}

/// The driver's kernel for a call, if it declares one. The first tensor's dtype decides.
pub(crate) fn claim<'d>(
    device: &'d Device,
    operator: &Operator,
    values: &[Value],
    metas: &[OutputMeta],
) -> std::result::Result<&'d Claim, Decline> {
    let first = values.iter().flat_map(Value::tensors).map(Tensor::dtype).next();
    let dtype = first.or_else(|| metas.iter().find_map(OutputMeta::dtype));
    let claim =
        device.claim(operator.kernel).filter(|it| dtype.is_some_and(|dtype| it.takes(dtype)));
    claim.ok_or(Decline::NoKernel(operator.name(), dtype.unwrap_or(DType::F32)))
}

/// Declines a call outside the constraints of a kernel that is not pointwise.
pub(crate) fn check_extents(claim: &Claim, values: &[Value]) -> std::result::Result<(), Decline> {
    let tensors = |index: usize| values.get(index).into_iter().flat_map(Value::tensors);
    claim.check_extents(|index| tensors(index).map(Tensor::shape))
}

/// Runs a driver's kernel on a valid call of `operator`, and gives a result for each of `metas`.
///
/// Without `mutates` the kernel only reads its arguments, as when it serves a derived in-place form.
pub(crate) fn run(
    (device, claim): (&Device, &Claim),
    operator: &Operator,
    mutates: bool,
    values: &[Value],
    metas: &[OutputMeta],
) -> Attempt<Vec<Value>> {
    if values.iter().flat_map(Value::tensors).any(|tensor| tensor.device() != device) {
        return Err(Decline::Operands.into());
    }
    check_extents(claim, values)?;
    let executor = device.flush();
    let (mut outputs, mut sized) = (Vec::new(), Vec::new());
    for meta in metas.iter().filter(|meta| !matches!(meta, OutputMeta::Argument(_))) {
        if let OutputMeta::Dynamic { dtype, .. } = *meta {
            sized.push(SizedOutput { index: outputs.len(), dtype, view: None });
        }
        outputs.push(meta.allocate(device, claim.info.strided)?);
    }
    let declared = operator.schema.arguments.iter().enumerate();
    let operands = KernelOperands {
        arguments: arguments(operator, values),
        mutated: declared.filter(|(_, it)| mutates && it.mutated).map(|(index, _)| index).collect(),
        outputs: outputs.iter().map(|output| argument(output, false)).collect(),
    };
    note(executor.run_kernel(&caller(), claim, operands, &mut sized)?);

    let (mut outputs, mut sized) = (outputs.into_iter(), sized.into_iter());
    let results = metas.iter().map(|meta| match *meta {
        OutputMeta::Argument(index) => Ok(values[index].clone()),
        OutputMeta::Dynamic { rank, .. } => {
            outputs.next();
            sized.next().map_or(Ok(Value::None), |output| sized_result(device, output, rank))
        }
        _ => Ok(outputs.next().unwrap_or(Value::None)),
    });
    Ok(results.collect::<Result<_>>()?)
}

/// The tensor that a kernel has sized. If it asked for none, the result is empty.
fn sized_result(device: &Device, output: SizedOutput, rank: usize) -> Result<Value> {
    match output.view {
        Some(view) => Ok(Tensor::from_view(device, view).into()),
        None => Tensor::empty(device, &vec![0; rank], output.dtype).map(Value::Tensor),
    }
}
