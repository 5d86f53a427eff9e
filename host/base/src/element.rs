//! The Rust types of elements.

use half::{bf16, f16};
use opdock_plugin::DType;

use crate::Scalar;

/// A Rust type that a tensor can hold: `bool`, `u8`, `i8`, `i16`, `i32`, `i64`, [`f16`](struct@f16),
/// [`bf16`], `f32` or `f64`.
pub trait Element: sealed::Stored + Into<Scalar> {
    /// The dtype of such a tensor.
    const DTYPE: DType;
}

mod sealed {
    /// An element as bytes. Any bytes are some `Bits`, but only 0 and 1 are a `bool`.
    pub trait Stored: bytemuck::NoUninit {
        type Bits: bytemuck::Pod;

        fn from_bits(bits: Vec<Self::Bits>) -> Vec<Self>;
    }
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Stored for bool {
    type Bits = u8;

    fn from_bits(bits: Vec<u8>) -> Vec<Self> {
        bits.into_iter().map(|byte| byte != 0).collect()
    }
}

macro_rules! numeric_elements {
    ($($type:ty: $dtype:ident),*) => {
        $(
            impl Element for $type {
                const DTYPE: DType = DType::$dtype;
            }

            impl sealed::Stored for $type {
                type Bits = Self;

                fn from_bits(bits: Vec<Self>) -> Vec<Self> {
                    bits
                }
            }
        )*

        /// The element of that dtype at the start of `bytes`.
        pub fn decode(dtype: DType, bytes: &[u8]) -> Scalar {
            let bytes = &bytes[..dtype.size()];
            match dtype {
                $(DType::$dtype => bytemuck::pod_read_unaligned::<$type>(bytes).into(),)*
                _ => Scalar::Bool(bytes[0] != 0),
            }
        }
    };
}

numeric_elements!(u8: U8, i8: I8, i16: I16, i32: I32, i64: I64, f16: F16, bf16: BF16, f32: F32, f64: F64);

/// Appends `number` as an element of that dtype.
pub fn encode(dtype: DType, number: Scalar, bytes: &mut Vec<u8>) {
    let stored = number.stored_as(dtype);
    let (integer, real) = (stored.to_i64(), stored.to_f64());
    match dtype {
        DType::Bool | DType::U8 | DType::I8 => bytes.push(integer as u8),
        DType::I16 => bytes.extend((integer as i16).to_ne_bytes()),
        DType::I32 => bytes.extend((integer as i32).to_ne_bytes()),
        DType::I64 => bytes.extend(integer.to_ne_bytes()),
        DType::F16 => bytes.extend(f16::from_f32(real as f32).to_ne_bytes()),
        DType::BF16 => bytes.extend(bf16::from_f32(real as f32).to_ne_bytes()),
        DType::F32 => bytes.extend((real as f32).to_ne_bytes()),
        _ => bytes.extend(real.to_ne_bytes()),
    }
}
