//! Comparisons, bits, and choices between values.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Type};

use super::Typing::{LikeSelf, Predicate, Promoted};
use super::entry::End::{High, Low};
use super::entry::{Facts, Order};
use super::{Entry, Term};
use crate::Result;
use crate::ops::Table;
use crate::ops::foreach::Naming;
use crate::ops::program::Expr;

pub(super) fn define(table: &mut Table) {
    let entries = [
        Entry::binary("eq.Tensor", Predicate, |[a, b], _| a.eq(b))
            .means("Tells for each element whether self == other."),
        Entry::binary("ne.Tensor", Predicate, |[a, b], _| a.ne(b))
            .means("Tells for each element whether self != other."),
        Entry::binary("lt.Tensor", Predicate, |[a, b], _| a.lt(b))
            .means("Tells for each element whether self < other."),
        Entry::binary("le.Tensor", Predicate, |[a, b], _| a.le(b))
            .means("Tells for each element whether self <= other."),
        Entry::binary("gt.Tensor", Predicate, |[a, b], _| a.gt(b))
            .means("Tells for each element whether self > other."),
        Entry::binary("ge.Tensor", Predicate, |[a, b], _| a.ge(b))
            .means("Tells for each element whether self >= other."),
        Entry::unary("isnan", Predicate, |[x], _| x.is_nan())
            .means("Tells whether each element is NaN."),
        Entry::unary("isinf", Predicate, |[x], _| x.abs().eq(f64::INFINITY))
            .means("Tells whether each element is infinite."),
        Entry::unary("isposinf", Predicate, |[x], _| x.eq(f64::INFINITY))
            .means("Tells whether each element is positive infinity."),
        Entry::unary("isneginf", Predicate, |[x], _| x.eq(f64::NEG_INFINITY))
            .means("Tells whether each element is negative infinity."),
        Entry::unary("signbit", Predicate, |[x], _| as_integer(x).lt(0))
            .means("Tells whether each element has its sign bit set, as -0.0 has."),
        Entry::unary("logical_not", Predicate, |[x], _| !truth(x))
            .means("Tells whether each element is zero."),
        Entry::binary("logical_and", Predicate, |[a, b], _| truth(a) & truth(b))
            .means("Tells for each element whether self and other are both nonzero."),
        Entry::binary("logical_or", Predicate, |[a, b], _| truth(a) | truth(b))
            .means("Tells for each element whether self or other is nonzero."),
        Entry::binary("logical_xor", Predicate, |[a, b], _| truth(a) ^ truth(b))
            .means("Tells for each element whether just one of self and other is nonzero."),
        Entry::unary("bitwise_not", Promoted, |[x], _| !x)
            .on(DTypes::BITS)
            .means("Inverts the bits of each integer, or negates each bool."),
        Entry::binary("bitwise_and.Tensor", Promoted, |[a, b], _| a & b)
            .on(DTypes::BITS)
            .means("Keeps the bits that are set in both self and other, element by element."),
        Entry::binary("bitwise_or.Tensor", Promoted, |[a, b], _| a | b)
            .on(DTypes::BITS)
            .means("Keeps the bits that are set in self or other, element by element."),
        Entry::binary("bitwise_xor.Tensor", Promoted, |[a, b], _| a ^ b).on(DTypes::BITS).means(
            "Keeps the bits that are set in just one of self and other, element by element.",
        ),
        Entry::binary("maximum", Promoted, |[a, b], _| a.max(b))
            .bounding("other", Low)
            .means("Gives the larger of self and other for each element, or NaN if either is."),
        Entry::binary("minimum", Promoted, |[a, b], _| a.min(b))
            .bounding("other", High)
            .means("Gives the smaller of self and other for each element, or NaN if either is."),
        Entry::binary("fmax", Promoted, |[a, b], _| (b.lt(a) | b.is_nan()).select(a, b)).means(
            "Gives the larger of self and other for each element, or the one that is not NaN.",
        ),
        Entry::binary("fmin", Promoted, |[a, b], _| (a.lt(b) | b.is_nan()).select(a, b)).means(
            "Gives the smaller of self and other for each element, or the one that is not NaN.",
        ),
        Entry::new(
            "clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor",
            Promoted,
            clamp,
        )
        .with_numbers("clamp", &["min", "max"])
        .bounding("min", Low)
        .bounding("max", High)
        .checking(check_bounds)
        .means("Limits each element to the range from min to max."),
        Entry::new(
            "clamp_min.Tensor(Tensor self, Tensor min) -> Tensor",
            Promoted,
            |[x, min], _| x.max(min),
        )
        .with_numbers("clamp_min", &["min"])
        .bounding("min", Low)
        .foreach(OTHER)
        .means("Raises each element that is below min to min."),
        Entry::new(
            "clamp_max.Tensor(Tensor self, Tensor max) -> Tensor",
            Promoted,
            |[x, max], _| x.min(max),
        )
        .with_numbers("clamp_max", &["max"])
        .bounding("max", High)
        .foreach(OTHER)
        .means("Lowers each element that is above max to max."),
        Entry::new(
            "where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
            Promoted,
            |[condition, a, b], _| condition.select(a, b),
        )
        .means("Takes each element from self where condition is true, and else from other."),
        Entry::new(
            "masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor",
            LikeSelf,
            |[x, mask, value], _| mask.select(value, x),
        )
        .with_tensor("masked_fill.Tensor", "value")
        .ordered(Order::Contiguous)
        .means("Replaces the elements of self by value where mask is true."),
    ];
    entries.into_iter().for_each(|entry| entry.enter(table));
}

const OTHER: Naming = Naming { lists: &["self", "other"], ..Naming::DEFAULT };

fn truth(x: Expr<'_>) -> Expr<'_> {
    x.cast(Type::Bool)
}

/// A float's bits, as a signed integer.
pub(super) fn as_integer(x: Expr<'_>) -> Expr<'_> {
    match x.ty() {
        Type::F32 => x.bitcast(Type::I32),
        Type::F64 => x.bitcast(Type::I64),
        _ => x,
    }
}

fn clamp<'g>([x, min, max]: [Expr<'g>; 3], facts: Facts) -> Expr<'g> {
    let raised = if facts.has(1) { x.max(min) } else { x };
    if facts.has(2) { raised.min(max) } else { raised }
}

fn check_bounds(terms: &[Term<'_>], _: DType) -> Result<()> {
    ensure!(
        !terms[1..].iter().all(|term| matches!(term, Term::Absent)),
        "min and max are both absent"
    );
    Ok(())
}
