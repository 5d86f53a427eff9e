//! The typing rules of programs.

use std::fmt;

use super::{InputKind, Instruction, Opcode, Program};
use crate::{DType, Type};

/// Why a list of instructions is not a program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Malformed(pub(super) String);

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "malformed program: {}", self.0)
    }
}

impl std::error::Error for Malformed {}

pub(super) fn check(program: &Program) -> Result<(), Malformed> {
    let position_as_other =
        |input: &super::Input| input.kind == InputKind::Position && input.dtype != DType::I64;
    if program.inputs.iter().any(position_as_other) {
        return Err(Malformed("a position is not i64".into()));
    }
    if !program.is_row_program && program.inputs.iter().any(|input| input.kind == InputKind::Row) {
        return Err(Malformed("it has a row input, but no reduce instruction".into()));
    }
    for (index, instruction) in program.instructions.iter().enumerate() {
        check_instruction(program, index).map_err(|fault| {
            let Instruction { opcode, ty, .. } = instruction;
            Malformed(format!("instruction {index} ({opcode} as {ty}) {fault}"))
        })?;
    }
    let Some(first) = program.outputs.first() else {
        return Err(Malformed("it has no output".into()));
    };
    for (index, output) in program.outputs.iter().enumerate() {
        let stored = program.instructions.get(output.value as usize).map(|value| value.ty);
        let fault = if stored != Some(output.dtype.loads_as()) {
            "stores no value of the type that its dtype loads as"
        } else if output.reduction.is_some() != first.reduction.is_some() {
            "differs from the first in whether it reduces"
        } else if output.reduction.is_some() && output.dtype == DType::Bool {
            "reduces a bool"
        } else if output.reduction.is_some() && program.is_row_program {
            "has a reduction, which in a row program must be an instruction"
        } else {
            continue;
        };
        return Err(Malformed(format!("output {index} {fault}")));
    }
    Ok(())
}

fn check_instruction(program: &Program, index: usize) -> Result<(), &'static str> {
    let instruction = &program.instructions[index];
    let Instruction { opcode, ty, immediate, .. } = *instruction;
    if instruction.operands().iter().any(|&operand| operand as usize >= index) {
        return Err("reads a value that comes later");
    }
    let operand = |position: usize| program.type_of(instruction.operands[position]);
    let input = program.inputs.get(immediate as usize).filter(|_| opcode == Opcode::Input);
    let operands_fit = match opcode {
        Opcode::Input => input.is_some_and(|input| input.dtype.loads_as() == ty),
        Opcode::Scalar => immediate < program.scalar_count as u64,
        Opcode::Constant | Opcode::Cast => true,
        Opcode::Bitcast => operand(0).size() == ty.size(),
        Opcode::Narrow => {
            let narrows = |dtype: DType| dtype.is_narrow() && dtype.loads_as() == ty;
            operand(0) == ty && instruction.narrow_dtype().is_some_and(narrows)
        }
        Opcode::Reduce if instruction.reduction().is_none() => return Err("names no reduction"),
        Opcode::Select => operand(0) == Type::Bool && operand(1) == ty && operand(2) == ty,
        _ if opcode.is_comparison() => ty == Type::Bool && operand(0) == operand(1),
        _ => (0..opcode.arity()).all(|position| operand(position) == ty),
    };
    let uniform = matches!(opcode, Opcode::Scalar | Opcode::Constant)
        || input.is_some_and(|input| input.kind == InputKind::Uniform);
    if !opcode.applies_to(if opcode.is_comparison() { operand(0) } else { ty }) {
        Err("does not exist for that type")
    } else if !operands_fit {
        Err("has an operand that does not fit")
    } else if uniform && index >= program.prologue_count {
        Err("belongs in the prologue")
    } else {
        Ok(())
    }
}
