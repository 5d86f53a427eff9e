//! Appends one program to another, so that together they compute the very same bits.

use opdock_base::Scalar;
use opdock_base::program::{Expr, Graph};
use opdock_plugin::Reduction;
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Program};
use rustc_hash::FxHashMap;

/// Whether a compiler could carry a product unrounded through this instruction, to an addition.
fn passes_products(opcode: Opcode) -> bool {
    matches!(opcode, Opcode::Neg | Opcode::Abs | Opcode::Select | Opcode::Cast)
}

/// For each instruction, whether its value reaches a floating-point addition, subtraction or sum.
fn summed(program: &Program) -> Vec<bool> {
    let mut summed = vec![false; program.instructions().len()];
    for output in program.outputs().iter().filter(|it| it.reduction == Some(Reduction::Sum)) {
        summed[output.value as usize] = true;
    }
    for (id, instruction) in program.instructions().iter().enumerate().rev() {
        let Instruction { opcode, ty, .. } = *instruction;
        let sums = matches!(opcode, Opcode::Add | Opcode::Sub)
            || instruction.reduction() == Some(Reduction::Sum)
            || (summed[id] && passes_products(opcode));
        if sums && ty.is_float() {
            instruction.operands().iter().for_each(|&operand| summed[operand as usize] = true);
        }
    }
    summed
}

#[derive(Clone, Copy)]
struct Value<'g> {
    expr: Expr<'g>,
    /// It may be a floating-point product that nothing has rounded yet.
    is_product: bool,
    /// It depends on a reduction.
    is_reduced: bool,
}

/// What a program stores in one output.
#[derive(Clone, Copy)]
pub(super) struct Stored<'g> {
    pub(super) value: Expr<'g>,
    /// If it is a reduction of values that depend on no other, that reduction and those values.
    pub(super) total: Option<(Reduction, Expr<'g>)>,
}

/// Programs so far. Their operands and scalars have the numbers that their group gives them.
pub(super) struct Trace<'g> {
    graph: &'g Graph,
    contracts: bool,
    /// What each operand would hold by now, rounded to its dtype as if it had been stored.
    written: FxHashMap<u32, Value<'g>>,
    loaded: FxHashMap<(u32, Input), Expr<'g>>,
    /// The number of each input and scalar of the graph.
    pub(super) inputs: Vec<u32>,
    pub(super) scalars: Vec<usize>,
    /// The number of the next program's first scalar.
    first_scalar: usize,
}

impl<'g> Trace<'g> {
    /// For a driver that `contracts`, it keeps one program's products from the next one's sums.
    pub(super) fn new(graph: &'g Graph, contracts: bool, first_scalar: usize) -> Self {
        let (written, loaded, inputs, scalars) = Default::default();
        Self { graph, contracts, written, loaded, inputs, scalars, first_scalar }
    }

    /// Appends a program with those operands, and gives its outputs.
    pub(super) fn append(
        &mut self,
        program: &Program,
        inputs: &[u32],
        outputs: &[u32],
    ) -> Vec<Stored<'g>> {
        let values = self.values(program, inputs);
        let stored = program.outputs().iter().zip(outputs).map(|(output, &place)| {
            let terms = values[output.value as usize];
            let value = output.reduction.map_or(terms, |reduction| Value {
                expr: terms.expr.over_row(reduction),
                is_product: reduction == Reduction::Product && terms.expr.ty().is_float(),
                is_reduced: true,
            });
            let is_product = value.is_product && !output.dtype.is_narrow();
            let expr = value.expr.round_to(output.dtype);
            self.written.insert(place, Value { expr, is_product, ..value });
            let total = output.reduction.filter(|_| !terms.is_reduced).map(|it| (it, terms.expr));
            Stored { value: value.expr, total }
        });
        stored.collect()
    }

    fn values(&mut self, program: &Program, inputs: &[u32]) -> Vec<Value<'g>> {
        let mut values: Vec<Value<'g>> = Vec::new();
        let leaf = |expr| Value { expr, is_product: false, is_reduced: false };
        for (instruction, is_summed) in program.instructions().iter().zip(summed(program)) {
            let Instruction { opcode, ty, immediate, .. } = *instruction;
            let index = immediate as usize;
            values.push(match opcode {
                Opcode::Input => match self.written.get(&inputs[index]).copied() {
                    // Run on its own, the earlier program would have rounded its product to store it.
                    Some(value) if value.is_product && is_summed && self.contracts => {
                        let expr = self.graph.push(Opcode::Barrier, ty, &[value.expr], 0);
                        Value { expr, is_product: false, ..value }
                    }
                    Some(forwarded) => forwarded,
                    None => leaf(self.load(inputs[index], program.inputs()[index])),
                },
                Opcode::Scalar => {
                    self.scalars.push(self.first_scalar + index);
                    leaf(self.graph.scalar(Scalar::Int(0), ty))
                }
                _ => {
                    let operands = instruction.operands().iter().map(|&id| values[id as usize]);
                    let multiplies = opcode == Opcode::Mul
                        || instruction.reduction() == Some(Reduction::Product)
                        || (passes_products(opcode) && operands.clone().any(|it| it.is_product));
                    let is_reduced =
                        opcode == Opcode::Reduce || operands.clone().any(|it| it.is_reduced);
                    let operands: Vec<_> = operands.map(|operand| operand.expr).collect();
                    let expr = self.graph.push(opcode, ty, &operands, immediate);
                    Value { expr, is_product: ty.is_float() && multiplies, is_reduced }
                }
            });
        }
        self.first_scalar += program.scalar_count();
        values
    }

    /// Which inputs are one for each row is decided anew for the fused program.
    fn load(&mut self, place: u32, mut input: Input) -> Expr<'g> {
        if input.kind == InputKind::Row {
            input.kind = InputKind::Tensor;
        }
        *self.loaded.entry((place, input)).or_insert_with(|| {
            self.inputs.push(place);
            self.graph.input(input.kind, input.dtype)
        })
    }
}
