//! The derivatives of the gamma function's logarithm, and Hurwitz's zeta function behind them.

use std::f64::consts::{PI, TAU};

use super::series::{by_type, log_less_linear, parity, polynomial};
use crate::ops::Table;
use crate::ops::pointwise::Entry;
use crate::ops::pointwise::Typing::Float;
use crate::ops::program::Expr;

/// The Bernoulli numbers B₂, B₄ and so on.
const BERNOULLI: [f64; 10] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
    43867.0 / 798.0,
    -174611.0 / 330.0,
];

/// From here on, Stirling's series is as accurate as any type.
const STIRLING_FROM: f64 = 10.0;

pub(super) fn define(table: &mut Table) {
    Entry::unary("digamma", Float, |[x], _| digamma(x))
        .means("Gives the derivative of the gamma function's logarithm at each element.")
        .enter(table);
    Entry::binary("special_zeta", Float, |[s, q], _| zeta(s, q, 1.0))
        .with_numbers("special_zeta.other_scalar", &["other"])
        .with_numbers("special_zeta.self_scalar", &["self"])
        .means("Gives Hurwitz's zeta function: the sum of (other + k) to the power of -self, over k from 0.")
        .enter(table);
}

/// Each Bernoulli number that the type needs, with its index. An asymptotic series in them is
/// accurate once its argument has been raised by their count.
fn bernoulli(x: Expr<'_>) -> impl ExactSizeIterator<Item = (f64, f64)> + use<> {
    (0..by_type(x, 5, BERNOULLI.len())).map(|k| (BERNOULLI[k], 2.0 * (k + 1) as f64))
}

pub(super) fn digamma(x: Expr<'_>) -> Expr<'_> {
    let positive = x.lt(0).select(1.0 - x, x);
    let terms = Vec::from_iter(bernoulli(x).map(|(number, index)| number / index));
    let shift = terms.len() as i64;
    let inverse = 1.0 / (positive + shift);
    let square = inverse * inverse;
    let far = (positive + shift).log() - 0.5 * inverse - square * polynomial(square, &terms);
    // Adding 0 would clear the sign of -0.
    let value = (1..shift).rfold(far, |sum, k| sum - 1.0 / (positive + k)) - 1.0 / positive;
    let offset = x - x.round();
    x.lt(0).select(offset.eq(0).select(f64::NAN, value - PI / (PI * offset).tan()), value)
}

/// The derivative of order `n` of the digamma function.
pub(in crate::ops) fn polygamma(n: i64, x: Expr<'_>) -> Expr<'_> {
    if n == 0 {
        return digamma(x);
    }
    // It is `n! zeta(n + 1, x)`, whose factors leave the range long before their product does. So
    // the factorial goes into the terms, as its root: exactly, while an f64 holds it.
    let (order, power) = (n as f64, n as f64 + 1.0);
    let (root, rest) = if n <= 20 {
        let factorial = (1..=n).product::<i64>() as f64;
        let root = (factorial.log2() / power).round().exp2();
        (root, factorial / root.powf(power))
    } else {
        let term = |(k, number): (i32, f64)| {
            number / f64::from(2 * k * (2 * k - 1)) / order.powi(2 * k - 1)
        };
        let correction: f64 = (1..).zip(BERNOULLI).map(term).sum();
        (order * ((0.5 * (TAU / order).ln() - order + correction) / power).exp(), 1.0)
    };
    zeta(x.like(power), x, root) * if n % 2 == 1 { rest } else { -rest }
}

/// `zeta(s, q)` times `scale` to the power of `s`.
fn zeta<'g>(s: Expr<'g>, q: Expr<'g>, scale: f64) -> Expr<'g> {
    let sum = |q| euler_maclaurin(s, q, scale);
    let (negative, sign) = (q.lt(0), parity(s));
    let right = sum(negative.select(q - q.floor(), q));
    // The terms left of zero are a sum from the nearest of them, less one from beyond the farthest.
    let both = right + sign * sum(q.ceil() - q) - sign * sum(1.0 - q);
    let value = negative.select(s.eq(s.floor()).select(both, f64::NAN), right);
    let is_pole = s.eq(1) | (q.le(0) & q.eq(q.floor()));
    s.ge(1).select(is_pole.select(f64::INFINITY, value), f64::NAN)
}

/// As [`zeta`], for a positive `q`: a few terms, and the others from their integral.
fn euler_maclaurin<'g>(s: Expr<'g>, q: Expr<'g>, scale: f64) -> Expr<'g> {
    let shift = bernoulli(q).len() as i64;
    let (start, inverse) = (q + shift, 1.0 / (q + shift));
    let lead = (start / scale).pow(1.0 - s) * scale;
    let mut sum = lead / (s - 1.0) + 0.5 * lead * inverse;
    let mut term = 0.5 * lead * inverse * (s * inverse);
    for (number, index) in bernoulli(q) {
        sum = sum + number * term;
        let next = ((index + 1.0) * (index + 2.0)).recip();
        term = term * next * ((s + (index - 1.0)) * inverse) * ((s + index) * inverse);
    }
    (0..shift).rfold(sum, |sum, k| sum + ((q + k) / scale).pow(-s))
}

/// `log(x^k e^-x / k!)`, the logarithm of Poisson's mass, for any `k` from 0. For a large `k` its
/// three terms would cancel, so Stirling's series takes their place.
pub(in crate::ops) fn log_poisson<'g>(k: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
    let terms = Vec::from_iter(bernoulli(k).map(|(number, index)| number / index / (index - 1.0)));
    let correction = polynomial(1.0 / (k * k), &terms) / k;
    let large = k * log_less_linear(x / k, (x - k) / k) - 0.5 * (TAU * k).log() - correction;
    k.ge(STIRLING_FROM).select(large, k * x.log() - x - (k + 1.0).lgamma())
}
