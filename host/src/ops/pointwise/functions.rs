//! Transcendental functions. Those that are no instruction are written so that they cancel nowhere.

use std::f64::consts::{LN_2, PI};

use opdock_base::promote::DTypes;

use super::Entry;
use super::Typing::{Float, Promoted};
use super::logic::as_integer;
use crate::ops::Table;
use crate::ops::program::{Expr, Type};

/// From here on, `e^-x` is lost beside `e^x` in every type.
const ONE_SIDED: f64 = 20.0;
/// From here on, 1 is lost beside `x * x` in every type.
const HUGE: f64 = 1e9;

pub(super) fn define(table: &mut Table) {
    let entries = [
        Entry::unary("sqrt", Float, |[x], _| x.sqrt())
            .means("Gives the square root of each element."),
        Entry::unary("rsqrt", Float, |[x], _| 1.0 / x.sqrt())
            .means("Computes 1 / sqrt(x) for each element x."),
        Entry::unary("exp", Float, |[x], _| x.exp())
            .means("Raises e to the power of each element."),
        Entry::unary("exp2", Float, |[x], _| x.like(2).pow(x))
            .means("Raises 2 to the power of each element."),
        Entry::unary("expm1", Float, |[x], _| x.expm1())
            .means("Computes exp(x) - 1 for each element x, accurately near zero."),
        Entry::unary("log", Float, |[x], _| x.log())
            .means("Gives the natural logarithm of each element."),
        Entry::unary("log1p", Float, |[x], _| x.log1p())
            .means("Computes log(1 + x) for each element x, accurately near zero."),
        Entry::unary("log2", Float, |[x], _| x.log2())
            .means("Gives the logarithm to base 2 of each element."),
        Entry::unary("log10", Float, |[x], _| x.log10())
            .means("Gives the logarithm to base 10 of each element."),
        Entry::unary("sin", Float, |[x], _| x.sin())
            .means("Gives the sine of each element, an angle in radians."),
        Entry::unary("cos", Float, |[x], _| x.cos())
            .means("Gives the cosine of each element, an angle in radians."),
        Entry::unary("tan", Float, |[x], _| x.tan())
            .means("Gives the tangent of each element, an angle in radians."),
        Entry::unary("asin", Float, |[x], _| x.atan2(other_leg(x)))
            .means("Gives the arcsine of each element, in radians."),
        Entry::unary("acos", Float, |[x], _| other_leg(x).atan2(x))
            .means("Gives the arccosine of each element, in radians."),
        Entry::unary("atan", Float, |[x], _| x.atan2(1.0))
            .means("Gives the arctangent of each element, in radians."),
        Entry::binary("atan2", Float, |[y, x], _| y.atan2(x)).means(
            "Gives the angle in radians of each point whose y is in self and whose x is in \
                 other.",
        ),
        Entry::binary("hypot", Promoted, |[x, y], _| hypot(x.abs(), y.abs()))
            .on(DTypes::FLOATS)
            .means("Computes sqrt(self * self + other * other), without overflow in the squares."),
        Entry::unary("angle", Float, |[x], _| x.is_nan().select(x, as_integer(x).lt(0).select(x.like(PI), 0)))
            .means("Gives the angle of each element in the complex plane: pi if its sign bit is set, else 0."),
        Entry::unary("sinh", Float, |[x], _| odd(x, sinh))
            .means("Gives the hyperbolic sine of each element."),
        Entry::unary("cosh", Float, |[x], _| cosh(x.abs()))
            .means("Gives the hyperbolic cosine of each element."),
        Entry::unary("tanh", Float, |[x], _| x.tanh())
            .means("Gives the hyperbolic tangent of each element."),
        Entry::unary("asinh", Float, |[x], _| odd(x, asinh))
            .means("Gives the inverse hyperbolic sine of each element."),
        Entry::unary("acosh", Float, |[x], _| acosh(x))
            .means("Gives the inverse hyperbolic cosine of each element."),
        Entry::unary("atanh", Float, |[x], _| odd(x, |a| 0.5 * (2.0 * a / (1.0 - a)).log1p()))
            .means("Gives the inverse hyperbolic tangent of each element."),
        Entry::unary("erf", Float, |[x], _| x.erf())
            .means("Gives the error function of each element."),
        Entry::unary("erfc", Float, |[x], _| x.erfc())
            .means("Computes 1 - erf(x) for each element x, accurately for large x."),
        Entry::unary("lgamma", Float, |[x], _| x.lgamma()).means(
            "Gives the logarithm of the absolute value of the gamma function of each element.",
        ),
    ];
    entries.into_iter().for_each(|entry| entry.enter(table));
}

/// `sqrt(1 - x * x)`.
fn other_leg(x: Expr<'_>) -> Expr<'_> {
    ((1.0 - x) * (1.0 + x)).sqrt()
}

/// For magnitudes. A power of two brings their squares into range, and rounds nothing.
fn hypot<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let (edge, factor) = if a.ty() == Type::F64 { (400, 600) } else { (40, 90) };
    let [edge, factor] = [edge, factor].map(|exponent| 2_f64.powi(exponent));
    let small = a.max(b).lt(edge.recip()).select(a.like(factor), 1);
    let scale = a.max(b).gt(edge).select(factor.recip(), small);
    let (x, y) = (a * scale, b * scale);
    (a.eq(f64::INFINITY) | b.eq(f64::INFINITY))
        .select(f64::INFINITY, (x * x + y * y).sqrt() / scale)
}

/// An odd function, from its right half. Zeros keep their sign.
fn odd<'g>(x: Expr<'g>, right_half: fn(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    let magnitude = right_half(x.abs());
    x.gt(0).select(magnitude, x.lt(0).select(-magnitude, x))
}

/// `e^a / 2`, which is finite a little longer than `e^a`.
fn half_exp(a: Expr<'_>) -> Expr<'_> {
    let root = (0.5 * a).exp();
    0.5 * root * root
}

fn sinh(a: Expr<'_>) -> Expr<'_> {
    let grown = a.expm1();
    a.gt(ONE_SIDED).select(half_exp(a), 0.5 * (grown + grown / (grown + 1.0)))
}

fn cosh(a: Expr<'_>) -> Expr<'_> {
    let grown = a.exp();
    a.gt(ONE_SIDED).select(half_exp(a), 0.5 * (grown + 1.0 / grown))
}

fn asinh(a: Expr<'_>) -> Expr<'_> {
    let square = a * a;
    a.gt(HUGE).select(a.log() + LN_2, (a + square / (1.0 + (1.0 + square).sqrt())).log1p())
}

fn acosh(x: Expr<'_>) -> Expr<'_> {
    let excess = x - 1.0;
    x.gt(HUGE).select(x.log() + LN_2, (excess + excess.sqrt() * (excess + 2.0).sqrt()).log1p())
}
