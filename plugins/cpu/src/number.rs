//! The arithmetic of the ABI, which programs and kernels share.

use std::ops::{Add, Mul, Sub};

/// A type that values are computed in. Integers wrap, and a NaN is never dropped.
pub(crate) trait Number: Copy + Default + PartialOrd + Send + Sync + 'static {
    /// The identities of [`Sum`], [`Product`], [`Min`] and [`Max`].
    const IDENTITIES: [Self; 4];

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }
}

macro_rules! numbers {
    ($($type:ty),* => $plus:ident, $minus:ident, $times:ident, $identities:expr) => {$(
        impl Number for $type {
            const IDENTITIES: [Self; 4] = $identities;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

numbers!(i32, i64, u32, u64 => wrapping_add, wrapping_sub, wrapping_mul, [0, 1, Self::MAX, Self::MIN]);
numbers!(f32, f64 => add, sub, mul, [-0.0, 1.0, Self::INFINITY, Self::NEG_INFINITY]);

/// A reduction as a type, so that a loop is compiled for each.
pub(crate) trait Combine: 'static {
    fn identity<T: Number>() -> T;
    fn combine<T: Number>(a: T, b: T) -> T;

    /// What a total starts from: the identity, but 0 in place of -0, as in ATen's sums.
    #[inline(always)]
    fn start<T: Number>() -> T {
        Self::identity::<T>().plus(T::default())
    }
}

macro_rules! reductions {
    ($($name:ident $method:ident $position:literal),*) => {$(
        pub(crate) struct $name;

        impl Combine for $name {
            #[inline(always)]
            fn identity<T: Number>() -> T {
                T::IDENTITIES[$position]
            }

            #[inline(always)]
            fn combine<T: Number>(a: T, b: T) -> T {
                a.$method(b)
            }
        }
    )*};
}

reductions!(Sum plus 0, Product times 1, Min lesser 2, Max greater 3);

/// Evaluates an expression with `$number` as the [`Number`] of a wide dtype and `$combine` as the
/// [`Combine`] of a reduction. It declines any others.
macro_rules! with_reduction {
    ($dtype:expr, $reduction:expr, |$number:ident, $combine:ident| $body:expr) => {
        $crate::number::with_wide!($dtype, |$number| {
            $crate::number::with_type!($reduction, opdock_plugin::Reduction, $combine, $body;
                Sum $crate::number::Sum, Product $crate::number::Product,
                Min $crate::number::Min, Max $crate::number::Max)
        })
    };
}

/// Evaluates an expression with `$number` as the [`Number`] of a wide dtype, or declines.
macro_rules! with_wide {
    ($dtype:expr, |$number:ident| $body:expr) => {
        $crate::number::with_type!($dtype, opdock_plugin::DType, $number, $body;
            I32 i32, I64 i64, F32 f32, F64 f64)
    };
}

macro_rules! with_type {
    ($code:expr, $codes:ty, $alias:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $code {
            $(<$codes>::$variant => {
                type $alias = $type;
                $body
            })*
            other => Err(opdock_plugin::Error::declined(format_args!("{other} is not supported"))),
        }
    };
}

/// Evaluates an expression with `$word` as the unsigned integer of that many bytes.
macro_rules! with_word {
    ($bytes:expr, |$word:ident| $body:expr) => {
        $crate::number::with_word!(@ $bytes, $word, $body; 4 => u32, 1 => u8, 2 => u16, _ => u64)
    };
    (@ $bytes:expr, $word:ident, $body:expr; $($size:pat => $type:ty),*) => {
        match $bytes {
            $($size => {
                type $word = $type;
                $body
            })*
        }
    };
}

pub(crate) use {with_reduction, with_type, with_wide, with_word};

/// Combines one or more values, in an order that vectorizes.
#[inline(always)]
pub(crate) fn fold<T: Copy>(values: &[T], combine: impl Fn(T, T) -> T) -> T {
    const LANES: usize = 16;
    let (blocks, rest) = values.as_chunks::<LANES>();
    let Some((&(mut folded), blocks)) = blocks.split_first() else {
        return rest[1..].iter().copied().fold(rest[0], combine);
    };
    for block in blocks {
        (0..LANES).for_each(|lane| folded[lane] = combine(folded[lane], block[lane]));
        // Else the compiler vectorizes across blocks, with gathers.
        std::hint::black_box(());
    }
    // Seeing the halves below, the compiler would split the vectors above to match.
    let mut folded = std::hint::black_box(folded);
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| folded[lane] = combine(folded[lane], folded[lane + half]));
    }
    rest.iter().copied().fold(folded[0], combine)
}

/// The bits of the nearest bf16, ties to even.
#[inline(always)]
pub(crate) fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x0040_0000 } else { rounded }) >> 16) as u16
}

#[inline(always)]
pub(crate) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}
