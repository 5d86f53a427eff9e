//! Walks dense operands in ways that keep the memory busy.

use super::code::Pass;
use super::machine::{Machine, address};
use super::routine::Slot;
use super::tiling::TILE;
use super::{Group, Operand};
use crate::buffer::LINE;
use crate::simd::prefetch;

/// The processor prefetches only so far along one row, so several parts of it read side by side
/// arrive faster.
pub(super) const STREAMS: usize = 4;
/// How many elements of one part are read at a time.
pub(super) const TURN: usize = TILE / 2;
/// How many bytes further on to prefetch.
const AHEAD: usize = 1024;

/// The slot of an operand's elements from `first` on, if its group is one row in which it is dense.
#[inline]
pub(super) fn dense(
    group: &Group<'_>,
    operand: Operand<'_>,
    first: usize,
    size: usize,
) -> Option<Slot> {
    let start = address(&operand, operand.offset + first as i64, size)?;
    (operand.strides == [1] || group.shape() == [1]).then_some(Slot::dense(start, size))
}

impl Machine<'_> {
    /// Moves the slots of a pass's ports by that many elements.
    #[inline]
    pub(super) fn shift(&mut self, pass: &Pass, elements: isize) {
        for port in pass.inputs.iter().chain(&pass.outputs) {
            let start = &mut self.slots[port.slot].start;
            *start = start.wrapping_offset(elements * port.transfer.size as isize);
        }
    }

    /// Runs `turn` at every [`TURN`] of [`STREAMS`] parts of that length, which lie end to end from
    /// where the ports' slots are. It leaves the slots at the end of the last.
    #[inline]
    pub(super) fn in_streams(&mut self, pass: &Pass, length: usize, mut turn: impl FnMut(&Self)) {
        let length = length as isize;
        for _ in (0..length).step_by(TURN) {
            for _ in 0..STREAMS {
                self.read_ahead(pass, TURN);
                turn(self);
                self.shift(pass, length);
            }
            self.shift(pass, TURN as isize - STREAMS as isize * length);
        }
        self.shift(pass, (STREAMS as isize - 1) * length);
    }

    /// Asks for that many elements of each dense input, some way further on. Else the memory would
    /// rest while a step divides.
    #[inline]
    pub(super) fn read_ahead(&self, pass: &Pass, elements: usize) {
        for port in &pass.inputs {
            let start = self.slots[port.slot].start.wrapping_add(AHEAD);
            (0..elements * port.transfer.size)
                .step_by(LINE)
                .for_each(|at| prefetch(start.wrapping_add(at)));
        }
    }
}
