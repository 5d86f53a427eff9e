//! Runs a program over one group.

use std::iter::zip;
use std::ops::Range;

use opdock_plugin::program::{InputKind, Opcode, Output, Program};
use opdock_plugin::{DType, Error, Group, Operand, Reduction, Result, Type};

use super::buffer::Buffer;
use super::instruction::{literal, operation, total};
use super::passes::{Pass, Passes};
use super::walk::Walk;
use super::word::{Word, combine, identity, rounded};

/// The elements that are evaluated together, so that a buffer is not locked for each one.
const BATCH: usize = 256;

/// The values of the first `prologue_count` instructions, each rounded to its type.
///
/// Every `u64` is encoded like a launch scalar: the bits of an f64 for a floating type, else an
/// i64, with a bool as 0 or 1. `uniforms` is indexed by input; only the uniform ones are read.
pub fn prologue(program: &Program, scalars: &[u64], uniforms: &[u64]) -> Vec<u64> {
    let values = unrounded_prologue(program, scalars, uniforms);
    zip(program.instructions(), values).map(|(source, value)| rounded(source.ty, value)).collect()
}

fn unrounded_prologue(program: &Program, scalars: &[u64], uniforms: &[Word]) -> Vec<Word> {
    let mut values = Vec::with_capacity(program.prologue_count());
    for &instruction in &program.instructions()[..program.prologue_count()] {
        values.push(match instruction.opcode {
            Opcode::Input => uniforms[instruction.immediate as usize],
            Opcode::Scalar => literal(instruction.ty, scalars[instruction.immediate as usize]),
            Opcode::Constant => literal(instruction.ty, instruction.immediate),
            _ => operation(program, instruction)(padded(instruction.operands()).map(|i| values[i])),
        });
    }
    values
}

/// Three operands, with the first in place of any that the instruction lacks.
fn padded(operands: &[u32]) -> [usize; 3] {
    std::array::from_fn(|index| *operands.get(index).unwrap_or(&operands[0]) as usize)
}

pub(super) fn run(passes: &Passes, group: &Group<'_, Buffer>) -> Result<()> {
    let Passes { program, per_row, .. } = passes;
    let (mut machine, row) = (Machine::new(passes, group), group.reduced_numel());
    let (last, totalling) = passes.passes.split_last().expect("a program has a pass");
    for pass in totalling {
        let mut folds: Vec<_> = (pass.reductions.iter().map(|&id| program.instructions()[id]))
            .map(|at| (at, Fold::new(at.reduction(), at.ty, row), Vec::new()))
            .collect();
        machine.sweep(pass, |values| {
            for (at, fold, totals) in &mut folds {
                let terms = values[at.operands()[0] as usize].iter();
                totals.extend(terms.filter_map(|&term| Some(total(at.ty, fold.push(term)?))));
            }
        });
        zip(&pass.reductions, folds).for_each(|(&id, (.., totals))| machine.totals[id] = totals);
    }
    let sinks = program.outputs().iter().enumerate().map(|(index, &output)| {
        let per_row = output.reduction.is_some() || per_row[output.value as usize];
        Sink::new(output, per_row, &group.output(index), group)
    });
    let mut sinks = sinks.collect::<Result<Vec<_>>>()?;
    machine.sweep(last, |values| {
        sinks.iter_mut().for_each(|sink| sink.store(&values[sink.output.value as usize]));
    });
    Ok(())
}

/// The state of a program over one group.
struct Machine<'a> {
    passes: &'a Passes,
    group: &'a Group<'a, Buffer>,
    prologue: Vec<Word>,
    /// For each reduction that has been totalled, its value in every row.
    totals: Vec<Vec<Word>>,
}

impl<'a> Machine<'a> {
    fn new(passes: &'a Passes, group: &'a Group<'a, Buffer>) -> Self {
        let program = &passes.program;
        let scalars: Vec<_> =
            (0..program.scalar_count()).map(|index| group.integer(index) as u64).collect();
        let uniforms = program.inputs().iter().enumerate().map(|(index, input)| match input.kind {
            InputKind::Uniform => Source::new(input.dtype, &group.input(index), &[]).load(1)[0],
            _ => 0,
        });
        let prologue = unrounded_prologue(program, &scalars, &uniforms.collect::<Vec<_>>());
        Self { passes, group, prologue, totals: vec![Vec::new(); program.instructions().len()] }
    }

    /// Evaluates a pass, a batch at a time. `visit` gets each instruction's values in the batch.
    fn sweep(&self, pass: &Pass, mut visit: impl FnMut(&[Vec<Word>])) {
        let (program, group) = (&self.passes.program, self.group);
        let mut sources: Vec<_> = (pass.steps.iter().map(|&id| program.instructions()[id]))
            .map(|at| {
                let index = (at.opcode == Opcode::Input).then_some(at.immediate as usize)?;
                Some(Source::new(program.inputs()[index].dtype, &group.input(index), group.shape()))
            })
            .collect();
        let mut values = vec![Vec::new(); program.instructions().len()];
        for start in (0..group.numel()).step_by(BATCH) {
            let batch = start..group.numel().min(start + BATCH);
            zip(&mut values, &self.prologue).for_each(|(all, &one)| all.resize(batch.len(), one));
            for (&id, source) in zip(&pass.steps, &mut sources) {
                values[id] = match source {
                    Some(source) => source.load(batch.len()),
                    None => self.evaluate(id, &values, batch.clone()),
                };
            }
            visit(&values);
        }
    }

    /// The values in a batch of an instruction that has operands.
    fn evaluate(&self, id: usize, values: &[Vec<Word>], batch: Range<usize>) -> Vec<Word> {
        let Passes { program, per_row, .. } = self.passes;
        let (instruction, row) = (program.instructions()[id], self.group.reduced_numel());
        let operation = operation(program, instruction);
        let [a, b, c] = padded(instruction.operands()).map(|index| &values[index]);
        let computed = |i: usize| operation([a[i], b[i], c[i]]);
        if !per_row[id] {
            return (0..batch.len()).map(computed).collect();
        }
        let mut results = Vec::with_capacity(batch.len());
        for index in batch.start / row..batch.end.div_ceil(row) {
            let value = match instruction.opcode {
                Opcode::Reduce => self.totals[id][index],
                _ => computed(results.len()),
            };
            results.resize(batch.end.min((index + 1) * row) - batch.start, value);
        }
        results
    }
}

/// An input, read from its first element to its last.
struct Source<'a> {
    dtype: DType,
    /// `None` if the positions themselves are the values.
    buffer: Option<&'a Buffer>,
    positions: Walk<'a>,
}

impl<'a> Source<'a> {
    fn new(dtype: DType, operand: &Operand<'a, Buffer>, shape: &'a [i64]) -> Self {
        let positions = Walk::new(operand.offset, shape, operand.strides);
        Self { dtype, buffer: operand.buffer, positions }
    }

    fn load(&mut self, count: usize) -> Vec<Word> {
        let positions = self.positions.by_ref().take(count);
        let mut values = Vec::with_capacity(count);
        match self.buffer {
            Some(buffer) => values.extend(positions.map(buffer.reader(self.dtype))),
            None => values.extend(positions.map(|position| position as Word)),
        }
        values
    }
}

/// Makes one value of each run of `length`: their reduction, or with none, the last of them.
struct Fold {
    reduction: Option<Reduction>,
    ty: Type,
    length: usize,
    /// The reduction of the run so far, and the number of its values.
    total: Word,
    count: usize,
}

impl Fold {
    fn new(reduction: Option<Reduction>, ty: Type, length: usize) -> Self {
        Self { reduction, ty, length, total: 0, count: 0 }
    }

    /// Takes the next value, and gives the result of the run if this ends it.
    fn push(&mut self, value: Word) -> Option<Word> {
        self.total = self.reduction.map_or(value, |reduction| {
            let total = if self.count == 0 { identity(reduction, self.ty) } else { self.total };
            combine(reduction, self.ty, total, value)
        });
        self.count = if self.count + 1 < self.length { self.count + 1 } else { 0 };
        (self.count == 0).then_some(self.total)
    }
}

/// An output, written from its first element to its last.
struct Sink<'a> {
    output: Output,
    buffer: &'a Buffer,
    /// Over the dimensions along which it moves.
    positions: Walk<'a>,
    fold: Fold,
}

impl<'a> Sink<'a> {
    /// One that is `per_row` is stored at each row's end, when the row has been read.
    fn new(
        output: Output,
        per_row: bool,
        operand: &Operand<'a, Buffer>,
        group: &Group<'a, Buffer>,
    ) -> Result<Self> {
        let rank = group.shape().len() - if per_row { group.reduced_rank() } else { 0 };
        let length = if per_row { group.reduced_numel() } else { 1 };
        Ok(Self {
            output,
            buffer: operand.buffer.ok_or_else(|| Error::failed("an output has no buffer"))?,
            positions: Walk::new(operand.offset, &group.shape()[..rank], operand.strides),
            fold: Fold::new(output.reduction, output.dtype.loads_as(), length),
        })
    }

    fn store(&mut self, values: &[Word]) {
        let elements = values.iter().filter_map(|&value| self.fold.push(value));
        // The elements come first, so that no position is taken for one that is still pending.
        let placed = zip(elements, &mut self.positions).map(|(value, position)| (position, value));
        self.buffer.store(self.output.dtype, placed);
    }
}
