//! Copies of matrices, which pack, transpose, widen and round.

use super::matrix::{Element, Matrix, Panels, pieces};
use super::vector::{Lane, Square, compile};
use crate::simd::{SQUARE, prefetch};

/// # Safety
/// Both lie in memory, apart, and have one shape. `from` holds `S` and `to` holds `D`, which the
/// vector can load and store, and the machine has the vector. The panels' rows are dense, and
/// their width is a multiple of [`SQUARE`], unless there is but one.
pub(super) unsafe fn copy<V: Square, S: Element, D: Element>(to: &Panels, from: &Matrix) {
    // SAFETY: the caller's promise.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || match from.strides {
                _ if !to.matrix.has_dense_rows() => by_elements::<V::Lane, S, D>(to, from, 0),
                [_, 0 | 1] => by_rows::<V, S, D>(to, from),
                [1, _] => by_squares::<V, S, D>(to, from),
                _ => by_elements::<V::Lane, S, D>(to, from, 0),
            },
        );
    }
}

/// # Safety
/// As for [`copy`], where each row of `from` is dense or constant.
#[inline(always)]
unsafe fn by_rows<V: Square, S: Element, D: Element>(to: &Panels, from: &Matrix) {
    let ([height, width], is_constant) = (from.shape, from.strides[1] == 0);
    // SAFETY: the caller's promise.
    unsafe {
        for row in 0..height {
            let (source, mut target) = (from.at::<S>(row, 0), to.matrix.at::<D>(row, 0));
            let ahead = from.at::<S>(row + 4, 0);
            for columns in pieces(width, to.width) {
                let whole = columns.len() / SQUARE * SQUARE;
                for at in (0..whole / SQUARE).map(|vector| vector * SQUARE) {
                    if is_constant {
                        V::splat(V::Lane::read(source)).store(target.add(at));
                    } else {
                        prefetch(ahead.wrapping_add(columns.start + at));
                        V::load(source.add(columns.start + at)).store(target.add(at));
                    }
                }
                for at in whole..columns.len() {
                    V::Lane::read(from.at::<S>(row, columns.start + at)).write(target.add(at));
                }
                target = target.wrapping_add(to.step);
            }
        }
    }
}

/// # Safety
/// As for [`copy`], where the columns of `from` are dense.
#[inline(always)]
unsafe fn by_squares<V: Square, S: Element, D: Element>(to: &Panels, from: &Matrix) {
    let ([height, width], pitch) = (from.shape, to.matrix.strides[0]);
    let whole = height / SQUARE * SQUARE;
    // SAFETY: the caller's promise.
    unsafe {
        for (panel, columns) in pieces(width, to.width).enumerate() {
            let (from, squares) = (from.columns(columns.clone()), columns.len() / SQUARE);
            let target = to.matrix.at::<D>(0, 0).add(panel * to.step);
            // Two abreast, so that a cache line of the target is written whole before the next.
            for pair in pieces(squares, 2) {
                for row in (0..whole / SQUARE).map(|square| square * SQUARE) {
                    for first in pair.clone().map(|square| square * SQUARE) {
                        let mut square = [V::zero(); SQUARE];
                        for (column, vector) in square.iter_mut().enumerate() {
                            prefetch(from.at::<S>(row, first + column + 2 * SQUARE));
                            *vector = V::load(from.at::<S>(row, first + column));
                        }
                        for (index, vector) in V::transpose(square).into_iter().enumerate() {
                            vector.store(target.add((row + index) * pitch + first));
                        }
                    }
                }
            }
            let rest = squares * SQUARE..columns.len();
            if !rest.is_empty() {
                let to = Matrix::new(target.add(rest.start), [height, rest.len()], [pitch, 1]);
                let from = from.columns(rest).rows(0..whole);
                by_elements::<V::Lane, S, D>(&Panels::in_place(to, SQUARE), &from, 0);
            }
        }
        by_elements::<V::Lane, S, D>(to, from, whole);
    }
}

/// Copies the rows from `first` on.
///
/// # Safety
/// As for [`copy`], with any strides.
#[inline(never)]
unsafe fn by_elements<T: Lane, S: Element, D: Element>(to: &Panels, from: &Matrix, first: usize) {
    for row in first..from.shape[0] {
        for (panel, columns) in pieces(from.shape[1], to.width).enumerate() {
            for (at, column) in columns.enumerate() {
                let target = to.matrix.at::<D>(row, at).wrapping_add(panel * to.step);
                // SAFETY: the caller's promise.
                unsafe { T::read(from.at::<S>(row, column)).write(target) }
            }
        }
    }
}
