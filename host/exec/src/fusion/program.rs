//! Makes one program of a fusion group's programs, or as few as the driver allows.

use std::ops::Range;

use opdock_base::Result;
use opdock_base::program::{Compiled, Graph, Store, Traced};
use smallvec::SmallVec;

use super::trace::{Stored, Trace};

/// The structure of a fusion group: all that its fused program depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub(super) stages: Vec<Stage>,
    /// For each operand, a bit for each dimension along which it stays put. It is empty for an
    /// elementwise group of one shape.
    pub(super) broadcasts: Vec<u32>,
    /// A bit for each dimension that it reduces.
    pub(super) reduced: u32,
    /// The driver holds its rows in a row program.
    pub(super) holds_rows: bool,
}

/// One step, with its operands numbered as they first appear in the group.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Stage {
    pub(super) program: Traced,
    pub(super) inputs: SmallVec<[u32; 4]>,
    pub(super) outputs: SmallVec<[u32; 4]>,
    /// A bit for each output that something outside the group needs.
    pub(super) stored: u64,
}

/// A program for some stages of a group, and for all of them if the driver takes that.
pub(crate) struct Part {
    pub(crate) program: Traced,
    pub(super) stages: Range<usize>,
    /// The group's number for each input and then each output.
    pub(super) operands: Vec<u32>,
    /// Indices into the scalars of all stages, laid end to end.
    pub(super) scalars: Vec<usize>,
}

/// The driver that fused programs are written for.
pub(crate) struct Target<'a> {
    /// It may fuse a multiplication with an addition, and so drop the product's rounding.
    pub(crate) contracts: bool,
    /// The longest row of its row programs, or 0.
    pub(crate) max_row: i64,
    /// Whether it runs a program as it is.
    pub(crate) takes: &'a dyn Fn(&Traced) -> Result<bool>,
}

/// What becomes of some stages.
enum Fused {
    Part(Part),
    /// Nothing that they compute is needed.
    Unneeded,
    /// No one program stores all that they must.
    Impossible,
}

impl Pattern {
    /// The programs that do the group's work, in order. Each is the longest that the driver takes,
    /// so one that lacks the rounding barrier gets a cut wherever a barrier would stand.
    pub(super) fn fuse(&self, target: &Target<'_>) -> Result<Vec<Part>> {
        // A step on its own keeps its very program, which the caches then find by its address.
        if let [Stage { outputs, stored, .. }] = &self.stages[..]
            && stored.count_ones() as usize == outputs.len()
        {
            return Ok(vec![self.unfused(0)]);
        }
        let (mut parts, mut start) = (Vec::<Part>::new(), 0);
        while start < self.stages.len() {
            for end in (start + 1..=self.stages.len()).rev() {
                let part = match self.part(start..end, target.contracts)? {
                    Fused::Unneeded => None,
                    Fused::Part(part) if (target.takes)(&part.program)? => Some(part),
                    _ if end == start + 1 => Some(self.unfused(start)),
                    _ => continue,
                };
                // Stages of which nothing was stored count as done with the next part.
                let stages = parts.last().map_or(0, |last| last.stages.end)..end;
                parts.extend(part.map(|part| Part { stages, ..part }));
                start = end;
                break;
            }
        }
        Ok(parts)
    }

    fn first_scalar(&self, stage: usize) -> usize {
        self.stages[..stage].iter().map(|it| it.program.scalar_count()).sum()
    }

    /// One stage as it is.
    fn unfused(&self, index: usize) -> Part {
        let Stage { program, inputs, outputs, .. } = &self.stages[index];
        Part {
            program: program.clone(),
            stages: index..index + 1,
            operands: inputs.iter().chain(outputs).copied().collect(),
            scalars: (self.first_scalar(index)..).take(program.scalar_count()).collect(),
        }
    }

    fn part(&self, range: Range<usize>, contracts: bool) -> Result<Fused> {
        let (stages, later) = (&self.stages[range.clone()], &self.stages[range.end..]);
        let graph = Graph::with_fixed_literals();
        let mut trace = Trace::new(&graph, contracts, self.first_scalar(range.start));
        let mut needed: Vec<(u32, Stored<'_>, _)> = Vec::new();
        for Stage { program, inputs, outputs, stored } in stages {
            let values = trace.append(program, inputs, outputs);
            for (bit, (&place, value)) in outputs.iter().zip(values).enumerate() {
                needed.retain(|(earlier, ..)| *earlier != place);
                if stored >> bit & 1 == 1 || later.iter().any(|it| it.inputs.contains(&place)) {
                    needed.push((place, value, program.outputs()[bit].dtype));
                }
            }
        }
        if needed.is_empty() {
            return Ok(Fused::Unneeded);
        }
        // If only first reductions are stored, the program need not hold its rows.
        let totals = needed.iter().map(|&(place, Stored { total, .. }, dtype)| {
            let (reduction, value) = total.filter(|_| !trace.inputs.contains(&place))?;
            Some(Store { value, dtype, reduction: Some(reduction) })
        });
        let stores = totals.collect::<Option<Vec<_>>>().unwrap_or_else(|| {
            needed.iter().map(|&(_, stored, dtype)| Store::new(stored.value, dtype)).collect()
        });
        let mut compiled = graph.finish(&stores)?;
        compiled.mark_row_inputs(|input| {
            self.broadcast(trace.inputs[input]) & self.reduced == self.reduced
        })?;
        let outputs = Vec::from_iter(needed.iter().map(|&(place, ..)| place));
        if !self.can_store(&compiled, &outputs) {
            return Ok(Fused::Impossible);
        }
        let inputs = compiled.inputs.iter().map(|&input| trace.inputs[input]);
        Ok(Fused::Part(Part {
            stages: range,
            operands: inputs.chain(outputs).collect(),
            scalars: compiled.scalar_sources.iter().map(|&scalar| trace.scalars[scalar]).collect(),
            program: compiled.program,
        }))
    }

    fn broadcast(&self, operand: u32) -> u32 {
        self.broadcasts.get(operand as usize).copied().unwrap_or(0)
    }

    /// Whether each output has the shape in which the program gives its value.
    fn can_store(&self, compiled: &Compiled, outputs: &[u32]) -> bool {
        let mut broadcasts = outputs.iter().map(|&output| self.broadcast(output));
        if !compiled.program.is_row_program() {
            return broadcasts.all(|own| own == self.broadcast(outputs[0]));
        }
        let given = compiled.outputs_per_row().into_iter();
        self.holds_rows
            && broadcasts.eq(given.map(|per_row| if per_row { self.reduced } else { 0 }))
    }
}
