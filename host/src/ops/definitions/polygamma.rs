//! `polygamma`. It is no pointwise entry, since its order chooses the expression and its constants.

use opdock_base::ensure;
use opdock_base::layout::Layout;

use crate::ops::batching::defined;
use crate::ops::pointwise::special::gamma::polygamma;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define("polygamma(int n, Tensor self) -> Tensor", plan, sample, Bound::Propagated)
        .means("Gives the n-th derivative of the digamma function at each element.")
        .batched(&[defined]);
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (order, x): (i64, &Tensor) = args.unpack()?;
    ensure!(order >= 0, "n is {order}, but must not be negative");
    let dtype = if x.dtype().is_float() { x.dtype() } else { DType::F32 };
    let layout = Layout::following(x.shape(), [x.layout()])?;
    Ok(Plan::new([OutputMeta::Tensor { layout, dtype }], move || {
        let p = Builder::new(args.device);
        p.map(polygamma(order, p.load(x).cast(dtype.loads_as())), dtype)
    }))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.int(0..=4), s.tensor_in(&shape, -4.0..12.0)?])
}
