//! Runs code on the tile in a window: on its elements, or on its band's rows.

use super::Group;
use super::code::{Pass, Port, Spread};
use super::machine::{Machine, address};
use super::panel::Track;
use super::tiling::{Placement, Window};
use super::transfer::Rectangle;

impl Machine<'_> {
    /// Loads a window's inputs, runs the body, calls `reduce`, and stores the outputs.
    #[inline]
    pub(super) fn run_tile(
        &mut self,
        pass: &Pass,
        group: &Group<'_>,
        window: &Window<'_>,
        reduce: impl FnOnce(&Self),
    ) {
        for port in &pass.inputs {
            self.load(port, group, window.place(&group.input(port.index)));
        }
        let target = |port: &Port| {
            let output = group.output(port.index);
            let placement = window.place(&output);
            Some((address(&output, placement.first, port.transfer.size)?, placement))
        };
        let mut any_at_home = false;
        for port in &pass.outputs {
            let dense = target(port).filter(|(_, placement)| placement.is_dense());
            any_at_home |= !self.aim(port, dense.map(|(start, _)| start));
        }
        // SAFETY: each port's slot has the window's lanes, and no output spoils an input.
        unsafe { self.run(&pass.body, window.lanes()) };
        reduce(self);
        for port in pass.outputs.iter().take_while(|_| any_at_home) {
            if let Some((start, placement)) = target(port) {
                // SAFETY: the window lies in the output, and has been computed.
                unsafe { self.store(port, Rectangle::new(start, placement)) };
            }
        }
    }

    /// Loads the inputs that have an element for each row of a window's band.
    #[inline]
    pub(super) fn load_rows(&mut self, group: &Group<'_>, window: &Window<'_>) {
        for port in &self.code.row_inputs {
            self.load(port, group, window.place_rows(&group.input(port.index)));
        }
    }

    /// Computes the values for each row that a pass is the first to know, and spreads those that
    /// it is the first to read over a tile.
    #[inline]
    pub(super) fn begin_pass(&mut self, pass: &Pass, window: &Window<'_>) {
        // SAFETY: the row inputs and the earlier totals have a lane for each row.
        unsafe { self.run(&pass.preamble, window.band_rows()) };
        for &Spread { from, to, transfer } in &pass.spreads {
            let source = self.slots[from];
            let spreading = window.spreading().filter(|_| source.pitch != 0);
            // SAFETY: the source has a lane for each row, and a home holds a tile.
            unsafe {
                match spreading {
                    None => {
                        (self.slots[to], self.tracks[to]) = (source, Track::fixed(source.start))
                    }
                    Some(placement) if window.is_panel() => {
                        self.follow(to, transfer, source.start, placement);
                    }
                    Some(placement) => {
                        self.slots[to] = transfer.gather(self.home(to), source.start, placement);
                    }
                }
            }
        }
    }

    /// Computes and stores the outputs that have an element for each row of a window's band.
    #[inline]
    pub(super) fn store_rows(&mut self, group: &Group<'_>, window: &Window<'_>) {
        // SAFETY: the row inputs and the totals have a lane for each row.
        unsafe { self.run(&self.code.epilogue, window.band_rows()) };
        for port in &self.code.row_outputs {
            let output = group.output(port.index);
            let placement = window.place_rows(&output);
            if let Some(start) = address(&output, placement.first, port.transfer.size) {
                let lanes = self.slots[port.slot].start;
                // SAFETY: the band's rows lie in the output, and the lanes are at home.
                unsafe { port.transfer.store(&Rectangle::new(start, placement), lanes, false) };
            }
        }
    }

    /// Asks for the elements that a pass will read and write in a window.
    pub(super) fn prefetch(&self, pass: &Pass, group: &Group<'_>, window: &Window<'_>) {
        let outputs = pass.outputs.iter().filter(|_| !self.traffic.bypasses_cache);
        let outputs = outputs.map(|port| (port, group.output(port.index)));
        let inputs = pass.inputs.iter().map(|port| (port, group.input(port.index)));
        for (port, operand) in outputs.chain(inputs) {
            port.transfer.prefetch(&operand, window.place(&operand));
        }
    }

    /// Points an input's slot at elements so placed, unless it has them already, as it often does
    /// those of a broadcast input.
    #[inline]
    fn load(&mut self, port: &Port, group: &Group<'_>, placement: Placement) {
        let loaded = (placement.first, placement.rows, placement.columns);
        if std::mem::replace(&mut self.loaded[port.slot], loaded) != loaded {
            let (home, input) = (self.home(port.slot), group.input(port.index));
            // SAFETY: the placement lies in the group, and a home holds a tile and a spare block.
            self.slots[port.slot] = unsafe { port.transfer.load(home, &input, placement) };
        }
    }
}
