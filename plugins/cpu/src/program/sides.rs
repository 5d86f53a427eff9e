//! Chooses the dimensions that a group's tiles run along, from its shape and strides.

use super::code::Code;
use super::routine::BLOCK;
use super::{Group, Launch};

/// Rows this long are worth a tile of their own, if that spares gathering them.
const LONG_ROW: usize = 128;
/// A tile of fewer elements spends more time on calls than on them.
const FAIR_TILE: usize = 64;
/// So many elements of a band stay in the second-level cache from one pass to the next.
const CACHED_BAND: usize = 1 << 16;
/// The most elements in a panel.
const PANEL: usize = 8192;
/// The lanes of a strip that comes from memory. Short strips spread the prefetches evenly.
const STREAMED_STRIP: usize = 256;
/// Calling a step takes as long as gathering this many elements.
const CALL_LANES: usize = 128;

/// The dimensions of a tile's rows and columns, and its most columns and elements.
pub(super) struct Sides {
    pub(super) row: Option<usize>,
    pub(super) column: usize,
    pub(super) width: usize,
    pub(super) area: usize,
    /// For a panel, the most lanes of a strip.
    pub(super) strip: Option<usize>,
}

/// A group's shape, and the strides of the tensor with the most elements in it.
#[derive(Clone, Copy)]
struct Leader<'a> {
    shape: &'a [i64],
    strides: &'a [i64],
}

pub(super) fn choose(code: &Code, group: &Group<'_>, launch: Launch) -> Sides {
    let shape = group.shape();
    let elements = |strides: &&[i64]| -> i64 {
        shape.iter().zip(*strides).map(|(&n, &stride)| if stride == 0 { 1 } else { n }).product()
    };
    // Of equals, `max_by_key` takes the last.
    let strides = tensor_strides(code, group).rev().max_by_key(elements);
    let leader = Leader { shape, strides: strides.unwrap_or_else(|| group.output(0).strides) };
    let sides = match code.has_rows {
        true => leader.across_rows(code, group, launch.threads),
        false => crossed(code, group),
    };
    let tile = sides.unwrap_or_else(|| leader.along_last(code.area));
    leader.panel(code, group, launch, &tile).unwrap_or(tile)
}

/// A square, if an input is contiguous along another dimension than the outputs.
fn crossed(code: &Code, group: &Group<'_>) -> Option<Sides> {
    let (shape, column) = (group.shape(), group.shape().len() - 1);
    let row = tensor_strides(code, group).find_map(|strides| {
        let along = strides[..column].iter().rposition(|&stride| stride == 1);
        along.filter(|&row| strides[column] > 1 && shape[row] > 1)
    })?;
    let (width, area) = (code.capacity.isqrt().next_power_of_two(), code.capacity);
    (shape[row] >= BLOCK as i64).then_some(Sides {
        row: Some(row),
        column,
        width,
        area,
        strip: None,
    })
}

impl Leader<'_> {
    fn extent(self, dimension: usize) -> usize {
        self.shape[dimension] as usize
    }

    /// Whether the leader's elements along `row` begin where those along `column` end.
    fn adjoins(self, row: usize, column: usize) -> bool {
        self.strides[row] == self.shape[column].wrapping_mul(self.strides[column])
    }

    /// Columns along the last dimension, with as many rows as fit.
    fn along_last(self, area: usize) -> Sides {
        let column = self.shape.len() - 1;
        let adjoining =
            (0..column).rfind(|&row| self.is_fair(row, column) && self.adjoins(row, column));
        let row = adjoining.or_else(|| self.filling_row(0..column, column));
        Sides { row: self.worth_rows(row, column, area), column, width: area, area, strip: None }
    }

    /// Columns along a kept dimension, so that a vector has one element of several rows. That suits
    /// rows that are interleaved in memory, and those too short to fill a vector.
    fn across_rows(self, code: &Code, group: &Group<'_>, threads: usize) -> Option<Sides> {
        let (kept_rank, reduced) = (self.shape.len() - group.reduced_rank(), self.shape.len() - 1);
        let distance = |at: usize| if self.strides[at] == 0 { i64::MAX } else { self.strides[at] };
        let column = (0..kept_rank).rev().min_by_key(|&kept| distance(kept))?;
        let is_interleaved = distance(column) < distance(reduced)
            && (self.extent(column) >= BLOCK / 2 || self.adjoins(reduced, column));
        let is_short = self.extent(reduced) < BLOCK && self.extent(column) > self.extent(reduced);
        if !is_interleaved && !is_short {
            return None;
        }
        let outer = self.filling_row((0..kept_rank).filter(|&kept| kept != column), column);
        let row = outer.filter(|&outer| self.shape[outer] > self.shape[reduced]).unwrap_or(reduced);
        let (mut width, area) = (code.area, code.area);
        if code.passes.len() > 1 {
            // Each band is one thread's, and is read once for each pass.
            let rows = group.numel() / group.reduced_numel();
            let cached = (CACHED_BAND / group.reduced_numel()).max(LONG_ROW);
            width = area.min(cached.min(rows.div_ceil(threads)).next_multiple_of(BLOCK));
        }
        let row = self.worth_rows(Some(row), column, width);
        Some(Sides { row, column, width, area, strip: None })
    }

    /// A panel with the columns of `tile`, if every operand allows it and it is faster.
    fn panel(self, code: &Code, group: &Group<'_>, launch: Launch, tile: &Sides) -> Option<Sides> {
        let (column, kept_rank) = (tile.column, self.shape.len() - group.reduced_rank());
        if self.extent(column) < BLOCK || !prefers_panel(code, group, tile) {
            return None;
        }
        let is_across = code.has_rows && column < kept_rank;
        let width = if is_across { tile.width } else { PANEL };
        let columns = self.extent(column).min(width);
        // A home must hold a block for each row.
        let mut rows = (PANEL / columns).min(code.area / BLOCK);
        let mut row = if is_across { Some(self.shape.len() - 1) } else { column.checked_sub(1) };
        if code.has_rows && !is_across {
            let cached = CACHED_BAND / group.reduced_numel();
            let band = rows.min(if code.passes.len() > 1 { cached } else { rows });
            let band = band.min(group.numel() / group.reduced_numel() / launch.threads);
            match kept_rank.checked_sub(1) {
                Some(kept) if row == Some(kept) || (band > 1 && self.adjoins(kept, column)) => {
                    (row, rows) = (Some(kept), band.max(1));
                }
                _ => {}
            }
        }
        let strip = match (launch.is_large && !is_across, code.has_rows) {
            (false, _) => code.area,
            (true, false) => STREAMED_STRIP,
            (true, true) => 2 * STREAMED_STRIP,
        };
        Some(Sides { row, column, width, area: rows * columns, strip: Some(strip.min(code.area)) })
    }

    fn is_fair(self, row: usize, column: usize) -> bool {
        self.extent(row) * self.extent(column) >= FAIR_TILE
    }

    /// The last of some dimensions that makes a fair tile with `column`, or else the longest.
    fn filling_row(
        self,
        mut rows: impl DoubleEndedIterator<Item = usize> + Clone,
        column: usize,
    ) -> Option<usize> {
        let longest = rows.clone().max_by_key(|&row| self.shape[row]);
        rows.rfind(|&row| self.is_fair(row, column)).or(longest)
    }

    /// `row`, unless the columns are so many that one row at a time is faster.
    fn worth_rows(self, row: Option<usize>, column: usize, width: usize) -> Option<usize> {
        let columns = self.extent(column);
        row.filter(|&row| {
            columns.min(width) < LONG_ROW || (2 * columns <= width && self.adjoins(row, column))
        })
    }
}

/// Whether every operand can be used where it lies along the columns of `tile`, and calling each
/// step for each row costs less than gathering them.
fn prefers_panel(code: &Code, group: &Group<'_>, tile: &Sides) -> bool {
    let inputs = code.inputs().map(|port| (group.input(port.index), 0..=1));
    let operands = inputs.chain(code.outputs().map(|port| (group.output(port.index), 1..=1)));
    let (columns, mut gathers) = (group.shape()[tile.column], 0);
    for (operand, allowed) in operands {
        let stride = operand.strides[tile.column];
        if operand.buffer.is_none() || !allowed.contains(&stride) {
            return false;
        }
        let row_stride = tile.row.map_or(0, |row| operand.strides[row]);
        gathers += usize::from(row_stride != stride * columns && row_stride != 0);
    }
    let calls = code.passes.iter().map(|pass| 1 + pass.body.len() + pass.totals.len());
    let spreads = code.passes.iter().map(|pass| pass.spreads.len());
    let gathered = (gathers + spreads.sum::<usize>()) * columns as usize;
    tile.row.is_none() || gathered >= CALL_LANES * calls.sum::<usize>()
}

/// The strides of the tensors that are read for each element.
fn tensor_strides<'a>(
    code: &Code,
    group: &Group<'a>,
) -> impl DoubleEndedIterator<Item = &'a [i64]> {
    let inputs = code.inputs().map(|port| group.input(port.index));
    inputs.filter(|input| input.buffer.is_some()).map(|input| input.strides)
}
