//! Runs a program on estimates.

use std::iter::zip;
use std::ops::Range;

use opdock_driver::reference::arithmetic::literal;
use opdock_driver::reference::{Pass, Passes};
use opdock_plugin::program::{Instruction, Opcode, Program};
use opdock_plugin::{Group, Reduction, Type};

use super::fold::{Fold, RowFolds};
use super::instruction::{evaluate, flushed, reduced};
use super::memory::Buffer;
use super::rules::rounds;
use super::{Estimate, Freedom, Rules};
use crate::check::case::positions;

/// The elements that are evaluated together.
const BATCH: usize = 512;

pub(super) fn run(passes: &Passes, group: &Group<'_, Buffer>, rules: Rules) {
    let mut machine = Machine::new(passes, group, rules);
    let (last, totalling) = passes.passes.split_last().expect("a program has a pass");
    totalling.iter().for_each(|pass| machine.total(pass));
    machine.store(last);
}

/// The state of a program over one group.
struct Machine<'a> {
    passes: &'a Passes,
    group: &'a Group<'a, Buffer>,
    rules: Rules,
    /// For each instruction, whether a sum may take it in unrounded.
    fusable: Vec<bool>,
    /// For each input, the position of every element.
    inputs: Vec<Vec<i64>>,
    /// For each reduction that has been totalled, its value in every row.
    totals: Vec<Vec<Estimate>>,
}

impl<'a> Machine<'a> {
    fn new(passes: &'a Passes, group: &'a Group<'a, Buffer>, mut rules: Rules) -> Self {
        let program = &passes.program;
        let rounding = |at: &&Instruction| at.ty.is_float() && rounds(at.opcode);
        // A program that only moves values computes no factor.
        rules.rounds_factors &= program.instructions().iter().any(|at| rounding(&at));
        if rules.freedom == Freedom::Formula
            && program.instructions().iter().filter(rounding).count() < 2
        {
            rules.freedom = Freedom::None;
        }
        let inputs = (0..program.inputs().len()).map(|index| group.input(index));
        let inputs = inputs.map(|at| positions(at.offset, group.shape(), at.strides)).collect();
        let totals = vec![Vec::new(); program.instructions().len()];
        Self { passes, group, rules, fusable: feeds_sums(program), inputs, totals }
    }

    fn folds(&self, reduction: Reduction, ty: Type) -> RowFolds {
        RowFolds::new(Fold::new(reduction, ty, self.rules), self.group.reduced_numel())
    }

    /// Runs a pass that totals reductions.
    fn total(&mut self, pass: &Pass) {
        let instructions = pass.reductions.iter().map(|&id| self.passes.program.instructions()[id]);
        let mut reductions: Vec<_> = instructions
            .map(|at| (at, self.folds(at.reduction().expect("it reduces"), at.ty), Vec::new()))
            .collect();
        self.sweep(pass, |batch, values| {
            for (at, folds, totals) in &mut reductions {
                let terms = &values[at.operands()[0] as usize];
                for index in 0..batch.len() {
                    if let Some(result) = folds.push(terms[index.min(terms.len() - 1)]) {
                        totals.push(reduced(result, at.ty, self.rules));
                    }
                }
            }
        });
        zip(&pass.reductions, reductions).for_each(|(&id, (.., all))| self.totals[id] = all);
    }

    /// Runs the last pass. What is one for each row is stored at the row's end.
    fn store(&self, pass: &Pass) {
        let (Passes { program, per_row, .. }, group) = (self.passes, self.group);
        let outputs = program.outputs().iter().enumerate().map(|(index, output)| {
            let (operand, shape) = (group.output(index), group.shape());
            let (rank, run) = match output.reduction.is_some() || per_row[output.value as usize] {
                true => (shape.len() - group.reduced_rank(), group.reduced_numel()),
                false => (shape.len(), 1),
            };
            let places = positions(operand.offset, &shape[..rank], operand.strides);
            let folds = output.reduction.map(|how| self.folds(how, output.dtype.loads_as()));
            (output, operand.buffer.expect("an output has a buffer"), places, run, folds)
        });
        let mut outputs: Vec<_> = outputs.collect();
        self.sweep(pass, |batch, values| {
            for (output, buffer, places, run, folds) in &mut outputs {
                let (computed, first) = (&values[output.value as usize], batch.start / *run);
                let at = |index: usize| computed[index.min(computed.len() - 1)];
                let finished: Vec<_> = match folds {
                    Some(folds) => (0..batch.len()).filter_map(|it| folds.push(at(it))).collect(),
                    None => {
                        let row_ends = (first + 1) * *run - 1 - batch.start..batch.len();
                        row_ends.step_by(*run).map(at).collect()
                    }
                };
                let factors = finished.iter().map(|&it| self.rules.as_factor(it, output.dtype));
                buffer.store(
                    output.dtype,
                    zip(places[first..].iter().copied(), factors),
                    self.rules,
                );
            }
        });
    }

    /// Evaluates a pass, a batch at a time. `visit` gets each instruction's value at each element
    /// of the batch, or its one value if that is the same for all.
    fn sweep(&self, pass: &Pass, mut visit: impl FnMut(Range<usize>, &[Vec<Estimate>])) {
        let Passes { program, per_row, .. } = self.passes;
        let (numel, row) = (self.group.numel(), self.group.reduced_numel());
        let mut values = vec![Vec::new(); program.instructions().len()];
        for id in 0..program.prologue_count() {
            values[id] = self.step(id, &values, 0..1);
        }
        for start in (0..numel).step_by(BATCH) {
            let end = numel.min(start + BATCH);
            for &id in &pass.steps {
                let is_constant = per_row[id] && start / row == (end - 1) / row;
                values[id] =
                    self.step(id, &values, start..if is_constant { start + 1 } else { end });
            }
            visit(start..end, &values);
        }
    }

    /// The values of one instruction at those elements.
    fn step(&self, id: usize, values: &[Vec<Estimate>], elements: Range<usize>) -> Vec<Estimate> {
        let (program, group, rules) = (&self.passes.program, self.group, self.rules);
        let instruction @ Instruction { opcode, ty, immediate, .. } = program.instructions()[id];
        let fixed = |bits| vec![flushed(Estimate::exact(ty, literal(ty, bits)), ty, rules)];
        match opcode {
            Opcode::Scalar => fixed(group.integer(immediate as usize) as u64),
            Opcode::Constant => fixed(immediate),
            Opcode::Input => {
                let at = self.inputs[immediate as usize][elements].iter().copied();
                let dtype = program.inputs()[immediate as usize].dtype;
                match group.input(immediate as usize).buffer {
                    Some(buffer) => buffer.load(dtype, at, rules),
                    None => at.map(|position| Estimate::exact(ty, position as u64)).collect(),
                }
            }
            Opcode::Reduce => {
                let row = group.reduced_numel();
                elements.map(|element| self.totals[id][element / row]).collect()
            }
            _ => evaluate(program, instruction, values, elements.len(), rules, self.fusable[id]),
        }
    }
}

/// For each instruction, whether an addition or a sum depends on it other than through a barrier.
fn feeds_sums(program: &Program) -> Vec<bool> {
    let mut feeds = vec![false; program.instructions().len()];
    for output in program.outputs() {
        feeds[output.value as usize] |= output.reduction == Some(Reduction::Sum);
    }
    for (id, instruction) in program.instructions().iter().enumerate().rev() {
        let operands_feed = match instruction.opcode {
            Opcode::Add | Opcode::Sub => true,
            Opcode::Barrier => false,
            Opcode::Reduce => instruction.reduction() == Some(Reduction::Sum),
            _ => feeds[id],
        };
        instruction.operands().iter().for_each(|&operand| feeds[operand as usize] |= operands_feed);
    }
    feeds
}
