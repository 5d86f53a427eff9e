//! The factorization `A = Q R`, whole or as LAPACK's packed reflectors.

use opdock_base::{ensure, invalid};

use super::householder::{accumulate, factor, multiply};
use super::samples;
use super::stacks::{Batch, identity, scratch_copy, transposed, transposed_if};
use crate::ops::batching::leading;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Sampler, Table, call};
use crate::{Result, Tensor};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "geqrf(Tensor self) -> (Tensor a, Tensor tau)",
            plan_packed,
            |s| Ok(values![samples::rectangular(s, false)?]),
            Bound::Sums,
        )
        .means(
            "Factors self by Householder's reflections, as LAPACK does: a holds R, and below it \
             the vectors of the reflections, whose factors are in tau.",
        )
        .batched(&[leading::first]);
    table
        .define(
            "linalg_householder_product(Tensor input, Tensor tau) -> Tensor",
            plan_product,
            |s| Ok(sample_reflectors(s)?.map(Into::into).into()),
            Bound::Sums,
        )
        .means("Gives the first columns of the product of the reflections that geqrf packs.");
    table
        .define(
            "ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False) -> Tensor",
            plan_multiply,
            |s| {
                let ([packed, tau], left, other) = (sample_reflectors(s)?, s.flag(), samples::extent(s));
                let c = samples::any(s, &tau.shape()[..tau.rank() - 1], packed.size(-2)?, other)?;
                Ok(values![packed, tau, transposed_if(!left, &c)?.contiguous()?, left, s.flag()])
            },
            Bound::Sums,
        )
        .means("Multiplies input3, from either side, by the Q that geqrf packs or by its transpose.");
    table
        .define(
            "linalg_qr(Tensor A, str mode=\"reduced\") -> (Tensor Q, Tensor R)",
            plan_whole,
            |s| Ok(values![samples::rectangular(s, false)?, s.pick(&["reduced", "complete", "r"])]),
            Bound::Sums,
        )
        .means("Factors A into Q, whose columns are orthonormal, and the upper triangle R, with LAPACK's signs.");
}

fn plan_packed(args: Args<'_>) -> Result<Plan<'_>> {
    let (a,): (&Tensor,) = args.unpack()?;
    let (batch, height, width) = Batch::of(a, "self")?;
    let metas = [batch.column_major(height, width)?, batch.meta(&[height.min(width)])?];
    Ok(Plan::new(metas, move || {
        let columns = scratch_copy(&transposed(&batch.stack(a)?)?)?;
        let tau = factor(&columns)?;
        Ok((batch.unstack(&transposed(&columns)?)?, batch.unstack(&tau)?))
    }))
}

/// Refuses factors that do not go with a batch of matrices that hold up to `most` reflectors.
fn check_tau(tau: &Tensor, name: &str, batch: &Batch, most: i64) -> Result<()> {
    let suits = |(&count, outer): (&i64, &[i64])| count <= most && outer == &batch.shape[..];
    ensure!(
        tau.dtype() == batch.dtype && tau.shape().split_last().is_some_and(suits),
        "{name} ({tau:?}) must hold up to {most} {} for each of {:?} matrices",
        batch.dtype,
        batch.shape
    );
    Ok(())
}

/// The first `width` columns of `Q`, from stacks as `geqrf` gives them.
fn orthogonal(packed: &Tensor, tau: &Tensor, width: i64) -> Result<Tensor> {
    let q = transposed(&identity(packed, width, packed.size(1)?)?)?;
    accumulate(&transposed(packed)?, tau, &q).map(|()| q)
}

fn plan_product(args: Args<'_>) -> Result<Plan<'_>> {
    let (packed, tau): (&Tensor, &Tensor) = args.unpack()?;
    let (batch, height, width) = Batch::of(packed, "input")?;
    ensure!(height >= width, "input ({packed:?}) must not have more columns than rows");
    check_tau(tau, "tau", &batch, width)?;
    Ok(Plan::new([batch.column_major(height, width)?], move || {
        batch.unstack(&orthogonal(&batch.stack(packed)?, &batch.stack_vectors(tau)?, width)?)
    }))
}

fn plan_multiply(args: Args<'_>) -> Result<Plan<'_>> {
    let (packed, tau, c, left, transpose): (&Tensor, &Tensor, &Tensor, bool, bool) =
        args.unpack()?;
    let ((batch, order, count), (other, height, width)) =
        (Batch::of(packed, "self")?, Batch::of(c, "input3")?);
    check_tau(tau, "input2", &batch, order.min(count))?;
    ensure!(
        (&other.shape, other.dtype, if left { height } else { width })
            == (&batch.shape, batch.dtype, order),
        "input3 ({c:?}) cannot be multiplied by the reflections in self ({packed:?})"
    );
    Ok(Plan::new([batch.column_major(height, width)?], move || {
        let product = transposed(&scratch_copy(&transposed(&batch.stack(c)?)?)?)?;
        let (packed, tau) = (transposed(&batch.stack(packed)?)?, batch.stack_vectors(tau)?);
        // `C Q` is the transpose of `Qᵀ Cᵀ`.
        multiply(&packed, &tau, &transposed_if(!left, &product)?, transpose == left)?;
        batch.unstack(&product)
    }))
}

fn plan_whole(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, mode): (&Tensor, &str) = args.unpack()?;
    let (batch, height, width) = Batch::of(a, "A")?;
    let (inner, wants_q) = match mode {
        "reduced" | "r" => (height.min(width), mode != "r"),
        "complete" => (height, true),
        _ => return Err(invalid!("mode must be reduced, complete or r, not {mode:?}")),
    };
    let q = if wants_q { batch.column_major(height, inner)? } else { batch.unwanted()? };
    Ok(Plan::new([q, batch.column_major(inner, width)?], move || {
        let (packed, tau): (Tensor, Tensor) = call!("geqrf", &batch.stack(a)?)?;
        let q = match wants_q {
            true => batch.unstack(&orthogonal(&packed, &tau, inner)?)?,
            false => Tensor::empty(args.device, &[0], batch.dtype)?,
        };
        let lower: Tensor = call!("tril", &transposed(&packed.narrow(1, 0, inner)?)?)?;
        Ok((q, batch.unstack(&transposed(&lower)?)?))
    }))
}

fn sample_reflectors(s: &mut Sampler<'_>) -> Result<[Tensor; 2]> {
    let (batch, height) = samples::batch_and_extent(s);
    let width = s.int(1..=height);
    let factors = [&batch[..], &[s.int(1..=width)]].concat();
    Ok([samples::dominant(s, &batch, [height, width], false)?, s.tensor_in(&factors, 1.0..2.0)?])
}
