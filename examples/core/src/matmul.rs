//! `core::matmul(a [B, M, K], b [B, K, N]) -> [B, M, N]`, and the optional
//! `core::matmul_add(a, b, addend?, out)`, which adds to the product before it is rounded.

use half::{bf16, f16};
use opdock_plugin::{DType, Result, Tensor};

use crate::element::{Element, Number, for_dtype};
use crate::memory::{Memory, read, write};
use crate::positions::Positions;
use crate::{Call, unsupported};

/// The rows of `b` in one pass. They stay in the cache while every row of `a` uses them, and
/// summing each pass on its own keeps a long sum accurate.
const DEPTH: usize = 128;

pub(crate) fn matmul(call: &Call<'_>) -> Result<()> {
    for_dtype!(call.arguments.tensor(0)?.dtype, rounded(call))
}

pub(crate) fn matmul_add(call: &Call<'_>) -> Result<()> {
    match call.arguments.tensor(0)?.dtype {
        DType::F16 => added::<f16, f32>(call),
        DType::BF16 => added::<bf16, f32>(call),
        DType::F32 => added::<f32, f32>(call),
        DType::F64 => added::<f64, f64>(call),
        other => Err(unsupported(other)),
    }
}

fn rounded<E: Element>(call: &Call<'_>) -> Result<()> {
    write(&call.outputs.tensor(0)?, products::<E>(call)?.into_iter().map(E::narrow))
}

/// The addend and `out` each hold either `E`, as the factors do, or `W`, as the sums do.
fn added<E: Element<Wide = W>, W: Number>(call: &Call<'_>) -> Result<()> {
    let (mut sums, out) = (products::<E>(call)?, call.arguments.tensor(3)?);
    let is_wide = |tensor: &Tensor<'_, Memory>| tensor.dtype.size() == size_of::<W>();
    // The addend may be `out` itself, so it is read first.
    if let Some(addend) = call.arguments.optional_tensor(2)? {
        let terms = match is_wide(&addend) {
            true => read(&addend)?,
            false => read(&addend)?.into_iter().map(E::widen).collect(),
        };
        add_scaled(&mut sums, W::ONE, &terms);
    }
    let places = Positions::new(out.offset, out.shape, out.strides).map(|at| at as usize).zip(sums);
    match is_wide(&out) {
        true => out.buffer.access(|all| places.for_each(|(at, sum)| all[at] = sum)),
        false => out.buffer.access(|all| places.for_each(|(at, sum)| all[at] = E::narrow(sum))),
    }
}

/// The unrounded products of the first two arguments, in row-major order.
fn products<E: Element>(call: &Call<'_>) -> Result<Vec<E::Wide>> {
    let (a, b) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let [batches, m, k] = <[i64; 3]>::try_from(a.shape)?.map(|extent| extent as usize);
    let n = b.shape[2] as usize;
    let mut products = vec![E::Wide::ZERO; batches * m * n];
    for (batch, product) in (0..).zip(products.chunks_exact_mut(m * n)) {
        multiply(&matrix::<E>(&a, batch)?, &matrix::<E>(&b, batch)?, product, k, n);
    }
    Ok(products)
}

/// One matrix of a batch, widened and in row-major order.
fn matrix<E: Element>(tensor: &Tensor<'_, Memory>, batch: i64) -> Result<Vec<E::Wide>> {
    let offset = tensor.offset + batch * tensor.strides[0];
    let positions = Positions::new(offset, &tensor.shape[1..], &tensor.strides[1..]);
    Ok(tensor.buffer.collect(positions)?.into_iter().map(E::widen).collect())
}

/// Adds `a · b` to `product`. The innermost loop runs along rows, so that it can be vectorized.
fn multiply<T: Number>(a: &[T], b: &[T], product: &mut [T], k: usize, n: usize) {
    let mut partial = vec![T::ZERO; n];
    for (first, b_rows) in (0..k).step_by(DEPTH).zip(b.chunks(DEPTH * n)) {
        for (a_row, product_row) in a.chunks_exact(k).zip(product.chunks_exact_mut(n)) {
            partial.fill(T::ZERO);
            for (&factor, b_row) in a_row[first..].iter().zip(b_rows.chunks_exact(n)) {
                add_scaled(&mut partial, factor, b_row);
            }
            add_scaled(product_row, T::ONE, &partial);
        }
    }
}

fn add_scaled<T: Number>(sums: &mut [T], factor: T, row: &[T]) {
    for (sum, &value) in sums.iter_mut().zip(row) {
        *sum = sum.plus(factor.times(value));
    }
}
