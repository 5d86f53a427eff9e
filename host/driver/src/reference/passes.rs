//! Orders a program into passes over its group, so that a row of any length needs no memory.

use opdock_plugin::program::{Opcode, Program, Rate};

/// A program, as passes over all of a group's elements. Only a row program has more than one.
///
/// Each pass but the last totals some reductions for every row. The last stores the outputs, so an
/// output may be an input. A value that several passes need is computed in each.
pub struct Passes {
    /// The program.
    pub program: Program,
    /// In order.
    pub passes: Vec<Pass>,
    /// For each instruction, whether this is a row program and the value is the same along a row.
    pub per_row: Vec<bool>,
}

/// One pass over a group.
pub struct Pass {
    /// The instructions after the prologue that it evaluates. A reduction among them was totalled
    /// by an earlier pass.
    pub steps: Vec<usize>,
    /// The reductions that it totals: none, if it is the last.
    pub reductions: Vec<usize>,
}

impl Passes {
    /// The fewest passes that run `program`.
    pub fn new(program: &Program) -> Self {
        let (instructions, dependences) = (program.instructions(), program.dependences());
        let count = dependences.iter().map(|value| value.passes).max().unwrap_or(0);
        let totalling = (1..=count).map(|pass| {
            let due = |&id: &usize| {
                instructions[id].opcode == Opcode::Reduce && dependences[id].passes == pass
            };
            let reductions: Vec<_> = (0..instructions.len()).filter(due).collect();
            let steps =
                needed(program, reductions.iter().map(|&id| instructions[id].operands()[0]));
            Pass { steps, reductions }
        });
        let steps = needed(program, program.outputs().iter().map(|output| output.value));
        let passes = totalling.chain([Pass { steps, reductions: Vec::new() }]).collect();
        let per_row = (dependences.iter())
            .map(|value| program.is_row_program() && value.rate != Rate::Element)
            .collect();
        Self { program: program.clone(), passes, per_row }
    }
}

/// The instructions after the prologue that `values` are computed from, back to the reductions.
fn needed(program: &Program, values: impl Iterator<Item = u32>) -> Vec<usize> {
    let mut is_needed = vec![false; program.instructions().len()];
    values.for_each(|value| is_needed[value as usize] = true);
    for (id, instruction) in program.instructions().iter().enumerate().rev() {
        if is_needed[id] && instruction.opcode != Opcode::Reduce {
            instruction.operands().iter().for_each(|&operand| is_needed[operand as usize] = true);
        }
    }
    (program.prologue_count()..is_needed.len()).filter(|&id| is_needed[id]).collect()
}
