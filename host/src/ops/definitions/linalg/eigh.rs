//! The eigenproblem of symmetric matrices, which reflections first make tridiagonal.

use opdock_base::{ensure, invalid};

use super::householder::{multiply, panels, reflect};
use super::stacks::{Batch, coordinates, extents, part, rows, transposed, transposed_if};
use super::{samples, tridiagonal};
use crate::ops::definitions::core::{matmul, matmul_into};
use crate::ops::program::{Builder, Reduction};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Table};
use crate::{DType, Result, Tensor};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_linalg_eigh(Tensor A, str UPLO=\"L\", bool compute_v=True) -> (Tensor eigenvalues, Tensor eigenvectors)",
            plan,
            |s| Ok(values![samples::square(s, false)?, s.pick(&["L", "U"]), s.flag()]),
            Bound::Sums,
        )
        .means(
            "Gives the rising eigenvalues of the symmetric matrix that one triangle of A stands \
             for, and orthonormal eigenvectors as columns, whose signs are arbitrary.",
        )
        // With arbitrary signs there is no one right answer to certify a kernel by.
        .without_kernel();
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (a, triangle, with_vectors): (&Tensor, &str, bool) = args.unpack()?;
    let (batch, order) = Batch::of_square(a, "A")?;
    let lower = match triangle {
        "L" | "l" | "U" | "u" => transposed_if(triangle.eq_ignore_ascii_case("U"), a)?,
        _ => return Err(invalid!("UPLO must be L or U, not {triangle:?}")),
    };
    let vectors =
        if with_vectors { batch.column_major(order, order)? } else { batch.unwanted()? };
    let checked = lower.clone();
    let plan = Plan::new([batch.meta(&[order])?, vectors], move || {
        let (p, lower) = (Builder::new(args.device), batch.stack(&lower)?);
        let rest = Tensor::empty(args.device, lower.shape(), lower.dtype())?;
        let [row, column] = coordinates(&p, lower.shape());
        p.store(&[(row.ge(column).select(p.load(&lower), p.load(&transposed(&lower)?)), &rest)])?;
        let tau = tridiagonalize(&rest)?;
        let (values, vectors) =
            tridiagonal::solve(&rest.diagonal(0, 1, 2)?, &rest.diagonal(1, 1, 2)?, with_vectors)?;
        if !with_vectors {
            return Ok((batch.unstack(&values)?, Tensor::empty(args.device, &[0], batch.dtype)?));
        }
        let (packed, reflected) =
            (part(&rest, &(0..order - 1), &(1..order))?, rows(&vectors, &(1..order))?);
        multiply(&packed, &tau, &reflected, false)?;
        Ok((batch.unstack(&values)?, batch.unstack(&vectors)?))
    });
    // ATen gives a single element back, whatever it is.
    Ok(if order > 1 { plan.checking(move || check_finite(&checked)) } else { plan })
}

fn check_finite(lower: &Tensor) -> Result<()> {
    let (p, dims) = (Builder::new(lower.device()), Vec::from_iter(0..lower.rank() as i64));
    let is_unread = p.coordinate(lower.shape(), -2).lt(p.coordinate(lower.shape(), -1));
    let is_fine = is_unread | p.load(lower).abs().lt(f64::INFINITY);
    let all = p.reduce(Reduction::Min, is_fine, &dims, false, DType::Bool)?;
    ensure!(all.peek()?[0].to_bool(), "A ({lower:?}) holds NaN or an infinity");
    Ok(())
}

/// Reflects symmetric matrices from both sides until they are tridiagonal, and gives `tau`. Each
/// row of `rest` then holds, from the diagonal on, its two elements and its packed reflector.
fn tridiagonalize(rest: &Tensor) -> Result<Tensor> {
    let (device, dtype, [count, order, _]) = (rest.device(), rest.dtype(), extents(rest));
    let tau = Tensor::empty(device, &[count, order - 1], dtype)?;
    for panel in panels(order - 1) {
        // A reflection subtracts `v wᵀ + w vᵀ`. Those of a panel wait here, as `leftᵀ right`.
        let pending =
            || Tensor::zeros(device, &[count, 2 * (panel.end - panel.start), order], dtype);
        let (left, right) = (pending()?, pending()?);
        for step in panel.clone() {
            let filled = 2 * (step - panel.start);
            let (own, later, earlier) = (&(step..step + 1), &(step + 1..order), &(0..filled));
            if filled > 0 {
                let (row, onwards) =
                    (part(rest, own, &(step..order))?, part(&right, earlier, &(step..order))?);
                matmul_into(&transposed(&part(&left, earlier, own)?)?, &onwards, Some(&row), &row)?;
            }
            let factor = rows(&tau, own)?.unsqueeze(2)?;
            let v = reflect(&part(rest, own, later)?, &factor)?;
            let image = matmul(&v, &part(rest, later, later)?)?;
            if filled > 0 {
                let weights = matmul(&v, &transposed(&part(&left, earlier, later)?)?)?;
                matmul_into(&weights, &part(&right, earlier, later)?, Some(&image), &image)?;
            }
            let p = Builder::new(device);
            let (v, factor) = (p.load(&v), p.load(&factor));
            let image = factor * p.load(&image);
            let w = image - 0.5 * factor * (image * v).over_row(Reduction::Sum) * v;
            let slot = |of, at: i64| part(of, &(filled + at..filled + at + 1), later);
            let targets = [slot(&left, 0)?, slot(&left, 1)?, slot(&right, 0)?, slot(&right, 1)?];
            p.store_rows(&[2], &Vec::from_iter([v, w, -w, -v].into_iter().zip(&targets)))?;
        }
        let (all, later) = (&(0..left.size(1)?), &(panel.end..order));
        let (left, right) = (transposed(&part(&left, all, later)?)?, part(&right, all, later)?);
        let remaining = part(rest, later, later)?;
        matmul_into(&left, &right, Some(&remaining), &remaining)?;
    }
    Ok(tau)
}
