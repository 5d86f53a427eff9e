//! Finds the instructions that a driver lists and never runs.

use std::collections::BTreeMap;

use opdock_plugin::Type;
use opdock_plugin::program::{Opcode, Program};

/// For each instruction that was launched, on operands of each type, whether a launch was taken.
#[derive(Default)]
pub(crate) struct Opcodes(BTreeMap<(Type, Opcode), bool>);

impl Opcodes {
    pub(crate) fn note(&mut self, program: &Program, taken: bool) {
        // A driver that lists `Opcode::ALL` may decline the opcodes that came after ABI 1.0.
        let has_barrier = program.instructions().iter().any(|at| at.opcode == Opcode::Barrier);
        // Row programs answer for their own claims.
        if program.is_row_program() || (!taken && has_barrier) {
            return;
        }
        for instruction in program.instructions() {
            if let Some(&operand) = instruction.operands().last() {
                *self.0.entry((program.type_of(operand), instruction.opcode)).or_default() |= taken;
            }
        }
    }

    pub(crate) fn always_declined(&self) -> impl Iterator<Item = (Type, Opcode)> {
        self.0.iter().filter(|(_, taken)| !**taken).map(|(&instruction, _)| instruction)
    }
}
