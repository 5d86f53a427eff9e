//! Programs: interpreted on the device at first, and compiled once that has become worth it.

mod generate;
mod interpreter;
mod launch;
mod layout;
mod table;

use std::sync::OnceLock;

use opdock_plugin::program::{InputKind, Opcode, Program, Rate};
use opdock_plugin::{DType, Error, Group, Operand, ProgramInfo, Reduction, Result, Type};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) use self::launch::launch;
use self::layout::Layout;
use crate::geometry::Geometry;
use crate::{Capabilities, cache};

/// A pointer for each fits the 1 KiB of parameters that OpenCL guarantees, and a bit fits a u64.
const MAX_OPERANDS: usize = 64;

/// The longest row that one block takes. The host cuts a longer one, which then fills the device.
const MAX_ROW: usize = 1 << 16;

/// A kernel is compiled once it would have interpreted so many instructions. That takes a CPU a
/// fraction of the time that compiling does, so little is lost whichever way the program goes on.
const INTERPRETED_STEPS: usize = 1 << 25;
/// What it costs to find and store an element.
const STEPS_AN_ELEMENT: usize = 8;
/// The most launches that are interpreted, so that a small program in a loop is compiled too: where
/// a launch must wait for the compiler, and where it need not.
const INTERPRETED_LAUNCHES: [usize; 2] = [512, 8];

/// How much a kernel is missed.
#[derive(Clone, Copy, PartialEq)]
enum Heat {
    Cold,
    /// It is worth compiling.
    Warm,
    /// It is worth waiting for.
    Hot,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Adaptive,
    /// Wherever the interpreter can.
    Interpreted,
    Compiled,
}

pub(crate) struct Variant {
    mode: Mode,
    geometry: Geometry,
}

pub(crate) fn variants(device: &Capabilities) -> Vec<Variant> {
    let geometries = Geometry::candidates(device);
    let others = [Mode::Adaptive, Mode::Interpreted].map(|mode| (mode, geometries[0]));
    let compiled = geometries.iter().map(|&geometry| (Mode::Compiled, geometry));
    others.into_iter().chain(compiled).map(|(mode, geometry)| Variant { mode, geometry }).collect()
}

pub(crate) fn info(variants: &[Variant]) -> ProgramInfo {
    let name = |variant: &Variant| match variant.mode {
        Mode::Adaptive => "adaptive".into(),
        Mode::Interpreted => "interpreted".into(),
        Mode::Compiled => variant.geometry.to_string(),
    };
    // The dialect forbids contraction.
    let info = ProgramInfo::new(Opcode::ALL).reductions().never_contracts();
    let mut info = info.max_operands(MAX_OPERANDS).max_row(MAX_ROW);
    info.variants = variants.iter().map(name).collect();
    info
}

/// A value that is combined over a row: an output that reduces, or a row program's reduction.
struct Total {
    reduction: Reduction,
    operand: u32,
    /// The instruction that reads it, in a row program.
    instruction: Option<usize>,
    /// The passes over the row before its own.
    pass: usize,
}

/// An operand of a group, whose inputs come first.
struct Numbered<'a, B> {
    k: usize,
    dtype: DType,
    is_input: bool,
    /// It is in memory, and has an element for each of the group's.
    is_walked: bool,
    operand: Operand<'a, B>,
}

/// A program of a [`Gpu`](crate::Gpu). Preparing one compiles nothing.
pub struct Prepared {
    program: Program,
    digest: u128,
    /// What each instruction that reads a scalar reads. A record has a word for each.
    scalars: Vec<(usize, Type)>,
    /// In the order of their passes.
    totals: Vec<Total>,
    /// A bit for each operand that [is walked](Numbered::is_walked).
    walked: u64,
    bytecode: OnceLock<Option<Vec<i64>>>,
    /// The instructions that were interpreted in place of each kernel.
    steps: Mutex<FxHashMap<Layout, usize>>,
}

impl Prepared {
    pub(crate) fn new(program: &Program, device: &Capabilities) -> Result<Self> {
        let (inputs, outputs) = (program.inputs(), program.outputs());
        let instructions = program.instructions();
        if inputs.len() + outputs.len() > MAX_OPERANDS {
            return Err(Error::declined(format!("it has over {MAX_OPERANDS} operands")));
        }
        if !device.f64 && instructions.iter().any(|instruction| instruction.ty == Type::F64) {
            return Err(Error::declined("the device has no f64"));
        }
        let scalars = instructions.iter().filter(|read| read.opcode == Opcode::Scalar);
        let dependences = program.dependences();
        let of_outputs = outputs.iter().filter_map(|it| {
            Some(Total { reduction: it.reduction?, operand: it.value, instruction: None, pass: 0 })
        });
        let of_rows = instructions.iter().enumerate().filter_map(|(index, it)| {
            let (reduction, operand) = (it.reduction()?, it.operands()[0]);
            let pass = dependences[operand as usize].passes;
            Some(Total { reduction, operand, instruction: Some(index), pass })
        });
        let mut totals: Vec<_> = of_outputs.chain(of_rows).collect();
        totals.sort_by_key(|total| total.pass);
        let is_whole = |value: u32| match program.is_row_program() {
            true => dependences[value as usize].rate == Rate::Element,
            false => !program.reduces(),
        };
        let walked = inputs.iter().map(|input| input.kind == InputKind::Tensor);
        let walked = walked.chain(outputs.iter().map(|output| is_whole(output.value)));
        Ok(Self {
            program: program.clone(),
            digest: cache::digest(program),
            scalars: scalars.map(|read| (read.immediate as usize, read.ty)).collect(),
            totals,
            walked: walked.enumerate().map(|(k, is_walked)| u64::from(is_walked) << k).sum(),
            bytecode: OnceLock::new(),
            steps: Mutex::default(),
        })
    }

    fn operand_count(&self) -> usize {
        self.program.inputs().len() + self.program.outputs().len()
    }

    fn is_walked(&self, k: usize) -> bool {
        self.walked >> k & 1 == 1
    }

    /// The index of the total that a row program's reduction reads.
    fn total_of(&self, instruction: usize) -> usize {
        let found = self.totals.iter().position(|total| total.instruction == Some(instruction));
        found.expect("each reduction has a total")
    }

    fn operands<'a, B>(&self, group: &Group<'a, B>) -> impl Iterator<Item = Numbered<'a, B>> {
        let (inputs, outputs) = (self.program.inputs(), self.program.outputs());
        (0..self.operand_count()).map(move |k| {
            let (dtype, operand) = match k.checked_sub(inputs.len()) {
                None => (inputs[k].dtype, group.input(k)),
                Some(n) => (outputs[n].dtype, group.output(n)),
            };
            Numbered { k, dtype, is_input: k < inputs.len(), is_walked: self.is_walked(k), operand }
        })
    }

    fn bytecode(&self) -> Option<&[i64]> {
        self.bytecode.get_or_init(|| interpreter::assemble(self)).as_deref()
    }

    /// Counts a launch on so many elements towards the kernel for that layout.
    fn heat(&self, device: &Capabilities, layout: Layout, elements: usize) -> Heat {
        let passes = self.totals.last().map_or(0, |total| total.pass + 1);
        let passes = if self.program.is_row_program() { passes + 1 } else { 1 };
        let each = passes * (STEPS_AN_ELEMENT + self.program.instructions().len());
        let least =
            INTERPRETED_STEPS / INTERPRETED_LAUNCHES[usize::from(device.compiles_concurrently)];
        let (cost, mut steps) = (elements.saturating_mul(each), self.steps.lock());
        let steps = steps.entry(layout).or_default();
        *steps = steps.saturating_add(cost.max(least));
        if cost > INTERPRETED_STEPS * device.compute_units {
            Heat::Hot
        } else if *steps > INTERPRETED_STEPS {
            Heat::Warm
        } else {
            Heat::Cold
        }
    }
}
