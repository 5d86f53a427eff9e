//! Activation functions and their gradients.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::Typing::{Float, LikeSelf, Promoted};
use super::entry::End::{High, Low};
use super::entry::{Facts, Order};
use super::{Entry, Term};
use crate::ops::Table;
use crate::ops::program::Expr;
use crate::{Result, Scalar};

const FLOATS: DTypes = DTypes::FLOATS;
const GELU_MODES: &[&str] = &["none", "tanh"];
const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

pub(super) fn define(table: &mut Table) {
    let entries = [
        Entry::unary("relu", Promoted, |[x], _| x.max(0)).on(DTypes::NUMBERS)
            .means("Computes max(x, 0) for each element x."),
        Entry::new("threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor", Promoted, |[grad, x, threshold], _| x.le(threshold).select(0, grad))
            .on(DTypes::NUMBERS)
            .ordered(Order::Reversed)
            .means(
                "Gives zero where self is at most threshold, and else grad_output. It is the \
                 backward pass of relu.",
            ),
        Entry::new("leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor", Promoted, |[x, slope], _| x.gt(0).select(x, x * slope))
            .on(FLOATS)
            .means("Multiplies each negative element by negative_slope, and keeps the others."),
        Entry::new(
            "leaky_relu_backward(Tensor grad_output, Tensor self, Scalar negative_slope, bool self_is_result) -> Tensor",
            Promoted,
            |[grad, x, slope, _], _| x.gt(0).select(grad, grad * slope),
        )
        .on(FLOATS)
        .ordered(Order::Reversed)
        .checking(check_invertible),
        Entry::new("hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor", LikeSelf, |[x, min, max], _| x.max(min).min(max))
            .on(DTypes::NUMBERS)
            .bounding("min_val", Low).bounding("max_val", High)
            .means("Limits each element to the range from min_val to max_val."),
        Entry::new(
            "hardtanh_backward(Tensor grad_output, Tensor self, Scalar min_val, Scalar max_val) -> Tensor",
            Promoted,
            |[grad, x, min, max], _| (x.le(min) | x.ge(max)).select(0, grad),
        )
        .on(FLOATS),
        Entry::new(
            "hardswish_backward(Tensor grad_output, Tensor self) -> Tensor",
            Promoted,
            |[grad, x], _| x.le(-3).select(0, x.lt(3).select(grad * (x / 3 + 0.5), grad)),
        )
        .on(FLOATS)
        .means("Gives the gradient of x * clamp(x / 6 + 0.5, 0, 1) for each element x of self."),
        Entry::new(
            "elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
            Promoted,
            |[x, alpha, scale, input_scale], _| x.lt(0).select((x * input_scale).expm1() * (alpha * scale), x * scale),
        )
        .on(FLOATS)
        .means(
            "Computes scale * x for each positive element x, and scale * alpha * (exp(input_scale \
             * x) - 1) for the others.",
        ),
        Entry::new("hardshrink_backward(Tensor grad_out, Tensor self, Scalar lambd) -> Tensor", Promoted, |[grad, x, limit], _| x.abs().le(limit).select(0, grad))
            .on(FLOATS)
            .means("Gives zero where self is within lambd of zero, and else grad_out."),
        Entry::unary("sigmoid", Float, |[x], _| sigmoid(x))
            .means("Computes 1 / (1 + exp(-x)) for each element x."),
        Entry::new("sigmoid_backward(Tensor grad_output, Tensor output) -> Tensor", Promoted, |[grad, y], _| grad * (1.0 - y) * y).on(FLOATS),
        Entry::new("tanh_backward(Tensor grad_output, Tensor output) -> Tensor", Promoted, |[grad, y], _| grad * (1.0 - y * y)).on(FLOATS),
        Entry::unary("silu", Promoted, |[x], _| x / (1.0 + (-x).exp())).on(FLOATS)
            .means("Computes x * sigmoid(x) for each element x."),
        Entry::new("silu_backward(Tensor grad_output, Tensor self) -> Tensor", Promoted, |[grad, x], _| {
            let gate = sigmoid(x);
            grad * gate * (1.0 + x * (1.0 - gate))
        })
        .on(FLOATS),
        Entry::new("gelu(Tensor self, *, str approximate=\"none\") -> Tensor", Promoted, |[x, _], facts| x * gelu_gate(x, facts))
            .modes(GELU_MODES)
            .on(FLOATS)
            .means(
                "Multiplies each element by the standard normal distribution function of it, or \
                 by an approximation of that with tanh.",
            ),
        Entry::new("gelu_backward(Tensor grad_output, Tensor self, *, str approximate=\"none\") -> Tensor", Promoted, gelu_backward)
            .modes(GELU_MODES)
            .on(FLOATS),
    ];
    entries.into_iter().for_each(|entry| entry.enter(table));
}

fn sigmoid(x: Expr<'_>) -> Expr<'_> {
    1.0 / (1.0 + (-x).exp())
}

fn gelu_tanh(x: Expr<'_>) -> Expr<'_> {
    (SQRT_2_OVER_PI * (x + GELU_CUBIC * x * x * x)).tanh()
}

/// The normal distribution function, or its approximation.
fn gelu_gate(x: Expr<'_>, facts: Facts) -> Expr<'_> {
    0.5 * if facts.mode == "tanh" { gelu_tanh(x) } else { (x * FRAC_1_SQRT_2).erf() } + 0.5
}

fn gelu_backward<'g>([grad, x, _]: [Expr<'g>; 3], facts: Facts) -> Expr<'g> {
    if facts.mode == "tanh" {
        let squashed = gelu_tanh(x);
        let slope =
            (1.0 - squashed * squashed) * (SQRT_2_OVER_PI * (1.0 + 3.0 * GELU_CUBIC * x * x));
        grad * 0.5 * (1.0 + squashed + x * slope)
    } else {
        grad * (gelu_gate(x, facts) + x * (0.5 * SQRT_2_OVER_PI) * (-0.5 * x * x).exp())
    }
}

fn check_invertible(terms: &[Term<'_>], _: DType) -> Result<()> {
    let ambiguous = matches!(terms, [_, _, Term::Number(slope), Term::Number(Scalar::Bool(true))] if slope.to_f64() < 0.0);
    ensure!(
        !ambiguous,
        "with a negative negative_slope, the result does not tell the input's sign"
    );
    Ok(())
}
