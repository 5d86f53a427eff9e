//! Cuts a row program at each reduction, for a driver that lacks row programs or cannot hold the row.

use opdock_base::Result;
use opdock_base::program::is_cheap;
use opdock_plugin::program::{Dependence, Opcode, Program, Rate};

use super::rewrite::Rewrite;
use super::stages::{Extent, Stages};

/// One reducing program for each pass over the rows, and then the outputs. Values for each element
/// are computed again in every pass, so the temporaries have only one element for each row.
pub(crate) fn cut(program: &Program) -> Result<Stages> {
    let (instructions, dependences) = (program.instructions(), program.dependences());
    let (mut rewrite, mut stages) = (Rewrite::new(program, Opcode::ALL), Vec::new());
    let mut is_read_by_elements = vec![false; instructions.len()];
    for (instruction, dependence) in instructions.iter().zip(&dependences) {
        if dependence.rate == Rate::Element || instruction.opcode == Opcode::Reduce {
            instruction.operands().iter().for_each(|&at| is_read_by_elements[at as usize] = true);
        }
    }
    for pass in 0..=dependences.iter().map(|it| it.passes).max().unwrap_or(0) {
        let known = (0..instructions.len() as u32).filter(|&id| {
            let Dependence { rate, passes, .. } = dependences[id as usize];
            (rate, passes) == (Rate::Row, pass) && instructions[id as usize].opcode.arity() > 0
        });
        let opcode = |&id: &u32| instructions[id as usize].opcode;
        let (reductions, derived): (Vec<u32>, Vec<u32>) =
            known.partition(|id| opcode(id) == Opcode::Reduce);
        if !reductions.is_empty() {
            stages.push(rewrite.spill(&reductions, Extent::Rows)?);
        }
        // A root or a quotient for each row is worth a launch, not to repeat it for each element.
        let read =
            Vec::from_iter(derived.iter().copied().filter(|&id| is_read_by_elements[id as usize]));
        if !read.is_empty() && !derived.iter().map(opcode).all(is_cheap) {
            stages.push(rewrite.spill(&read, Extent::Rows)?);
        }
    }
    // An output for each row may be an input that the elements read, so it is written last.
    let (elements, rows): (Vec<usize>, Vec<usize>) = (0..program.outputs().len())
        .partition(|&at| dependences[program.outputs()[at].value as usize].rate == Rate::Element);
    for (outputs, extent) in [(elements, Extent::Elements), (rows, Extent::Rows)] {
        if !outputs.is_empty() {
            stages.push(rewrite.store(&outputs, extent)?);
        }
    }
    Ok(rewrite.finish(stages))
}
