//! Turns any list of instructions into a program in the form that the host would send.

use opdock_base::Result;
use opdock_base::program::{Expr, Graph, Store};
use opdock_plugin::program::{Input, Instruction, Opcode, Output, Program};

/// The program that computes `outputs`, with its prologue first and nothing unused, and the former
/// index of each of its inputs and scalars. An output is converted to the type that it stores.
pub(crate) fn assemble(
    instructions: &[Instruction],
    inputs: &[Input],
    outputs: &[Output],
) -> Result<(Program, Vec<usize>, Vec<usize>)> {
    let graph = Graph::default();
    let (mut values, mut read, mut scalars) = (Vec::<Expr<'_>>::new(), Vec::new(), Vec::new());
    for instruction in instructions {
        let Instruction { opcode, ty, immediate, .. } = *instruction;
        let operands: Vec<_> =
            instruction.operands().iter().map(|&id| values[id as usize]).collect();
        values.push(match opcode {
            Opcode::Input => {
                let Input { kind, dtype, .. } = inputs[*read.push_mut(immediate as usize)];
                graph.input(kind, dtype)
            }
            Opcode::Scalar => {
                scalars.push(immediate as usize);
                graph.scalar(0.into(), ty)
            }
            _ => graph.push(opcode, ty, &operands, immediate),
        });
    }
    let stores = outputs.iter().map(|&Output { value, dtype, reduction, .. }| Store {
        value: values[value as usize],
        dtype,
        reduction,
    });
    let compiled = graph.finish(&stores.collect::<Vec<_>>())?;
    let former = |kept: &[usize], all: &[usize]| kept.iter().map(|&index| all[index]).collect();
    let program = Program::clone(&compiled.program);
    Ok((program, former(&compiled.inputs, &read), former(&compiled.scalar_sources, &scalars)))
}
