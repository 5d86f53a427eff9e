//! The tails and the inverses of the error function and of the normal distribution.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2};

use super::series::{by_type, polynomial};
use crate::ops::Table;
use crate::ops::pointwise::Entry;
use crate::ops::pointwise::Typing::Float;
use crate::ops::program::Expr;

pub(super) fn define(table: &mut Table) {
    let entries = [
        Entry::unary("special_erfcx", Float, |[x], _| erfcx(x))
            .means("Computes exp(x * x) * erfc(x) for each element x, also where erfc underflows."),
        Entry::unary("special_log_ndtr", Float, |[x], _| log_ndtr(x))
            .means("Gives the logarithm of the standard normal distribution function."),
        Entry::unary("erfinv", Float, |[y], _| erfinv(y, 1.0 - y.abs()))
            .means("Gives the inverse error function of each element."),
        Entry::unary("special_ndtri", Float, |[p], _| {
            SQRT_2 * erfinv(2.0 * p - 1.0, 2.0 * p.min(1.0 - p))
        })
        .means("Gives the standard normal distribution's quantile for each probability."),
    ];
    entries.into_iter().for_each(|entry| entry.enter(table));
}

fn erfcx(x: Expr<'_>) -> Expr<'_> {
    // The square of a short `head` is exact. Below -30 the result is infinite in every type.
    let held = x.max(-30.0);
    let head = (held * 64.0).trunc() / 64.0;
    let near = (head * head).exp() * (((held - head) * (held + head)).exp() * held.erfc());
    // Laplace's continued fraction.
    let fraction = (1..=by_type(x, 6, 16)).rfold(x, |rest, k| x + 0.5 * f64::from(k) / rest);
    x.lt(6).select(near, 0.5 * FRAC_2_SQRT_PI / fraction)
}

fn log_ndtr(x: Expr<'_>) -> Expr<'_> {
    let t = x * FRAC_1_SQRT_2;
    x.lt(-1).select((0.5 * erfcx(-t)).log() - 0.5 * x * x, (-0.5 * t.erfc()).log1p())
}

/// The inverse error function of `y`. Its tail comes from `rest = 1 - |y|`, which a caller may know
/// better than `y`. Each of Halley's steps triples the three digits of the first guess.
fn erfinv<'g>(y: Expr<'g>, rest: Expr<'g>) -> Expr<'g> {
    // The constant of Winitzki's approximation.
    const A: f64 = 0.147;
    let log_product = (rest * (2.0 - rest)).log();
    let b = 2.0 / (PI * A) + 0.5 * log_product;
    let mut tail = ((b * b - log_product / A).sqrt() - b).sqrt();
    let taylor = [1.0, PI / 12.0, 7.0 * PI * PI / 480.0, 127.0 * PI.powi(3) / 40320.0];
    let mut centre = y / FRAC_2_SQRT_PI * polynomial(y * y, &taylor);
    for _ in 0..by_type(y, 1, 2) {
        let step = (centre.erf() - y) * (centre * centre).exp() / FRAC_2_SQRT_PI;
        centre = centre - step / (1.0 + centre * step);
        // In the tail the equation is `log(erfc(x)) = log(rest)`, which is nearly quadratic.
        let scaled = erfcx(tail);
        let slope = -FRAC_2_SQRT_PI / scaled;
        let step = (scaled.log() - rest.log() - tail * tail) / slope;
        tail = tail - step / (1.0 + step * (tail + 0.5 * slope));
    }
    let tail = rest.eq(0).select(f64::INFINITY, tail);
    y.eq(0).select(y, rest.gt(0.5).select(centre, y.lt(0).select(-tail, tail)))
}
