//! The loops of a reduction, for each type and instruction set.

use opdock_plugin::program::{Instruction, Opcode, Output, Program};
use opdock_plugin::{DType, Reduction, Result};

use super::convert;
use super::routine::{Routine, routine};
use crate::number::{self, Combine, Number, with_reduction};
use crate::simd::Level;

/// The loops of one output's reduction.
pub(super) struct Reducer {
    /// The bytes in a lane that is reduced.
    pub(super) size: usize,
    pub(super) copy: Routine,
    pub(super) combine: Routine,
    pub(super) fold: unsafe fn(*mut u8, usize, usize),
    /// Combines a total with the value that the reduction [starts](Combine::start) from.
    pub(super) start: Routine,
    pub(super) narrow: Option<Routine>,
    /// The whole program on four tiles of its input, combined into one, if it is that simple.
    pub(super) four_at_once: Option<Routine>,
}

impl Reducer {
    pub(super) fn new<L: Level>(
        program: &Program,
        output: &Output,
        reduction: Reduction,
    ) -> Result<Self> {
        let (dtype, instruction) = (output.dtype, |id: u32| &program.instructions()[id as usize]);
        let (size, wide) = (dtype.loads_as().size(), dtype.loads_as().dtype());
        let (copy, narrow) = (convert::copy::<L>(size), convert::narrow::<L>(dtype));
        let is_loaded = |id| {
            let Instruction { opcode, immediate, .. } = *instruction(id);
            opcode == Opcode::Input && program.inputs()[immediate as usize].dtype == wide
        };
        let value = instruction(output.value);
        let is_square = matches!(*value.operands(), [a, b] if value.opcode == Opcode::Mul && a == b && is_loaded(a));
        let squares =
            (is_square && (wide, reduction) == (DType::F32, Reduction::Sum))
                .then_some(
                    routine!(L, |a: f32, b: f32, c: f32, d: f32| (a * a + b * b) + (c * c + d * d))
                );
        with_reduction!(wide, reduction, |T, C| {
            let combine = routine!(L, |a: T, b: T| C::combine(a, b));
            let four = routine!(L, |a: T, b: T, c: T, d: T| C::combine(
                C::combine(a, b),
                C::combine(c, d)
            ));
            let four_at_once = is_loaded(output.value).then_some(four).or(squares);
            let start = routine!(L, |total: T| C::combine(C::start(), total));
            Ok(Self { size, copy, combine, fold: fold::<L, T, C>, start, narrow, four_at_once })
        })
    }
}

/// Reduces each of `rows` to one lane, and packs those at the start.
///
/// # Safety
/// `lanes` holds that many rows of `T`, and the machine has `L`.
unsafe fn fold<L: Level, T: Number, C: Combine>(lanes: *mut u8, rows: usize, columns: usize) {
    // SAFETY: the caller's promise.
    let (level, lanes) =
        unsafe { (L::assume(), std::slice::from_raw_parts_mut(lanes.cast::<T>(), rows * columns)) };
    level.compile(
        #[inline(always)]
        || {
            for row in 0..rows {
                lanes[row] = number::fold(&lanes[row * columns..][..columns], C::combine);
            }
        },
    );
}
