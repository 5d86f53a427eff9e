//! The table that describes a launch of a program. `table.c` names its fields, and reads it.

use opdock_plugin::{Group, Groups};

use super::layout::{HELD_PACKS, SQUARE};
use super::{Numbered, Prepared};
use crate::geometry::Geometry;
use crate::source::divisor;
use crate::{Backend, Buffer, operation};

const HEADER_WORDS: usize = 3;
const RECORD_FIELDS: usize = 14;
const DIMENSION_FIELDS: usize = 2;

/// The fewest packs that a thread should add up before its team combines their totals.
const LEAST_RUN: usize = 4;
/// The most packs that a thread adds up in a row. Rounding errors grow with this, and not with the
/// length of a sum: further launches add up the totals, under the same limit.
const LONGEST_RUN: usize = 256;

/// How one group is divided among blocks: `results` reductions, each of `packs`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    kept_rank: usize,
    /// The dimension that the table moves to be the last but one.
    moved: Option<usize>,
    columns: usize,
    row_packs: usize,
    packs: usize,
    span: usize,
    results: usize,
    lanes: usize,
    contiguous: bool,
    rounds: usize,
    segments: usize,
    /// Where the segments' totals go, in words of scratch memory.
    partials: usize,
    /// Where the launch before left its own.
    earlier: usize,
}

impl Tiling {
    const SINGLE: Self = Self {
        kept_rank: 0,
        moved: None,
        columns: 1,
        row_packs: 1,
        packs: 1,
        span: 1,
        results: 1,
        lanes: 1,
        contiguous: true,
        rounds: 1,
        segments: 1,
        partials: 0,
        earlier: 0,
    };

    /// Walks all of `shape` in packs of `width`, and gives each block `span` of them.
    pub(super) fn map(shape: &[i64], width: usize, span: usize) -> Self {
        let (rows, columns) = shape.split_at(shape.len() - 1);
        let columns = columns[0] as usize;
        let row_packs = columns.div_ceil(width);
        let packs = rows.iter().product::<i64>() as usize * row_packs;
        Self { columns, row_packs, packs, span, segments: packs.div_ceil(span), ..Self::SINGLE }
    }

    /// Gives each block a square of that dimension and the last.
    pub(super) fn squares(shape: &[i64], dimension: usize) -> Self {
        let blocks = shape.iter().enumerate().map(|(d, &extent)| {
            let is_cut = d == dimension || d == shape.len() - 1;
            (extent as usize).div_ceil(if is_cut { SQUARE } else { 1 })
        });
        Self { moved: Some(dimension), segments: blocks.product(), ..Self::map(shape, 1, 1) }
    }

    /// A map as the interpreter runs it: every element is a result, and a thread takes `run`.
    pub(super) fn elements(shape: &[i64], run: usize) -> Self {
        let results = shape.iter().product::<i64>() as usize;
        Self { kept_rank: shape.len(), results, rounds: run, ..Self::SINGLE }
    }

    /// It depends on the group alone, so that a sum is the same in any list.
    pub(super) fn reduction<M>(
        prepared: &Prepared,
        group: &Group<'_, Buffer<M>>,
        geometry: Geometry,
        width: usize,
    ) -> Self {
        Self::walk(prepared, group, width).in_teams(geometry)
    }

    /// Gives each row to one team, which is large enough to hold it if a block is.
    pub(super) fn rows<M>(
        prepared: &Prepared,
        group: &Group<'_, Buffer<M>>,
        geometry: Geometry,
        width: usize,
    ) -> Self {
        let walk = Self::walk(prepared, group, width);
        let Self { results, packs, contiguous, .. } = walk;
        // Where neighbouring rows interleave, as windows do, a thread for each reads best. If they are
        // few, eight side by side still fill a memory transaction, and make more blocks than a warp's.
        let wanted = match contiguous || !geometry.is_filled_by(results) {
            true => packs.div_ceil(HELD_PACKS),
            false => 1,
        };
        walk.whole(geometry, geometry.lanes(results.min(8), wanted, contiguous))
    }

    /// The packs that each thread takes of a result.
    pub(super) fn run(&self) -> usize {
        self.packs.div_ceil(self.lanes)
    }

    fn walk<M>(prepared: &Prepared, group: &Group<'_, Buffer<M>>, width: usize) -> Self {
        let (kept, reduced) = group.shape().split_at(group.shape().len() - group.reduced_rank());
        let results = kept.iter().product::<i64>() as usize;
        let first = prepared.operands(group).find(|it| it.is_walked).map(|it| it.operand.strides);
        let contiguous = (first.zip(kept.len().checked_sub(1)))
            .is_none_or(|(strides, d)| strides[d] == 0 || strides.last() <= Some(&strides[d]));
        Self { kept_rank: kept.len(), results, contiguous, ..Self::map(reduced, width, usize::MAX) }
    }

    /// Gives each result to one team of so many `lanes`.
    fn whole(self, geometry: Geometry, lanes: usize) -> Self {
        let rounds = (geometry.run(self.results * self.packs) / self.packs.div_ceil(lanes)).max(1);
        Self { lanes, rounds, segments: 1, span: self.packs, ..self }
    }

    /// If this reduction leaves totals of segments, gives them room after `scratch_words` and
    /// returns the launch that combines them.
    pub(super) fn finishing(
        &mut self,
        geometry: Geometry,
        outputs: usize,
        scratch_words: &mut usize,
    ) -> Option<Self> {
        if self.segments == 1 {
            return None;
        }
        self.partials = *scratch_words;
        *scratch_words += self.results * self.segments * outputs;
        let (packs, earlier) = (self.segments, self.partials);
        Some(
            Self { columns: 1, row_packs: 1, packs, contiguous: true, earlier, ..*self }
                .in_teams(geometry),
        )
    }

    /// Gives each result to one team, or to several if it is long or the results are few.
    fn in_teams(self, geometry: Geometry) -> Self {
        let lanes = geometry.lanes(self.results, self.packs.div_ceil(LEAST_RUN), self.contiguous);
        let whole = self.whole(geometry, lanes);
        let shortest = lanes * geometry.run(0).max(4 * LEAST_RUN);
        let segments = geometry.segments(whole.blocks(geometry), self.packs, shortest);
        let span = self.packs.div_ceil(segments).min(lanes * LONGEST_RUN).next_multiple_of(lanes);
        Self { span, segments: self.packs.div_ceil(span), ..whole }
    }

    fn blocks(&self, geometry: Geometry) -> usize {
        self.results.div_ceil(self.rounds * geometry.threads / self.lanes) * self.segments
    }
}

/// The table of the groups with those indices, and the blocks that they take.
pub(super) fn write<B: Backend>(
    prepared: &Prepared,
    geometry: Geometry,
    groups: Groups<'_, Buffer<B::Memory>>,
    tilings: &[(usize, Tiling)],
    finishing: bool,
) -> (Vec<i64>, usize) {
    let operands = prepared.operand_count();
    let rank = tilings.iter().map(|&(index, _)| groups.get(index).shape().len()).max().unwrap_or(0);
    let dimension_words = DIMENSION_FIELDS + operands;
    let record_words = RECORD_FIELDS + operands + prepared.scalars.len() + rank * dimension_words;
    let mut table = vec![0; HEADER_WORDS + tilings.len() * record_words];
    let (header, records) = table.split_at_mut(HEADER_WORDS);
    header.copy_from_slice(&[tilings.len() as i64, record_words as i64, finishing.into()]);

    let mut blocks = 0;
    for ((index, tiling), record) in tilings.iter().zip(records.chunks_exact_mut(record_words)) {
        let group = &groups.get(*index);
        let (fields, rest) = record.split_at_mut(RECORD_FIELDS);
        let (offsets, rest) = rest.split_at_mut(operands);
        let (scalars, dimensions) = rest.split_at_mut(prepared.scalars.len());
        let values: [usize; RECORD_FIELDS] = [
            blocks,
            group.shape().len(),
            tiling.kept_rank,
            tiling.columns,
            divisor(tiling.row_packs),
            tiling.packs,
            tiling.span,
            tiling.results,
            tiling.lanes,
            tiling.contiguous.into(),
            tiling.rounds,
            tiling.segments,
            tiling.partials,
            tiling.earlier,
        ];
        fields.copy_from_slice(&values.map(|value| value as i64));
        blocks += tiling.blocks(geometry);

        for (word, &(index, ty)) in scalars.iter_mut().zip(&prepared.scalars) {
            *word = operation::word(ty, group.integer(index) as u64) as i64;
        }
        let start = |d: usize| {
            let swapped = tiling.moved.map(|moved| [moved, group.shape().len() - 2]);
            let pair = swapped.filter(|pair| pair.contains(&d));
            pair.map_or(d, |[first, second]| first + second - d) * dimension_words
        };
        for (d, &extent) in group.shape().iter().enumerate() {
            let fields = [extent, divisor(extent as usize) as i64];
            dimensions[start(d)..][..DIMENSION_FIELDS].copy_from_slice(&fields);
        }
        for Numbered { k, dtype, operand, .. } in prepared.operands(group) {
            offsets[k] = operand.buffer.map_or(operand.offset, |buffer| {
                let place = buffer.at(operand.offset as usize * dtype.size());
                B::address(place.memory).unwrap_or(0) as i64 + place.offset as i64
            });
            for (d, &stride) in operand.strides.iter().enumerate() {
                dimensions[start(d) + DIMENSION_FIELDS + k] = stride;
            }
        }
    }
    (table, blocks)
}
