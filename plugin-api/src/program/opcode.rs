//! The instruction set.

use crate::Type;
use crate::codes::coded_enum;

coded_enum! {
    /// What an instruction computes.
    Opcode {
        Input = OPDOCK_OP_INPUT "input",
        Scalar = OPDOCK_OP_SCALAR "scalar",
        Constant = OPDOCK_OP_CONSTANT "constant",
        Cast = OPDOCK_OP_CAST "cast",
        Bitcast = OPDOCK_OP_BITCAST "bitcast",
        Narrow = OPDOCK_OP_NARROW "narrow",
        Select = OPDOCK_OP_SELECT "select",
        Barrier = OPDOCK_OP_BARRIER "barrier",
        Reduce = OPDOCK_OP_REDUCE "reduce",
        Add = OPDOCK_OP_ADD "add",
        Sub = OPDOCK_OP_SUB "sub",
        Mul = OPDOCK_OP_MUL "mul",
        Div = OPDOCK_OP_DIV "div",
        Rem = OPDOCK_OP_REM "rem",
        Neg = OPDOCK_OP_NEG "neg",
        Abs = OPDOCK_OP_ABS "abs",
        Min = OPDOCK_OP_MIN "min",
        Max = OPDOCK_OP_MAX "max",
        Pow = OPDOCK_OP_POW "pow",
        MulHigh = OPDOCK_OP_MUL_HIGH "mul_high",
        And = OPDOCK_OP_AND "and",
        Or = OPDOCK_OP_OR "or",
        Xor = OPDOCK_OP_XOR "xor",
        Not = OPDOCK_OP_NOT "not",
        Shl = OPDOCK_OP_SHL "shl",
        Shr = OPDOCK_OP_SHR "shr",
        Eq = OPDOCK_OP_EQ "eq",
        Ne = OPDOCK_OP_NE "ne",
        Lt = OPDOCK_OP_LT "lt",
        Le = OPDOCK_OP_LE "le",
        Floor = OPDOCK_OP_FLOOR "floor",
        Ceil = OPDOCK_OP_CEIL "ceil",
        Trunc = OPDOCK_OP_TRUNC "trunc",
        Round = OPDOCK_OP_ROUND "round",
        Sqrt = OPDOCK_OP_SQRT "sqrt",
        Exp = OPDOCK_OP_EXP "exp",
        Expm1 = OPDOCK_OP_EXPM1 "expm1",
        Log = OPDOCK_OP_LOG "log",
        Log1p = OPDOCK_OP_LOG1P "log1p",
        Log2 = OPDOCK_OP_LOG2 "log2",
        Log10 = OPDOCK_OP_LOG10 "log10",
        Sin = OPDOCK_OP_SIN "sin",
        Cos = OPDOCK_OP_COS "cos",
        Tan = OPDOCK_OP_TAN "tan",
        Tanh = OPDOCK_OP_TANH "tanh",
        Atan2 = OPDOCK_OP_ATAN2 "atan2",
        Erf = OPDOCK_OP_ERF "erf",
        Erfc = OPDOCK_OP_ERFC "erfc",
        Lgamma = OPDOCK_OP_LGAMMA "lgamma",
    }
}

impl Opcode {
    /// How many earlier instructions it reads.
    #[inline]
    pub const fn arity(self) -> usize {
        use Opcode::*;
        match self {
            Input | Scalar | Constant => 0,
            Select => 3,
            Add | Sub | Mul | Div | Rem | Min | Max | Pow | MulHigh | And | Or | Xor | Shl
            | Shr | Eq | Ne | Lt | Le | Atan2 => 2,
            _ => 1,
        }
    }

    /// Whether it gives a bool from two numbers.
    #[inline]
    pub const fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le)
    }

    /// Whether it exists for values of that type: its operands' for a comparison, else its own.
    pub const fn applies_to(self, ty: Type) -> bool {
        use Opcode::*;
        let number = !matches!(ty, Type::Bool);
        match self {
            Input => !ty.is_unsigned(),
            Reduce => number && !ty.is_unsigned(),
            Scalar | Constant | Cast | Select => true,
            Narrow => matches!(ty, Type::I32 | Type::F32),
            Bitcast | Add | Sub | Mul | Div | Rem | Min | Max | Eq | Ne | Lt | Le => number,
            Neg | Abs | Pow => number && !ty.is_unsigned(),
            MulHigh => ty.is_unsigned(),
            And | Or | Xor | Not => !ty.is_float(),
            Shl | Shr => ty.is_integer(),
            _ => ty.is_float(),
        }
    }
}
