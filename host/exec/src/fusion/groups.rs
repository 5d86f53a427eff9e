//! The fusion groups of pending steps: the shape that each runs over, and what it must store.

use std::ops::Range;

use opdock_base::layout::Dims;
use smallvec::SmallVec;

use super::forest::Forest;
use super::space::Axes;
use crate::graph::{Graph, Liveness, Use};

/// The most outputs of a pending step.
pub(crate) const MOST_OUTPUTS: usize = u64::BITS as usize;

/// Steps each of which depends on the others only at its own element or its own row.
pub(super) struct FusionGroup {
    /// It depends only on groups of lower levels.
    pub(super) level: u32,
    pub(super) members: SmallVec<[Member; 4]>,
    /// What it runs over, unless that is the shape of each of its steps.
    pub(super) shape: Option<Box<Dims>>,
    /// A bit for each dimension that it reduces.
    pub(super) reduced: u32,
    /// The driver holds its rows in a row program.
    pub(super) holds_rows: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) step: u32,
    /// A bit for each dimension of the group that the step lacks.
    absent: u32,
    /// A bit for each output that something outside the group needs.
    pub(super) stored: u64,
}

impl FusionGroup {
    /// A bit for each dimension of the group along which an operand of a member stays put.
    #[inline]
    pub(super) fn broadcast(&self, graph: &Graph, member: &Member, operand: &Use) -> u32 {
        let Some(shape) = &self.shape else { return operand.broadcast };
        let own = Axes::new(graph.shape(graph.step(member.step)), operand.broadcast);
        member.absent | own.mask(shape, member.absent)
    }
}

/// The groups of those steps that are due, by rising level. All earlier steps have run.
pub(super) fn find(
    graph: &Graph,
    liveness: &Liveness,
    steps: Range<u32>,
    max_row: i64,
) -> Vec<FusionGroup> {
    let mut forest = Forest::grow(graph, liveness, steps.clone(), max_row);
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
            let tree = forest.tree(root_of(step));
            groups.push(FusionGroup {
                level: tree.level,
                members: SmallVec::with_capacity(tree.steps as usize),
                shape: None,
                reduced: 0,
                holds_rows: forest.rows(tree).is_some_and(|rows| rows.numel() <= max_row),
            });
            groups.len() as u32 - 1
        });
        groups[index as usize].members.push(Member { step, absent: 0, stored });
    }
    for group in &mut groups {
        let root = root_of(group.members[0].step);
        settle_shape(group, graph, &forest, root);
    }
    groups.sort_by_key(|group| group.level);
    groups
}

fn settle_shape(group: &mut FusionGroup, graph: &Graph, forest: &Forest<'_>, root: u32) {
    let steps = || group.members.iter().map(|member| graph.step(member.step));
    let shape = graph.shape(graph.step(group.members[0].step));
    if steps().all(|step| graph.shape(step) == shape) {
        group.reduced = steps().fold(0, |reduced, step| reduced | step.reduced);
        return;
    }
    let tree = forest.tree(root);
    let shape = tree.space.shape();
    let mask = |axes: Option<&Axes>| axes.map_or(0, |axes| axes.mask(&shape, 0));
    group.members.iter_mut().for_each(|member| member.absent = mask(forest.absent(member.step)));
    group.reduced = mask(forest.rows(tree));
    group.shape = Some(Box::new(shape));
}
