//! Independent fusion groups with one pattern, and the operands of their launches.

use std::sync::Arc;

use opdock_base::layout::Dims;
use opdock_base::{Attempt, Result};
use smallvec::SmallVec;

use super::groups::FusionGroup;
use super::program::Part;
use super::space::laid_out;
use crate::graph::{Graph, Place};
use crate::storage::Group;

/// Each of its parts is one launch for all of its groups.
pub(crate) struct Batch {
    pub(crate) parts: Arc<[Part]>,
    /// The operators that asked for its steps, each once.
    pub(crate) operators: Arc<[&'static str]>,
    /// For each group in turn: its steps, each of the pattern's operands, and what it runs over
    /// unless that is the shape of each of its steps.
    steps: Vec<u32>,
    operands: Vec<Placement>,
    shapes: Vec<Option<Box<Dims>>>,
    /// A bit for each dimension that the groups reduce.
    reduced: u32,
}

/// Where one operand of a group lies.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub(super) slot: u32,
    /// The slot that has its view.
    pub(super) place: u32,
    /// A bit for each dimension of the group along which it stays put.
    pub(super) broadcast: u32,
}

impl Batch {
    pub(super) fn new(parts: Arc<[Part]>, operators: Arc<[&'static str]>) -> Self {
        let (steps, operands, shapes) = Default::default();
        Self { parts, operators, steps, operands, shapes, reduced: 0 }
    }

    /// Adds a group, and takes its operands.
    #[inline]
    pub(super) fn push(&mut self, group: FusionGroup, operands: &mut Vec<Placement>) {
        self.steps.extend(group.members.iter().map(|member| member.step));
        self.operands.append(operands);
        self.shapes.push(group.shape);
        self.reduced = group.reduced;
    }

    /// The steps and the operands of each group.
    fn members(&self) -> impl Iterator<Item = (&[u32], &[Placement])> {
        let steps = self.steps.chunks(self.steps.len() / self.shapes.len());
        steps.zip(self.operands.chunks(self.operands.len() / self.shapes.len()))
    }

    /// The steps whose work one part's launch does.
    pub(crate) fn steps(&self, part: &Part) -> impl Iterator<Item = u32> {
        self.members().flat_map(|(steps, _)| &steps[part.stages.clone()]).copied()
    }

    /// The slots that one part's launch loads and stores.
    pub(crate) fn slots(&self, part: &Part) -> impl Iterator<Item = u32> {
        self.members().flat_map(|(_, all)| part.operands.iter().map(|&at| all[at as usize].slot))
    }

    /// Lends the groups of one part's launch.
    pub(crate) fn with_groups(
        &self,
        graph: &Graph,
        part: &Part,
        launch: impl FnOnce(&[Group<'_>]) -> Attempt,
    ) -> Attempt {
        let reshaped = self.reshaped(graph, part)?;
        let (mut reshaped, mut scalars) = (reshaped.iter(), Vec::<u64>::new());
        let mut groups = Vec::with_capacity(self.shapes.len());
        for ((steps, all), shape) in self.members().zip(&self.shapes) {
            scalars.clear();
            steps.iter().for_each(|&step| scalars.extend(graph.scalars(graph.step(step))));
            let (shape, operands): (&[i64], SmallVec<_>) = match shape
                .as_ref()
                .and_then(|_| reshaped.next())
            {
                Some((shape, places)) => (shape, places.iter().map(Place::operand).collect()),
                None => {
                    let operand = |&at: &u32| graph.slot(all[at as usize].place).operand();
                    (graph.shape(graph.step(steps[0])), part.operands.iter().map(operand).collect())
                }
            };
            let scalars = part.scalars.iter().map(|&index| scalars[index]).collect();
            let reduced = if part.program.has_rows() { self.reduced } else { 0 };
            groups.push(Group { shape, operands, scalars, reduced });
        }
        launch(&groups)
    }

    /// One part's shape and operands, for each group whose steps differ in shape.
    fn reshaped(&self, graph: &Graph, part: &Part) -> Result<Vec<(Dims, Vec<Place>)>> {
        let groups = self.members().zip(&self.shapes);
        let groups = groups.filter_map(|((_, all), shape)| Some((all, shape.as_deref()?)));
        let reshape = |(all, shape): (&[Placement], &Dims)| {
            let places = part.operands.iter().map(|&at| {
                let Placement { place, broadcast, .. } = all[at as usize];
                let operand = graph.slot(place).operand();
                Ok(Place::new(operand.view(), laid_out(operand.layout(), shape, broadcast)?))
            });
            let places = places.collect::<Result<Vec<_>>>()?;
            // Without rows, a program runs over its outputs, which may lack some dimensions.
            let output = places[part.program.inputs().len()].operand().layout().shape();
            Ok((Dims::from_slice(if part.program.has_rows() { shape } else { output }), places))
        };
        groups.map(reshape).collect()
    }
}
