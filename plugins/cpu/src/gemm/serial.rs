//! One thread's product, cut into blocks that suit its caches.
//!
//! A block of `b` is packed to lie in the second-level cache. Each strip of six rows of `a` stays
//! in the first while it meets all of that block, and is read where it lies if it can be.

use std::ops::Range;

use super::matrix::{Matrix, Panels, Product, pieces};
use super::tile::{Ahead, HEIGHT, Strip};
use super::{Gemm, Sum, WORKSPACE};
use crate::buffer::{LINE, Shared};

/// The parts of a workspace, in bytes: for the panels, for rows of `a`, and for sums that `out`
/// cannot hold as they grow.
const PANELS: Range<usize> = 0..512 << 10;
const LEFT: Range<usize> = PANELS.end..PANELS.end + (256 << 10);
const SUMS: Range<usize> = LEFT.end..WORKSPACE;

/// The most bytes in a row of a strip.
const STRIP_ROW: usize = 3072;
/// A matrix that spans no more bytes stays in the first-level cache, whatever its strides.
const FIRST_CACHE: usize = 24 << 10;
/// The rows of `a` that are transposed at once: whole strips, and whole squares.
const TRANSPOSED_ROWS: usize = 24;
/// The microkernel stores a transposed `out` itself if it has that many steps to hide each tile's
/// stores behind, and if a cache line for each column stays in the cache until the next strip.
const TRANSPOSING_DEPTH: usize = 128;
const TRANSPOSING_WIDTH: usize = 128;
/// Up to this many rows, packing `b` takes longer than it saves.
const THIN: usize = 8;

/// How a product is computed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// [`thin::by_columns`](super::thin::by_columns).
    ByColumns,
    /// [`thin::by_rows`](super::thin::by_rows).
    ByRows,
    Tiles,
}

impl Product {
    /// The product or its transpose, whichever is faster, and how to compute that.
    pub(super) fn arranged(self) -> (Self, Method) {
        let [rows, columns] = self.out.shape;
        let wide = if columns < rows { self.t() } else { self };
        let ([rows, columns], depth) = (wide.out.shape, wide.a.shape[1]);
        if rows <= THIN {
            // Each dot product ends by summing a vector's lanes, which a short one does not repay.
            if wide.b.strides[0] == 1 && depth >= 12 * rows {
                return (wide, Method::ByColumns);
            } else if wide.b.has_dense_rows() && (rows <= HEIGHT / 2 || columns * depth > 1 << 14) {
                return (wide, Method::ByRows);
            }
        }
        // A large `b` with dense columns is better read where it lies, as `a`, than transposed.
        if wide.b.strides[0] == 1 && 2 * rows <= depth.min(columns) && rows >= 12 {
            return (wide.t(), Method::Tiles);
        }
        (if self.out.has_dense_rows() { self } else { self.t() }, Method::Tiles)
    }
}

/// The size of the fewest equal pieces of `extent` that are at most `most`, in whole grains.
fn even(extent: usize, most: usize, grain: usize) -> usize {
    match extent <= most {
        true => extent,
        false => extent.div_ceil(extent.div_ceil(most / grain * grain)).next_multiple_of(grain),
    }
}

impl<T: Sum> Gemm<'_, T> {
    /// # Safety
    /// The product is valid, and not empty.
    pub(crate) unsafe fn multiply(&mut self, product: Product) {
        let (product, method) = product.arranged();
        // SAFETY: the caller's promise.
        unsafe { self.multiply_by(product, method) }
    }

    /// It is fastest if the panels fit the second-level cache, and `a` and `out` have dense rows of
    /// `T`.
    ///
    /// # Safety
    /// The product is valid, and not empty. The panels are this multiplier's, and still in memory.
    pub(crate) unsafe fn multiply_packed(
        &mut self,
        a: Matrix,
        b: Panels,
        addend: Option<Matrix>,
        out: Matrix,
    ) {
        let product = Product { a, b: b.matrix, addend, out };
        // SAFETY: the caller's promise.
        unsafe {
            self.in_blocks(
                product,
                self.tile_block(&product),
                Method::Tiles,
                |part, depth, columns| {
                    self.strips(part, b.rows(depth).columns(columns));
                },
            );
        }
    }

    /// # Safety
    /// The product is valid and not empty, and its transpose or itself was arranged for the method.
    pub(super) unsafe fn multiply_by(&mut self, product: Product, method: Method) {
        let (rows, format) = (product.a.shape[0], self.routines.format(product.b.dtype));
        let (routine, sum_bytes) = match method {
            Method::ByColumns => (format.by_columns, SUMS.len()),
            Method::ByRows => (format.by_rows, FIRST_CACHE),
            // SAFETY: the caller's promise, and the panels have their part of the workspace.
            Method::Tiles => unsafe {
                return self.in_blocks(
                    product,
                    self.tile_block(&product),
                    Method::Tiles,
                    |part, _, _| {
                        self.strips(part, self.panels_for(&part));
                    },
                );
            },
        };
        let fitting = |extent, bytes: usize| even(extent, bytes / size_of::<T>() / rows, 64);
        let block = [
            fitting(product.b.shape[0], LEFT.len() / 2),
            fitting(product.b.shape[1], sum_bytes / 2),
        ];
        // SAFETY: the caller's promise, and a block of `a` fits its part of the workspace.
        unsafe {
            self.in_blocks(product, block, method, |Product { a, b, addend, out }, _, _| {
                let zero = T::default();
                let start = addend.unwrap_or(Matrix::new(&raw const zero, out.shape, [0, 0]));
                if start.at::<T>(0, 0) != out.at(0, 0) {
                    self.copy(out, start);
                }
                let is_ready = a.dtype == T::DTYPE && a.has_dense_rows();
                routine(&if is_ready { a } else { self.widened(a) }, &b, &out);
            });
        }
    }

    /// The depth and the columns of a block of panels.
    pub(super) fn tile_block(&self, product: &Product) -> [usize; 2] {
        let [depth, columns] = product.b.shape;
        let depth = even(depth, STRIP_ROW / size_of::<T>(), 16);
        let most = self.routines.panel_bytes / size_of::<T>();
        match depth * (columns + self.width()) <= most && columns <= 1024 {
            true => [depth, columns],
            false => [depth, even(columns, (most / depth).min(1024), self.width())],
        }
    }

    /// Calls `multiply` for each block of that depth and width, with the rows and columns of `b`
    /// that it covers. A block's `out` and `addend` are as a [`Strip`] wants them.
    ///
    /// # Safety
    /// The product is valid, and `multiply` computes what it is given.
    #[inline(always)]
    unsafe fn in_blocks(
        &self,
        product: Product,
        [depth, width]: [usize; 2],
        method: Method,
        multiply: impl Fn(Product, Range<usize>, Range<usize>),
    ) {
        let is_ready = |matrix: &Matrix| matrix.dtype == T::DTYPE && matrix.has_dense_rows();
        let ([rows, columns], is_direct) = (product.out.shape, is_ready(&product.out));
        let transposes = method == Method::Tiles
            && is_ready(&product.out.t())
            && depth >= TRANSPOSING_DEPTH
            && width <= TRANSPOSING_WIDTH;
        let height = match is_direct || rows * Self::pitch(width) * size_of::<T>() <= SUMS.len() {
            true => rows,
            false => even(rows, SUMS.len() / size_of::<T>() / Self::pitch(width), HEIGHT),
        };
        for columns in pieces(columns, width) {
            for rows in pieces(rows, height) {
                let Product { a, b, mut addend, out } = product.block(rows, columns.clone());
                let sums = if is_direct { out } else { self.scratch(SUMS, out.shape) };
                let is_constant = |it: &Matrix| it.dtype == T::DTYPE && it.strides[1] == 0;
                if let Some(terms) = addend.filter(|it| !is_ready(it) && !is_constant(it)) {
                    // SAFETY: the caller's promise. An addend that is `out` is ready if that is.
                    unsafe { self.copy(sums, terms) };
                    addend = Some(sums);
                }
                for part in pieces(a.shape[1], depth) {
                    let (a, b) = (a.columns(part.clone()), b.rows(part.clone()));
                    let out = if transposes && part.end == product.b.shape[0] { out } else { sums };
                    multiply(Product { a, b, addend, out }, part, columns.clone());
                    addend = Some(sums);
                }
                if !is_direct && !transposes {
                    // SAFETY: the caller's promise.
                    unsafe { self.copy(out, sums) };
                }
            }
        }
    }

    /// # Safety
    /// The block is valid, and no larger than [`tile_block`](Self::tile_block) allows.
    unsafe fn panels_for(&self, Product { b, .. }: &Product) -> Panels {
        let is_whole = b.shape[1].is_multiple_of(self.routines.lanes);
        if b.dtype == T::DTYPE && b.has_dense_rows() && is_whole && span(b) <= FIRST_CACHE {
            return Panels::in_place(*b, self.width());
        }
        let memory = Shared::new(self.workspace.at(PANELS.start).cast());
        // SAFETY: the caller's promise, and the workspace is locked.
        unsafe { self.pack(*b, memory.slice_mut(0..PANELS.len() / size_of::<T>())) }
    }

    /// Multiplies by `b`, in place of the block's own.
    ///
    /// # Safety
    /// The block is one from [`in_blocks`](Self::in_blocks), and `b` has its shape.
    unsafe fn strips(&self, Product { a, addend, out, .. }: Product, b: Panels) {
        let ([rows, depth], width) = (a.shape, self.width());
        let is_ready = a.dtype == T::DTYPE && (a.has_dense_rows() || span(&a) <= FIRST_CACHE);
        let height = if is_ready || a.has_dense_rows() { HEIGHT } else { TRANSPOSED_ROWS };
        let whole = out.shape[1] >> width.ilog2();
        let rest = (out.shape[1] - whole * width).div_ceil(self.routines.lanes);
        let steps = height / HEIGHT * (whole + rest.min(1)) * depth;
        for group in pieces(rows, height) {
            // The rows after the last are likely to be the next block's.
            let mut ahead = match span(&a) > FIRST_CACHE {
                true => Ahead::new(a.rows(group.end..group.end + height), steps),
                false => Ahead::NOTHING,
            };
            // SAFETY: the caller's promise, and a group fits its part of the workspace.
            unsafe {
                let left = a.rows(group.clone());
                let left = if is_ready { left } else { self.widened(left) };
                for within in pieces(group.len(), HEIGHT) {
                    let own = |it: Matrix| it.rows(group.clone()).rows(within.clone());
                    let (a, pairs) = (left.rows(within.clone()), (within.len() - 1) / 2);
                    let (addend, out) = (addend.map(own), own(out));
                    let mut strip = Strip { a, b: &b, addend, out, ahead: &mut ahead };
                    if let Some(widest) = self.routines.tiles.last().filter(|_| whole > 0) {
                        widest[pairs](&mut strip, 0..whole);
                    }
                    if rest > 0 {
                        self.routines.tiles[rest - 1][pairs](&mut strip, whole..whole + 1);
                    }
                }
            }
        }
    }

    /// A copy of rows of `a`, dense and in `T`, which lasts until the next.
    ///
    /// # Safety
    /// They are part of a valid product.
    unsafe fn widened(&self, a: Matrix) -> Matrix {
        let copy = self.scratch(LEFT, a.shape);
        // SAFETY: the caller's promise, and the workspace is locked.
        unsafe { self.copy(copy, a) };
        copy
    }

    /// A matrix in that part of the workspace.
    fn scratch(&self, part: Range<usize>, shape @ [rows, columns]: [usize; 2]) -> Matrix {
        let pitch = Self::pitch(columns);
        assert!(rows * pitch * size_of::<T>() <= part.len(), "a block outgrew the workspace");
        Matrix::new(self.workspace.at(part.start).cast::<T>(), shape, [pitch, 1])
    }

    /// An odd number of cache lines, so that rows do not compete for the same sets.
    fn pitch(columns: usize) -> usize {
        let line = LINE / size_of::<T>();
        (columns.div_ceil(line) | 1) * line
    }
}

/// The bytes from a matrix's first element to its last.
fn span(matrix: &Matrix) -> usize {
    let reach = |axis: usize| (matrix.shape[axis] - 1) * matrix.strides[axis];
    (reach(0) + reach(1) + 1) * matrix.element_bytes()
}
