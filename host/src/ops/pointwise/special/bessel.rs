//! Bessel functions of the orders 0 and 1: power series near zero, and fitted amplitudes beyond.

use std::f64::consts::{FRAC_2_PI, PI};

use super::coefficients::{HANKEL_P, HANKEL_Q, SCALED_I, SCALED_K};
use super::series::{by_type, chebyshev, polynomial};
use crate::ops::Table;
use crate::ops::pointwise::Entry;
use crate::ops::pointwise::Typing::Float;
use crate::ops::program::Expr;

/// The digamma function at 1, which is minus Euler's constant.
const DIGAMMA_OF_ONE: f64 = -0.577_215_664_901_532_9;

/// Where the power series end and the [coefficients](super::coefficients) begin.
const I_FITTED_FROM: f64 = 8.0;
const K_FITTED_FROM: f64 = 1.0;
const HANKEL_FROM: f64 = 4.0;

pub(super) fn define(table: &mut Table) {
    let i0 = "Gives the modified Bessel function of the first kind, of order 0.";
    let i1 = "Gives the modified Bessel function of the first kind, of order 1.";
    let of_x = |name: &str, expression: for<'g> fn([Expr<'g>; 1], _) -> Expr<'g>| {
        Entry::new(format!("{name}(Tensor x) -> Tensor").leak(), Float, expression)
    };
    let entries = [
        Entry::unary("i0", Float, |[x], _| modified_first(0, x).plain).means(i0),
        Entry::unary("special_i1", Float, |[x], _| modified_first(1, x).plain).means(i1),
        Entry::unary("special_modified_bessel_i0", Float, |[x], _| modified_first(0, x).plain)
            .means(i0),
        Entry::unary("special_modified_bessel_i1", Float, |[x], _| modified_first(1, x).plain)
            .means(i1),
        Entry::unary("special_i0e", Float, |[x], _| modified_first(0, x).scaled)
            .means("Computes exp(-|x|) * i0(x) for each element x, without overflow."),
        Entry::unary("special_i1e", Float, |[x], _| modified_first(1, x).scaled)
            .means("Computes exp(-|x|) * i1(x) for each element x, without overflow."),
        Entry::unary("special_modified_bessel_k0", Float, |[x], _| modified_second(0, x).plain)
            .means("Gives the modified Bessel function of the second kind, of order 0."),
        Entry::unary("special_modified_bessel_k1", Float, |[x], _| modified_second(1, x).plain)
            .means("Gives the modified Bessel function of the second kind, of order 1."),
        of_x("special_scaled_modified_bessel_k0", |[x], _| modified_second(0, x).scaled)
            .means("Computes exp(x) * k0(x) for each element x, without underflow."),
        of_x("special_scaled_modified_bessel_k1", |[x], _| modified_second(1, x).scaled)
            .means("Computes exp(x) * k1(x) for each element x, without underflow."),
        Entry::unary("special_bessel_j0", Float, |[x], _| first(0, x))
            .means("Gives the Bessel function of the first kind, of order 0."),
        Entry::unary("special_bessel_j1", Float, |[x], _| first(1, x))
            .means("Gives the Bessel function of the first kind, of order 1."),
        Entry::unary("special_bessel_y0", Float, |[x], _| second(0, x))
            .means("Gives the Bessel function of the second kind, of order 0."),
        Entry::unary("special_bessel_y1", Float, |[x], _| second(1, x))
            .means("Gives the Bessel function of the second kind, of order 1."),
        of_x("special_spherical_bessel_j0", |[x], _| {
            x.eq(0).select(1.0, x.abs().eq(f64::INFINITY).select(0.0, x.sin() / x))
        })
        .means("Computes sin(x) / x for each element x, which is 1 at zero."),
    ];
    entries.into_iter().for_each(|entry| entry.enter(table));
}

/// A modified function, with and without its exponential factor.
struct Modified<'g> {
    plain: Expr<'g>,
    scaled: Expr<'g>,
}

/// The power series of `I`, or with a `sign` of -1 that of `J`. The second value is what `K` is
/// but for its sign, or `Y` but for a factor.
fn series(order: usize, sign: f64, x: Expr<'_>, terms: usize) -> [Expr<'_>; 2] {
    let (mut plain, mut weighted) = (Vec::new(), Vec::new());
    let (mut coefficient, mut digammas) = (1.0, 2.0 * DIGAMMA_OF_ONE + order as f64);
    for k in 1..=terms {
        plain.push(coefficient);
        weighted.push(0.5 * coefficient * digammas);
        coefficient *= sign / (k * (k + order)) as f64;
        digammas += 1.0 / k as f64 + 1.0 / (k + order) as f64;
    }
    let half = 0.5 * x;
    let [plain, weighted] = [plain, weighted].map(|terms| polynomial(half * half, &terms));
    let logarithmic = half.log() * plain - weighted;
    match order {
        0 => [plain, logarithmic],
        _ => [half * plain, x.eq(0).select(sign * f64::INFINITY, half * logarithmic + sign / x)],
    }
}

/// A function of that order at `x`, from its value at `|x|`.
fn mirrored<'g>(order: usize, x: Expr<'g>, value: Expr<'g>) -> Expr<'g> {
    if order == 0 { value } else { x.lt(0).select(-value, value) }
}

fn modified_first(order: usize, x: Expr<'_>) -> Modified<'_> {
    let (a, is_near) = (x.abs(), x.abs().lt(I_FITTED_FROM));
    let [near, _] = series(order, 1.0, x, by_type(x, 15, 23));
    let far = mirrored(order, x, chebyshev(I_FITTED_FROM / a, SCALED_I[order]) / a.sqrt());
    // The result is finite a little longer than the whole exponential.
    let root = (0.5 * a).exp();
    Modified {
        plain: is_near.select(near, root * far * root),
        scaled: is_near.select(near * (-a).exp(), far),
    }
}

fn modified_second(order: usize, x: Expr<'_>) -> Modified<'_> {
    let [_, near] = series(order, 1.0, x, by_type(x, 6, 10));
    let (near, is_near) = (if order == 0 { -near } else { near }, x.lt(K_FITTED_FROM));
    let far = chebyshev(K_FITTED_FROM / x, SCALED_K[order]) / x.sqrt();
    Modified {
        plain: is_near.select(near, far * (-x).exp()),
        scaled: is_near.select(near * x.exp(), far),
    }
}

fn first(order: usize, x: Expr<'_>) -> Expr<'_> {
    let [near, _] = series(order, -1.0, x, by_type(x, 11, 17));
    x.abs().lt(HANKEL_FROM).select(near, mirrored(order, x, hankel(order, x.abs())[0]))
}

fn second(order: usize, x: Expr<'_>) -> Expr<'_> {
    let [_, near] = series(order, -1.0, x, by_type(x, 11, 17));
    x.lt(HANKEL_FROM).select(FRAC_2_PI * near, hankel(order, x)[1])
}

/// `J` and `Y` as waves. Their phase is shifted after the sine, since `x - π / 4` would round.
fn hankel(order: usize, x: Expr<'_>) -> [Expr<'_>; 2] {
    let u = (HANKEL_FROM / x) * (HANKEL_FROM / x);
    let (p, q) = (chebyshev(u, HANKEL_P[order]), chebyshev(u, HANKEL_Q[order]) / x);
    let (sin, cos) = (x.sin(), x.cos());
    let (cos, sin) = if order == 0 { (sin + cos, sin - cos) } else { (sin - cos, -(sin + cos)) };
    let amplitude = PI.sqrt().recip() / x.sqrt();
    [amplitude * (p * cos - q * sin), amplitude * (p * sin + q * cos)]
}
