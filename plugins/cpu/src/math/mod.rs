//! Functions of an f32 without a branch or a table, so that a loop over one vectorizes.
//!
//! Each polynomial is a minimax fit on the interval that its comment names, lowest power first.

#[cfg(test)]
mod tests;

use std::f32::consts::{LN_2, LOG2_E, LOG10_2, LOG10_E};
use std::f64::consts::FRAC_1_PI;

use crate::simd::Level;

/// Adding this rounds a small number to an integer, which the sum's low bits then hold.
const ROUNDER: f32 = (3 << 22) as f32;
const WIDE_ROUNDER: f64 = (3u64 << 51) as f64;
/// ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
const LN_2_HIGH: f32 = 22713.0 / 32768.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

#[inline(always)]
fn polynomial<L: Level, const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = L::mul_add(sum, x, coefficients[power]);
    }
    sum
}

/// By even and odd powers, which do not wait for each other.
#[inline(always)]
fn polynomial_in_halves<L: Level>(x: f32, [a, b, c, d, e, f, g, h]: [f32; 8]) -> f32 {
    L::mul_add(polynomial::<L, _>(x * x, [b, d, f, h]), x, polynomial::<L, _>(x * x, [a, c, e, g]))
}

/// Unlike `f32::min`, these two keep a NaN, and are one instruction.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if limit < x { limit } else { x }
}

#[inline(always)]
fn at_least(x: f32, limit: f32) -> f32 {
    if limit > x { limit } else { x }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

/// The `n` and `r` with `x = n ln 2 + r`, where `n` is the integer that suits `near`.
#[inline(always)]
fn reduce_by_ln_2<L: Level>(x: f32, near: f32) -> (i32, f32) {
    let shifted = L::mul_add(near, LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = L::mul_add(n, -LN_2_LOW, L::mul_add(n, -LN_2_HIGH, x));
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, r)
}

/// `exp(r)` for `|r| <= ln 2 / 2`, times a constant power of two, which costs nothing.
#[inline(always)]
fn exp_near_zero<L: Level>(r: f32, scale: f32) -> f32 {
    let series = [1.0, 1.0, 0.49999997, 0.16666546, 0.041667435, 0.008366265, 0.0013870675];
    polynomial::<L, _>(r, series.map(|coefficient| coefficient * scale))
}

/// `x * 2^n` in two steps, since `2^n` alone may overflow or be subnormal.
#[inline(always)]
fn scale(x: f32, n: i32) -> f32 {
    // The sum of both factors' biased exponents. Splitting that takes the fewest registers.
    let exponents = n.wrapping_add(2 * 127);
    let first = exponents >> 1 << 23;
    x * f32::from_bits(first as u32) * f32::from_bits((exponents << 23).wrapping_sub(first) as u32)
}

#[inline(always)]
pub(crate) fn exp<L: Level>(x: f32) -> f32 {
    // A product that underflows is very slow on some processors, and masks hold many a -inf.
    let vanishes = x < -104.0;
    let x = if vanishes { 0.0 } else { at_most(x, 89.0) };
    let (n, r) = reduce_by_ln_2::<L>(x, x);
    if vanishes { 0.0 } else { scale(exp_near_zero::<L>(r, 1.0), n) }
}

/// [`exp`] for an `x` that is not above 0, and so needs no second step to scale.
#[inline(always)]
pub(crate) fn exp_of_negative<L: Level>(x: f32) -> f32 {
    let (n, r) = reduce_by_ln_2::<L>(x, x);
    let result = exp_near_zero::<L>(r, power_of_two(-64)) * power_of_two(n.wrapping_add(64));
    if x < -104.0 { 0.0 } else { result }
}

/// `exp(x) - 1` for `x` in -20..89. It may lose the last bit of a subnormal, and the sign of 0.
#[inline(always)]
fn expm1_in_range<L: Level>(x: f32) -> f32 {
    let (n, r) = reduce_by_ln_2::<L>(x, x);
    // (expm1(r) - r) / r² for |r| <= ln 2 / 2.
    let tail = [0.5, 0.16666666, 0.041666493, 0.008333544, 0.0013932334, 0.00019763362];
    let near_zero = L::mul_add(r * r, polynomial::<L, _>(r, tail), r);
    let half_scale = power_of_two(n.wrapping_sub(1));
    2.0 * L::mul_add(half_scale, near_zero, half_scale - 0.5)
}

#[inline(always)]
pub(crate) fn expm1<L: Level>(x: f32) -> f32 {
    let result = expm1_in_range::<L>(at_least(at_most(x, 89.0), -20.0));
    if x.abs() < 1e-8 { x } else { result }
}

#[inline(always)]
pub(crate) fn tanh<L: Level>(x: f32) -> f32 {
    let grown = expm1_in_range::<L>(2.0 * at_most(x.abs(), 10.0));
    (grown / (grown + 2.0)).copysign(x)
}

/// The `k` and `ln m` with `x = 2^k m` and `m` near 1. Where the logarithm is not finite, the
/// second is that logarithm.
#[inline(always)]
fn split_logarithm<L: Level>(x: f32) -> (f32, f32) {
    const LEAST_MANTISSA: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = (if subnormal { x * power_of_two(23) } else { x }).to_bits();
    let k = bits.wrapping_sub(LEAST_MANTISSA) as i32 >> 23;
    let f = f32::from_bits(bits.wrapping_sub((k << 23) as u32)) - 1.0;
    // (log1p(f) - f) / f² for 1 + f within a factor √2 of 1.
    let tail = [
        -0.49999988,
        0.33333325,
        -0.25001603,
        0.20002007,
        -0.16608667,
        0.14180936,
        -0.13245289,
        0.12910962,
        -0.07624563,
    ];
    let near_one = L::mul_add(f * f, polynomial::<L, _>(f, tail), f);
    let special = if x == 0.0 { f32::NEG_INFINITY } else { x };
    let special = if x < 0.0 { f32::NAN } else { special };
    let finite = (x > 0.0) & (x < f32::INFINITY);
    ((if subnormal { k - 23 } else { k }) as f32, if finite { near_one } else { special })
}

#[inline(always)]
pub(crate) fn log<L: Level>(x: f32) -> f32 {
    let (k, rest) = split_logarithm::<L>(x);
    L::mul_add(k, LN_2_HIGH, L::mul_add(k, LN_2_LOW, rest))
}

#[inline(always)]
pub(crate) fn log2<L: Level>(x: f32) -> f32 {
    let (k, rest) = split_logarithm::<L>(x);
    L::mul_add(rest, LOG2_E, k)
}

#[inline(always)]
pub(crate) fn log10<L: Level>(x: f32) -> f32 {
    const HIGH: f32 = f32::from_bits(LOG10_2.to_bits() & !0xff);
    const LOW: f32 = (std::f64::consts::LOG10_2 - HIGH as f64) as f32;
    let (k, rest) = split_logarithm::<L>(x);
    L::mul_add(k, HIGH, L::mul_add(rest, LOG10_E, k * LOW))
}

#[inline(always)]
pub(crate) fn log1p<L: Level>(x: f32) -> f32 {
    let sum = 1.0 + x;
    let (k, rest) = split_logarithm::<L>(sum);
    // What rounding the sum lost, times the slope of the logarithm.
    let lost = if (sum > 0.0) & (sum < 1e9) { (x - (sum - 1.0)) / sum } else { 0.0 };
    let result = L::mul_add(k, LN_2_HIGH, L::mul_add(k, LN_2_LOW, lost) + rest);
    if sum == 1.0 { x } else { result }
}

/// The first half of `erf(x)`: `-log2(erfc(|x|))`, with the sign of `x`. The processor overlaps
/// more of two loops with short chains of operations than of one with a long chain.
#[inline(always)]
pub(crate) fn erf_exponent<L: Level>(x: f32) -> f32 {
    let a = at_most(x.abs(), 4.0);
    // -log2(erfc(a)) / a, for a <= 4.
    let slope = [
        1.6279072,
        0.9184386,
        0.14838225,
        -0.028076714,
        0.0006474275,
        0.0015063153,
        -0.00042789764,
        4.0011648e-5,
    ];
    a.copysign(x) * polynomial::<L, _>(a, slope)
}

/// The second half of `erf(x)`.
#[inline(always)]
pub(crate) fn erf_from_exponent<L: Level>(exponent: f32) -> f32 {
    // The low bits of this hold `n + 127`, for the `n` and `r` with `erfc(|x|) = 2^(n + r)`.
    let shifted = (ROUNDER + 127.0) - exponent.abs();
    let r = ((ROUNDER + 127.0) - shifted) - exponent.abs();
    let scale = f32::from_bits(shifted.to_bits() << 23);
    // (2^r - 1) / r for |r| <= ½. Without the 1, nothing cancels where erf is small.
    let series = [LN_2, 0.24022649, 0.055503674, 0.009618307, 0.001338739, 0.00015383655];
    L::mul_add(-(scale * r), polynomial::<L, _>(r, series), 1.0 - scale).copysign(exponent)
}

#[inline(always)]
pub(crate) fn erfc<L: Level>(x: f32) -> f32 {
    const LIMIT: f32 = 10.1;
    let a = at_most(x.abs(), LIMIT);
    // The low bits of this hold `n + 64`, for the `n` and `r` with `-a² = n ln 2 + r`.
    let shifted = L::mul_add(a * a, -LOG2_E, ROUNDER + 64.0);
    let n = shifted - (ROUNDER + 64.0);
    // The exponential magnifies any rounding of the square, so that must never be rounded alone.
    let r = if L::FUSES {
        L::mul_add(-a, a, n * -LN_2_HIGH)
    } else {
        let short = f32::from_bits(a.to_bits() & !0xfff);
        (n * -LN_2_HIGH - short * short) + (short - a) * (short + a)
    };
    // exp(r) for |r| <= ln 2 / 2, a little less closely than elsewhere.
    let series = [1.0, 0.9999997, 0.49999148, 0.16667649, 0.0418982, 0.00828965];
    let near_zero = polynomial::<L, _>(L::mul_add(n, -LN_2_LOW, r), series);
    let gaussian = f32::from_bits(near_zero.to_bits().wrapping_add(shifted.to_bits() << 23));
    // erfc(a) exp(a²) / u, in u, for a <= 10.1.
    let scaled = [
        0.18815647,
        0.18616383,
        0.1938468,
        0.080770314,
        0.33923754,
        -0.2661377,
        0.40305242,
        -0.12508966,
    ];
    let u = 3.0 / (a + 3.0);
    let scaled = polynomial_in_halves::<L>(u, scaled.map(|c| c * power_of_two(-64)));
    // As in `exp`, no product is left to underflow.
    let tail = scaled * u * if a == LIMIT { 0.0 } else { gaussian };
    if x < 0.0 { 2.0 - tail } else { tail }
}

/// Computed in f64, so that a power which an f32 can hold comes out exact.
#[inline(always)]
pub(crate) fn pow<L: Level>(x: f32, y: f32) -> f32 {
    use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};
    let mul_add = |a: f64, b: f64, c: f64| if L::FUSES { a.mul_add(b, c) } else { a * b + c };
    let magnitude = f64::from(x.abs());
    let k = ((magnitude.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) >> 32) as i32) >> 20;
    let m = f64::from_bits(magnitude.to_bits().wrapping_sub((k as u64) << 52));
    // ln m = 2 atanh s, by its Taylor series.
    let s = (m - 1.0) / (m + 1.0);
    let mut series = 0.0;
    for odd in [11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = mul_add(series, s * s, 2.0 * LOG2_E / odd);
    }
    let logarithm = if x.is_finite() { mul_add(s, series, k.into()) } else { magnitude };
    let logarithm = if x == 0.0 { f64::NEG_INFINITY } else { logarithm };
    let exponent = (logarithm * f64::from(y)).clamp(-200.0, 200.0);
    let shifted = exponent + WIDE_ROUNDER;
    let (r, mut power) = ((exponent - (shifted - WIDE_ROUNDER)) * LN_2, 0.0);
    for factorial in [40320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        power = mul_add(power, r, 1.0 / factorial);
    }
    let power = (power * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)) as f32;
    let power =
        if (y == 0.0) | (magnitude == 1.0) & ((x == 1.0) | !y.is_nan()) { 1.0 } else { power };
    let (whole, even) = (y.trunc() == y, (0.5 * y).trunc() == 0.5 * y);
    let power = if whole & !even { power.copysign(x) } else { power };
    if !whole & (x < 0.0) & x.is_finite() { f32::NAN } else { power }
}

/// The magnitude up to which [`sin`] and [`cos`] are accurate.
pub(crate) const LARGEST_ANGLE: f32 = 1e6;

/// `sin(x + phase π)`, for a phase of 0 or ½.
#[inline(always)]
fn wave<L: Level>(x: f32, phase: f64) -> f32 {
    /// π in two parts. The first is short enough for its product with `turns` to be exact.
    const PI_HIGH: f64 = f64::from_bits(std::f64::consts::PI.to_bits() & !0x3f_ffff);
    const PI_LOW: f64 = (std::f64::consts::PI - PI_HIGH) + 1.2246467991473532e-16;
    let shifted = f64::from(x) * FRAC_1_PI + phase + WIDE_ROUNDER;
    let turns = shifted - WIDE_ROUNDER - phase;
    let r = (f64::from(x) - turns * PI_HIGH - turns * PI_LOW) as f32;
    // (sin(r) - r) / r³, in r², for |r| <= π / 2.
    let tail = [-0.16666667, 0.0083333505, -0.00019843093, 2.762705e-6, -2.5502596e-8];
    let sine = r * L::mul_add(r * r, polynomial::<L, _>(r * r, tail), 1.0);
    f32::from_bits(sine.to_bits() ^ (shifted.to_bits() as u32) << 31)
}

#[inline(always)]
pub(crate) fn sin<L: Level>(x: f32) -> f32 {
    wave::<L>(x, 0.0).clamp(-1.0, 1.0)
}

#[inline(always)]
pub(crate) fn cos<L: Level>(x: f32) -> f32 {
    if x.abs() < 1e-4 { 1.0 } else { wave::<L>(x, 0.5).clamp(-1.0, 1.0) }
}
