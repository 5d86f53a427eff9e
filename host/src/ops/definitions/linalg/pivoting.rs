//! Gaussian elimination with LAPACK's partial pivoting, and the permutation of its pivots.

use super::stacks::{
    coordinates, element, extents, halves, part, rows, subtract_product, take_rows,
};
use super::triangular::Triangle;
use crate::ops::program::{Builder, Expr, Reduction};
use crate::{DType, Result, Tensor};

/// The columns that are eliminated one by one. Wider matrices are halved.
const PANEL: i64 = 16;
/// The exchanges of rows that one launch follows.
const EXCHANGES: usize = 32;

/// Where the pivots of a part of a matrix go.
pub(super) struct Pivots {
    /// `[B, steps]`. At each step, the row that is exchanged with the step's own, counted from 1.
    pub(super) rows: Tensor,
    /// The steps before this part.
    pub(super) done: i64,
    /// Without a search, each pivot is the element on the diagonal.
    pub(super) search: bool,
}

/// Both factors in one new stack, and for each of its rows `[B, rows]` the one of `a` that it was.
pub(super) fn eliminate(a: &Tensor, pivots: &Pivots) -> Result<(Tensor, Tensor)> {
    let [_, height, width] = extents(a);
    if height.min(width) <= PANEL {
        return eliminate_panel(a, pivots);
    }
    let [first, _] = &halves(height.min(width), PANEL);
    let (all, lower, right) = (&(0..height), &(first.end..height), &(first.end..width));
    let (left, order) = eliminate(&part(a, all, first)?, pivots)?;
    let (corner, below) = (rows(&left, first)?, rows(&left, lower)?);
    let others = take_rows(&part(a, all, right)?, &order)?;
    let across = Triangle::LOWER.with_unit_diagonal().solve(&corner, &rows(&others, first)?)?;
    let remaining = rows(&others, lower)?;
    subtract_product(&below, &across, &remaining)?;
    let later = Pivots { rows: pivots.rows.clone(), done: pivots.done + first.end, ..*pivots };
    let (remaining, later_order) = eliminate(&remaining, &later)?;
    drop(others);

    let factors = Tensor::empty(a.device(), a.shape(), a.dtype())?;
    part(&factors, first, first)?.copy_(&corner)?;
    part(&factors, first, right)?.copy_(&across)?;
    part(&factors, lower, first)?.copy_(&take_rows(&below, &later_order)?)?;
    part(&factors, lower, right)?.copy_(&remaining)?;
    let moved = rows(&order, lower)?;
    moved.copy_(&reordered(&moved, &later_order)?)?;
    Ok((factors, order))
}

fn eliminate_panel(a: &Tensor, pivots: &Pivots) -> Result<(Tensor, Tensor)> {
    let (device, [count, height, width]) = (a.device(), extents(a));
    let p = Builder::new(device);
    let mut order = p.map(p.coordinate(&[count, height], 1), DType::I64)?;
    let mut panel = a.clone();
    for step in 0..height.min(width) {
        let (p, own) = (Builder::new(device), pivots.rows.narrow(1, pivots.done + step, 1)?);
        if pivots.search {
            // The first of the greatest magnitudes, from the diagonal down.
            let (x, row) = (p.load(&panel.select(2, step)?), p.index(&[height]));
            let size = row.lt(step).select(-1.0, x.is_nan().select(f64::INFINITY, x.abs()));
            let is_greatest = size.eq(size.over_row(Reduction::Max));
            let pivot = is_greatest.select(row, height).over_row(Reduction::Min);
            let sources = Tensor::empty(device, &[count, height], DType::I64)?;
            let stores =
                [(exchanged(row, step, pivot), &sources), (pivot + (pivots.done + 1), &own)];
            p.store_rows(&[1], &stores)?;
            (panel, order) = (take_rows(&panel, &sources)?, reordered(&order, &sources)?);
        } else {
            own.fill_(pivots.done + step + 1)?;
        }
        // A column of zeros stays, as in LAPACK.
        let (head, pivot) =
            (p.load(&panel.select(2, step)?), p.load(&element(&panel, step, step)?));
        let multipliers = p.map(pivot.eq(0).select(head, head / pivot), a.dtype())?;
        let (x, multiplier) = (p.load(&panel), p.load(&multipliers.unsqueeze(2)?));
        let reduced = x - multiplier * p.load(&panel.narrow(1, step, 1)?);
        let [row, column] = coordinates(&p, a.shape());
        let changed = column.eq(step).select(multiplier, reduced);
        panel = p.map((row.gt(step) & column.ge(step)).select(changed, x), a.dtype())?;
    }
    Ok((panel, order))
}

fn reordered(order: &Tensor, sources: &Tensor) -> Result<Tensor> {
    take_rows(&order.unsqueeze(2)?, sources)?.select(2, 0)
}

/// Where a row is once the rows `step` and `pivot` have changed places.
fn exchanged<'g>(row: Expr<'g>, step: i64, pivot: Expr<'g>) -> Expr<'g> {
    row.eq(step).select(pivot, row.eq(pivot).select(step, row))
}

/// For each of `height` rows, the row that the exchanges of `pivots [B, steps]` bring to it, or
/// with `inverse` the one that they take it to.
pub(super) fn permutation(pivots: &Tensor, height: i64, inverse: bool) -> Result<Tensor> {
    let (p, shape) = (Builder::new(pivots.device()), [pivots.size(0)?, height]);
    let mut places = p.map(p.coordinate(&shape, 1), DType::I64)?;
    let mut steps = Vec::from_iter(0..pivots.size(1)?);
    if !inverse {
        steps.reverse();
    }
    for steps in steps.chunks(EXCHANGES) {
        let p = Builder::new(pivots.device());
        let mut place = p.load(&places);
        for &step in steps {
            place = exchanged(place, step, p.load(&pivots.narrow(1, step, 1)?) - 1);
        }
        places = p.map(place, DType::I64)?;
    }
    Ok(places)
}
