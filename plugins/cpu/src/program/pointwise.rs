//! Runs code that stores a result for every element.

use std::ops::Range;

use super::machine::Machine;
use super::stream::{STREAMS, TURN, dense};
use super::tiling::{CACHED, TILE, Window};
use super::{Group, Portion};

/// The fewest elements that are worth walking in several streams.
const LONG_STREAMS: usize = 1 << 15;

#[inline]
pub(super) fn run(machine: &mut Machine<'_>, group: &Group<'_>, portion: &Portion) {
    let tiles = portion.of(portion.whole.div_ceil(TILE));
    let elements = tiles.start * TILE..portion.whole.min(tiles.end * TILE);
    if group.shape().len() > 1 || run_flat(machine, group, elements).is_none() {
        run_tiled(machine, group, portion);
    }
}

/// The common case: one dimension, and every operand dense and used where it lies. It does
/// nothing if the group is otherwise.
#[inline]
fn run_flat(machine: &mut Machine<'_>, group: &Group<'_>, elements: Range<usize>) -> Option<()> {
    let (code, pass) = (machine.code, &machine.code.passes[0]);
    for port in &pass.inputs {
        let (input, size) = (group.input(port.index), port.transfer.size);
        machine.slots[port.slot] = dense(group, input, elements.start, size)?;
    }
    for port in &pass.outputs {
        let (output, size) = (group.output(port.index), port.transfer.size);
        machine.aim(port, Some(dense(group, output, elements.start, size)?.start)).then_some(())?;
    }
    let mut left = elements.len();
    if left >= LONG_STREAMS && pass.body.len() == 1 && pass.inputs.len() == 1 {
        let length = left / (STREAMS * TURN) * TURN;
        // SAFETY: each port's slot is its tensor from there on, and no output spoils an input.
        machine.in_streams(pass, length, |machine| unsafe { machine.run(&pass.body, TURN) });
        left -= STREAMS * length;
    }
    while left > code.stretch {
        if pass.inputs.len() > 1 {
            machine.read_ahead(pass, code.stretch);
        }
        // SAFETY: as above.
        unsafe { machine.run(&pass.body, code.stretch) };
        machine.shift(pass, code.stretch as isize);
        left -= code.stretch;
    }
    // SAFETY: as above.
    unsafe { machine.run(&pass.body, left) };
    Some(())
}

#[inline(never)]
fn run_tiled(machine: &mut Machine<'_>, group: &Group<'_>, portion: &Portion) {
    let (code, pass) = (machine.code, &machine.code.passes[0]);
    let mut window = Window::new(code, group, portion.launch);
    let tiles = portion.of(window.bands());
    machine.begin_group(0);
    window.seek(tiles.start);
    // The processor does not foresee a tile that lies in many places.
    let prefetches = !window.is_panel() && window.lanes() > code.area && portion.whole > CACHED;
    for _ in tiles {
        if prefetches {
            machine.prefetch(pass, group, &window);
        }
        if window.is_panel() {
            machine.run_panel(pass, group, &window, |_, _| {});
        } else {
            machine.run_tile(pass, group, &window, |_| {});
        }
        window.advance();
    }
}
