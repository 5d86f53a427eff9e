//! The slots and memory with which one thread runs code.

use std::cell::RefCell;

use super::code::{Code, Port, Room};
use super::lower::{Parameter, lane_bits};
use super::panel::Track;
use super::routine::{BLOCK, Slot, Step};
use super::tiling::{Placement, Window};
use super::traffic::Traffic;
use super::transfer::Rectangle;
use super::{Group, Operand};
use crate::buffer::LINE;
use crate::number::with_word;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; LINE]);

/// The first element, rows and columns that an input's slot has. With no rows, it has nothing.
type Loaded = (i64, usize, usize);

/// Kept from launch to launch, so that a small one neither allocates nor clears anything.
struct Workspace {
    /// The code that the slots are laid out for.
    code_id: u64,
    /// The prologue has run on the parameters that the slots hold.
    prologue_is_current: bool,
    slots: Vec<Slot>,
    loaded: Vec<Loaded>,
    tracks: Vec<Track>,
    memory: Vec<Line>,
    row_cache: Vec<Line>,
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = const {
        RefCell::new(Workspace {
            code_id: 0,
            prologue_is_current: false,
            slots: Vec::new(),
            loaded: Vec::new(),
            tracks: Vec::new(),
            memory: Vec::new(),
            row_cache: Vec::new(),
        })
    };
}

/// A workspace that is laid out for some code.
///
/// Its methods rely on the ABI's promises about a group: that it was made for this code's program,
/// and that its operands lie within their buffers.
pub(super) struct Machine<'a> {
    pub(super) code: &'a Code,
    pub(super) slots: &'a mut [Slot],
    /// One for each slot, in the group being walked.
    pub(super) loaded: &'a mut Vec<Loaded>,
    /// One for each slot, in the panel being walked.
    pub(super) tracks: &'a mut [Track],
    pub(super) traffic: Traffic,
    /// As many bytes as the code asks for.
    memory: *mut u8,
    /// Each of the code's cached values in turn, with `band_lanes` lanes.
    row_cache: &'a mut Vec<Line>,
    band_lanes: usize,
    prologue_is_current: &'a mut bool,
}

impl Machine<'_> {
    #[inline]
    pub(super) fn with(code: &Code, work: impl FnOnce(&mut Machine<'_>)) {
        WORKSPACE.with_borrow_mut(|workspace| {
            let Workspace {
                code_id,
                prologue_is_current,
                slots,
                loaded,
                tracks,
                memory,
                row_cache,
            } = workspace;
            let is_laid_out = std::mem::replace(code_id, code.id) == code.id;
            if !is_laid_out {
                memory.resize(memory.len().max(code.bytes / LINE), Line([0; LINE]));
                slots.resize(code.homes.len(), Slot::dense(std::ptr::null_mut(), 0));
                tracks.resize(code.homes.len(), Track::fixed(std::ptr::null_mut()));
            }
            let memory = memory.as_mut_ptr().cast();
            let mut machine = Machine {
                code,
                slots,
                loaded,
                tracks,
                traffic: Traffic::default(),
                memory,
                row_cache,
                band_lanes: 0,
                prologue_is_current,
            };
            if !is_laid_out {
                machine.lay_out();
            }
            work(&mut machine);
        });
    }

    fn lay_out(&mut self) {
        (0..self.slots.len()).for_each(|slot| self.slots[slot] = self.home(slot));
        self.code.constants.iter().for_each(|&(slot, bits)| _ = self.set_uniform(slot, bits));
        *self.prologue_is_current = false;
    }

    #[inline]
    pub(super) fn home(&self, slot: usize) -> Slot {
        let home = self.code.homes[slot];
        let size = if home.room == Room::Block { 0 } else { home.size };
        Slot::dense(self.memory.wrapping_add(home.offset), size)
    }

    /// Sets the first lane of a uniform slot, and tells whether that changed it.
    #[inline]
    fn set_uniform(&mut self, slot: usize, bits: u64) -> bool {
        let lane = self.slots[slot].start;
        // SAFETY: a uniform slot is always at home, with lanes of that size.
        with_word!(self.code.homes[slot].size, |Word| unsafe {
            lane.cast::<Word>().replace(bits as Word) != bits as Word
        })
    }

    /// Gives the uniform slots their values for a group. In a list, most have them already.
    #[inline]
    pub(super) fn run_prologue(&mut self, group: &Group<'_>) {
        let mut changed = !*self.prologue_is_current;
        for &(slot, parameter) in &self.code.parameters {
            let bits = match parameter {
                Parameter::Scalar(index, ty) => lane_bits(group.integer(index) as u64, ty),
                Parameter::Uniform(index) => {
                    let (input, size) = (group.input(index), self.code.homes[slot].size);
                    let Some(element) = address(&input, input.offset, size) else { continue };
                    // SAFETY: the input's one element lies in its buffer.
                    with_word!(size, |Word| unsafe { *element.cast::<Word>() as _ })
                }
            };
            changed |= self.set_uniform(slot, bits);
        }
        if changed {
            self.recompute_uniforms();
        }
    }

    fn recompute_uniforms(&mut self) {
        for step in &self.code.prologue {
            // SAFETY: the step has only uniform slots, each at home and of its type.
            unsafe { step.run(self.slots.as_ptr(), 1) };
        }
        for &slot in &self.code.filled {
            let start = self.slots[slot].start;
            // SAFETY: the slot is at home, with a block of lanes of that size.
            with_word!(self.code.homes[slot].size, |Word| unsafe {
                start.cast::<[Word; BLOCK]>().write([*start.cast::<Word>(); BLOCK]);
            });
        }
        *self.prologue_is_current = true;
    }

    /// Prepares to walk a group in tiles, whose bands have that many lanes.
    pub(super) fn begin_group(&mut self, band_lanes: usize) {
        self.loaded.clear();
        self.loaded.resize(self.slots.len(), Loaded::default());
        self.band_lanes = band_lanes;
        let lines = (band_lanes * self.code.cached_bytes()).div_ceil(LINE) + self.code.cached.len();
        self.row_cache.resize(self.row_cache.len().max(lines), Line([0; LINE]));
    }

    /// Points the slots of the cached values at a tile of the band, which is in that window.
    #[inline]
    pub(super) fn seek_cache(&mut self, tile: usize, window: &Window<'_>) {
        let mut value = self.row_cache.as_mut_ptr();
        for &slot in &self.code.cached {
            let size = self.code.homes[slot].size;
            self.slots[slot] = Slot::dense(value.cast(), size).skip(tile * window.tile_lanes());
            self.tracks[slot] = Track::new(self.slots[slot].start, Placement::dense(window), size);
            value = value.wrapping_add((self.band_lanes * size).div_ceil(LINE));
        }
    }

    /// Points an output's slot at its `dense` elements, if it has such and may be computed straight
    /// into them with the inputs where they are, and else at its home. It tells which it did.
    #[inline(always)]
    pub(super) fn aim(&mut self, output: &Port, dense: Option<*mut u8>) -> bool {
        let spares = |&start: &_| output.read_later.iter().all(|&at| self.slots[at].start != start);
        let target = dense.filter(|_| !self.traffic.bypasses_cache).filter(spares);
        self.slots[output.slot].start = target.unwrap_or_else(|| self.home(output.slot).start);
        target.is_some()
    }

    /// Moves an output's lanes to their elements, unless they were computed there.
    ///
    /// # Safety
    /// The target lies in the output, and its slot has as many lanes.
    #[inline]
    pub(super) unsafe fn store(&self, output: &Port, target: Rectangle) {
        let lanes = self.slots[output.slot].start;
        if lanes != target.start {
            // SAFETY: the caller's promise; the lanes are at home.
            unsafe { output.transfer.store(&target, lanes, self.traffic.bypasses_cache) };
        }
    }

    /// # Safety
    /// The steps are some of the code's. Every slot of theirs that is not at home has that many
    /// lanes, and an output's is apart from any input that is read after it. Unless there is just
    /// one step, the lanes are no more than a home holds.
    #[inline]
    pub(super) unsafe fn run(&self, steps: &[Step], lanes: usize) {
        for step in steps {
            // SAFETY: the caller's promise; every other slot is at home, and of the step's types.
            unsafe { step.run(self.slots.as_ptr(), lanes) };
        }
    }
}

/// Where an operand's element at that position lies, unless the operand is itself a position.
#[inline(always)]
pub(super) fn address(operand: &Operand<'_>, position: i64, size: usize) -> Option<*mut u8> {
    operand.buffer.map(|buffer| buffer.start().wrapping_add(position as usize * size))
}
