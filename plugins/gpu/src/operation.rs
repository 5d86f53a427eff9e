//! Each instruction as a C expression. Generated kernels and the interpreter both come from here.

use opdock_plugin::program::{Instruction, Opcode, Program};
use opdock_plugin::{DType, Error, Reduction, Result, Type};

/// An instruction that has operands, apart from which they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operation {
    pub(crate) opcode: Opcode,
    pub(crate) result: Type,
    /// The type of its operands, but for the condition of a select.
    pub(crate) operand: Type,
    narrow: Option<DType>,
}

impl Operation {
    /// `None` for an input, a scalar or a constant.
    pub(crate) fn of(program: &Program, instruction: &Instruction) -> Option<Self> {
        let operand = program.type_of(*instruction.operands().last()?);
        let narrow = instruction.narrow_dtype();
        Some(Self { opcode: instruction.opcode, result: instruction.ty, operand, narrow })
    }

    pub(crate) fn combining(reduction: Reduction, ty: Type) -> Result<Self> {
        let opcode = match reduction {
            Reduction::Sum => Opcode::Add,
            Reduction::Product => Opcode::Mul,
            Reduction::Min => Opcode::Min,
            Reduction::Max => Opcode::Max,
            _ => return Err(Error::declined(format!("there is no code for {reduction}"))),
        };
        Ok(Self { opcode, result: ty, operand: ty, narrow: None })
    }

    /// Every operation that a well-typed program can hold.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let opcodes =
            Opcode::ALL.iter().filter(|&&opcode| opcode.arity() > 0 && opcode != Opcode::Reduce);
        opcodes.flat_map(|&opcode| {
            let types = Type::ALL.iter().filter(move |&&ty| opcode.applies_to(ty));
            types
                .flat_map(move |&ty| Self { opcode, result: ty, operand: ty, narrow: None }.forms())
        })
    }

    fn forms(self) -> Vec<Self> {
        let conversions = Type::ALL.iter().map(|&operand| Self { operand, ..self });
        match self.opcode {
            Opcode::Cast => conversions.collect(),
            Opcode::Bitcast => {
                conversions.filter(|op| op.operand.size() == op.result.size()).collect()
            }
            Opcode::Narrow => (DType::ALL.iter())
                .filter(|dtype| dtype.is_narrow() && dtype.loads_as() == self.result)
                .map(|&dtype| Self { narrow: Some(dtype), ..self })
                .collect(),
            opcode if opcode.is_comparison() => vec![Self { result: Type::Bool, ..self }],
            _ => vec![self],
        }
    }

    /// The expression on three operands, which it may repeat. None of C's undefined cases is left:
    /// signed arithmetic is done unsigned, and divisors and shift counts are checked.
    pub(crate) fn expression(self, [a, b, c]: [&str; 3]) -> Result<String> {
        use Opcode::*;
        let Self { opcode, result, operand: ty, narrow } = self;
        let (float, bits) = (ty.is_float(), 8 * ty.size());
        let top = bits - 1;
        let signed = ty.is_integer() && !ty.is_unsigned();
        let infix = |symbol: &str| format!("{a} {symbol} {b}");
        let arithmetic = |symbol: &str| match signed {
            true => format!("({ty})((u{bits}){a} {symbol} (u{bits}){b})"),
            false => infix(symbol),
        };
        let negated = || format!("({ty})((u{bits})0 - (u{bits}){a})");
        let in_range = || format!("(u{bits}){b} < {bits}");
        if let Some(dtype) = narrow {
            return Ok(format!("load_{dtype}(store_{dtype}({a}))"));
        }
        Ok(match opcode {
            Cast if result == Type::Bool => format!("{a} != 0"),
            Cast => format!("({result}){a}"),
            Bitcast => format!("from_word_{result}(to_word_{ty}({a}))"),
            // The dialect forbids contraction, so `a` is rounded already.
            Barrier => a.into(),
            Select => format!("{a} ? {b} : {c}"),
            Add => arithmetic("+"),
            Sub => arithmetic("-"),
            Mul => arithmetic("*"),
            Div if ty == Type::F32 => format!("divide_f32({a}, {b})"),
            Div if float => infix("/"),
            Div if signed => format!("{b} == 0 ? 0 : {b} == -1 ? {} : {a} / {b}", negated()),
            Div => format!("{b} == 0 ? 0 : {a} / {b}"),
            Rem if float => format!("fmod({a}, {b})"),
            Rem if signed => format!("{b} == 0 || {b} == -1 ? 0 : {a} % {b}"),
            Rem => format!("{b} == 0 ? 0 : {a} % {b}"),
            Neg if float => format!("-{a}"),
            Neg => negated(),
            Abs if float => format!("fabs({a})"),
            // The plain forms become an intrinsic that Oclgrind cannot simulate.
            Abs => format!("({ty})((u{bits})({a} ^ ({a} >> {top})) + ((u{bits}){a} >> {top}))"),
            Min if float => format!("{a} < {b} || {a} != {a} ? {a} : {b}"),
            Min => format!("{a} < {b} ? {a} : {b}"),
            Max if float => format!("{a} > {b} || {a} != {a} ? {a} : {b}"),
            Max => format!("{a} > {b} ? {a} : {b}"),
            Pow if signed => format!("({ty})integer_power({a}, {b})"),
            Pow | Atan2 => format!("{opcode}({a}, {b})"),
            MulHigh => format!("mul_high_{ty}({a}, {b})"),
            And => infix("&"),
            Or => infix("|"),
            Xor => infix("^"),
            Not if ty == Type::Bool => format!("!{a}"),
            Not => format!("~{a}"),
            Shl => format!("{} ? ({ty})((u{bits}){a} << {b}) : 0", in_range()),
            Shr if signed => format!("{a} >> ({} ? {b} : {top})", in_range()),
            Shr => format!("{} ? {a} >> {b} : 0", in_range()),
            Eq => infix("=="),
            Ne => infix("!="),
            Lt => infix("<"),
            Le => infix("<="),
            Round => format!("rint({a})"),
            // PoCL's own loses the least numbers, and their sign.
            Log1p => format!("{a} + 1 == 1 ? {a} : log1p({a})"),
            Floor | Ceil | Trunc | Sqrt | Exp | Expm1 | Log | Log2 | Log10 | Sin | Cos | Tan
            | Tanh | Erf | Erfc | Lgamma => format!("{opcode}({a})"),
            _ => return Err(Error::declined(format!("there is no code for {opcode}"))),
        })
    }
}

/// A scalar or constant from the ABI as `to_word` has it. So a kernel needs no f64 to read an f32.
pub(crate) fn word(ty: Type, number: u64) -> u64 {
    match ty {
        Type::Bool => (number != 0).into(),
        Type::F32 => (f64::from_bits(number) as f32).to_bits().into(),
        Type::I32 | Type::U32 => (number as u32).into(),
        _ => number,
    }
}

/// The value of a word in C. Bits spell infinities and NaN without a header, and lose no digit.
pub(crate) fn literal(ty: Type, word: u64) -> String {
    format!("from_word_{ty}({word:#x}u)")
}

/// The word of the value that a reduction starts from.
pub(crate) fn identity(reduction: Reduction, ty: Type) -> u64 {
    let greatest = if ty.size() == 4 { i32::MAX.into() } else { i64::MAX };
    let (real, integer) = match reduction {
        Reduction::Product => (1.0, 1),
        Reduction::Min => (f64::INFINITY, greatest),
        Reduction::Max => (f64::NEG_INFINITY, !greatest),
        _ => (0.0, 0),
    };
    word(ty, if ty.is_float() { real.to_bits() } else { integer as u64 })
}
