//! A number that is not in a tensor.

use std::fmt;

use half::{bf16, f16};
use opdock_plugin::{DType, Type};

use crate::Result;
use crate::ensure;

/// A number. Its kind matters for type promotion: `2` and `2.0` differ.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A flag.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A floating-point number.
    Float(f64),
}

impl Scalar {
    /// The nearest f64.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            other => other.to_i64() as f64,
        }
    }

    /// The integer part.
    #[inline]
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Bool(flag) => flag.into(),
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// Whether it is not zero.
    #[inline]
    pub fn to_bool(self) -> bool {
        self.to_f64() != 0.0
    }

    /// The dtype that it has where nothing else decides.
    #[inline]
    #[doc(hidden)]
    pub fn default_dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    /// The number that a tensor of `dtype` holds after storing this one. Integers wrap.
    #[inline]
    #[doc(hidden)]
    pub fn stored_as(self, dtype: DType) -> Self {
        let single = || match self {
            Self::Int(value) => value as f32,
            other => other.to_f64() as f32,
        };
        match dtype {
            DType::Bool => Self::Bool(self.to_bool()),
            DType::U8 => Self::Int((self.to_i64() as u8).into()),
            DType::I8 => Self::Int((self.to_i64() as i8).into()),
            DType::I16 => Self::Int((self.to_i64() as i16).into()),
            DType::I32 => Self::Int((self.to_i64() as i32).into()),
            DType::I64 => Self::Int(self.to_i64()),
            DType::F16 => Self::Float(f16::from_f32(single()).into()),
            DType::BF16 => Self::Float(bf16::from_f32(single()).into()),
            DType::F32 => Self::Float(single().into()),
            _ => Self::Float(self.to_f64()),
        }
    }

    /// Refuses a number that overflows `dtype`. As in ATen, u8 takes negatives down to -255.
    #[doc(hidden)]
    pub fn check_fits(self, dtype: DType, name: &str) -> Result<()> {
        let (lowest, highest) = Self::finite_range(dtype);
        let fits = match self {
            _ if dtype == DType::Bool => true,
            Self::Bool(_) => true,
            Self::Int(value) if dtype == DType::U8 => (-255..=255).contains(&value),
            Self::Float(value) if dtype.is_float() && !value.is_finite() => true,
            _ => (lowest.to_f64()..=highest.to_f64()).contains(&self.to_f64()),
        };
        ensure!(fits, "{name} is {self}, which overflows {dtype}");
        Ok(())
    }

    /// The least and the greatest finite value of a dtype.
    #[doc(hidden)]
    pub fn finite_range(dtype: DType) -> (Self, Self) {
        let integers = |lowest: i64, highest: i64| (Self::Int(lowest), Self::Int(highest));
        let floats = |highest: f64| (Self::Float(-highest), Self::Float(highest));
        match dtype {
            DType::Bool => (Self::Bool(false), Self::Bool(true)),
            DType::U8 => integers(0, u8::MAX.into()),
            DType::I8 => integers(i8::MIN.into(), i8::MAX.into()),
            DType::I16 => integers(i16::MIN.into(), i16::MAX.into()),
            DType::I32 => integers(i32::MIN.into(), i32::MAX.into()),
            DType::I64 => integers(i64::MIN, i64::MAX),
            DType::F16 => floats(f16::MAX.into()),
            DType::BF16 => floats(bf16::MAX.into()),
            DType::F32 => floats(f32::MAX.into()),
            _ => floats(f64::MAX),
        }
    }

    /// The least and the greatest value of a dtype, infinities included.
    #[doc(hidden)]
    pub fn range(dtype: DType) -> (Self, Self) {
        if dtype.is_float() {
            (Self::Float(f64::NEG_INFINITY), Self::Float(f64::INFINITY))
        } else {
            Self::finite_range(dtype)
        }
    }

    /// The launch scalar that an instruction of type `ty` reads as this number.
    #[inline]
    #[doc(hidden)]
    pub fn to_bits(self, ty: Type) -> u64 {
        match ty {
            Type::Bool => self.to_bool().into(),
            _ if ty.is_float() => self.to_f64().to_bits(),
            _ => self.to_i64() as u64,
        }
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    #[doc(hidden)]
    pub fn from_bits(bits: u64, ty: Type) -> Self {
        match ty {
            Type::Bool => Self::Bool(bits != 0),
            _ if ty.is_float() => Self::Float(f64::from_bits(bits)),
            _ => Self::Int(bits as i64),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

macro_rules! scalar_from {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl From<$type> for Scalar {
            #[inline]
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

scalar_from! {
    Bool: bool;
    Int: u8, i8, i16, i32, i64;
    Float: f16, bf16, f32, f64;
}
