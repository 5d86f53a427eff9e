//! Matrix products, and convolutions whose weights differ from example to example.

use opdock_base::layout::Dims;

use super::BatchedCall;
use super::leading::fold;
use crate::ops::OutputMeta;
use crate::ops::value::read;
use crate::{Result, Tensor, Value};

/// One broadcasting product. With a shared matrix on either side of a vector, it is a tall one.
pub(in crate::ops) fn matmul(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let ((a, b), level): ((&Tensor, &Tensor), _) = (call.args.unpack()?, call.level);
    let [OutputMeta::Tensor { layout, .. }] = call.metas else { return Ok(None) };
    let product = if !a.has_level(level) && a.rank() <= 2 && b.rank() == 1 {
        b.reveal(level)?.matmul(&a.t()?)?
    } else {
        let b = if b.rank() == 1 { b.unsqueeze(1)? } else { b.clone() };
        let rank = a.rank().max(b.rank());
        let reveal = |factor: &Tensor| match factor.has_level(level) {
            true => factor.padded_to(rank)?.reveal(level),
            false => factor.padded_to(2),
        };
        reveal(a)?.matmul(&reveal(&b)?)?
    };
    Ok(Some(vec![call.split(&product, layout.shape())?.into()]))
}

/// Each example becomes groups of its own in one convolution, or in its backward pass.
pub(in crate::ops) fn grouped(call: BatchedCall<'_>) -> Result<Option<Vec<Value>>> {
    let (Some(groups), size) = (call.slot(&["groups"]), call.level.size()) else { return Ok(None) };
    let mut values = call.arguments(|name, tensor| match name {
        "weight" | "bias" => fold(call, tensor),
        _ => {
            let mut shape = Dims::from_slice(tensor.shape());
            shape[1] *= size;
            tensor.reveal(call.level)?.transpose(0, 1)?.reshape(&shape)
        }
    })?;
    values[groups] = read::<i64>(&values, groups)?.saturating_mul(size).into();
    if let Some(slot) = call.slot(&["bias_sizes"]) {
        values[slot] = Value::None;
    }
    let results = call.operator.call(call.args.device, values, &[])?;
    // The first holds images, and the others are the gradients of the weight and the bias.
    let results = call.metas.iter().zip(results).enumerate().map(|(index, (meta, result))| {
        let OutputMeta::Tensor { layout, .. } = meta else { return Ok(result) };
        let (mut shape, dim) = (Dims::from_slice(layout.shape()), usize::from(index == 0));
        shape.insert(dim, size);
        result.map_tensors(&mut |tensor| tensor.reshape(&shape)?.hide(call.level, dim as i64))
    });
    results.collect::<Result<_>>().map(Some)
}
