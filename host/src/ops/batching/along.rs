//! Operators that work along dimensions which an argument names. The batch goes in front, and those
//! dimensions move up by one.

use opdock_base::layout::{Dims, axis};

use super::BatchedCall;
use crate::ops::call;
use crate::ops::value::{FromValue, read};
use crate::{DType, Result, Scalar, Tensor, Value};

/// Runs the call with its dimensions, which count in `rank`, shifted. It declines if there are
/// none, which means all to some operators and none to others.
fn shifted(
    call: BatchedCall<'_>,
    rank: usize,
    reveal: impl Fn(&str, &Tensor) -> Result<Tensor>,
) -> Result<Option<Vec<Value>>> {
    let Some(slot) = call.slot(&["dim", "dims"]) else { return Ok(None) };
    let dims = call.args.values[slot].items().iter().filter_map(i64::from_value);
    let dims = dims.map(|dim| Ok(axis(dim, rank)? as i64 + 1)).collect::<Result<Vec<_>>>()?;
    let Some(&first) = dims.first() else { return Ok(None) };
    let mut values = call.arguments(reveal)?;
    values[slot] = if matches!(values[slot], Value::List(_)) { dims.into() } else { first.into() };
    call.run(values)
}

fn first_rank(call: BatchedCall<'_>) -> usize {
    call.tensors().next().map_or(0, Tensor::rank)
}

/// Its tensors have one rank, where a single element counts as a vector.
pub(in crate::ops) fn dims(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let rank = first_rank(call).max(1);
    if call.tensors().any(|tensor| tensor.rank().max(1) != rank) {
        return Ok(None);
    }
    shifted(call, rank, |_, tensor| tensor.padded_to(rank)?.reveal(call.level))
}

pub(in crate::ops) fn stack(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    shifted(call, first_rank(call) + 1, |_, tensor| tensor.reveal(call.level))
}

pub(in crate::ops) fn select_scatter(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    shifted(call, first_rank(call), |_, tensor| tensor.reveal(call.level))
}

/// With one vector of indices for all examples.
fn with_shared_index(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    shifted(call, first_rank(call), |name, tensor| match name {
        "index" => Ok(tensor.clone()),
        _ => tensor.padded_to(1)?.reveal(call.level),
    })
}

/// A vector of indices along `dim`, repeated along the other dimensions of `like`.
fn spread(index: &Tensor, like: &Tensor, dim: i64) -> Result<Tensor> {
    let (along, mut shape) = (like.axis(dim)?, Dims::from_slice(like.shape()));
    let mut line = Dims::from_elem(1, shape.len());
    (line[along], shape[along]) = (index.numel(), index.numel());
    index.to_dtype(DType::I64)?.reshape(&line)?.expand(&shape)
}

pub(in crate::ops) fn index_select(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let (source, dim, index): (&Tensor, i64, &Tensor) = call.args.unpack()?;
    if !index.has_level(call.level) {
        return with_shared_index(call);
    }
    let line = source.padded_to(1)?;
    let picked = line.gather(dim, &spread(index, &line, dim)?)?;
    Ok(Some(vec![if source.rank() == 0 { picked.reshape(&[])? } else { picked }.into()]))
}

pub(in crate::ops) fn index_add(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let (target, dim, index, source, alpha): (&Tensor, i64, &Tensor, &Tensor, Scalar) =
        call.args.unpack()?;
    if !index.has_level(call.level) {
        return with_shared_index(call);
    }
    let scale = alpha.stored_as(target.dtype());
    let source = if scale.to_f64() == 1.0 { source.clone() } else { source.mul(scale)? };
    let source = source.padded_to(1)?;
    let sum: Tensor =
        call!("scatter_add", &target.padded_to(1)?, dim, spread(index, &source, dim)?, source)?;
    let results = vec![Value::from(sum.reshape(target.shape())?)];
    if call.operator.is_in_place() {
        target.copy_(read(&results, 0)?)?;
    }
    Ok(Some(results))
}

/// The example's number is one more index, in front. It declines masks, and a dimension that is
/// skipped before the last index.
pub(in crate::ops) fn index_put(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let (target, mut indices, values, accumulate): (&Tensor, Vec<Option<&Tensor>>, &Tensor, bool) =
        call.args.unpack()?;
    while indices.pop_if(|index| index.is_none()).is_some() {}
    let plain = |index: &&Tensor| matches!(index.dtype(), DType::I32 | DType::I64);
    let indices = indices.into_iter().map(|index| index.filter(plain));
    let Some(indices) = indices.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let (level, rank) = (call.level, indices.iter().map(|index| index.rank()).max().unwrap_or(0));
    let examples =
        Tensor::arange(target.device(), 0, level.size(), 1, DType::I64)?.hide(level, 0)?;
    let reveal = |index: &Tensor| index.padded_to(rank)?.reveal(level);
    let picked = values.padded_to(rank + target.rank() - indices.len())?.reveal(level)?;
    let indices = [&examples].into_iter().chain(indices).map(reveal).collect::<Result<Value>>()?;
    call.run(vec![target.reveal(level)?.into(), indices, picked.into(), accumulate.into()])
}
