//! The value of one element, and the operations on it.

use std::ops;

use opdock_plugin::program::Opcode;
use opdock_plugin::{DType, Reduction, Type};

use super::Graph;
use crate::Scalar;

/// A value that a program computes for each element.
///
/// Operands of different types meet in the higher of bool, i32, u32, i64, u64, f32 and f64, and a
/// Rust number takes the other operand's type where it can. Integers wrap, and `/` and `%`
/// truncate. An operation that a type lacks is reported when the program runs.
#[derive(Clone, Copy)]
#[must_use]
pub struct Expr<'g> {
    pub(super) graph: &'g Graph,
    pub(super) id: u32,
    pub(super) ty: Type,
}

/// An [`Expr`], or an `f64`, `i64`, `bool` or [`Scalar`] in its place.
pub trait IntoExpr<'g>: sealed::Term<'g> {}

impl<'g, T: sealed::Term<'g>> IntoExpr<'g> for T {}

mod sealed {
    use super::{Expr, Scalar};

    pub trait Term<'g> {
        fn term(self) -> Result<Expr<'g>, Scalar>;
    }

    impl<'g> Term<'g> for Expr<'g> {
        fn term(self) -> Result<Self, Scalar> {
            Ok(self)
        }
    }

    macro_rules! numbers {
        ($($type:ty),*) => {$(
            impl<'g> Term<'g> for $type {
                fn term(self) -> Result<Expr<'g>, Scalar> {
                    Err(self.into())
                }
            }
        )*};
    }

    numbers!(f64, i64, bool, Scalar);
}

fn higher(a: Type, b: Type) -> Type {
    std::cmp::max_by_key(a, b, |ty| (ty.is_float(), ty.size(), ty.is_unsigned()))
}

/// Both operands in the type in which they meet, which is `least` or higher.
fn meet<'g>(
    graph: &'g Graph,
    a: impl IntoExpr<'g>,
    b: impl IntoExpr<'g>,
    least: Type,
) -> [Expr<'g>; 2] {
    let terms = [a.term(), b.term()];
    let typed = terms.iter().flatten().map(|value| value.ty).reduce(higher);
    let ty = terms.iter().fold(higher(typed.unwrap_or(least), least), |ty, term| match term {
        Err(Scalar::Float(_)) => higher(ty, Type::F32),
        Err(Scalar::Int(_)) if ty == Type::Bool => Type::I64,
        _ => ty,
    });
    terms.map(|term| term.map_or_else(|number| graph.literal(number, ty), |value| value.cast(ty)))
}

/// The lowest type in which an opcode exists.
fn least_type(opcode: Opcode) -> Type {
    [Type::Bool, Type::I32, Type::U32]
        .into_iter()
        .find(|&ty| opcode.applies_to(ty))
        .unwrap_or(Type::F32)
}

fn binary<'g>(
    graph: &'g Graph,
    opcode: Opcode,
    a: impl IntoExpr<'g>,
    b: impl IntoExpr<'g>,
) -> Expr<'g> {
    let [a, b] = meet(graph, a, b, least_type(opcode));
    match opcode {
        Opcode::Mul if a.constant() == Some(1.0) => b,
        Opcode::Mul | Opcode::Div if b.constant() == Some(1.0) => a,
        _ => graph.push(opcode, if opcode.is_comparison() { Type::Bool } else { a.ty }, &[a, b], 0),
    }
}

macro_rules! functions {
    ($($name:ident $opcode:ident $doc:literal,)*) => {$(
        #[doc = $doc]
        pub fn $name(self) -> Self {
            self.unary(Opcode::$opcode)
        }
    )*};
}

macro_rules! binary_functions {
    ($($name:ident $opcode:ident $doc:literal,)*) => {$(
        #[doc = $doc]
        pub fn $name(self, other: impl IntoExpr<'g>) -> Self {
            binary(self.graph, Opcode::$opcode, self, other)
        }
    )*};
}

impl<'g> Expr<'g> {
    /// Its type.
    pub fn ty(self) -> Type {
        self.ty
    }

    /// Converted to another type. A float truncates to an integer.
    pub fn cast(self, ty: Type) -> Self {
        match self.known() {
            _ if ty == self.ty => self,
            Some(number) if !ty.is_unsigned() && !self.ty.is_unsigned() => {
                self.graph.constant(number, ty)
            }
            _ => self.graph.push(Opcode::Cast, ty, &[self], 0),
        }
    }

    /// The value that a tensor of `dtype` would give back: rounded to f16, say, or wrapped to u8.
    pub fn round_to(self, dtype: DType) -> Self {
        let value = self.cast(dtype.loads_as());
        match value.known() {
            _ if !dtype.is_narrow() => value,
            Some(number) => self.graph.constant(number.stored_as(dtype), value.ty),
            None => self.graph.push(Opcode::Narrow, value.ty, &[value], dtype.code().into()),
        }
    }

    /// Its bits, read as another type of the same width.
    pub fn bitcast(self, ty: Type) -> Self {
        if ty == self.ty { self } else { self.graph.push(Opcode::Bitcast, ty, &[self], 0) }
    }

    /// `chosen` where this is not zero, else `other`.
    pub fn select(self, chosen: impl IntoExpr<'g>, other: impl IntoExpr<'g>) -> Self {
        let [chosen, other] = meet(self.graph, chosen, other, Type::Bool);
        self.graph.push(Opcode::Select, chosen.ty, &[self.cast(Type::Bool), chosen, other], 0)
    }

    /// Its values along the row, combined. Which dimensions make a row is said when it runs, by
    /// `Builder::map_rows` or `store_rows`. For a bool, a sum or maximum is "any" and a product or
    /// minimum is "all".
    pub fn over_row(self, reduction: Reduction) -> Self {
        let (value, reduction) = match (self.ty, reduction) {
            (Type::Bool, Reduction::Sum) => (self.cast(Type::I32), Reduction::Max),
            (Type::Bool, _) => (self.cast(Type::I32), reduction),
            _ => (self, reduction),
        };
        self.graph.push(Opcode::Reduce, value.ty, &[value], reduction.code().into()).cast(self.ty)
    }

    /// A number in this value's type.
    pub fn like(self, number: impl Into<Scalar>) -> Self {
        self.graph.literal(number.into(), self.ty)
    }

    /// Whether it is NaN.
    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// Whether it is greater.
    pub fn gt(self, other: impl IntoExpr<'g>) -> Self {
        binary(self.graph, Opcode::Lt, other, self)
    }

    /// Whether it is greater or equal.
    pub fn ge(self, other: impl IntoExpr<'g>) -> Self {
        binary(self.graph, Opcode::Le, other, self)
    }

    binary_functions! {
        eq Eq "Whether it is equal.",
        ne Ne "Whether it differs, as NaN does from everything.",
        lt Lt "Whether it is less.",
        le Le "Whether it is less or equal.",
        min Min "The lesser, or NaN if either is NaN.",
        max Max "The greater, or NaN if either is NaN.",
        pow Pow "Raised to a power.",
        atan2 Atan2 "The angle of the point (`other`, `self`).",
        mul_high MulHigh "The upper half of the full product of two unsigned integers.",
    }

    functions! {
        abs Abs "The absolute value.",
        sqrt Sqrt "The square root.",
        exp Exp "e to this power.",
        expm1 Expm1 "`exp() - 1`, accurate near 0.",
        log Log "The natural logarithm.",
        log1p Log1p "`(1 + self).log()`, accurate near 0.",
        log2 Log2 "The logarithm to base 2.",
        log10 Log10 "The logarithm to base 10.",
        sin Sin "The sine.",
        cos Cos "The cosine.",
        tan Tan "The tangent.",
        tanh Tanh "The hyperbolic tangent.",
        erf Erf "The error function.",
        erfc Erfc "`1 - erf()`, accurate for large values.",
        lgamma Lgamma "The logarithm of the gamma function's magnitude.",
    }

    /// Rounded down.
    pub fn floor(self) -> Self {
        self.rounded(Opcode::Floor)
    }

    /// Rounded up.
    pub fn ceil(self) -> Self {
        self.rounded(Opcode::Ceil)
    }

    /// Rounded towards zero.
    pub fn trunc(self) -> Self {
        self.rounded(Opcode::Trunc)
    }

    /// Rounded to the nearest integer, ties to even.
    pub fn round(self) -> Self {
        self.rounded(Opcode::Round)
    }

    /// Its value, if that is part of the program.
    #[doc(hidden)]
    pub fn constant(self) -> Option<f64> {
        self.known().map(Scalar::to_f64)
    }

    fn known(self) -> Option<Scalar> {
        let instruction = self.graph.instruction(self.id);
        (instruction.opcode == Opcode::Constant)
            .then(|| Scalar::from_bits(instruction.immediate, self.ty))
    }

    fn rounded(self, opcode: Opcode) -> Self {
        if self.ty.is_float() { self.unary(opcode) } else { self }
    }

    fn unary(self, opcode: Opcode) -> Self {
        let value = self.cast(higher(self.ty, least_type(opcode)));
        self.graph.push(opcode, value.ty, &[value], 0)
    }
}

impl ops::Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Opcode::Neg)
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Opcode::Not)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $opcode:ident,)*) => {$(
        impl<'g, T: IntoExpr<'g>> ops::$trait<T> for Expr<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                binary(self.graph, Opcode::$opcode, self, other)
            }
        }

        operators!(@number f64, $trait $method $opcode);
        operators!(@number i64, $trait $method $opcode);
    )*};
    (@number $type:ty, $trait:ident $method:ident $opcode:ident) => {
        impl<'g> ops::$trait<Expr<'g>> for $type {
            type Output = Expr<'g>;

            fn $method(self, other: Expr<'g>) -> Expr<'g> {
                binary(other.graph, Opcode::$opcode, self, other)
            }
        }
    };
}

operators! {
    Add add Add,
    Sub sub Sub,
    Mul mul Mul,
    Div div Div,
    Rem rem Rem,
    BitAnd bitand And,
    BitOr bitor Or,
    BitXor bitxor Xor,
    Shl shl Shl,
    Shr shr Shr,
}
