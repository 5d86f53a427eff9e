//! The program kernel: an interpreter whose every step runs over a chunk of elements.
//!
//! The chunks of a row program are whole rows, so that a reduction is a step like any other and
//! each input is read once. That is why the driver limits the length of a row.

use std::ops::Range;

use opdock_plugin::program::{Instruction, Opcode, Program, Rate};
use opdock_plugin::{Error, Group, Operand, Result};

use crate::element::{Element, Lane, Number, for_dtype, for_wide_dtype};
use crate::instruction::{Registers, execute, number};
use crate::memory::Memory;
use crate::positions::Positions;
use crate::reduction::{Totals, feed, reduce_rows};

/// Enough elements to hide the cost of interpreting, and few enough to stay in the cache.
const CHUNK: usize = 256;

/// The longest row that the registers hold. The host cuts a program whose rows are longer.
pub(crate) const MAX_ROW: usize = 1 << 16;

/// A program that is ready to run. A device with a compiler keeps the compiled code here.
pub(crate) struct Prepared {
    program: Program,
    /// For each instruction, whether it is computed once for each row instead of each element.
    per_row: Vec<bool>,
}

/// Declines a program with an instruction that [`execute`] lacks, by running it over no lanes.
pub(crate) fn prepare(program: &Program) -> Result<Prepared> {
    let is_elementwise = |i: &&Instruction| i.opcode.arity() > 0 && i.opcode != Opcode::Reduce;
    for instruction in program.instructions().iter().filter(is_elementwise) {
        execute(program, instruction, Registers { operands: [&[]; 3], result: &mut [] })?;
    }
    let rates = program.dependences().into_iter().map(|value| value.rate);
    let per_row = rates.map(|rate| program.is_row_program() && rate != Rate::Element).collect();
    Ok(Prepared { program: program.clone(), per_row })
}

pub(crate) fn run(prepared: &Prepared, group: &Group<'_, Memory>) -> Result<()> {
    let Prepared { program, per_row } = prepared;
    let outputs = program.outputs().iter().enumerate().map(|(index, output)| {
        let totals = output.reduction.map(|how| Totals::new(how, group.reduced_numel()));
        let shape = walked(group, totals.is_some() || per_row[output.value as usize]);
        (output, Stream::new(group.output(index), shape), totals)
    });
    let mut outputs: Vec<_> = outputs.collect();

    let mut machine = Machine::new(prepared, group);
    machine.run_prologue()?;
    for done in (0..group.numel()).step_by(machine.chunk) {
        let count = machine.chunk.min(group.numel() - done);
        machine.run_chunk(count)?;
        // The chunk's inputs have all been read by now, so an output may be one of them.
        for (output, stream, totals) in &mut outputs {
            let mut values = machine.values(output.value as usize, count);
            if let Some(totals) = totals {
                values = for_wide_dtype!(output.dtype.loads_as().dtype(), feed(totals, values))?;
            }
            for_dtype!(output.dtype, store(stream, values))?;
        }
    }
    Ok(())
}

/// The dimensions that an operand moves along: the kept ones, if it has one element for each row.
fn walked<'a>(group: &Group<'a, Memory>, per_row: bool) -> &'a [i64] {
    let rank = group.shape().len() - if per_row { group.reduced_rank() } else { 0 };
    if rank == 0 { &[1] } else { &group.shape()[..rank] }
}

/// The state of a program over one group.
struct Machine<'a> {
    prepared: &'a Prepared,
    group: &'a Group<'a, Memory>,
    /// For each instruction, the input that it reads, if any.
    inputs: Vec<Option<Stream<'a>>>,
    /// The elements in a full chunk.
    chunk: usize,
    /// The elements in a row, or 1 unless it is a row program.
    row: usize,
    /// For each instruction, a register of `width` lanes: one for each element of a chunk, and then
    /// in a row program one for each of its rows.
    lanes: Vec<Lane>,
    width: usize,
}

impl<'a> Machine<'a> {
    fn new(prepared: &'a Prepared, group: &'a Group<'a, Memory>) -> Self {
        let Prepared { program, per_row } = prepared;
        let inputs = program.instructions().iter().zip(per_row).map(|(instruction, &per_row)| {
            let input = || group.input(instruction.immediate as usize);
            (instruction.opcode == Opcode::Input)
                .then(|| Stream::new(input(), walked(group, per_row)))
        });
        let row = if program.is_row_program() { group.reduced_numel() } else { 1 };
        let chunk = CHUNK.next_multiple_of(row).min(group.numel());
        let width = chunk + if program.is_row_program() { chunk / row } else { 0 };
        let lanes = vec![0; program.instructions().len() * width];
        Self { prepared, group, inputs: inputs.collect(), chunk, row, lanes, width }
    }

    fn register(&mut self, index: usize) -> &mut [Lane] {
        &mut self.lanes[index * self.width..][..self.width]
    }

    /// The lanes that an instruction is computed in, for a chunk of `count` elements.
    fn active(&self, index: usize, count: usize) -> Range<usize> {
        match self.prepared.per_row[index] {
            true => self.chunk..self.chunk + count / self.row,
            false => 0..count,
        }
    }

    fn values(&self, index: usize, count: usize) -> &[Lane] {
        &self.lanes[index * self.width..][self.active(index, count)]
    }

    /// What is the same for every element is computed in one lane, and copied to the others.
    fn run_prologue(&mut self) -> Result<()> {
        for index in 0..self.prepared.program.prologue_count() {
            self.step(index, 0..1)?;
            let register = self.register(index);
            register.fill(register[0]);
        }
        Ok(())
    }

    /// Computes every other instruction for the next `count` elements.
    fn run_chunk(&mut self, count: usize) -> Result<()> {
        let (Prepared { program, per_row }, chunk, row) = (self.prepared, self.chunk, self.row);
        for (index, &per_row) in per_row.iter().enumerate().skip(program.prologue_count()) {
            self.step(index, self.active(index, count))?;
            if per_row {
                // Instructions that run for each element read a copy of their row's value.
                let (elements, rows) = self.register(index).split_at_mut(chunk);
                elements.chunks_mut(row).zip(rows).for_each(|(lanes, value)| lanes.fill(*value));
            }
        }
        Ok(())
    }

    /// Computes the next values of one instruction, in those lanes.
    fn step(&mut self, index: usize, active: Range<usize>) -> Result<()> {
        let program = &self.prepared.program;
        let instruction @ &Instruction { opcode, ty, immediate, .. } =
            &program.instructions()[index];
        let (earlier, later) = self.lanes.split_at_mut(index * self.width);
        let (read, result) = (instruction.operands(), &mut later[active.clone()]);
        let operand = |n: usize| &earlier[read[n.min(read.len() - 1)] as usize * self.width..];
        if let Some(stream) = &mut self.inputs[index] {
            for_dtype!(program.inputs()[immediate as usize].dtype, load(stream, result))?;
        } else if opcode == Opcode::Scalar {
            result.fill(number(ty, self.group.integer(immediate as usize) as u64));
        } else if opcode == Opcode::Constant {
            result.fill(number(ty, immediate));
        } else if let Some(reduction) = instruction.reduction() {
            for_wide_dtype!(ty.dtype(), reduce_rows(reduction, operand(0), self.row, result))?;
        } else {
            let operands = [0, 1, 2].map(|n| &operand(n)[active.clone()]);
            execute(program, instruction, Registers { operands, result })?;
        }
        Ok(())
    }
}

/// An operand, read or written from its first element to its last.
struct Stream<'a> {
    buffer: Option<&'a Memory>,
    positions: Positions<'a>,
}

impl<'a> Stream<'a> {
    fn new(operand: Operand<'a, Memory>, shape: &'a [i64]) -> Self {
        let positions = Positions::new(operand.offset, shape, operand.strides);
        Self { buffer: operand.buffer, positions }
    }
}

fn load<E: Element>(stream: &mut Stream<'_>, lanes: &mut [Lane]) -> Result<()> {
    let lanes = lanes.iter_mut().zip(&mut stream.positions);
    let Some(buffer) = stream.buffer else {
        // A position input has no memory: the positions are its values.
        lanes.for_each(|(lane, at)| *lane = at.to_lane());
        return Ok(());
    };
    buffer.access(|elements: &mut [E]| {
        lanes.for_each(|(lane, at)| *lane = elements[at as usize].widen().to_lane());
    })
}

fn store<E: Element>(stream: &mut Stream<'_>, lanes: &[Lane]) -> Result<()> {
    let buffer = stream.buffer.ok_or_else(|| Error::failed("an output has no buffer"))?;
    buffer.access(|elements| {
        for (&lane, at) in lanes.iter().zip(&mut stream.positions) {
            elements[at as usize] = E::narrow(Number::from_lane(lane));
        }
    })
}
