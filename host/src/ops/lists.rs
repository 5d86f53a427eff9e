//! Operators on lists of tensors, in one launch for each device and dtype.
//!
//! Each means the loop over its entries, in order, also where tensors repeat or overlap. A refused
//! call changes no tensor. [`Device::call`](crate::Device::call) reaches the other `_foreach_` forms.

use opdock_base::invalid;

use crate::ops::value::FromValues;
use crate::ops::{dispatch, op};
use crate::{Operator, Result, Scalar, Tensor, Value, bf16, f16};

/// What goes with each tensor of a list: one number, a number for each, a tensor for each, or one
/// 0-dimensional tensor.
pub struct Each(Value);

macro_rules! each_from {
    ($convert:expr; $($type:ty),*) => {$(
        impl From<$type> for Each {
            fn from(given: $type) -> Self {
                Self($convert(given).into())
            }
        }
    )*};
}

each_from!(Scalar::from; Scalar, bool, u8, i8, i16, i32, i64, f16, bf16, f32, f64);
each_from!(Value::from; &Tensor, &[Tensor], &[f64], &[Scalar]);
each_from!(Vec::as_slice; &Vec<Tensor>, &Vec<f64>);

fn call<T: for<'a> FromValues<'a>>(
    operator: &'static Operator,
    tensors: &[Tensor],
    rest: impl IntoIterator<Item = Value>,
) -> Result<T> {
    let first = tensors
        .first()
        .ok_or_else(|| invalid!("self is an empty list").in_operator(operator.name()))?;
    dispatch(operator, first.device(), [tensors.into()].into_iter().chain(rest).collect())
}

/// The overload that takes an [`Each`] of that kind.
macro_rules! overload {
    ($name:ident, $each:expr, $list:literal) => {
        match &$each.0 {
            Value::Number(_) => op!(concat!("_foreach_", stringify!($name), ".Scalar")),
            Value::List(items) if matches!(items.first(), Some(Value::Tensor(_))) => {
                op!(concat!("_foreach_", stringify!($name), $list))
            }
            Value::List(_) => op!(concat!("_foreach_", stringify!($name), ".ScalarList")),
            _ => op!(concat!("_foreach_", stringify!($name), ".Tensor")),
        }
    };
}

macro_rules! functions {
    ($($name:ident $in_place:ident),*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($name), "`] of each.")]
        pub fn $name(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
            call(op!(concat!("_foreach_", stringify!($name))), tensors, [])
        }

        #[doc = concat!("[`Tensor::", stringify!($in_place), "`] on each.")]
        pub fn $in_place(tensors: &[Tensor]) -> Result<()> {
            call(op!(concat!("_foreach_", stringify!($in_place))), tensors, [])
        }
    )*};
    ($($name:ident $in_place:ident ($($list:ident),*; $each:ident) $lists:literal),*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($name), "`] of each.")]
        pub fn $name(tensors: &[Tensor], $($list: &[Tensor],)* $each: impl Into<Each>) -> Result<Vec<Tensor>> {
            let each = $each.into();
            call(overload!($name, each, $lists), tensors, [$($list.into(),)* each.0])
        }

        #[doc = concat!("[`Tensor::", stringify!($in_place), "`] on each.")]
        pub fn $in_place(tensors: &[Tensor], $($list: &[Tensor],)* $each: impl Into<Each>) -> Result<()> {
            let each = $each.into();
            call(overload!($in_place, each, $lists), tensors, [$($list.into(),)* each.0])
        }
    )*};
}

functions!(
    abs abs_, neg neg_, sign sign_, reciprocal reciprocal_, sqrt sqrt_, rsqrt rsqrt_, exp exp_, expm1 expm1_,
    log log_, log1p log1p_, sigmoid sigmoid_, tanh tanh_, floor floor_, ceil ceil_, round round_, trunc trunc_
);

functions!(
    add add_(; other) ".List",
    sub sub_(; other) ".List",
    mul mul_(; other) ".List",
    div div_(; other) ".List",
    pow pow_(; exponent) ".List",
    maximum maximum_(; other) ".List",
    minimum minimum_(; other) ".List",
    lerp lerp_(ends; weight) ".List",
    addcmul addcmul_(tensors1, tensors2; value) ".ScalarList",
    addcdiv addcdiv_(tensors1, tensors2; value) ".ScalarList"
);

/// Adds `alpha` times each of `others` to each tensor.
pub fn add_scaled_(tensors: &[Tensor], others: &[Tensor], alpha: impl Into<Scalar>) -> Result<()> {
    call(op!("_foreach_add_.List"), tensors, [others.into(), alpha.into().into()])
}

/// [`Tensor::zero_`] on each.
pub fn zero_(tensors: &[Tensor]) -> Result<()> {
    call(op!("_foreach_zero_"), tensors, [])
}

/// [`Tensor::copy_`] on each.
pub fn copy_(tensors: &[Tensor], sources: &[Tensor]) -> Result<()> {
    call(op!("_foreach_copy_"), tensors, [sources.into()])
}

/// The vector norm of that order of each, as a 0-dimensional tensor.
pub fn norm(tensors: &[Tensor], order: f64) -> Result<Vec<Tensor>> {
    call(op!("_foreach_norm.Scalar"), tensors, [order.into()])
}
