//! General linear systems and inverses, through the LU factorization.

use opdock_base::ensure;

use super::lu::{check_pivots, factor};
use super::pivoting::permutation;
use super::samples;
use super::stacks::{Batch, check_info, identity, singular, take_rows, transposed, transposed_if};
use super::triangular::Triangle;
use crate::ops::batching::leading;
use crate::ops::definitions::indices::check_range;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Table};
use crate::{Result, Tensor};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) -> Tensor",
            plan_factored,
            |s| {
                let left = s.flag();
                let [factors, b] = samples::system(s, left, false)?;
                Ok(values![&factors, samples::pivots(s, &factors)?, b, left, s.flag()])
            },
            Bound::Sums,
        )
        .means("Solves A @ X = B, or unless left X @ A = B, given the LU factorization of A or of its transpose.");
    table
        .define(
            "_linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor result, Tensor LU, Tensor pivots, Tensor info)",
            plan_solve,
            |s| {
                let left = s.flag();
                let [a, b] = samples::system(s, left, true)?;
                Ok(values![a, b, left])
            },
            Bound::Sums,
        )
        .means("Solves A @ X = B, or unless left X @ A = B. It also gives what linalg_lu_factor_ex does for A.");
    table
        .define(
            "linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)",
            plan_inverse,
            |s| Ok(values![samples::square(s, true)?]),
            Bound::Sums,
        )
        .means("Inverts matrices. Where one is singular, info is its first zero pivot, counted from 1.")
        .batched(&[leading::first]);
}

/// The `X` of `A X = B`, or with `adjoint` of `Aᵀ X = B`, from the factorization of `A`.
fn solve(factors: &Tensor, pivots: &Tensor, b: &Tensor, adjoint: bool) -> Result<Tensor> {
    let sources = permutation(pivots, b.size(1)?, adjoint)?;
    if adjoint {
        let factors = &transposed(factors)?;
        let half_solved = Triangle::LOWER.solve(factors, b)?;
        take_rows(&Triangle::UPPER.with_unit_diagonal().solve(factors, &half_solved)?, &sources)
    } else {
        let half_solved =
            Triangle::LOWER.with_unit_diagonal().solve(factors, &take_rows(b, &sources)?)?;
        Triangle::UPPER.solve(factors, &half_solved)
    }
}

/// As [`solve`], for operands that broadcast to `batch`. `X A = B` is `Aᵀ Xᵀ = Bᵀ`.
fn solve_batch(
    batch: &Batch,
    [factors, pivots, b]: [&Tensor; 3],
    left: bool,
    adjoint: bool,
) -> Result<Tensor> {
    let b = transposed_if(!left, &batch.stack(b)?)?;
    let x = solve(&batch.stack(factors)?, &batch.stack_vectors(pivots)?, &b, adjoint == left)?;
    batch.unstack(&transposed_if(!left, &x)?)
}

fn solution_meta(batch: &Batch, height: i64, width: i64, left: bool) -> Result<OutputMeta> {
    if left { batch.column_major(height, width) } else { batch.meta(&[height, width]) }
}

fn plan_factored(args: Args<'_>) -> Result<Plan<'_>> {
    let (factors, pivots, b, left, adjoint): (&Tensor, &Tensor, &Tensor, bool, bool) =
        args.unpack()?;
    let (own, order) = Batch::of_square(factors, "LU")?;
    check_pivots(pivots, "pivots", &own, order)?;
    let (batch, height, width) = Batch::of_system((factors, "LU"), (b, "B"), left)?;
    let plan = Plan::new([solution_meta(&batch, height, width, left)?], move || {
        solve_batch(&batch, [factors, pivots, b], left, adjoint)
    });
    Ok(plan.checking(move || check_range(pivots, "pivots", 1..order + 1, None)))
}

fn plan_solve(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, b, left, check_errors): (&Tensor, &Tensor, bool, bool) = args.unpack()?;
    let (own, order) = Batch::of_square(a, "A")?;
    let holds_vectors = b.rank() == 1 || b.shape() == &own.with(&[order])[..];
    ensure!(left || !holds_vectors, "B ({b:?}) holds vectors, which X A = B does not take");
    let b = if holds_vectors { b.unsqueeze(-1)? } else { b.clone() };
    let (batch, height, width) = Batch::of_system((a, "A"), (&b, "B"), left)?;
    let solution = match (holds_vectors, &batch.shape[..]) {
        (false, _) => solution_meta(&batch, height, width, left)?,
        (true, []) => batch.meta(&[order])?,
        // ATen lays out a batch of vectors as if they were the rows of matrices.
        (true, [outer @ .., last]) => {
            Batch { shape: outer.into(), ..batch }.column_major(*last, order)?
        }
    };
    let metas =
        [solution, own.column_major(order, order)?, own.integers(&[order])?, own.integers(&[])?];
    Ok(Plan::new(metas, move || {
        let (factors, pivots, info) = factor(&own.stack(a)?, true)?;
        if check_errors {
            check_info(&info, singular)?;
        }
        let (factors, pivots) = (own.unstack(&factors)?, own.unstack(&pivots)?);
        let x = solve_batch(&batch, [&factors, &pivots, &b], left, false)?;
        Ok((if holds_vectors { x.select(-1, 0)? } else { x }, factors, pivots, own.unstack(&info)?))
    }))
}

fn plan_inverse(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, check_errors): (&Tensor, bool) = args.unpack()?;
    let (batch, order) = Batch::of_square(a, "A")?;
    Ok(Plan::new([batch.column_major(order, order)?, batch.integers(&[])?], move || {
        let (factors, pivots, info) = factor(&batch.stack(a)?, true)?;
        if check_errors {
            check_info(&info, singular)?;
        }
        let inverse = solve(&factors, &pivots, &identity(&factors, order, order)?, false)?;
        Ok((batch.unstack(&inverse)?, batch.unstack(&info)?))
    }))
}
