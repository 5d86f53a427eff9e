//! The named kernels of the core. Each reads all that it needs, and then writes.

use std::iter::zip;

use opdock_plugin::DType::{self, BF16, F16, F32, F64, I32, I64};
use opdock_plugin::{Error, Kernel, KernelCall, KernelInfo, Reduction, Result, Tensor, Type};

use super::Reference;
use super::buffer::Buffer;
use super::walk::Walk;
use super::word::{Word, combine, identity, real, sort_order};

type Call<'a> = KernelCall<'a, Buffer>;
type View<'a> = Tensor<'a, Buffer>;

pub(super) fn all() -> Vec<Kernel<Reference>> {
    let kernel = |name: &str, dtypes: &[DType], run: fn(&Call<'_>) -> Result<()>| {
        Kernel::new(KernelInfo::new(name, dtypes).strided(), move |_, call| run(call))
    };
    vec![
        kernel("core::matmul", &[I32, I64, F16, BF16, F32, F64], matmul),
        kernel("core::matmul_add", &[I32, I64, F16, BF16, F32, F64], matmul_add),
        kernel("core::gather", DType::ALL, gather),
        kernel("core::scatter", DType::ALL, scatter),
        kernel("core::scan", &[I32, I64, F32, F64], scan),
        kernel("core::sort", &[I32, I64, F32, F64], sort),
    ]
}

fn matmul(call: &Call<'_>) -> Result<()> {
    store(&call.outputs.tensor(0)?, products(call)?);
    Ok(())
}

fn matmul_add(call: &Call<'_>) -> Result<()> {
    let (mut sums, out) = (products(call)?, call.arguments.tensor(3)?);
    if let Some(addend) = call.arguments.optional_tensor(2)? {
        for (sum, term) in zip(&mut sums, load(&addend)) {
            *sum = combine(Reduction::Sum, out.dtype.loads_as(), *sum, term);
        }
    }
    store(&out, sums);
    Ok(())
}

/// The unrounded products of the first two arguments, in row-major order.
fn products(call: &Call<'_>) -> Result<Vec<Word>> {
    let (a, b) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let [batches, _, depth] = a.shape.try_into()?;
    // One matrix, in lines that run along dimension `inner`.
    let lines = |tensor: &View<'_>, batch: i64, [outer, inner]: [usize; 2]| -> Vec<Word> {
        let shape = [tensor.shape[outer], tensor.shape[inner]];
        let strides = [tensor.strides[outer], tensor.strides[inner]];
        let positions = Walk::new(tensor.offset + batch * tensor.strides[0], &shape, &strides);
        positions.map(tensor.buffer.reader(tensor.dtype)).collect()
    };
    let mut products = Vec::new();
    for batch in 0..batches {
        let (rows, columns) = (lines(&a, batch, [1, 2]), lines(&b, batch, [2, 1]));
        for row in rows.chunks(depth as usize) {
            let columns = columns.chunks(depth as usize);
            products.extend(columns.map(|column| dot(a.dtype.loads_as(), row, column)));
        }
    }
    Ok(products)
}

fn dot(ty: Type, row: &[Word], column: &[Word]) -> Word {
    if ty.is_float() {
        zip(row, column).fold(0.0, |sum, (&a, &b)| sum + real(a) * real(b)).to_bits()
    } else {
        zip(row, column).fold(0, |sum: Word, (&a, &b)| sum.wrapping_add(a.wrapping_mul(b)))
    }
}

fn gather(call: &Call<'_>) -> Result<()> {
    let (source, index) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let positions = indexed(&source, &index);
    let read = source.buffer.reader(source.dtype);
    let values = positions.into_iter().map(move |position| position.map_or(0, &read)).collect();
    store(&call.outputs.tensor(0)?, values);
    Ok(())
}

fn scatter(call: &Call<'_>) -> Result<()> {
    let (target, index) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let (source, reduction) = (call.arguments.tensor(2)?, call.arguments.reduction(3)?);
    let mut updates: Vec<(i64, Word)> = zip(indexed(&target, &index), load(&source))
        .filter_map(|(position, value)| Some((position?, value)))
        .collect();
    if let Some(reduction) = reduction {
        // All that goes to one element is combined first, so that it is rounded once.
        updates.sort_by_key(|&(position, _)| position);
        let (read, ty) = (target.buffer.reader(target.dtype), target.dtype.loads_as());
        let totals = updates.chunk_by(|a, b| a.0 == b.0).map(|duplicates| {
            let position = duplicates[0].0;
            let step = |total, &(_, value): &(i64, Word)| combine(reduction, ty, total, value);
            (position, duplicates.iter().fold(read(position), step))
        });
        updates = totals.collect();
    }
    target.buffer.store(target.dtype, updates);
    Ok(())
}

/// For each `index[o, m, i]`, where `tensor[o, index[o, m, i], i]` lies, if there is one.
fn indexed(tensor: &View<'_>, index: &View<'_>) -> Vec<Option<i64>> {
    let across = [tensor.strides[0], 0, tensor.strides[2]];
    let place = |(line, n): (i64, Word)| {
        let n = n as i64;
        (0..tensor.shape[1]).contains(&n).then(|| line + n * tensor.strides[1])
    };
    zip(Walk::new(tensor.offset, index.shape, &across), load(index)).map(place).collect()
}

fn scan(call: &Call<'_>) -> Result<()> {
    let source = call.arguments.tensor(0)?;
    let reduction = call.arguments.reduction(1)?;
    let reduction = reduction.ok_or_else(|| Error::failed("a scan needs a reduction"))?;
    let [_, length, inner] = source.shape.try_into()?;
    let (ty, inner) = (source.dtype.loads_as(), inner as usize);
    let mut values = load(&source);
    for block in values.chunks_mut(length as usize * inner) {
        for at in 0..block.len() {
            let before = if at < inner { identity(reduction, ty) } else { block[at - inner] };
            block[at] = combine(reduction, ty, before, block[at]);
        }
    }
    store(&call.outputs.tensor(0)?, values);
    Ok(())
}

fn sort(call: &Call<'_>) -> Result<()> {
    let (keys, descending) = (call.arguments.tensor(0)?, call.arguments.flag(1)?);
    let [_, length] = keys.shape.try_into()?;
    let ty = keys.dtype.loads_as();
    let mut entries: Vec<(Word, Word)> = zip(load(&keys), (0..length as Word).cycle()).collect();
    for row in entries.chunks_mut(length as usize) {
        row.sort_by(
            |&(a, _), &(b, _)| {
                if descending { sort_order(ty, b, a) } else { sort_order(ty, a, b) }
            },
        );
    }
    let (values, columns) = entries.into_iter().unzip();
    for (index, sorted) in [values, columns].into_iter().enumerate() {
        if let Some(output) = call.outputs.optional_tensor(index)? {
            store(&output, sorted);
        }
    }
    Ok(())
}

/// Every element, in row-major order.
fn load(tensor: &View<'_>) -> Vec<Word> {
    let positions = Walk::new(tensor.offset, tensor.shape, tensor.strides);
    positions.map(tensor.buffer.reader(tensor.dtype)).collect()
}

fn store(tensor: &View<'_>, values: Vec<Word>) {
    let positions = Walk::new(tensor.offset, tensor.shape, tensor.strides);
    tensor.buffer.store(tensor.dtype, zip(positions, values));
}
