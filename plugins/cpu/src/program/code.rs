//! A program as steps on numbered slots, in one or more passes over each row.
//!
//! Pointwise code has one pass and no totals. Code whose outputs reduce is a row program of one
//! pass, with only outputs for each row.

use super::lower::Parameter;
use super::reducer::Reducer;
use super::routine::Step;
use super::softmax::Softmax;
use super::transfer::Transfer;

/// How many lanes a slot's own memory has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Room {
    /// One block of equal lanes, for a value that a whole group shares.
    Block,
    Tile,
    /// The accumulators of a [cascade](super::cascade), the first of which ends with the total.
    Cascade,
    /// None, since the slot lies in the row cache.
    Cache,
}

/// A slot's own memory, within a machine's.
#[derive(Clone, Copy)]
pub(super) struct Home {
    pub(super) offset: usize,
    /// The bytes in a lane.
    pub(super) size: usize,
    pub(super) room: Room,
}

/// An input or output that varies within a group. Its slot points straight into the tensor where
/// it can, and else to its home, to or from which the elements are moved.
pub(super) struct Port {
    /// Among the program's inputs, or its outputs.
    pub(super) index: usize,
    pub(super) slot: usize,
    pub(super) transfer: Transfer,
    /// For an output: the slots of the inputs and cached values that are read after it is computed.
    /// It may be written in place only if it is none of them.
    pub(super) read_later: Vec<usize>,
}

/// Repeats a value that has a lane for each row, so that it has one for each element of a tile.
pub(super) struct Spread {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) transfer: Transfer,
}

/// A reduction that a pass accumulates.
pub(super) struct Total {
    pub(super) reducer: Reducer,
    /// The factors of each term. If the reducer does not multiply, both are the term.
    pub(super) sources: [usize; 2],
    pub(super) slot: usize,
}

/// One walk over the elements of some rows.
#[derive(Default)]
pub(super) struct Pass {
    /// The steps for each row that come before the walk.
    pub(super) preamble: Vec<Step>,
    pub(super) spreads: Vec<Spread>,
    pub(super) inputs: Vec<Port>,
    pub(super) body: Vec<Step>,
    pub(super) totals: Vec<Total>,
    /// Only the last pass has any, since an output may be an input.
    pub(super) outputs: Vec<Port>,
    /// The slots that move along a panel, but for those of the outputs.
    pub(super) tracked: Vec<usize>,
    /// The slots of the inputs that no earlier pass reads.
    pub(super) fresh: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Code {
    /// Tells a machine whether it is already laid out for this code. Never 0.
    pub(super) id: u64,
    /// One for each slot.
    pub(super) homes: Vec<Home>,
    /// The size of a machine's memory.
    pub(super) bytes: usize,
    pub(super) constants: Vec<(usize, u64)>,
    pub(super) parameters: Vec<(usize, Parameter)>,
    /// Steps on one lane, run when a parameter has changed.
    pub(super) prologue: Vec<Step>,
    /// The uniform slots that later steps read, whose first lane must so fill its block.
    pub(super) filled: Vec<usize>,
    pub(super) row_inputs: Vec<Port>,
    /// At least one.
    pub(super) passes: Vec<Pass>,
    /// The steps for each row that come after the last pass.
    pub(super) epilogue: Vec<Step>,
    pub(super) row_outputs: Vec<Port>,
    /// Its groups have reduced dimensions.
    pub(super) has_rows: bool,
    /// The slots of the values that one pass leaves in the row cache for later ones.
    pub(super) cached: Vec<usize>,
    /// If there are any: code that computes them again, for rows that the cache cannot hold.
    pub(super) uncached: Option<Box<Code>>,
    /// If the whole program is one.
    pub(super) softmax: Option<Softmax>,
    /// The lanes in an ordinary tile.
    pub(super) area: usize,
    /// The most lanes that a home holds: at least `area`.
    pub(super) capacity: usize,
    /// The lanes to run at a time where every operand is dense.
    pub(super) stretch: usize,
    /// The bytes that are read for each element, and those written.
    pub(super) input_bytes: usize,
    pub(super) output_bytes: usize,
    /// What one element costs, roughly.
    pub(super) picoseconds: usize,
}

impl Code {
    /// The inputs that are read for each element, once for each pass that does.
    pub(super) fn inputs(&self) -> impl DoubleEndedIterator<Item = &Port> + Clone {
        self.passes.iter().flat_map(|pass| &pass.inputs)
    }

    /// The outputs that are written for each element.
    pub(super) fn outputs(&self) -> impl Iterator<Item = &Port> + Clone {
        self.passes.iter().flat_map(|pass| &pass.outputs)
    }

    /// The bytes that the row cache holds for each element.
    pub(super) fn cached_bytes(&self) -> usize {
        self.cached.iter().map(|&slot| self.homes[slot].size).sum()
    }
}
