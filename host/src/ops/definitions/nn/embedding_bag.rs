//! The sum, mean or maximum of each bag of a table's rows.

use opdock_base::ensure;
use opdock_base::promote::{DTypes, promote};
use opdock_plugin::{DType, Reduction, Type};

use super::blocks::blocks;
use super::embedding::{INDICES, occurrences, scatter_rows};
use super::{check_operand, take, wide};
use crate::ops::definitions::core::gather;
use crate::ops::definitions::indexing::lines::running_histogram;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::{Builder, identity};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) const SUM: i64 = 0;
pub(super) const MEAN: i64 = 1;
pub(super) const MAX: i64 = 2;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)",
            plan,
            sample,
            Bound::Sums,
        )
        .means("Looks up rows of weight, and gives the sum, mean or maximum of each bag of them.");
}

/// The results are the bags, each entry's bag, the bags' sizes, and the rows that their maxima come
/// from. As on ATen's CPU, the third is zeros for a sum, and the last repeats it but for a maximum.
fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (weight, indices, offsets, (), mode): (&Tensor, &Tensor, &Tensor, _, i64) =
        args.unpack()?;
    let (scales, has_last, padding): (Option<&Tensor>, bool, i64) = args.skip(6).unpack()?;
    DTypes::FLOATS.check(weight.dtype(), "weight")?;
    ensure!(weight.rank() == 2, "weight ({weight:?}) must have rank 2");
    check_entries(indices, offsets, mode, scales, weight.dtype())?;
    let (count, width) = (offsets.numel() - i64::from(has_last), weight.shape()[1]);
    ensure!(count >= 0, "offsets is empty, so it has no last offset");
    // Where ATen's CPU sums without the entries' bags, it returns none.
    let dense = weight.strides()[1] == 1 && scales.is_none_or(|scales| scales.strides() == [1]);
    let unlisted = mode == SUM && weight.dtype() != DType::F64 && padding < 0 && dense;
    let (listed, shape) = (if unlisted { 0 } else { indices.numel() }, [count, width]);
    let dtype = promote(indices.dtype(), offsets.dtype());
    let metas = [
        OutputMeta::new(&shape, weight.dtype())?,
        OutputMeta::new(&[listed], dtype)?,
        OutputMeta::new(&[count], dtype)?,
        OutputMeta::new(if mode == MAX { &shape } else { &shape[..1] }, dtype)?,
    ];
    let plan = Plan::new(metas, move || {
        let p = Builder::new(weight.device());
        let owners = owners(offsets, indices.numel())?;
        let row = p.load(indices).cast(Type::I64);
        let bag = row.eq(padding).select(-1, p.load(&owners));
        let [rows, members] = p.map_many([(row, DType::I64), (bag, DType::I64)])?;
        let (bags, owners) = (Bags { rows, members, count }, owners.narrow(0, 0, listed)?);
        if mode == SUM {
            let zeros = Tensor::zeros(weight.device(), &[count], dtype)?;
            return Ok((bags.sums(weight, scales)?, owners, zeros.clone(), zeros));
        }
        let sizes = occurrences(&bags.members, count)?;
        if mode == MEAN {
            let means = p.load(&bags.sums(weight, None)?) / p.load(&sizes.unsqueeze(1)?).max(1);
            return Ok((p.map(means, weight.dtype())?, owners, sizes.clone(), sizes));
        }
        let winners = bags.winners(weight)?;
        let maxima = gather(&weight.unsqueeze(0)?, &winners.unsqueeze(0)?)?.view(&shape)?;
        Ok((maxima, owners, sizes, winners.maximum(0)?))
    });
    Ok(plan.checking(move || {
        check_range(indices, "indices", 0..weight.shape()[0], None)?;
        check_offsets(offsets, indices.numel())
    }))
}

/// Checks the arguments that say what is in each bag, beside a table of `dtype`.
pub(super) fn check_entries(
    indices: &Tensor,
    offsets: &Tensor,
    mode: i64,
    scales: Option<&Tensor>,
    dtype: DType,
) -> Result<()> {
    for (name, tensor) in [("indices", indices), ("offsets", offsets)] {
        INDICES.check(tensor.dtype(), name)?;
        ensure!(tensor.rank() == 1, "{name} ({tensor:?}) must have rank 1");
    }
    ensure!((SUM..=MAX).contains(&mode), "mode must be 0, 1 or 2, not {mode}");
    if let Some(scales) = scales {
        ensure!(mode == SUM, "per_sample_weights go with a sum alone");
        check_operand(scales, "per_sample_weights", indices.shape(), dtype)?;
    }
    Ok(())
}

/// Each entry's bag.
pub(super) fn owners(offsets: &Tensor, entries: i64) -> Result<Tensor> {
    running_histogram(&offsets.to_dtype(DType::I64)?, entries)?.sub(1)
}

pub(super) fn check_offsets(offsets: &Tensor, entries: i64) -> Result<()> {
    check_range(&offsets.slice(0, 0, 1, 1)?, "offsets[0]", 0..1, None)?;
    check_range(offsets, "offsets", 0..entries + 1, None)?;
    let steps = offsets.slice(0, 1, i64::MAX, 1)?.sub(&offsets.slice(0, 0, -1, 1)?)?;
    check_range(&steps, "a step between offsets", 0..entries + 1, None)
}

pub(super) struct Bags {
    /// Each entry's row of the table.
    pub(super) rows: Tensor,
    /// Each entry's bag, which is out of range for padding.
    pub(super) members: Tensor,
    pub(super) count: i64,
}

impl Bags {
    pub(super) fn sums(&self, weight: &Tensor, scales: Option<&Tensor>) -> Result<Tensor> {
        let width = weight.shape()[1];
        let sums = Tensor::zeros(weight.device(), &[self.count, width], wide(weight))?;
        for block in blocks(weight.device(), self.rows.shape(), width) {
            let mut rows = take(weight, 0, &block.of(&self.rows, [0])?)?.to_dtype(wide(weight))?;
            if let Some(scales) = scales {
                rows = rows.mul(&block.of(scales, [0])?.unsqueeze(1)?)?;
            }
            scatter_rows(&sums, &block.of(&self.members, [0])?, &rows, Reduction::Sum)?;
        }
        Ok(sums)
    }

    /// For each bag and column, the row of its first greatest element, or -1 if it has none. As in
    /// ATen, a NaN counts only as the first of its bag.
    fn winners(&self, weight: &Tensor) -> Result<Tensor> {
        let (device, entries, width) = (weight.device(), self.rows.numel(), weight.shape()[1]);
        // Each bag's reduction of its entries.
        let reduced = |reduction, values: &Tensor| {
            let (shape, dtype) = ([self.count, values.shape()[1]], values.dtype());
            let result = Tensor::full(device, &shape, identity(reduction, dtype), dtype)?;
            scatter_rows(&result, &self.members, values, reduction).map(|()| result)
        };
        let p = Builder::new(device);
        let entry = p.index(&[entries, 1]);
        let firsts = reduced(Reduction::Min, &p.map(entry, DType::I64)?)?;
        let is_first = entry.eq(p.load(&take(&firsts, 0, &self.members)?));
        let is_first = p.map(is_first, DType::Bool)?;
        let winners = Tensor::empty(device, &[self.count, width], DType::I64)?;
        for block in blocks(device, &[width], entries) {
            let p = Builder::new(device);
            let x = p.load(&take(&block.of(weight, [1])?, 0, &self.rows)?);
            let counts = !x.is_nan() | p.load(&is_first);
            let keys = p.map(counts.select(x, f64::NEG_INFINITY), wide(weight))?;
            let greatest = p.load(&take(&reduced(Reduction::Max, &keys)?, 0, &self.members)?);
            let wins = x.eq(greatest) | (x.is_nan() & counts);
            let candidates = p.map(wins.select(p.index(&[entries, 1]), entries), DType::I64)?;
            let first = reduced(Reduction::Min, &candidates)?;
            let row = p.load(&first).lt(entries).select(p.load(&take(&self.rows, 0, &first)?), -1);
            p.store(&[(row, &block.of(&winners, [1])?)])?;
        }
        Ok(winners)
    }
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dtype) = (s.shape(2..=2), s.pick(&[DType::I64, DType::I32]));
    let (entries, rows, mode, has_last) =
        (shape[0], s.int(1..=shape[0] + 3), s.int(SUM..=MAX), s.flag());
    let mut offsets: Vec<i64> = (0..s.int(0..=entries / 2)).map(|_| s.int(0..=entries)).collect();
    offsets.extend([0].into_iter().chain(has_last.then_some(entries)));
    offsets.sort_unstable();
    let offsets: Vec<_> = offsets.into_iter().map(Into::into).collect();
    let offsets = Tensor::from_scalars(s.device, &offsets, &[offsets.len() as i64], dtype)?;
    let (weight, indices) =
        (s.tensor(&[rows, shape[1]])?, s.tensor_of(&[entries], dtype, 0.0..rows as f64)?);
    let scales = if mode == SUM { s.maybe(|s| s.tensor(&[entries]))? } else { None };
    Ok(values![weight, indices, offsets, false, mode, false, scales, has_last, s.int(-1..=0)])
}
