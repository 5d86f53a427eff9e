//! Cuts a group's shape into tiles: rectangles of rows and columns, along two of its dimensions.

use std::ops::Range;

use opdock_plugin::abi::OPDOCK_MAX_RANK;

use super::code::Code;
use super::routine::BLOCK;
use super::sides::{self, Sides};
use super::{Group, Launch, Operand};

/// The elements in a tile of a program with many live values, which should all fit in the
/// first-level cache.
pub(super) const TILE: usize = 512;
/// Several tensors stream from memory fastest in turns this short, which keep the processor
/// prefetching them all.
pub(super) const STREAMING_TILE: usize = 128;
/// The most elements in a tile that an input crosses, as in a transposition. Each of its rows and
/// columns is another place in memory, so the longer they are the better.
pub(super) const CROSSED_TILE: usize = 4096;
/// A group of no more elements is likely to be in a cache already.
pub(super) const CACHED: usize = 1 << 18;
const MOST_DIMENSIONS: usize = OPDOCK_MAX_RANK as usize;

/// One side of a tile.
#[derive(Clone, Copy)]
pub(super) struct Side {
    /// The dimension that it runs along; beyond the rank for the one row of a flat tile.
    pub(super) dimension: usize,
    pub(super) length: usize,
}

/// A tile at some place in a group, which walks them all in row-major order.
///
/// The reduced dimensions come last, so the tiles of a band follow each other. If a tile's rows are
/// kept and its columns reduced, the columns span their whole dimension, unless it is a panel. So in
/// every tile of a band, a lane belongs to the same row of the program.
#[derive(Clone)]
pub(super) struct Window<'a> {
    shape: &'a [i64],
    kept_rank: usize,
    /// The sides of a tile that no edge cuts short.
    full: [Side; 2],
    /// The most lanes of a strip, if the tiles are [panels](super::panel), and else 0.
    strip_lanes: usize,
    corner: [usize; MOST_DIMENSIONS],
    pub(super) rows: Side,
    pub(super) columns: Side,
}

/// Where an operand's elements in a tile lie, in elements.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub(super) first: i64,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) row_stride: i64,
    pub(super) column_stride: i64,
}

impl Placement {
    /// That of a tile's own lanes.
    #[inline]
    pub(super) fn dense(window: &Window<'_>) -> Self {
        let (rows, columns) = (window.rows.length, window.columns.length);
        Self { first: 0, rows, columns, row_stride: columns as i64, column_stride: 1 }
    }

    /// Whether the elements lie side by side, in the order of the lanes.
    #[inline]
    pub(super) fn is_dense(self) -> bool {
        (self.columns == 1 || self.column_stride == 1)
            && (self.rows == 1 || self.row_stride == self.columns as i64)
    }
}

impl<'a> Window<'a> {
    /// The first tile of a group.
    pub(super) fn new(code: &Code, group: &Group<'a>, launch: Launch) -> Self {
        let shape = group.shape();
        let Sides { row, column, width, area, strip } = sides::choose(code, group, launch);
        let columns = Side { dimension: column, length: even_part(shape[column] as usize, width) };
        let flat = Side { dimension: usize::MAX, length: 1 };
        let rows = row.map_or(flat, |dimension| Side {
            dimension,
            length: (area / columns.length).min(shape[dimension] as usize),
        });
        let kept_rank = shape.len() - group.reduced_rank();
        let strip_lanes = strip.map_or(0, |width| even_part(columns.length, width));
        Self { shape, kept_rank, full: [rows, columns], strip_lanes, corner: [0; _], rows, columns }
    }

    #[inline]
    pub(super) fn is_panel(&self) -> bool {
        self.strip_lanes > 0
    }

    #[inline]
    pub(super) fn strip_lanes(&self) -> usize {
        self.strip_lanes
    }

    #[inline]
    fn step(&self, dimension: usize) -> usize {
        self.full.iter().find(|side| side.dimension == dimension).map_or(1, |side| side.length)
    }

    /// The number of tiles that those dimensions are cut into.
    fn tiles(&self, dimensions: Range<usize>) -> usize {
        dimensions.map(|at| (self.shape[at] as usize).div_ceil(self.step(at))).product()
    }

    /// The number of bands. In a group that reduces nothing, each is one tile.
    pub(super) fn bands(&self) -> usize {
        self.tiles(0..self.kept_rank)
    }

    pub(super) fn band_tiles(&self) -> usize {
        self.tiles(self.kept_rank..self.shape.len())
    }

    /// The lanes of a full tile, in whole blocks.
    #[inline]
    pub(super) fn tile_lanes(&self) -> usize {
        (self.full[0].length * self.full[1].length).next_multiple_of(BLOCK)
    }

    /// The lanes of a band, if all its tiles are full.
    pub(super) fn band_lanes(&self) -> usize {
        self.band_tiles() * self.tile_lanes()
    }

    /// How many of the program's rows this band has.
    #[inline]
    pub(super) fn band_rows(&self) -> usize {
        self.kept_length(self.rows) * self.kept_length(self.columns)
    }

    #[inline]
    pub(super) fn is_reduced(&self, side: Side) -> bool {
        side.dimension >= self.kept_rank
    }

    #[inline]
    fn kept_length(&self, side: Side) -> usize {
        if self.is_reduced(side) { 1 } else { side.length }
    }

    pub(super) fn seek(&mut self, mut tile: usize) {
        for dimension in (0..self.shape.len()).rev() {
            let tiles = if tile == 0 { 1 } else { self.tiles(dimension..dimension + 1) };
            self.corner[dimension] = tile % tiles * self.step(dimension);
            tile /= tiles;
        }
        self.clip();
    }

    #[inline]
    pub(super) fn advance(&mut self) {
        self.advance_along(0..self.shape.len());
    }

    /// Moves to the band's next tile, or from its last to its first.
    #[inline]
    pub(super) fn advance_in_band(&mut self) {
        self.advance_along(self.kept_rank..self.shape.len());
    }

    /// Moves from a band's first tile to that of the next.
    #[inline]
    pub(super) fn next_band(&mut self) {
        self.advance_along(0..self.kept_rank);
    }

    #[inline]
    fn advance_along(&mut self, dimensions: Range<usize>) {
        for dimension in dimensions.rev() {
            self.corner[dimension] += self.step(dimension);
            if self.corner[dimension] < self.shape[dimension] as usize {
                break;
            }
            self.corner[dimension] = 0;
        }
        self.clip();
    }

    #[inline]
    fn clip(&mut self) {
        let clipped = |Side { dimension, length }| {
            let left =
                self.shape.get(dimension).map_or(1, |&n| n as usize - self.corner[dimension]);
            Side { dimension, length: length.min(left) }
        };
        (self.rows, self.columns) = (clipped(self.full[0]), clipped(self.full[1]));
    }

    #[inline]
    pub(super) fn lanes(&self) -> usize {
        self.rows.length * self.columns.length
    }

    #[inline]
    pub(super) fn place(&self, operand: &Operand<'_>) -> Placement {
        let steps = operand.strides.iter().zip(&self.corner);
        let stride = |side: Side| operand.strides.get(side.dimension).copied().unwrap_or(0);
        Placement {
            first: steps.fold(operand.offset, |sum, (stride, &index)| {
                sum.wrapping_add(stride.wrapping_mul(index as i64))
            }),
            rows: self.rows.length,
            columns: self.columns.length,
            row_stride: stride(self.rows),
            column_stride: stride(self.columns),
        }
    }

    /// Where the band's elements lie, of an operand that has one for each row of the program.
    #[inline]
    pub(super) fn place_rows(&self, operand: &Operand<'_>) -> Placement {
        let (rows, columns) = (self.kept_length(self.rows), self.kept_length(self.columns));
        Placement { rows, columns, ..self.place(operand) }
    }

    /// Where the elements of the band's tiles find their rows' lanes, unless those are their own.
    #[inline]
    pub(super) fn spreading(&self) -> Option<Placement> {
        let side = |side: Side, full: Side| match self.is_reduced(side) {
            true => (full.length, 0),
            false => (side.length, i64::from(side.length > 1)),
        };
        let (rows, row_stride) = side(self.rows, self.full[0]);
        let (columns, column_stride) = side(self.columns, self.full[1]);
        let placement = Placement { first: 0, rows, columns, row_stride, column_stride };
        (rows * columns > self.band_rows()).then_some(placement)
    }
}

/// The length of the parts, of at most `width`, into which to cut an extent. If they are few they
/// are nearly equal, so that the last is no sliver.
fn even_part(extent: usize, width: usize) -> usize {
    match extent {
        _ if extent <= width => extent,
        _ if extent > 4 * width => width,
        _ => extent.div_ceil(extent.div_ceil(width)).next_multiple_of(BLOCK).min(width),
    }
}
