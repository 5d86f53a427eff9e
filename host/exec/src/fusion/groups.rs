//! Which steps can become one program, in what order those run, and what they must store.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::graph::{Dependency, Graph, Liveness};

/// A larger group is cut. The longest of PyTorch's optimizers has about 30 steps.
const MOST_STEPS: u32 = 64;
/// Beyond this, a fused program compiles slowly and runs out of registers.
const MOST_INSTRUCTIONS: u32 = 512;

/// The most outputs of a pending step.
pub(crate) const MOST_OUTPUTS: usize = u64::BITS as usize;

/// Steps of one shape, each of which depends on the others only at its own element.
pub(super) struct FusionGroup {
    /// It depends only on groups of lower levels.
    pub(super) level: u32,
    pub(super) members: SmallVec<[Member; 4]>,
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) step: u32,
    /// A bit for each output that something outside the group needs.
    pub(super) stored: u64,
}

/// The groups of those steps that are due, by rising level. All earlier steps have run.
pub(super) fn find(graph: &Graph, liveness: &Liveness, steps: Range<u32>) -> Vec<FusionGroup> {
    let mut forest = Forest::grow(graph, liveness, steps.clone());
    let due = || steps.clone().filter(|&step| liveness.is_due(step));
    let roots: Vec<u32> = steps.clone().map(|step| forest.root(step)).collect();
    let root_of = |step: u32| roots[(step - steps.start) as usize];

    let mut exported = vec![0_u64; steps.len()];
    for step in due() {
        for value in graph.inputs(graph.step(step)).iter().filter_map(|input| input.source) {
            let writer = graph.uses[value as usize].step;
            if steps.contains(&writer) && root_of(writer) != root_of(step) {
                let bit = value - graph.step(writer).outputs.start;
                exported[(writer - steps.start) as usize] |= 1 << bit;
            }
        }
    }

    let (mut groups, mut indices) = (Vec::new(), vec![None; steps.len()]);
    for step in due() {
        let mut stored = exported[(step - steps.start) as usize];
        for (bit, value) in graph.step(step).outputs.clone().enumerate() {
            let is_read_later = liveness.last_reader(value) >= Some(steps.end);
            stored |= u64::from(is_read_later || liveness.is_visible(graph, value)) << bit;
        }
        let index = *indices[(root_of(step) - steps.start) as usize].get_or_insert_with(|| {
            let Tree { level, steps, .. } = *forest.tree(root_of(step));
            groups.push(FusionGroup { level, members: SmallVec::with_capacity(steps as usize) });
            groups.len() as u32 - 1
        });
        groups[index as usize].members.push(Member { step, stored });
    }
    groups.sort_by_key(|group| group.level);
    groups
}

/// Disjoint sets of steps, with a tree for each step from `first` on. Only a root's figures count.
struct Forest {
    first: u32,
    trees: Vec<Tree>,
}

#[derive(Clone, Copy)]
struct Tree {
    parent: u32,
    level: u32,
    steps: u32,
    instructions: u32,
}

impl Forest {
    /// Steps that are not due take no room, but stay in, since others are ordered through them.
    fn grow(graph: &Graph, liveness: &Liveness, steps: Range<u32>) -> Self {
        let mut forest = Self { first: steps.start, trees: Vec::with_capacity(steps.len()) };
        let mut fence_levels: FxHashMap<u32, Option<u32>> = FxHashMap::default();
        let mut joinable: Vec<u32> = Vec::new();
        for index in steps.clone() {
            // The highest level that must have finished before this step.
            let (step, mut finished) = (graph.step(index), None);
            joinable.clear();
            for &dependency in graph.dependencies(step) {
                match dependency {
                    Dependency::Elementwise(earlier) if earlier >= steps.start => {
                        joinable.push(forest.root(earlier));
                    }
                    Dependency::Elementwise(_) => {}
                    Dependency::Whole(earlier) => finished = finished.max(forest.level(earlier)),
                    Dependency::Fence(fence) => {
                        let level = fence_levels.entry(fence).or_insert_with(|| {
                            graph.fences[fence as usize]
                                .iter()
                                .filter_map(|&it| forest.level(it))
                                .max()
                        });
                        finished = finished.max(*level);
                    }
                }
            }
            let weight = u32::from(liveness.is_due(index));
            let instructions = weight * graph.program(step).instructions().len() as u32;
            let level = finished.map_or(0, |level| level + 1);
            forest.add(Tree { parent: index, level, steps: weight, instructions }, &mut joinable);
        }
        forest
    }

    /// Adds a step, whose level is at least its own. It joins the latest of the groups that it
    /// depends on, which are independent of each other since they share a level.
    fn add(&mut self, mut new: Tree, joinable: &mut Vec<u32>) {
        let latest = joinable.iter().map(|&root| self.tree(root).level).max();
        if let Some(level) = latest.filter(|&level| level >= new.level) {
            joinable.retain(|&root| self.tree(root).level == level);
            joinable.sort_unstable();
            joinable.dedup();
            let mut joined = Tree { level, ..new };
            for &root in joinable.iter() {
                joined.steps += self.tree(root).steps;
                joined.instructions += self.tree(root).instructions;
            }
            if joined.steps <= MOST_STEPS && joined.instructions <= MOST_INSTRUCTIONS {
                joinable.iter().for_each(|&root| self.tree(root).parent = new.parent);
                new = joined;
            } else {
                new.level = level + 1;
            }
        }
        self.trees.push(new);
    }

    #[inline]
    fn tree(&mut self, step: u32) -> &mut Tree {
        &mut self.trees[(step - self.first) as usize]
    }

    /// A step's level, unless it has run before the first. Joining groups never changes a level.
    fn level(&self, step: u32) -> Option<u32> {
        step.checked_sub(self.first).map(|index| self.trees[index as usize].level)
    }

    /// It halves the path as it goes, since steps that are not due join in chains of any length.
    #[inline]
    fn root(&mut self, mut step: u32) -> u32 {
        while self.tree(step).parent != step {
            let parent = self.tree(step).parent;
            let grandparent = self.tree(parent).parent;
            (self.tree(step).parent, step) = (grandparent, grandparent);
        }
        step
    }
}
