//! Plans the launches of pending steps, and launches nothing.
//!
//! [`groups`] finds the steps that can be one program, and [`program`] writes that program. Groups of
//! one level that are built alike share a launch, so a list stays a list.

mod groups;
mod program;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;
use opdock_base::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

pub(crate) use groups::MOST_OUTPUTS;
pub(crate) use program::{Part, Target};

use self::groups::FusionGroup;
use self::program::{Pattern, Stage};
use crate::graph::{Graph, Liveness, Use};
use crate::list::distinct;
use crate::storage::Group;
use crate::submit::lru;

const CACHED_PATTERNS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Keeps fused programs by their structure, so that a training loop plans and compiles once.
pub(crate) struct Planner(LruCache<Pattern, Arc<[Part]>, FxBuildHasher>);

impl Default for Planner {
    fn default() -> Self {
        Self(lru(CACHED_PATTERNS))
    }
}

/// Independent fusion groups with one pattern. Each part is one launch for all of them.
pub(crate) struct Batch {
    pub(crate) parts: Arc<[Part]>,
    /// The operators that asked for its steps, each once.
    pub(crate) operators: Arc<[&'static str]>,
    /// For each group in turn, its steps, and the slot of each of the pattern's operands.
    steps: Vec<u32>,
    slots: Vec<u32>,
    count: usize,
}

impl Planner {
    /// The launches of those steps that are due, in an order that their dependencies allow.
    pub(crate) fn plan(
        &mut self,
        graph: &Graph,
        liveness: &Liveness,
        steps: Range<u32>,
        target: &Target<'_>,
    ) -> Result<Vec<Batch>> {
        let mut batches: Vec<Batch> = Vec::new();
        // A cheap key for a group's level and structure. It has indices into this graph's programs,
        // so it means nothing in the next graph.
        let mut indices: FxHashMap<Vec<u64>, usize> = FxHashMap::default();
        let (mut key, mut slots) = (Vec::new(), Vec::new());
        for group in groups::find(graph, liveness, steps) {
            key.clear();
            key.push(group.level.into());
            for member in &group.members {
                let step = graph.step(member.step);
                let operator = graph.caller(step).operator.as_ptr().addr() as u64;
                key.extend([step.program.into(), operator, member.stored]);
                key.extend(graph.operands(step).iter().map(|it| u64::from(number(&mut slots, it))));
            }
            let index = match indices.get(&key) {
                Some(&index) => index,
                None => {
                    batches.push(self.empty_batch(graph, &group, target)?);
                    *indices.entry(key.clone()).or_insert(batches.len() - 1)
                }
            };
            let batch = &mut batches[index];
            batch.steps.extend(group.members.iter().map(|member| member.step));
            batch.slots.append(&mut slots);
            batch.count += 1;
        }
        Ok(batches)
    }

    /// A batch for groups like this one.
    fn empty_batch(
        &mut self,
        graph: &Graph,
        group: &FusionGroup,
        target: &Target<'_>,
    ) -> Result<Batch> {
        let (mut slots, mut stages) = (Vec::new(), Vec::new());
        for member in &group.members {
            let step = graph.step(member.step);
            let mut numbered =
                |uses: &[Use]| uses.iter().map(|it| number(&mut slots, it)).collect();
            let (inputs, outputs) = (numbered(graph.inputs(step)), numbered(graph.outputs(step)));
            let program = graph.program(step).clone();
            stages.push(Stage { program, inputs, outputs, stored: member.stored });
        }
        let operators =
            distinct(group.members.iter().map(|it| graph.caller(graph.step(it.step)).operator));
        let fuse = |pattern: &Pattern| pattern.fuse(target).map(Arc::from);
        let parts = self.0.try_get_or_insert_with_key(Pattern(stages), fuse)?.clone();
        Ok(Batch {
            parts,
            operators: operators.into(),
            steps: Vec::new(),
            slots: Vec::new(),
            count: 0,
        })
    }
}

/// The number of an operand's slot among those of its group, to which it is added if it is new.
#[inline]
fn number(slots: &mut Vec<u32>, operand: &Use) -> u32 {
    let known = slots.iter().position(|&known| known == operand.slot);
    known.unwrap_or_else(|| {
        slots.push(operand.slot);
        slots.len() - 1
    }) as u32
}

impl Batch {
    /// The steps and the slots of each group.
    fn members(&self) -> impl Iterator<Item = (&[u32], &[u32])> {
        let steps = self.steps.chunks(self.steps.len() / self.count);
        steps.zip(self.slots.chunks(self.slots.len() / self.count))
    }

    /// The steps whose work one part's launch does.
    pub(crate) fn steps(&self, part: &Part) -> impl Iterator<Item = u32> {
        self.members().flat_map(|(steps, _)| &steps[part.stages.clone()]).copied()
    }

    /// The slots that one part's launch loads and stores.
    pub(crate) fn slots(&self, part: &Part) -> impl Iterator<Item = u32> {
        self.members().flat_map(|(_, slots)| part.operands.iter().map(|&at| slots[at as usize]))
    }

    /// The operands of one part's launch.
    pub(crate) fn groups<'g>(&self, graph: &'g Graph, part: &Part) -> Vec<Group<'g>> {
        let (mut groups, mut scalars) = (Vec::with_capacity(self.count), Vec::<u64>::new());
        for (steps, slots) in self.members() {
            scalars.clear();
            steps.iter().for_each(|&step| scalars.extend(graph.scalars(graph.step(step))));
            let operand = |&number: &u32| graph.slot(slots[number as usize]).operand();
            let operands: SmallVec<_> = part.operands.iter().map(operand).collect();
            let shape = operand(&part.operands[part.program.inputs().len()]).layout().shape();
            let scalars = part.scalars.iter().map(|&index| scalars[index]).collect();
            groups.push(Group::new(shape, operands, scalars));
        }
        groups
    }
}
