//! When, and how often, each value of a row program can be computed.

use super::{InputKind, Opcode, Program};

/// How often a value changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Rate {
    /// It is the same for every element of a group.
    Group,
    /// It is the same along a row.
    Row,
    /// It depends on a tensor or position input, other than through a reduction.
    Element,
}

/// What a value depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Dependence {
    /// How often it changes. An output has one element for each row, unless this is `Element`.
    pub rate: Rate,
    /// The passes over its row that must have ended before it is known. The reductions with one
    /// count are independent of each other, so they can share a pass.
    pub passes: usize,
}

impl Program {
    /// What each instruction's value depends on.
    pub fn dependences(&self) -> Vec<Dependence> {
        let mut all: Vec<Dependence> = Vec::with_capacity(self.instructions.len());
        for instruction in &self.instructions {
            let operands = instruction.operands().iter().map(|&operand| all[operand as usize]);
            let passes = operands.clone().map(|operand| operand.passes).max().unwrap_or(0);
            let rate = match instruction.opcode {
                Opcode::Reduce => Rate::Row,
                Opcode::Input => match self.inputs[instruction.immediate as usize].kind {
                    InputKind::Uniform => Rate::Group,
                    InputKind::Row => Rate::Row,
                    InputKind::Tensor | InputKind::Position => Rate::Element,
                },
                _ => operands.map(|operand| operand.rate).max().unwrap_or(Rate::Group),
            };
            let passes = passes + usize::from(instruction.opcode == Opcode::Reduce);
            all.push(Dependence { rate, passes });
        }
        all
    }
}
