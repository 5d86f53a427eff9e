//! Chebyshev's polynomials of the four kinds, whose closed forms cost the same for every degree.

use super::series::parity;
use crate::ops::Table;
use crate::ops::pointwise::entry::Facts;
use crate::ops::pointwise::{Entry, Typing};
use crate::ops::program::Expr;

/// Up to this degree the recurrence is used, which is exact for small whole arguments.
const RECURRED: i64 = 10;

#[derive(Clone, Copy)]
enum Kind {
    T,
    U,
    V,
    W,
}

pub(super) fn define(table: &mut Table) {
    type Expression = for<'g> fn([Expr<'g>; 2], Facts) -> Expr<'g>;
    macro_rules! kinds {
        ($($kind:ident $letter:literal $ordinal:literal,)*) => {[$(
            (
                concat!("special_chebyshev_polynomial_", $letter),
                concat!("Gives Chebyshev's polynomial of the ", $ordinal, " kind, of degree n, at x."),
                |[x, n], _| evaluate(Kind::$kind, x, n),
            ),
            (
                concat!("special_shifted_chebyshev_polynomial_", $letter),
                concat!("Gives Chebyshev's polynomial of the ", $ordinal, " kind, of degree n, at 2 * x - 1."),
                |[x, n], _| evaluate(Kind::$kind, 2.0 * x - 1.0, n),
            ),
        )*]};
    }
    let kinds: [(&str, &str, Expression); 8] =
        kinds! { T "t" "first", U "u" "second", V "v" "third", W "w" "fourth", };
    for (name, words, expression) in kinds {
        let schema = format!("{name}(Tensor x, Tensor n) -> Tensor");
        Entry::new(schema.leak(), Typing::Float, expression)
            .with_numbers(format!("{name}.x_scalar").leak(), &["x"])
            .with_numbers(format!("{name}.n_scalar").leak(), &["n"])
            .unrounded("n")
            .means(words)
            .enter(table);
    }
}

/// As in ATen, the degree is truncated, and one that is negative or no number gives 0.
fn evaluate<'g>(kind: Kind, x: Expr<'g>, n: Expr<'g>) -> Expr<'g> {
    let (n, doubled) = (n.trunc(), 2.0 * x);
    let (linear, mirror) = match kind {
        Kind::T => (x, Kind::T),
        Kind::U => (doubled, Kind::U),
        Kind::V => (doubled - 1.0, Kind::W),
        Kind::W => (doubled + 1.0, Kind::V),
    };
    let (mut earlier, mut latest) = (x.like(1), linear);
    for degree in 2..=RECURRED {
        (earlier, latest) = (latest, n.ge(degree).select(doubled * latest - earlier, latest));
    }
    let [right, left] = match kind {
        Kind::T | Kind::U => [closed_form(kind, x.abs(), n); 2],
        Kind::V | Kind::W => [kind, mirror].map(|kind| closed_form(kind, x.abs(), n)),
    };
    let value = n.le(RECURRED).select(latest, x.lt(0).select(parity(n) * left, right));
    (n.gt(0) & n.lt(f64::INFINITY)).select(value, n.eq(0))
}

/// For `x` from 0: a ratio of cosines or of sines, which are hyperbolic beyond 1.
fn closed_form<'g>(kind: Kind, x: Expr<'g>, n: Expr<'g>) -> Expr<'g> {
    let (shift, is_cosine) = match kind {
        Kind::T => (0.0, true),
        Kind::U => (1.0, false),
        Kind::V => (0.5, true),
        Kind::W => (0.5, false),
    };
    let leg = (x - 1.0).abs().sqrt() * (x + 1.0).sqrt();
    let (angle, growth) = (leg.atan2(x), (x - 1.0 + leg).log1p());
    let ratio = |of: &dyn Fn(Expr<'g>) -> Expr<'g>| of(n + shift) / of(n.like(shift));
    let (inside, outside) = if is_cosine {
        (ratio(&|k| (k * angle).cos()), ratio(&|k| 1.0 + (-2.0 * k * growth).exp()))
    } else {
        (ratio(&|k| (k * angle).sin()), ratio(&|k| (-2.0 * k * growth).expm1()))
    };
    let at_one = if is_cosine { x } else { ratio(&|k| k) };
    x.eq(1).select(at_one, x.lt(1).select(inside, (n * growth).exp() * outside))
}
