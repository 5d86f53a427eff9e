//! A program and its groups, as a case holds them.

use std::ops::Deref;

use crate::Scalar;
use crate::internal::testing::plain;
use anyhow::{Context, Result, ensure};
use opdock_base::layout::Layout;
use opdock_driver::Strided;
use opdock_plugin::program::{
    Input, InputKind, Instruction, Malformed, Opcode, Output, Program, Rate,
};
use opdock_plugin::{DType, Reduction, Type};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{Case, View};
use crate::check::names::Name;

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Listing", try_from = "Listing")]
pub struct Code(pub Program);

#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    pub shape: Vec<i64>,
    /// A bit for each reduced dimension, along which an operand for each row has one element.
    pub reduced: u32,
    /// The inputs, then the outputs.
    pub operands: Vec<Operand>,
    /// Written like the elements of a storage.
    pub scalars: Vec<Json>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Operand {
    Tensor(View),
    Position { position: i64, strides: Vec<i64> },
}

impl Operand {
    pub fn view(&self) -> Option<&View> {
        if let Self::Tensor(view) = self { Some(view) } else { None }
    }

    pub fn view_mut(&mut self) -> Option<&mut View> {
        if let Self::Tensor(view) = self { Some(view) } else { None }
    }
}

/// The shape of an operand that has one element for each row.
pub fn kept_shape(shape: &[i64], reduced: u32) -> Vec<i64> {
    let is_reduced = |dim: u32| reduced.unbounded_shr(dim) & 1 == 1;
    (0..).zip(shape).map(|(dim, &extent)| if is_reduced(dim) { 1 } else { extent }).collect()
}

/// For each output, whether it has one element for each row.
pub fn per_row_outputs(program: &Program) -> Vec<bool> {
    let dependences = program.dependences();
    let per_row = |output: &Output| match program.is_row_program() {
        true => dependences[output.value as usize].rate != Rate::Element,
        false => output.reduction.is_some(),
    };
    program.outputs().iter().map(per_row).collect()
}

impl Group {
    fn check(&self, case: &Case, program: &Program) -> Result<()> {
        let Self { shape, reduced, operands, scalars } = self;
        let kept = kept_shape(shape, *reduced);
        let inputs = program.inputs().iter().map(|input| match input.kind {
            InputKind::Position => (None, &shape[..], true),
            InputKind::Uniform => (Some(input.dtype), &[][..], true),
            InputKind::Row => (Some(input.dtype), &kept[..], true),
            _ => (Some(input.dtype), &shape[..], true),
        });
        let outputs =
            program.outputs().iter().zip(per_row_outputs(program)).map(|(at, per_row)| {
                (Some(at.dtype), if per_row { &kept[..] } else { &shape[..] }, false)
            });
        let fits = inputs.chain(outputs).zip(operands).all(|((dtype, wanted, read), operand)| {
            let stored = |view: &View| case.storages.get(view.storage).map(|it| it.dtype);
            let shaped = |view: &View| view.shape == wanted || (read && view.shape.is_empty());
            operand.view().map_or(dtype.is_none(), |view| stored(view) == dtype && shaped(view))
        });
        let whole = shape.iter().all(|&extent| extent > 0) && (*reduced != 0) == program.has_rows();
        let complete = operands.len() == program.inputs().len() + program.outputs().len()
            && scalars.len() == program.scalar_count();
        ensure!(fits && whole && complete, "a group does not fit the program");
        Ok(())
    }
}

/// Lends the groups of a launch in a driver's form, in which `place` has put each view.
pub fn with_groups<T: Strided, R>(
    case: &Case,
    (program, groups): (&Program, &[Group]),
    place: impl Fn(&View) -> Result<T>,
    launch: impl FnOnce(&[opdock_driver::Group<'_, T>]) -> R,
) -> Result<R> {
    enum Placed<T> {
        View(T),
        Position(Layout),
    }
    let mut placed = Vec::new();
    for group in groups {
        group.check(case, program)?;
        for operand in &group.operands {
            placed.push(match operand {
                Operand::Tensor(view) => Placed::View(place(view)?),
                Operand::Position { position, strides } => {
                    Placed::Position(Layout::affine(&group.shape, strides, *position)?)
                }
            });
        }
    }
    let mut placed = placed.iter().map(|placed| match placed {
        Placed::View(view) => view.into(),
        Placed::Position(layout) => opdock_driver::Operand::position(layout),
    });
    let groups = groups.iter().map(|Group { shape, reduced, operands, scalars }| {
        let scalars = scalars.iter().map(|json| match plain::read_element(json)? {
            Scalar::Float(real) => Some(real.to_bits()),
            integer => Some(integer.to_i64() as u64),
        });
        let scalars = scalars.collect::<Option<_>>().context("a scalar is not a number")?;
        let operands = placed.by_ref().take(operands.len()).collect();
        Ok(opdock_driver::Group { shape, operands, scalars, reduced: *reduced })
    });
    Ok(launch(&groups.collect::<Result<Vec<_>>>()?))
}

impl Deref for Code {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.0
    }
}

/// An instruction, with its operands and its immediate.
type Line = (Name<Opcode>, Name<Type>, Vec<u32>, u64);

#[derive(Serialize, Deserialize)]
struct Listing {
    inputs: Vec<(Name<InputKind>, Name<DType>)>,
    scalars: usize,
    instructions: Vec<Line>,
    outputs: Vec<(u32, Name<DType>, Option<Name<Reduction>>)>,
}

impl From<Code> for Listing {
    fn from(code: Code) -> Self {
        let instruction =
            |at: &Instruction| (Name(at.opcode), Name(at.ty), at.operands().to_vec(), at.immediate);
        let output = |at: &Output| (at.value, Name(at.dtype), at.reduction.map(Name));
        Self {
            inputs: code.inputs().iter().map(|at| (Name(at.kind), Name(at.dtype))).collect(),
            scalars: code.scalar_count(),
            instructions: code.instructions().iter().map(instruction).collect(),
            outputs: code.outputs().iter().map(output).collect(),
        }
    }
}

impl TryFrom<Listing> for Code {
    type Error = Malformed;

    fn try_from(
        Listing { inputs, scalars, instructions, outputs }: Listing,
    ) -> Result<Self, Malformed> {
        let instructions = instructions.iter().map(|(opcode, ty, operands, immediate)| {
            Instruction::new(opcode.0, ty.0, operands, *immediate)
        });
        let inputs = inputs.iter().map(|(kind, dtype)| Input::new(kind.0, dtype.0));
        let outputs = (outputs.iter())
            .map(|(value, dtype, how)| Output::new(*value, dtype.0, how.map(|how| how.0)));
        Program::new(instructions.collect(), inputs.collect(), outputs.collect(), scalars).map(Self)
    }
}
