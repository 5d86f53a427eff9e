//! Matrix products. The general ones come down to `addmm`, `mm` and `bmm`, so that a driver's
//! kernel for one of those serves them too.

use opdock_base::layout::{Dims, broadcast};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use crate::ops::batching::{defined, leading, products};
use crate::ops::definitions::core::{self, wide};
use crate::ops::foreach::{at_entry, list_length};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{DType, Result, Scalar, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "mm(Tensor self, Tensor mat2) -> Tensor",
            |args| plan_product(args, 2),
            |s| Ok(sample_factors(s, &[])?.map(Value::from).into()),
            Bound::Sums,
        )
        .means("Multiplies two matrices.")
        .batched(&[products::matmul]);
    table
        .define(
            "bmm(Tensor self, Tensor mat2) -> Tensor",
            |args| plan_product(args, 3),
            |s| Ok(sample_batched(s)?.map(Value::from).into()),
            Bound::Sums,
        )
        .means("Multiplies two batches of matrices, pair by pair.")
        .batched(&[products::matmul]);
    table
        .define(
            "addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
            |args| plan_added(args, 2, ["mat1", "mat2"]),
            |s| sample_factors(s, &[]).and_then(|factors| sample_added(s, factors)),
            Bound::Sums,
        )
        .means("Computes beta * self + alpha * (mat1 @ mat2).")
        .batched(&[defined]);
    table
        .define(
            "baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
            |args| plan_added(args, 3, ["batch1", "batch2"]),
            |s| sample_batched(s).and_then(|factors| sample_added(s, factors)),
            Bound::Sums,
        )
        .means("Computes beta * self + alpha * (batch1 @ batch2) for each matrix of a batch.")
        .batched(&[defined]);
    table
        .define(
            "_foreach_mm(Tensor[] self, Tensor[] mat2) -> Tensor[]",
            plan_list,
            sample_list,
            Bound::Sums,
        )
        .batched(&[defined]);
    table
        .define(
            "matmul(Tensor self, Tensor other) -> Tensor",
            plan_matmul,
            sample_matmul,
            Bound::Sums,
        )
        .means(
            "Multiplies vectors, matrices or batches of them, and broadcasts the batch \
             dimensions.",
        )
        .batched(&[products::matmul]);
    table
        .define(
            "linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
            plan_linear,
            sample_linear,
            Bound::Sums,
        )
        .means("Applies a fully connected layer: input times the transpose of weight, plus bias.")
        .batched(&[leading::first, defined]);
}

/// The shape of a broadcasting product, in which a vector loses its dimension.
pub(super) fn product_shape(a: &Tensor, b: &Tensor, [left, right]: [&str; 2]) -> Result<Dims> {
    if a.numel() > 0 && b.numel() > 0 {
        DTypes::NUMBERS.check(a.dtype(), left)?;
    }
    check_one_dtype(a, b, [left, right])?;
    let mismatch = || invalid!("{left} ({a:?}) cannot multiply {right} ({b:?})");
    let ((a_batch, a_matrix), (b_batch, b_matrix)) = (split_batch(a), split_batch(b));
    match (a_matrix, b_matrix) {
        ([rows @ .., inner], [b_inner, columns @ ..]) if inner == b_inner => {
            let batch = broadcast(a_batch, b_batch).map_err(|_| mismatch())?;
            Ok(batch.iter().chain(rows).chain(columns).copied().collect())
        }
        _ => Err(mismatch()),
    }
}

fn check_one_dtype(a: &Tensor, b: &Tensor, [left, right]: [&str; 2]) -> Result<()> {
    ensure!(a.dtype() == b.dtype(), "{left} ({a:?}) and {right} ({b:?}) must have one dtype");
    Ok(())
}

/// The leading extents, and the last two.
pub(super) fn split_batch(tensor: &Tensor) -> (&[i64], &[i64]) {
    tensor.shape().split_at(tensor.rank().saturating_sub(2))
}

/// The shape of a product of two tensors of that rank, which do not broadcast.
pub(super) fn exact_shape(a: &Tensor, b: &Tensor, rank: usize, names: [&str; 2]) -> Result<Dims> {
    for (tensor, name) in [a, b].into_iter().zip(names) {
        ensure!(tensor.rank() == rank, "{name} ({tensor:?}) must have rank {rank}");
    }
    let [left, right] = names;
    ensure!(
        split_batch(a).0 == split_batch(b).0,
        "{left} ({a:?}) and {right} ({b:?}) differ in the size of their batch"
    );
    product_shape(a, b, names)
}

fn check_addend(addend: &Tensor, name: &str, factor: &Tensor, shape: &[i64]) -> Result<()> {
    ensure!(
        addend.dtype() == factor.dtype() && addend.layout().expand(shape).is_ok(),
        "{name} ({addend:?}) cannot be added to a product of {} {shape:?}",
        factor.dtype()
    );
    Ok(())
}

/// Checks the addend and the scales of `(self, a, b, beta, alpha)`, given the product's shape.
pub(super) fn check_added(args: Args<'_>, shape: &[i64]) -> Result<()> {
    let (addend, a, b, beta, alpha): (&Tensor, &Tensor, &Tensor, Scalar, Scalar) = args.unpack()?;
    if a.dtype().is_integer() && a.numel() > 0 && b.numel() > 0 {
        beta.check_fits(a.dtype(), "beta")?;
        alpha.check_fits(a.dtype(), "alpha")?;
    }
    check_addend(addend, "self", a, shape)
}

fn plan_product(args: Args<'_>, rank: usize) -> Result<Plan<'_>> {
    let (a, b): (&Tensor, &Tensor) = args.unpack()?;
    let shape = exact_shape(a, b, rank, ["self", "mat2"])?;
    Ok(Plan::new([OutputMeta::new(&shape, a.dtype())?], move || match rank {
        2 => core::matmul(&a.unsqueeze(0)?, &b.unsqueeze(0)?)?.view(&shape),
        _ => core::matmul(a, b),
    }))
}

fn plan_added<'a>(args: Args<'a>, rank: usize, names: [&str; 2]) -> Result<Plan<'a>> {
    let (addend, a, b, beta, alpha): (&Tensor, &Tensor, &Tensor, Scalar, Scalar) = args.unpack()?;
    let (shape, dtype) = (exact_shape(a, b, rank, names)?, a.dtype());
    check_added(args, &shape)?;
    let [beta, alpha] = [beta, alpha].map(|scale| scale.stored_as(wide(dtype)));
    Ok(Plan::new([OutputMeta::new(&shape, dtype)?], move || {
        // As in BLAS, a term whose scale is 0 is not read, so a NaN in it is ignored.
        let (adds, multiplies) = (beta.to_bool(), a.size(-1)? > 0 && (alpha.to_bool() || rank > 2));
        let scales = multiplies && alpha.to_f64() != 1.0;
        let is_half = dtype.is_float() && dtype.is_narrow();
        let batch = |factor: &Tensor| factor.padded_to(3);
        let program = Builder::new(args.device);
        if multiplies && adds && !scales && (is_half || core::has_matmul_add(args.device, dtype)) {
            let scaled = (beta.to_f64() != 1.0)
                .then(|| {
                    program
                        .map(program.load(addend) * beta, if is_half { DType::F32 } else { dtype })
                })
                .transpose()?;
            let addend = scaled.as_ref().unwrap_or(addend);
            return core::matmul_add(&batch(a)?, &batch(b)?, Some(addend), dtype)?.view(&shape);
        }
        let product: Tensor = match (multiplies, rank) {
            (false, _) => Tensor::zeros(args.device, &shape, dtype)?,
            // A product that is scaled down may well be too large for f16 before that.
            _ if scales && is_half => {
                core::matmul_add(&batch(a)?, &batch(b)?, None, DType::F32)?.view(&shape)?
            }
            (true, 2) => call!("mm", a, b)?,
            (true, _) => call!("bmm", a, b)?,
        };
        if !adds && !scales {
            return Ok(product);
        }
        let term = if scales { program.load(&product) * alpha } else { program.load(&product) };
        let sum = if adds { term + program.load(addend) * beta } else { term };
        if product.dtype() != dtype {
            return program.map(sum, dtype);
        }
        program.store(&[(sum, &product)]).map(|()| product)
    }))
}

fn plan_list(args: Args<'_>) -> Result<Plan<'_>> {
    let (lefts, rights): (Vec<&Tensor>, Vec<&Tensor>) = args.unpack()?;
    list_length([("self", lefts.len()), ("mat2", rights.len())])?;
    let metas = lefts.iter().zip(&rights).enumerate().map(|(index, (a, b))| {
        OutputMeta::new(
            &exact_shape(a, b, 2, ["self", "mat2"]).map_err(at_entry(index))?,
            a.dtype(),
        )
    });
    Ok(Plan::new([OutputMeta::List(metas.collect::<Result<_>>()?)], move || {
        let products = lefts.into_iter().zip(rights).map(|(a, b)| call!("mm", a, b));
        products.collect::<Result<Vec<Tensor>>>()
    }))
}

/// A matrix with a row for each vector along the last dimension.
fn as_rows(tensor: &Tensor) -> Result<Tensor> {
    let rows = tensor.shape().iter().rev().skip(1).product();
    tensor.reshape(&[rows, tensor.size(-1)?])
}

fn plan_matmul(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, b): (&Tensor, &Tensor) = args.unpack()?;
    let shape = product_shape(a, b, ["self", "other"])?;
    Ok(Plan::new([OutputMeta::new(&shape, a.dtype())?], move || {
        let b = if b.rank() == 1 { b.unsqueeze(1)? } else { b.clone() };
        let product: Tensor = if b.rank() == 2 {
            // One tall product is faster than a batch of short ones.
            call!("mm", &as_rows(a)?, b)?
        } else {
            let a = if a.rank() == 1 { a.unsqueeze(0)? } else { a.clone() };
            let batch = broadcast(split_batch(&a).0, split_batch(&b).0)?;
            let batched = |tensor: &Tensor| {
                let matrix = split_batch(tensor).1;
                let expanded = tensor.expand(&[&batch, matrix].concat())?;
                expanded.reshape(&[batch.iter().product(), matrix[0], matrix[1]])
            };
            call!("bmm", &batched(&a)?, batched(&b)?)?
        };
        product.view(&shape)
    }))
}

fn plan_linear(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, weight, bias): (&Tensor, &Tensor, Option<&Tensor>) = args.unpack()?;
    ensure!(matches!(weight.rank(), 1 | 2), "weight ({weight:?}) must have rank 1 or 2");
    check_one_dtype(input, weight, ["input", "weight"])?;
    ensure!(
        input.shape().last() == weight.shape().last(),
        "input ({input:?}) and weight ({weight:?}) must have the same last extent"
    );
    let transposed = weight.t()?;
    let shape = product_shape(input, &transposed, ["input", "weight"])?;
    bias.map_or(Ok(()), |bias| check_addend(bias, "bias", input, &shape))?;
    Ok(Plan::new([OutputMeta::new(&shape, input.dtype())?], move || {
        let Some(bias) = bias else { return input.matmul(&transposed) };
        let (rows, matrix) = (as_rows(input)?, weight.padded_to(2)?.t()?);
        let bias = match bias.rank() <= 1 && weight.rank() == 2 {
            true => bias.clone(),
            false => bias.expand(&shape)?.reshape(&[rows.size(0)?, matrix.size(1)?])?,
        };
        let sums: Tensor = call!("addmm", &bias, rows, matrix)?;
        sums.view(&shape)
    }))
}

/// Two tensors with those leading extents that can be multiplied.
pub(super) fn sample_factors(s: &mut Sampler<'_>, batch: &[i64]) -> Result<[Tensor; 2]> {
    let shape = s.shape(2..=2);
    let columns = s.int(1..=(s.size / shape[0].max(shape[1])).max(1));
    Ok([s.tensor(&[batch, &shape].concat())?, s.tensor(&[batch, &[shape[1], columns]].concat())?])
}

pub(super) fn sample_batched(s: &mut Sampler<'_>) -> Result<[Tensor; 2]> {
    let batch = s.int(1..=3);
    sample_factors(s, &[batch])
}

pub(super) fn sample_added(s: &mut Sampler<'_>, [a, b]: [Tensor; 2]) -> Result<Vec<Value>> {
    let shape = product_shape(&a, &b, ["", ""]).unwrap_or_default();
    let dropped = s.int(0..=shape.len() as i64) as usize;
    let (beta, alpha) = (s.number(), s.number());
    let scales = [s.pick(&[0.into(), 1.into(), beta]), s.pick(&[1.into(), alpha])];
    // Whether an alpha of 0 hides a NaN is left open.
    let alpha = if scales[1].to_bool() { scales[1] } else { 2.into() };
    Ok(values![s.tensor(&shape[dropped..])?, a, b, scales[0], alpha])
}

fn sample_list(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let pairs = (0..s.int(1..=3)).map(|_| sample_factors(s, &[])).collect::<Result<Vec<_>>>()?;
    Ok([0, 1].map(|side| pairs.iter().map(|pair| &pair[side]).collect()).into())
}

fn sample_matmul(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let mut arguments = Vec::new();
    for (mut factor, dropped) in sample_batched(s)?.into_iter().zip([0, 1]) {
        let rank = s.int(1..=4);
        if rank == 4 {
            factor = factor.unsqueeze(0)?;
        } else if rank < 3 {
            factor = factor.select(0, 0)?;
        }
        arguments
            .push(if rank == 1 { factor.select(dropped, 0)? } else { factor }.contiguous()?.into());
    }
    Ok(arguments)
}

fn sample_linear(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=3);
    let inner = shape[shape.len() - 1];
    let rows = shape.iter().product::<i64>() / inner;
    let features = s.int(1..=(s.size / rows.max(inner)).max(1));
    Ok(values![
        s.tensor(&shape)?,
        s.tensor(&[features, inner])?,
        s.maybe(|s| s.tensor(&[features]))?
    ])
}
