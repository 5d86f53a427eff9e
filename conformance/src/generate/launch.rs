//! The groups of a launch.

use opdock::internal::testing::plain;
use opdock_plugin::program::{InputKind, Opcode, Program};
use opdock_plugin::{DType, Type};
use serde_json::Value as Json;

use super::Draw;
use super::data::Palette;
use super::layout::{Arrangement, Slot};
use super::sequence::Sequence;
use super::shape::{Scale, VERY_LONG};
use crate::case::{Call, Code, Group, Operand, View, number};

impl Draw<'_> {
    pub(super) fn launch(&mut self, program: &Program) -> Call {
        let mut entries = self.style.entries;
        let uniform = |input: &opdock_plugin::program::Input| input.kind == InputKind::Uniform;
        // A prologue gives one value to check for each group.
        if self.style.turn == 0 && program.inputs().iter().all(uniform) {
            (entries, self.style.scale, self.style.arrangement) =
                (100, Scale::Exactly(1), Arrangement::Free);
        }
        if program.reduces()
            && matches!(self.style.palette, Palette::Mixed | Palette::Special)
            && self.style.scale != Scale::Small
        {
            self.style.palette = self.pick(&[Palette::Rare, Palette::Small]);
        }
        let mut groups = vec![self.group(program)];
        while groups.len() < entries {
            self.style.scale = self.pick(if entries > 3 {
                &[Scale::Exactly(3), Scale::Exactly(9)]
            } else {
                &Scale::CYCLE
            });
            groups.push(self.group(program));
        }
        self.random.shuffle(&mut groups);
        Call::Launch { program: Code(program.clone()), groups }
    }

    fn group(&mut self, program: &Program) -> Group {
        let mut shape = self.shape(self.declared.max_rank);
        let huge = matches!(self.style.scale, Scale::Exactly(length) if length > 1 << 20);
        if shape.is_empty() || huge {
            shape = vec![shape.iter().copied().max().unwrap_or(1)];
        }
        // A reduction with very many results must not be left to chance.
        let wide = self.style.scale == Scale::Exactly(VERY_LONG)
            && self.style.palette == Palette::Moderate;
        if wide && program.reduces() && self.declared.max_rank > 1 {
            shape = self.pick(&[[VERY_LONG, 2], [2, VERY_LONG]]).into();
        }
        let reduced = if program.reduces() { self.reduced(&shape) } else { 0 };
        let kept = shape
            .iter()
            .enumerate()
            .map(|(dim, &extent)| if reduced >> dim & 1 == 1 { 1 } else { extent });
        let kept: Vec<i64> = kept.collect();

        let of = program.inputs().len() + program.outputs().len();
        let slot = |index, written: bool| Slot {
            index,
            of,
            strided: true,
            alignment: 1,
            written,
            may_repeat: !written,
            shares: true,
        };
        let mut operands = Vec::new();
        for (index, input) in program.inputs().iter().enumerate() {
            operands.push(match input.kind {
                InputKind::Position => self.position(&shape),
                InputKind::Uniform => {
                    Operand::Tensor(self.input(input.dtype, &[], slot(index, false)))
                }
                _ if self.style.arrangement == Arrangement::Free && self.random.u8(..8) == 0 => {
                    Operand::Tensor(self.input(input.dtype, &[], slot(index, false)))
                }
                _ => Operand::Tensor(self.input(input.dtype, &shape, slot(index, false))),
            });
        }
        let in_place = !program.reduces() && self.goes_in_place();
        let mut reusable: Vec<View> = operands
            .iter()
            .filter_map(Operand::view)
            .filter(|view| in_place && view.shape == shape)
            .cloned()
            .collect();
        self.random.shuffle(&mut reusable);
        for output in program.outputs() {
            let view = match reusable.iter().position(|view| self.can_overwrite(view, output.dtype))
            {
                Some(input) => reusable.swap_remove(input),
                None => self.place(output.dtype, &kept, None, slot(operands.len(), true)),
            };
            operands.push(Operand::Tensor(view));
        }

        let mut scalars = vec![Json::Null; program.scalar_count()];
        for read in program.instructions().iter().filter(|at| at.opcode == Opcode::Scalar) {
            // A scalar has all of its 64 bits, and the driver rounds or wraps it.
            let word = self.style.palette.word(&mut self.random, read.ty.dtype());
            let wide = if read.ty.is_float() { DType::F64 } else { DType::I64 };
            let word = if read.ty == Type::Bool { word & 1 } else { word };
            scalars[read.immediate as usize] = plain::write_element(number(wide, word), wide);
        }
        Group { shape, reduced, operands, scalars }
    }

    /// A bit for each dimension to reduce. The very long cases reduce their long dimension if their
    /// sums are exact, and else keep it.
    fn reduced(&mut self, shape: &[i64]) -> u32 {
        let all = (1 << shape.len()) - 1;
        let longest = 1 << (0..shape.len()).max_by_key(|&dim| shape[dim]).unwrap_or(0);
        let any = self.random.u32(1..=all);
        match (self.style.scale, self.style.palette) {
            (Scale::Exactly(_), Palette::Moderate) if all != longest => all & !longest,
            (Scale::Exactly(_), _) => self.pick(&[longest, all]),
            _ => self.pick(&[longest, all, any, any]),
        }
    }

    fn position(&mut self, shape: &[i64]) -> Operand {
        let scale = self.pick(&[1, 1, 1000, 1 << 33]);
        let position = self.random.i64(-9..=9) * scale;
        let strides = match self.random.bool() {
            true => crate::case::row_major(shape),
            false => shape.iter().map(|_| self.random.i64(-3..=3) * scale).collect(),
        };
        Operand::Position { position, strides }
    }

    /// Whether an output is to be one of the inputs.
    pub(super) fn goes_in_place(&mut self) -> bool {
        let (style, single) = (self.style, self.style.sequence == Sequence::Single);
        single && style.turn % 3 == 1 && !style.arrangement.singles_out()
    }

    /// Whether an input can be an output of that dtype.
    pub(super) fn can_overwrite(&self, view: &View, dtype: DType) -> bool {
        let mut dims: Vec<_> =
            view.strides.iter().zip(&view.shape).filter(|dim| *dim.1 > 1).collect();
        dims.sort_unstable();
        let apart = dims
            .iter()
            .try_fold(1, |span, &(&stride, &extent)| (stride >= span).then_some(stride * extent));
        self.case.storages[view.storage].dtype == dtype && apart.is_some()
    }
}
