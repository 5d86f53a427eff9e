//! Moves the elements in a window between a strided tensor and dense lanes.

use super::Operand;
use super::machine::address;
use super::routine::{BLOCK, Slot};
use super::tiling::Placement;
use crate::buffer::{LINE, copy_row};
use crate::number::with_word;
use crate::simd::{Level, SQUARE, prefetch_outer};

/// Elements in rows and columns. The strides are in elements.
#[derive(Clone, Copy)]
pub(super) struct Rectangle {
    pub(super) start: *mut u8,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) row_stride: usize,
    pub(super) column_stride: usize,
}

impl Rectangle {
    #[inline]
    pub(super) fn new(start: *mut u8, placement: Placement) -> Self {
        Self {
            start,
            rows: placement.rows,
            columns: placement.columns,
            row_stride: placement.row_stride as usize,
            column_stride: placement.column_stride as usize,
        }
    }

    /// That many elements side by side.
    #[inline]
    pub(super) fn row(start: *mut u8, columns: usize) -> Self {
        Self { start, rows: 1, columns, row_stride: 0, column_stride: 1 }
    }

    #[inline(always)]
    fn at<T>(&self, row: usize, column: usize) -> *mut T {
        self.start.cast::<T>().wrapping_add(row * self.row_stride + column * self.column_stride)
    }
}

/// The loops that move elements of one size.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) size: usize,
    gather: unsafe fn(*mut u8, &Rectangle),
    scatter: unsafe fn(&Rectangle, *const u8, bool),
}

impl Transfer {
    pub(super) fn new<L: Level>(size: usize) -> Self {
        with_word!(size, |Word| Self {
            size,
            gather: gather::<L, Word>,
            scatter: scatter::<L, Word>
        })
    }

    /// The lanes of an input so placed: in the tensor itself if they are dense, else at home.
    ///
    /// # Safety
    /// The placement lies in the input, and `home` holds its lanes and a spare block.
    #[inline]
    pub(super) unsafe fn load(self, home: Slot, input: &Operand<'_>, placement: Placement) -> Slot {
        // SAFETY: the caller's promise; a position has lanes of i64.
        unsafe {
            match address(input, placement.first, self.size) {
                Some(start) if placement.is_dense() => Slot { start, ..home },
                Some(start) => self.gather(home, start, placement),
                None => {
                    positions(home.start.cast(), placement);
                    home
                }
            }
        }
    }

    /// Brings home the elements so placed from `start` on. If they are all one, it takes a block.
    ///
    /// # Safety
    /// They may be read, and `home` holds their lanes and a spare block.
    #[inline]
    pub(super) unsafe fn gather(self, home: Slot, start: *mut u8, placement: Placement) -> Slot {
        let mut source = Rectangle::new(start, placement);
        let uniform = source.column_stride == 0 && (source.rows == 1 || source.row_stride == 0);
        if uniform {
            (source.rows, source.columns) = (1, BLOCK);
        }
        // SAFETY: the caller's promise.
        unsafe { (self.gather)(home.start, &source) };
        Slot { pitch: if uniform { 0 } else { home.pitch }, ..home }
    }

    /// Asks for an operand's elements so placed, if they lie in runs along either side.
    pub(super) fn prefetch(self, operand: &Operand<'_>, placement: Placement) {
        let Some(start) = address(operand, placement.first, self.size) else { return };
        let Placement { rows, columns, .. } = placement;
        let (runs, pitch, length) = match placement {
            _ if placement.is_dense() => (1, 0, rows * columns),
            Placement { column_stride: 1, row_stride, .. } => (rows, row_stride, columns),
            Placement { row_stride: 1, column_stride, .. } => (columns, column_stride, rows),
            _ => return,
        };
        for run in (0..runs).map(|run| start.wrapping_add(run * pitch as usize * self.size)) {
            (0..length * self.size)
                .step_by(LINE)
                .for_each(|byte| prefetch_outer(run.wrapping_add(byte)));
        }
    }

    /// With `streams`, long rows bypass the cache.
    ///
    /// # Safety
    /// The rectangle may be written, and `lanes` are as many as its elements and apart from them.
    /// With `streams`, as for [`Level::stream`].
    #[inline]
    pub(super) unsafe fn store(self, target: &Rectangle, lanes: *const u8, streams: bool) {
        // SAFETY: the caller's promise.
        unsafe { (self.scatter)(target, lanes, streams) }
    }
}

/// # Safety
/// `lanes` has room for the placement's.
unsafe fn positions(lanes: *mut i64, placement: Placement) {
    // SAFETY: the caller's promise.
    let lanes =
        unsafe { std::slice::from_raw_parts_mut(lanes, placement.rows * placement.columns) };
    let mut first = placement.first;
    for row in lanes.chunks_exact_mut(placement.columns) {
        let mut position = first;
        for lane in row {
            (*lane, position) = (position, position.wrapping_add(placement.column_stride));
        }
        first = first.wrapping_add(placement.row_stride);
    }
}

/// # Safety
/// The rectangle may be read, `lanes` has room for it and a spare block, and the machine has `L`.
unsafe fn gather<L: Level, T: Copy>(lanes: *mut u8, source: &Rectangle) {
    let (lanes, source) = (lanes.cast::<T>(), *source);
    let Rectangle { rows, columns, .. } = source;
    // SAFETY: the caller's promise. Only the first case writes beyond a row, by less than a block,
    // and it does so before the next row is written.
    unsafe {
        let level = L::assume();
        level.compile(
            #[inline(always)]
            || match source.column_stride {
                0 => {
                    for row in 0..rows {
                        let block = [*source.at::<T>(row, 0); BLOCK];
                        for column in (0..columns).step_by(BLOCK) {
                            lanes.add(row * columns + column).cast::<[T; BLOCK]>().write(block);
                        }
                    }
                }
                1 => (0..rows).for_each(|row| {
                    copy_row(lanes.add(row * columns), source.at(row, 0), columns);
                }),
                _ if source.row_stride == 1 && size_of::<T>() == 4 => {
                    let (whole_rows, whole_columns) =
                        (rows - rows % SQUARE, columns - columns % SQUARE);
                    for column in (0..whole_columns).step_by(SQUARE) {
                        for row in (0..whole_rows).step_by(SQUARE) {
                            let target = (lanes.add(row * columns + column).cast(), columns);
                            level.transpose(target, (source.at(row, column), source.column_stride));
                        }
                    }
                    let first = |row| if row < whole_rows { whole_columns } else { 0 };
                    gather_one_by_one(lanes, &source, first);
                }
                // Down the columns, since rows a large stride apart would evict each other.
                _ if source.row_stride == 1 && rows >= SQUARE => {
                    for column in 0..columns {
                        for row in 0..rows {
                            lanes
                                .add(row * columns + column)
                                .write_volatile(*source.at(row, column));
                        }
                    }
                }
                // Strided windows, as in pooling: a constant stride turns into shuffles.
                2 if columns >= BLOCK => {
                    gather_one_by_one(lanes, &Rectangle { column_stride: 2, ..source }, |_| 0);
                }
                _ => gather_one_by_one(lanes, &source, |_| 0),
            },
        );
    }
}

/// Gathers each row from its `first` column on.
///
/// # Safety
/// As for [`gather`].
#[inline(always)]
unsafe fn gather_one_by_one<T: Copy>(
    lanes: *mut T,
    source: &Rectangle,
    first: impl Fn(usize) -> usize,
) {
    for row in 0..source.rows {
        for column in first(row)..source.columns {
            // SAFETY: the caller's promise.
            unsafe { *lanes.add(row * source.columns + column) = *source.at(row, column) };
        }
    }
}

/// # Safety
/// As for [`Transfer::store`].
unsafe fn scatter<L: Level, T: Copy>(target: &Rectangle, lanes: *const u8, streams: bool) {
    let mut target = *target;
    if target.column_stride == 1 && target.row_stride == target.columns {
        target = Rectangle::row(target.start, target.rows * target.columns);
    }
    let Rectangle { rows, columns, .. } = target;
    // SAFETY: the caller's promise, and the machine has the level that the transfer was made for.
    unsafe {
        let level = L::assume();
        level.compile(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (to, from) = (target.at::<T>(row, 0), lanes.cast::<T>().add(row * columns));
                    if target.column_stride != 1 {
                        (0..columns).for_each(|column| *target.at(row, column) = *from.add(column));
                    } else if streams && columns * size_of::<T>() >= 2 * LINE {
                        level.stream(to.cast(), from.cast(), columns * size_of::<T>());
                    } else {
                        copy_row(to, from, columns);
                    }
                }
            },
        );
    }
}
