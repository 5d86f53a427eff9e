//! What each instruction computes.
//!
//! An f32 keeps the precision of an f64, but not its range: it overflows to infinity. It is
//! rounded wherever the extra precision would change the result by a whole step: as a scalar or
//! constant, and on its way into a barrier, a comparison, `floor` and its kin, `rem`, a conversion
//! or a store.

use opdock_plugin::Type;
use opdock_plugin::program::{Instruction, Opcode, Program};

use super::buffer::narrowed;
use super::word::{Word, greatest, integer, least, real, rounded, wrapped};

/// The value of a launch scalar or a constant with those bits.
pub fn literal(ty: Type, bits: u64) -> Word {
    if ty.is_float() { rounded(ty, bits) } else { wrapped(ty, bits.into()) }
}

/// An instruction that has operands, as a function of them. It ignores those that it lacks.
pub fn operation(
    program: &Program,
    instruction: Instruction,
) -> impl Fn([Word; 3]) -> Word + use<> {
    let Instruction { opcode, ty, .. } = instruction;
    let from = program.type_of(instruction.operands()[0]);
    let narrow_dtype = instruction.narrow_dtype();
    move |[a, b, c]| match opcode {
        Opcode::Select if a != 0 => b,
        Opcode::Select => c,
        Opcode::Cast => cast(from, ty, rounded(from, a)),
        Opcode::Barrier => rounded(ty, a),
        Opcode::Bitcast => bitcast(from, ty, a),
        Opcode::Narrow => narrowed(narrow_dtype.expect("the program was checked"), a),
        _ if opcode.is_comparison() && from.is_float() => {
            compare(opcode, real(rounded(from, a)), real(rounded(from, b)))
        }
        _ if opcode.is_comparison() => compare(opcode, integer(from, a), integer(from, b)),
        Opcode::Floor | Opcode::Ceil | Opcode::Trunc | Opcode::Round | Opcode::Rem
            if ty.is_float() =>
        {
            on_floats(opcode, real(rounded(ty, a)), real(rounded(ty, b))).to_bits()
        }
        _ if ty.is_float() => overflowed(ty, on_floats(opcode, real(a), real(b)).to_bits()),
        _ => {
            wrapped(ty, on_integers(opcode, 8 * ty.size() as i128, integer(ty, a), integer(ty, b)))
        }
    }
}

/// The value of a reduce instruction, whose terms were combined in f64 or i64.
pub fn total(ty: Type, combined: Word) -> Word {
    if ty.is_float() { overflowed(ty, combined) } else { wrapped(ty, combined.into()) }
}

#[inline]
fn overflowed(ty: Type, value: Word) -> Word {
    let declared = rounded(ty, value);
    if real(declared).is_infinite() { declared } else { value }
}

fn cast(from: Type, to: Type, a: Word) -> Word {
    match (from.is_float(), to) {
        (true, Type::Bool) => (real(a) != 0.0).into(),
        (true, Type::F32 | Type::F64) => rounded(to, a),
        (true, _) => wrapped(to, real(a) as i128),
        (false, Type::Bool) => (a != 0).into(),
        // By way of f64, it would be rounded twice.
        (false, Type::F32) => f64::from(integer(from, a) as f32).to_bits(),
        (false, Type::F64) => (integer(from, a) as f64).to_bits(),
        (false, _) => wrapped(to, integer(from, a)),
    }
}

fn bitcast(from: Type, to: Type, a: Word) -> Word {
    let bits = if from == Type::F32 { (real(a) as f32).to_bits().into() } else { a };
    match to {
        Type::F32 => f64::from(f32::from_bits(bits as u32)).to_bits(),
        Type::F64 => bits,
        _ => wrapped(to, bits.into()),
    }
}

fn compare<T: PartialOrd>(opcode: Opcode, a: T, b: T) -> Word {
    Word::from(match opcode {
        Opcode::Eq => a == b,
        Opcode::Ne => a != b,
        Opcode::Lt => a < b,
        Opcode::Le => a <= b,
        _ => unimplemented!("the reference lacks the comparison {opcode}"),
    })
}

/// A floating-point instruction in f64.
#[inline(always)]
pub fn on_floats(opcode: Opcode, a: f64, b: f64) -> f64 {
    match opcode {
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul => a * b,
        Opcode::Div => a / b,
        Opcode::Rem => libm::fmod(a, b),
        Opcode::Neg => -a,
        Opcode::Abs => a.abs(),
        Opcode::Min => least(a, b),
        Opcode::Max => greatest(a, b),
        Opcode::Pow => libm::pow(a, b),
        Opcode::Floor => a.floor(),
        Opcode::Ceil => a.ceil(),
        Opcode::Trunc => a.trunc(),
        Opcode::Round => a.round_ties_even(),
        Opcode::Sqrt => a.sqrt(),
        Opcode::Exp => libm::exp(a),
        Opcode::Expm1 => libm::expm1(a),
        Opcode::Log => libm::log(a),
        Opcode::Log1p => libm::log1p(a),
        Opcode::Log2 => libm::log2(a),
        Opcode::Log10 => libm::log10(a),
        Opcode::Sin => libm::sin(a),
        Opcode::Cos => libm::cos(a),
        Opcode::Tan => libm::tan(a),
        Opcode::Tanh => libm::tanh(a),
        Opcode::Atan2 => libm::atan2(a, b),
        Opcode::Erf => libm::erf(a),
        Opcode::Erfc => libm::erfc(a),
        Opcode::Lgamma => libm::lgamma(a),
        _ => unimplemented!("the reference lacks {opcode} on floats"),
    }
}

/// On values of `width` bits. The caller wraps the result, which is how `MIN / -1` becomes `MIN`.
#[inline]
fn on_integers(opcode: Opcode, width: i128, a: i128, b: i128) -> i128 {
    let shift = if (0..width).contains(&b) { b } else { width };
    match opcode {
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul => a.wrapping_mul(b),
        Opcode::Div => a.checked_div(b).unwrap_or(0),
        Opcode::Rem => a.checked_rem(b).unwrap_or(0),
        Opcode::Neg => -a,
        Opcode::Abs => a.abs(),
        Opcode::Min => a.min(b),
        Opcode::Max => a.max(b),
        Opcode::Pow if b < 0 && a.abs() != 1 => 0,
        Opcode::Pow => power(a, b.unsigned_abs()),
        Opcode::MulHigh => a.wrapping_mul(b) >> width,
        Opcode::And => a & b,
        Opcode::Or => a | b,
        Opcode::Xor => a ^ b,
        Opcode::Not => !a,
        Opcode::Shl => a << shift,
        Opcode::Shr => a >> shift,
        _ => unimplemented!("the reference lacks {opcode} on integers"),
    }
}

/// `wrapping_pow` takes only a 32-bit exponent.
fn power(base: i128, exponent: u128) -> i128 {
    if exponent == 0 {
        return 1;
    }
    let even = power(base.wrapping_mul(base), exponent >> 1);
    if exponent & 1 == 1 { even.wrapping_mul(base) } else { even }
}
