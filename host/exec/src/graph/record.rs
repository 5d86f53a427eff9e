//! Adds steps to the graph, and finds what each depends on.

use std::iter::successors;
use std::ops::Range;

use opdock_base::program::Traced;

use super::order::{Motion, is_same_order};
use super::regions::{Access, Region, Regions};
use super::{Call, Dependency, Graph, Place, Slot, Step, Tracked, Use, indices};
use crate::caller::Caller;
use crate::list::Stretch;
use crate::storage::{Group, View};

impl Graph {
    /// Whether some step runs this program.
    pub(crate) fn has_program(&self, program: &Traced) -> bool {
        self.program_indices.contains_key(program)
    }

    /// Adds the steps of one call. Unless its list `is_ordered`, no step writes an element that
    /// another touches.
    pub(crate) fn push<'l, 'a: 'l>(
        &mut self,
        caller: &Caller<'_>,
        stretches: impl Iterator<Item = Stretch<'l, 'a>>,
        is_ordered: bool,
    ) {
        let mut first = self.steps.len() as u32;
        let write = if is_ordered { Access::Written } else { Access::WrittenApart(first) };
        let caller = Caller::new(caller.operator, caller.id);
        for (program, groups) in stretches {
            let index = *self.program_indices.entry(program.clone()).or_insert_with(|| {
                self.programs.push(program.clone());
                self.programs.len() as u32 - 1
            });
            for group in groups {
                let (step, inputs) = (self.steps.len() as u32, program.inputs().len());
                // The entries of a long list stay alike, and are not worth the search.
                let aligned = (groups.len() == 1).then(|| self.aligned(program, group)).flatten();
                let latest = match aligned {
                    Some(permuted) => self.push_step(index, inputs, &permuted.group(group), write),
                    None => self.push_step(index, inputs, group, write),
                };
                if latest >= Some(first) {
                    self.calls.push(Call { caller, steps: first..step });
                    first = step;
                }
                self.steps[step as usize].call = self.calls.len() as u32;
            }
        }
        self.calls.push(Call { caller, steps: first..self.steps.len() as u32 });
    }

    /// Gives the latest step that the new one depends on.
    #[inline]
    fn push_step(
        &mut self,
        program: u32,
        inputs: usize,
        group: &Group<'_>,
        write: Access,
    ) -> Option<u32> {
        let (step, fences) = (self.steps.len() as u32, self.fences.len());
        let (first_use, first_dependency) =
            (self.uses.len() as u32, self.dependencies.len() as u32);
        // All slots are found first, so that a fence holds only earlier steps.
        let (numel, (reduced, mut breaks)) = (group.numel(), rows_of(group));
        for (index, operand) in group.operands.iter().enumerate() {
            let layout = operand.layout();
            let (slot, place) = match operand.view() {
                Some(view) => {
                    self.find_slot(view, if index < inputs { Access::Read } else { write })
                }
                None => own_place(self.add_slot(Place::Position(layout.clone().into()), None)),
            };
            let motion @ Motion { broadcast, .. } = Motion::of(layout, group.shape, numel);
            breaks |= motion.breaks;
            self.uses.push(Use {
                slot,
                place,
                step,
                source: None,
                earlier_reader: None,
                broadcast,
            });
        }
        let (first_output, end, mut latest) =
            (first_use + inputs as u32, self.uses.len() as u32, None);
        for index in first_use..end {
            latest = latest.max(self.link(index, index >= first_output));
        }
        let (first_scalar, first_extent) = (self.scalars.len() as u32, self.extents.len() as u32);
        self.extents.extend(group.shape.iter().copied());
        self.scalars.extend(group.scalars.iter().copied());
        self.steps.push(Step {
            call: 0,
            program,
            inputs: first_use..first_output,
            outputs: first_output..end,
            reduced,
            breaks,
            shape: first_extent..self.extents.len() as u32,
            scalars: first_scalar..self.scalars.len() as u32,
            dependencies: first_dependency..self.dependencies.len() as u32,
        });
        if self.fences.len() > fences {
            self.fence_own_overlaps(first_use..end);
        }
        latest
    }

    /// Adds the dependencies of one operand of the step that is being added, and gives the latest.
    #[inline]
    fn link(&mut self, index: u32, write: bool) -> Option<u32> {
        let Self { uses, slots, storages, fences, dependencies, .. } = self;
        let Use { slot, step, .. } = uses[index as usize];
        let slot = &mut slots[slot as usize];
        storages[slot.storage? as usize].last_step = step;
        let (source, mut reader, mut latest) = (slot.last_value, slot.last_reader, None);
        let mut depend = |earlier: u32, its_step: u32| {
            if its_step != step {
                latest = latest.max(Some(its_step));
                dependencies.push(Dependency::Operand { earlier, own: index });
            }
        };
        // A reader comes after the writer already, and so does whatever comes after the reader.
        let is_ordered_by_reader = write && reader.is_some();
        if let Some(value) = source.filter(|_| !is_ordered_by_reader) {
            depend(value, uses[value as usize].step);
        }
        if write {
            while let Some((at, input)) = reader.map(|at| (at, &uses[at as usize])) {
                depend(at, input.step);
                reader = input.earlier_reader;
            }
            (slot.last_value, slot.last_reader) = (Some(index), None);
        } else {
            let input = &mut uses[index as usize];
            (input.source, input.earlier_reader, slot.last_reader) = (source, reader, Some(index));
        }
        if let (None, Some(fence)) = (source, slot.fence) {
            dependencies.push(Dependency::Fence(fence));
            latest = latest.max(fences[fence as usize].last().copied());
        }
        latest
    }

    /// The slot of a view, and the one that holds that very view.
    #[inline]
    fn find_slot(&mut self, view: &View, access: Access) -> (u32, u32) {
        let Some(index) = self.index_of(view) else {
            let index = self.storages.len() as u32;
            view.storage().set_graph_index(index);
            let regions = Regions::default();
            self.storages.push(Tracked {
                latest_slot: 0,
                slot_count: 0,
                last_step: 0,
                fence: None,
                regions,
            });
            return own_place(self.add_region(view, index, view.byte_span(), access, false));
        };
        let slots = &self.slots;
        let is_own =
            |slot: u32| slots[slot as usize].view().is_some_and(|own| own.reads_like(view));
        let serves = |region: &Region| {
            (!region.is_joined || [access, region.access] == [Access::Read; 2])
                && (is_own(region.slot)
                    || slots[region.slot as usize].view().is_some_and(|it| is_same_order(it, view)))
        };
        let regions = &mut self.storages[index as usize].regions;
        if !regions.latest.as_ref().is_some_and(serves) {
            let bytes = view.byte_span();
            let mut overlapping = regions.take_overlapping(&bytes);
            if !matches!(&overlapping[..], [only] if serves(only)) {
                return own_place(self.add_beside(view, index, &overlapping, access));
            }
            regions.latest = overlapping.pop();
        }
        let region = regions.latest.as_mut().expect("a region serves the view");
        region.access = if access == Access::Read { region.access } else { access };
        let slot = region.slot;
        (
            slot,
            if is_own(slot) { slot } else { self.add_slot(Place::View(view.clone()), Some(index)) },
        )
    }

    /// Adds a slot in place of the regions that its view overlaps.
    fn add_beside(
        &mut self,
        view: &View,
        storage: u32,
        overlapping: &[Region],
        access: Access,
    ) -> u32 {
        let bytes = view.byte_span();
        let can_join = |region: &Region| region.access == access && access != Access::Written;
        if !overlapping.iter().all(can_join) {
            self.add_fence(storage);
            return self.add_region(view, storage, bytes, access, false);
        }
        let spans = overlapping.iter().map(|region| &region.bytes);
        let joined = spans.fold(bytes, |all, it| all.start.min(it.start)..all.end.max(it.end));
        self.add_region(view, storage, joined, access, !overlapping.is_empty())
    }

    #[inline(always)]
    fn add_region(
        &mut self,
        view: &View,
        storage: u32,
        bytes: Range<usize>,
        access: Access,
        is_joined: bool,
    ) -> u32 {
        let slot = self.add_slot(Place::View(view.clone()), Some(storage));
        self.storages[storage as usize].regions.latest =
            Some(Region { bytes, slot, access, is_joined });
        slot
    }

    #[inline(always)]
    fn add_slot(&mut self, place: Place, storage: Option<u32>) -> u32 {
        let tracked = storage.map(|storage| &self.storages[storage as usize]);
        self.slots.push(Slot {
            place,
            storage,
            earlier: tracked.filter(|it| it.slot_count > 0).map(|it| it.latest_slot),
            last_value: None,
            last_reader: None,
            fence: tracked.and_then(|it| it.fence),
            is_retired: false,
        });
        let slot = self.slots.len() as u32 - 1;
        if let Some(tracked) = storage.map(|storage| &mut self.storages[storage as usize]) {
            (tracked.latest_slot, tracked.slot_count) = (slot, tracked.slot_count + 1);
        }
        slot
    }

    /// Retires a storage's slots. Its later ones come after every step that has used those.
    fn add_fence(&mut self, storage: u32) {
        let (mut steps, mut next) = (Vec::new(), Some(self.storages[storage as usize].latest_slot));
        while let Some(slot) =
            next.map(|at| &mut self.slots[at as usize]).filter(|it| !it.is_retired)
        {
            let readers = successors(slot.last_reader, |&at| self.uses[at as usize].earlier_reader);
            steps.extend(readers.chain(slot.last_value).map(|at| self.uses[at as usize].step));
            (slot.is_retired, next) = (true, slot.earlier);
        }
        steps.sort_unstable();
        let tracked = &mut self.storages[storage as usize];
        (tracked.fence, tracked.regions) = (Some(self.fences.len() as u32), Regions::default());
        self.fences.push(steps);
    }

    /// One operand of the last step may have retired the slot of another, as two interleaved
    /// outputs do. Later steps would not find that use, so a second fence covers the whole step.
    #[cold]
    fn fence_own_overlaps(&mut self, operands: Range<u32>) {
        let slots = self.uses[indices(&operands)].iter().map(|operand| self.slot(operand.slot));
        let mut storages =
            Vec::from_iter(slots.filter(|it| it.is_retired).filter_map(|it| it.storage));
        storages.sort_unstable();
        storages.dedup();
        storages.into_iter().for_each(|storage| self.add_fence(storage));
    }
}

#[inline]
fn own_place(slot: u32) -> (u32, u32) {
    (slot, slot)
}

/// The dimensions of several elements that a group reduces, and those where its rows begin or end.
#[inline]
fn rows_of(group: &Group<'_>) -> (u32, u32) {
    let (mut reduced, mut breaks, mut inner) = (0, 0, None);
    let dims = if group.reduced == 0 { 0..0 } else { 0..group.shape.len() };
    for dim in dims.rev().filter(|&dim| group.shape[dim] > 1) {
        let reduces = group.reduces(dim);
        reduced |= u32::from(reduces) << dim;
        breaks |= u32::from(inner.replace(reduces) == Some(!reduces)) << dim;
    }
    (reduced, breaks)
}
