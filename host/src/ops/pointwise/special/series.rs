//! Sums of series, as long as the type of their argument needs.

use crate::ops::program::{Expr, Type};

/// `single` if `x` is an f32, and `double` if it is an f64.
pub(super) fn by_type<T>(x: Expr<'_>, single: T, double: T) -> T {
    if x.ty() == Type::F64 { double } else { single }
}

/// A polynomial by Horner's rule. The constant term comes first.
pub(super) fn polynomial<'g>(x: Expr<'g>, coefficients: &[f64]) -> Expr<'g> {
    let (&highest, rest) = coefficients.split_last().expect("a polynomial has a term");
    rest.iter().rfold(x.like(highest), |sum, &coefficient| sum * x + coefficient)
}

/// A Chebyshev series on [0, 1] by Clenshaw's recurrence, without the terms that the type loses.
pub(super) fn chebyshev<'g>(u: Expr<'g>, coefficients: &[f64]) -> Expr<'g> {
    let least = coefficients[0].abs() * by_type(u, 1e-8, 0.0);
    let last = coefficients.iter().rposition(|it| it.abs() > least).unwrap_or(0);
    let doubled = 4.0 * u - 2.0;
    let (mut next, mut after) = (u.like(0), u.like(0));
    for &coefficient in coefficients[1..=last].iter().rev() {
        (next, after) = (doubled * next - after + coefficient, next);
    }
    0.5 * doubled * next - after + coefficients[0]
}

/// `log(ratio) - excess`, where `excess` is `ratio - 1`. It does not cancel near a ratio of 1.
pub(in crate::ops) fn log_less_linear<'g>(ratio: Expr<'g>, excess: Expr<'g>) -> Expr<'g> {
    // The logarithm is `2 atanh(r)`, whose first term less `excess` is `-excess * r`.
    let r = excess / (2.0 + excess);
    let odd = Vec::from_iter((0..by_type(r, 7, 16)).map(|k| 2.0 / f64::from(2 * k + 3)));
    let near = r * (r * r * polynomial(r * r, &odd) - excess);
    r.abs().lt(1.0 / 3.0).select(near, ratio.log() - excess)
}

/// -1 for an odd whole number, and 1 for an even one.
pub(super) fn parity(n: Expr<'_>) -> Expr<'_> {
    1.0 - 2.0 * (n - 2.0 * (0.5 * n).floor())
}
