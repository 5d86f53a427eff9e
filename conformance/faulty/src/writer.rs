//! Writes programs, and rewrites them as a faulty compiler would.

use std::cell::RefCell;

use opdock_plugin::Type;
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program};

/// A program in any order. A value is the index of its instruction.
#[derive(Default)]
pub(crate) struct Writer {
    instructions: RefCell<Vec<Instruction>>,
    pub(crate) inputs: Vec<Input>,
    pub(crate) outputs: Vec<Output>,
    pub(crate) scalar_count: usize,
}

/// An instruction that has yet to be written. An operand that it lacks is 0.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) opcode: Opcode,
    pub(crate) ty: Type,
    pub(crate) a: u32,
    pub(crate) b: u32,
    pub(crate) c: u32,
    pub(crate) immediate: u64,
}

impl Writer {
    /// A program with each instruction replaced by what `replace` writes for it.
    pub(crate) fn rewriting(program: &Program, replace: impl Fn(&Self, Step) -> u32) -> Self {
        let (inputs, scalar_count) = (program.inputs().to_vec(), program.scalar_count());
        let mut writer = Self { inputs, scalar_count, ..Self::default() };
        let mut moved = Vec::new();
        for instruction @ &Instruction { opcode, ty, immediate, .. } in program.instructions() {
            let operand = |n| instruction.operands().get(n).map_or(0, |&old| moved[old as usize]);
            let [a, b, c] = [0, 1, 2].map(operand);
            moved.push(replace(&writer, Step { opcode, ty, a, b, c, immediate }));
        }
        writer.outputs = program.outputs().to_vec();
        writer.outputs.iter_mut().for_each(|output| output.value = moved[output.value as usize]);
        writer
    }

    pub(crate) fn push(&self, opcode: Opcode, ty: Type, operands: &[u32], immediate: u64) -> u32 {
        let mut instructions = self.instructions.borrow_mut();
        instructions.push(Instruction::new(opcode, ty, operands, immediate));
        instructions.len() as u32 - 1
    }

    pub(crate) fn keep(&self, Step { opcode, ty, a, b, c, immediate }: Step) -> u32 {
        self.push(opcode, ty, &[a, b, c], immediate)
    }

    pub(crate) fn instruction(&self, value: u32) -> Instruction {
        self.instructions.borrow()[value as usize]
    }

    pub(crate) fn type_of(&self, value: u32) -> Type {
        self.instruction(value).ty
    }

    /// The type that an instruction computes with, which a comparison or a cast does not give.
    pub(crate) fn operand_type(&self, step: Step) -> Type {
        let converts = step.opcode.is_comparison() || step.opcode == Opcode::Cast;
        if converts { self.type_of(step.a) } else { step.ty }
    }

    pub(crate) fn apply(&self, opcode: Opcode, operands: &[u32]) -> u32 {
        let last = self.type_of(operands[operands.len() - 1]);
        self.push(opcode, if opcode.is_comparison() { Type::Bool } else { last }, operands, 0)
    }

    /// An instruction whose second operand is a constant.
    pub(crate) fn with(&self, opcode: Opcode, value: u32, number: f64) -> u32 {
        self.apply(opcode, &[value, self.number(self.type_of(value), number)])
    }

    pub(crate) fn number(&self, ty: Type, number: f64) -> u32 {
        let bits = match ty {
            Type::F32 => f64::from(number as f32).to_bits(),
            Type::F64 => number.to_bits(),
            _ => number as i64 as u64,
        };
        self.push(Opcode::Constant, ty, &[], bits)
    }

    pub(crate) fn cast(&self, value: u32, ty: Type) -> u32 {
        if self.type_of(value) == ty { value } else { self.push(Opcode::Cast, ty, &[value], 0) }
    }

    /// The value after a stay in another type.
    pub(crate) fn through(&self, value: u32, ty: Type) -> u32 {
        self.cast(self.cast(value, ty), self.type_of(value))
    }

    pub(crate) fn select(&self, condition: u32, then: u32, otherwise: u32) -> u32 {
        self.apply(Opcode::Select, &[condition, then, otherwise])
    }

    /// The value, unless it is NaN.
    pub(crate) fn or_else(&self, value: u32, otherwise: u32) -> u32 {
        self.select(self.apply(Opcode::Ne, &[value, value]), otherwise, value)
    }

    pub(crate) fn is_within(&self, value: u32, magnitude: f64) -> u32 {
        self.with(Opcode::Lt, self.apply(Opcode::Abs, &[value]), magnitude)
    }

    /// An integer instruction on the bits of a float.
    pub(crate) fn on_bits(&self, opcode: Opcode, value: u32, number: f64) -> u32 {
        let ty = self.type_of(value);
        let integer = if ty == Type::F32 { Type::I32 } else { Type::I64 };
        let bits = self.with(opcode, self.push(Opcode::Bitcast, integer, &[value], 0), number);
        self.push(Opcode::Bitcast, ty, &[bits], 0)
    }

    /// A float, or zero if it is subnormal.
    pub(crate) fn flushed(&self, value: u32) -> u32 {
        let subnormal = self.is_within(value, least_normal(self.type_of(value)));
        self.select(subnormal, self.with(Opcode::Mul, value, 0.0), value)
    }

    /// Moves what is uniform to the prologue.
    pub(crate) fn finish(mut self) -> Program {
        let all = self.instructions.into_inner();
        let mut order: Vec<usize> = (0..all.len()).collect();
        order.sort_by_key(|&index| match all[index].opcode {
            Opcode::Input => self.inputs[all[index].immediate as usize].kind != InputKind::Uniform,
            opcode => opcode.arity() > 0,
        });
        let mut moved = vec![0; all.len()];
        order.iter().zip(0..).for_each(|(&old, new)| moved[old] = new);
        let instructions = order.iter().map(|&old| &all[old]).map(|old| {
            let operands: Vec<u32> = old.operands().iter().map(|&at| moved[at as usize]).collect();
            Instruction::new(old.opcode, old.ty, &operands, old.immediate)
        });
        self.outputs.iter_mut().for_each(|output| output.value = moved[output.value as usize]);
        Program::new(instructions.collect(), self.inputs, self.outputs, self.scalar_count)
            .expect("a rewritten program is well-typed")
    }
}

pub(crate) fn least_normal(ty: Type) -> f64 {
    if ty == Type::F32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE }
}
