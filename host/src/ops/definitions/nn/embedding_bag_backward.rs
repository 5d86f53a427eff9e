//! The gradients of `_embedding_bag`: of its table, and of its entries' weights.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::blocks::blocks;
use super::embedding::INDICES;
use super::embedding_bag::{Bags, MAX, MEAN, SUM, check_entries, check_offsets, owners};
use super::{check_operand, take, wide};
use crate::ops::definitions::core::scatter;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table.define(
        "_embedding_bag_backward(Tensor grad, Tensor indices, Tensor offsets, Tensor offset2bag, Tensor bag_size, Tensor maximum_indices, SymInt num_weights, bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, int padding_idx=-1) -> Tensor",
        plan_table,
        |s| sample(s, true),
        Bound::Sums,
    );
    table
        .define(
            "_embedding_bag_per_sample_weights_backward(Tensor grad, Tensor weight, Tensor indices, Tensor offsets, Tensor offset2bag, int mode, int padding_idx=-1) -> Tensor",
            plan_weights,
            |s| sample(s, false),
            Bound::Sums,
        )
        .means("Gives the gradient of per_sample_weights in _embedding_bag: the dot product of each entry's row and its bag's gradient.");
}

/// The number of bags, and the width of a row.
fn extents(grad: &Tensor, offsets: &Tensor) -> Result<(i64, i64)> {
    DTypes::FLOATS.check(grad.dtype(), "grad")?;
    ensure!(
        grad.rank() == 2 && (0..=1).contains(&(offsets.numel() - grad.shape()[0])),
        "grad ({grad:?}) must have a row for each bag of offsets ({offsets:?})"
    );
    Ok((grad.shape()[0], grad.shape()[1]))
}

fn plan_table(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, indices, offsets, (), sizes, winners): (
        &Tensor,
        &Tensor,
        &Tensor,
        _,
        &Tensor,
        &Tensor,
    ) = args.unpack()?;
    let (rows, by_frequency, mode, sparse, scales, padding): (
        i64,
        bool,
        i64,
        bool,
        Option<&Tensor>,
        i64,
    ) = args.skip(6).unpack()?;
    let (bags, width) = extents(grad, offsets)?;
    check_entries(indices, offsets, mode, scales, grad.dtype())?;
    ensure!(!sparse && !by_frequency, "sparse and scale_grad_by_freq are not supported");
    if mode != SUM {
        INDICES.check(sizes.dtype(), "bag_size")?;
        ensure!(
            sizes.rank() == 1 && sizes.numel() >= bags,
            "bag_size ({sizes:?}) must have {bags} sizes"
        );
    }
    if mode == MAX {
        INDICES.check(winners.dtype(), "maximum_indices")?;
        check_operand(winners, "maximum_indices", grad.shape(), winners.dtype())?;
    }
    let plan = Plan::new([OutputMeta::new(&[rows, width], grad.dtype())?], move || {
        let p = Builder::new(args.device);
        let size = || sizes.narrow(0, 0, bags)?.unsqueeze(1).map(|sizes| p.load(&sizes));
        if mode == MAX {
            let winners = p.map(size()?.gt(0).select(p.load(winners), -1), DType::I64)?;
            let sums = Tensor::zeros(args.device, &[1, rows, width], wide(grad))?;
            scatter(&sums, &winners.unsqueeze(0)?, &grad.unsqueeze(0)?, Some(Reduction::Sum))?;
            return sums.select(0, 0);
        }
        let shares = match mode {
            MEAN => p.map(p.load(grad) / size()?.max(1), wide(grad))?,
            _ => grad.clone(),
        };
        // The forward sum, with the parts of the bags and of the table's rows exchanged.
        let row = p.load(&indices.to_dtype(DType::I64)?);
        let members = p.map(row.eq(padding).select(-1, row), DType::I64)?;
        Bags { rows: owners(offsets, indices.numel())?, members, count: rows }.sums(&shares, scales)
    });
    Ok(plan.checking(move || match mode {
        MAX => check_range(winners, "maximum_indices", 0..rows, None),
        _ => check_range(indices, "indices", 0..rows, None)
            .and_then(|()| check_offsets(offsets, indices.numel())),
    }))
}

fn plan_weights(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, weight, indices, offsets, (), mode, padding): (
        &Tensor,
        &Tensor,
        &Tensor,
        &Tensor,
        _,
        i64,
        i64,
    ) = args.unpack()?;
    let ((_, width), rows) = (extents(grad, offsets)?, weight.size(0)?);
    check_operand(weight, "weight", &[rows, width], grad.dtype())?;
    check_entries(indices, offsets, mode, None, grad.dtype())?;
    ensure!(mode == SUM, "per_sample_weights go with a sum alone");
    let plan = Plan::new([OutputMeta::new(indices.shape(), grad.dtype())?], move || {
        let (indices, owners) = (indices.to_dtype(DType::I64)?, owners(offsets, indices.numel())?);
        let dots = blocks(args.device, indices.shape(), width).map(|block| {
            let (p, rows) = (Builder::new(args.device), block.of(&indices, [0])?);
            let product = p.load(&take(weight, 0, &rows)?)
                * p.load(&take(grad, 0, &block.of(&owners, [0])?)?);
            let counted = p.load(&rows.unsqueeze(1)?).eq(padding).select(0, product);
            p.reduce(Reduction::Sum, counted, &[1], false, grad.dtype())
        });
        Tensor::cat(&dots.collect::<Result<Vec<_>>>()?, 0)
    });
    Ok(plan.checking(move || {
        check_range(indices, "indices", 0..rows, None)?;
        check_offsets(offsets, indices.numel())
    }))
}

/// A kernel may rely on any result of the forward pass, so they all agree with the entries.
fn sample(s: &mut Sampler<'_>, of_table: bool) -> Result<Vec<Value>> {
    let (shape, rows, padding) = (s.shape(2..=2), s.int(1..=9), s.int(-1..=0));
    let [mut indices, mut offsets, mut owners, mut sizes, mut winners]: [Vec<i64>; 5] =
        Default::default();
    for bag in 0..shape[0] {
        offsets.push(indices.len() as i64);
        let mut entries: Vec<i64> = (0..s.int(0..=3)).map(|_| s.int(0..=rows - 1)).collect();
        indices.extend(&entries);
        owners.resize(indices.len(), bag);
        entries.retain(|&row| row != padding);
        sizes.push(entries.len() as i64);
        winners
            .extend((0..shape[1]).map(|_| if entries.is_empty() { 0 } else { s.pick(&entries) }));
    }
    let [indices, offsets, owners, sizes] = [indices, offsets, owners, sizes]
        .map(|list| Tensor::from_slice(s.device, &list, &[list.len() as i64]));
    let (grad, indices, mode) = (s.tensor(&shape)?, indices?, s.int(SUM..=MAX));
    if !of_table {
        return Ok(values![
            grad,
            s.tensor(&[rows, shape[1]])?,
            indices,
            offsets?,
            owners?,
            SUM,
            padding
        ]);
    }
    let winners = Tensor::from_slice(s.device, &winners, &shape)?;
    let scales = if mode == SUM { s.maybe(|s| s.tensor(indices.shape()))? } else { None };
    let entries = values![grad, indices, offsets?, owners?, sizes?, winners];
    Ok([entries, values![rows, false, mode, false, scales, padding]].concat())
}
