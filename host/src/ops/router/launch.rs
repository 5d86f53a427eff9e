//! Hands programs to their devices' queues.

use opdock_base::layout::Overlap;
use opdock_base::program::Traced;
use opdock_base::{Result, ensure};
use opdock_exec::{Group, List};
use smallvec::SmallVec;

use super::{caller, note};
use crate::{Device, Tensor};

/// Runs a program over one group that has elements. With `may_alias`, an input may share elements
/// with an output that it is not.
#[inline]
pub(crate) fn launch(
    device: &Device,
    program: &Traced,
    group: &Group<'_>,
    may_alias: bool,
) -> Result<()> {
    device.queue().launch(&caller(), program, group, may_alias).map(note)
}

/// Refuses outputs that overlap themselves, each other, or part of an input. It tells whether an
/// input with gaps may still share elements with an output.
pub(crate) fn check_overlaps<'a>(
    inputs: impl Iterator<Item = &'a Tensor> + Clone,
    outputs: impl Iterator<Item = &'a Tensor> + Clone,
) -> Result<bool> {
    let mut may_alias = false;
    for (index, output) in outputs.clone().enumerate() {
        output.check_writable("an output")?;
        for earlier in outputs.clone().take(index) {
            let shared = matches!(output.overlap(earlier), Overlap::Same | Overlap::Partial);
            ensure!(!shared, "two outputs ({earlier:?} and {output:?}) overlap");
        }
        for input in inputs.clone().filter(|&input| !std::ptr::eq(input, output)) {
            may_alias |= output.check_apart(input, "an input")?;
        }
    }
    Ok(may_alias)
}

/// The groups of one call on lists, which run as if one after the other. They may be on several
/// devices.
pub(crate) struct Launches<'p, 'a> {
    lists: SmallVec<[(&'a Device, List<'p, 'a>); 1]>,
    expected: usize,
}

impl<'p, 'a> Launches<'p, 'a> {
    /// With room for about that many groups.
    pub(crate) fn new(expected: usize) -> Self {
        Self { lists: SmallVec::new(), expected }
    }

    /// Adds a group that writes a new tensor, or a part of one that no other group touches.
    pub(crate) fn push(&mut self, device: &'a Device, program: &'p Traced, group: Group<'a>) {
        if !group.is_empty() {
            let shape = group.shape;
            *self.on(device).push(program, shape) = group;
        }
    }

    /// The groups of one device.
    #[inline]
    pub(crate) fn on(&mut self, device: &'a Device) -> &mut List<'p, 'a> {
        let known = self.lists.iter().position(|(known, _)| *known == device);
        let index = known.unwrap_or_else(|| {
            self.lists.push((device, List::with_capacity(std::mem::take(&mut self.expected))));
            self.lists.len() - 1
        });
        &mut self.lists[index].1
    }

    pub(crate) fn run(self) -> Result<()> {
        let caller = &caller();
        // Each list is prepared before it begins, but by then the first device's has run.
        for (device, list) in self.lists.iter().skip(1) {
            device.queue().prepare_list(caller, list)?;
        }
        for (device, list) in &self.lists {
            if let Some(served) = device.queue().launch_list(caller, list)? {
                note(served);
            }
        }
        Ok(())
    }
}
