//! The factorization `A = P L U`, packed or as three matrices, and the determinants that it gives.

use opdock_base::ensure;

use super::pivoting::{Pivots, eliminate, permutation};
use super::samples;
use super::stacks::{
    Batch, check_info, coordinates, extents, first_failure, singular, transposed_if,
};
use crate::ops::batching::leading;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::{Builder, Expr, Reduction};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Table, call};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False) -> (Tensor LU, Tensor pivots, Tensor info)",
            plan_factor,
            |s| Ok(values![samples::rectangular(s, true)?]),
            Bound::Sums,
        )
        .means(
            "Factors A by Gaussian elimination with partial pivoting. LU holds both triangles, \
             pivots the row that each step exchanged, and info the first zero pivot, both from 1.",
        )
        .batched(&[leading::first]);
    table
        .define(
            "linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)",
            plan_whole,
            |s| Ok(values![samples::rectangular(s, true)?]),
            Bound::Sums,
        )
        .means("Factors A into a permutation, a lower triangle with ones on its diagonal, and an upper one.");
    table
        .define(
            "lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True) -> (Tensor P, Tensor L, Tensor U)",
            plan_unpack,
            |s| {
                let factors = samples::rectangular(s, false)?;
                Ok(values![&factors, samples::pivots(s, &factors)?])
            },
            Bound::Exact,
        )
        .means("Gives the permutation and the two triangles that a packed LU factorization stands for.");
    table
        .define(
            "_linalg_det(Tensor A) -> (Tensor result, Tensor LU, Tensor pivots)",
            |args| plan_determinant(args, false),
            |s| Ok(values![samples::square(s, true)?]),
            Bound::Sums,
        )
        .means("Gives the determinant, and the LU factorization of A or, if A is contiguous, of its transpose.");
    table
        .define(
            "_linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet, Tensor LU, Tensor pivots)",
            |args| plan_determinant(args, true),
            |s| Ok(values![samples::square(s, true)?]),
            Bound::Sums,
        )
        .means("As _linalg_det, with the determinant as its sign and the logarithm of its magnitude.");
}

/// The packed factors, the pivots and the status of a stack. A driver's kernel serves this.
pub(super) fn factor(stack: &Tensor, search: bool) -> Result<(Tensor, Tensor, Tensor)> {
    call!("linalg_lu_factor_ex", stack, search)
}

/// Refuses pivots that do not go with a factorization of that shape.
pub(super) fn check_pivots(pivots: &Tensor, name: &str, batch: &Batch, steps: i64) -> Result<()> {
    let shape = batch.with(&[steps]);
    ensure!(
        (pivots.dtype(), pivots.shape()) == (DType::I32, &shape[..]),
        "{name} ({pivots:?}) must be i32 {shape:?}"
    );
    Ok(())
}

fn plan_factor(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, search, check_errors): (&Tensor, bool, bool) = args.unpack()?;
    let (batch, height, width) = Batch::of(a, "A")?;
    let steps = height.min(width);
    let metas =
        [batch.column_major(height, width)?, batch.integers(&[steps])?, batch.integers(&[])?];
    Ok(Plan::new(metas, move || {
        let a = batch.stack(a)?;
        let rows = Tensor::empty(args.device, &[a.size(0)?, steps], DType::I32)?;
        let pivots = Pivots { rows, done: 0, search };
        let (factors, _) = eliminate(&a, &pivots)?;
        let info = first_failure(&factors, |pivot| pivot.eq(0))?;
        if check_errors {
            check_info(&info, singular)?;
        }
        Ok((batch.unstack(&factors)?, batch.unstack(&pivots.rows)?, batch.unstack(&info)?))
    }))
}

/// Which of the unpacked matrices a call wants.
#[derive(Clone, Copy)]
struct Wanted {
    permutation: bool,
    triangles: bool,
}

impl Wanted {
    fn metas(self, batch: &Batch, height: i64, width: i64) -> Result<[OutputMeta; 3]> {
        let meta =
            |wanted, shape: [i64; 2]| if wanted { batch.meta(&shape) } else { batch.unwanted() };
        let steps = height.min(width);
        Ok([
            meta(self.permutation, [height, height])?,
            meta(self.triangles, [height, steps])?,
            meta(self.triangles, [steps, width])?,
        ])
    }

    /// `pivots` is read only for the permutation.
    fn unpack(
        self,
        batch: &Batch,
        factors: &Tensor,
        pivots: &Tensor,
    ) -> Result<(Tensor, Tensor, Tensor)> {
        let (p, [count, height, width]) = (Builder::new(factors.device()), extents(factors));
        let made = |value| batch.unstack(&p.map(value, batch.dtype)?);
        let nothing = Tensor::empty(factors.device(), &[0], batch.dtype)?;
        let mut results = (nothing.clone(), nothing.clone(), nothing);
        if self.permutation {
            let sources = permutation(&batch.stack_vectors(pivots)?, height, false)?;
            let row = p.coordinate(&[count, height, height], 1);
            results.0 = made(row.eq(p.load(&sources.unsqueeze(1)?)))?;
        }
        if self.triangles {
            let steps = height.min(width);
            let (lower, upper) = (factors.narrow(2, 0, steps)?, factors.narrow(1, 0, steps)?);
            let [row, column] = coordinates(&p, lower.shape());
            results.1 = made(row.gt(column).select(p.load(&lower), row.eq(column)))?;
            let [row, column] = coordinates(&p, upper.shape());
            results.2 = made(row.gt(column).select(0, p.load(&upper)))?;
        }
        Ok(results)
    }
}

fn plan_whole(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, search): (&Tensor, bool) = args.unpack()?;
    let (batch, height, width) = Batch::of(a, "A")?;
    let wanted = Wanted { permutation: search, triangles: true };
    Ok(Plan::new(wanted.metas(&batch, height, width)?, move || {
        let (factors, pivots, _) = factor(&batch.stack(a)?, search)?;
        wanted.unpack(&batch, &factors, &batch.unstack(&pivots)?)
    }))
}

fn plan_unpack(args: Args<'_>) -> Result<Plan<'_>> {
    let (factors, pivots, triangles, permutation): (&Tensor, &Tensor, bool, bool) =
        args.unpack()?;
    let (batch, height, width) = Batch::of(factors, "LU_data")?;
    if permutation {
        check_pivots(pivots, "LU_pivots", &batch, height.min(width))?;
    }
    let wanted = Wanted { permutation, triangles };
    let plan = Plan::new(wanted.metas(&batch, height, width)?, move || {
        wanted.unpack(&batch, &batch.stack(factors)?, pivots)
    });
    Ok(match permutation {
        true => plan.checking(move || check_range(pivots, "LU_pivots", 1..height + 1, None)),
        false => plan,
    })
}

fn plan_determinant(args: Args<'_>, logarithmic: bool) -> Result<Plan<'_>> {
    let (a,): (&Tensor,) = args.unpack()?;
    let (batch, order) = Batch::of_square(a, "A")?;
    let mut metas = vec![batch.meta(&[])?; 1 + usize::from(logarithmic)];
    metas.extend([batch.column_major(order, order)?, batch.integers(&[order])?]);
    Ok(Plan::new(metas, move || {
        // ATen's derivatives expect the factors of the transpose in this case.
        let (factors, pivots, _) =
            factor(&transposed_if(a.is_contiguous(), &batch.stack(a)?)?, true)?;
        let p = Builder::new(args.device);
        let pivot = p.load(&factors.diagonal(0, 1, 2)?);
        let signed = p.load(&pivots).eq(p.index(&[order]) + 1).select(pivot, -pivot);
        let over =
            |reduction, value: Expr<'_>| p.reduce(reduction, value, &[1], false, factors.dtype());
        let mut results = match logarithmic {
            false => vec![over(Reduction::Product, signed)?],
            true => vec![
                over(Reduction::Product, signed.lt(0).select(-1.0, signed.gt(0)))?,
                over(Reduction::Sum, pivot.abs().log())?,
            ],
        };
        results.extend([factors, pivots]);
        results.iter().map(|it| batch.unstack(it).map(Value::from)).collect::<Result<Vec<_>>>()
    }))
}
