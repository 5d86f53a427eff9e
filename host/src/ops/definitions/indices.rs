//! The check of a caller's indices, for [`Plan::checking`](crate::ops::Plan::checking).

use std::ops::Range;

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_plugin::{DType, Reduction, Type};

use crate::ops::program::Builder;
use crate::{Result, Tensor};

/// Refuses an integer tensor that holds a value outside `range`, other than `ignored`.
pub(super) fn check_range(
    index: &Tensor,
    name: &str,
    range: Range<i64>,
    ignored: Option<i64>,
) -> Result<()> {
    if index.numel() == 0 {
        return Ok(());
    }
    let index = &unexpanded(&index.whole_batch()?)?;
    let program = Builder::new(index.device());
    let mut value = program.load(index).cast(Type::I64);
    if let Some(ignored) = ignored.filter(|_| !range.is_empty()) {
        value = value.eq(ignored).select(range.start, value);
    }
    let dims: Dims = (0..index.rank() as i64).collect();
    let extremes = [Reduction::Min, Reduction::Max].map(|extreme| (extreme, value, DType::I64));
    let [least, greatest] = program.reduce_many(extremes, &dims, false)?.map(|x| program.load(&x));
    // Choosing between the two on the device saves a second wait for it.
    let lowest_allowed = ignored.filter(|_| range.is_empty()).unwrap_or(range.start);
    let suspect = program.map(least.lt(lowest_allowed).select(least, greatest), DType::I64)?;
    let suspect = suspect.peek()?[0].to_i64();
    ensure!(
        range.contains(&suspect) || Some(suspect) == ignored,
        "{name} holds {suspect}, which is out of the range {range:?}"
    );
    Ok(())
}

/// A view with extent 1 along the dimensions in which a tensor only repeats itself.
pub(super) fn unexpanded(tensor: &Tensor) -> Result<Tensor> {
    let dims = tensor.shape().iter().zip(tensor.strides());
    let shape: Dims =
        dims.map(|(&extent, &stride)| if stride == 0 { extent.min(1) } else { extent }).collect();
    tensor.as_strided(&shape, tensor.strides(), tensor.offset())
}
