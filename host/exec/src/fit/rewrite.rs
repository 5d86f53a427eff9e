//! Traces parts of a program anew, as stages that hand values on through temporaries.

use opdock_base::program::{Expr, Graph, Store};
use opdock_base::{Result, Scalar};
use opdock_plugin::DType;
use opdock_plugin::program::{InputKind, Instruction, Opcode, Program};
use rustc_hash::FxHashMap;

use super::stages::{Extent, Place, Stage, Stages};

/// A program, and what the stages so far have computed of it.
#[derive(Clone)]
pub(super) struct Rewrite<'a> {
    program: &'a Program,
    /// Any other instruction is expanded, if it can be.
    opcodes: &'a [Opcode],
    /// The temporary that holds each value that an earlier stage computed.
    spilled: FxHashMap<u32, usize>,
    temporaries: Vec<(DType, Extent)>,
}

/// One stage while it is traced.
struct Trace<'g> {
    graph: &'g Graph,
    values: FxHashMap<u32, Expr<'g>>,
    inputs: Vec<Place>,
    scalars: Vec<usize>,
    /// It is a row program, and so may have row inputs.
    has_rows: bool,
}

impl<'g> Trace<'g> {
    fn new(graph: &'g Graph) -> Self {
        let (values, inputs, scalars) = Default::default();
        Self { graph, values, inputs, scalars, has_rows: false }
    }

    fn finish(self, stores: &[(Store<'g>, Place)], extent: Extent) -> Result<Stage> {
        let compiled =
            self.graph.finish(&stores.iter().map(|store| store.0).collect::<Vec<_>>())?;
        let inputs = compiled.inputs.iter().map(|&input| self.inputs[input]);
        Ok(Stage {
            operands: inputs.chain(stores.iter().map(|store| store.1)).collect(),
            scalars: compiled.scalar_sources.iter().map(|&scalar| self.scalars[scalar]).collect(),
            program: compiled.program,
            extent,
        })
    }
}

impl<'a> Rewrite<'a> {
    pub(super) fn new(program: &'a Program, opcodes: &'a [Opcode]) -> Self {
        Self { program, opcodes, spilled: FxHashMap::default(), temporaries: Vec::new() }
    }

    /// All of the program as one stage.
    pub(super) fn whole(&self) -> Result<Stage> {
        let graph = Graph::with_fixed_literals();
        let mut trace = Trace { has_rows: self.program.is_row_program(), ..Trace::new(&graph) };
        (0..self.program.instructions().len() as u32).for_each(|id| _ = self.value(&mut trace, id));
        let stores: Vec<_> = (0..self.program.outputs().len())
            .map(|output| self.output(&mut trace, output))
            .collect();
        trace.finish(&stores, Extent::Elements)
    }

    /// The stage that puts those values into temporaries, from which later stages then read them.
    /// Either all of them are reductions or none is.
    pub(super) fn spill(&mut self, values: &[u32], extent: Extent) -> Result<Stage> {
        let graph = Graph::with_fixed_literals();
        let (mut trace, mut stores) = (Trace::new(&graph), Vec::new());
        for &id in values {
            let instruction = &self.program.instructions()[id as usize];
            let (dtype, reduction) = (instruction.ty.dtype(), instruction.reduction());
            let source = if reduction.is_some() { instruction.operands()[0] } else { id };
            let value = self.value(&mut trace, source).bitcast(dtype.loads_as());
            stores.push((
                Store { value, dtype, reduction },
                Place::Temporary(self.temporaries.len()),
            ));
            self.spilled.insert(id, self.temporaries.len());
            self.temporaries.push((dtype, extent));
        }
        let reduces = stores.iter().any(|(store, _)| store.reduction.is_some());
        trace.finish(&stores, if reduces { Extent::Elements } else { extent })
    }

    /// The stage that writes those outputs.
    pub(super) fn store(&self, outputs: &[usize], extent: Extent) -> Result<Stage> {
        let graph = Graph::with_fixed_literals();
        let mut trace = Trace::new(&graph);
        let stores = Vec::from_iter(outputs.iter().map(|&output| self.output(&mut trace, output)));
        trace.finish(&stores, extent)
    }

    pub(super) fn finish(self, stages: Vec<Stage>) -> Stages {
        Stages { stages, temporaries: self.temporaries }
    }

    fn output<'g>(&self, trace: &mut Trace<'g>, index: usize) -> (Store<'g>, Place) {
        let output = self.program.outputs()[index];
        let store = Store {
            value: self.value(trace, output.value),
            dtype: output.dtype,
            reduction: output.reduction,
        };
        (store, Place::Operand(self.program.inputs().len() + index))
    }

    fn value<'g>(&self, trace: &mut Trace<'g>, id: u32) -> Expr<'g> {
        if let Some(&value) = trace.values.get(&id) {
            return value;
        }
        let instruction = &self.program.instructions()[id as usize];
        let Instruction { opcode, ty, immediate, .. } = *instruction;
        let value = if let Some(&temporary) = self.spilled.get(&id) {
            trace.inputs.push(Place::Temporary(temporary));
            trace.graph.input(InputKind::Tensor, ty.dtype()).bitcast(ty)
        } else if opcode == Opcode::Input {
            let input = self.program.inputs()[immediate as usize];
            trace.inputs.push(Place::Operand(immediate as usize));
            let is_plain = input.kind == InputKind::Row && !trace.has_rows;
            trace.graph.input(if is_plain { InputKind::Tensor } else { input.kind }, input.dtype)
        } else if opcode == Opcode::Scalar {
            trace.scalars.push(immediate as usize);
            trace.graph.scalar(Scalar::Int(0), ty)
        } else {
            let operands: Vec<_> =
                instruction.operands().iter().map(|&operand| self.value(trace, operand)).collect();
            let missing = !self.opcodes.contains(&opcode);
            let expansion = missing.then(|| expand(opcode, &operands)).flatten();
            expansion.unwrap_or_else(|| trace.graph.push(opcode, ty, &operands, immediate))
        };
        trace.values.insert(id, value);
        value
    }
}

/// An instruction in terms of more basic ones, where that stays within its error bound.
fn expand<'g>(opcode: Opcode, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
    Some(match (opcode, operands) {
        (Opcode::Neg, &[a]) => a * -1,
        (Opcode::Abs, &[a]) => a.lt(0).select(a * -1, a + 0),
        (Opcode::Min, &[a, b]) => (a.lt(b) | !a.eq(a)).select(a, b),
        (Opcode::Max, &[a, b]) => (b.lt(a) | !a.eq(a)).select(a, b),
        (Opcode::Ne, &[a, b]) => !a.eq(b),
        (Opcode::Le, &[a, b]) => a.lt(b) | a.eq(b),
        (Opcode::Ceil, &[a]) => (a * -1).floor() * -1,
        (Opcode::Trunc, &[a]) => a.lt(0).select((a * -1).floor() * -1, a.floor()),
        (Opcode::Tanh, &[a]) => {
            // Beyond 20 the result is 1 in every type, and `expm1` would soon overflow.
            let grown = (a.gt(20).select(20, a) * 2).expm1();
            grown / (grown + 2)
        }
        _ => return None,
    })
}
