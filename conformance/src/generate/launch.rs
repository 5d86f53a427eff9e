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
use crate::case::{
    Call, Code, Group, Operand, Storage, View, kept_shape, number, per_row_outputs, positions,
    row_major,
};

impl Draw<'_> {
    pub(super) fn launch(&mut self, program: &Program) -> Call {
        let mut entries = self.style.entries;
        let uniform = |input: &opdock_plugin::program::Input| input.kind == InputKind::Uniform;
        // A prologue gives one value to check for each group.
        if self.style.turn == 0 && program.inputs().iter().all(uniform) {
            (entries, self.style.scale, self.style.arrangement) =
                (100, Scale::Exactly(1), Arrangement::Free);
        }
        if program.has_rows()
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
        if wide && program.has_rows() && self.declared.max_rank > 1 {
            shape = self.pick(&[[VERY_LONG, 2], [2, VERY_LONG]]).into();
        }
        let reduced = if program.has_rows() { self.reduced(&shape) } else { 0 };
        if let Some(max_row) = self.declared.max_row {
            shorten_rows(&mut shape, reduced, max_row);
        }
        let kept = kept_shape(&shape, reduced);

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
                InputKind::Row => {
                    Operand::Tensor(self.input(input.dtype, &kept, slot(index, false)))
                }
                _ => {
                    let mut elements = self.elements(input.dtype, &shape);
                    if program.is_row_program() {
                        self.plant_extremes(&mut elements, &shape, reduced);
                    }
                    let slot = slot(index, false);
                    Operand::Tensor(self.place(input.dtype, &shape, Some(&elements), slot))
                }
            });
        }
        let in_place = !program.reduces() && self.goes_in_place();
        let mut reusable: Vec<View> = operands
            .iter()
            .filter_map(Operand::view)
            .filter(|view| in_place && (view.shape == shape || view.shape == kept))
            .cloned()
            .collect();
        self.random.shuffle(&mut reusable);
        for (output, per_row) in program.outputs().iter().zip(per_row_outputs(program)) {
            let own = if per_row { &kept } else { &shape };
            let fits = |view: &View| view.shape == *own && self.can_overwrite(view, output.dtype);
            let view = match reusable.iter().position(fits) {
                Some(input) => reusable.swap_remove(input),
                None => self.place(output.dtype, own, None, slot(operands.len(), true)),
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
            // Rows that are cut to the driver's limit over several dimensions may fall short of it.
            (Scale::Exactly(length), _)
                if self.declared.max_row == Some(length as usize)
                    && self.style.arrangement == Arrangement::Plain =>
            {
                longest
            }
            (Scale::Exactly(_), _) => self.pick(&[longest, all]),
            _ => self.pick(&[longest, all, any, any]),
        }
    }

    /// Gives each row one greatest and one least element, often at an end of the row or of its last
    /// tile. Among elements that tie, or in a long row, a lost one would seldom change a maximum.
    fn plant_extremes(&mut self, elements: &mut Storage, shape: &[i64], reduced: u32) {
        let dtype = elements.dtype;
        if dtype == DType::Bool || !matches!(self.style.palette, Palette::Small | Palette::Moderate)
        {
            return;
        }
        let strides = row_major(shape);
        let columns = positions(0, &kept_shape(shape, !reduced), &strides);
        let last = columns.len() - 1;
        for start in positions(0, &kept_shape(shape, reduced), &strides) {
            for extreme in [-16, 16] {
                let (tile, any) = (self.pick(&[8, 32, 256, 1024]), self.random.usize(..=last));
                let column = self.pick(&[0, last, last, last / tile * tile, any, any]);
                let word =
                    if dtype.is_float() { f64::from(extreme).to_bits() } else { extreme as u64 };
                elements.set((start + columns[column]) as usize, word);
            }
        }
    }

    fn position(&mut self, shape: &[i64]) -> Operand {
        let scale = self.pick(&[1, 1, 1000, 1 << 33]);
        let position = self.random.i64(-9..=9) * scale;
        let strides = match self.random.bool() {
            true => row_major(shape),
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

/// Cuts the reduced extents, the longest last, so that a row has at most `max_row` elements.
pub(super) fn shorten_rows(shape: &mut [i64], reduced: u32, max_row: usize) {
    let mut dims: Vec<usize> = (0..shape.len()).filter(|dim| reduced >> dim & 1 == 1).collect();
    dims.sort_by_key(|&dim| shape[dim]);
    let mut room = i64::try_from(max_row).unwrap_or(i64::MAX);
    for dim in dims {
        shape[dim] = shape[dim].min(room);
        room /= shape[dim];
    }
}
