//! Adds steps to the graph, and finds what each depends on.

use std::iter::successors;
use std::ops::Range;
use std::sync::Arc;

use opdock_base::program::Traced;

use super::regions::{Access, Region, Regions};
use super::{Call, Dependency, Graph, Place, Slot, Step, Tracked, Use, indices};
use crate::caller::Caller;
use crate::storage::{Group, View};

impl Graph {
    /// The index of a program, which is entered if it is new and `is_admissible`.
    pub(crate) fn program_index(
        &mut self,
        program: &Traced,
        is_admissible: impl FnOnce() -> bool,
    ) -> Option<u32> {
        if let Some(&index) = self.program_indices.get(program) {
            return Some(index);
        }
        let index = is_admissible().then_some(self.programs.len() as u32)?;
        self.programs.push(program.clone());
        self.program_indices.insert(program.clone(), index);
        Some(index)
    }

    /// Adds the steps of one call: groups that do not reduce, each with its program's index.
    /// Unless the list `is_ordered`, no step writes an element that another touches.
    pub(crate) fn push<'g, 'a: 'g>(
        &mut self,
        caller: &Caller<'_>,
        steps: impl Iterator<Item = (u32, &'g Group<'a>)>,
        is_ordered: bool,
    ) {
        let write = if is_ordered {
            Access::Written
        } else {
            Access::WrittenApart(self.steps.len() as u32)
        };
        let (caller, mut first) = (Caller::new(caller.operator, caller.id), None);
        for (program, group) in steps {
            let (index, latest_dependency) =
                (self.steps.len() as u32, self.push_step(program, group, write));
            if first.is_none() || latest_dependency >= first {
                first = Some(index);
                self.calls.push(Call { caller, steps: index..index });
            }
            let call = self.calls.len() - 1;
            self.calls[call].steps.end += 1;
            self.steps[index as usize].call = call as u32;
        }
    }

    /// Gives the latest step that the new one depends on.
    #[inline]
    fn push_step(&mut self, program: u32, group: &Group<'_>, write: Access) -> Option<u32> {
        let (step, input_count) =
            (self.steps.len() as u32, self.programs[program as usize].inputs().len());
        let [first_use, first_scalar, first_dependency] =
            [self.uses.len(), self.scalars.len(), self.dependencies.len()].map(|at| at as u32);
        let fences = self.fences.len();
        for (index, operand) in group.operands.iter().enumerate() {
            let slot = match operand.view() {
                Some(view) => {
                    self.find_slot(view, if index < input_count { Access::Read } else { write })
                }
                None => self.add_slot(Place::Position(operand.layout().clone().into()), None),
            };
            self.uses.push(Use { slot, step, source: None, earlier_reader: None });
        }
        let (first_output, end) = (first_use + input_count as u32, self.uses.len() as u32);
        for index in first_use..end {
            self.link(index, index >= first_output, group.shape);
        }
        self.scalars.extend(group.scalars.iter().copied());
        self.steps.push(Step {
            call: 0,
            program,
            inputs: first_use..first_output,
            outputs: first_output..end,
            scalars: first_scalar..self.scalars.len() as u32,
            dependencies: first_dependency..self.dependencies.len() as u32,
        });
        if self.fences.len() > fences {
            self.fence_own_overlaps(first_use..end);
        }
        let dependencies = self.dependencies[first_dependency as usize..].iter();
        let latest = dependencies.filter_map(|&dependency| match dependency {
            Dependency::Elementwise(step) | Dependency::Whole(step) => Some(step),
            Dependency::Fence(fence) => self.fences[fence as usize].last().copied(),
        });
        latest.max()
    }

    /// Adds the dependencies of one operand of the step that is being added, which runs over `shape`.
    #[inline]
    fn link(&mut self, index: u32, write: bool, shape: &[i64]) {
        let Use { slot, step, .. } = self.uses[index as usize];
        let Slot { storage, last_value, last_reader, fence, .. } = *self.slot(slot);
        let Some(storage) = storage else { return };
        self.storages[storage as usize].last_step = step;
        let on = |earlier, aligned| match aligned {
            true => Dependency::Elementwise(earlier),
            false => Dependency::Whole(earlier),
        };
        match last_value.map(|value| self.uses[value as usize].step) {
            Some(writer) if writer == step => {}
            Some(writer) => {
                let is_broadcast = !self.slot(slot).operand().layout().shape().iter().eq(shape);
                self.dependencies.push(on(writer, !is_broadcast));
            }
            None => self.dependencies.extend(fence.map(Dependency::Fence)),
        }
        if write {
            let mut reader = last_reader;
            while let Some(&Use { step: earlier, earlier_reader, .. }) =
                reader.map(|at| &self.uses[at as usize])
            {
                if earlier != step {
                    let aligned = self.shape(self.step(earlier)).iter().eq(shape);
                    self.dependencies.push(on(earlier, aligned));
                }
                reader = earlier_reader;
            }
            let slot = &mut self.slots[slot as usize];
            (slot.last_value, slot.last_reader) = (Some(index), None);
        } else {
            let input = &mut self.uses[index as usize];
            (input.source, input.earlier_reader) = (last_value, last_reader);
            self.slots[slot as usize].last_reader = Some(index);
        }
    }

    #[inline]
    fn find_slot(&mut self, view: &View, access: Access) -> u32 {
        let mut index = view.storage().graph_index();
        if !self.storage(index).is_some_and(|storage| Arc::ptr_eq(storage, view.storage())) {
            index = self.storages.len() as u32;
            view.storage().set_graph_index(index);
            let regions = Regions::default();
            self.storages.push(Tracked {
                latest_slot: 0,
                slot_count: 0,
                last_step: 0,
                fence: None,
                regions,
            });
            return self.add_region(view, index, view.byte_span(), access, false);
        }
        let slots = &self.slots;
        let serves = |region: &Region| {
            (!region.is_joined || [access, region.access] == [Access::Read; 2])
                && slots[region.slot as usize].view().is_some_and(|own| own.reads_like(view))
        };
        let regions = &mut self.storages[index as usize].regions;
        if !regions.latest.as_ref().is_some_and(serves) {
            let bytes = view.byte_span();
            let mut overlapping = regions.take_overlapping(&bytes);
            if !matches!(&overlapping[..], [only] if serves(only)) {
                return self.add_beside(view, index, &overlapping, access);
            }
            regions.latest = overlapping.pop();
        }
        let region = regions.latest.as_mut().expect("a region serves the view");
        region.access = if access == Access::Read { region.access } else { access };
        region.slot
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

    #[inline]
    fn add_region(
        &mut self,
        view: &View,
        storage: u32,
        bytes: Range<usize>,
        access: Access,
        is_joined: bool,
    ) -> u32 {
        let slot = self.add_slot(Place::View(view.clone()), Some(storage));
        let tracked = &mut self.storages[storage as usize];
        (tracked.latest_slot, tracked.slot_count) = (slot, tracked.slot_count + 1);
        tracked.regions.latest = Some(Region { bytes, slot, access, is_joined });
        slot
    }

    #[inline]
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
        self.slots.len() as u32 - 1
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
