//! Triangular systems, by substitution. Each half of a system updates the other with one product.

use super::samples;
use super::stacks::{
    Batch, element, extents, halves, part, rows, scratch_copy, subtract_product, transposed_if,
};
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Table};
use crate::{Result, Tensor};

/// The unknowns that one launch solves for. Its 52 operands fit a GPU driver's programs.
const UNROLLED: i64 = 8;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool unitriangular=False) -> Tensor",
            plan,
            |s| {
                let left = s.flag();
                let [a, b] = samples::system(s, left, false)?;
                Ok(values![a, b, s.flag(), left, s.flag()])
            },
            Bound::Sums,
        )
        .means("Solves self @ X = B, or unless left X @ self = B, with one triangle of self.");
    table
        .define(
            "triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool unitriangular=False) -> (Tensor solution, Tensor cloned_coefficient)",
            plan_legacy,
            |s| {
                let [a, b] = samples::system(s, true, false)?;
                Ok(values![b, a, s.flag(), s.flag(), s.flag()])
            },
            Bound::Sums,
        )
        .means("Solves A @ X = self with one triangle of A or its transpose. It also gives a copy of A.");
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, b, upper, left, unit): (&Tensor, &Tensor, bool, bool, bool) = args.unpack()?;
    let (batch, height, width) = Batch::of_system((a, "self"), (b, "B"), left)?;
    Ok(Plan::new([batch.column_major(height, width)?], move || {
        // `X A = B` is `Aᵀ Xᵀ = Bᵀ`.
        let oriented = |matrices| transposed_if(!left, &batch.stack(matrices)?);
        let x = Triangle { upper: upper == left, unit }.solve(&oriented(a)?, &oriented(b)?)?;
        batch.unstack(&transposed_if(!left, &x)?)
    }))
}

fn plan_legacy(args: Args<'_>) -> Result<Plan<'_>> {
    let (b, a, upper, transpose, unit): (&Tensor, &Tensor, bool, bool, bool) = args.unpack()?;
    let (batch, order, width) = Batch::of_system((a, "A"), (b, "self"), true)?;
    let metas = [batch.column_major(order, width)?, batch.column_major(order, order)?];
    Ok(Plan::new(metas, move || {
        let triangle = Triangle { upper: upper != transpose, unit };
        let x = triangle.solve(&transposed_if(transpose, &batch.stack(a)?)?, &batch.stack(b)?)?;
        Ok((batch.unstack(&x)?, a.expand(&batch.with(&[order, order]))?))
    }))
}

/// The part of a matrix that is read.
#[derive(Clone, Copy)]
pub(super) struct Triangle {
    pub(super) upper: bool,
    /// The diagonal counts as ones.
    pub(super) unit: bool,
}

impl Triangle {
    pub(super) const LOWER: Self = Self { upper: false, unit: false };
    pub(super) const UPPER: Self = Self { upper: true, unit: false };

    pub(super) fn with_unit_diagonal(self) -> Self {
        Self { unit: true, ..self }
    }

    /// The `X` of `A X = B`, as a new stack.
    pub(super) fn solve(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let x = Tensor::empty(b.device(), b.shape(), b.dtype())?;
        if x.numel() > 0 {
            let rest = if b.size(1)? > UNROLLED { scratch_copy(b)? } else { b.clone() };
            self.substitute(a, &rest, &x)?;
        }
        Ok(x)
    }

    /// Writes the solution to `x`. Unless the system is small, it uses up `rest`, the right side.
    fn substitute(self, a: &Tensor, rest: &Tensor, x: &Tensor) -> Result<()> {
        let [_, order, _] = extents(a);
        if order <= UNROLLED {
            return self.substitute_at_once(a, rest, x);
        }
        let [top, bottom] = &halves(order, UNROLLED);
        let (first, second) = if self.upper { (bottom, top) } else { (top, bottom) };
        let solve = |own| self.substitute(&part(a, own, own)?, &rows(rest, own)?, &rows(x, own)?);
        solve(first)?;
        subtract_product(&part(a, second, first)?, &rows(x, first)?, &rows(rest, second)?)?;
        solve(second)
    }

    fn substitute_at_once(self, a: &Tensor, b: &Tensor, x: &Tensor) -> Result<()> {
        let (p, [_, order, _]) = (Builder::new(a.device()), extents(a));
        let mut solved: Vec<(i64, Expr<'_>, Tensor)> = Vec::new();
        for row in (0..order).map(|step| if self.upper { order - 1 - step } else { step }) {
            let mut value = p.load(&b.select(1, row)?);
            for (column, known, _) in &solved {
                value = value - p.load(&element(a, row, *column)?) * *known;
            }
            if !self.unit {
                value = value / p.load(&element(a, row, row)?);
            }
            solved.push((row, value, x.select(1, row)?));
        }
        p.store(&Vec::from_iter(solved.iter().map(|(_, value, target)| (*value, target))))
    }
}
