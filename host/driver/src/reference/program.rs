//! Runs a program over one group.

use std::iter::zip;

use opdock_plugin::program::{InputKind, Opcode, Output, Program};
use opdock_plugin::{DType, Error, Group, Operand, Result};

use super::buffer::Buffer;
use super::instruction::{literal, operation};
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

pub(super) fn run(program: &Program, group: &Group<'_, Buffer>) -> Result<()> {
    let mut sources: Vec<_> = (program.inputs().iter().enumerate())
        .map(|(index, input)| Source::new(input.dtype, &group.input(index), group.shape()))
        .collect();
    let mut sinks = (program.outputs().iter().enumerate())
        .map(|(index, &output)| Sink::new(output, &group.output(index), group))
        .collect::<Result<Vec<_>>>()?;

    let scalars: Vec<_> = (0..program.scalar_count()).map(|i| group.integer(i) as u64).collect();
    let uniforms: Vec<_> = zip(program.inputs(), &mut sources)
        .map(|(input, source)| if input.kind == InputKind::Uniform { source.load(1)[0] } else { 0 })
        .collect();
    let uniform_values = unrounded_prologue(program, &scalars, &uniforms);

    // For each instruction, its value at each element of the batch.
    let batch = BATCH.min(group.numel());
    let mut values: Vec<_> = uniform_values.iter().map(|&value| vec![value; batch]).collect();
    for start in (0..group.numel()).step_by(batch) {
        let count = batch.min(group.numel() - start);
        let inputs: Vec<_> = sources.iter_mut().map(|source| source.load(count)).collect();
        values.truncate(program.prologue_count());
        for &instruction in &program.instructions()[program.prologue_count()..] {
            values.push(if instruction.opcode == Opcode::Input {
                inputs[instruction.immediate as usize].clone()
            } else {
                let operation = operation(program, instruction);
                let [a, b, c] = padded(instruction.operands()).map(|index| &values[index]);
                (0..count).map(|i| operation([a[i], b[i], c[i]])).collect()
            });
        }
        for sink in &mut sinks {
            sink.store(&values[sink.output.value as usize][..count]);
        }
    }
    Ok(())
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

/// An output, written from its first element to its last.
struct Sink<'a> {
    output: Output,
    buffer: &'a Buffer,
    /// Over the dimensions that are kept.
    positions: Walk<'a>,
    /// How many consecutive values make one element.
    reduced_numel: usize,
    /// The reduction of the values since the last store, and their number.
    pending: Option<(Word, usize)>,
}

impl<'a> Sink<'a> {
    fn new(
        output: Output,
        operand: &Operand<'a, Buffer>,
        group: &Group<'a, Buffer>,
    ) -> Result<Self> {
        let kept = &group.shape()[..group.shape().len() - group.reduced_rank()];
        Ok(Self {
            output,
            buffer: operand.buffer.ok_or_else(|| Error::failed("an output has no buffer"))?,
            positions: Walk::new(operand.offset, kept, operand.strides),
            reduced_numel: group.reduced_numel(),
            pending: None,
        })
    }

    fn store(&mut self, values: &[Word]) {
        let Output { dtype, reduction, .. } = self.output;
        let ty = dtype.loads_as();
        let elements = values.iter().filter_map(|&value| {
            let Some(reduction) = reduction else { return Some(value) };
            let (total, count) = self.pending.take().unwrap_or((identity(reduction, ty), 0));
            let (total, count) = (combine(reduction, ty, total, value), count + 1);
            self.pending = (count < self.reduced_numel).then_some((total, count));
            self.pending.is_none().then_some(total)
        });
        // The elements come first, so that no position is taken for one that is still pending.
        let placed = zip(elements, &mut self.positions).map(|(value, position)| (position, value));
        self.buffer.store(dtype, placed);
    }
}
