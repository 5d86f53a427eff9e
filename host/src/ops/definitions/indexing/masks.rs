//! Finding, taking and replacing the elements that a mask marks.

use opdock_base::layout::{Dims, Layout, broadcast};
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction, Type};

use super::draw;
use super::lines::{flat, single, take};
use crate::ops::definitions::core;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define("nonzero(Tensor self) -> Tensor", plan_nonzero, sample_nonzero, Bound::Exact)
        .means(
            "Gives a row of coordinates for each nonzero element. The number of rows depends on \
             the data.",
        );
    table
        .define("argwhere(Tensor self) -> Tensor", plan_argwhere, sample_nonzero, Bound::Exact)
        .means(
            "Gives a row of coordinates for each nonzero element. The number of rows depends on \
             the data.",
        );
    let select = "masked_select(Tensor self, Tensor mask) -> Tensor";
    table.define(select, plan_masked_select, sample_masked, Bound::Exact).means(
        "Gives a vector of the elements where mask is true. Its length depends on the data.",
    );
    let scatter = "masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor";
    table
        .define(scatter, plan_masked_scatter, sample_masked_scatter, Bound::Exact)
        .means("Gives self with consecutive elements of source in the places where mask is true.")
        .with_in_place();
}

/// A vector of the row-major positions of the elements that are not zero.
pub(in crate::ops) fn marked_positions(mask: &Tensor) -> Result<Tensor> {
    let coordinates: Tensor = call!("nonzero", &flat(mask)?)?;
    flat(&coordinates)
}

/// Fills `rows`, which is `[count, rank]`, with the coordinates in `shape` of row-major positions.
pub(in crate::ops) fn store_coordinates(
    program: &Builder,
    position: Expr<'_>,
    rows: &Tensor,
    shape: &[i64],
) -> Result<()> {
    let columns = (0..shape.len()).map(|dim| rows.select(1, dim as i64));
    let (columns, layout) = (columns.collect::<Result<Vec<_>>>()?, Layout::contiguous(shape)?);
    let (mut rest, mut stores) = (position, Vec::new());
    for (column, &stride) in columns.iter().zip(layout.strides()) {
        let coordinate = if stores.len() + 1 == shape.len() { rest } else { rest / stride };
        rest = rest - coordinate * stride;
        stores.push((coordinate, column));
    }
    if stores.is_empty() { Ok(()) } else { program.store(&stores) }
}

/// For each element, how many up to and including it are not zero, as one line.
fn running_count(mask: &Tensor) -> Result<Tensor> {
    let (program, marks) =
        (Builder::new(mask.device()), Tensor::empty(mask.device(), mask.shape(), DType::I64)?);
    program.store(&[(program.load(mask).cast(Type::Bool), &marks)])?;
    core::scan(&single(&marks)?, Reduction::Sum)
}

/// For each element, the number from 0 of the last one up to it that is not zero, as one line.
pub(super) fn numbered(mask: &Tensor) -> Result<Tensor> {
    let numbers = running_count(mask)?;
    numbers.sub_(1).map(|()| numbers)
}

fn nonzero(source: &Tensor) -> Result<Tensor> {
    let (device, shape, rank) = (source.device(), source.shape(), source.rank() as i64);
    if source.numel() == 0 {
        return Tensor::empty(device, &[0, rank], DType::I64);
    }
    let slots = running_count(source)?;
    let count = slots.select(1, -1)?.peek()?[0].to_i64();

    // Each marked element sends its position to its own slot, and the others send theirs nowhere.
    let (program, own) = (Builder::new(device), Tensor::empty(device, shape, DType::I64)?);
    let shaped_slots = slots.view(shape)?;
    let slot = program.load(source).select(program.load(&shaped_slots) - 1, -1);
    program.store(&[(slot, &shaped_slots), (program.index(shape), &own)])?;
    let positions = Tensor::empty(device, &[count, 1], DType::I64)?;
    core::scatter(&single(&positions)?, &slots, &single(&own)?, None)?;
    drop((program, own, shaped_slots, slots));
    if rank == 1 {
        return Ok(positions);
    }
    let (program, rows) =
        (Builder::new(device), Tensor::empty(device, &[count, rank], DType::I64)?);
    store_coordinates(&program, program.load(&flat(&positions)?), &rows, shape).map(|()| rows)
}

const COORDINATES: OutputMeta = OutputMeta::Dynamic { dtype: DType::I64, rank: 2 };

fn plan_nonzero(args: Args<'_>) -> Result<Plan<'_>> {
    let (source,): (&Tensor,) = args.unpack()?;
    Ok(Plan::new([COORDINATES], move || nonzero(source)))
}

fn plan_argwhere(args: Args<'_>) -> Result<Plan<'_>> {
    let (source,): (&Tensor,) = args.unpack()?;
    Ok(Plan::new([COORDINATES], move || -> Result<Tensor> { call!("nonzero", source) }))
}

/// Views of `self` and `mask` in the shape to which both broadcast.
fn masked(args: Args<'_>) -> Result<(Tensor, Tensor)> {
    let (tensor, mask): (&Tensor, &Tensor) = args.unpack()?;
    ensure!(mask.dtype() == DType::Bool, "mask must be bool, not {}", mask.dtype());
    let shape = broadcast(tensor.shape(), mask.shape())
        .map_err(|_| invalid!("self ({tensor:?}) and mask ({mask:?}) do not broadcast"))?;
    Ok((tensor.expand(&shape)?, mask.expand(&shape)?))
}

fn plan_masked_select(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, mask) = masked(args)?;
    Ok(Plan::new([OutputMeta::Dynamic { dtype: source.dtype(), rank: 1 }], move || {
        take(&flat(&source)?, 0, &marked_positions(&mask)?)
    }))
}

fn plan_masked_scatter(args: Args<'_>) -> Result<Plan<'_>> {
    let ((target, mask), (source,)): (_, (&Tensor,)) = (masked(args)?, args.skip(2).unpack()?);
    let (dtype, counted) = (target.dtype(), mask.clone());
    ensure!(source.dtype() == dtype, "source ({source:?}) must be {dtype}, as self is");
    let plan = Plan::new([OutputMeta::new(target.shape(), dtype)?], move || {
        let spread = core::gather(&single(source)?, &numbered(&mask)?)?;
        mask.choose(&spread.view(mask.shape())?, &target)
    });
    Ok(plan.checking(move || {
        if source.numel() >= counted.numel() {
            return Ok(());
        }
        let (program, dims) =
            (Builder::new(args.device), (0..counted.rank() as i64).collect::<Dims>());
        let count =
            program.reduce(Reduction::Sum, program.load(&counted), &dims, false, DType::I64)?;
        let count = count.peek()?[0].to_i64();
        ensure!(
            count <= source.numel(),
            "mask marks {count} elements, more than source ({source:?}) has"
        );
        Ok(())
    }))
}

fn sample_nonzero(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![draw::with_ties(s, &shape)?])
}

fn sample_masked(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=4);
    let skipped = if s.flag() { 0 } else { s.int(0..=shape.len() as i64) as usize };
    Ok(values![s.tensor(&shape)?, draw::mask(s, &shape[skipped..])?])
}

fn sample_masked_scatter(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let length = s.size + s.int(0..=3);
    Ok([sample_masked(s)?, values![s.tensor(&[length])?]].concat())
}
