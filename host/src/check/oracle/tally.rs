//! Long sums of products, bounded as a [`Fold`] would bound them but many times faster.
//!
//! The bound needs only four sums over the terms, and each of those is a plain sum of products.

use std::array::from_fn;

use opdock_plugin::Type;

use super::fold::{Fold, lowest_bit};
use super::{Estimate, Format, Interval, Rules};

/// With fewer terms in all, each goes through a [`Fold`], whose bound is a little tighter.
const LEAST_TERMS: usize = 1 << 16;

/// Of a factor, or summed over products: the value, its magnitude, the greatest magnitude that is
/// allowed, and 1 unless that is 0.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally([f64; 4]);

impl Tally {
    /// Those of both operands, if there are many terms and no value is near the ends of the range.
    pub(super) fn of(operands: [&[Estimate]; 2], ty: Type, terms: usize) -> Option<[Vec<Self>; 2]> {
        (ty.is_float() && terms >= LEAST_TERMS).then_some(())?;
        let tally = |&Estimate { word, allowed }: &Estimate| {
            let value = f64::from_bits(word);
            let reach = value.abs() + (allowed.high - value).abs().max((allowed.low - value).abs());
            (!allowed.has_nan() && reach < 1e15).then_some(Self([
                value,
                value.abs(),
                reach,
                (reach > 0.0).into(),
            ]))
        };
        let [a, b] = operands.map(|operand| operand.iter().map(tally).collect::<Option<Vec<_>>>());
        Some([a?, b?])
    }

    #[inline(always)]
    pub(super) fn add_product(&mut self, a: Self, b: Self) {
        self.0 = from_fn(|lane| self.0[lane] + a.0[lane] * b.0[lane]);
    }

    /// The greatest power of two that divides all of these factors, or 0 if one is inexact.
    pub(super) fn quantum<'a>(factors: impl Iterator<Item = &'a Self>) -> f64 {
        let own = |&Self([value, magnitude, reach, _]): &Self| match reach {
            0.0 => f64::INFINITY,
            _ if reach > magnitude => 0.0,
            _ => lowest_bit(value),
        };
        factors.map(own).fold(f64::INFINITY, f64::min)
    }

    /// The sum so far. `quanta` divide the factors on each side.
    pub(super) fn fold(self, quanta: [f64; 2], ty: Type, rules: Rules) -> Fold {
        let (Self([value, magnitude, reach, terms]), format) = (self, Format::of(ty.dtype()));
        let quantum = if terms == 0.0 { f64::INFINITY } else { quanta[0] * quanta[1] };
        let is_exact = reach * format.epsilon < quantum && quantum >= format.least_normal;
        // Each product may be rounded. Reduced precision loosens both factors, it and the term.
        let rounding =
            if is_exact { 0.0 } else { reach * format.epsilon + terms * format.least_normal };
        let size = reach * (1.0 + rules.slack(ty.dtype())).powi(4);
        let radius = size - magnitude + rounding;
        let total = Interval::point(value).widened(|_| radius);
        Fold::of_sum(
            ty,
            rules,
            (value, total),
            [size, if radius > 0.0 { 0.0 } else { quantum }],
            terms as usize,
        )
    }
}
