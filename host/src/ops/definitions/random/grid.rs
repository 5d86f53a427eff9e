//! The numbers that a floating dtype holds, which lie on a grid that widens with their magnitude.

use crate::{DType, Scalar};

#[derive(Clone, Copy)]
pub(super) struct Grid {
    /// The bits of the significand.
    digits: u32,
    /// The least positive number.
    finest: f64,
}

impl Grid {
    pub(super) fn of(dtype: DType) -> Self {
        let (digits, finest) = match dtype {
            DType::F16 => (11, half::f16::MIN_POSITIVE_SUBNORMAL.into()),
            DType::BF16 => (8, half::bf16::MIN_POSITIVE_SUBNORMAL.into()),
            DType::F32 => (24, f32::from_bits(1).into()),
            _ => (53, f64::from_bits(1)),
        };
        Self { digits, finest }
    }

    /// The least power of two whose multiples up to that magnitude are all held.
    pub(super) fn step(self, magnitude: f64) -> f64 {
        let inside = magnitude.next_down().max(0.0);
        let binade = f64::from_bits(inside.to_bits() & f64::INFINITY.to_bits());
        (binade / (1_u64 << (self.digits - 1)) as f64).max(self.finest)
    }

    /// The least number that is held and is at least `bound`.
    pub(super) fn ceil(self, bound: f64) -> f64 {
        let step = self.step(bound.abs());
        // Adding 0 clears the sign of -0.
        (bound / step).ceil() * step + 0.0
    }

    /// The greatest number that is held and is less than `bound`.
    pub(super) fn below(self, bound: f64) -> f64 {
        0.0 - self.ceil((-bound).next_up())
    }
}

/// The greatest integer that `dtype` holds along with all before it.
pub(super) fn counts_to(dtype: DType) -> i64 {
    match dtype.is_float() {
        true => 1 << Grid::of(dtype).digits,
        false => Scalar::finite_range(dtype).1.to_i64(),
    }
}
