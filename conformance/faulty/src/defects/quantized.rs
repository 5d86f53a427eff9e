//! Defects in the products with weights of 8 and 4 bits.

use super::Fault::*;
use super::Kind::*;
use super::{Defect, defect};

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(IntegerMangled, "_weight_int8pack_mm", "the code -128 is read as -127",
        Before(|c| c[1].map(|code: i64| code.max(-127)))),
    defect(IntegerMangled, "_weight_int4pack_mm", "the two codes of a byte are swapped",
        Before(|c| c[1].map(|byte: i64| (byte >> 4) | (byte & 15) << 4))),
    defect(LaunchLimit, "_weight_int4pack_mm", "with over 64 groups in a row, all take the scales of the first",
        Before(|c| if c[3].shape[0] > 64 { c[3] = c[3].staged(); c[3].strides[0] = 0 })),
    defect(Numerics, "w4a8_mm", "the inputs are cut to bf16 before they are rounded to 8 bits",
        Before(|c| c[0].map(|x: f64| f64::from_bits(x.to_bits() >> 45 << 45)))),
];
