//! Defects in `core::matmul_add(a, b, addend?, out)`.

use opdock_plugin::{DType, Result};

use super::Fault::*;
use super::Kind::*;
use super::{Defect, defect, lose};
use crate::call::{Argument, Call};

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(NarrowAccumulator, "core::matmul_add/bf16", "the product is rounded before the addend is added",
        Instead(round_twice)),
    defect(NarrowAccumulator, "core::matmul_add/f16", "an f32 result passes through f16",
        After(|c| c[3].copy_from(&c[3].cast(DType::F16)))),
    defect(NarrowAccumulator, "core::matmul_add/bf16", "an f32 addend passes through bf16",
        Before(|c| if has_addend(c) { c[2] = c[2].cast(DType::BF16) })),
    defect(Aliasing, "core::matmul_add/f32", "out is cleared before the addend, which it may be, is read",
        Before(|c| c[3].update(|_| 0.0))),
    defect(IgnoredOperandRead, "core::matmul_add/f64", "with no addend, out is scaled by 0 and added",
        Before(|c| if !has_addend(c) { c.arguments[2] = c.arguments[3].clone(); c[2].map(|x: f64| 0.0 * x) })),
    defect(StridedWriteLost, "core::matmul_add/f32", "an out whose rows are not dense is not copied back",
        Before(|c| if c[3].row() > 1 && c[3].strides[2] != 1 { lose(&mut c[3]) })),
    defect(StridedInputReadAsDense, "core::matmul_add/f16", "a bias for each row is read as one for each column",
        Before(|c| if has_addend(c) && c[2].strides[2] == 0 { c[2].strides.swap(1, 2) })),
];

fn has_addend(call: &Call) -> bool {
    call.arguments[2].view().is_some()
}

fn round_twice(call: Call) -> Result<()> {
    let Some(addend) = call.arguments[2].view().filter(|_| call[3].dtype == call[0].dtype) else {
        return call.run();
    };
    let (mut terms, mut product) = (addend.read::<f64>().into_iter(), call.clone());
    product.arguments[2] = Argument::Absent;
    product.run()?;
    call[3].update(|sum: f64| sum + terms.next().unwrap_or_default());
    Ok(())
}
