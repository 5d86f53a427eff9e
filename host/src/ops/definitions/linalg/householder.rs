//! Householder's reflections `I - tau v vᵀ`, with LAPACK's signs.
//!
//! Reflectors are *packed* as the rows of a stack: row `j` holds its `v` after column `j`, where
//! `v` is 1. Before that column `v` is 0, so those places can hold another factor.

use std::ops::Range;

use super::stacks::{coordinates, extents, part, rows, transposed};
use super::triangular::Triangle;
use crate::ops::definitions::core::{matmul, matmul_into};
use crate::ops::program::{Builder, Reduction};
use crate::{Result, Tensor};

/// The reflections that are applied together, as products.
const PANEL: i64 = 32;

/// `0..count` in runs of reflections.
pub(super) fn panels(count: i64) -> impl DoubleEndedIterator<Item = Range<i64>> {
    (0..(count + PANEL - 1) / PANEL).map(move |at| at * PANEL..count.min((at + 1) * PANEL))
}

/// Gives the `v` that reflects `x [B, 1, length]` onto its first axis, and writes `tau [B, 1, 1]`.
/// Afterwards `x` holds the one element that is left of it, and then the rest of `v`.
pub(super) fn reflect(x: &Tensor, tau: &Tensor) -> Result<Tensor> {
    let p = Builder::new(x.device());
    let (own, is_first) = (p.load(x), p.index(&[x.size(2)?]).eq(0));
    let first = is_first.select(own, 0).over_row(Reduction::Sum);
    let tail = is_first.select(0, own.abs()).over_row(Reduction::Max);
    // Scaled, the squares neither overflow nor vanish.
    let scale = tail.max(first.abs());
    let (scaled, head) = (own / scale, first / scale);
    let norm = (scaled * scaled).over_row(Reduction::Sum).sqrt();
    let (image, is_done) = (first.lt(0).select(norm, -norm), tail.eq(0));
    let rest = is_done.select(0, scaled / (head - image));
    let v = Tensor::empty(x.device(), x.shape(), x.dtype())?;
    let stores = [
        (is_first.select(1, rest), &v),
        (is_first.select(is_done.select(first, image * scale), rest), x),
        (is_done.select(0, (image - head) / image), tau),
    ];
    p.store_rows(&[2], &stores).map(|()| v)
}

/// Factors the transpose of `columns` in place, into `Rᵀ` and packed reflectors. It gives `tau`.
pub(super) fn factor(columns: &Tensor) -> Result<Tensor> {
    let [count, width, height] = extents(columns);
    let tau = Tensor::empty(columns.device(), &[count, width.min(height)], columns.dtype())?;
    for panel in panels(width.min(height)) {
        for step in panel.clone() {
            let (own, below) = (tau.narrow(1, step, 1)?.unsqueeze(2)?, &(step..height));
            let v = reflect(&part(columns, &(step..step + 1), below)?, &own)?;
            let (p, later) =
                (Builder::new(v.device()), part(columns, &(step + 1..panel.end), below)?);
            let (x, v) = (p.load(&later), p.load(&v));
            p.store_rows(
                &[2],
                &[(x - p.load(&own) * (x * v).over_row(Reduction::Sum) * v, &later)],
            )?;
        }
        let later = part(columns, &(panel.end..width), &(panel.start..height))?;
        apply_panel(columns, &tau, &panel, &transposed(&later)?, true)?;
    }
    Ok(tau)
}

/// Overwrites `c` with `Q c`, or with `Qᵀ c`, where `Q` is the product of the reflections in order.
pub(super) fn multiply(packed: &Tensor, tau: &Tensor, c: &Tensor, transpose: bool) -> Result<()> {
    let (mut panels, height) = (Vec::from_iter(panels(tau.size(1)?)), c.size(1)?);
    if !transpose {
        panels.reverse();
    }
    panels.iter().try_for_each(|panel| {
        apply_panel(packed, tau, panel, &rows(c, &(panel.start..height))?, transpose)
    })
}

/// Overwrites the first columns of the identity with those of `Q`, and skips their zeros.
pub(super) fn accumulate(packed: &Tensor, tau: &Tensor, identity: &Tensor) -> Result<()> {
    let [_, height, width] = extents(identity);
    panels(tau.size(1)?).rev().try_for_each(|panel| {
        let changed = part(identity, &(panel.start..height), &(panel.start..width))?;
        apply_panel(packed, tau, &panel, &changed, false)
    })
}

/// Applies a run of reflections to `c`, which begins at the row of the first. Their product is
/// `I - V T Vᵀ`, where the inverse of `T` is the upper triangle of `Vᵀ V`, with `1 / tau` on its
/// diagonal.
fn apply_panel(
    packed: &Tensor,
    tau: &Tensor,
    panel: &Range<i64>,
    c: &Tensor,
    transpose: bool,
) -> Result<()> {
    if c.numel() == 0 {
        return Ok(());
    }
    let (p, dtype) = (Builder::new(c.device()), c.dtype());
    let own = part(packed, panel, &(panel.start..packed.size(2)?))?;
    let [row, column] = coordinates(&p, own.shape());
    let vectors = p.map(column.gt(row).select(p.load(&own), column.eq(row)), dtype)?;
    let products = matmul(&vectors, &transposed(&vectors)?)?;
    let [row, column] = coordinates(&p, products.shape());
    let tau = p.load(&rows(tau, panel)?.unsqueeze(2)?);
    let negated = p.map(-row.eq(column).select(1.0 / tau, p.load(&products)), dtype)?;
    let triangle = if transpose { Triangle::LOWER } else { Triangle::UPPER };
    let weights = triangle.solve(&negated, &matmul(&vectors, c)?)?;
    matmul_into(&transposed(&vectors)?, &weights, Some(c), c)
}
