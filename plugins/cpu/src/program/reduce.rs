//! Runs code whose outputs reduce.
//!
//! The tiles that belong to the same outputs form a *run*. They are combined lane by lane, in a
//! cascade that keeps a sum's error logarithmic in its length. The last tile left is then folded
//! along those of its sides that are reduced.

use std::ops::Range;

use super::machine::{Machine, address};
use super::reducer::Reducer;
use super::routine::{Slot, apply};
use super::stream::{STREAMS, TURN, dense};
use super::tiling::{CACHED, TILE, Window};
use super::transfer::Rectangle;
use super::{Group, Groups, Portion};

/// The accumulators of one output, each a tile.
pub(super) const DEPTH: usize = 6;
/// How many tiles an accumulator takes before it passes on to the next.
const FAN_IN: usize = 16;
const PREFETCH_TILES: usize = 3;

/// How full the accumulators are. It is the same for every output.
#[derive(Default)]
struct Cascade {
    lanes: [usize; DEPTH],
    tiles: [usize; DEPTH],
}

impl Cascade {
    fn accumulator(machine: &Machine<'_>, output: usize, depth: usize) -> Slot {
        let (reducer, offset) = &machine.code.reducers[output];
        Slot::dense(machine.memory.wrapping_add(*offset), reducer.size).skip(depth * TILE)
    }

    /// Takes in a tile for each output.
    ///
    /// # Safety
    /// Each has that many lanes, of its reducer's type and no more than a tile.
    #[inline]
    unsafe fn push(&mut self, machine: &Machine<'_>, lanes: usize, tile: impl Fn(usize) -> Slot) {
        // SAFETY: the caller's promise.
        unsafe { self.merge(machine, 0, lanes, tile) };
        for depth in 0..DEPTH - 1 {
            if self.tiles[depth] < FAN_IN {
                break;
            }
            self.pass_on(machine, depth, depth + 1);
        }
    }

    /// # Safety
    /// As for `push`, and no tile is the accumulator at that depth.
    #[inline]
    unsafe fn merge(
        &mut self,
        machine: &Machine<'_>,
        depth: usize,
        lanes: usize,
        tile: impl Fn(usize) -> Slot,
    ) {
        let common = lanes.min(self.lanes[depth]);
        for (output, (reducer, _)) in machine.code.reducers.iter().enumerate() {
            let (total, tile) = (Self::accumulator(machine, output, depth), tile(output));
            // SAFETY: the caller's promise; an accumulator holds a tile.
            unsafe {
                apply(reducer.combine, &[total, total, tile], common);
                if lanes > common {
                    apply(reducer.copy, &[total.skip(common), tile.skip(common)], lanes - common);
                }
            }
        }
        self.lanes[depth] = lanes.max(self.lanes[depth]);
        self.tiles[depth] += 1;
    }

    fn pass_on(&mut self, machine: &Machine<'_>, from: usize, to: usize) {
        let lanes = std::mem::take(&mut self.lanes[from]);
        self.tiles[from] = 0;
        // SAFETY: the accumulators at `from` have that many lanes, and `to` is another depth.
        unsafe {
            self.merge(machine, to, lanes, |output| Self::accumulator(machine, output, from))
        };
    }

    /// Gathers all into the first accumulators, and gives the lanes in each.
    fn collapse(mut self, machine: &Machine<'_>) -> usize {
        for depth in 1..DEPTH {
            if self.lanes[depth] > 0 {
                self.pass_on(machine, depth, 0);
            }
        }
        self.lanes[0]
    }
}

/// A task's share of a run that it has in common with other tasks.
pub(super) struct Partial {
    group: usize,
    /// The first tile of the whole run.
    first_tile: usize,
    lanes: usize,
    /// For each output, in words for their alignment.
    tiles: Vec<Vec<u64>>,
}

#[inline(never)]
pub(super) fn run(
    machine: &mut Machine<'_>,
    (index, group): (usize, &Group<'_>),
    portion: &Portion,
    partials: &mut Vec<Partial>,
) {
    let code = machine.code;
    let mut window = Window::new(code, group);
    let kept_rank = group.shape().len() - group.reduced_rank();
    let run_length = window.tiles_from(kept_rank);
    let tiles = portion.of(window.tiles_from(0));
    window.seek(tiles.start);
    let (mut next, mut first_tile) = (tiles.start, tiles.start - tiles.start % run_length);
    // The processor does not foresee a walk down the columns of a wide matrix.
    let descends = window.columns.dimension < kept_rank && window.tiles_from(0) > run_length;
    let mut ahead = (descends && portion.whole > CACHED).then(|| window.clone());
    ahead.iter_mut().for_each(|ahead| ahead.seek(tiles.start + PREFETCH_TILES));
    while next < tiles.end {
        let (start, count) = (window.clone(), tiles.end.min(first_tile + run_length) - next);
        let mut cascade = Cascade::default();
        let streamed = stream(machine, group, next..next + count, &mut cascade).unwrap_or(0);
        if streamed > 0 {
            window.seek(next + streamed);
        }
        for _ in streamed..count {
            if let Some(ahead) = &mut ahead {
                machine.prefetch_inputs(group, ahead);
                ahead.advance();
            }
            machine.load(group, &window);
            // SAFETY: the inputs have the window's lanes, and outputs' slots stay at home.
            unsafe {
                machine.run_body(window.lanes());
                cascade.push(machine, window.lanes(), |at| machine.slots[code.outputs[at].slot]);
            }
            window.advance();
        }
        let lanes = cascade.collapse(machine);
        if count == run_length {
            finish(machine, group, &start);
        } else {
            partials.push(Partial {
                group: index,
                first_tile,
                lanes,
                tiles: saved(machine, lanes),
            });
        }
        (next, first_tile) = (next + count, first_tile + run_length);
    }
}

/// Takes in the first of those tiles, if they lie in one dense row, and tells how many. It leaves a
/// whole one, so that the accumulators end up with a window's lanes.
fn stream(
    machine: &mut Machine<'_>,
    group: &Group<'_>,
    tiles: Range<usize>,
    cascade: &mut Cascade,
) -> Option<usize> {
    let (code, tiles_each) = (machine.code, tiles.len().checked_sub(2)? / STREAMS);
    (tiles_each > 0 && group.shape().len() == 1).then_some(())?;
    for port in &code.inputs {
        machine.slots[port.slot] =
            dense(group, group.input(port.index), tiles.start * TILE, port.transfer.size)?;
    }
    let length = tiles_each * TILE;
    if let ([input], [(Reducer { four_at_once: Some(routine), .. }, _)]) =
        (&code.inputs[..], &code.reducers[..])
    {
        let (row, tile) = (machine.slots[input.slot], machine.home(input.slot));
        for first in (0..length).step_by(TILE) {
            let [a, b, c, d] = std::array::from_fn(|part| row.skip(part * length + first));
            // SAFETY: each part has a tile there, and the input's home is free since it is dense.
            unsafe {
                apply(*routine, &[tile, a, b, c, d], TILE);
                cascade.push(machine, TILE, |_| tile);
            }
        }
    } else {
        // SAFETY: the inputs have a turn's lanes at each, and outputs' slots stay at home.
        machine.in_streams([&code.inputs, &[]], length, |machine| unsafe {
            machine.run_body(TURN);
            cascade.push(machine, TURN, |at| machine.slots[code.outputs[at].slot]);
        });
    }
    Some(STREAMS * tiles_each)
}

fn saved(machine: &Machine<'_>, lanes: usize) -> Vec<Vec<u64>> {
    let tiles = machine.code.reducers.iter().enumerate().map(|(output, (reducer, _))| {
        let start = Cascade::accumulator(machine, output, 0).start.cast::<u64>();
        // SAFETY: the accumulator is aligned, initialized and a whole number of words long.
        unsafe { std::slice::from_raw_parts(start, (lanes * reducer.size).div_ceil(8)) }.to_vec()
    });
    tiles.collect()
}

/// Finishes the runs that tasks shared. `partials` are in the order of the tasks.
pub(super) fn join(machine: &Machine<'_>, groups: Groups<'_>, partials: &[Partial]) {
    for run in partials.chunk_by(|a, b| (a.group, a.first_tile) == (b.group, b.first_tile)) {
        let mut cascade = Cascade::default();
        for Partial { lanes, tiles, .. } in run {
            let size = |output: usize| machine.code.reducers[output].0.size;
            let tile = |at: usize| Slot::dense(tiles[at].as_ptr().cast_mut().cast(), size(at));
            // SAFETY: each tile was saved with that many lanes, and is only read.
            unsafe { cascade.push(machine, *lanes, tile) };
        }
        cascade.collapse(machine);
        let group = groups.get(run[0].group);
        let mut window = Window::new(machine.code, &group);
        window.seek(run[0].first_tile);
        finish(machine, &group, &window);
    }
}

/// Folds and stores the first accumulators, which hold the whole run that begins at `window`.
fn finish(machine: &Machine<'_>, group: &Group<'_>, window: &Window<'_>) {
    let kept_rank = group.shape().len() - group.reduced_rank();
    for (port, (reducer, _)) in machine.code.outputs.iter().zip(&machine.code.reducers) {
        let output = group.output(port.index);
        let placement = window.place(&output);
        let Some(start) = address(&output, placement.first, port.transfer.size) else { continue };
        let mut left = Rectangle::new(start, window, placement);
        let mut total = Cascade::accumulator(machine, port.index, 0);
        // SAFETY: the accumulator has the window's lanes, of which `left` tracks those that are
        // left. The next accumulator is free. The kept part of the window lies in the output.
        unsafe {
            while window.rows.dimension >= kept_rank && left.rows > 1 {
                let half = left.rows / 2;
                left.rows -= half;
                let upper = total.skip(left.rows * left.columns);
                apply(reducer.combine, &[total, total, upper], half * left.columns);
            }
            if window.columns.dimension >= kept_rank {
                (reducer.fold)(total.start, left.rows, left.columns);
                left.columns = 1;
            }
            apply(reducer.start, &[total, total], left.rows * left.columns);
            if let Some(narrow) = reducer.narrow {
                let narrowed = Slot::dense(total.skip(TILE).start, port.transfer.size);
                apply(narrow, &[narrowed, total], left.rows * left.columns);
                total = narrowed;
            }
            port.transfer.store(&left, total.start);
        }
    }
}
