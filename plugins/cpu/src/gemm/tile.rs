//! The microkernel, which keeps a tile of sums in registers for the whole depth.

use super::matrix::{Matrix, Panels};
use super::vector::{Lane, Square, Vector, compile};
use crate::buffer::LINE;
use crate::simd::{SQUARE, prefetch, prefetch_outer};

/// The rows of a tile.
pub(super) const HEIGHT: usize = 6;
/// The steps in depth from one prefetch to the next.
const BURST: usize = 16;

/// Up to [`HEIGHT`] rows of a valid product whose matrices all hold the type of the sums. `out` has
/// dense rows or dense columns. `addend` has dense rows, unless it is constant along them.
pub(super) struct Strip<'a> {
    pub(super) a: Matrix,
    pub(super) b: &'a Panels,
    pub(super) addend: Option<Matrix>,
    pub(super) out: Matrix,
    pub(super) ahead: &'a mut Ahead,
}

/// Memory that is wanted next, which the microkernel asks for a little at a time.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    /// The next cache line is `at` bytes into the run of `bytes` that begins at `run`.
    run: *const u8,
    at: usize,
    bytes: usize,
    /// The runs that are left, and the bytes from one to the next.
    runs: usize,
    pitch: usize,
    lines_per_burst: usize,
}

impl Ahead {
    pub(super) const NOTHING: Self =
        Self { run: std::ptr::null(), at: 0, bytes: 0, runs: 0, pitch: 0, lines_per_burst: 0 };

    /// All of a matrix, within that many steps of the microkernel.
    pub(super) fn new(matrix: Matrix, steps: usize) -> Self {
        let matrix = if matrix.has_dense_rows() { matrix } else { matrix.t() };
        if !matrix.has_dense_rows() || steps < BURST {
            return Self::NOTHING;
        }
        let ([runs, length], size) = (matrix.shape, matrix.element_bytes());
        let [runs, length] =
            if matrix.strides[0] == length { [1, runs * length] } else { [runs, length] };
        let run = matrix.at::<u8>(0, 0);
        let bytes = length * size + run.addr() % LINE;
        let lines_per_burst = (runs * bytes.div_ceil(LINE)).div_ceil(steps / BURST).min(BURST);
        Self { run, at: 0, bytes, runs, pitch: matrix.strides[0] * size, lines_per_burst }
    }

    #[inline(always)]
    fn advance(&mut self) {
        for _ in 0..self.lines_per_burst {
            prefetch_outer(self.run.wrapping_add(self.at));
            self.at += LINE;
            if self.at >= self.bytes {
                (self.run, self.at) = (self.run.wrapping_add(self.pitch), 0);
                self.runs = self.runs.saturating_sub(1);
                if self.runs == 0 {
                    self.lines_per_burst = 0;
                }
            }
        }
    }
}

/// Computes the tiles of that range of panels, each `VECTORS` wide but for a part of the last one.
///
/// # Safety
/// The strip is as its type says, with at most `ROWS` rows, and the machine has the vector.
pub(super) unsafe fn tiles<V: Vector, const ROWS: usize, const VECTORS: usize>(
    strip: &mut Strip<'_>,
    panels: std::ops::Range<usize>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        compile::<V>(
            #[inline(always)]
            || {
                for panel in panels {
                    let column = panel * strip.b.width;
                    prefetch_tile::<V, VECTORS>(&strip.out, column);
                    let sums = multiply::<V, ROWS, VECTORS>(strip, panel);
                    store(strip, column, sums);
                }
            },
        );
    }
}

#[inline(always)]
fn prefetch_tile<V: Vector, const VECTORS: usize>(out: &Matrix, first: usize) {
    let columns = first..first + VECTORS * V::LANES;
    if !out.has_dense_rows() {
        // The strip before has brought the line in which a column begins.
        return columns.for_each(|column| prefetch_outer(out.at::<V::Lane>(HEIGHT - 1, column)));
    }
    for row in 0..out.shape[0] {
        for column in columns.clone().step_by(LINE / size_of::<V::Lane>()) {
            prefetch(out.at::<V::Lane>(row, column));
        }
        prefetch(out.at::<V::Lane>(row, columns.end - 1));
    }
}

/// # Safety
/// As for [`tiles`].
#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(
    strip: &mut Strip<'_>,
    panel: usize,
) -> [[V; VECTORS]; ROWS] {
    let (a, b) = (&strip.a, strip.b);
    let ([height, depth], a_step, b_step) = (a.shape, a.strides[1], b.matrix.strides[0]);
    // A row that is missing is computed as a copy of the last, and not stored.
    let rows: [*mut V::Lane; ROWS] = std::array::from_fn(|row| a.at(row.min(height - 1), 0));
    let (mut at, mut right) = (0, b.matrix.at::<V::Lane>(0, 0).wrapping_add(panel * b.step));
    // SAFETY: the caller's promise. There is one step for each column of `a` and row of the panel.
    unsafe {
        let mut sums = [[V::zero(); VECTORS]; ROWS];
        macro_rules! step {
            () => {
                let mut factors = [V::zero(); VECTORS];
                for (vector, factor) in factors.iter_mut().enumerate() {
                    *factor = V::load(right.add(vector * V::LANES));
                }
                for row in 0..ROWS {
                    let left = V::splat(*rows[row].add(at));
                    for (sum, factor) in sums[row].iter_mut().zip(factors) {
                        *sum = left.mul_add(factor, *sum);
                    }
                }
                (at, right) = (at + a_step, right.wrapping_add(b_step));
            };
        }
        for _ in 0..depth / BURST {
            strip.ahead.advance();
            for _ in 0..BURST {
                step!();
            }
        }
        for _ in 0..depth % BURST {
            step!();
        }
        sums
    }
}

/// # Safety
/// As for [`tiles`].
#[inline(always)]
unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
    strip: &Strip<'_>,
    column: usize,
    sums: [[V; VECTORS]; ROWS],
) {
    let Strip { addend, out, .. } = *strip;
    // SAFETY: the caller's promise. Whole vectors are touched only where `out` has room for them.
    unsafe {
        let (width, is_transposed) = (VECTORS * V::LANES, !out.has_dense_rows());
        let has_squares = out.shape[0] == HEIGHT && width.is_multiple_of(SQUARE);
        if out.shape[1] - column < width || (is_transposed && !has_squares) {
            let mut spilled = [[V::zero(); VECTORS]; ROWS];
            for (to, from) in spilled.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *to = *from;
            }
            return store_ragged(strip, column, spilled.as_ptr().cast::<V::Lane>(), width);
        }
        let mut totals = [[V::zero(); VECTORS]; SQUARE];
        for (row, mut sums) in sums.into_iter().enumerate() {
            if row == out.shape[0] {
                break;
            }
            if let Some(addend) = addend {
                let terms = addend.at::<V::Lane>(row, column);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add(match addend.strides[1] {
                        0 => V::splat(*terms),
                        _ => V::load(terms.add(vector * V::LANES)),
                    });
                }
            }
            if is_transposed {
                totals[row] = sums;
                continue;
            }
            for (vector, sum) in sums.into_iter().enumerate() {
                sum.store(out.at::<V::Lane>(row, column).add(vector * V::LANES));
            }
        }
        if ROWS == HEIGHT && is_transposed {
            store_columns::<V::Square>(&out, column, totals.as_ptr().cast(), width);
        }
    }
}

/// Stores a tile of [`HEIGHT`] rows and whole squares.
///
/// # Safety
/// `out` has dense columns and room for the tile, and `sums` leads to [`SQUARE`] rows of `width`.
/// The machine has the vector.
#[inline(always)]
unsafe fn store_columns<S: Square>(out: &Matrix, first: usize, sums: *const S::Lane, width: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        for start in (0..width / SQUARE).map(|square| square * SQUARE) {
            let mut rows = [S::zero(); SQUARE];
            for (row, vector) in rows.iter_mut().enumerate() {
                *vector = S::load(sums.add(row * width + start));
            }
            for (index, vector) in S::transpose(rows).into_iter().enumerate() {
                let mut column = [S::Lane::default(); SQUARE];
                vector.store(column.as_mut_ptr());
                let target = out.at::<S::Lane>(0, first + start + index);
                target.copy_from_nonoverlapping(column.as_ptr(), HEIGHT);
            }
        }
    }
}

/// Stores any tile, such as one that reaches beyond the last column.
///
/// # Safety
/// As for [`tiles`], and `sums` leads to a row of `pitch` for each row of the strip.
#[inline(never)]
unsafe fn store_ragged<T: Lane>(strip: &Strip<'_>, first: usize, sums: *const T, pitch: usize) {
    let Strip { addend, out, .. } = *strip;
    for row in 0..out.shape[0] {
        for column in first..out.shape[1].min(first + pitch) {
            // SAFETY: the caller's promise.
            unsafe {
                let sum = *sums.add(row * pitch + column - first);
                *out.at(row, column) = addend.map_or(sum, |it| sum.plus(*it.at(row, column)));
            }
        }
    }
}
