//! How a value of any type is held, rounded, ordered and combined.

use std::cmp::Ordering;

use opdock_plugin::{Reduction, Type};

/// A value, encoded like a launch scalar: the bits of an f64 for a floating type, else an i64.
/// An i32 is sign-extended, a u32 is zero-extended, and a bool is 0 or 1.
pub(super) type Word = u64;

#[inline]
pub(super) fn real(word: Word) -> f64 {
    f64::from_bits(word)
}

/// The value of an integer or bool, in a type that holds those of every other.
#[inline]
pub(super) fn integer(ty: Type, word: Word) -> i128 {
    if ty.is_unsigned() { word.into() } else { (word as i64).into() }
}

/// The low bits of `value`, as an integer or bool.
#[inline]
pub(super) fn wrapped(ty: Type, value: i128) -> Word {
    match ty {
        Type::Bool => value as Word & 1,
        Type::I32 => value as i32 as Word,
        Type::U32 => value as u32 as Word,
        _ => value as Word,
    }
}

/// The value without the extra precision that an f32 is held in.
#[inline]
pub(super) fn rounded(ty: Type, word: Word) -> Word {
    if ty == Type::F32 { f64::from(real(word) as f32).to_bits() } else { word }
}

/// Unlike `f64::min`, it keeps a NaN.
#[inline]
pub(super) fn least(a: f64, b: f64) -> f64 {
    if a.is_nan() || a < b { a } else { b }
}

/// Unlike `f64::max`, it keeps a NaN.
#[inline]
pub(super) fn greatest(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

/// The order of `core::sort`: -0 equals 0, and all NaNs are equal and above infinity.
pub fn sort_order(ty: Type, a: Word, b: Word) -> Ordering {
    if ty.is_float() {
        let (a, b) = (real(a), real(b));
        a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
    } else {
        integer(ty, a).cmp(&integer(ty, b))
    }
}

/// The reduction of no values.
pub fn identity(reduction: Reduction, ty: Type) -> Word {
    let (float, integer) = match reduction {
        Reduction::Sum => (0.0, 0),
        Reduction::Product => (1.0, 1),
        Reduction::Min => (f64::INFINITY, i64::MAX),
        Reduction::Max => (f64::NEG_INFINITY, i64::MIN),
        _ => unimplemented!("the reference lacks the reduction {reduction}"),
    };
    if ty.is_float() { float.to_bits() } else { integer as Word }
}

/// One step of a reduction, in f64 or i64. The store rounds or wraps the total.
#[inline]
pub fn combine(reduction: Reduction, ty: Type, total: Word, value: Word) -> Word {
    let (a, b, i, j) = (real(total), real(value), total as i64, value as i64);
    match (reduction, ty.is_float()) {
        (Reduction::Sum, true) => (a + b).to_bits(),
        (Reduction::Product, true) => (a * b).to_bits(),
        (Reduction::Min, true) => least(a, b).to_bits(),
        (Reduction::Max, true) => greatest(a, b).to_bits(),
        (Reduction::Sum, false) => i.wrapping_add(j) as Word,
        (Reduction::Product, false) => i.wrapping_mul(j) as Word,
        (Reduction::Min, false) => i.min(j) as Word,
        (Reduction::Max, false) => i.max(j) as Word,
        _ => unimplemented!("the reference lacks the reduction {reduction}"),
    }
}
