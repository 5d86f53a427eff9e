//! Turns a program's instructions into a graph of routines.

use opdock_plugin::program::{InputKind, Instruction, Opcode, Program};
use opdock_plugin::{DType, Error, Result, Type};

use super::combined::Stage;
use super::reducer::Reducer;
use super::routine::{Costed, Routine, cheap};
use super::transfer::Transfer;
use super::{combined, convert, instructions};
use crate::simd::Level;

/// A value, with `size` bytes in each lane.
pub(super) struct Node {
    pub(super) origin: Origin,
    pub(super) size: usize,
    /// It is the same for every element of a group.
    pub(super) uniform: bool,
}

pub(super) enum Origin {
    Constant(u64),
    Parameter(Parameter),
    /// The elements of that input, as they are in memory.
    Input(usize),
    /// A routine on earlier nodes.
    Computed(Costed, Vec<usize>),
}

/// A value that comes with each group.
#[derive(Clone, Copy)]
pub(super) enum Parameter {
    Scalar(usize, Type),
    Uniform(usize),
}

pub(super) struct Graph {
    /// The first nodes are the program's inputs. Some may be of no use to any output.
    pub(super) nodes: Vec<Node>,
    pub(super) inputs: Vec<Transfer>,
    /// Each with the node that it reduces, or else a computed node of its own that it stores.
    pub(super) outputs: Vec<(Transfer, usize)>,
    /// One for each output, or none.
    pub(super) reducers: Vec<Reducer>,
}

pub(super) fn lower<L: Level>(level: L, program: &Program) -> Result<Graph> {
    let (mut graph, mut values) = (Graph::of_inputs(level, program), Vec::new());
    let (absorbable, combinations) = (absorbable(program), combined::all::<L>());
    for (index, instruction) in (0..).zip(program.instructions()) {
        let combinations = if instruction.ty == Type::F32 { &combinations[..] } else { &[] };
        let node = match combined::find(combinations, program, index, &absorbable) {
            Some((stages, leaves)) => {
                graph.combined(stages, leaves.iter().map(|&leaf| values[leaf as usize]))
            }
            None => graph.instruction::<L>(program, instruction, &values),
        };
        let Instruction { opcode, ty, .. } = instruction;
        values.push(node.ok_or_else(|| Error::declined(format_args!("no {opcode} for {ty}")))?);
    }
    for output in program.outputs() {
        let (mut node, dtype) = (values[output.value as usize], output.dtype);
        if let Some(reduction) = output.reduction {
            graph.reducers.push(Reducer::new::<L>(program, output, reduction)?);
        } else {
            let value = &program.instructions()[output.value as usize];
            node = graph.stored::<L>(program, value, node, dtype);
        }
        graph.outputs.push((Transfer::new(level, dtype.size()), node));
    }
    Ok(graph)
}

/// Whether each instruction varies between elements and has one use, which may so take it in.
fn absorbable(program: &Program) -> Vec<bool> {
    let mut uses = vec![0; program.instructions().len()];
    let operands = program.instructions().iter().flat_map(Instruction::operands).copied();
    for value in operands.chain(program.outputs().iter().map(|output| output.value)) {
        uses[value as usize] += 1;
    }
    uses.iter().enumerate().map(|(i, &uses)| uses == 1 && i >= program.prologue_count()).collect()
}

impl Graph {
    fn of_inputs<L: Level>(level: L, program: &Program) -> Self {
        let mut graph = Self { nodes: vec![], inputs: vec![], outputs: vec![], reducers: vec![] };
        for (index, input) in program.inputs().iter().enumerate() {
            let size = input.dtype.size();
            let origin = match input.kind {
                InputKind::Uniform => Origin::Parameter(Parameter::Uniform(index)),
                _ => Origin::Input(index),
            };
            graph.push(origin, size);
            graph.inputs.push(Transfer::new(level, size));
        }
        graph
    }

    fn push(&mut self, origin: Origin, size: usize) -> usize {
        let uniform = match &origin {
            Origin::Input(_) => false,
            Origin::Computed(_, sources) => sources.iter().all(|&node| self.nodes[node].uniform),
            _ => true,
        };
        self.nodes.push(Node { origin, size, uniform });
        self.nodes.len() - 1
    }

    fn unary(&mut self, routine: Routine, source: usize, size: usize) -> usize {
        self.push(Origin::Computed(cheap(routine), vec![source]), size)
    }

    fn combined(
        &mut self,
        stages: &[Stage],
        mut leaves: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        let mut result = None;
        for &(costed, arity) in stages {
            let sources = result.into_iter().chain(&mut leaves).take(arity).collect();
            result = Some(self.push(Origin::Computed(costed, sources), size_of::<f32>()));
        }
        result
    }

    /// The node of an instruction, given those of the earlier ones.
    fn instruction<L: Level>(
        &mut self,
        program: &Program,
        instruction: &Instruction,
        values: &[usize],
    ) -> Option<usize> {
        let Instruction { opcode, ty, immediate, .. } = *instruction;
        let operands = instruction.operands();
        let first = || (values[operands[0] as usize], program.type_of(operands[0]));
        let same_bits = |from: Type| from == ty || (from.is_integer() && ty.is_integer());
        Some(match opcode {
            Opcode::Input => match program.inputs()[immediate as usize].dtype {
                dtype if dtype.is_narrow() => {
                    self.unary(convert::widen::<L>(dtype)?, immediate as usize, ty.size())
                }
                _ => immediate as usize,
            },
            Opcode::Scalar => {
                self.push(Origin::Parameter(Parameter::Scalar(immediate as usize, ty)), ty.size())
            }
            Opcode::Constant => self.push(Origin::Constant(lane_bits(immediate, ty)), ty.size()),
            // No routine contracts, so a barrier's operand is rounded already.
            Opcode::Bitcast | Opcode::Barrier => first().0,
            Opcode::Cast if same_bits(first().1) && first().1.size() == ty.size() => first().0,
            Opcode::Cast => self.unary(convert::cast::<L>(first().1, ty)?, first().0, ty.size()),
            Opcode::Narrow => {
                let dtype = instruction.narrow_dtype()?;
                let narrow = self.unary(convert::narrow::<L>(dtype)?, first().0, dtype.size());
                self.unary(convert::widen::<L>(dtype)?, narrow, ty.size())
            }
            _ => {
                let computed = if opcode.is_comparison() { first().1 } else { ty };
                let costed = instructions::select::<L>(opcode, computed)?;
                let sources = operands.iter().map(|&value| values[value as usize]).collect();
                self.push(Origin::Computed(costed, sources), ty.size())
            }
        })
    }

    /// A node that only this output stores, computed for each element in the output's dtype.
    fn stored<L: Level>(
        &mut self,
        program: &Program,
        value: &Instruction,
        mut node: usize,
        dtype: DType,
    ) -> usize {
        let input = value.immediate as usize;
        if value.opcode == Opcode::Input && program.inputs()[input].dtype == dtype {
            node = input;
        } else if let Some(narrow) = convert::narrow::<L>(dtype) {
            node = self.unary(narrow, node, dtype.size());
        }
        let Node { origin, uniform, .. } = &self.nodes[node];
        let taken = self.outputs.iter().any(|(_, stored)| *stored == node);
        if *uniform || taken || !matches!(origin, Origin::Computed(..)) {
            node = self.unary(convert::copy::<L>(dtype.size()), node, dtype.size());
            self.nodes[node].uniform = false;
        }
        node
    }
}

/// A constant or scalar as a lane of that type holds it, in the low bits.
#[inline]
pub(super) fn lane_bits(bits: u64, ty: Type) -> u64 {
    match ty {
        Type::F32 => (f64::from_bits(bits) as f32).to_bits().into(),
        Type::Bool => (bits != 0).into(),
        _ => bits,
    }
}
