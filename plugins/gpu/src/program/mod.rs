//! Programs: interpreted on the device at first, and compiled once that has become worth it.

mod generate;
mod interpreter;
mod launch;
mod layout;
mod table;

use std::sync::OnceLock;

use opdock_plugin::program::{InputKind, Opcode, Program};
use opdock_plugin::{DType, Error, Group, Operand, ProgramInfo, Result, Type};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) use self::launch::launch;
use self::layout::Layout;
use crate::geometry::Geometry;
use crate::{Capabilities, cache};

/// A pointer for each fits the 1 KiB of parameters that OpenCL guarantees, and a bit fits a u64.
const MAX_OPERANDS: usize = 64;

/// A kernel is compiled once it would have interpreted so many instructions. That takes a CPU a
/// fraction of the time that compiling does, so little is lost whichever way the program goes on.
const INTERPRETED_STEPS: usize = 1 << 25;
/// What it costs to find and store an element.
const STEPS_AN_ELEMENT: usize = 8;
/// What a launch counts for at least, so that a small program in a loop is compiled too.
const STEPS_A_LAUNCH: usize = INTERPRETED_STEPS / 512;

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
    let mut info =
        ProgramInfo::new(Opcode::ALL).reductions().never_contracts().max_operands(MAX_OPERANDS);
    info.variants = variants.iter().map(name).collect();
    info
}

/// A program of a [`Gpu`](crate::Gpu). Preparing one compiles nothing.
pub struct Prepared {
    program: Program,
    digest: u128,
    /// What each instruction that reads a scalar reads. A record has a word for each.
    scalars: Vec<(usize, Type)>,
    /// The bytes in an element of the widest tensor.
    widest_dtype: usize,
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
        let tensors = inputs.iter().filter(|input| input.kind == InputKind::Tensor);
        let dtypes = tensors.map(|input| input.dtype).chain(outputs.iter().map(|out| out.dtype));
        Ok(Self {
            program: program.clone(),
            digest: cache::digest(program),
            scalars: scalars.map(|read| (read.immediate as usize, read.ty)).collect(),
            widest_dtype: dtypes.map(DType::size).fold(1, usize::max),
            bytecode: OnceLock::new(),
            steps: Mutex::default(),
        })
    }

    fn operand_count(&self) -> usize {
        self.program.inputs().len() + self.program.outputs().len()
    }

    /// A group's inputs and then its outputs, numbered.
    fn operands<'a, B>(
        &self,
        group: &Group<'a, B>,
    ) -> impl Iterator<Item = (usize, InputKind, DType, Operand<'a, B>)> {
        let (inputs, outputs) = (self.program.inputs(), self.program.outputs());
        (0..self.operand_count()).map(move |k| match k.checked_sub(inputs.len()) {
            None => (k, inputs[k].kind, inputs[k].dtype, group.input(k)),
            Some(n) => (k, InputKind::Tensor, outputs[n].dtype, group.output(n)),
        })
    }

    /// The bytecode, if the interpreter should run these elements. The choice depends on nothing
    /// but the calls so far, so a second process finds on disk all that it decides to compile.
    fn interpreted(&self, mode: Mode, layout: Layout, elements: usize) -> Option<&[i64]> {
        let still_cold = || {
            let cost =
                elements.saturating_mul(STEPS_AN_ELEMENT + self.program.instructions().len());
            let mut steps = self.steps.lock();
            let steps = steps.entry(layout).or_default();
            *steps = steps.saturating_add(cost.max(STEPS_A_LAUNCH));
            *steps <= INTERPRETED_STEPS
        };
        let counts = i32::try_from(elements).is_ok();
        let chosen =
            counts && (mode == Mode::Interpreted || mode == Mode::Adaptive && still_cold());
        chosen
            .then(|| self.bytecode.get_or_init(|| interpreter::assemble(&self.program)))?
            .as_deref()
    }
}
