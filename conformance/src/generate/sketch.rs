//! Writes programs within what a driver declares.

use opdock_driver::reference::arithmetic::literal;
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program};
use opdock_plugin::{DType, Reduction, Type};

use crate::assemble::assemble;
use crate::description::Limits;

/// Instructions in any order, some of which no output may need.
#[derive(Clone)]
pub(super) struct Sketch<'a> {
    pub(super) limits: &'a Limits,
    pub(super) instructions: Vec<Instruction>,
    inputs: Vec<Input>,
    pub(super) outputs: Vec<Output>,
}

/// The dtypes that a program loads and stores.
pub(super) fn dtypes(program: &Program) -> Vec<DType> {
    let loaded = program.inputs().iter().filter(|input| input.kind != InputKind::Position);
    let mut dtypes: Vec<DType> = loaded
        .map(|input| input.dtype)
        .chain(program.outputs().iter().map(|output| output.dtype))
        .collect();
    dtypes.sort_unstable();
    dtypes.dedup();
    dtypes
}

impl<'a> Sketch<'a> {
    pub(super) fn new(limits: &'a Limits) -> Self {
        Self { limits, instructions: Vec::new(), inputs: Vec::new(), outputs: Vec::new() }
    }

    pub(super) fn type_of(&self, value: u32) -> Type {
        self.instructions[value as usize].ty
    }

    pub(super) fn push(
        &mut self,
        opcode: Opcode,
        ty: Type,
        operands: &[u32],
        immediate: u64,
    ) -> u32 {
        self.instructions.push(Instruction::new(opcode, ty, operands, immediate));
        self.instructions.len() as u32 - 1
    }

    /// An instruction whose type follows from its operands.
    pub(super) fn apply(&mut self, opcode: Opcode, operands: &[u32]) -> u32 {
        let last = operands[opcode.arity() - 1];
        let ty = if opcode.is_comparison() { Type::Bool } else { self.type_of(last) };
        self.push(opcode, ty, operands, 0)
    }

    /// A value, reduced over its row.
    pub(super) fn reduce(&mut self, reduction: Reduction, value: u32) -> u32 {
        self.push(Opcode::Reduce, self.type_of(value), &[value], reduction.code().into())
    }

    pub(super) fn load(&mut self, kind: InputKind, dtype: DType) -> u32 {
        self.inputs.push(Input::new(kind, dtype));
        self.push(Opcode::Input, dtype.loads_as(), &[], self.inputs.len() as u64 - 1)
    }

    pub(super) fn scalar(&mut self, ty: Type) -> u32 {
        self.push(Opcode::Scalar, ty, &[], self.instructions.len() as u64)
    }

    /// `word` is rounded or wrapped to the type.
    pub(super) fn constant(&mut self, ty: Type, word: u64) -> u32 {
        self.push(Opcode::Constant, ty, &[], literal(ty, word))
    }

    pub(super) fn cast(&mut self, value: u32, ty: Type) -> u32 {
        if self.type_of(value) == ty { value } else { self.push(Opcode::Cast, ty, &[value], 0) }
    }

    /// The stored dtype that holds most of a type.
    fn nearest_dtype(&self, ty: Type) -> DType {
        let (own, stored) = (ty.dtype(), self.limits.declared.dtypes.iter().copied());
        let nearness =
            |dtype: &DType| (*dtype == own, dtype.loads_as() == own.loads_as(), dtype.size());
        stored.max_by_key(nearness).unwrap_or(own)
    }

    /// A new input, as a value of any type.
    pub(super) fn operand(&mut self, kind: InputKind, ty: Type) -> u32 {
        let loaded = self.load(kind, self.nearest_dtype(ty));
        self.cast(loaded, ty)
    }

    /// Stores a value in the dtype that holds most of it.
    pub(super) fn store(&mut self, value: u32) {
        self.store_as(value, self.nearest_dtype(self.type_of(value)), None);
    }

    pub(super) fn store_as(&mut self, value: u32, dtype: DType, reduction: Option<Reduction>) {
        self.outputs.push(Output::new(value, dtype, reduction));
    }

    /// The program, if the driver takes it whole.
    pub(super) fn finish(&self) -> Option<Program> {
        let (program, ..) = assemble(&self.instructions, &self.inputs, &self.outputs).ok()?;
        let Limits { declared, opcodes, types, reductions, max_operands, max_instructions, .. } =
            self.limits;
        let known = |at: &Instruction| opcodes.contains(&at.opcode) && types.contains(&at.ty);
        let fits = program.instructions().iter().all(known)
            && program.instructions().len() <= *max_instructions
            && program.inputs().len() + program.outputs().len() <= *max_operands
            && dtypes(&program).iter().all(|dtype| declared.dtypes.contains(dtype))
            && (*reductions || !program.reduces());
        fits.then_some(program)
    }

    /// Its outputs, in as few programs as the driver takes, with at most that many in each.
    pub(super) fn packed(mut self, most: usize) -> Vec<Program> {
        let (mut programs, mut open) = (Vec::new(), None);
        for output in std::mem::take(&mut self.outputs) {
            if (Self { outputs: vec![output], ..self.clone() }).finish().is_none() {
                continue;
            }
            self.outputs.push(output);
            match self.finish().filter(|_| self.outputs.len() <= most) {
                Some(longer) => open = Some(longer),
                None => {
                    programs.extend(open);
                    self.outputs = vec![output];
                    open = self.finish();
                }
            }
        }
        programs.extend(open);
        programs
    }
}
