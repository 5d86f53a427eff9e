//! The instruction set. Each instruction is looked up once, and then runs over many lanes.

use opdock_plugin::program::{Instruction, Opcode, Program};
use opdock_plugin::{Result, Type};

use crate::element::{Element, Lane, Number, for_dtype};
use crate::unsupported;

/// The registers of one instruction. An operand that it lacks repeats its last.
pub(crate) struct Registers<'a> {
    pub(crate) operands: [&'a [Lane]; 3],
    pub(crate) result: &'a mut [Lane],
}

impl Registers<'_> {
    fn binary<T: Number, R: Number>(self, function: impl Fn(T, T) -> R) -> Result<()> {
        let [a, b, _] = self.operands;
        for ((result, &a), &b) in self.result.iter_mut().zip(a).zip(b) {
            *result = function(T::from_lane(a), T::from_lane(b)).to_lane();
        }
        Ok(())
    }

    fn unary<T: Number, R: Number>(self, function: impl Fn(T) -> R) -> Result<()> {
        self.binary(|a, _| function(a))
    }
}

/// A scalar or a constant, from the bits of an f64 or of an i64.
pub(crate) fn number(ty: Type, bits: u64) -> Lane {
    match ty {
        Type::F32 => (f64::from_bits(bits) as f32).to_lane(),
        Type::Bool => bits & 1,
        _ => bits,
    }
}

/// Runs an instruction that has operands.
pub(crate) fn execute(
    program: &Program,
    instruction: &Instruction,
    r: Registers<'_>,
) -> Result<()> {
    if let Some(dtype) = instruction.narrow_dtype() {
        return for_dtype!(dtype, narrow(r));
    }
    let Instruction { opcode, ty, .. } = *instruction;
    match (opcode, program.type_of(instruction.operands()[0])) {
        (Opcode::Select, _) => {
            let [condition, a, b] = r.operands;
            for (lane, result) in r.result.iter_mut().enumerate() {
                *result = if condition[lane] != 0 { a[lane] } else { b[lane] };
            }
            Ok(())
        }
        // Every instruction rounds its result into a register, so a barrier has nothing to add.
        (Opcode::Bitcast | Opcode::Barrier, _) => r.unary(|bits: u64| bits),
        (Opcode::Not, Type::Bool) => r.unary(|flag: u32| flag ^ 1),
        (_, Type::Bool | Type::U32) => on_u32(opcode, ty, r),
        (_, Type::U64) => on_u64(opcode, ty, r),
        (_, Type::I32) => on_i32(opcode, ty, r),
        (_, Type::I64) => on_i64(opcode, ty, r),
        (_, Type::F32) => on_f32(opcode, ty, r),
        (_, Type::F64) => on_f64(opcode, ty, r),
        (_, other) => Err(unsupported(other)),
    }
}

fn narrow<E: Element>(r: Registers<'_>) -> Result<()> {
    r.unary(|a| E::narrow(a).widen())
}

/// The instructions that every number has.
fn on_number<T: Number>(opcode: Opcode, r: Registers<'_>) -> Result<()> {
    match opcode {
        Opcode::Add => r.binary(T::plus),
        Opcode::Mul => r.binary(T::times),
        Opcode::Min => r.binary(T::least),
        Opcode::Max => r.binary(T::greatest),
        Opcode::Eq => r.binary(|a: T, b| u32::from(a == b)),
        Opcode::Ne => r.binary(|a: T, b| u32::from(a != b)),
        Opcode::Lt => r.binary(|a: T, b| u32::from(a < b)),
        Opcode::Le => r.binary(|a: T, b| u32::from(a <= b)),
        other => Err(unsupported(other)),
    }
}

/// Rust's `as` rounds, extends and wraps just as the ABI asks.
macro_rules! cast {
    ($r:ident, $from:ty, $to:ident) => {
        match $to {
            Type::Bool => $r.unary(|a: $from| u32::from(a != <$from>::ZERO)),
            Type::I32 => $r.unary(|a: $from| a as i32),
            Type::I64 => $r.unary(|a: $from| a as i64),
            Type::U32 => $r.unary(|a: $from| a as u32),
            Type::U64 => $r.unary(|a: $from| a as u64),
            Type::F32 => $r.unary(|a: $from| a as f32),
            Type::F64 => $r.unary(|a: $from| a as f64),
            other => Err(unsupported(other)),
        }
    };
}

macro_rules! integer_instructions {
    ($($name:ident: $type:ty),*) => {$(
        fn $name(opcode: Opcode, to: Type, r: Registers<'_>) -> Result<()> {
            type T = $type;
            let distance = |b: T| u32::try_from(b).unwrap_or(u32::MAX);
            match opcode {
                Opcode::Cast => cast!(r, T, to),
                Opcode::Sub => r.binary(T::wrapping_sub),
                Opcode::Div => r.binary(|a: T, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
                Opcode::Rem => r.binary(|a: T, b| a.checked_rem(b).unwrap_or(0)),
                Opcode::Neg => r.unary(T::wrapping_neg),
                Opcode::Abs => r.unary(|a: T| a.max(a.wrapping_neg())),
                Opcode::Pow => r.binary(|a: T, b| power(a as i64, b as i64) as T),
                Opcode::MulHigh => r.binary(|a: T, b| ((a as u128 * b as u128) >> T::BITS) as T),
                Opcode::And => r.binary(|a: T, b| a & b),
                Opcode::Or => r.binary(|a: T, b| a | b),
                Opcode::Xor => r.binary(|a: T, b| a ^ b),
                Opcode::Not => r.unary(|a: T| !a),
                Opcode::Shl => r.binary(|a: T, b| a.unbounded_shl(distance(b))),
                Opcode::Shr => r.binary(|a: T, b| a.unbounded_shr(distance(b))),
                _ => on_number::<T>(opcode, r),
            }
        }
    )*};
}

integer_instructions!(on_i32: i32, on_i64: i64, on_u32: u32, on_u64: u64);

fn power(mut base: i64, exponent: i64) -> i64 {
    let mut result = i64::from(exponent >= 0 || matches!(base, -1 | 1));
    let mut bits = exponent.unsigned_abs();
    while bits != 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        bits >>= 1;
    }
    result
}

macro_rules! float_instructions {
    ($($name:ident: $type:ty),*) => {$(
        fn $name(opcode: Opcode, to: Type, r: Registers<'_>) -> Result<()> {
            type T = $type;
            match opcode {
                Opcode::Cast => cast!(r, T, to),
                Opcode::Sub => r.binary(|a: T, b| a - b),
                Opcode::Div => r.binary(|a: T, b| a / b),
                Opcode::Rem => r.binary(|a: T, b| a % b),
                Opcode::Neg => r.unary(|a: T| -a),
                Opcode::Abs => r.unary(T::abs),
                Opcode::Pow => r.binary(T::powf),
                Opcode::Floor => r.unary(T::floor),
                Opcode::Ceil => r.unary(T::ceil),
                Opcode::Trunc => r.unary(T::trunc),
                Opcode::Round => r.unary(T::round_ties_even),
                Opcode::Sqrt => r.unary(T::sqrt),
                Opcode::Exp => r.unary(T::exp),
                Opcode::Expm1 => r.unary(T::exp_m1),
                Opcode::Log => r.unary(T::ln),
                Opcode::Log1p => r.unary(T::ln_1p),
                Opcode::Log2 => r.unary(T::log2),
                Opcode::Log10 => r.unary(T::log10),
                Opcode::Sin => r.unary(T::sin),
                Opcode::Cos => r.unary(T::cos),
                Opcode::Tan => r.unary(T::tan),
                Opcode::Tanh => r.unary(T::tanh),
                Opcode::Atan2 => r.binary(T::atan2),
                Opcode::Erf => r.unary(libm::Libm::<T>::erf),
                Opcode::Erfc => r.unary(libm::Libm::<T>::erfc),
                Opcode::Lgamma => r.unary(libm::Libm::<T>::lgamma),
                _ => on_number::<T>(opcode, r),
            }
        }
    )*};
}

float_instructions!(on_f32: f32, on_f64: f64);
