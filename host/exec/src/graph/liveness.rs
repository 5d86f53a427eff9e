//! Which pending steps must run, and which of their values anyone can still see.

use std::sync::Arc;

use super::Graph;

/// Holds for the whole run of a graph, since nobody can come by a storage that only the graph holds.
pub(crate) struct Liveness {
    /// For each storage, whether some tensor still has it.
    held: Vec<bool>,
    /// Some storage is not held.
    has_temporaries: bool,
    /// For each step, whether it is live and has not run.
    due: Vec<bool>,
    /// For each storage, the operands of due steps that use it.
    remaining_uses: Vec<u32>,
    /// For each value, the last live step that reads it.
    last_reader: Vec<Option<u32>>,
}

impl Liveness {
    pub(crate) fn new(graph: &Graph) -> Self {
        let held = (0..).zip(&graph.storages).map(|(index, tracked)| {
            graph.storage(index).map_or(0, Arc::strong_count) > tracked.slot_count as usize
        });
        let held: Vec<bool> = held.collect();
        let has_temporaries = held.contains(&false);
        let mut liveness = Self {
            held,
            has_temporaries,
            due: vec![!has_temporaries; graph.steps.len()],
            remaining_uses: vec![0; graph.storages.len()],
            last_reader: vec![None; graph.uses.len()],
        };
        // With none, every value is visible, and nothing is ever released.
        if !has_temporaries {
            return liveness;
        }
        for (index, step) in graph.steps.iter().enumerate().rev() {
            let is_needed =
                |value| liveness.last_reader(value).is_some() || liveness.is_visible(graph, value);
            if !step.outputs.clone().any(is_needed) {
                continue;
            }
            liveness.due[index] = true;
            for operand in graph.operands(step) {
                if let Some(value) = operand.source {
                    liveness.last_reader[value as usize].get_or_insert(index as u32);
                }
                if let Some(storage) = graph.slot(operand.slot).storage {
                    liveness.remaining_uses[storage as usize] += 1;
                }
            }
        }
        liveness
    }

    /// Whether a value must reach memory, whatever steps read it.
    ///
    /// That goes even for one that a later step overwrites, since that step may never run.
    #[inline]
    pub(crate) fn is_visible(&self, graph: &Graph, value: u32) -> bool {
        let slot = graph.slot(graph.uses[value as usize].slot);
        slot.storage.is_some_and(|storage| self.is_held(storage))
            || (slot.is_retired && slot.last_value == Some(value))
    }

    #[inline]
    pub(crate) fn is_held(&self, storage: u32) -> bool {
        self.held[storage as usize]
    }

    /// Whether a step must still run.
    #[inline]
    pub(crate) fn is_due(&self, step: u32) -> bool {
        self.due[step as usize]
    }

    #[inline]
    pub(crate) fn last_reader(&self, value: u32) -> Option<u32> {
        self.last_reader[value as usize]
    }

    #[inline]
    pub(crate) fn remaining_uses(&self, storage: u32) -> u32 {
        self.remaining_uses[storage as usize]
    }

    /// Releases the temporaries that no live step uses.
    pub(crate) fn release_unused(&self, graph: &mut Graph) {
        let storages = 0..graph.storages.len() as u32;
        let unused = storages.filter(|&it| !self.is_held(it) && self.remaining_uses(it) == 0);
        unused.for_each(|storage| graph.release(storage));
    }

    /// Notes that a step has run or never will, and releases the temporaries that it was the last
    /// to use.
    #[inline]
    pub(crate) fn finish(&mut self, graph: &mut Graph, step: u32) {
        self.due[step as usize] = false;
        if !self.has_temporaries {
            return;
        }
        for operand in graph.step(step).inputs.start..graph.step(step).outputs.end {
            let storage = graph.slot(graph.uses[operand as usize].slot).storage;
            if let Some(storage) = storage.filter(|&storage| !self.is_held(storage)) {
                self.remaining_uses[storage as usize] -= 1;
                if self.remaining_uses(storage) == 0 {
                    graph.release(storage);
                }
            }
        }
    }
}
