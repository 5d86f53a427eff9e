//! Rust's arithmetic operators on tensors.

use std::ops;

use crate::ops::call;
use crate::{Result, Tensor};

/// Each operator gives a `Result`, and takes one as either operand, so a chain needs one `?`.
macro_rules! operators {
    ($($trait:ident $method:ident,)*) => {$(
        operators!(@each $trait $method |a, b| {
            &Tensor, &Tensor => Tensor::$method(a, b);
            &Tensor, Tensor => Tensor::$method(a, &b);
            &Tensor, Result<Tensor> => Tensor::$method(a, &b?);
            &Tensor, f64 => Tensor::$method(a, b);
            &Tensor, i64 => Tensor::$method(a, b);
            Tensor, &Tensor => Tensor::$method(&a, b);
            Tensor, Tensor => Tensor::$method(&a, &b);
            Tensor, Result<Tensor> => Tensor::$method(&a, &b?);
            Tensor, f64 => Tensor::$method(&a, b);
            Tensor, i64 => Tensor::$method(&a, b);
            Result<Tensor>, &Tensor => Tensor::$method(&a?, b);
            Result<Tensor>, Tensor => Tensor::$method(&a?, &b);
            f64, Tensor => ops::$trait::$method(a, &b);
        });
    )*};
    (@each $trait:ident $method:ident |$a:ident, $b:ident| { $($left:ty, $right:ty => $body:expr;)* }) => {$(
        impl ops::$trait<$right> for $left {
            type Output = Result<Tensor>;

            fn $method(self, $b: $right) -> Result<Tensor> {
                let $a = self;
                $body
            }
        }
    )*};
}

operators! {
    Add add,
    Sub sub,
    Mul mul,
    Div div,
}

operators!(@each Add add |a, b| { f64, &Tensor => Tensor::add(b, a); });
operators!(@each Sub sub |a, b| { f64, &Tensor => call!("rsub.Scalar", b, a); });
operators!(@each Mul mul |a, b| { f64, &Tensor => Tensor::mul(b, a); });
operators!(@each Div div |a, b| { f64, &Tensor => Tensor::mul(&b.reciprocal()?, a); });

impl ops::Neg for &Tensor {
    type Output = Result<Tensor>;

    fn neg(self) -> Result<Tensor> {
        Tensor::neg(self)
    }
}

impl ops::Neg for Tensor {
    type Output = Result<Self>;

    fn neg(self) -> Result<Self> {
        Self::neg(&self)
    }
}
