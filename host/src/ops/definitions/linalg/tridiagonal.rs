//! The symmetric tridiagonal eigenproblem, by Cuppen's divide and conquer.
//!
//! Two solved halves and the element between them are a diagonal matrix plus one of rank 1, whose
//! eigenvalues are the roots of the secular equation `1 + Σ weight / (pole - λ) = 0`. The vectors
//! come from weights that make the computed roots exact, as Gu and Eisenstat showed, and so they
//! are orthogonal however close the roots are.
//!
//! LAPACK deflates equal poles and vanishing weights, which makes sizes depend on the data. Here
//! the poles are spread and the weights raised instead, by less than a rounding of the matrix in
//! all. So the launches are the same for any data, and a batch shares them.

use super::stacks::{rows, take_rows, transposed};
use crate::ops::definitions::core::{matmul_into, scan, sort};
use crate::ops::program::{Builder, Expr, Reduction, Type};
use crate::{DType, Result, Tensor};

/// The rising eigenvalues `[B, n]` and the eigenvectors of matrices with that `diagonal [B, n]`,
/// and `beside [B, n - 1]` it. Unless `whole`, only the first and last rows of the vectors are kept.
pub(super) fn solve(diagonal: &Tensor, beside: &Tensor, whole: bool) -> Result<(Tensor, Tensor)> {
    let (device, dtype, [count, order]) =
        (diagonal.device(), diagonal.dtype(), [diagonal.size(0)?, diagonal.size(1)?]);
    let padded = Tensor::zeros(device, &[count, order + 1], dtype)?;
    padded.narrow(1, 1, order - 1)?.copy_(beside)?;
    let (before, after) = (padded.narrow(1, 0, order)?, padded.narrow(1, 1, order)?);
    // Each merge adds the magnitude of its coupling to the two diagonal elements that it joins.
    let p = Builder::new(device);
    let torn = p.map(p.load(diagonal) - p.load(&before).abs() - p.load(&after).abs(), dtype)?;
    let Solved { values, vectors } = divide(&torn, &after, whole)?;
    // Values that are equal but for the spreading may be out of order by as much.
    Ok((scan(&values.unsqueeze(2)?, Reduction::Max)?.select(2, 0)?, vectors))
}

struct Solved {
    values: Tensor,
    vectors: Tensor,
}

/// `couplings` has the element after each of `torn`. Equal halves are solved as one batch.
fn divide(torn: &Tensor, couplings: &Tensor, whole: bool) -> Result<Solved> {
    let (count, order) = (torn.size(0)?, torn.size(1)?);
    if order == 1 {
        let vectors = Tensor::ones(torn.device(), &[count, 1, 1], torn.dtype())?;
        return Ok(Solved { values: torn.clone(), vectors });
    }
    let halves = if order % 2 == 1 {
        let part = |range| divide(&rows(torn, range)?, &rows(couplings, range)?, whole);
        let ranges = [0..order - 1, order - 1..order];
        [part(&ranges[0])?, part(&ranges[1])?]
    } else {
        let shape = [2 * count, order / 2];
        let Solved { values, vectors } =
            divide(&torn.reshape(&shape)?, &couplings.reshape(&shape)?, whole)?;
        let half = |first| -> Result<_> {
            let every_other = |all: &Tensor| all.slice(0, first, i64::MAX, 2);
            Ok(Solved { values: every_other(&values)?, vectors: every_other(&vectors)? })
        };
        [half(0)?, half(1)?]
    };
    merge(&halves, &couplings.narrow(1, halves[0].values.size(1)? - 1, 1)?, whole)
}

fn merge([top, bottom]: &[Solved; 2], coupling: &Tensor, whole: bool) -> Result<Solved> {
    let p = Builder::new(coupling.device());
    let first_row = p.load(&bottom.vectors.select(1, 0)?);
    let first_row =
        p.map(p.load(coupling).lt(0).select(-first_row, first_row), coupling.dtype())?;
    let direction = Tensor::cat(&[top.vectors.select(1, -1)?, first_row], 1)?;
    let poles = Tensor::cat(&[top.values.clone(), bottom.values.clone()], 1)?;
    let Solved { values, vectors: update } = Secular::new(&poles, &direction, coupling)?.solve()?;

    let (upper, lower) = match whole {
        true => (top.vectors.clone(), bottom.vectors.clone()),
        false => (top.vectors.narrow(1, 0, 1)?, bottom.vectors.slice(1, -1, i64::MAX, 1)?),
    };
    let (cut, height) = (upper.size(1)?, upper.size(1)? + lower.size(1)?);
    let (middle, order) = (top.values.size(1)?, poles.size(1)?);
    let vectors = Tensor::empty(poles.device(), &[poles.size(0)?, height, order], poles.dtype())?;
    matmul_into(&upper, &rows(&update, &(0..middle))?, None, &rows(&vectors, &(0..cut))?)?;
    matmul_into(&lower, &rows(&update, &(middle..order))?, None, &rows(&vectors, &(cut..height))?)?;
    Ok(Solved { values, vectors })
}

/// The problem `diag(poles) + |coupling| z zᵀ`, scaled to about 1. Its tensors broadcast to
/// `[B, roots, poles]`. Root `i` lies above the pole of rank `i`, and below the next.
struct Secular {
    /// The poles as they came, and the place of each in their order.
    poles: Tensor,
    ranks: Tensor,
    /// `[B, n, 1]`: the poles in order, before and after scaling.
    sorted: Tensor,
    scaled: Tensor,
    /// `|coupling| z²`, with the sign of `z`.
    weights: Tensor,
    /// `[B, 1, 1]`: the scale, and `|coupling|` in it.
    scale: Tensor,
    strength: Tensor,
    /// An error of this size in the scaled matrix is lost in its rounding.
    negligible: f64,
}

impl Secular {
    fn new(poles: &Tensor, z: &Tensor, coupling: &Tensor) -> Result<Self> {
        let (p, dtype, order) = (Builder::new(poles.device()), poles.dtype(), poles.size(1)?);
        let negligible =
            0.125 * if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let (sorted, sources) = sort(poles, false)?;
        let (sorted, ranks) = (sorted.unsqueeze(2)?, sort(&sources, false)?.1.unsqueeze(1)?);
        let (pole, coupling) =
            (p.load(&poles.unsqueeze(1)?), p.load(&coupling.unsqueeze(1)?).abs());
        let scale = p.reduce(Reduction::Max, pole.abs().max(coupling), &[2], true, dtype)?;
        let (unit, z) = (p.load(&scale), p.load(&z.unsqueeze(1)?));
        let weight = coupling / unit * (z * z).max(negligible * negligible / order as f64);
        let [poles, weights] =
            p.map_many([(pole / unit, dtype), (z.lt(0).select(-weight, weight), dtype)])?;
        let (scaled, strength) =
            (p.map(p.load(&sorted) / unit, dtype)?, p.map(coupling / unit, dtype)?);
        Ok(Self { poles, ranks, sorted, scaled, weights, scale, strength, negligible })
    }

    fn order(&self) -> i64 {
        self.poles.shape()[2]
    }

    /// What is added to each gap between poles. No float holds a spread pole, only their distances.
    fn spread(&self) -> f64 {
        self.negligible / self.order() as f64
    }

    /// The distance of each pole from the one of that value and rank. Its terms have one sign.
    fn distance<'p>(&self, p: &'p Builder, value: Expr<'p>, rank: Expr<'p>) -> Expr<'p> {
        p.load(&self.poles) - value + (p.load(&self.ranks) - rank).cast(value.ty()) * self.spread()
    }

    /// The left side of the equation, at a point from which the poles are that far. It rises.
    fn equation<'p>(&self, p: &'p Builder, distance: Expr<'p>) -> Expr<'p> {
        1.0 + (p.load(&self.weights).abs() / distance).over_row(Reduction::Sum)
    }

    /// For each root, the rank of the nearer pole, and the signed distance within which it lies.
    fn brackets(&self) -> Result<[Tensor; 2]> {
        let (p, dtype, last) =
            (Builder::new(self.poles.device()), self.poles.dtype(), self.order() - 1);
        let next = Tensor::cat(&[rows(&self.scaled, &(1..last + 1))?, self.strength.clone()], 1)?;
        let (own, next) = (p.load(&self.scaled), p.load(&next));
        let rank = p.load(&p.map(p.coordinate(self.scaled.shape(), 1), DType::I64)?);
        // The last root exceeds its pole by at most the sum of the weights, which is twice the strength.
        let half = rank.eq(last).select(4.0 * next, 0.5 * (next - own + self.spread()));
        let is_upper = self.equation(&p, self.distance(&p, own, rank) - half).lt(0) & rank.lt(last);
        p.map_rows(&[2], [(rank + is_upper, DType::I64), (is_upper.select(-half, half), dtype)])
    }

    /// Each root's offset from its pole, from which the others have those `distances`. Bisecting
    /// the bits of the offset, and not its value, finds one of any magnitude to its last place.
    fn offsets(&self, distances: &Tensor, reach: &Tensor) -> Result<Tensor> {
        let dtype = reach.dtype();
        let (integer, bits) = if dtype == DType::F64 { (Type::I64, 63) } else { (Type::I32, 31) };
        let mut offsets = Tensor::zeros(reach.device(), reach.shape(), dtype)?;
        for bit in (0..bits).rev() {
            let p = Builder::new(reach.device());
            let (known, reach) = (p.load(&offsets), p.load(reach));
            let size = (known.abs().bitcast(integer) | (1_i64 << bit)).bitcast(known.ty());
            let tried = reach.lt(0).select(-size, size);
            let value = self.equation(&p, p.load(distances) - tried);
            let falls_short = size.le(reach.abs()) & reach.lt(0).select(value.ge(0), value.le(0));
            [offsets] = p.map_rows(&[2], [(falls_short.select(tried, known), dtype)])?;
        }
        Ok(offsets)
    }

    fn solve(&self) -> Result<Solved> {
        let (p, dtype) = (Builder::new(self.poles.device()), self.poles.dtype());
        let [origins, reach] = self.brackets()?;
        let at_origins = |poles| take_rows(poles, &origins.select(2, 0)?).map(|it| p.load(&it));
        let distances =
            p.map(self.distance(&p, at_origins(&self.scaled)?, p.load(&origins)), dtype)?;
        let offset = p.load(&self.offsets(&distances, &reach)?);
        let from_root = p.load(&distances) - offset;

        // Löwner's formula gives the `z` for which these roots are exact.
        let (rank, strength) = (p.coordinate(self.scaled.shape(), 1), p.load(&self.strength));
        let is_own = rank.eq(p.load(&self.ranks));
        let divisor = is_own.select(-strength, self.distance(&p, p.load(&self.scaled), rank));
        let z =
            p.load(&p.reduce(Reduction::Product, from_root / divisor, &[1], true, dtype)?).sqrt();
        let z = p.load(&p.map(p.load(&self.weights).lt(0).select(-z, z), dtype)?);
        // Times the offset, no element is over 1.
        let element = z * (offset / from_root);
        let normalized = element / (element * element).over_row(Reduction::Sum).sqrt();

        // Halves that are not coupled stay exactly as they are.
        let is_coupled = strength.gt(self.negligible) | p.load(&self.scale).is_nan();
        let [vectors] = p.map_rows(&[2], [(is_coupled.select(normalized, is_own), dtype)])?;
        let root = at_origins(&self.sorted)? + offset * p.load(&self.scale);
        let values = p.map(is_coupled.select(root, p.load(&self.sorted)), dtype)?;
        Ok(Solved { values: values.select(2, 0)?, vectors: transposed(&vectors)? })
    }
}
