//! Products with int8 weights, which are widened a block at a time and never whole.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use crate::ops::definitions::core::{matmul, wide};
use crate::ops::definitions::nn::blocks::{Block, blocks, scratch};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

/// About the fewest columns in a block. A thinner product leaves a device idle.
const THINNEST: i64 = 64;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_int_mm(Tensor self, Tensor mat2) -> Tensor",
            plan_integers,
            sample_integers,
            Bound::Exact,
        )
        .means("Multiplies matrices of 8-bit integers, and gives the exact sums as i32.");
    let weighted = "_weight_int8pack_mm(Tensor self, Tensor mat2, Tensor scales) -> Tensor";
    table.define(weighted, plan_weighted, sample_weighted, Bound::Sums).means(
        "Multiplies self by the transpose of the int8 weights mat2, each row of which has a scale.",
    );
}

fn plan_integers(args: Args<'_>) -> Result<Plan<'_>> {
    let (rows, weights): (&Tensor, &Tensor) = args.unpack()?;
    DTypes::of(&[DType::I8, DType::U8]).check(rows.dtype(), "self")?;
    let shape = product_shape(rows, weights, 0)?;
    Ok(Plan::new([OutputMeta::new(&shape, DType::I32)?], move || {
        by_blocks(rows, shape[1], None, DType::I32, |block| block.of(weights, [1]))
    }))
}

fn plan_weighted(args: Args<'_>) -> Result<Plan<'_>> {
    let (rows, weights, scales): (&Tensor, &Tensor, &Tensor) = args.unpack()?;
    DTypes::FLOATS.check(rows.dtype(), "self")?;
    let (shape, dtype) = (product_shape(rows, weights, 1)?, rows.dtype());
    ensure!(
        (scales.shape(), scales.dtype()) == (&shape[1..], dtype),
        "scales ({scales:?}) must hold one {dtype} for each row of mat2 ({weights:?})"
    );
    Ok(Plan::new([OutputMeta::new(&shape, dtype)?], move || {
        by_blocks(rows, shape[1], Some(scales), dtype, |block| block.of(weights, [0])?.t())
    }))
}

/// The shape of a product that sums along the dimension `inner` of the weights.
fn product_shape(rows: &Tensor, weights: &Tensor, inner: usize) -> Result<[i64; 2]> {
    DTypes::of(&[DType::I8]).check(weights.dtype(), "mat2")?;
    match (rows.shape(), weights.shape()) {
        (&[count, length], own @ [_, _]) if own[inner] == length => Ok([count, own[1 - inner]]),
        _ => Err(invalid!("self ({rows:?}) cannot multiply mat2 ({weights:?})")),
    }
}

/// `rows [M, K] @ weights [K, N]`, with each column times its scale. `weights` gives a block of
/// their columns.
pub(super) fn by_blocks(
    rows: &Tensor,
    columns: i64,
    scales: Option<&Tensor>,
    dtype: DType,
    weights: impl Fn(&Block) -> Result<Tensor>,
) -> Result<Tensor> {
    let (device, [count, length]) = (rows.device(), [rows.size(0)?, rows.size(1)?]);
    let result = Tensor::empty(device, &[1, count, columns], dtype)?;
    let rows = rows.to_dtype(wide(dtype))?.unsqueeze(0)?;
    for block in blocks(device, &[columns], (length + count).min(scratch(device) / THINNEST)) {
        let sums = matmul(&rows, &weights(&block)?.unsqueeze(0)?)?;
        let p = Builder::new(device);
        let value = match scales {
            Some(scales) => p.load(&sums) * p.load(&block.of(scales, [0])?),
            None => p.load(&sums),
        };
        p.store(&[(value, &block.of(&result, [2])?)])?;
    }
    result.select(0, 0)
}

fn bytes(s: &mut Sampler<'_>, shape: &[i64]) -> Result<Tensor> {
    s.tensor_of(shape, DType::I8, -128.0..128.0)
}

/// `M`, `K` and `N`.
fn sample_extents(s: &mut Sampler<'_>) -> [i64; 3] {
    let shape = s.shape(2..=2);
    [shape[0], shape[1], s.int(1..=(s.size / shape[0].max(shape[1])).max(1))]
}

fn sample_integers(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let [m, k, n] = sample_extents(s);
    Ok(values![s.tensor(&[m, k])?, bytes(s, &[k, n])?])
}

fn sample_weighted(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let [m, k, n] = sample_extents(s);
    Ok(values![s.tensor(&[m, k])?, bytes(s, &[n, k])?, s.tensor_in(&[n], 0.001..0.02)?])
}
