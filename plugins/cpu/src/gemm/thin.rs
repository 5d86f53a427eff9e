//! Products with few rows, whose time goes into reading `b`. So `b` is read once, where it lies,
//! and widened in registers.
//!
//! Each routine adds `a @ b` to `sums`, where `a` and `sums` have dense rows of the sums' type.

use super::matrix::{Element, Matrix, pieces};
use super::vector::{Lane, Vector, compile};
use crate::buffer::LINE;
use crate::number::Number;
use crate::simd::prefetch;

/// The rows of `a` that share each load of `b`.
const ROWS: usize = 3;
/// The lines of `b` that are read side by side.
const STREAMS: usize = 4;
/// How far a stream is prefetched, in bytes. Any farther, and it hinders the processor's own
/// prefetching: at 1024, Zen 3 reads a tenth less.
pub(super) const DISTANCE: usize = 256;

/// Calls `$routine` for each few rows of `$a` and `$sums`, with their number as its last constant.
macro_rules! by_rows {
    ($routine:ident::<$($generic:tt),*>($a:expr, $b:expr, $sums:expr)) => {
        for rows in pieces($a.shape[0], ROWS) {
            let (a, sums) = ($a.rows(rows.clone()), $sums.rows(rows.clone()));
            match rows.len() {
                1 => $routine::<$($generic),*, 1>(&a, &$b, &sums),
                2 => $routine::<$($generic),*, 2>(&a, &$b, &sums),
                _ => $routine::<$($generic),*, ROWS>(&a, &$b, &sums),
            }
        }
    };
}

/// For a `b` with dense columns, such as the weight of a linear layer: each sum is a dot product.
///
/// # Safety
/// The product is valid and as the module says, `b` holds `E`, and the machine has the vector.
pub(super) unsafe fn by_columns<V: Vector, E: Element>(a: &Matrix, b: &Matrix, sums: &Matrix) {
    // The columns of a group lie far apart, so that each stream runs on into the next group.
    let (width, spacing) = (b.shape[1], b.shape[1] / STREAMS);
    let group = |matrix: &Matrix, first: usize| {
        let mut group = matrix.columns(first..first + STREAMS);
        group.strides[1] *= spacing;
        group
    };
    // SAFETY: the caller's promise, and each group is a part of the product.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || {
                for first in 0..spacing {
                    by_rows!(dots::<V, E, STREAMS>(a, group(b, first), group(sums, first)));
                }
                for last in (STREAMS * spacing..width).map(|column| column..column + 1) {
                    let (b, sums) = (b.columns(last.clone()), sums.columns(last));
                    by_rows!(dots::<V, E, 1>(a, b, sums));
                }
            },
        );
    }
}

/// # Safety
/// As for [`by_columns`], with `R` rows and `C` columns of sums, which may have any strides.
#[inline(always)]
unsafe fn dots<V: Vector, E: Element, const C: usize, const R: usize>(
    a: &Matrix,
    b: &Matrix,
    sums: &Matrix,
) {
    let rows: [*mut V::Lane; R] = std::array::from_fn(|row| a.at(row, 0));
    let columns: [*mut E; C] = std::array::from_fn(|column| b.at(0, column));
    let (depth, line) = (a.shape[1], (LINE / size_of::<E>()).max(V::LANES));
    // SAFETY: the caller's promise, and every index is below `depth`.
    unsafe {
        let mut partial = [[V::zero(); C]; R];
        macro_rules! step {
            ($at:expr) => {
                let mut lefts = [V::zero(); R];
                for (left, row) in lefts.iter_mut().zip(rows) {
                    *left = V::load(row.add($at));
                }
                for (column, start) in columns.into_iter().enumerate() {
                    let right = V::load(start.add($at));
                    for (partial, left) in partial.iter_mut().zip(lefts) {
                        partial[column] = left.mul_add(right, partial[column]);
                    }
                }
            };
        }
        for at in (0..depth / line).map(|index| index * line) {
            for column in columns {
                prefetch(column.add(at).wrapping_byte_add(DISTANCE));
            }
            for vector in 0..line / V::LANES {
                step!(at + vector * V::LANES);
            }
        }
        for vector in depth / line * line / V::LANES..depth / V::LANES {
            step!(vector * V::LANES);
        }
        for (row, partial) in partial.into_iter().enumerate() {
            for (column, partial) in partial.into_iter().enumerate() {
                let sum = sums.at::<V::Lane>(row, column);
                *sum = (*sum).plus(partial.total());
            }
        }
        let rest = depth / V::LANES * V::LANES..depth;
        if !rest.is_empty() {
            by_elements::<V::Lane, E>(&a.columns(rest.clone()), &b.rows(rest), sums);
        }
    }
}

/// For a `b` with dense rows: each row of sums is a combination of them.
///
/// # Safety
/// As for [`by_columns`].
pub(super) unsafe fn by_rows<V: Vector, E: Element>(a: &Matrix, b: &Matrix, sums: &Matrix) {
    let (depth, width) = (b.shape[0], b.shape[1]);
    // SAFETY: the caller's promise, and each call has a part of the product.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || {
                for group in pieces(depth / STREAMS * STREAMS, STREAMS) {
                    let (a, b) = (a.columns(group.clone()), b.rows(group));
                    by_rows!(combine::<V, E, STREAMS>(a, b, sums));
                }
                for last in (depth / STREAMS * STREAMS..depth).map(|row| row..row + 1) {
                    let (a, b) = (a.columns(last.clone()), b.rows(last));
                    by_rows!(combine::<V, E, 1>(a, b, sums));
                }
            },
        );
        let rest = width / V::LANES * V::LANES..width;
        by_elements::<V::Lane, E>(a, &b.columns(rest.clone()), &sums.columns(rest));
    }
}

/// Leaves out the columns after the last whole vector.
///
/// # Safety
/// As for [`by_columns`], with `R` rows and a depth of `D`.
#[inline(always)]
unsafe fn combine<V: Vector, E: Element, const D: usize, const R: usize>(
    a: &Matrix,
    b: &Matrix,
    sums: &Matrix,
) {
    let streams: [*mut E; D] = std::array::from_fn(|row| b.at(row, 0));
    let rows: [*mut V::Lane; R] = std::array::from_fn(|row| sums.at(row, 0));
    let (width, line) = (b.shape[1], (LINE / size_of::<E>()).max(V::LANES));
    let next_group = D * b.strides[0];
    // SAFETY: the caller's promise, and every index is below `width`.
    unsafe {
        let mut weights = [[V::zero(); D]; R];
        for (row, weights) in weights.iter_mut().enumerate() {
            for (stream, weight) in weights.iter_mut().enumerate() {
                *weight = V::splat(*a.at(row, stream));
            }
        }
        macro_rules! step {
            ($at:expr) => {
                let mut totals = [V::zero(); R];
                for (stream, start) in streams.into_iter().enumerate() {
                    let right = V::load(start.add($at));
                    for (total, weights) in totals.iter_mut().zip(&weights) {
                        *total = weights[stream].mul_add(right, *total);
                    }
                }
                for (total, row) in totals.into_iter().zip(rows) {
                    total.add(V::load(row.add($at))).store(row.add($at));
                }
            };
        }
        for at in (0..width / line).map(|index| index * line) {
            for stream in streams {
                prefetch(stream.wrapping_add(at + next_group));
            }
            for vector in 0..line / V::LANES {
                step!(at + vector * V::LANES);
            }
        }
        for vector in width / line * line / V::LANES..width / V::LANES {
            step!(vector * V::LANES);
        }
    }
}

/// For what is left over after whole vectors.
///
/// # Safety
/// The product is valid, `a` and `sums` hold `T`, and `b` holds `E`.
#[inline(never)]
unsafe fn by_elements<T: Lane, E: Element>(a: &Matrix, b: &Matrix, sums: &Matrix) {
    for column in 0..sums.shape[1] {
        for row in 0..sums.shape[0] {
            // SAFETY: the caller's promise.
            unsafe {
                let term = |at| (*a.at::<T>(row, at)).times(T::read(b.at::<E>(at, column)));
                let sum = sums.at::<T>(row, column);
                *sum = (0..a.shape[1]).map(term).fold(*sum, T::plus);
            }
        }
    }
}
