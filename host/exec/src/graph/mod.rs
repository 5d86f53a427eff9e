//! The dependency graph of a device's pending work.
//!
//! A *step* is one run of a program, such as one entry of a list. Its operands are *slots*, one for
//! the views that visit the same elements in the same [`order`]. A step depends on the earlier steps
//! that write a slot it uses, or that read one it writes.
//!
//! Two slots of one storage never share a byte that either writes: when a view would
//! break that, a *fence* retires all the storage's slots, and every later use comes after all
//! earlier ones. So adding a step takes logarithmic time, however many views a storage has.

mod liveness;
mod order;
mod record;
mod regions;

use std::ops::Range;
use std::sync::Arc;

use opdock_base::layout::Layout;
use opdock_base::program::Traced;
use rustc_hash::FxHashMap;

pub(crate) use liveness::Liveness;
pub(crate) use order::runs;

use self::regions::Regions;
use crate::caller::Caller;
use crate::storage::{Operand, Storage, View};

/// Steps, in the order in which they were called. Everything refers to everything else by index.
#[derive(Default)]
pub(crate) struct Graph {
    pub(crate) calls: Vec<Call>,
    pub(crate) steps: Vec<Step>,
    /// The operands of each step in turn. The index of an output also names the value it writes.
    pub(crate) uses: Vec<Use>,
    pub(crate) slots: Vec<Slot>,
    pub(crate) storages: Vec<Tracked>,
    /// For each fence, the steps that it comes after.
    pub(crate) fences: Vec<Vec<u32>>,
    dependencies: Vec<Dependency>,
    scalars: Vec<u64>,
    extents: Vec<i64>,
    programs: Vec<Traced>,
    program_indices: FxHashMap<Traced, u32>,
}

/// Consecutive steps of one call, none of which depends on another. A list that repeats a tensor
/// takes several of these.
pub(crate) struct Call {
    pub(crate) caller: Caller<'static>,
    pub(crate) steps: Range<u32>,
}

pub(crate) struct Step {
    pub(crate) call: u32,
    pub(crate) program: u32,
    /// Indices into `uses`: the inputs, and directly after them the outputs.
    pub(crate) inputs: Range<u32>,
    pub(crate) outputs: Range<u32>,
    /// A bit for each dimension of several elements that it reduces.
    pub(crate) reduced: u32,
    /// A bit for each dimension that cannot merge with the next inner one.
    pub(crate) breaks: u32,
    /// Indices into `extents`.
    shape: Range<u32>,
    scalars: Range<u32>,
    dependencies: Range<u32>,
}

/// What a step must come after.
#[derive(Clone, Copy)]
pub(crate) enum Dependency {
    /// One of its operands has the slot of an earlier step's. Both are indices into `uses`.
    Operand { earlier: u32, own: u32 },
    /// All the steps before that fence must have finished.
    Fence(u32),
}

/// One operand of one step.
pub(crate) struct Use {
    pub(crate) slot: u32,
    /// The slot that holds its very view: `slot` itself, or one that only reshapes that.
    pub(crate) place: u32,
    pub(crate) step: u32,
    /// For an input, the output whose value it reads, if a pending step writes that.
    pub(crate) source: Option<u32>,
    /// For an input, the one before it that reads the same value.
    earlier_reader: Option<u32>,
    /// A bit for each dimension of its step along which it stays put.
    pub(crate) broadcast: u32,
}

pub(crate) struct Slot {
    place: Place,
    /// A position has none.
    pub(crate) storage: Option<u32>,
    /// The storage's slot before this one.
    earlier: Option<u32>,
    /// The output that wrote it last, and the last input that has read it since.
    last_value: Option<u32>,
    last_reader: Option<u32>,
    /// The storage's latest fence when this slot was made.
    fence: Option<u32>,
    /// A later fence has ended its use. Later steps may read its bytes through other slots.
    is_retired: bool,
}

pub(crate) enum Place {
    View(View),
    Position(Box<Layout>),
    /// Every step that uses its storage has run, and the graph has let go of it.
    Released,
}

/// A storage that has slots.
pub(crate) struct Tracked {
    latest_slot: u32,
    slot_count: u32,
    pub(crate) last_step: u32,
    fence: Option<u32>,
    regions: Regions,
}

fn indices(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl Place {
    /// A view's storage in another layout, or with no view, a position.
    pub(crate) fn new(view: Option<&View>, layout: Layout) -> Self {
        match view {
            Some(view) => Self::View(view.with_layout(layout)),
            None => Self::Position(layout.into()),
        }
    }

    #[inline]
    fn view(&self) -> Option<&View> {
        if let Self::View(view) = self { Some(view) } else { None }
    }

    #[inline]
    pub(crate) fn operand(&self) -> Operand<'_> {
        match self {
            Self::View(view) => view.into(),
            Self::Position(layout) => Operand::position(layout),
            Self::Released => unreachable!("a storage is released after its last step"),
        }
    }
}

impl Slot {
    #[inline]
    pub(crate) fn view(&self) -> Option<&View> {
        self.place.view()
    }

    #[inline]
    pub(crate) fn operand(&self) -> Operand<'_> {
        self.place.operand()
    }
}

impl Graph {
    #[inline]
    pub(crate) fn step(&self, step: u32) -> &Step {
        &self.steps[step as usize]
    }

    #[inline]
    pub(crate) fn slot(&self, slot: u32) -> &Slot {
        &self.slots[slot as usize]
    }

    #[inline]
    pub(crate) fn program(&self, step: &Step) -> &Traced {
        &self.programs[step.program as usize]
    }

    #[inline]
    pub(crate) fn caller(&self, step: &Step) -> &Caller<'static> {
        &self.calls[step.call as usize].caller
    }

    #[inline]
    pub(crate) fn inputs(&self, step: &Step) -> &[Use] {
        &self.uses[indices(&step.inputs)]
    }

    #[inline]
    pub(crate) fn outputs(&self, step: &Step) -> &[Use] {
        &self.uses[indices(&step.outputs)]
    }

    /// A step's inputs, then its outputs.
    #[inline]
    pub(crate) fn operands(&self, step: &Step) -> &[Use] {
        &self.uses[step.inputs.start as usize..step.outputs.end as usize]
    }

    #[inline]
    pub(crate) fn shape(&self, step: &Step) -> &[i64] {
        &self.extents[indices(&step.shape)]
    }

    #[inline]
    pub(crate) fn scalars(&self, step: &Step) -> &[u64] {
        &self.scalars[indices(&step.scalars)]
    }

    #[inline]
    pub(crate) fn dependencies(&self, step: &Step) -> &[Dependency] {
        &self.dependencies[indices(&step.dependencies)]
    }

    /// The steps of those calls, of which there is at least one.
    pub(crate) fn steps_of(&self, calls: &Range<usize>) -> Range<u32> {
        self.calls[calls.start].steps.start..self.calls[calls.end - 1].steps.end
    }

    /// A tracked storage, unless it has been released.
    #[inline]
    pub(crate) fn storage(&self, storage: u32) -> Option<&Arc<Storage>> {
        self.slot(self.storages.get(storage as usize)?.latest_slot).view().map(View::storage)
    }

    /// The index of a view's storage, if it is tracked.
    #[inline]
    fn index_of(&self, view: &View) -> Option<u32> {
        let index = view.storage().graph_index();
        self.storage(index).is_some_and(|it| Arc::ptr_eq(it, view.storage())).then_some(index)
    }

    /// Lets go of a storage, which frees its buffer if nobody else holds it.
    pub(crate) fn release(&mut self, storage: u32) {
        let mut next = Some(self.storages[storage as usize].latest_slot);
        while let Some(slot) = next.map(|at| &mut self.slots[at as usize]) {
            (slot.place, next) = (Place::Released, slot.earlier);
        }
    }

    /// Lets go of every storage, and keeps the memory of its own lists.
    pub(crate) fn clear(&mut self) {
        self.calls.clear();
        self.steps.clear();
        self.uses.clear();
        self.slots.clear();
        self.storages.clear();
        self.fences.clear();
        self.dependencies.clear();
        self.scalars.clear();
        self.extents.clear();
        self.programs.clear();
        self.program_indices.clear();
    }
}
