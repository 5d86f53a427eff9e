//! A program with one set of operands: a group of a launch, a pointwise call, or a list's entry.

use std::sync::Arc;

use opdock_plugin::program::{Input, InputKind, Opcode, Output, Program};
use opdock_plugin::{Operand, Result};

use crate::call::Argument;
use crate::cpu::Block;
use crate::rows::Cut;
use crate::view::View;
use crate::writer::{Step, Writer};

/// Every view has the same shape. That of a position has a buffer too, which nothing reads.
#[derive(Clone)]
pub(crate) struct Group {
    pub(crate) program: Arc<Program>,
    pub(crate) inputs: Vec<View>,
    pub(crate) outputs: Vec<View>,
    pub(crate) reduced: usize,
    /// An integer, or the bits of an f64.
    pub(crate) scalars: Vec<i64>,
}

impl Group {
    pub(crate) fn new(
        program: &Arc<Program>,
        group: &opdock_plugin::Group<'_, Arc<Block>>,
    ) -> Self {
        let view = |operand: Operand<'_, Arc<Block>>, dtype| View {
            block: operand.buffer.or(group.output(0).buffer).expect("an output has one").clone(),
            dtype,
            offset: operand.offset,
            shape: group.shape().into(),
            strides: operand.strides.into(),
        };
        let (inputs, outputs) =
            (program.inputs().iter().zip(0..), program.outputs().iter().zip(0..));
        Self {
            program: program.clone(),
            inputs: inputs.map(|(input, index)| view(group.input(index), input.dtype)).collect(),
            outputs: outputs.map(|(out, index)| view(group.output(index), out.dtype)).collect(),
            reduced: group.reduced_rank(),
            scalars: (0..program.scalar_count()).map(|index| group.integer(index)).collect(),
        }
    }

    /// A formula of tensors and numbers.
    pub(crate) fn pointwise(
        arguments: &[Argument],
        output: &View,
        formula: impl Fn(&Writer, &[u32]) -> u32,
    ) -> Self {
        let (mut writer, mut inputs, mut scalars) = (Writer::default(), Vec::new(), Vec::new());
        let ty = output.dtype.loads_as();
        let values = arguments.iter().map(|argument| {
            if let Some(view) = argument.view() {
                inputs.push(view.expanded(&output.shape));
                return writer.push(
                    Opcode::Input,
                    view.dtype.loads_as(),
                    &[],
                    inputs.len() as u64 - 1,
                );
            }
            scalars.push(if ty.is_float() {
                argument.real().to_bits() as i64
            } else {
                argument.integer()
            });
            writer.push(Opcode::Scalar, ty, &[], scalars.len() as u64 - 1)
        });
        let value = formula(&writer, &values.collect::<Vec<_>>());
        writer.inputs =
            inputs.iter().map(|view| Input::new(InputKind::Tensor, view.dtype)).collect();
        writer.outputs.push(Output::new(value, output.dtype, None));
        writer.scalar_count = scalars.len();
        let (program, outputs) = (writer.finish().into(), vec![output.clone()]);
        Self { program, inputs, outputs, reduced: 0, scalars }
    }

    pub(crate) fn run(&self) -> Result<()> {
        match self.program.is_row_program() {
            true => Cut::new(self).run(),
            false => self.outputs[0].block.cpu.launch(self),
        }
    }

    pub(crate) fn shape(&self) -> &[i64] {
        &self.outputs[0].shape
    }

    /// The last extent.
    pub(crate) fn row(&self) -> i64 {
        self.outputs[0].row()
    }

    /// The product of the reduced extents.
    pub(crate) fn row_length(&self) -> i64 {
        self.shape()[self.shape().len() - self.reduced..].iter().product()
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = &View> {
        self.inputs.iter().chain(&self.outputs)
    }

    pub(crate) fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        self.inputs.iter_mut().chain(&mut self.outputs)
    }

    pub(crate) fn inputs_of(&mut self, kind: InputKind) -> impl Iterator<Item = &mut View> {
        let inputs = self.inputs.iter_mut().zip(self.program.inputs());
        inputs.filter(move |(_, input)| input.kind == kind).map(|(view, _)| view)
    }

    /// Whether it would take a driver's fast path, which treats it as one row.
    pub(crate) fn is_flat(&self) -> bool {
        self.reduced == 0 && self.views().all(View::is_contiguous)
    }

    /// Keeps those of its elements, if it is flat.
    pub(crate) fn keep_flat(&mut self, start: i64, length: i64) {
        if self.is_flat() {
            self.views_mut().for_each(|view| *view = view.range(start, length));
        }
    }

    pub(crate) fn limit(&mut self, dimension: usize, most: i64) {
        if dimension < self.shape().len() {
            self.views_mut().for_each(|view| view.limit(dimension, most));
        }
    }

    pub(crate) fn rewrite(&mut self, replace: impl Fn(&Writer, Step) -> u32) {
        self.program = Writer::rewriting(&self.program, replace).finish().into();
    }

    /// Changes what it stores.
    pub(crate) fn restore(&mut self, value: impl Fn(&Writer, Output) -> u32) {
        let mut writer = Writer::rewriting(&self.program, Writer::keep);
        for index in 0..writer.outputs.len() {
            writer.outputs[index].value = value(&writer, writer.outputs[index]);
        }
        self.program = writer.finish().into();
    }

    /// The same with one output, which stores that instruction in `view` and does not reduce.
    pub(crate) fn only(&self, value: u32, view: View) -> Self {
        let mut writer = Writer::rewriting(&self.program, Writer::keep);
        writer.outputs = vec![Output::new(value, view.dtype, None)];
        Self { program: writer.finish().into(), outputs: vec![view], reduced: 0, ..self.clone() }
    }
}
