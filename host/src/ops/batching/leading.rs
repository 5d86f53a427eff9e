//! Operators that already treat their leading dimensions as independent examples.

use opdock_base::layout::Dims;

use super::BatchedCall;
use crate::{Result, Tensor, Value};

/// Its first tensor may have any number of them. It declines if another is batched.
pub(in crate::ops) fn first(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    if call.tensors().skip(1).any(|tensor| tensor.has_level(call.level)) {
        return Ok(None);
    }
    let mut values = call.arguments(|_, tensor| match tensor.has_level(call.level) {
        true => tensor.reveal(call.level),
        false => Ok(tensor.clone()),
    })?;
    // A format is for one rank. The result gets its strides afterwards.
    if let Some(slot) = call.slot(&["memory_format"]) {
        values[slot] = crate::MemoryFormat::Contiguous.into();
    }
    call.run(values)
}

/// The leading dimensions of all its tensors broadcast.
pub(in crate::ops) fn broadcast(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let rank = call.tensors().map(Tensor::rank).max().unwrap_or(0);
    call.run(call.arguments(|_, tensor| tensor.padded_to(rank)?.reveal(call.level))?)
}

pub(in crate::ops) fn repeat(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let (tile, mut repeats): (&Tensor, Dims) = call.args.unpack()?;
    let tiles = tile.padded_to(repeats.len())?.reveal(call.level)?;
    repeats.insert(0, 1);
    call.run(vec![tiles.into(), repeats[..].into()])
}

/// Merges the batch with the first dimension of a tensor, which has one.
pub(super) fn fold(call: BatchedCall<'_>, tensor: &Tensor) -> Result<Tensor> {
    let mut shape = Dims::from_slice(tensor.shape());
    shape[0] *= call.level.size();
    tensor.reveal(call.level)?.reshape(&shape)
}

/// All its tensors share their first dimension, but for a weight and a bias. It declines if one of
/// those is batched.
pub(in crate::ops) fn folded(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    const SHARED: [&str; 2] = ["weight", "bias"];
    let shared = SHARED.iter().filter_map(|name| call.slot(&[name]));
    if shared.flat_map(|slot| call.args.values[slot].tensors()).any(|it| it.has_level(call.level)) {
        return Ok(None);
    }
    call.run(call.arguments(|name, tensor| match SHARED.contains(&name) {
        true => Ok(tensor.clone()),
        false => fold(call, tensor),
    })?)
}
