//! Sums, products, quotients, powers and roundings.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::Typing::{Float, FloatWithoutMode, Promoted};
use super::entry::{Facts, Order};
use super::{Entry, Term};
use crate::ops::Table;
use crate::ops::foreach::Naming;
use crate::ops::program::Expr;
use crate::{Result, Scalar};

const NUMBERS: DTypes = DTypes::NUMBERS;

pub(super) fn define(table: &mut Table) {
    let entries = [
        Entry::new(
            "add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
            Promoted,
            |[a, b, alpha], _| a + alpha * b,
        )
        .with_numbers("add.Scalar", &["other"])
        .checking(check_alpha)
        .means("Computes self + alpha * other for each element."),
        Entry::new(
            "sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
            Promoted,
            |[a, b, alpha], _| a - alpha * b,
        )
        .with_numbers("sub.Scalar", &["other"])
        .checking(check_subtraction)
        .means("Computes self - alpha * other for each element."),
        Entry::new(
            "rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
            Promoted,
            |[a, b, alpha], _| b - alpha * a,
        )
        .with_numbers("rsub.Scalar", &["other"])
        .ordered(Order::Reversed)
        .checking(check_subtraction)
        .means("Computes other - alpha * self for each element."),
        Entry::binary("mul.Tensor", Promoted, |[a, b], _| a * b)
            .unrounded("other")
            .means("Computes self * other for each element."),
        Entry::binary("div.Tensor", Float, |[a, b], _| a / b)
            .unrounded("other")
            .means("Computes self / other for each element."),
        Entry::new(
            "div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor",
            FloatWithoutMode,
            divide,
        )
        .with_numbers("div.Scalar_mode", &["other"])
        .modes(&["trunc", "floor"])
        .unrounded("other")
        .on(NUMBERS)
        .means(
            "Computes self / other for each element, rounded down or towards zero if \
             rounding_mode says so.",
        ),
        Entry::binary("floor_divide", Promoted, |[a, b], _| floor_divide(a, b))
            .with_numbers("floor_divide.Scalar", &["other"])
            .unrounded("other")
            .on(NUMBERS)
            .means("Computes self / other for each element, rounded down."),
        Entry::binary("fmod.Tensor", Promoted, |[a, b], _| a % b)
            .on(NUMBERS)
            .means("Gives the remainder of self / other for each element, with the sign of self."),
        Entry::binary("remainder.Tensor", Promoted, |[a, b], _| remainder(a, b))
            .with_numbers("remainder.Scalar_Tensor", &["self"])
            .on(NUMBERS)
            .means("Gives the remainder of self / other for each element, with the sign of other."),
        Entry::new(
            "addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
            Promoted,
            |[a, b, c, value], _| a + value * b * c,
        )
        .on(NUMBERS)
        .means("Computes self + value * tensor1 * tensor2 for each element."),
        Entry::new(
            "addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
            Promoted,
            |[a, b, c, value], _| a + value * b / c,
        )
        .on(DTypes::FLOATS)
        .checking(check_quotient)
        .means("Computes self + value * tensor1 / tensor2 for each element."),
        Entry::new(
            "lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor",
            Promoted,
            |[start, end, weight], _| lerp(start, end, weight),
        )
        .with_numbers("lerp.Scalar", &["weight"])
        .unrounded("weight")
        .on(DTypes::FLOATS)
        .checking(check_lerp)
        .foreach(Naming {
            lists: &["self", "tensors1", "weights"],
            number: "weight",
            numbers: "weight",
            ..Naming::DEFAULT
        })
        .means("Interpolates each element: self + weight * (end - self)."),
        Entry::new(
            "pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
            Promoted,
            |[base, exponent], _| power(base, exponent),
        )
        .in_place_named("pow_.Tensor")
        .with_numbers("pow.Tensor_Scalar", &["exponent"])
        .in_place_named("pow_.Scalar")
        .with_numbers("pow.Scalar", &["self"])
        .specialized("exponent", &[1.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0])
        .ordered(Order::ContiguousAfterNumber)
        .checking(check_power)
        .foreach(Naming {
            number: "exponent",
            numbers: "exponent",
            number_first: true,
            ..Naming::DEFAULT
        })
        .means("Raises self to the power exponent, element by element."),
        Entry::unary("neg", Promoted, |[x], _| -x).on(NUMBERS).means("Negates each element."),
        Entry::unary("abs", Promoted, |[x], _| x.abs())
            .on(NUMBERS)
            .means("Gives the absolute value of each element."),
        Entry::unary("sign", Promoted, |[x], _| x.gt(0).cast(x.ty()) - x.lt(0).cast(x.ty()))
            .means("Gives -1, 0 or 1 by the sign of each element."),
        Entry::unary("reciprocal", Float, |[x], _| 1.0 / x)
            .means("Computes 1 / x for each element x."),
        Entry::unary("floor", Promoted, |[x], _| x.floor())
            .on(NUMBERS)
            .means("Rounds each element down."),
        Entry::unary("ceil", Promoted, |[x], _| x.ceil())
            .on(NUMBERS)
            .means("Rounds each element up."),
        Entry::unary("trunc", Promoted, |[x], _| x.trunc())
            .on(NUMBERS)
            .means("Rounds each element towards zero."),
        Entry::unary("round", Promoted, |[x], _| x.round())
            .on(NUMBERS)
            .means("Rounds each element to the nearest integer, and a half to the even one."),
        Entry::unary("frac", Promoted, |[x], _| x - x.trunc())
            .on(DTypes::FLOATS)
            .means("Gives the fractional part of each element, with its sign."),
    ];
    entries.into_iter().for_each(|entry| entry.enter(table));
}

fn divide<'g>([a, b, _]: [Expr<'g>; 3], facts: Facts) -> Expr<'g> {
    match facts.mode {
        "floor" => floor_divide(a, b),
        "trunc" => (a / b).trunc(),
        _ => a / b,
    }
}

/// Whether a truncating division's remainder has the wrong sign for a flooring one.
fn overshoots<'g>(remainder: Expr<'g>, divisor: Expr<'g>) -> Expr<'g> {
    remainder.ne(0) & (remainder.lt(0) ^ divisor.lt(0))
}

fn remainder<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let truncated = a % b;
    overshoots(truncated, b).select(truncated + b, truncated)
}

/// Python's `//`. Flooring `a / b` would be one too high wherever that rounds up to an integer.
fn floor_divide<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let truncated = a % b;
    let correction = overshoots(truncated, b).cast(a.ty());
    if !a.ty().is_float() {
        return a / b - correction;
    }
    let near_integer = (a - truncated) / b - correction;
    let floored = near_integer.floor();
    let nearest = (near_integer - floored).gt(0.5).select(floored + 1, floored);
    // A zero has the sign of the quotient.
    let quotient = a / b;
    b.eq(0).select(quotient, near_integer.eq(0).select(quotient * 0.0, nearest))
}

/// Starts from the nearer end, so that a weight of 1 gives `end` exactly.
pub(in crate::ops) fn lerp<'g>(start: Expr<'g>, end: Expr<'g>, weight: Expr<'g>) -> Expr<'g> {
    let near_start = weight.abs().lt(0.5);
    near_start.select(start, end) + near_start.select(weight, weight - 1) * (end - start)
}

fn power<'g>(base: Expr<'g>, exponent: Expr<'g>) -> Expr<'g> {
    match exponent.constant().filter(|&exponent| exponent >= 1.0 || base.ty().is_float()) {
        Some(1.0) => base,
        Some(2.0) => base * base,
        Some(3.0) => base * base * base,
        Some(0.5) => base.sqrt(),
        Some(-0.5) => 1.0 / base.sqrt(),
        Some(-1.0) => 1.0 / base,
        Some(-2.0) => 1.0 / (base * base),
        _ => base.pow(exponent),
    }
}

fn check_alpha(terms: &[Term<'_>], dtype: DType) -> Result<()> {
    match terms.get(2) {
        Some(Term::Number(Scalar::Bool(_))) => {
            ensure!(dtype == DType::Bool, "alpha is a bool, but the result is {dtype}")
        }
        Some(Term::Number(Scalar::Float(_))) => {
            ensure!(dtype.is_float(), "alpha is a float, but the result is {dtype}")
        }
        _ => {}
    }
    Ok(())
}

fn check_subtraction(terms: &[Term<'_>], dtype: DType) -> Result<()> {
    let is_bool = |term: &Term<'_>| {
        matches!(term, Term::Number(Scalar::Bool(_)))
            || term.tensor().is_some_and(|tensor| tensor.dtype() == DType::Bool)
    };
    ensure!(
        !terms[..2].iter().any(is_bool),
        "a bool cannot be subtracted; use logical_xor or logical_not"
    );
    check_alpha(terms, dtype)
}

fn check_quotient(terms: &[Term<'_>], _: DType) -> Result<()> {
    let is_float = |term: &Term<'_>| term.tensor().is_none_or(|tensor| tensor.dtype().is_float());
    ensure!(
        terms[1..3].iter().any(is_float),
        "tensor1 and tensor2 are both integers, whose quotient is ambiguous"
    );
    Ok(())
}

fn check_lerp(terms: &[Term<'_>], dtype: DType) -> Result<()> {
    for (slot, tensor) in
        terms.iter().enumerate().filter_map(|(slot, term)| Some((slot, term.tensor()?)))
    {
        ensure!(
            tensor.dtype() == dtype || (slot == 2 && tensor.rank() == 0),
            "the operands must all be {dtype}, but one is {tensor:?}"
        );
    }
    Ok(())
}

fn check_power(terms: &[Term<'_>], dtype: DType) -> Result<()> {
    let Term::Number(exponent) = terms[1] else { return Ok(()) };
    ensure!(
        dtype.is_float() || exponent.to_i64() >= 0,
        "integers cannot be raised to the negative exponent {exponent}"
    );
    if dtype.is_integer() { exponent.check_fits(dtype, "exponent") } else { Ok(()) }
}
