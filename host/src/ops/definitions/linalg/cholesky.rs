//! Cholesky's factorization `A = L Lᵀ`, and the systems and inverses that it gives.

use super::samples;
use super::stacks::{
    Batch, check_info, element, extents, first_failure, halves, identity, part, scratch_copy,
    singular, subtract_product, transposed, transposed_if,
};
use super::triangular::Triangle;
use crate::ops::batching::leading;
use crate::ops::definitions::core::matmul;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Table};
use crate::{Result, Tensor};

/// The order that one launch factors.
const UNROLLED: i64 = 4;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, Tensor info)",
            plan,
            |s| Ok(values![samples::square(s, false)?, s.flag()]),
            Bound::Sums,
        )
        .means(
            "Gives the triangular L with L @ L.mT = self, or its transpose. Where self is not \
             positive definite, info is the order of the first leading minor that is not.",
        )
        .batched(&[leading::first]);
    table
        .define(
            "_cholesky_solve_helper(Tensor self, Tensor A, bool upper) -> Tensor",
            plan_solve,
            |s| {
                let [a, b] = samples::system(s, true, false)?;
                Ok(values![b, a, s.flag()])
            },
            Bound::Sums,
        )
        .means("Solves for the right side self, with the matrix whose Cholesky factor is A.");
    table
        .define(
            "cholesky_inverse(Tensor self, bool upper=False) -> Tensor",
            plan_inverse,
            |s| Ok(values![samples::square(s, false)?, s.flag()]),
            Bound::Sums,
        )
        .means("Inverts the matrix whose Cholesky factor is self.")
        .batched(&[leading::first]);
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, upper, check_errors): (&Tensor, bool, bool) = args.unpack()?;
    let (batch, order) = Batch::of_square(a, "self")?;
    Ok(Plan::new([batch.column_major(order, order)?, batch.integers(&[])?], move || {
        let rest = scratch_copy(&transposed_if(upper, &batch.stack(a)?)?)?;
        let lower =
            transposed_if(!upper, &Tensor::zeros(args.device, rest.shape(), rest.dtype())?)?;
        if order > 0 {
            factor(&rest, &lower)?;
        }
        // The root of a negative pivot is NaN.
        let info = first_failure(&lower, |root| !root.gt(0))?;
        if check_errors {
            check_info(&info, |order| {
                format!(
                    "self is not positive-definite, as its leading minor of order {order} is not"
                )
            })?;
        }
        Ok((batch.unstack(&transposed_if(upper, &lower)?)?, batch.unstack(&info)?))
    }))
}

/// Writes the factor of the lower triangle of `rest`, which it uses up, to that of `lower`.
fn factor(rest: &Tensor, lower: &Tensor) -> Result<()> {
    let [_, order, _] = extents(rest);
    if order <= UNROLLED {
        return factor_at_once(rest, lower);
    }
    let [top, bottom] = &halves(order, UNROLLED);
    let corner = part(lower, top, top)?;
    factor(&part(rest, top, top)?, &corner)?;
    let across = Triangle::LOWER.solve(&corner, &transposed(&part(rest, bottom, top)?)?)?;
    let (below, remaining) = (transposed(&across)?, part(rest, bottom, bottom)?);
    part(lower, bottom, top)?.copy_(&below)?;
    subtract_product(&below, &across, &remaining)?;
    drop((below, across));
    factor(&remaining, &part(lower, bottom, bottom)?)
}

fn factor_at_once(a: &Tensor, lower: &Tensor) -> Result<()> {
    let (p, [_, order, _]) = (Builder::new(a.device()), extents(a));
    let (mut values, mut targets) = (Vec::<Expr<'_>>::new(), Vec::new());
    let at = |row: i64, column: i64| (row * (row + 1) / 2 + column) as usize;
    for (row, column) in (0..order).flat_map(|row| (0..=row).map(move |column| (row, column))) {
        let own = p.load(&element(a, row, column)?);
        let rest = (0..column).fold(own, |it, k| it - values[at(row, k)] * values[at(column, k)]);
        values.push(if row == column { rest.sqrt() } else { rest / values[at(column, column)] });
        targets.push(element(lower, row, column)?);
    }
    p.store(&Vec::from_iter(values.into_iter().zip(&targets)))
}

fn plan_solve(args: Args<'_>) -> Result<Plan<'_>> {
    let (b, factor, upper): (&Tensor, &Tensor, bool) = args.unpack()?;
    let (batch, order, width) = Batch::of_system((factor, "A"), (b, "self"), true)?;
    Ok(Plan::new([batch.column_major(order, width)?], move || {
        let lower = transposed_if(upper, &batch.stack(factor)?)?;
        let half_solved = Triangle::LOWER.solve(&lower, &batch.stack(b)?)?;
        batch.unstack(&Triangle::UPPER.solve(&transposed(&lower)?, &half_solved)?)
    }))
}

fn plan_inverse(args: Args<'_>) -> Result<Plan<'_>> {
    let (factor, upper): (&Tensor, bool) = args.unpack()?;
    let (batch, order) = Batch::of_square(factor, "self")?;
    let (meta, checked) = (batch.column_major(order, order)?, batch.clone());
    let plan = Plan::new([meta], move || {
        let lower = transposed_if(upper, &batch.stack(factor)?)?;
        let inverse = Triangle::LOWER.solve(&lower, &identity(&lower, order, order)?)?;
        batch.unstack(&transposed(&matmul(&transposed(&inverse)?, &inverse)?)?)
    });
    Ok(plan.checking(move || {
        check_info(&first_failure(&checked.stack(factor)?, |root| root.eq(0))?, singular)
    }))
}
