//! The error bounds of single floating-point instructions.
//!
//! A result holds both the exact value and the rounded one. So it allows for a fused multiply-add,
//! for extra precision, and for an intermediate that underflows or overflows in one of them only.

use std::f64::consts::PI;

use opdock_driver::reference::arithmetic::on_floats;
use opdock_plugin::DType;
use opdock_plugin::program::Opcode::{self, *};

use super::{Estimate, Format, Interval};
use crate::check::case::Call;
use crate::{Bound, Operator};

/// What the looser bounds are, for the certificate.
pub const REDUCED_PRECISION: &str = "Every operand and result of an arithmetic instruction, \
    and every term of a sum, may be off by 2^-8 of itself in f32 and by 2^-20 in f64. A function \
    other than sqrt, exp and pow may be off by that much in absolute terms too. Movement and \
    integers stay exact.";

/// A kernel with a formula of its own may be off by this many ULP in each inexact step.
const ULPS_PER_STEP: f64 = 2.0;

/// What a driver is allowed.
#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub freedom: Freedom,
    pub reduced_precision: bool,
    pub flushes_subnormals: bool,
    /// Every product of a program is rounded.
    pub never_contracts: bool,
    /// A kernel may round what it computes for a product to f16 or bf16, at a scale of its own.
    pub rounds_factors: bool,
    /// A kernel may keep a value wider than the dtype in which its definition stores it.
    pub keeps_width: bool,
}

/// How closely a kernel must follow the definition of its operator.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freedom {
    /// The header specifies each step.
    #[default]
    None,
    /// It may rearrange a formula of several steps, and give either zero.
    Formula,
    /// It may also round where the definition's sums are exact.
    Algorithm,
}

/// The header's bound for a function.
#[inline(always)]
fn ulps(opcode: Opcode) -> Option<f64> {
    match opcode {
        Sqrt | Exp | Expm1 | Log | Log1p | Log2 | Log10 => Some(3.0),
        Sin | Cos => Some(4.0),
        Tan | Tanh => Some(5.0),
        Atan2 => Some(6.0),
        Pow | Erf | Erfc | Lgamma => Some(16.0),
        _ => None,
    }
}

/// Whether the instruction rounds a float.
#[inline(always)]
pub(super) fn rounds(opcode: Opcode) -> bool {
    matches!(opcode, Add | Sub | Mul | Div) || ulps(opcode).is_some()
}

impl Rules {
    /// What a call's operator allows, whatever the driver declares.
    pub fn of(call: &Call) -> Self {
        let bound = match call {
            Call::Kernel { op, .. } if !op.starts_with("core::") => {
                Some(Operator::named(op).map_or(Bound::Sums, Operator::bound))
            }
            _ => None,
        };
        let freedom = match bound {
            None => Freedom::None,
            Some(Bound::Exact | Bound::Propagated) => Freedom::Formula,
            Some(_) => Freedom::Algorithm,
        };
        let (rounds_factors, keeps_width) =
            (bound == Some(Bound::RoundedFactors), bound.is_some_and(|it| it != Bound::Exact));
        Self { freedom, rounds_factors, keeps_width, ..Self::default() }
    }

    /// As a tensor of that dtype holds a value, or as a kernel may that never stores it.
    #[inline(always)]
    pub(super) fn stored(self, value: Estimate, dtype: DType) -> Estimate {
        let stored = value.stored(dtype);
        match self.keeps_width && dtype.is_float() {
            true => Estimate { allowed: stored.allowed.hull(value.allowed), ..stored },
            false => stored,
        }
    }

    /// The relative error that reduced precision adds.
    pub(super) fn slack(self, dtype: DType) -> f64 {
        match (self.reduced_precision, dtype) {
            (false, _) => 0.0,
            (true, DType::F64) => 1.0 / f64::from(1 << 20),
            (true, _) => 1.0 / 256.0,
        }
    }

    #[inline(always)]
    pub(super) fn flushed(self, values: Interval, dtype: DType) -> Interval {
        if self.flushes_subnormals { values.flushed(dtype) } else { values }
    }

    #[inline(always)]
    pub(super) fn loosened(self, values: Interval, dtype: DType) -> Interval {
        match self.reduced_precision && values.magnitude() > 0.0 {
            true => values.widened_to_zero(|end| end.abs() * self.slack(dtype)),
            false => values,
        }
    }

    /// What a product may take in place of a computed factor that the definition stores in `dtype`.
    /// A kernel that scales the factor after rounding it, and not before, rounds at other places.
    #[inline(always)]
    pub(super) fn as_factor(self, value: Estimate, dtype: DType) -> Estimate {
        if !self.rounds_factors || !matches!(dtype, DType::F16 | DType::BF16) {
            return value;
        }
        let (format, values) = (Format::of(dtype), value.allowed);
        let allowed = match values.magnitude() {
            0.0 => values,
            // It overflows in one kernel, and not in another.
            most if values.has_numbers() && most > format.greatest => Interval::ANY,
            _ => values.widened_to_zero(|end| ULPS_PER_STEP * format.ulp(end)),
        };
        Estimate { allowed, ..value }
    }

    /// The results of an instruction in f32 or f64. One with a single operand gets it twice.
    /// `fusable` tells that a sum may take a product in unrounded.
    ///
    /// The suite's time goes here. Inlined with a constant opcode, little of it is left.
    #[inline(always)]
    pub(super) fn apply(
        self,
        opcode: Opcode,
        dtype: DType,
        operands: [Interval; 2],
        fusable: bool,
    ) -> Interval {
        let [a, b] = operands;
        let (a, b) = match opcode {
            Floor | Ceil | Trunc | Round | Rem => (a.rounded(dtype), b.rounded(dtype)),
            _ if rounds(opcode) => (self.loosened(a, dtype), self.loosened(b, dtype)),
            _ => (a, b),
        };
        let exact = image(opcode, a, b);
        if !rounds(opcode) || !exact.has_numbers() {
            return self.flushed(exact, dtype);
        }
        let format = Format::of(dtype);
        let bounded = match ulps(opcode) {
            Some(ulps) => self.function(opcode, dtype, exact, ulps),
            None => {
                let points = a.is_point() && b.is_point();
                let inexact = || !points || is_inexact(opcode, dtype, a.low, b.low, exact.low);
                let margin = match self.freedom {
                    Freedom::None => f64::from(fusable && opcode == Mul && dtype == DType::F64),
                    _ => ULPS_PER_STEP,
                };
                if margin > 0.0 && exact.magnitude() > 0.0 && inexact() {
                    // A result that overflowed here may be finite when it is not rounded.
                    let mut finite = exact;
                    (finite.low, finite.high) = (exact.low.min(f64::MAX), exact.high.max(f64::MIN));
                    let overflowed = !a.has_infinity() && !b.has_infinity() && opcode != Div;
                    let exact = if overflowed { finite } else { exact };
                    exact.widened_to_zero(|end| margin * format.ulp(end))
                } else if dtype == DType::F32 && !points && exact.magnitude() > 0.0 {
                    // Rounding to f64 on the way may have broken a tie that a fused step sees.
                    exact.widened_to_zero(|end| end.abs() * f64::EPSILON)
                } else if margin > 0.0 && inexact() {
                    exact.widened(|end| margin * format.ulp(end))
                } else {
                    exact
                }
            }
        };
        let bounded = self.loosened(bounded, dtype);
        self.flushed(bounded.hull(bounded.rounded(dtype)), dtype)
    }

    fn function(self, opcode: Opcode, dtype: DType, exact: Interval, ulps: f64) -> Interval {
        // In f64, the reference has an error of its own.
        let ulps = if dtype == DType::F64 { ulps + (ulps / 4.0).ceil() } else { ulps };
        let format = Format::of(dtype);
        let bounded = match opcode {
            Lgamma => exact.widened(|end| ulps * format.ulp(end.abs().max(16.0))),
            Sqrt if exact.magnitude() == 0.0 => exact,
            _ => exact.widened_to_zero(|end| ulps * format.ulp(end)),
        };
        match opcode {
            Sqrt | Exp | Pow => bounded,
            _ if self.reduced_precision => bounded.widened(|_| self.slack(dtype)),
            _ => bounded,
        }
    }
}

/// Whether `result`, computed in f64, is not the exact one or does not fit `dtype`.
#[inline(always)]
fn is_inexact(opcode: Opcode, dtype: DType, a: f64, b: f64, result: f64) -> bool {
    if !a.is_finite() || !b.is_finite() || a == 0.0 || b == 0.0 {
        return false;
    }
    // A residual is not to be trusted near underflow.
    let tiny = result.abs().min(a.abs()) < 1e-290;
    let lost = match opcode {
        Mul => tiny || a.mul_add(b, -result) != 0.0,
        Div => tiny || result.mul_add(b, -a) != 0.0,
        Add => result - a != b || result - b != a,
        _ => a - result != b || result + b != a,
    };
    lost || (dtype == DType::F32 && f64::from(result as f32) != result)
}

/// The values of an instruction over two intervals, with no rounding but that of f64.
#[inline(always)]
fn image(opcode: Opcode, a: Interval, b: Interval) -> Interval {
    // The commonest cases, in which it is known which corners are the ends.
    match opcode {
        _ if !a.is_finite() || !b.is_finite() => {}
        Add => return Interval::between(a.low + b.low, a.high + b.high),
        Sub => return Interval::between(a.low - b.high, a.high - b.low),
        _ => {}
    }
    let at = |a, b| Interval::point(on_floats(opcode, a, b));
    let nan = a.has_nan() || b.has_nan();
    // Of all instructions only `pow` makes a number of NaN.
    let from_nan = match opcode {
        _ if !nan => Interval::EMPTY,
        Pow if b.has_zero() || a.contains(1.0) => Interval::NAN.with(1.0),
        _ => Interval::NAN,
    };
    if !a.has_numbers() || !b.has_numbers() {
        return from_nan;
    }
    let mut values = at(a.low, b.low);
    if !a.is_point() || !b.is_point() {
        values = values.hull(at(a.high, b.high));
        if opcode.arity() == 2 && !a.is_point() && !b.is_point() {
            values = values.hull(at(a.low, b.high)).hull(at(a.high, b.low));
        }
        values = between_corners(opcode, a, b, values);
    }
    if matches!(opcode, Min | Max) && a.has_zero() && b.has_zero() {
        values = values.with_either_zero();
    }
    values.hull(from_nan)
}

/// Adds what an instruction does within the intervals to what it does at their ends.
#[inline(always)]
fn between_corners(opcode: Opcode, a: Interval, b: Interval, corners: Interval) -> Interval {
    let width = a.high - a.low;
    let monotonic = match opcode {
        Add | Sub | Neg | Min | Max | Floor | Ceil | Trunc | Round => return corners,
        Abs => return if a.has_both_signs() { corners.with(0.0) } else { corners },
        // The second derivative is at most 1.
        Sin | Cos if width < 8.0 => return corners.widened(|_| width * width / 8.0),
        Sin | Cos if a.has_infinity() => return Interval::between(-1.0, 1.0).hull(Interval::NAN),
        Sin | Cos => return Interval::between(-1.0, 1.0),
        Atan2 if (a.has_both_signs() && b.low <= 0.0) || (a.has_zero() && b.has_zero()) => {
            return Interval::between(-PI, PI);
        }
        // It is convex, with its least value at 1.4616.
        Lgamma if a.low > 0.0 && a.low < 1.47 && a.high > 1.46 => return corners.with(-0.1215),
        Lgamma => a.low > 0.0,
        Mul => !(a.has_zero() && b.has_infinity() || a.has_infinity() && b.has_zero()),
        Div => !(b.has_both_signs() || a.has_zero() && b.has_zero()),
        Tan => width < 1.0 && a.low.tan() <= a.high.tan(),
        Pow => a.low > 0.0 || (b.is_point() && !a.has_both_signs()),
        Rem => false,
        _ => true,
    };
    let leaves_domain = corners.has_nan() && (corners.has_numbers() || opcode.arity() == 2);
    if monotonic && !leaves_domain { corners } else { Interval::ANY }
}
