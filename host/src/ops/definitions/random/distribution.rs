//! From random bits to the values of a distribution.
//!
//! A driver may fuse a multiplication with an addition, and the reference rounds late. So for the
//! same bits everywhere, a value is an integer until an exact scaling, or is rounded just once.
//! Only normal and exponential values go through functions that devices round differently.

use std::f64::consts::TAU;

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::Type;

use super::grid::{Grid, counts_to};
use super::philox::Bits;
use crate::ops::definitions::core::wide;
use crate::ops::program::Expr;
use crate::{DType, Result, Scalar};

/// The values of one word.
const WORD: f64 = (1_u64 << 32) as f64;

/// A distribution whose parameters suit a dtype.
#[derive(Clone, Copy)]
pub(super) enum Distribution {
    /// `step` times one of `count` integers from `first`, kept within `held`.
    Evenly {
        first: i64,
        count: u128,
        step: f64,
        held: [f64; 2],
    },
    Bernoulli {
        p: f64,
    },
    Normal {
        mean: f64,
        deviation: f64,
    },
    Exponential {
        rate: f64,
    },
}

impl Distribution {
    /// Over `from..to`, on the finest even grid that the computing type holds throughout.
    pub(super) fn uniform(from: f64, to: f64, dtype: DType) -> Result<Self> {
        DTypes::FLOATS.check(dtype, "the dtype")?;
        let highest = Scalar::finite_range(dtype).1.to_f64();
        ensure!(
            -highest <= from && from <= to && to <= highest && to - from <= highest,
            "from {from:?} to {to:?} is not a range that {dtype} can hold"
        );
        let (grid, step) = (Grid::of(dtype), Grid::of(wide(dtype)).step(from.abs().max(to.abs())));
        let [first, end] = [from, to].map(|bound| (bound / step).ceil() as i64);
        let held = match [grid.ceil(from), grid.below(to)] {
            // A range too narrow to hold a number gives its start.
            [least, greatest] if least > greatest => {
                [Scalar::Float(from).stored_as(dtype).to_f64(); 2]
            }
            held => held,
        };
        Ok(Self::Evenly { first, count: (end - first).max(1) as u128, step, held })
    }

    /// Over the integers of `from..to`. Without `to`, up to the greatest that `dtype` counts to.
    pub(super) fn integers(from: i64, to: Option<i64>, dtype: DType) -> Result<Self> {
        let grid = Grid::of(dtype);
        let (lowest, highest) = Scalar::finite_range(dtype);
        let end = to.map_or(i128::from(counts_to(dtype)) + 1, i128::from);
        ensure!(i128::from(from) < end, "from {from} is not less than to {end}");
        // Far from zero a float holds only some integers, and rounding must not leave the range.
        let held = [grid.ceil(rounded_up(from.into())), grid.below(rounded_up(end))];
        ensure!(
            from >= lowest.to_i64()
                && end - 1 <= highest.to_i64().into()
                && (!dtype.is_float() || held[0] <= held[1]),
            "from {from} to {end} is not a range that {dtype} can hold"
        );
        Ok(Self::Evenly { first: from, count: end.abs_diff(from.into()), step: 1.0, held })
    }

    pub(super) fn bernoulli(p: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&p), "p is {p:?}, but must lie between 0 and 1");
        Ok(Self::Bernoulli { p })
    }

    pub(super) fn normal(mean: f64, deviation: f64, dtype: DType) -> Result<Self> {
        DTypes::FLOATS.check(dtype, "the dtype")?;
        ensure!(deviation >= 0.0, "std is {deviation:?}, but must be 0 or more");
        Ok(Self::Normal { mean, deviation })
    }

    pub(super) fn exponential(rate: f64, dtype: DType) -> Result<Self> {
        DTypes::FLOATS.check(dtype, "the dtype")?;
        ensure!(rate > 0.0, "lambd is {rate:?}, but must be positive");
        Ok(Self::Exponential { rate })
    }

    /// The value to store in a tensor of `dtype`.
    pub(super) fn draw(self, bits: Bits<'_>, dtype: DType) -> Expr<'_> {
        let ty = dtype.loads_as();
        match self {
            Self::Evenly { first, count, step, held: [least, greatest] } => {
                let integer = bits.below(count) + first;
                match dtype.is_float() {
                    true => (integer.cast(ty) * step).max(least).min(greatest),
                    false => integer,
                }
            }
            Self::Bernoulli { p } => bits.0[0].cast(Type::I64).lt((p * WORD) as i64),
            // Box and Muller's transform.
            Self::Normal { mean, deviation } => {
                let [radius, angle] = fractions(bits, ty);
                (radius.log() * -2.0).sqrt() * (angle * TAU).cos() * deviation + mean
            }
            Self::Exponential { rate } => {
                // Callers divide by the result, so it must not be the logarithm of 1.
                let fraction = fractions(bits, ty)[0].min(Grid::of(wide(dtype)).below(1.0));
                fraction.log() / -rate
            }
        }
    }
}

fn rounded_up(integer: i128) -> f64 {
    let nearest = integer as f64;
    if (nearest as i128) < integer { nearest.next_up() } else { nearest }
}

/// True with the probability `p`, just as [`Distribution::Bernoulli`] is.
pub(super) fn succeeds<'g>(bits: Bits<'g>, p: Expr<'g>) -> Expr<'g> {
    bits.0[0].cast(Type::I64).lt((p * WORD).cast(Type::I64))
}

/// Two floats in (0, 1]. They keep all their bits near 0, where a distribution's tail comes from.
fn fractions(bits: Bits<'_>, ty: Type) -> [Expr<'_>; 2] {
    let (words, values) =
        if ty == Type::F64 { (bits.wide(), WORD * WORD) } else { ([bits.0[0], bits.0[1]], WORD) };
    words.map(|word| (word | 1).cast(ty) * values.recip())
}
