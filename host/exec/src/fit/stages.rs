//! Programs that do the work of one, and how they run.

use opdock_base::Result;
use opdock_base::layout::{Dims, Layout};
use opdock_base::program::Traced;
use opdock_plugin::DType;

use crate::storage::{Group, View};

/// They run in order.
pub(crate) struct Stages {
    pub(crate) stages: Vec<Stage>,
    pub(crate) temporaries: Vec<(DType, Extent)>,
}

pub(crate) struct Stage {
    pub(crate) program: Traced,
    pub(super) operands: Vec<Place>,
    /// Indices into the scalars of the group.
    pub(super) scalars: Vec<usize>,
    pub(super) extent: Extent,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    /// An index into the operands of the group.
    Operand(usize),
    Temporary(usize),
}

/// What a stage runs over, and what a temporary has an element for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    Elements,
    Rows,
}

impl Stages {
    /// Runs them over one group.
    pub(crate) fn run(
        &self,
        group: &Group<'_>,
        allocate: impl Fn(Layout, DType) -> Result<View>,
        mut launch: impl FnMut(&Traced, &Group<'_>) -> Result<()>,
    ) -> Result<()> {
        let kept = |(dim, &extent)| if group.reduces(dim) { 1 } else { extent };
        let rows: Dims = group.shape.iter().enumerate().map(kept).collect();
        let shape = |extent| if extent == Extent::Rows { &rows[..] } else { group.shape };
        let temporary = |&(dtype, extent)| allocate(Layout::contiguous(shape(extent))?, dtype);
        let temporaries = self.temporaries.iter().map(temporary).collect::<Result<Vec<_>>>()?;
        for Stage { program, operands, scalars, extent } in &self.stages {
            let operands = operands.iter().map(|place| match *place {
                Place::Operand(index) => group.operands[index],
                Place::Temporary(index) => (&temporaries[index]).into(),
            });
            let staged = Group {
                shape: shape(*extent),
                operands: operands.collect(),
                scalars: scalars.iter().map(|&index| group.scalars[index]).collect(),
                reduced: if program.has_rows() { group.reduced } else { 0 },
            };
            launch(program, &staged)?;
        }
        Ok(())
    }
}

impl Stage {
    /// Its operands in a group, for a stage that is the whole program and so has no temporary.
    pub(crate) fn rebind<'a>(&self, group: &Group<'a>) -> Group<'a> {
        let operands = self.operands.iter().filter_map(|place| match *place {
            Place::Operand(index) => Some(group.operands[index]),
            Place::Temporary(_) => None,
        });
        let scalars = self.scalars.iter().map(|&index| group.scalars[index]).collect();
        Group { shape: group.shape, operands: operands.collect(), scalars, reduced: group.reduced }
    }
}
