//! Expands, splits and cuts a program to fit what a driver declares.

mod rewrite;
mod rows;
mod stages;

use std::ops::Range;

use opdock_base::{Attempt, Decline, Result};
use opdock_driver::ProgramClaim;
use opdock_plugin::program::Program;

pub(crate) use rows::cut;
pub(crate) use stages::Stages;

use self::rewrite::Rewrite;
use self::stages::{Extent, Place, Stage};

/// The stages in which a driver runs a program, or `None` if it takes the program as it is. A row
/// program that it declines can still be [`cut`].
pub(crate) fn stages(claim: &ProgramClaim, program: &Program) -> Attempt<Option<Stages>> {
    if claim.takes_whole(program) {
        return Ok(None);
    }
    let rewrite = Rewrite::new(program, &claim.info.opcodes);
    let expanded = rewrite.whole()?;
    if let Some(what) = claim.lack(&expanded.program) {
        Err(Decline::ProgramsLack(what).into())
    } else if claim.within_size(&expanded.program) {
        Ok(Some(rewrite.finish(vec![expanded])))
    } else if program.is_row_program() {
        Err(Decline::TooLarge.into())
    } else {
        split(&expanded, claim).map(Some)
    }
}

/// Cuts the instructions into the longest runs that fit. Every value that crosses a cut goes through
/// a temporary, and so does every output, since an output may be an input that a later run reads.
fn split(whole: &Stage, claim: &ProgramClaim) -> Attempt<Stages> {
    let program = &*whole.program;
    let mut rewrite = Rewrite::new(program, &claim.info.opcodes);
    let (mut stages, mut start) = (Vec::new(), 0);
    let count = program.instructions().len();
    while start < count {
        let mut end = start + 1;
        while end < count
            && run(&mut rewrite.clone(), program, start..end + 1)?
                .is_none_or(|stage| claim.within_size(&stage.program))
        {
            end += 1;
        }
        stages.extend(run(&mut rewrite, program, start..end)?);
        start = end;
    }
    for output in 0..program.outputs().len() {
        stages.push(rewrite.store(&[output], Extent::Elements)?);
    }
    for stage in &mut stages {
        if let Some(what) = claim.lack(&stage.program) {
            return Err(Decline::PartsLack(what).into());
        }
        for place in &mut stage.operands {
            if let Place::Operand(index) = *place {
                *place = whole.operands[index];
            }
        }
        stage.scalars.iter_mut().for_each(|scalar| *scalar = whole.scalars[*scalar]);
    }
    Ok(rewrite.finish(stages))
}

/// The stage that spills what `range` computes and something later needs, if there is any.
fn run(rewrite: &mut Rewrite<'_>, program: &Program, range: Range<usize>) -> Result<Option<Stage>> {
    let (instructions, end) = (program.instructions(), range.end);
    let is_needed = |&id: &u32| {
        program.outputs().iter().any(|output| output.value == id)
            || (instructions[id as usize].opcode.arity() > 0
                && instructions[end..].iter().any(|later| later.operands().contains(&id)))
    };
    let needed = Vec::from_iter(range.map(|id| id as u32).filter(is_needed));
    (!needed.is_empty()).then(|| rewrite.spill(&needed, Extent::Elements)).transpose()
}
