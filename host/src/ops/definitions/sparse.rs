//! Operators on coordinates and sparse matrices, which ATen lacks in this form.

use opdock_base::layout::{Dims, Layout};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction, Type};

use crate::ops::definitions::core;
use crate::ops::definitions::indexing::draw;
use crate::ops::definitions::indexing::lines::{histogram, single, take};
use crate::ops::definitions::indexing::masks::store_coordinates;
use crate::ops::definitions::indexing::selection::{INDEX_DTYPES, Selection};
use crate::ops::definitions::indexing::update::{Form, Merge};
use crate::ops::definitions::indices::check_range;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

/// The most products that `csr_matmul` holds at once, unless one row of `dense` is longer.
const PRODUCTS_AT_ONCE: i64 = 1 << 20;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "scatter_nd(Tensor self, Tensor indices, Tensor updates, bool accumulate=False) -> Tensor",
            plan_scatter_nd,
            sample_scatter_nd,
            Bound::Sums,
        )
        .means(
            "Gives self with updates written to the coordinates that indices holds, or added \
             there if accumulate is set.",
        );
    table
        .define(
            "sparse_reshape(Tensor indices, int[] shape, int[] new_shape) -> (Tensor, Tensor)",
            plan_reshape,
            sample_reshape,
            Bound::Exact,
        )
        .means(
            "Gives the coordinates that the entries of a sparse tensor have in another shape, and \
             that shape.",
        );
    table
        .define(
            "csr_matmul(Tensor values, Tensor columns, Tensor row_offsets, Tensor dense) -> Tensor",
            plan_csr_matmul,
            sample_csr_matmul,
            Bound::Sums,
        )
        .means("Multiplies a sparse matrix in compressed rows by a dense one.");
}

/// The rows of a matrix that has one for each coordinate.
fn by_coordinate(indices: &Tensor) -> Result<Vec<Tensor>> {
    (0..indices.shape()[0]).map(|dim| indices.select(0, dim)).collect()
}

fn check_coordinates(coordinates: &[Tensor], shape: &[i64]) -> Result<()> {
    coordinates.iter().zip(shape).enumerate().try_for_each(|(dim, (coordinate, &extent))| {
        check_range(coordinate, &format!("coordinate {dim} of indices"), 0..extent, None)
    })
}

fn plan_scatter_nd(args: Args<'_>) -> Result<Plan<'_>> {
    let (target, indices, updates, accumulate): (&Tensor, &Tensor, &Tensor, bool) =
        args.unpack()?;
    INDEX_DTYPES.check(indices.dtype(), "indices")?;
    let (depth, count) = match *indices.shape() {
        [depth, count] if (1..=target.rank() as i64).contains(&depth) => (depth as usize, count),
        _ => {
            return Err(invalid!(
                "indices ({indices:?}) must have a row for each of some leading dims of self ({target:?})"
            ));
        }
    };
    let (dtype, picked) = (target.dtype(), [&[count], &target.shape()[depth..]].concat());
    ensure!(
        (updates.dtype(), updates.shape()) == (dtype, &picked[..]),
        "updates ({updates:?}) must be {dtype} {picked:?}"
    );
    let (copy, merge) = (OutputMeta::new(target.shape(), dtype)?, Merge::accumulating(accumulate));
    let plan = Form::New.plan(target, copy, merge, move |target| {
        let upright = [vec![count], vec![1; target.rank() - depth]].concat();
        let rows = by_coordinate(indices)?.into_iter().map(|row| row.view(&upright));
        let selection =
            Selection::new(target, 0..depth, &rows.collect::<Result<Vec<_>>>()?, &picked, false)?;
        Ok((selection, updates.clone()))
    })?;
    Ok(plan.checking(move || check_coordinates(&by_coordinate(indices)?, target.shape())))
}

fn plan_reshape(args: Args<'_>) -> Result<Plan<'_>> {
    let (indices, shape, new_shape): (&Tensor, Dims, Dims) = args.unpack()?;
    INDEX_DTYPES.check(indices.dtype(), "indices")?;
    let old = Layout::contiguous(&shape)?;
    let new_shape = old.resolve(&new_shape).map_err(|reason| invalid!("new_shape: {reason}"))?;
    ensure!(
        indices.rank() == 2 && indices.shape()[1] == shape.len() as i64,
        "indices ({indices:?}) must have a column for each dim of shape {shape:?}"
    );
    let (count, rank) = (indices.shape()[0], new_shape.len() as i64);
    let metas =
        [OutputMeta::new(&[count, rank], DType::I64)?, OutputMeta::new(&[rank], DType::I64)?];
    let plan = Plan::new(metas, move || {
        let (program, columns) = (Builder::new(args.device), by_coordinate(&indices.t()?)?);
        let terms = columns.iter().zip(old.strides());
        let position = terms.fold(program.number(0, Type::I64), |position, (column, &stride)| {
            position + program.load(column).cast(Type::I64) * stride
        });
        let reshaped = Tensor::empty(args.device, &[count, rank], DType::I64)?;
        store_coordinates(&program, position, &reshaped, &new_shape)?;
        Ok((reshaped, Tensor::from_slice(args.device, &new_shape, &[rank])?))
    });
    Ok(plan.checking(move || check_coordinates(&by_coordinate(&indices.t()?)?, &shape)))
}

fn plan_csr_matmul(args: Args<'_>) -> Result<Plan<'_>> {
    let (values, columns, offsets, dense): (&Tensor, &Tensor, &Tensor, &Tensor) = args.unpack()?;
    DTypes::NUMBERS.check(values.dtype(), "values")?;
    INDEX_DTYPES.check(columns.dtype(), "columns")?;
    INDEX_DTYPES.check(offsets.dtype(), "row_offsets")?;
    ensure!(
        values.rank() == 1 && values.shape() == columns.shape(),
        "values ({values:?}) and columns ({columns:?}) must be vectors of one length"
    );
    ensure!(
        offsets.rank() == 1 && offsets.numel() > 0,
        "row_offsets ({offsets:?}) must be a vector with one element more than there are rows"
    );
    ensure!(
        (dense.rank(), dense.dtype()) == (2, values.dtype()),
        "dense ({dense:?}) must be a matrix of {}, as values is",
        values.dtype()
    );
    let meta = OutputMeta::new(&[offsets.numel() - 1, dense.shape()[1]], dense.dtype())?;
    Ok(Plan::new([meta], move || csr_matmul(values, columns, offsets, dense)).checking(move || {
        check_offsets(offsets, values.numel())?;
        check_range(columns, "columns", 0..dense.shape()[0], None)
    }))
}

/// Refuses offsets that do not rise from 0 to `entries`.
fn check_offsets(offsets: &Tensor, entries: i64) -> Result<()> {
    let (program, rows) = (Builder::new(offsets.device()), offsets.numel() - 1);
    let load = |view: Result<Tensor>| view.map(|view| program.load(&view).cast(Type::I64));
    let falls = load(offsets.narrow(0, 1, rows))?.lt(load(offsets.narrow(0, 0, rows))?);
    let falls = program.load(&program.reduce(Reduction::Max, falls, &[0], false, DType::Bool)?);
    let (first, last) = (load(offsets.select(0, 0))?, load(offsets.select(0, -1))?);
    let fault = first.ne(0).select(1, last.ne(entries).select(2, falls.select(3, 0)));
    match program.map(fault, DType::I64)?.peek()?[0].to_i64() {
        0 => Ok(()),
        1 => Err(invalid!("row_offsets must start at 0")),
        2 => Err(invalid!("row_offsets must end at {entries}, the length of values")),
        _ => Err(invalid!("row_offsets must never fall")),
    }
}

/// Scales a row of `dense` for each entry, and adds it to the entry's row of the result.
fn csr_matmul(
    values: &Tensor,
    columns: &Tensor,
    offsets: &Tensor,
    dense: &Tensor,
) -> Result<Tensor> {
    let (entries, rows, width) = (values.numel(), offsets.numel() - 1, dense.shape()[1]);
    let result = Tensor::zeros(dense.device(), &[1, rows, width], core::wide(dense.dtype()))?;
    // An entry's row is the number of rows that end before it.
    let ends = histogram(&offsets.narrow(0, 1, rows)?.to_dtype(DType::I64)?, entries)?;
    let entry_rows = core::scan(&single(&ends)?, Reduction::Sum)?;
    let at_once = (PRODUCTS_AT_ONCE / width).max(1);
    for start in (0..entries).step_by(at_once as usize) {
        let part = |all: &Tensor, dim| all.slice(dim, start, start + at_once, 1);
        let program = Builder::new(dense.device());
        let factors = take(dense, 0, &part(columns, 0)?.to_dtype(DType::I64)?)?;
        let product = program.load(&factors) * program.load(&single(&part(values, 0)?)?);
        let products = program.map(product, result.dtype())?;
        let index = part(&entry_rows, 1)?.expand(products.shape())?;
        core::scatter(&result, &index, &products, Some(Reduction::Sum))?;
    }
    result.select(0, 0)
}

/// `[count, rank]`: coordinates in `shape`, all different if they must be `distinct`.
fn sample_coordinates(s: &mut Sampler<'_>, shape: &[i64], distinct: bool) -> Result<Tensor> {
    let (layout, rank) = (Layout::contiguous(shape)?, shape.len() as i64);
    let count = s.int(1..=layout.numel());
    let mut positions: Vec<i64> = (0..layout.numel()).collect();
    s.shuffle(&mut positions);
    let mut coordinates = Vec::new();
    for &own in &positions[..count as usize] {
        let position = if distinct { own } else { s.pick(&positions) };
        let dims = shape.iter().zip(layout.strides());
        coordinates.extend(dims.map(|(extent, stride)| position / stride % extent));
    }
    Tensor::from_slice(s.device, &coordinates, &[count, rank])
}

fn sample_scatter_nd(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, accumulate) = (s.shape(1..=4), s.flag());
    let (leading, rest) = shape.split_at(s.int(1..=shape.len() as i64) as usize);
    let indices = sample_coordinates(s, leading, !accumulate)?.t()?;
    let updates = s.tensor(&[&indices.shape()[1..], rest].concat())?;
    Ok(values![s.tensor(&shape)?, indices, updates, accumulate])
}

fn sample_reshape(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let mut new_shape = shape.clone();
    s.shuffle(&mut new_shape);
    if s.flag() {
        new_shape.truncate(s.int(0..=shape.len() as i64) as usize);
        new_shape.push(-1);
    }
    Ok(values![sample_coordinates(s, &shape, true)?, &shape[..], &new_shape[..]])
}

fn sample_csr_matmul(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(2..=2);
    let (rows, entries) = (s.int(1..=shape[0] + 2), s.int(1..=3 * shape[0]));
    let mut offsets: Vec<i64> = (1..rows).map(|_| s.int(0..=entries)).chain([0, entries]).collect();
    offsets.sort_unstable();
    let offsets = Tensor::from_slice(s.device, &offsets, &[rows + 1])?;
    let columns = draw::indices(s, &[entries], 0..shape[0])?;
    Ok(values![s.tensor(&[entries])?, columns, offsets, s.tensor(&shape)?])
}
