//! Makes one program of a fusion group's programs, which computes the very same bits.

use std::ops::Range;

use opdock_base::program::{Expr, Graph, Store, Traced};
use opdock_base::{Result, Scalar};
use opdock_plugin::program::{Input, Instruction, Opcode, Program};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The structure of a fusion group: all that its fused program depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Pattern(pub(super) Vec<Stage>);

/// One step, with its operands numbered as they first appear in the group.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Stage {
    pub(super) program: Traced,
    pub(super) inputs: SmallVec<[u32; 4]>,
    pub(super) outputs: SmallVec<[u32; 4]>,
    /// A bit for each output that something outside the group needs.
    pub(super) stored: u64,
}

/// A program for some stages of a group, and for all of them if the driver takes that.
pub(crate) struct Part {
    pub(crate) program: Traced,
    pub(super) stages: Range<usize>,
    /// The group's number for each input and then each output.
    pub(super) operands: Vec<u32>,
    /// Indices into the scalars of all stages, laid end to end.
    pub(super) scalars: Vec<usize>,
}

/// The driver that fused programs are written for.
pub(crate) struct Target<'a> {
    /// It may fuse a multiplication with an addition, and so drop the product's rounding.
    pub(crate) contracts: bool,
    /// Whether it runs a program as it is.
    pub(crate) takes: &'a dyn Fn(&Traced) -> Result<bool>,
}

impl Pattern {
    /// The programs that do the group's work, in order. Each is the longest that the driver takes,
    /// so one that lacks the rounding barrier gets a cut wherever a barrier would stand.
    pub(super) fn fuse(&self, target: &Target<'_>) -> Result<Vec<Part>> {
        // A step on its own keeps its very program, which the caches then find by its address.
        if let [Stage { program, inputs, outputs, stored }] = &self.0[..]
            && stored.count_ones() as usize == outputs.len()
        {
            let operands = inputs.iter().chain(outputs).copied().collect();
            let scalars = (0..program.scalar_count()).collect();
            return Ok(vec![Part { program: program.clone(), stages: 0..1, operands, scalars }]);
        }
        let (mut parts, mut start) = (Vec::<Part>::new(), 0);
        while start < self.0.len() {
            for end in (start + 1..=self.0.len()).rev() {
                let part = self.part(start..end, target.contracts)?;
                let fused = part.as_ref().filter(|_| end > start + 1);
                if fused.map_or(Ok(true), |part| (target.takes)(&part.program))? {
                    // Stages of which nothing was stored count as done with the next part.
                    let stages = parts.last().map_or(0, |last| last.stages.end)..end;
                    parts.extend(part.map(|part| Part { stages, ..part }));
                    start = end;
                    break;
                }
            }
        }
        Ok(parts)
    }

    /// The one program for these stages, unless nothing that they compute is needed.
    fn part(&self, range: Range<usize>, contracts: bool) -> Result<Option<Part>> {
        let (stages, later) = (&self.0[range.clone()], &self.0[range.end..]);
        let earlier_scalars = self.0[..range.start].iter().map(|it| it.program.scalar_count());
        let graph = Graph::with_fixed_literals();
        let mut trace = Trace {
            graph: &graph,
            contracts,
            written: FxHashMap::default(),
            loaded: FxHashMap::default(),
            inputs: Vec::new(),
            scalars: Vec::new(),
            first_scalar: earlier_scalars.sum(),
        };
        let mut stores: Vec<(u32, Store<'_>)> = Vec::new();
        for stage in stages {
            let values = trace.run(stage);
            let outputs = stage.program.outputs().iter().zip(&stage.outputs);
            for (bit, (output, &place)) in outputs.enumerate() {
                let Value { expr, is_product } = values[output.value as usize];
                let is_product = is_product && !output.dtype.is_narrow();
                trace
                    .written
                    .insert(place, Value { expr: expr.round_to(output.dtype), is_product });
                stores.retain(|(earlier, _)| *earlier != place);
                if stage.stored >> bit & 1 == 1 || later.iter().any(|it| it.inputs.contains(&place))
                {
                    stores.push((place, Store::new(expr, output.dtype)));
                }
            }
        }
        if stores.is_empty() {
            return Ok(None);
        }
        let (outputs, stores): (Vec<_>, Vec<_>) = stores.into_iter().unzip();
        let compiled = graph.finish(&stores)?;
        let inputs = compiled.inputs.iter().map(|&input| trace.inputs[input]);
        Ok(Some(Part {
            stages: range,
            operands: inputs.chain(outputs).collect(),
            scalars: compiled.scalar_sources.iter().map(|&scalar| trace.scalars[scalar]).collect(),
            program: compiled.program,
        }))
    }
}

/// Whether a compiler could carry a product unrounded through this instruction, to an addition.
fn passes_products(opcode: Opcode) -> bool {
    matches!(opcode, Opcode::Neg | Opcode::Abs | Opcode::Select | Opcode::Cast)
}

/// For each instruction, whether its value reaches a floating-point addition or subtraction.
fn summed(program: &Program) -> Vec<bool> {
    let mut summed = vec![false; program.instructions().len()];
    for (id, instruction) in program.instructions().iter().enumerate().rev() {
        let Instruction { opcode, ty, .. } = *instruction;
        let sums =
            matches!(opcode, Opcode::Add | Opcode::Sub) || (summed[id] && passes_products(opcode));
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
}

struct Trace<'g> {
    graph: &'g Graph,
    contracts: bool,
    /// What each operand would hold by now, rounded to its dtype as if it had been stored.
    written: FxHashMap<u32, Value<'g>>,
    loaded: FxHashMap<(u32, Input), Expr<'g>>,
    /// The group's number for each input and scalar of the graph.
    inputs: Vec<u32>,
    scalars: Vec<usize>,
    /// The group's number for the first scalar of the next stage.
    first_scalar: usize,
}

impl<'g> Trace<'g> {
    /// Appends a stage, and gives the value of each of its instructions.
    fn run(&mut self, Stage { program, inputs, .. }: &Stage) -> Vec<Value<'g>> {
        let mut values: Vec<Value<'g>> = Vec::new();
        let rounded = |expr| Value { expr, is_product: false };
        for (instruction, is_summed) in program.instructions().iter().zip(summed(program)) {
            let Instruction { opcode, ty, immediate, .. } = *instruction;
            let index = immediate as usize;
            values.push(match opcode {
                Opcode::Input => match self.written.get(&inputs[index]).copied() {
                    // Run on its own, the earlier stage would have rounded its product to store it.
                    Some(Value { expr, is_product: true }) if is_summed && self.contracts => {
                        rounded(self.graph.push(Opcode::Barrier, ty, &[expr], 0))
                    }
                    Some(forwarded) => forwarded,
                    None => rounded(self.load(inputs[index], program.inputs()[index])),
                },
                Opcode::Scalar => {
                    self.scalars.push(self.first_scalar + index);
                    rounded(self.graph.scalar(Scalar::Int(0), ty))
                }
                _ => {
                    let operands = instruction.operands().iter().map(|&id| values[id as usize]);
                    let passed =
                        passes_products(opcode) && operands.clone().any(|it| it.is_product);
                    let operands: Vec<_> = operands.map(|operand| operand.expr).collect();
                    let expr = self.graph.push(opcode, ty, &operands, immediate);
                    Value { expr, is_product: ty.is_float() && (opcode == Opcode::Mul || passed) }
                }
            });
        }
        self.first_scalar += program.scalar_count();
        values
    }

    fn load(&mut self, place: u32, input: Input) -> Expr<'g> {
        *self.loaded.entry((place, input)).or_insert_with(|| {
            self.inputs.push(place);
            self.graph.input(input.kind, input.dtype)
        })
    }
}
