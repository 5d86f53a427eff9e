//! The backward pass of weight normalization, `g * v / norm(v)`, with a norm for each index of `dim`.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::Reduction;

use crate::ops::batching::defined;
use crate::ops::definitions::indexing::lines::resized;
use crate::ops::definitions::nn::{check_count, check_operand, wide};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let schema = "_weight_norm_interface_backward(Tensor grad_w, Tensor saved_v, Tensor saved_g, Tensor saved_norms, int dim) -> (Tensor, Tensor)";
    table
        .define(schema, plan, sample, Bound::Sums)
        .means(
            "Gives the gradients of the direction v and the length g of a weight g * v / norm(v).",
        )
        .batched(&[defined]);
}

/// The shape of one norm for each index of `dim`.
fn norms_shape(shape: &[i64], dim: usize) -> Dims {
    resized(&Dims::from_elem(1, shape.len()), dim, shape[dim])
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, v, g, norms, dim): (&Tensor, &Tensor, &Tensor, &Tensor, i64) = args.unpack()?;
    DTypes::FLOATS.check(v.dtype(), "saved_v")?;
    ensure!(v.rank() > 0, "saved_v is 0-dimensional, and has no dim {dim}");
    let axis = v.axis(dim)?;
    let kept = norms_shape(v.shape(), axis);
    check_operand(grad, "grad_w", v.shape(), v.dtype())?;
    check_count(g, "saved_g", &kept, wide(v))?;
    check_count(norms, "saved_norms", &kept, wide(v))?;
    Ok(Plan::new(
        [OutputMeta::new(v.shape(), v.dtype())?, OutputMeta::new(g.shape(), g.dtype())?],
        move || {
            let p = Builder::new(args.device);
            let (length, norm) = (p.load(&g.reshape(&kept)?), p.load(&norms.reshape(&kept)?));
            let (grad, unit) = (p.load(grad), p.load(v) / norm);
            let others: Dims = (0..v.rank() as i64).filter(|&other| other != axis as i64).collect();
            let along = (grad * unit).over_row(Reduction::Sum);
            let across = length / norm * (grad - unit * along);
            let [across, along] = p.map_rows(&others, [(across, v.dtype()), (along, g.dtype())])?;
            Ok((across, along.view(g.shape())?))
        },
    ))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let dim = s.pick(&[0, shape.len() - 1]);
    let kept = norms_shape(&shape, dim);
    let norms = s.tensor_of(&kept, s.dtype.loads_as().dtype(), 4.0..16.0)?;
    Ok(values![s.tensor(&shape)?, s.tensor(&shape)?, s.tensor(&kept)?, norms, dim as i64])
}
