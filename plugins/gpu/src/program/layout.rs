//! Which of a program's compiled kernels suits a group.

use opdock_plugin::Group;

use super::Prepared;
use super::table::Tiling;
use crate::Buffer;
use crate::geometry::Geometry;
use crate::source::Index;

/// The packs of a row that a thread can keep in registers, for each input.
pub(super) const HELD_PACKS: usize = 4;
/// With more inputs than this, the registers would spill.
const MOST_HELD_INPUTS: usize = 8;

/// The side of the squares in which inputs are transposed.
pub(super) const SQUARE: usize = 32;
/// The most bytes in one element of all staged inputs. Their squares then fit 16 KiB.
const MOST_STAGED_BYTES: usize = 14;

/// All that a compiled kernel assumes of its groups. With a width of 1 that is next to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pub(super) threads: usize,
    pub(super) index: Index,
    /// The elements in a pack.
    pub(super) width: usize,
    /// A bit for each input that has one value for a whole pack.
    pub(super) broadcast: u64,
    /// A bit for each input that is transposed through shared memory.
    pub(super) staged: u64,
    /// A team's registers hold its row.
    pub(super) held: bool,
}

impl Layout {
    /// A special layout if one is `wanted` and the group allows it, else the general one.
    pub(super) fn of<M>(
        prepared: &Prepared,
        group: &Group<'_, Buffer<M>>,
        geometry: Geometry,
        wanted: bool,
    ) -> Self {
        let shape = group.shape();
        let in_memory = prepared.operands(group).filter(|it| it.operand.buffer.is_some());
        let reaches = in_memory.map(|it| Index::reaching(shape, it.operand.strides));
        let index = reaches.fold(Index::Narrow, Index::max);
        let general = Self {
            threads: geometry.threads,
            index,
            width: 1,
            broadcast: 0,
            staged: 0,
            held: false,
        };
        if !wanted {
            return general;
        }
        let layout = general.packed(prepared, group, geometry).unwrap_or(general);
        if prepared.program.is_row_program() {
            let inputs = prepared.operands(group).filter(|it| it.is_walked && it.is_input).count();
            let fits = Tiling::rows(prepared, group, geometry, layout.width).run() <= HELD_PACKS;
            // A CPU finds the row in its cache.
            Self { held: fits && inputs <= MOST_HELD_INPUTS && !geometry.is_serial(), ..layout }
        } else if layout.width == 1 && !prepared.program.reduces() && !geometry.is_serial() {
            Self { staged: transposition(prepared, group).map_or(0, |it| it.1), ..layout }
        } else {
            layout
        }
    }

    fn packed<M>(
        self,
        prepared: &Prepared,
        group: &Group<'_, Buffer<M>>,
        geometry: Geometry,
    ) -> Option<Self> {
        let (shape, walked) =
            (group.shape(), || prepared.operands(group).filter(|it| it.is_walked));
        // An operand that is broadcast loads one element, however wide a pack is.
        let moving = walked().filter(|it| it.operand.strides.last() != Some(&0) || shape == [1]);
        let widest = moving.map(|it| it.dtype.size()).fold(1, usize::max);
        let mut packed = Self { width: geometry.pack_width(widest), ..self };
        let alignment = packed.alignment() as i64;
        // Short rows would be all tail, but a short entry should stay with the rest of its list.
        let mut packs = shape.len() == 1 || shape[shape.len() - 1] >= packed.width as i64;
        for tensor in walked() {
            let (&step, outer) = tensor.operand.strides.split_last()?;
            if tensor.is_input && step == 0 && shape != [1] {
                packed.broadcast |= 1 << tensor.k;
            } else {
                let mut starts = outer.iter().chain([&tensor.operand.offset]);
                packs &= (step == 1 || shape == [1]) && starts.all(|n| n & (alignment - 1) == 0);
            }
        }
        packs.then_some(packed)
    }

    /// In elements. A CPU loads vectors from anywhere.
    pub(super) fn alignment(self) -> usize {
        if self.threads == 1 { 1 } else { self.width }
    }
}

/// If some inputs are dense along another dimension than the last: that dimension, and a bit for
/// each of them.
pub(super) fn transposition<M>(
    prepared: &Prepared,
    group: &Group<'_, Buffer<M>>,
) -> Option<(usize, u64)> {
    let (&columns, outer) = group.shape().split_last()?;
    // A square that is mostly empty gains nothing, and nor does one whose rows share cache lines.
    let least = SQUARE as i64 / 2;
    let (mut dimension, mut staged, mut bytes) = (None, 0, 0);
    for input in prepared.operands(group).filter(|it| it.is_walked && it.is_input) {
        let strides = input.operand.strides;
        let dense = (0..outer.len()).find(|&d| strides[d] == 1 && outer[d] >= least);
        if let Some(dense) = dense.filter(|_| columns.min(strides[outer.len()]) >= least)
            && bytes + input.dtype.size() <= MOST_STAGED_BYTES
            && *dimension.get_or_insert(dense) == dense
        {
            (staged, bytes) = (staged | 1 << input.k, bytes + input.dtype.size());
        }
    }
    Some((dimension?, staged))
}
