//! Collects instructions in any order, and makes a program of those that an output needs.

use std::cell::RefCell;

use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program, Rate};
use opdock_plugin::{DType, Reduction, Type};
use smallvec::SmallVec;

use super::{Expr, Traced};
use crate::{Result, Scalar};
use crate::{ensure, invalid};

/// Instructions, and the inputs and scalars that they read, numbered as they were declared.
#[derive(Default)]
pub struct Graph {
    instructions: RefCell<Vec<Instruction>>,
    inputs: RefCell<Vec<Input>>,
    scalars: RefCell<Vec<u64>>,
    fixed_literals: bool,
}

/// An output to be.
#[derive(Clone, Copy)]
pub struct Store<'g> {
    pub value: Expr<'g>,
    pub dtype: DType,
    pub reduction: Option<Reduction>,
}

impl<'g> Store<'g> {
    pub fn new(value: Expr<'g>, dtype: DType) -> Self {
        Self { value, dtype, reduction: None }
    }

    /// A reduction to `dtype`. Bools reduce as the u8s that they are in memory.
    pub fn reducing(reduction: Reduction, value: Expr<'g>, dtype: DType) -> Self {
        if dtype != DType::Bool {
            return Self { value, dtype, reduction: Some(reduction) };
        }
        let any = matches!(reduction, Reduction::Sum | Reduction::Max);
        let reduction = Some(if any { Reduction::Max } else { Reduction::Min });
        Self { value: value.cast(Type::Bool), dtype: DType::U8, reduction }
    }
}

/// A program, and where its inputs and scalars come from.
pub struct Compiled {
    pub program: Traced,
    /// For each input of the program, its number in the graph.
    pub inputs: Vec<usize>,
    /// For each scalar of the program, its number in the graph.
    pub scalar_sources: Vec<usize>,
    /// The values that the scalars were declared with.
    pub scalars: SmallVec<[u64; 4]>,
}

impl Compiled {
    /// In a row program, makes row inputs of the tensors that do not move along a row. `is_row`
    /// takes an input's number in the graph.
    pub fn mark_row_inputs(&mut self, is_row: impl Fn(usize) -> bool) -> Result<()> {
        let program = &self.program;
        let inputs = program.inputs().iter().zip(&self.inputs).map(|(&input, &number)| {
            let marks = program.is_row_program() && input.kind == InputKind::Tensor;
            if marks && is_row(number) { Input::new(InputKind::Row, input.dtype) } else { input }
        });
        let inputs: Vec<Input> = inputs.collect();
        if inputs != program.inputs() {
            let (instructions, outputs) = (program.instructions().into(), program.outputs().into());
            let marked = Program::new(instructions, inputs, outputs, program.scalar_count());
            self.program = marked.map_err(|malformed| invalid!("{malformed}"))?.into();
        }
        Ok(())
    }

    /// For each output, whether its value is the same along a row.
    pub fn outputs_per_row(&self) -> SmallVec<[bool; 4]> {
        let (dependences, outputs) = (self.program.dependences(), self.program.outputs());
        outputs.iter().map(|it| dependences[it.value as usize].rate != Rate::Element).collect()
    }
}

/// The value that leaves any other unchanged.
pub fn identity(reduction: Reduction, dtype: DType) -> Scalar {
    match reduction {
        Reduction::Product => 1.into(),
        Reduction::Min => Scalar::range(dtype).1,
        Reduction::Max => Scalar::range(dtype).0,
        _ => 0.into(),
    }
}

impl Graph {
    /// A graph in which a Rust number in an expression is a constant. In any other it is a launch
    /// scalar, so that a new value compiles nothing.
    pub fn with_fixed_literals() -> Self {
        Self { fixed_literals: true, ..Self::default() }
    }

    pub fn input(&self, kind: InputKind, dtype: DType) -> Expr<'_> {
        let mut inputs = self.inputs.borrow_mut();
        inputs.push(Input::new(kind, dtype));
        self.push(Opcode::Input, dtype.loads_as(), &[], inputs.len() as u64 - 1)
    }

    pub fn scalar(&self, number: Scalar, ty: Type) -> Expr<'_> {
        let mut scalars = self.scalars.borrow_mut();
        scalars.push(number.to_bits(ty));
        self.push(Opcode::Scalar, ty, &[], scalars.len() as u64 - 1)
    }

    pub fn constant(&self, number: Scalar, ty: Type) -> Expr<'_> {
        self.push(Opcode::Constant, ty, &[], number.stored_as(ty.dtype()).to_bits(ty))
    }

    pub(super) fn literal(&self, number: Scalar, ty: Type) -> Expr<'_> {
        if self.fixed_literals { self.constant(number, ty) } else { self.scalar(number, ty) }
    }

    /// Adds an instruction as it is. [`finish`](Self::finish) checks its types.
    pub fn push<'g>(
        &'g self,
        opcode: Opcode,
        ty: Type,
        operands: &[Expr<'g>],
        immediate: u64,
    ) -> Expr<'g> {
        // An operand from another graph becomes an index that no instruction has.
        let ids =
            operands.iter().map(|operand| if self.owns(*operand) { operand.id } else { u32::MAX });
        let instruction =
            Instruction::new(opcode, ty, &ids.collect::<SmallVec<[u32; 3]>>(), immediate);
        let mut instructions = self.instructions.borrow_mut();
        instructions.push(instruction);
        Expr { graph: self, id: instructions.len() as u32 - 1, ty }
    }

    pub(super) fn instruction(&self, id: u32) -> Instruction {
        self.instructions.borrow()[id as usize]
    }

    fn owns(&self, value: Expr<'_>) -> bool {
        std::ptr::eq(value.graph, self)
    }

    /// The program that computes `stores`.
    pub fn finish(&self, stores: &[Store<'_>]) -> Result<Compiled> {
        self.finish_with(stores, |instruction| instruction)
    }

    /// As [`finish`](Self::finish), for rows without elements: each reduction is its identity.
    pub fn finish_for_empty_rows(&self, stores: &[Store<'_>]) -> Result<Compiled> {
        self.finish_with(stores, |instruction @ Instruction { ty, .. }| {
            let Some(reduction) = instruction.reduction() else { return instruction };
            Instruction::new(Opcode::Constant, ty, &[], identity(reduction, ty.dtype()).to_bits(ty))
        })
    }

    fn finish_with(
        &self,
        stores: &[Store<'_>],
        rewrite: fn(Instruction) -> Instruction,
    ) -> Result<Compiled> {
        ensure!(
            stores.iter().all(|store| self.owns(store.value)),
            "an expression is from another builder"
        );
        let stored: SmallVec<[u32; 4]> = stores.iter().map(|store| self.storable(store)).collect();
        let all = Vec::from_iter(self.instructions.borrow().iter().copied().map(rewrite));
        let declared = self.inputs.borrow();

        let mut live = vec![false; all.len()];
        stored.iter().for_each(|&id| live[id as usize] = true);
        for (id, instruction) in all.iter().enumerate().rev() {
            for &operand in if live[id] { instruction.operands() } else { &[] } {
                *live
                    .get_mut(operand as usize)
                    .ok_or_else(|| invalid!("an expression is from another builder"))? = true;
            }
        }
        let mut varies = vec![false; all.len()];
        for (id, instruction) in all.iter().enumerate().filter(|&(id, _)| live[id]) {
            varies[id] = match instruction.opcode {
                Opcode::Input => {
                    declared[instruction.immediate as usize].kind != InputKind::Uniform
                }
                Opcode::Reduce => true,
                _ => instruction.operands().iter().any(|&operand| varies[operand as usize]),
            };
        }

        let prologue_then_body = [false, true].into_iter().flat_map(|part| {
            let (live, varies) = (&live, &varies);
            (0..all.len()).filter(move |&id| live[id] && varies[id] == part)
        });
        let mut renumbered = vec![0; all.len()];
        let mut instructions = Vec::with_capacity(all.len());
        let (mut inputs, mut scalar_sources) = (Vec::new(), Vec::new());
        for id in prologue_then_body {
            let Instruction { opcode, ty, mut immediate, .. } = all[id];
            if let Opcode::Input | Opcode::Scalar = opcode {
                let sources =
                    if opcode == Opcode::Input { &mut inputs } else { &mut scalar_sources };
                sources.push(immediate as usize);
                immediate = sources.len() as u64 - 1;
            }
            let operands = all[id].operands().iter().map(|&operand| renumbered[operand as usize]);
            let instruction =
                Instruction::new(opcode, ty, &operands.collect::<SmallVec<[u32; 3]>>(), immediate);
            renumbered[id] = instructions.len() as u32;
            instructions.push(instruction);
        }

        let outputs = stores.iter().zip(stored);
        let outputs = outputs
            .map(|(store, id)| Output::new(renumbered[id as usize], store.dtype, store.reduction));
        let read = inputs.iter().map(|&input| declared[input]).collect();
        let program = Program::new(instructions, read, outputs.collect(), scalar_sources.len())
            .map_err(|malformed| invalid!("{malformed}"))?;
        let scalars = scalar_sources.iter().map(|&scalar| self.scalars.borrow()[scalar]).collect();
        Ok(Compiled { program: program.into(), inputs, scalar_sources, scalars })
    }

    /// The value in the type that its dtype stores, without a rounding that the store repeats.
    fn storable(&self, store: &Store<'_>) -> u32 {
        let value = store.value.cast(store.dtype.loads_as());
        let last = self.instruction(value.id);
        let repeated = store.reduction.is_none() && last.narrow_dtype() == Some(store.dtype);
        if repeated { last.operands()[0] } else { value.id }
    }
}
