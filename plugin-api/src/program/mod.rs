//! Programs: short, typed, straight-line lists of scalar instructions.
//!
//! [`OpdockOpcode`](crate::abi::OpdockOpcode) and its constants define every instruction.

mod check;
mod opcode;
mod raw;
mod rows;

pub use check::Malformed;
pub use opcode::Opcode;
pub use rows::{Dependence, Rate};

use crate::codes::coded_enum;
use crate::{DType, Reduction, Type};

/// Defines one value, which later instructions name by this one's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// What it computes.
    pub opcode: Opcode,
    /// The type of the value.
    pub ty: Type,
    operands: [u32; 3],
    /// The index of an input or scalar, the bits of a constant, or the code of a narrow dtype or
    /// a reduction.
    pub immediate: u64,
}

impl Instruction {
    /// An instruction on the first [`arity`](Opcode::arity) of `operands`.
    pub fn new(opcode: Opcode, ty: Type, operands: &[u32], immediate: u64) -> Self {
        let mut padded = [0; 3];
        padded[..opcode.arity()].iter_mut().zip(operands).for_each(|(to, from)| *to = *from);
        Self { opcode, ty, operands: padded, immediate }
    }

    /// The earlier instructions that it reads.
    pub fn operands(&self) -> &[u32] {
        &self.operands[..self.opcode.arity()]
    }

    /// The dtype of an [`Opcode::Narrow`].
    pub fn narrow_dtype(&self) -> Option<DType> {
        let code = u32::try_from(self.immediate).ok().filter(|_| self.opcode == Opcode::Narrow);
        code.and_then(DType::from_code)
    }

    /// The reduction of an [`Opcode::Reduce`].
    pub fn reduction(&self) -> Option<Reduction> {
        let code = u32::try_from(self.immediate).ok().filter(|_| self.opcode == Opcode::Reduce);
        code.and_then(Reduction::from_code)
    }
}

coded_enum! {
    /// What an input gives for each element.
    InputKind {
        Tensor = OPDOCK_INPUT_TENSOR "tensor",
        Uniform = OPDOCK_INPUT_UNIFORM "uniform",
        Position = OPDOCK_INPUT_POSITION "position",
        Row = OPDOCK_INPUT_ROW "row",
    }
}

/// One input of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Input {
    /// What it gives for each element.
    pub kind: InputKind,
    /// The dtype in memory; i64 for a position.
    pub dtype: DType,
}

impl Input {
    /// An input of that kind and dtype.
    pub fn new(kind: InputKind, dtype: DType) -> Self {
        Self { kind, dtype }
    }
}

/// One output of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Output {
    /// The instruction to store, of the type that `dtype` loads as.
    pub value: u32,
    /// The dtype in memory.
    pub dtype: DType,
    /// How to combine the values along the reduced dimensions.
    pub reduction: Option<Reduction>,
}

impl Output {
    /// An output that stores that instruction.
    pub fn new(value: u32, dtype: DType, reduction: Option<Reduction>) -> Self {
        Self { value, dtype, reduction }
    }
}

/// A well-typed program: see [`OpdockProgram`](crate::abi::OpdockProgram).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    instructions: Vec<Instruction>,
    prologue_count: usize,
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    scalar_count: usize,
    is_row_program: bool,
}

impl Program {
    /// Checks a program. Everything that is uniform over a group must come first.
    pub fn new(
        instructions: Vec<Instruction>,
        inputs: Vec<Input>,
        outputs: Vec<Output>,
        scalar_count: usize,
    ) -> Result<Self, Malformed> {
        let varies = |instruction: &Instruction| match instruction.opcode {
            Opcode::Input => (inputs.get(instruction.immediate as usize))
                .is_none_or(|input| input.kind != InputKind::Uniform),
            opcode => opcode == Opcode::Reduce,
        };
        let prologue_count = instructions.iter().take_while(|i| !varies(i)).count();
        let is_row_program = instructions.iter().any(|i| i.opcode == Opcode::Reduce);
        let program =
            Self { instructions, prologue_count, inputs, outputs, scalar_count, is_row_program };
        check::check(&program).map(|()| program)
    }

    /// In the order of evaluation.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// This many leading instructions are the same for every element of a group. Every scalar,
    /// constant and uniform input is among them.
    pub fn prologue_count(&self) -> usize {
        self.prologue_count
    }

    /// What [`Opcode::Input`] reads.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// What it stores: at least one.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// The number of scalars in each group.
    pub fn scalar_count(&self) -> usize {
        self.scalar_count
    }

    /// Whether its outputs reduce. All do or none does.
    pub fn reduces(&self) -> bool {
        self.outputs[0].reduction.is_some()
    }

    /// Whether it has an [`Opcode::Reduce`]. Its outputs then do not [reduce](Self::reduces).
    pub fn is_row_program(&self) -> bool {
        self.is_row_program
    }

    /// Whether its groups have reduced dimensions: it reduces, or is a row program.
    pub fn has_rows(&self) -> bool {
        self.is_row_program || self.reduces()
    }

    /// The type of an instruction's value.
    pub fn type_of(&self, value: u32) -> Type {
        self.instructions[value as usize].ty
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (index, instruction) in self.instructions.iter().enumerate() {
            let Instruction { opcode, ty, immediate, .. } = *instruction;
            write!(f, "%{index}: {ty} = {opcode}")?;
            instruction.operands().iter().try_for_each(|operand| write!(f, " %{operand}"))?;
            match (opcode, instruction.narrow_dtype()) {
                (_, Some(dtype)) => write!(f, " {dtype}")?,
                _ if let Some(reduction) = instruction.reduction() => write!(f, " {reduction}")?,
                (Opcode::Input, _) => {
                    let Input { kind, dtype } = self.inputs[immediate as usize];
                    write!(f, " {immediate} ({dtype} {kind})")?;
                }
                (Opcode::Constant, _) if ty.is_float() => {
                    write!(f, " {:?}", f64::from_bits(immediate))?;
                }
                (Opcode::Constant | Opcode::Scalar, _) => write!(f, " {}", immediate as i64)?,
                _ => {}
            }
            writeln!(f)?;
        }
        for (index, Output { value, dtype, reduction }) in self.outputs.iter().enumerate() {
            let how = reduction.map_or("store", Reduction::name);
            writeln!(f, "output {index}: {dtype} = {how} %{value}")?;
        }
        Ok(())
    }
}
