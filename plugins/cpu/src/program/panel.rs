//! Runs code on a *panel*: a large tile with long rows, whose operands are used where they lie.
//!
//! The body runs on one strip of a row at a time, so its temporaries stay in the first-level cache.
//! Finding the operands, and computing the values for each row, is done once for the whole panel.

use super::Group;
use super::code::{Pass, Port};
use super::machine::{Machine, address};
use super::routine::{BLOCK, Slot};
use super::tiling::{Placement, Window};
use super::transfer::{Rectangle, Transfer};
use crate::buffer::LINE;
use crate::simd::prefetch;

/// How many bytes further on to prefetch.
const AHEAD: usize = 2048;

/// Where a slot's lanes lie in each strip of a panel.
#[derive(Clone, Copy)]
pub(super) struct Track {
    start: *mut u8,
    row_bytes: usize,
    lane_bytes: usize,
    /// The bytes from a strip to what should be prefetched meanwhile, or 0 for nothing.
    lead: usize,
}

impl Track {
    /// The same lanes for every strip.
    pub(super) const fn fixed(start: *mut u8) -> Self {
        Self { start, row_bytes: 0, lane_bytes: 0, lead: 0 }
    }

    /// Elements of that size, which lie side by side in each row.
    #[inline]
    pub(super) fn new(start: *mut u8, placement: Placement, size: usize) -> Self {
        let (row_bytes, length) = (placement.row_stride as usize * size, placement.columns * size);
        let lead = match placement.rows {
            2.. if row_bytes == 0 => 0,
            2.. if row_bytes != length && length < 4 * AHEAD => row_bytes * AHEAD.div_ceil(length),
            _ => AHEAD,
        };
        Self { start, row_bytes, lane_bytes: size, lead }
    }

    #[inline(always)]
    fn at(self, Strip { row, column, .. }: Strip) -> *mut u8 {
        self.start.wrapping_add(row * self.row_bytes + column * self.lane_bytes)
    }

    #[inline(always)]
    fn prefetch(self, strip: Strip) {
        let (start, bytes) =
            (self.at(strip).wrapping_add(self.lead), strip.lanes * self.lane_bytes);
        if self.lead != 0 {
            (0..bytes).step_by(LINE).for_each(|at| prefetch(start.wrapping_add(at)));
        }
    }
}

/// Some lanes of one row of a panel.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    pub(super) row: usize,
    pub(super) column: usize,
    pub(super) lanes: usize,
}

impl Machine<'_> {
    /// Runs a pass's body on each strip of a window, and then `reduce`.
    #[inline]
    pub(super) fn run_panel(
        &mut self,
        pass: &Pass,
        group: &Group<'_>,
        window: &Window<'_>,
        mut reduce: impl FnMut(&Self, Strip),
    ) {
        let locate = |port: &Port, operand| {
            let placement = window.place(&operand);
            Some((address(&operand, placement.first, port.transfer.size)?, placement))
        };
        for port in &pass.inputs {
            if let Some((start, placement)) = locate(port, group.input(port.index)) {
                // SAFETY: the window is a panel, and lies in the input.
                unsafe { self.follow(port.slot, port.transfer, start, placement) };
            }
        }
        let code = self.code;
        let cache = code.cached.first().filter(|_| self.traffic.caches_in_output);
        let outputs = pass.outputs.iter().map(|port| (&port.slot, port));
        for (&slot, port) in outputs.chain(cache.into_iter().zip(code.outputs())) {
            if let Some((start, placement)) = locate(port, group.output(port.index)) {
                self.tracks[slot] = Track::new(start, placement, port.transfer.size);
            }
        }
        let (columns, width) = (window.columns.length, window.strip_lanes());
        for row in 0..window.rows.length {
            let mut column = 0;
            while column < columns {
                let strip = Strip { row, column, lanes: width.min(columns - column) };
                self.run_strip(pass, strip, &mut reduce);
                column += width;
            }
        }
    }

    #[inline(always)]
    fn run_strip(&mut self, pass: &Pass, strip: Strip, reduce: &mut impl FnMut(&Self, Strip)) {
        for &slot in &pass.tracked {
            self.slots[slot].start = self.tracks[slot].at(strip);
        }
        let mut any_at_home = false;
        for port in &pass.outputs {
            any_at_home |= !self.aim(port, Some(self.tracks[port.slot].at(strip)));
        }
        if self.traffic.prefetches {
            pass.fresh.iter().for_each(|&slot| self.tracks[slot].prefetch(strip));
            if !self.traffic.bypasses_cache {
                pass.outputs.iter().for_each(|port| self.tracks[port.slot].prefetch(strip));
            }
        }
        // SAFETY: each tracked slot has the strip's lanes, and no output spoils an input.
        unsafe { self.run(&pass.body, strip.lanes) };
        reduce(self, strip);
        for port in pass.outputs.iter().take_while(|_| any_at_home) {
            // SAFETY: the strip lies in the output, and has been computed.
            unsafe {
                self.store(port, Rectangle::row(self.tracks[port.slot].at(strip), strip.lanes))
            };
        }
    }

    /// Makes a slot follow elements so placed from `start` on. Where they are the same along each
    /// row, its home gets a block for each.
    ///
    /// # Safety
    /// The placement is a panel's, with a column stride of 0 or 1, and may be read.
    #[inline]
    pub(super) unsafe fn follow(
        &mut self,
        slot: usize,
        transfer: Transfer,
        start: *mut u8,
        placement: Placement,
    ) {
        let home = self.home(slot);
        if placement.column_stride != 0 {
            self.slots[slot] = home;
            self.tracks[slot] = Track::new(start, placement, transfer.size);
            return;
        }
        // SAFETY: the caller's promise; a home holds a block for each row of a panel.
        let blocks =
            unsafe { transfer.gather(home, start, Placement { columns: BLOCK, ..placement }) };
        self.slots[slot] = Slot { pitch: 0, ..home };
        self.tracks[slot] = Track { row_bytes: blocks.pitch, ..Track::fixed(home.start) };
    }
}
