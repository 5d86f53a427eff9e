//! The backward pass of dropout. The forward pass is with the random numbers.

use opdock_plugin::DType;

use super::elementwise;
use crate::ops::batching::defined;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor",
            plan,
            sample,
            Bound::Propagated,
        )
        .batched(&[defined]);
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, mask, scale): (&Tensor, &Tensor, f64) = args.unpack()?;
    let (layout, dtype) = elementwise(&[grad, mask])?;
    let dtype = if dtype.is_float() { dtype } else { DType::F32 };
    Ok(Plan::new([OutputMeta::Tensor { layout, dtype }], move || {
        let p = Builder::new(grad.device());
        let [grad, mask] = [grad, mask].map(|operand| p.load(operand).cast(dtype.loads_as()));
        p.map(grad * mask * scale, dtype)
    }))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?, s.tensor_of(&shape, DType::Bool, 0.0..1.0)?, s.real(1.0..4.0)])
}
