//! A value of the reference, with all that a correct driver may give in its place.

use opdock_driver::reference::arithmetic::{decode, encode};
use opdock_plugin::{DType, Type};

use super::Interval;

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// The reference's value: the bits of an f64, or else an i64.
    pub word: u64,
    /// For an integer or a bool, empty if `word` is the one right value, and else anything.
    pub allowed: Interval,
}

impl Estimate {
    #[inline(always)]
    pub fn exact(ty: Type, word: u64) -> Self {
        match ty.is_float() {
            true => Self { word, allowed: Interval::point(f64::from_bits(word)) },
            false => Self::integer(word, true),
        }
    }

    pub(super) fn integer(word: u64, certain: bool) -> Self {
        Self { word, allowed: if certain { Interval::EMPTY } else { Interval::ANY } }
    }

    /// The same value, of which a driver may make anything.
    pub(super) fn unconstrained(self) -> Self {
        Self { allowed: Interval::ANY, ..self }
    }

    pub fn is_unconstrained(self) -> bool {
        self.allowed == Interval::ANY
    }

    /// Whether it allows one value.
    pub(super) fn is_exact(self) -> bool {
        let numbers = self.allowed.has_numbers();
        !numbers || (self.allowed.is_point() && !self.allowed.has_nan())
    }

    /// This value, where a driver may as well take the other.
    pub(super) fn or(self, other: Self, ty: Type) -> Self {
        match ty.is_float() || self.word == other.word {
            true => Self { allowed: self.allowed.hull(other.allowed), ..self },
            false => self.unconstrained(),
        }
    }

    /// As a tensor of that dtype holds it.
    #[inline(always)]
    pub(super) fn stored(self, dtype: DType) -> Self {
        let element = &mut [0; 8][..dtype.size()];
        encode(dtype, self.word, element);
        let allowed = if dtype.is_float() { self.allowed.rounded(dtype) } else { self.allowed };
        Self { word: decode(dtype, element), allowed }
    }
}
