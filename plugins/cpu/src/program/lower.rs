//! Turns a program's instructions into a graph of routines.

use opdock_plugin::program::{InputKind, Instruction, Opcode, Program, Rate};
use opdock_plugin::{DType, Error, Reduction, Result, Type};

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
    pub(super) rate: Rate,
    /// The passes over its row that must have ended before it is known.
    pub(super) passes: usize,
}

impl Node {
    pub(super) fn sources(&self) -> &[usize] {
        match &self.origin {
            Origin::Computed(_, sources) => sources,
            Origin::Reduced(_, factors) => factors,
            _ => &[],
        }
    }
}

pub(super) enum Origin {
    Constant(u64),
    Parameter(Parameter),
    /// The elements of that input, as they are in memory.
    Input(usize),
    /// A routine on earlier nodes.
    Computed(Costed, Vec<usize>),
    /// A reduction over each row, with the factors of its terms.
    Reduced(Reducer, [usize; 2]),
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
    /// Each with a node of its own that it stores, which is computed or reduced.
    pub(super) outputs: Vec<(Transfer, usize)>,
    pub(super) has_rows: bool,
    /// How many passes the elements take: at least one.
    pub(super) passes: usize,
    /// The loops that move lanes of a given size.
    pub(super) transfer: fn(usize) -> Transfer,
}

pub(super) fn lower<L: Level>(_: L, program: &Program) -> Result<Graph> {
    let (mut graph, mut values) = (Graph::of_inputs::<L>(program), Vec::new());
    let (uses, dependences) = (uses(program), program.dependences());
    let (of_floats, of_words) = (combined::of_floats::<L>(), combined::of_words::<L>());
    // An instruction may take in an operand that nothing else uses, and that changes as often.
    let absorbable =
        |value: u32, rate| uses[value as usize] == 1 && dependences[value as usize].rate == rate;
    let reduced = |graph: &mut Graph, values: &[usize], value: u32, reduction| {
        let instruction = &program.instructions()[value as usize];
        let is_dot = (reduction, instruction.opcode, instruction.ty)
            == (Reduction::Sum, Opcode::Mul, Type::F32);
        let (reducer, factors) = match *instruction.operands() {
            [a, b] if is_dot && absorbable(value, Rate::Element) => (Reducer::dot::<L>(), [a, b]),
            _ => (Reducer::new::<L>(instruction.ty, reduction)?, [value; 2]),
        };
        let factors = factors.map(|factor| values[factor as usize]);
        Ok::<_, Error>(graph.push(Origin::Reduced(reducer, factors), instruction.ty.size()))
    };
    for (index, instruction) in (0..).zip(program.instructions()) {
        let combinations = match instruction.ty {
            Type::F32 => &of_floats[..],
            Type::U32 => &of_words,
            _ => &[],
        };
        let rate = dependences[index as usize].rate;
        let node = if let Some(reduction) = instruction.reduction() {
            Some(reduced(&mut graph, &values, instruction.operands()[0], reduction)?)
        } else if let Some((costed, leaves)) = combined::shifted_exp::<L>(program, index) {
            graph.combined(&[(costed, 2)], leaves.iter().map(|&leaf| values[leaf as usize]))
        } else if let Some((stages, leaves)) =
            combined::find(combinations, program, index, |value| absorbable(value, rate))
        {
            graph.combined(stages, leaves.iter().map(|&leaf| values[leaf as usize]))
        } else {
            graph.instruction::<L>(program, instruction, &values)
        };
        let Instruction { opcode, ty, .. } = instruction;
        values.push(node.ok_or_else(|| Error::declined(format_args!("no {opcode} for {ty}")))?);
    }
    let results =
        program.outputs().iter().map(|output| &graph.nodes[values[output.value as usize]]);
    let passes = results.map(|node| node.passes + usize::from(node.rate == Rate::Element));
    graph.passes = passes.fold(1, usize::max);
    for output in program.outputs() {
        let instruction = &program.instructions()[output.value as usize];
        let (input, dtype) = (instruction.immediate as usize, output.dtype);
        let is_loaded =
            instruction.opcode == Opcode::Input && program.inputs()[input].dtype == dtype;
        let node = match output.reduction {
            Some(reduction) => {
                let total = reduced(&mut graph, &values, output.value, reduction)?;
                graph.narrowed::<L>(total, dtype)
            }
            None if is_loaded => input,
            None if let Some((costed, inputs)) = combined::in_bf16::<L>(program, output) => {
                graph.push(Origin::Computed(costed, inputs.into()), dtype.size())
            }
            None => graph.narrowed::<L>(values[output.value as usize], dtype),
        };
        graph.store::<L>(node, values.contains(&node));
    }
    Ok(graph)
}

/// How many instructions and outputs read each instruction.
fn uses(program: &Program) -> Vec<usize> {
    let mut uses = vec![0; program.instructions().len()];
    let operands = program.instructions().iter().flat_map(Instruction::operands).copied();
    for value in operands.chain(program.outputs().iter().map(|output| output.value)) {
        uses[value as usize] += 1;
    }
    uses
}

impl Graph {
    fn of_inputs<L: Level>(program: &Program) -> Self {
        let (transfer, has_rows) = (Transfer::new::<L>, program.has_rows());
        let nodes = program.inputs().iter().enumerate().map(|(index, input)| {
            let (origin, rate) = match input.kind {
                InputKind::Uniform => (Origin::Parameter(Parameter::Uniform(index)), Rate::Group),
                InputKind::Row => (Origin::Input(index), Rate::Row),
                _ => (Origin::Input(index), Rate::Element),
            };
            Node { origin, size: input.dtype.size(), rate, passes: 0 }
        });
        let inputs = program.inputs().iter().map(|input| transfer(input.dtype.size())).collect();
        Self { nodes: nodes.collect(), inputs, outputs: vec![], has_rows, passes: 1, transfer }
    }

    fn push(&mut self, origin: Origin, size: usize) -> usize {
        let mut node = Node { origin, size, rate: Rate::Group, passes: 0 };
        let sources = node.sources().iter().map(|&source| &self.nodes[source]);
        let rate = sources.clone().map(|source| source.rate).fold(Rate::Group, Rate::max);
        let passes = sources.map(|source| source.passes).fold(0, usize::max);
        let is_reduced = matches!(node.origin, Origin::Reduced(..));
        (node.rate, node.passes) =
            if is_reduced { (Rate::Row, passes + 1) } else { (rate, passes) };
        self.nodes.push(node);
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
            result = Some(self.push(Origin::Computed(costed, sources), size_of::<u32>()));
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

    fn narrowed<L: Level>(&mut self, node: usize, dtype: DType) -> usize {
        convert::narrow::<L>(dtype).map_or(node, |narrow| self.unary(narrow, node, dtype.size()))
    }

    /// Adds an output that stores a node, or a copy if the node cannot be computed into it. Other
    /// nodes may read one that `is_shared`.
    fn store<L: Level>(&mut self, mut node: usize, is_shared: bool) {
        let Node { ref origin, size, rate, passes } = self.nodes[node];
        let is_taken = self.outputs.iter().any(|(_, stored)| *stored == node);
        // A value that an earlier pass needs too may lie in the row cache.
        let is_early = is_shared && rate == Rate::Element && passes + 1 < self.passes;
        if rate == Rate::Group || is_taken || is_early || matches!(origin, Origin::Input(_)) {
            node = self.unary(convert::copy::<L>(size), node, size);
            self.nodes[node].rate = rate.max(if self.has_rows { Rate::Row } else { Rate::Element });
        }
        self.outputs.push((Transfer::new::<L>(size), node));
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
