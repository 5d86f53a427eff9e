//! `core::matmul_add`, the product that keeps its width, and its definition for drivers without it.

use opdock_base::layout::{Layout, Overlap};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use super::core::{sample_factors, wide};
use super::fitting::MATMUL_ADD;
use crate::ops::batching::leading;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Operator, Plan, Sampler, Table, call, op, vmap};
use crate::{DType, Device, Result, Tensor, Value};

/// About the most elements of an operand that are widened at once: 16 MiB of f32.
const WIDENED: i64 = 1 << 22;
/// The fewest rows or columns in such a block. A thinner product leaves a device idle.
const THINNEST: i64 = 256;

pub(super) fn define(table: &mut Table) {
    let schema = "core::matmul_add(Tensor a, Tensor b, Tensor? addend, Tensor(a!) out) -> ()";
    table
        .define(schema, plan, sample, Bound::Sums)
        .means(
            "Writes a @ b + addend to out, for batches of matrices, and rounds once. With f16 or \
             bf16 factors, addend and out may be f32. Without this kernel, such factors are \
             widened first.",
        )
        .batched(&[leading::folded]);
}

/// `out [B, M, N] = a [B, M, K] @ b [B, K, N] + addend`, rounded once.
///
/// `out` has any strides. `addend` broadcasts, or is `out` itself, to accumulate. Each of the two
/// has the factors' dtype, or f32 if that is f16 or bf16.
pub(super) fn matmul_into(
    a: &Tensor,
    b: &Tensor,
    addend: Option<&Tensor>,
    out: &Tensor,
) -> Result<()> {
    let addend = addend.map(|addend| addend.expand(out.shape())).transpose()?;
    call!("core::matmul_add", a, b, addend, out)
}

/// As [`matmul_into`], into a new contiguous tensor of that dtype.
pub(super) fn matmul_add(
    a: &Tensor,
    b: &Tensor,
    addend: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    if addend.is_none() && dtype == a.dtype() {
        return super::core::matmul(a, b);
    }
    let layout = Layout::contiguous(&[a.size(0)?, a.size(1)?, b.size(2)?])?;
    let out = match &vmap::levels([a, b].into_iter().chain(addend))?[..] {
        [] => Tensor::allocate(a.device(), layout, dtype)?,
        levels => Tensor::allocate_batch(a.device(), layout, dtype, levels)?,
    };
    matmul_into(a, b, addend, &out).map(|()| out)
}

/// Whether the driver adds to a product of that dtype in the same launch.
pub(super) fn has_matmul_add(device: &Device, dtype: DType) -> bool {
    claims(device, op!("core::matmul_add"), dtype)
}

fn claims(device: &Device, operator: &Operator, dtype: DType) -> bool {
    device.claim(operator.kernel).is_some_and(|claim| claim.takes(dtype))
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, b, addend, out): (&Tensor, &Tensor, Option<&Tensor>, &Tensor) = args.unpack()?;
    let shape = match (a.shape(), b.shape()) {
        (&[batch, rows, inner], &[b_batch, b_inner, columns])
            if (batch, inner, a.dtype()) == (b_batch, b_inner, b.dtype()) =>
        {
            [batch, rows, columns]
        }
        _ => return Err(invalid!("a ({a:?}) cannot multiply b ({b:?})")),
    };
    DTypes::NUMBERS.check(a.dtype(), "a")?;
    let sums = if a.dtype().is_float() { wide(a.dtype()) } else { a.dtype() };
    for (tensor, name) in addend.map(|it| (it, "addend")).into_iter().chain([(out, "out")]) {
        ensure!(
            tensor.shape() == shape && [a.dtype(), sums].contains(&tensor.dtype()),
            "{name} ({tensor:?}) does not suit a product of {} {shape:?}",
            a.dtype()
        );
    }
    out.check_writable("out")?;
    Ok(Plan::new([], move || definition(args)))
}

fn definition(args: Args<'_>) -> Result<()> {
    let (a, b, addend, out): (&Tensor, &Tensor, Option<&Tensor>, &Tensor) = args.unpack()?;
    if out.numel() == 0 {
        return Ok(());
    } else if a.numel() == 0 {
        return addend.map_or_else(|| out.fill_(0), |addend| out.copy_(addend));
    }
    let clashes = |input: &Tensor| out.overlap(input) != Overlap::Apart;
    let is_out = |it: &Tensor| out.overlap(it) == Overlap::Same && it.dtype() == out.dtype();
    if clashes(a) || clashes(b) || addend.is_some_and(|it| clashes(it) && !is_out(it)) {
        return out.copy_(&matmul_add(a, b, addend, out.dtype())?);
    } else if let Some(fitting) = MATMUL_ADD.fitting(args) {
        return fitting.run().map(drop);
    }
    // Otherwise the driver's own rounding of the product is the only one.
    let widens = a.dtype().is_float()
        && a.dtype().is_narrow()
        && (addend.is_some() || out.dtype() != a.dtype());
    if widens { widened(a, b, addend, out) } else { store_sum(&product(a, b)?, addend, out) }
}

/// Multiplies in f32, in blocks, so that a large weight is never widened whole.
fn widened(a: &Tensor, b: &Tensor, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
    let (batch, rows, inner, columns) = (a.size(0)?, a.size(1)?, a.size(2)?, b.size(2)?);
    let width = (WIDENED / inner).max(THINNEST).min(columns);
    let height = (WIDENED / inner.max(width)).max(THINNEST).min(rows);
    let count = (WIDENED / (inner * height.max(width)).max(height * width)).max(1);
    let cuts = |extent: i64, step: i64| {
        (0..extent).step_by(step as usize).map(move |start| (start, step.min(extent - start)))
    };
    let block = |tensor: &Tensor, ranges: [(i64, i64); 3]| {
        let mut ranges = (0..).zip(ranges);
        ranges.try_fold(tensor.clone(), |it, (dim, (start, length))| it.narrow(dim, start, length))
    };
    for matrices in cuts(batch, count) {
        for columns in cuts(columns, width) {
            let b = block(b, [matrices, (0, inner), columns])?.to_dtype(DType::F32)?;
            for rows in cuts(rows, height) {
                let a = block(a, [matrices, rows, (0, inner)])?.to_dtype(DType::F32)?;
                let own = |tensor| block(tensor, [matrices, rows, columns]);
                store_sum(&product(&a, &b)?, addend.map(own).transpose()?.as_ref(), &own(out)?)?;
            }
        }
    }
    Ok(())
}

/// Through `mm` or `bmm`, so that a driver's kernel for one of those serves.
fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.size(0)? == 1 && claims(a.device(), op!("mm"), a.dtype()) {
        let product: Tensor = call!("mm", &a.select(0, 0)?, b.select(0, 0)?)?;
        product.unsqueeze(0)
    } else {
        call!("bmm", a, b)
    }
}

fn store_sum(product: &Tensor, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
    let Some(addend) = addend else { return out.copy_(product) };
    let program = Builder::new(out.device());
    program.store(&[(program.load(product) + program.load(addend), out)])
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let [a, b] = sample_factors(s)?;
    let shape = [a.size(0)?, a.size(1)?, b.size(2)?];
    let dtypes = [s.dtype, if s.dtype.is_float() { wide(s.dtype) } else { s.dtype }];
    let term = |s: &mut Sampler<'_>| {
        let dtype = s.pick(&dtypes);
        s.tensor(&shape)?.to_dtype(dtype)
    };
    Ok(values![a, b, s.maybe(term)?, term(s)?])
}
