//! The regularized incomplete gamma functions `P(a, x)` and `Q = 1 - P`, and how a gamma variate
//! moves with `a`.
//!
//! The three methods are those of Gil, Segura and Temme, "Efficient and accurate algorithms for the
//! computation and inversion of the incomplete gamma function ratios" (2012). Each also carries its
//! derivative by `a`, which a program drops unless it is used.

use std::f64::consts::TAU;

use opdock_base::promote::DTypes;

use super::coefficients::LGAMMA_RATIO;
use super::gamma::{digamma, log_poisson};
use super::series::{by_type, chebyshev, log_less_linear};
use crate::ops::Table;
use crate::ops::pointwise::Entry;
use crate::ops::pointwise::Typing::Promoted;
use crate::ops::program::Expr;

/// From this `a` on, the uniform expansion is as accurate as any type.
const UNIFORM_FROM: f64 = 12.0;
/// Below this `x`, the continued fraction converges too slowly.
const FRACTION_FROM: f64 = 1.25;

pub(super) fn define(table: &mut Table) {
    let gradient = "_standard_gamma_grad(Tensor self, Tensor output) -> Tensor";
    let entries = [
        Entry::binary("igamma", Promoted, |[a, x], _| Ratios::at(a, x).lower).means(
            "Gives the regularized lower incomplete gamma function, of shape self, at other.",
        ),
        Entry::binary("igammac", Promoted, |[a, x], _| Ratios::at(a, x).upper)
            .means("Computes 1 - igamma(self, other), accurately where that is small."),
        Entry::new(gradient, Promoted, |[a, x], _| Ratios::at(a, x).drift).means(
            "Gives the derivative of the gamma variate output by its shape self, at a fixed quantile.",
        ),
    ];
    entries.into_iter().for_each(|entry| entry.on(DTypes::FLOATS).enter(table));
}

#[derive(Clone, Copy)]
struct Ratios<'g> {
    lower: Expr<'g>,
    upper: Expr<'g>,
    /// The derivative of `x` by `a` that keeps the other two as they are.
    drift: Expr<'g>,
}

impl<'g> Ratios<'g> {
    fn at(a: Expr<'g>, x: Expr<'g>) -> Self {
        let mass = log_poisson(a, x).exp();
        let exponent = log_less_linear(x / a, (x - a) / a);
        let (zero, one, nan) = (x.like(0), x.like(1), x.like(f64::NAN));
        let (a_endless, x_endless) = (a.eq(f64::INFINITY), x.eq(f64::INFINITY));
        let undefined = !(a.ge(0) & x.ge(0)) | (a.eq(0) & x.eq(0)) | (a_endless & x_endless);
        Self::by_fraction(a, x, mass)
            .unless(x.lt(a.max(FRACTION_FROM)), Self::by_series(a, x, mass))
            .unless(a.ge(UNIFORM_FROM) & exponent.ge(-0.5), Self::uniformly(a, x, exponent))
            .unless(x.eq(0) | a_endless, Self { lower: zero, upper: one, drift: zero })
            .unless(a.eq(0) | x_endless, Self { lower: one, upper: zero, drift: nan })
            .unless(undefined, Self { lower: nan, upper: nan, drift: nan })
    }

    fn unless(self, condition: Expr<'g>, other: Self) -> Self {
        Self {
            lower: condition.select(other.lower, self.lower),
            upper: condition.select(other.upper, self.upper),
            drift: condition.select(other.drift, self.drift),
        }
    }

    /// The power series of `P`, for `x` below `a`.
    fn by_series(a: Expr<'g>, x: Expr<'g>, mass: Expr<'g>) -> Self {
        let (mut sum, mut slope) = (x.like(1), x.like(0));
        for k in (1..=by_type(x, 26_i64, 44)).rev() {
            let inverse = 1.0 / (a + k);
            (sum, slope) = (1.0 + x * inverse * sum, x * inverse * (slope - sum * inverse));
        }
        let lower = mass * sum;
        let drift = x / a * (sum * (digamma(a + 1.0) - x.log()) - slope);
        Self { lower, upper: a.lt(1).select(upper_of_small_shape(a, x), 1.0 - lower), drift }
    }

    /// Legendre's continued fraction for `Q`, for `x` above `a`.
    fn by_fraction(a: Expr<'g>, x: Expr<'g>, mass: Expr<'g>) -> Self {
        let (depth, excess) = (by_type(x, 20_i64, 80), x - a);
        let (mut fraction, mut slope) = (excess + (2 * depth + 1), x.like(-1));
        for k in (1..=depth).rev() {
            let quotient = (a - k) / fraction;
            slope = (1.0 - quotient * slope) / fraction * k - 1.0;
            fraction = excess + (2 * k - 1) + quotient * k;
        }
        let upper = mass * a / fraction;
        let drift = x / fraction * (x.log() - digamma(a) - slope / fraction);
        Self { lower: 1.0 - upper, upper, drift }
    }

    /// Temme's expansion around the normal distribution, in `eta`, where `exponent = -eta² / 2`.
    fn uniformly(a: Expr<'g>, x: Expr<'g>, exponent: Expr<'g>) -> Self {
        let magnitude = (-2.0 * exponent).sqrt();
        let (eta, inverse) = (x.lt(a).select(-magnitude, magnitude), 1.0 / a);
        // The coefficient of each power of `eta` follows from that of the next but one.
        let zero = x.like(0);
        let (mut sum, mut slope, mut later) = (zero, zero, [(zero, zero); 2]);
        for (power, &leading) in temme(by_type(x, 14, 28))[1..].iter().enumerate().rev() {
            let (factor, (value, derivative)) = (inverse * (power + 2) as f64, later[1]);
            let own = (factor * value + leading, factor * (derivative - value * inverse));
            (sum, slope, later) = (sum * eta + own.0, slope * eta + own.1, [own, later[0]]);
        }
        // The gamma function over Stirling's approximation of it, and its derivative.
        let stirling = 1.0 + later[1].0 * inverse;
        let growth = (later[1].1 - later[1].0 * inverse) * inverse;
        let rest = (a * exponent).exp() / (TAU * a).sqrt() * sum / stirling;
        let normal = eta * (0.5 * a).sqrt();
        let change =
            slope + sum * (exponent - 0.5 * inverse - growth / stirling) - 0.5 * eta * stirling;
        Self {
            lower: 0.5 * (-normal).erfc() - rest,
            upper: 0.5 * normal.erfc() + rest,
            drift: x * inverse * (1.0 + change),
        }
    }
}

/// `Q` for `a` below 1 and a small `x`, where `P` is too near 1 to subtract.
fn upper_of_small_shape<'g>(a: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
    let logarithm = a * (x.log() - chebyshev(a, LGAMMA_RATIO));
    let terms = 1..=by_type(x, 12_i64, 20);
    let sum = terms.rfold(x.like(0), |sum, k| (sum + 1.0 / (a + k)) * x * (-1.0 / k as f64));
    -logarithm.expm1() - logarithm.exp() * a * sum
}

/// The first Taylor coefficients of `eta / m`, where `eta² / 2 = m - log(1 + m)`.
fn temme(count: usize) -> Vec<f64> {
    // Those of `m` follow from `m m' = eta (1 + m)`.
    let mut m = vec![0.0, 1.0];
    for n in 2..=count {
        let products: f64 = (2..n).map(|j| j as f64 * m[j] * m[n + 1 - j]).sum();
        m.push((m[n - 1] - products) / (n + 1) as f64);
    }
    let mut reciprocal = vec![1.0];
    for n in 1..count {
        reciprocal.push(-(1..=n).map(|j| m[j + 1] * reciprocal[n - j]).sum::<f64>());
    }
    reciprocal
}
