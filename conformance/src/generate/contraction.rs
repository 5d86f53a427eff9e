//! Programs whose results show whether a product was rounded before it was added.

use opdock_plugin::program::InputKind::{self, Tensor};
use opdock_plugin::program::Opcode::{Add, Barrier, Lt, Mul, Neg, Select, Sub};
use opdock_plugin::program::Program;
use opdock_plugin::{Reduction, Type};

use super::sketch::Sketch;
use crate::description::Limits;

/// Why a product must be rounded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Promise {
    /// A barrier follows it.
    Barrier,
    /// The driver declares `never_contracts`.
    NeverContracts,
}

impl Promise {
    /// Those that a driver makes.
    pub(super) fn all(limits: &Limits) -> impl Iterator<Item = Self> {
        let barrier = limits.opcodes.contains(&Barrier).then_some(Self::Barrier);
        barrier.into_iter().chain(limits.never_contracts.then_some(Self::NeverContracts))
    }

    fn rounded(self, sketch: &mut Sketch<'_>, value: u32) -> u32 {
        if self == Self::Barrier { sketch.apply(Barrier, &[value]) } else { value }
    }

    fn product(self, sketch: &mut Sketch<'_>, factors: [u32; 2]) -> u32 {
        let product = sketch.apply(Mul, &factors);
        self.rounded(sketch, product)
    }
}

/// Each form of a multiply-add. The forms have different products, since a compiler may fuse only
/// one that has a single use.
pub(super) fn additions(
    limits: &Limits,
    ty: Type,
    kind: InputKind,
    promise: Promise,
) -> Sketch<'_> {
    let mut sketch = Sketch::new(limits);
    let [a, b, c] = [(); 3].map(|()| sketch.operand(kind, ty));
    let scalar = sketch.scalar(ty);
    let pairs =
        [[a, b], [b, c], [a, scalar], [a, c], [a, a], [b, b], [c, c], [b, scalar], [scalar, b]];
    let [ab, bc, scaled, ac, aa, bb, cc, first, second] =
        pairs.map(|factors| promise.product(&mut sketch, factors));
    let negated = sketch.apply(Neg, &[aa]);
    let forms = [
        (Add, [ab, c]),
        (Add, [a, bc]),
        (Sub, [scaled, b]),
        (Sub, [b, ac]),
        (Add, [negated, b]),
        (Add, [bb, cc]),
        // This is 0, so an error shows even in a narrow dtype.
        (Sub, [first, second]),
    ];
    for (opcode, operands) in forms {
        let value = sketch.apply(opcode, &operands);
        sketch.store(value);
    }
    // A barrier must also pass every value on as it is.
    if promise == Promise::Barrier {
        let kept = promise.rounded(&mut sketch, c);
        sketch.store(kept);
    }
    sketch
}

/// A program whose output is the sum of [`unit_products`].
pub(super) fn sum(limits: &Limits, ty: Type, promise: Promise) -> Option<Program> {
    let mut sketch = Sketch::new(limits);
    let term = unit_products(&mut sketch, ty, promise);
    sketch.store_as(term, ty.dtype(), Some(Reduction::Sum));
    sketch.finish()
}

/// ±⅓ × 3 for each element. Rounded, it is ±1, so a sum of these has one right value in any order.
/// The bound of a sum of other terms would hide a contraction.
pub(super) fn unit_products(sketch: &mut Sketch<'_>, ty: Type, promise: Promise) -> u32 {
    let [zero, third, minus_third, three] =
        [0.0, 1.0 / 3.0, -1.0 / 3.0, 3.0].map(|real: f64| sketch.constant(ty, real.to_bits()));
    let value = sketch.operand(Tensor, ty);
    let is_negative = sketch.apply(Lt, &[value, zero]);
    let factor = sketch.apply(Select, &[is_negative, minus_third, third]);
    promise.product(sketch, [factor, three])
}
