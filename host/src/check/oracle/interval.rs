//! Sets of floating-point values.

use opdock_driver::reference::arithmetic::{decode, encode};
use opdock_plugin::DType;

/// The numbers from `low` to `high`, in an order that puts -0 below 0, and perhaps NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
    /// 1 or 0. A `bool` would leave padding, whose copying stalls the processor in every step.
    nan: u64,
}

/// What is needed of a floating dtype.
pub struct Format {
    /// The distance from 1 to the next value.
    pub epsilon: f64,
    pub least_normal: f64,
    pub greatest: f64,
}

impl Format {
    #[inline(always)]
    pub fn of(dtype: DType) -> Self {
        let (epsilon, least_normal, greatest) = match dtype {
            DType::F16 => (1.0 / 1024.0, 1.0 / 16384.0, 65504.0),
            DType::BF16 => (1.0 / 128.0, f32::MIN_POSITIVE.into(), crate::bf16::MAX.into()),
            DType::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into(), f32::MAX.into()),
            _ => (f64::EPSILON, f64::MIN_POSITIVE, f64::MAX),
        };
        Self { epsilon, least_normal, greatest }
    }

    /// The unit in the last place of `value`.
    #[inline(always)]
    pub fn ulp(&self, value: f64) -> f64 {
        const EXPONENT: u64 = 0x7ff << 52;
        let magnitude = value.abs().clamp(self.least_normal, self.greatest);
        f64::from_bits(magnitude.to_bits() & EXPONENT) * self.epsilon
    }
}

#[inline(always)]
fn rounded(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F64 => value,
        DType::F32 => (value as f32).into(),
        _ => {
            let element = &mut [0; 2];
            encode(dtype, value.to_bits(), element);
            f64::from_bits(decode(dtype, element))
        }
    }
}

impl Interval {
    pub const EMPTY: Self = Self { low: f64::INFINITY, high: f64::NEG_INFINITY, nan: 0 };
    pub const NAN: Self = Self { nan: 1, ..Self::EMPTY };
    pub const ANY: Self = Self { low: f64::NEG_INFINITY, high: f64::INFINITY, nan: 1 };
    pub const ZEROS: Self = Self::between(-0.0, 0.0);

    pub const fn between(low: f64, high: f64) -> Self {
        Self { low, high, nan: 0 }
    }

    #[inline(always)]
    pub fn point(value: f64) -> Self {
        if value.is_nan() { Self::NAN } else { Self::between(value, value) }
    }

    #[inline(always)]
    pub fn hull(self, other: Self) -> Self {
        // As `total_cmp` would choose, in a few instructions: of equal ends only zeros' signs differ.
        let lesser = |a: f64, b: f64| if a < b { a } else { b }.to_bits();
        let greater = |a: f64, b: f64| if a > b { a } else { b }.to_bits();
        Self {
            low: f64::from_bits(lesser(self.low, other.low) | lesser(other.low, self.low)),
            high: f64::from_bits(greater(self.high, other.high) & greater(other.high, self.high)),
            nan: self.nan | other.nan,
        }
    }

    pub fn with(self, value: f64) -> Self {
        self.hull(Self::point(value))
    }

    pub fn has_nan(self) -> bool {
        self.nan != 0
    }

    pub fn has_numbers(self) -> bool {
        self.low <= self.high
    }

    /// Whether it has one number, NaN aside.
    pub fn is_point(self) -> bool {
        self.low.to_bits() == self.high.to_bits()
    }

    pub fn has_zero(self) -> bool {
        self.low <= 0.0 && 0.0 <= self.high
    }

    pub fn has_infinity(self) -> bool {
        self.has_numbers() && self.magnitude().is_infinite()
    }

    /// Whether it has numbers, and nothing but finite ones.
    #[inline(always)]
    pub fn is_finite(self) -> bool {
        !self.has_nan() && self.low.is_finite() && self.high.is_finite()
    }

    pub fn has_both_signs(self) -> bool {
        self.low.is_sign_negative() && self.high.is_sign_positive()
    }

    pub fn magnitude(self) -> f64 {
        self.low.abs().max(self.high.abs())
    }

    pub fn contains(self, value: f64) -> bool {
        match value.is_nan() {
            true => self.has_nan(),
            false => self.low.total_cmp(&value).is_le() && value.total_cmp(&self.high).is_le(),
        }
    }

    /// Rounding is monotonic, so the ends decide.
    #[inline(always)]
    pub fn rounded(self, dtype: DType) -> Self {
        Self { low: rounded(self.low, dtype), high: rounded(self.high, dtype), ..self }
    }

    /// Moves each finite end outwards by `margin` of it.
    #[inline(always)]
    pub fn widened(self, margin: impl Fn(f64) -> f64) -> Self {
        let moved =
            |end: f64, sign: f64| if end.is_finite() { end + sign * margin(end) } else { end };
        Self { low: moved(self.low, -1.0), high: moved(self.high, 1.0), ..self }
    }

    /// As [`widened`](Self::widened), but an error in the last places changes no sign but zero's.
    #[inline(always)]
    pub fn widened_to_zero(self, margin: impl Fn(f64) -> f64) -> Self {
        let mut wide = self.widened(margin);
        if self.low.is_sign_positive() && wide.low <= 0.0 {
            wide.low = if self.low == 0.0 { -0.0 } else { 0.0 };
        }
        if self.high.is_sign_negative() && wide.high >= 0.0 {
            wide.high = if self.high == 0.0 { 0.0 } else { -0.0 };
        }
        wide
    }

    /// With both zeros, if it has either.
    pub fn with_either_zero(self) -> Self {
        if self.has_zero() { self.hull(Self::ZEROS) } else { self }
    }

    /// With zero, if it has a subnormal number.
    pub fn flushed(self, dtype: DType) -> Self {
        let least = Format::of(dtype).least_normal;
        let subnormal = self.low < least && -least < self.high && self.magnitude() > 0.0;
        if subnormal { self.hull(Self::ZEROS) } else { self }
    }
}

impl std::fmt::Display for Interval {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let or_nan = if self.has_nan() { " or NaN" } else { "" };
        match self.has_numbers() {
            true => write!(f, "{:?} to {:?}{or_nan}", self.low, self.high),
            false => f.write_str("NaN"),
        }
    }
}
