//! The named kernels of the core, on estimates.

use std::iter::zip;

use opdock_driver::reference::arithmetic::sort_order;
use opdock_plugin::program::Opcode;
use opdock_plugin::{
    DType, Error, Kernel, KernelCall, KernelInfo, Reduction, Result, Tensor, Type,
};

use super::fold::Fold;
use super::memory::Buffer;
use super::tally::Tally;
use super::{Estimate, Freedom, Oracle, Rules, STATE, convolution};
use crate::check::case::positions;

pub(super) type Call<'a> = KernelCall<'a, Buffer>;
type Run = fn(&Call<'_>, Rules) -> Result<()>;

pub(super) fn all() -> Vec<Kernel<Oracle>> {
    let kernels: [(&str, Run); 8] = [
        ("core::matmul", matmul),
        ("core::matmul_add", matmul_add),
        ("core::gather", gather),
        ("core::scatter", scatter),
        ("core::scan", scan),
        ("core::sort", sort),
        ("convolution", convolution::forward),
        ("convolution_backward", convolution::backward),
    ];
    let kernel = |(name, run): (&str, Run)| {
        let info = KernelInfo::new(name, DType::ALL).strided();
        Kernel::new(info, move |_, call| run(call, STATE.with_borrow(|state| state.rules)))
    };
    kernels.map(kernel).into()
}

/// The elements of a tensor in row-major order, and its extents.
fn load<const RANK: usize>(
    tensor: &Tensor<'_, Buffer>,
    rules: Rules,
) -> Result<(Vec<Estimate>, [usize; RANK])> {
    let shape = <[i64; RANK]>::try_from(tensor.shape)?.map(|extent| extent as usize);
    Ok((elements(tensor, rules), shape))
}

fn places(tensor: &Tensor<'_, Buffer>) -> impl Iterator<Item = i64> + use<> {
    positions(tensor.offset, tensor.shape, tensor.strides).into_iter()
}

pub(super) fn elements(tensor: &Tensor<'_, Buffer>, rules: Rules) -> Vec<Estimate> {
    tensor.buffer.load(tensor.dtype, places(tensor), rules)
}

pub(super) fn store(
    tensor: &Tensor<'_, Buffer>,
    values: Vec<Estimate>,
    rules: Rules,
) -> Result<()> {
    tensor.buffer.store(tensor.dtype, zip(places(tensor), values), rules);
    Ok(())
}

fn matmul(call: &Call<'_>, rules: Rules) -> Result<()> {
    multiply(call, None, &call.outputs.tensor(0)?, rules)
}

fn matmul_add(call: &Call<'_>, rules: Rules) -> Result<()> {
    multiply(call, call.arguments.optional_tensor(2)?, &call.arguments.tensor(3)?, rules)
}

/// One term of a sum of products.
pub(super) fn product(x: Estimate, y: Estimate, ty: Type, rules: Rules) -> Estimate {
    let stepwise = Rules { freedom: Freedom::None, ..rules };
    match ty.is_float() {
        true => Estimate {
            word: (f64::from_bits(x.word) * f64::from_bits(y.word)).to_bits(),
            allowed: stepwise.apply(Opcode::Mul, ty.dtype(), [x.allowed, y.allowed], true),
        },
        false => Estimate::integer(x.word.wrapping_mul(y.word), x.is_exact() && y.is_exact()),
    }
}

/// The product of the first two arguments. An addend is one more term of each sum.
fn multiply(
    call: &Call<'_>,
    addend: Option<Tensor<'_, Buffer>>,
    output: &Tensor<'_, Buffer>,
    rules: Rules,
) -> Result<()> {
    let addend = addend.map(|addend| load::<3>(&addend, rules)).transpose()?;
    let (a, [_, rows, depth]) = load(&call.arguments.tensor(0)?, rules)?;
    let (b, [_, _, columns]) = load(&call.arguments.tensor(1)?, rules)?;
    let ty = output.dtype.loads_as();
    // A definition pads with zeros where a kernel may as well leave the term out.
    let term = |x: Estimate, y: Estimate| {
        let (product, zero) =
            (product(x, y, ty, rules), x.allowed.has_zero() || y.allowed.has_zero());
        let optional = rules.freedom == Freedom::Algorithm
            && ty.is_float()
            && zero
            && product.allowed.has_nan();
        if optional { product.unconstrained() } else { product }
    };
    let mut sums = Vec::with_capacity(output.numel());
    let mut finish = |mut sum: Fold| {
        addend.iter().for_each(|(terms, _)| sum.push(terms[sums.len()]));
        sums.push(sum.result());
    };
    if let Some([a, b]) = Tally::of([&a, &b], ty, output.numel() * depth) {
        for (a, b) in zip(a.chunks(rows * depth), b.chunks(depth * columns)) {
            let quanta = (0..columns).map(|at| Tally::quantum(b[at..].iter().step_by(columns)));
            let quanta = Vec::from_iter(quanta);
            for left in a.chunks(depth) {
                let (mut row, own) = (vec![Tally::default(); columns], Tally::quantum(left.iter()));
                for (&x, right) in zip(left, b.chunks(columns)) {
                    zip(&mut row, right).for_each(|(sum, &y)| sum.add_product(x, y));
                }
                zip(row, &quanta).for_each(|(sum, &it)| finish(sum.fold([own, it], ty, rules)));
            }
        }
    } else {
        for (row, left) in a.chunks(depth).enumerate() {
            for column in 0..columns {
                let right = b[row / rows * depth * columns + column..].iter().step_by(columns);
                let mut sum = Fold::new(Reduction::Sum, ty, rules);
                zip(left, right).for_each(|(&x, &y)| sum.push(term(x, y)));
                finish(sum);
            }
        }
    }
    store(output, sums, rules)
}

/// Where element `at` of an index of shape `[_, count, inner]` leads in `[_, length, inner]`.
fn indexed(at: usize, index: u64, [count, length, inner]: [usize; 3]) -> Option<usize> {
    let outer = at / (count * inner);
    (index < length as u64).then(|| (outer * length + index as usize) * inner + at % inner)
}

fn gather(call: &Call<'_>, rules: Rules) -> Result<()> {
    let output = call.outputs.tensor(0)?;
    let (source, [_, length, inner]) = load(&call.arguments.tensor(0)?, rules)?;
    let (indices, [_, count, _]) = load(&call.arguments.tensor(1)?, rules)?;
    let zero = Estimate::exact(output.dtype.loads_as(), 0);
    let values = indices.iter().enumerate().map(|(at, index)| {
        let value = indexed(at, index.word, [count, length, inner]).map_or(zero, |at| source[at]);
        if index.is_exact() { value } else { value.unconstrained() }
    });
    store(&output, values.collect(), rules)
}

fn scatter(call: &Call<'_>, rules: Rules) -> Result<()> {
    let (target, reduction) = (call.arguments.tensor(0)?, call.arguments.reduction(3)?);
    let (mut values, [_, length, inner]) = load(&target, rules)?;
    let (indices, [_, count, _]) = load(&call.arguments.tensor(1)?, rules)?;
    let (source, _) = load::<3>(&call.arguments.tensor(2)?, rules)?;
    let place =
        |at: usize| Some((indexed(at, indices[at].word, [count, length, inner])?, source[at]));
    let mut updates: Vec<(usize, Estimate)> = (0..indices.len()).filter_map(place).collect();
    updates.sort_by_key(|update| update.0);
    let ty = target.dtype.loads_as();
    for duplicates in updates.chunk_by(|a, b| a.0 == b.0) {
        let (value, terms) =
            (&mut values[duplicates[0].0], duplicates.iter().map(|update| update.1));
        *value = match reduction {
            None => terms.reduce(|earlier, later| later.or(earlier, ty)).unwrap_or(*value),
            Some(reduction) => {
                let mut fold = Fold::new(reduction, ty, rules);
                terms.chain([*value]).for_each(|term| fold.push(term));
                fold.result()
            }
        };
    }
    if !indices.iter().all(|index| index.is_exact()) {
        values.iter_mut().for_each(|value| *value = value.unconstrained());
    }
    store(&target, values, rules)
}

fn scan(call: &Call<'_>, rules: Rules) -> Result<()> {
    let output = call.outputs.tensor(0)?;
    let (mut values, [_, length, inner]) = load(&call.arguments.tensor(0)?, rules)?;
    let reduction = call.arguments.reduction(1)?.ok_or_else(|| Error::failed("no reduction"))?;
    for block in values.chunks_mut(length * inner) {
        for line in 0..inner {
            let mut fold = Fold::new(reduction, output.dtype.loads_as(), rules);
            for value in block[line..].iter_mut().step_by(inner) {
                fold.push(*value);
                *value = fold.result();
            }
        }
    }
    store(&output, values, rules)
}

fn sort(call: &Call<'_>, rules: Rules) -> Result<()> {
    let (keys, descending) = (call.arguments.tensor(0)?, call.arguments.flag(1)?);
    let ((values, [_, length]), ty) = (load(&keys, rules)?, keys.dtype.loads_as());
    let columns = (0..length as u64).map(|column| Estimate::exact(Type::I64, column));
    let mut entries: Vec<(Estimate, Estimate)> = zip(values, columns.cycle()).collect();
    for row in entries.chunks_mut(length) {
        row.sort_by(|a, b| {
            let (first, second) = if descending { (b, a) } else { (a, b) };
            sort_order(ty, first.0.word, second.0.word)
        });
        let settled = |[a, b]: &[(Estimate, Estimate); 2]| {
            let (x, y) = (a.0.allowed, b.0.allowed);
            let apart = !x.has_nan()
                && !y.has_nan()
                && if descending { y.high < x.low } else { x.high < y.low };
            a.0.is_exact() && b.0.is_exact() || apart
        };
        if !row.array_windows().all(settled) {
            row.iter_mut()
                .for_each(|entry| *entry = (entry.0.unconstrained(), entry.1.unconstrained()));
        }
    }
    let (values, columns) = entries.into_iter().unzip();
    store(&call.outputs.tensor(0)?, values, rules)?;
    store(&call.outputs.tensor(1)?, columns, rules)
}
