//! `addmv` and `addbmm`, each as one `addmm`.

use opdock_base::ensure;

use super::product::{check_added, exact_shape, product_shape, sample_added};
use super::product::{sample_batched, sample_factors};
use crate::ops::batching::defined;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Scalar, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let addmv =
        "addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor";
    table
        .define(addmv, plan_addmv, sample_addmv, Bound::Sums)
        .means("Computes beta * self + alpha * (mat @ vec).")
        .batched(&[defined]);
    let addbmm = "addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor";
    table
        .define(addbmm, plan_addbmm, sample_addbmm, Bound::Sums)
        .means("Computes beta * self + alpha * (batch1 @ batch2), with the products summed over the batch.")
        .batched(&[defined]);
}

fn plan_addmv(args: Args<'_>) -> Result<Plan<'_>> {
    let (addend, a, b, beta, alpha): (&Tensor, &Tensor, &Tensor, Scalar, Scalar) = args.unpack()?;
    ensure!((a.rank(), b.rank()) == (2, 1), "mat ({a:?}) must have rank 2, and vec ({b:?}) rank 1");
    let shape = product_shape(a, b, ["mat", "vec"])?;
    check_added(args, &shape)?;
    Ok(Plan::new([OutputMeta::new(&shape, a.dtype())?], move || {
        let column: Tensor =
            call!("addmm", &addend.unsqueeze(-1)?, a, b.unsqueeze(1)?, beta, alpha)?;
        column.view(&shape)
    }))
}

fn plan_addbmm(args: Args<'_>) -> Result<Plan<'_>> {
    let (addend, a, b, beta, alpha): (&Tensor, &Tensor, &Tensor, Scalar, Scalar) = args.unpack()?;
    let shape = exact_shape(a, b, 3, ["batch1", "batch2"])?;
    check_added(args, &shape[1..])?;
    Ok(Plan::new([OutputMeta::new(&shape[1..], a.dtype())?], move || -> Result<Tensor> {
        let inner = shape[0] * a.shape()[2];
        let a = a.transpose(0, 1)?.reshape(&[shape[1], inner])?;
        call!("addmm", addend, a, b.reshape(&[inner, shape[2]])?, beta, alpha)
    }))
}

fn sample_addmv(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let [a, b] = sample_factors(s, &[])?;
    let b = s.tensor(&b.shape()[..1])?;
    sample_added(s, [a, b])
}

fn sample_addbmm(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let [a, b] = sample_batched(s)?;
    let addend = s.tensor(&[a.shape()[1], b.shape()[2]])?;
    let mut arguments = sample_added(s, [a, b])?;
    arguments[0] = addend.into();
    Ok(arguments)
}
