//! Expands and splits a program to fit what a driver declares.

use std::ops::Range;

use opdock_base::program::{Expr, Graph, Store, Traced};
use opdock_base::{Attempt, Decline, Result, Scalar};
use opdock_driver::ProgramClaim;
use opdock_plugin::DType;
use opdock_plugin::program::{InputKind, Instruction, Opcode, Program};
use rustc_hash::FxHashMap;

/// Programs that do the work of one, in order.
pub(crate) struct Stages {
    pub(crate) stages: Vec<Stage>,
    /// Each has the shape of the group.
    pub(crate) temporaries: Vec<DType>,
}

pub(crate) struct Stage {
    pub(crate) program: Traced,
    pub(crate) operands: Vec<Place>,
    /// Indices into the scalars of the group.
    pub(crate) scalars: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// An index into the operands of the group.
    Operand(usize),
    Temporary(usize),
}

/// The stages in which a driver runs a program, or `None` if it takes the program as it is.
pub(crate) fn stages(claim: &ProgramClaim, program: &Program) -> Attempt<Option<Stages>> {
    if claim.takes_whole(program) {
        return Ok(None);
    }
    let expanded = Rewrite::new(program, claim).whole()?;
    if let Some(what) = claim.lack(&expanded.program) {
        Err(Decline::ProgramsLack(what).into())
    } else if claim.within_size(&expanded.program) {
        Ok(Some(Stages { stages: vec![expanded], temporaries: Vec::new() }))
    } else {
        split(&expanded, claim).map(Some)
    }
}

/// Cuts the instructions into the longest runs that fit. Every value that crosses a cut goes through
/// a temporary, and so does every output, since an output may be an input that a later run reads.
fn split(whole: &Stage, claim: &ProgramClaim) -> Attempt<Stages> {
    let mut rewrite = Rewrite::new(&whole.program, claim);
    let (mut stages, mut start) = (Vec::new(), 0);
    let count = whole.program.instructions().len();
    while start < count {
        let mut end = start + 1;
        while end < count
            && rewrite
                .clone()
                .run(start..end + 1)?
                .is_none_or(|stage| claim.within_size(&stage.program))
        {
            end += 1;
        }
        stages.extend(rewrite.run(start..end)?);
        start = end;
    }
    for output in 0..whole.program.outputs().len() {
        stages.push(rewrite.store(output)?);
    }
    for stage in &mut stages {
        if let Some(what) = claim.lack(&stage.program) {
            return Err(Decline::PartsLack(what).into());
        }
        for place in &mut stage.operands {
            if let Place::Operand(index) = *place {
                *place = whole.operands[index];
            }
        }
        stage.scalars.iter_mut().for_each(|scalar| *scalar = whole.scalars[*scalar]);
    }
    Ok(Stages { stages, temporaries: rewrite.temporaries })
}

/// Traces parts of a program anew.
#[derive(Clone)]
struct Rewrite<'a> {
    program: &'a Program,
    claim: &'a ProgramClaim,
    /// The temporary that holds each value that an earlier stage computed.
    spilled: FxHashMap<u32, usize>,
    temporaries: Vec<DType>,
}

/// One stage while it is traced.
struct Trace<'g> {
    graph: &'g Graph,
    values: FxHashMap<u32, Expr<'g>>,
    inputs: Vec<Place>,
    scalars: Vec<usize>,
}

impl<'g> Trace<'g> {
    fn new(graph: &'g Graph) -> Self {
        Self { graph, values: FxHashMap::default(), inputs: Vec::new(), scalars: Vec::new() }
    }

    fn finish(self, stores: &[(Store<'g>, Place)]) -> Result<Stage> {
        let compiled =
            self.graph.finish(&stores.iter().map(|store| store.0).collect::<Vec<_>>())?;
        let inputs = compiled.inputs.iter().map(|&input| self.inputs[input]);
        Ok(Stage {
            operands: inputs.chain(stores.iter().map(|store| store.1)).collect(),
            scalars: compiled.scalar_sources.iter().map(|&scalar| self.scalars[scalar]).collect(),
            program: compiled.program,
        })
    }
}

impl<'a> Rewrite<'a> {
    fn new(program: &'a Program, claim: &'a ProgramClaim) -> Self {
        Self { program, claim, spilled: FxHashMap::default(), temporaries: Vec::new() }
    }

    fn whole(&self) -> Result<Stage> {
        let graph = Graph::with_fixed_literals();
        let mut trace = Trace::new(&graph);
        (0..self.program.instructions().len() as u32).for_each(|id| _ = self.value(&mut trace, id));
        let stores: Vec<_> = (0..self.program.outputs().len())
            .map(|output| self.output(&mut trace, output))
            .collect();
        trace.finish(&stores)
    }

    /// The stage that spills what `range` computes and something later needs, if there is any.
    fn run(&mut self, range: Range<usize>) -> Result<Option<Stage>> {
        let graph = Graph::with_fixed_literals();
        let (mut trace, mut stores) = (Trace::new(&graph), Vec::new());
        let instructions = self.program.instructions();
        for id in range.clone().map(|id| id as u32) {
            let (value, leaf) =
                (self.value(&mut trace, id), instructions[id as usize].opcode.arity() == 0);
            let stored = self.program.outputs().iter().any(|output| output.value == id);
            if stored
                || (!leaf
                    && instructions[range.end..].iter().any(|later| later.operands().contains(&id)))
            {
                let dtype = value.ty().dtype();
                stores.push((
                    Store::new(value.bitcast(dtype.loads_as()), dtype),
                    Place::Temporary(self.temporaries.len()),
                ));
                self.spilled.insert(id, self.temporaries.len());
                self.temporaries.push(dtype);
            }
        }
        if stores.is_empty() { Ok(None) } else { trace.finish(&stores).map(Some) }
    }

    fn store(&self, output: usize) -> Result<Stage> {
        let graph = Graph::with_fixed_literals();
        let mut trace = Trace::new(&graph);
        let store = self.output(&mut trace, output);
        trace.finish(&[store])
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
            trace.graph.input(input.kind, input.dtype)
        } else if opcode == Opcode::Scalar {
            trace.scalars.push(immediate as usize);
            trace.graph.scalar(Scalar::Int(0), ty)
        } else {
            let operands: Vec<_> =
                instruction.operands().iter().map(|&operand| self.value(trace, operand)).collect();
            let missing = !self.claim.info.opcodes.contains(&opcode);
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
