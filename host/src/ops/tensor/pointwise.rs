//! The pointwise operators as methods.

use crate::ops::op;
use crate::ops::pointwise::{Term, apply, apply_};
use crate::{Result, Scalar, Tensor};

/// A `&Tensor`, or a number in its place, which promotes as a Python number does in PyTorch.
#[derive(Clone, Copy)]
pub struct Operand<'a>(pub(crate) Term<'a>);

impl<'a> From<&'a Tensor> for Operand<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        Self(Term::Tensor(tensor))
    }
}

impl<T: Into<Scalar>> From<T> for Operand<'_> {
    #[inline]
    fn from(number: T) -> Self {
        Self(Term::Number(number.into()))
    }
}

/// Defines a method, and perhaps its in-place twin, for each operator. The operands in parentheses
/// come after `self`, and the numbers after the semicolon last.
macro_rules! methods {
    ($($name:ident $($in_place:ident)? ($($operand:ident),* $(; $($number:ident),*)?) $overload:literal $doc:literal,)*) => {
        impl Tensor {$(
            methods!(@one $name [$($in_place)?] [$($operand)*] [$($($number)*)?] $overload $doc);
        )*}
    };
    (@one $name:ident [$($in_place:ident)?] $operands:tt $numbers:tt $overload:literal $doc:literal) => {
        methods!(@new $name $operands $numbers $overload $doc);
        $(methods!(@in_place $in_place $name $operands $numbers $overload);)?
    };
    (@new $name:ident [$($operand:ident)*] [$($number:ident)*] $overload:literal $doc:literal) => {
        #[doc = $doc]
        #[allow(clippy::needless_lifetimes, clippy::extra_unused_lifetimes, clippy::should_implement_trait)]
        pub fn $name<'a>(&self $(, $operand: impl Into<Operand<'a>>)* $(, $number: impl Into<Scalar>)*) -> Result<Self> {
            let terms = [Term::Tensor(self) $(, $operand.into().0)* $(, Term::Number($number.into()))*];
            apply(op!(concat!(stringify!($name), $overload)), &terms)
        }
    };
    (@in_place $in_place:ident $name:ident [$($operand:ident)*] [$($number:ident)*] $overload:literal) => {
        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") in place.")]
        #[allow(clippy::needless_lifetimes, clippy::extra_unused_lifetimes)]
        pub fn $in_place<'a>(&self $(, $operand: impl Into<Operand<'a>>)* $(, $number: impl Into<Scalar>)*) -> Result<()> {
            let terms = [Term::Tensor(self) $(, $operand.into().0)* $(, Term::Number($number.into()))*];
            apply_(op!(concat!(stringify!($in_place), $overload)), self, &terms)
        }
    };
}

methods! {
    add add_(other) ".Tensor" "The sum.",
    sub sub_(other) ".Tensor" "The difference.",
    mul mul_(other) ".Tensor" "The product.",
    div div_(other) ".Tensor" "The true quotient, which is a float for integers too.",
    floor_divide floor_divide_(other) "" "The quotient, rounded down.",
    fmod fmod_(other) ".Tensor" "The remainder, with the sign of `self`.",
    remainder remainder_(other) ".Tensor" "The remainder, with the sign of `other`.",
    addcmul addcmul_(tensor1, tensor2; value) "" "`self + value * tensor1 * tensor2`.",
    addcdiv addcdiv_(tensor1, tensor2; value) "" "`self + value * tensor1 / tensor2`.",
    lerp lerp_(end, weight) ".Tensor" "`self + weight * (end - self)`.",
    maximum maximum_(other) "" "The greater, or NaN if either is NaN.",
    minimum minimum_(other) "" "The lesser, or NaN if either is NaN.",
    clamp clamp_(min, max) ".Tensor" "Raised to `min`, then lowered to `max`.",
    atan2 atan2_(other) "" "The angle of the point (`other`, `self`).",
    eq(other) ".Tensor" "Whether it is equal.",
    ne(other) ".Tensor" "Whether it differs.",
    lt(other) ".Tensor" "Whether it is less.",
    le(other) ".Tensor" "Whether it is less or equal.",
    gt(other) ".Tensor" "Whether it is greater.",
    ge(other) ".Tensor" "Whether it is greater or equal.",
    logical_and(other) "" "Whether neither is zero.",
    logical_or(other) "" "Whether either is not zero.",
    logical_xor(other) "" "Whether just one is zero.",
    logical_not() "" "Whether it is zero.",
    bitwise_and bitwise_and_(other) ".Tensor" "The bits that both have.",
    bitwise_or bitwise_or_(other) ".Tensor" "The bits that either has.",
    bitwise_xor bitwise_xor_(other) ".Tensor" "The bits that just one has.",
    bitwise_not bitwise_not_() "" "Every bit flipped.",
    masked_fill masked_fill_(mask; value) ".Scalar" "`value` where `mask` is true, else `self`.",
    isnan() "" "Whether it is NaN.",
    isinf() "" "Whether it is infinite.",
    neg neg_() "" "The negation.",
    abs abs_() "" "The absolute value.",
    sign sign_() "" "-1, 0 or 1.",
    reciprocal reciprocal_() "" "`1 / self`.",
    floor floor_() "" "Rounded down.",
    ceil ceil_() "" "Rounded up.",
    trunc trunc_() "" "Rounded towards zero.",
    round round_() "" "Rounded to the nearest integer, ties to even.",
    frac frac_() "" "What truncation drops.",
    sqrt sqrt_() "" "The square root.",
    rsqrt rsqrt_() "" "`1 / sqrt(self)`.",
    exp exp_() "" "e to this power.",
    expm1 expm1_() "" "`exp(self) - 1`, accurate near 0.",
    log log_() "" "The natural logarithm.",
    log1p log1p_() "" "`log(1 + self)`, accurate near 0.",
    log2 log2_() "" "The logarithm to base 2.",
    log10 log10_() "" "The logarithm to base 10.",
    sin sin_() "" "The sine.",
    cos cos_() "" "The cosine.",
    tan tan_() "" "The tangent.",
    asin asin_() "" "The inverse sine.",
    acos acos_() "" "The inverse cosine.",
    atan atan_() "" "The inverse tangent.",
    sinh sinh_() "" "The hyperbolic sine.",
    cosh cosh_() "" "The hyperbolic cosine.",
    tanh tanh_() "" "The hyperbolic tangent.",
    asinh asinh_() "" "The inverse hyperbolic sine.",
    acosh acosh_() "" "The inverse hyperbolic cosine.",
    atanh atanh_() "" "The inverse hyperbolic tangent.",
    erf erf_() "" "The error function.",
    erfc erfc_() "" "`1 - erf(self)`, accurate for large values.",
    lgamma lgamma_() "" "The logarithm of the gamma function's magnitude.",
    relu relu_() "" "`maximum(self, 0)`.",
    leaky_relu leaky_relu_(; negative_slope) "" "Negative elements times `negative_slope`.",
    sigmoid sigmoid_() "" "`1 / (1 + exp(-self))`.",
    silu silu_() "" "`self * sigmoid(self)`.",
    gelu gelu_() "" "`self` times the normal distribution function.",
}

impl Tensor {
    /// Raised to a power.
    pub fn pow<'a>(&self, exponent: impl Into<Operand<'a>>) -> Result<Self> {
        apply(op!("pow.Tensor_Tensor"), &[Term::Tensor(self), exponent.into().0])
    }

    /// [`pow`](Self::pow) in place.
    pub fn pow_<'a>(&self, exponent: impl Into<Operand<'a>>) -> Result<()> {
        apply_(op!("pow_.Tensor"), self, &[Term::Tensor(self), exponent.into().0])
    }

    /// `chosen` where this bool tensor is true, else `other`: ATen's `where`.
    pub fn choose<'a>(
        &self,
        chosen: impl Into<Operand<'a>>,
        other: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        apply(op!("where.self"), &[Term::Tensor(self), chosen.into().0, other.into().0])
    }

    /// Sets every element to a number, or to a 0-dimensional tensor. The view may overlap itself.
    pub fn fill_<'a>(&self, value: impl Into<Operand<'a>>) -> Result<()> {
        apply_(op!("fill_.Scalar"), self, &[Term::Tensor(self), value.into().0])
    }

    /// Sets every element to zero.
    pub fn zero_(&self) -> Result<()> {
        apply_(op!("zero_"), self, &[Term::Tensor(self)])
    }

    /// Overwrites it with `source`, which is broadcast and converted, and may be on another device.
    pub fn copy_(&self, source: &Self) -> Result<()> {
        apply_(op!("copy_"), self, &[Term::Tensor(self), Term::Tensor(source)])
    }
}
