//! Accumulates a pass's totals, in a cascade that keeps a sum's error logarithmic in its length.
//!
//! A tile whose columns are reduced is first folded to a lane for each of its rows. Any other is
//! combined lane by lane, and if its rows are reduced, those are combined at the very end.

use super::code::Total;
use super::machine::Machine;
use super::panel::Strip;
use super::reducer::Extent;
use super::routine::{Routine, Slot, apply};
use super::tiling::Window;

/// The accumulators of one total, each a tile.
pub(super) const DEPTH: usize = 6;
/// How many tiles an accumulator takes before it passes on to the next.
const FAN_IN: usize = 16;

/// How full the accumulators of some totals are. It is the same for all of them.
pub(super) struct Cascade<'a> {
    totals: &'a [Total],
    lanes: [usize; DEPTH],
    tiles: [usize; DEPTH],
}

/// What a cascade held, outside any machine.
pub(super) struct Saved {
    lanes: usize,
    /// For each total, in words for their alignment.
    tiles: Vec<Vec<u64>>,
}

impl<'a> Cascade<'a> {
    #[inline]
    pub(super) fn new(totals: &'a [Total]) -> Self {
        Self { totals, lanes: [0; DEPTH], tiles: [0; DEPTH] }
    }

    /// Takes in the terms of a window.
    ///
    /// # Safety
    /// The totals' sources have its lanes.
    #[inline]
    pub(super) unsafe fn take(&mut self, machine: &Machine<'_>, window: &Window<'_>) {
        let lanes = window.lanes();
        // SAFETY: the caller's promise.
        unsafe {
            match (window.is_reduced(window.rows), window.is_reduced(window.columns)) {
                (true, true) => self.fold(machine, [1, lanes]),
                (false, true) => self.fold(machine, [window.rows.length, window.columns.length]),
                (_, false) => self.combine(machine, lanes),
            }
        }
    }

    /// Takes in the terms of a strip. Those of a panel come in order.
    ///
    /// # Safety
    /// The totals' sources have its lanes.
    #[inline]
    pub(super) unsafe fn take_strip(
        &mut self,
        machine: &Machine<'_>,
        window: &Window<'_>,
        Strip { row, column, lanes }: Strip,
    ) {
        let (rows, columns) = (window.rows, window.columns);
        // SAFETY: the caller's promise. Where a panel's columns are kept, a strip is a whole row.
        unsafe {
            if !window.is_reduced(columns) {
                self.combine(machine, lanes);
            } else if window.is_reduced(rows) {
                self.fold(machine, [1, lanes]);
            } else {
                self.fold_into(
                    machine,
                    row,
                    Extent::Rows([1, lanes]),
                    self.lanes[0] == 0 && column == 0,
                );
                if (row + 1, column + lanes) == (rows.length, columns.length) {
                    self.count(machine, rows.length, column / window.strip_lanes() + 1);
                }
            }
        }
    }

    /// Takes in rows of terms, each for one lane of the totals.
    ///
    /// # Safety
    /// The totals' sources have that many rows and columns, and the rows are as many as before.
    #[inline]
    pub(super) unsafe fn fold(&mut self, machine: &Machine<'_>, shape: [usize; 2]) {
        // SAFETY: the caller's promise.
        unsafe { self.fold_into(machine, 0, Extent::Rows(shape), self.lanes[0] == 0) };
        self.count(machine, shape[0], 1);
    }

    /// Takes in terms of the only row, from streams that begin that many lanes apart.
    ///
    /// # Safety
    /// The totals' sources have the lanes of [`Extent::Streams`].
    #[inline]
    pub(super) unsafe fn fold_streams(&mut self, machine: &Machine<'_>, spacing: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.fold_into(machine, 0, Extent::Streams(spacing), self.lanes[0] == 0) };
        self.count(machine, 1, 1);
    }

    /// # Safety
    /// The totals' sources have that extent, and their accumulators its rows from `lane` on.
    #[inline]
    unsafe fn fold_into(&self, machine: &Machine<'_>, lane: usize, extent: Extent, fresh: bool) {
        for Total { reducer, sources, slot } in self.totals {
            // By reference: copying a slot whose start has just been set would stall the processor.
            let (total, sources) = (machine.slots[*slot], sources.map(|slot| &machine.slots[slot]));
            // SAFETY: the caller's promise.
            unsafe { (reducer.fold)(total.skip(lane).start, sources, &extent, fresh) };
        }
    }

    /// # Safety
    /// The totals' sources have that many lanes, and no more than a tile.
    #[inline]
    unsafe fn combine(&mut self, machine: &Machine<'_>, lanes: usize) {
        for Total { reducer, sources, slot } in self.totals {
            let (total, sources) = (machine.slots[*slot], sources.map(|slot| machine.slots[slot]));
            // SAFETY: the caller's promise; an accumulator holds a tile.
            unsafe {
                extend([reducer.next, reducer.first], (total, self.lanes[0]), sources, lanes)
            };
        }
        self.count(machine, lanes, 1);
    }

    /// Notes that the first accumulators took that many tiles or strips, and
    /// passes on those that are full.
    #[inline]
    fn count(&mut self, machine: &Machine<'_>, lanes: usize, tiles: usize) {
        (self.lanes[0], self.tiles[0]) = (self.lanes[0].max(lanes), self.tiles[0] + tiles);
        let mut depth = 0;
        while depth + 1 < DEPTH && self.tiles[depth] >= FAN_IN {
            self.pass_on(machine, depth, depth + 1);
            depth += 1;
        }
    }

    fn pass_on(&mut self, machine: &Machine<'_>, from: usize, to: usize) {
        let lanes = std::mem::take(&mut self.lanes[from]);
        for total in self.totals {
            let [source, target] = [from, to].map(|depth| accumulator(machine, total, depth));
            // SAFETY: the accumulator at `from` has that many lanes, and `to` is another depth.
            unsafe { merge(machine, total, (target, self.lanes[to]), source, lanes) };
        }
        self.lanes[to] = self.lanes[to].max(lanes);
        (self.tiles[from], self.tiles[to]) = (0, self.tiles[to] + 1);
    }

    /// Gathers all into the first accumulators.
    #[inline]
    fn collapse(&mut self, machine: &Machine<'_>) {
        for depth in 1..DEPTH {
            if self.lanes[depth] > 0 {
                self.pass_on(machine, depth, 0);
            }
        }
    }

    /// Leaves each total in its slot, with a lane for each of the `rows` that it has taken whole.
    #[inline]
    pub(super) fn finish(mut self, machine: &Machine<'_>, rows: usize) {
        self.collapse(machine);
        while self.lanes[0] > rows {
            let half = self.lanes[0] / rows / 2 * rows;
            self.lanes[0] -= half;
            for Total { reducer, slot, .. } in self.totals {
                let total = machine.slots[*slot];
                // SAFETY: the accumulator had the lanes of both halves, which are apart.
                unsafe { apply(reducer.merge, &[total, total, total.skip(self.lanes[0])], half) };
            }
        }
    }

    pub(super) fn save(mut self, machine: &Machine<'_>) -> Saved {
        self.collapse(machine);
        let tiles = self.totals.iter().map(|total| {
            let words = (self.lanes[0] * machine.code.homes[total.slot].size).div_ceil(8);
            let start = machine.slots[total.slot].start.cast::<u64>();
            // SAFETY: the accumulator is aligned, initialized and a whole number of words long.
            unsafe { std::slice::from_raw_parts(start, words) }.to_vec()
        });
        Saved { lanes: self.lanes[0], tiles: tiles.collect() }
    }

    /// Takes in what a cascade of the same totals held.
    pub(super) fn restore(&mut self, machine: &Machine<'_>, saved: &Saved) {
        for (total, tile) in self.totals.iter().zip(&saved.tiles) {
            let size = machine.code.homes[total.slot].size;
            let source = Slot::dense(tile.as_ptr().cast_mut().cast(), size);
            let target = (machine.slots[total.slot], self.lanes[0]);
            // SAFETY: the tile was saved with that many lanes, and is only read.
            unsafe { merge(machine, total, target, source, saved.lanes) };
        }
        self.count(machine, saved.lanes, 1);
    }
}

fn accumulator(machine: &Machine<'_>, total: &Total, depth: usize) -> Slot {
    machine.slots[total.slot].skip(depth * machine.code.capacity)
}

/// Combines the lanes of `source` into an accumulator, which has some lanes already.
///
/// # Safety
/// Both have room for that many lanes of the total's type, and are apart.
unsafe fn merge(
    machine: &Machine<'_>,
    total: &Total,
    (target, filled): (Slot, usize),
    source: Slot,
    lanes: usize,
) {
    let (common, size) = (lanes.min(filled), machine.code.homes[total.slot].size);
    // SAFETY: the caller's promise.
    unsafe {
        apply(total.reducer.merge, &[target, target, source], common);
        let rest = source.skip(common).start;
        target.skip(common).start.copy_from_nonoverlapping(rest, (lanes - common) * size);
    }
}

/// Runs `next` on the lanes that an accumulator has already, and `first` on any beyond them.
///
/// # Safety
/// The accumulator has room for that many lanes, and the factors have them.
#[inline]
unsafe fn extend(
    [next, first]: [Routine; 2],
    (total, filled): (Slot, usize),
    [a, b]: [Slot; 2],
    lanes: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if filled > 0 {
            apply(next, &[total, total, a, b], lanes.min(filled));
        }
        if lanes > filled {
            apply(first, &[total, a, b].map(|slot| slot.skip(filled)), lanes - filled);
        }
    }
}
